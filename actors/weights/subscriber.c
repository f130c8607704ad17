/* A generator's end: it fetches as the hub orders, relays what it has, and flips on a verdict. */
#include "actors/buffer/buffer.h"
#include "actors/weights/endpoint.h"
#include "actors/weights/fetch.h"
#include "base/clock.h"
#include "rdma/link/backends.h"
#include "rdma/tensors/set.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NAME_MOST_BYTES 255

/* Another subscriber's AwaitBuckets. */
typedef struct {
    list_node node;
    covey_token *token;
    uint64_t epoch;
    uint32_t buckets;
} follower;

/* All but `end` is the actor's own. */
typedef struct {
    covey_weights end;
    char group[NAME_MOST_BYTES + 1], backend[NAME_MOST_BYTES + 1];
    int64_t opened;
    bool serves_latecomers;
    uint64_t layout_hash;
    uint64_t versions[2];           /* 0 unless the copy is whole */
    uint64_t epochs[2], digests[2]; /* 0 unless it is whole and may be relayed */
    covey_weights_report fetched[2];
    uint32_t serving;
    uint64_t served, order;
    fetcher fetch;
    list_node followers;
    covey_status fetch_status;
    char fetch_cause[ERROR_MESSAGE_BYTES];
    covey_status ending; /* how the open update will end, once the fetch has let go of its copy */
    char ending_cause[ERROR_MESSAGE_BYTES];
} subscriber;

static subscriber *subscriber_of(covey_weights *end)
{
    return CONTAINER_OF(end, subscriber, end);
}

static bool in_place(const subscriber *self)
{
    return self->end.copies == 1;
}

static bool filling(const subscriber *self)
{
    return self->fetch.phase != FETCH_IDLE;
}

/* The update that the hub may act on, or 0. */
static uint64_t open_update(const subscriber *self)
{
    const sync_request *request = self->end.request;
    return request && request->begun && self->ending == COVEY_OK ? request->id : 0;
}

static bool is_on_host(const covey_tensors *set)
{
    for (size_t i = 0; i < set->description.n_buffers; i++)
        if (set->description.buffers[i]->device != COVEY_HOST)
            return false;
    return true;
}

static covey_status report(covey_weights *end, bool joining)
{
    subscriber *self = subscriber_of(end);
    Wire__SubscriberState state = WIRE__SUBSCRIBER_STATE__INIT;
    state.joining = joining;
    state.opened = self->opened;
    state.generation = end->generation;
    state.serves_latecomers = self->serves_latecomers;
    state.detached = !end->sets[in_place(self) ? 0 : !self->serving];
    state.rank = end->rank;
    state.ranks = end->ranks;
    state.group = self->group;
    const covey_tensors *either = end->sets[0] ? end->sets[0] : end->sets[1];
    state.layout_hash = self->layout_hash = either ? either->layout_hash : self->layout_hash;
    state.copies_by_cpu =
        either && is_on_host(either) && (!*self->backend || strcmp(self->backend, "shm") == 0);
    state.order = self->order;
    state.n_versions = state.n_epochs = end->copies;
    state.versions = self->versions;
    state.epochs = self->epochs;
    state.serving = self->serving;
    state.served = self->served;
    if ((state.update = open_update(self))) {
        state.at_least = end->request->version;
        state.expired = end->request->expired;
    }
    state.filling = filling(self);
    state.status = self->fetch_status;
    state.cause = self->fetch_cause;
    state.refused = self->fetch.refused;
    state.relay_changed = self->fetch.relay_changed;
    return covey_send(end->ctx, end->hub, &state.base);
}

/* ---- Relaying ---- */

/* False if the follower must wait on. */
static bool answer_follower(subscriber *self, follower *asker)
{
    Wire__Buckets buckets = WIRE__BUCKETS__INIT;
    bool in_progress = filling(self) && asker->epoch == self->fetch.epoch;
    uint32_t copy = asker->epoch == self->epochs[1];
    buckets.digest = self->digests[copy];
    if (asker->epoch && asker->epoch == self->epochs[copy])
        buckets.count = ALL_BUCKETS;
    else if (in_progress && self->fetch.done > asker->buckets)
        buckets.count = self->fetch.done;
    /* A follower's question may overtake the order that it is about. */
    else if ((in_progress || asker->epoch > self->order) && !covey_token_cancelled(asker->token))
        return false;
    if (buckets.count)
        (void)covey_token_reply(asker->token, &buckets.base);
    else
        covey_token_fail(asker->token, fail(COVEY_STALE, "the relay has given that version up"));
    return true;
}

static void answer_followers(subscriber *self)
{
    LIST_FOR_EACH (node, &self->followers) {
        follower *asker = CONTAINER_OF(node, follower, node);
        if (answer_follower(self, asker)) {
            list_remove(node);
            free(asker);
        }
    }
}

static covey_status on_await(covey_ctx *ctx, end_actor *actor, const Wire__AwaitBuckets *await)
{
    subscriber *self = subscriber_of(actor->end);
    follower *asker = malloc(sizeof *asker);
    if (!asker)
        return fail_no_memory();
    *asker = (follower){.token = covey_keep(ctx), .epoch = await->epoch, .buckets = await->buckets};
    list_append(&self->followers, &asker->node);
    answer_followers(self);
    return COVEY_OK;
}

/* ---- Fetching ---- */

static void on_writing(fetcher *fetch)
{
    subscriber *self = CONTAINER_OF(fetch, subscriber, fetch);
    self->versions[fetch->copy] = self->epochs[fetch->copy] = 0;
    if (!in_place(self))
        return;
    pthread_mutex_lock(&self->end.lock);
    self->end.current = NULL;
    self->end.current_version = 0;
    pthread_mutex_unlock(&self->end.lock);
}

static void on_advanced(fetcher *fetch)
{
    answer_followers(CONTAINER_OF(fetch, subscriber, fetch));
}

/* The hub has heard that the spare is whole, so the trainers do not wait for this. */
static void digest_spare(subscriber *self)
{
    const fetcher *fetch = &self->fetch;
    if (tensors_digest(fetch->target, &self->digests[fetch->copy]) != COVEY_OK)
        return; /* it is served all the same, but not relayed */
    self->epochs[fetch->copy] = fetch->epoch;
    end_report(&self->end);
}

static void on_fetch_end(fetcher *fetch, covey_status status)
{
    subscriber *self = CONTAINER_OF(fetch, subscriber, fetch);
    self->fetch_status = status;
    (void)snprintf(self->fetch_cause, sizeof self->fetch_cause, "%s",
                   status == COVEY_OK ? "" : error_for(status));
    if (status == COVEY_OK) {
        self->versions[fetch->copy] = fetch->version;
        self->epochs[fetch->copy] = fetch->relayable ? fetch->epoch : 0;
        self->digests[fetch->copy] = fetch->digest;
        self->fetched[fetch->copy] = (covey_weights_report){.bytes = fetch->route->moves.bytes,
                                                            .time = clock_now() - fetch->started,
                                                            .backend = fetch->backend_used,
                                                            .relayed = fetch->relayed};
    }
    answer_followers(self);
    covey_status ending = self->ending;
    self->ending = COVEY_OK;
    if (ending != COVEY_OK)
        end_finish(&self->end, fail(ending, "%s", self->ending_cause));
    else
        end_report(&self->end);
    if (status == COVEY_OK && !in_place(self) && !fetch->relayable)
        digest_spare(self);
}

static covey_status on_fetch(covey_ctx *ctx, end_actor *actor, const Wire__FetchWeights *order)
{
    subscriber *self = subscriber_of(actor->end);
    self->order = order->order;
    bool writable = in_place(self)
                        ? !order->copy && order->update && order->update == open_update(self)
                        : order->copy == !self->serving;
    if (writable && self->end.sets[order->copy] && !filling(self)) {
        fetch_start(&self->fetch, ctx, self->end.sets[order->copy], order);
    } else {
        self->fetch_status = COVEY_CANCELLED;
        answer_followers(self);
    }
    end_report(&self->end);
    return COVEY_OK;
}

/* ---- Updating ---- */

static void abandon(covey_weights *end, covey_status status)
{
    subscriber *self = subscriber_of(end);
    if (!in_place(self) || !filling(self)) {
        self->ending = COVEY_OK;
        end_finish(end, status);
    } else if (self->ending == COVEY_OK) {
        self->ending = status;
        (void)snprintf(self->ending_cause, sizeof self->ending_cause, "%s", covey_error());
        fetch_abort(&self->fetch);
    }
}

static covey_status flip(subscriber *self, uint64_t version)
{
    uint32_t copy = self->versions[self->serving] == version ? self->serving : !self->serving;
    if (!version || self->versions[copy] != version || (filling(self) && self->fetch.copy == copy))
        return fail(COVEY_FAILED, "the hub chose a version that this subscriber does not hold");
    self->serving = copy;
    self->served = self->end.request->reached = version;
    pthread_mutex_lock(&self->end.lock);
    self->end.current = self->end.sets[copy];
    self->end.current_version = version;
    self->end.last = self->fetched[copy];
    pthread_mutex_unlock(&self->end.lock);
    return COVEY_OK;
}

static covey_status on_verdict(covey_ctx *ctx, end_actor *actor,
                               const Wire__WeightsVerdict *verdict)
{
    (void)ctx;
    subscriber *self = subscriber_of(actor->end);
    self->order = verdict->order;
    if (end_hears(&self->end, verdict) && open_update(self)) {
        covey_status status =
            verdict->status == COVEY_OK ? flip(self, verdict->version) : verdict->status;
        if (status == COVEY_OK) {
            end_finish(&self->end, status);
            return COVEY_OK;
        }
        abandon(&self->end, status);
    }
    end_report(&self->end);
    return COVEY_OK;
}

static void forget(covey_weights *end, uint32_t copy)
{
    subscriber *self = subscriber_of(end);
    fetch_forget(&self->fetch, copy);
    self->versions[copy] = self->epochs[copy] = 0;
}

static void stop(covey_weights *end)
{
    subscriber *self = subscriber_of(end);
    fetch_close(&self->fetch);
    LIST_FOR_EACH (node, &self->followers) {
        follower *asker = CONTAINER_OF(node, follower, node);
        covey_token_fail(asker->token, fail(COVEY_STALE, "the relay has been closed"));
        free(asker);
    }
}

COVEY_ACTOR(weights_subscriber, end_actor, END_HANDLERS,
            COVEY_ON(Wire__FetchWeights, wire__fetch_weights, on_fetch),
            COVEY_ON(Wire__WeightsVerdict, wire__weights_verdict, on_verdict),
            COVEY_ON(Wire__AwaitBuckets, wire__await_buckets, on_await));

static const end_role subscriber_role = {&weights_subscriber, report, abandon, forget, stop};

/* ---- The program's calls ---- */

static covey_status check_options(covey_ctx *ctx, const covey_tensors *tensors,
                                  const covey_subscriber_options *options, covey_weights *end)
{
    COVEY_TRY(check_job_tensors(ctx, tensors));
    COVEY_TRY(end_check_sets(tensors->transport, tensors, options->spare));
    if (strlen(options->group) > NAME_MOST_BYTES || strlen(options->backend) > NAME_MOST_BYTES)
        return fail(COVEY_LIMIT, "a group's or backend's name has at most %d bytes",
                    NAME_MOST_BYTES);
    COVEY_TRY(backend_require(tensors->transport, options->backend, &(int){0}));
    if (*options->group)
        return end_place(ctx, options->rank, options->ranks, end);
    if (options->rank || options->ranks > 1)
        return fail(COVEY_INVALID, "a subscriber with ranks needs the name of its group");
    return end_place(ctx, 0, 1, end);
}

covey_status covey_weights_subscriber(covey_ctx *ctx, covey_ref hub, covey_tensors *tensors,
                                      const covey_subscriber_options *given,
                                      covey_weights **weights)
{
    covey_subscriber_options options;
    covey_weights start = {.role = &subscriber_role, .hub = hub};
    COVEY_TRY(options_copy(given, sizeof options, &options));
    options.group = options.group ? options.group : "";
    options.backend = options.backend ? options.backend : "";
    COVEY_TRY(check_options(ctx, tensors, &options, &start));
    if (!weights)
        return fail(COVEY_INVALID, "the place for the subscriber is NULL");
    subscriber *self = calloc(1, sizeof *self);
    if (!self)
        return fail_no_memory();
    self->end = start;
    self->opened = clock_now();
    self->serves_latecomers = options.serve_latecomers;
    (void)stpcpy(self->group, options.group);
    (void)stpcpy(self->backend, options.backend);
    self->fetch = (fetcher){.backend = *self->backend ? self->backend : NULL,
                            .in_background = options.spare != NULL,
                            .writing = on_writing,
                            .advanced = on_advanced,
                            .ended = on_fetch_end};
    self->serving = options.spare != NULL; /* so that the first version lands in the first set */
    list_init(&self->followers);
    return end_open(ctx, &self->end, tensors, options.spare, weights);
}

covey_future *covey_weights_update(covey_weights *end, uint64_t at_least,
                                   const covey_sync_options *options)
{
    return end_submit(end, &subscriber_role, at_least, options);
}

covey_tensors *covey_weights_current(covey_weights *end, uint64_t *version)
{
    if (version)
        *version = 0;
    if (!end)
        return NULL;
    pthread_mutex_lock(&end->lock);
    covey_tensors *current = end->current;
    if (version)
        *version = end->current_version;
    pthread_mutex_unlock(&end->lock);
    return current;
}

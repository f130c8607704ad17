/* A subscriber fetches as the hub orders, relays what it has, and switches copies on a verdict. */
#include "actors/buffer/buffer.h"
#include "actors/weights/endpoint.h"
#include "actors/weights/fetch.h"
#include "base/clock.h"
#include "rdma/link/backends.h"
#include "rdma/tensors/set.h"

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

/* All but `endpoint` is the actor's own. */
typedef struct {
    covey_weights endpoint;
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
    kept_error fetch_error; /* how the latest fetch ended */
    kept_error ending; /* how the open update will fail, once the fetch has let go of its copy */
} subscriber;

static subscriber *subscriber_of(covey_weights *endpoint)
{
    return CONTAINER_OF(endpoint, subscriber, endpoint);
}

static bool in_place(const subscriber *self)
{
    return self->endpoint.copies == 1;
}

static bool filling(const subscriber *self)
{
    return self->fetch.phase != FETCH_IDLE;
}

/* The update that the hub may act on, or 0. */
static uint64_t open_update(const subscriber *self)
{
    const sync_request *request = self->endpoint.request;
    return request && request->begun && self->ending.status == COVEY_OK ? request->id : 0;
}

static bool is_on_host(const covey_tensors *set)
{
    for (size_t i = 0; i < set->description.n_buffers; i++)
        if (set->description.buffers[i]->device != COVEY_HOST)
            return false;
    return true;
}

static covey_status report(covey_weights *endpoint, bool joining)
{
    subscriber *self = subscriber_of(endpoint);
    Wire__SubscriberState state = WIRE__SUBSCRIBER_STATE__INIT;
    state.joining = joining;
    state.opened = self->opened;
    state.generation = endpoint->generation;
    state.serves_latecomers = self->serves_latecomers;
    state.detached = !endpoint->sets[in_place(self) ? 0 : !self->serving];
    state.rank = endpoint->rank;
    state.ranks = endpoint->ranks;
    state.group = self->group;
    const covey_tensors *either = endpoint->sets[0] ? endpoint->sets[0] : endpoint->sets[1];
    state.layout_hash = self->layout_hash = either ? either->layout_hash : self->layout_hash;
    state.copies_by_cpu =
        either && is_on_host(either) && (!*self->backend || strcmp(self->backend, "shm") == 0);
    state.order = self->order;
    state.n_versions = state.n_epochs = endpoint->copies;
    state.versions = self->versions;
    state.epochs = self->epochs;
    state.serving = self->serving;
    state.served = self->served;
    if ((state.update = open_update(self))) {
        state.at_least = endpoint->request->version;
        state.expired = endpoint->request->expired;
    }
    state.filling = filling(self);
    state.status = self->fetch_error.status;
    state.cause = (char *)kept_text(&self->fetch_error);
    state.refused = self->fetch.refused;
    state.relay_changed = self->fetch.relay_changed;
    return covey_send(endpoint->ctx, endpoint->hub, &state.base);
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
    /* The follower may ask about an epoch before the hub's order to fill it has arrived here. */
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

static covey_status on_await(covey_ctx *ctx, endpoint_actor *actor, const Wire__AwaitBuckets *await)
{
    subscriber *self = subscriber_of(actor->endpoint);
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
    pthread_mutex_lock(&self->endpoint.lock);
    self->endpoint.current = NULL;
    self->endpoint.current_version = 0;
    pthread_mutex_unlock(&self->endpoint.lock);
}

static void on_advanced(fetcher *fetch)
{
    answer_followers(CONTAINER_OF(fetch, subscriber, fetch));
}

/*
 * Makes a whole spare relayable. It runs after the report to the hub, so no publish waits for it.
 */
static void digest_spare(subscriber *self)
{
    const fetcher *fetch = &self->fetch;
    if (tensors_digest(fetch->target, &self->digests[fetch->copy]) != COVEY_OK)
        return; /* it is served all the same, but not relayed */
    self->epochs[fetch->copy] = fetch->epoch;
    endpoint_report(&self->endpoint);
}

static void on_fetch_end(fetcher *fetch, covey_status status)
{
    subscriber *self = CONTAINER_OF(fetch, subscriber, fetch);
    kept_clear(&self->fetch_error);
    kept_catch(&self->fetch_error, status);
    if (status == COVEY_OK) {
        self->versions[fetch->copy] = fetch->version;
        self->epochs[fetch->copy] = fetch->relayable ? fetch->epoch : 0;
        self->digests[fetch->copy] = fetch->digest;
        self->fetched[fetch->copy] = (covey_weights_report){.bytes = fetch->plan->moves.bytes,
                                                            .time = clock_now() - fetch->started,
                                                            .backend = fetch->backend_used,
                                                            .relayed = fetch->relayed};
    }
    answer_followers(self);
    if (self->ending.status != COVEY_OK)
        endpoint_finish(&self->endpoint, kept_hand_over(&self->ending));
    else
        endpoint_report(&self->endpoint);
    if (status == COVEY_OK && !in_place(self) && !fetch->relayable)
        digest_spare(self);
}

static covey_status on_fetch(covey_ctx *ctx, endpoint_actor *actor, const Wire__FetchWeights *order)
{
    subscriber *self = subscriber_of(actor->endpoint);
    self->order = order->order;
    bool writable = in_place(self)
                        ? !order->copy && order->update && order->update == open_update(self)
                        : order->copy == !self->serving;
    if (writable && self->endpoint.sets[order->copy] && !filling(self)) {
        fetch_start(&self->fetch, ctx, self->endpoint.sets[order->copy], order);
    } else {
        self->fetch_error.status = COVEY_CANCELLED;
        answer_followers(self);
    }
    endpoint_report(&self->endpoint);
    return COVEY_OK;
}

/* ---- Updating ---- */

static void abandon(covey_weights *endpoint, covey_status status)
{
    subscriber *self = subscriber_of(endpoint);
    if (!in_place(self) || !filling(self)) {
        kept_clear(&self->ending);
        endpoint_finish(endpoint, status);
    } else if (self->ending.status == COVEY_OK) {
        kept_catch(&self->ending, status);
        fetch_abort(&self->fetch);
    }
}

static covey_status switch_copy(subscriber *self, uint64_t version)
{
    uint32_t copy = self->versions[self->serving] == version ? self->serving : !self->serving;
    if (!version || self->versions[copy] != version || (filling(self) && self->fetch.copy == copy))
        return fail(COVEY_FAILED, "the hub chose a version that this subscriber does not hold");
    self->serving = copy;
    self->served = self->endpoint.request->reached = version;
    pthread_mutex_lock(&self->endpoint.lock);
    self->endpoint.current = self->endpoint.sets[copy];
    self->endpoint.current_version = version;
    self->endpoint.last = self->fetched[copy];
    pthread_mutex_unlock(&self->endpoint.lock);
    return COVEY_OK;
}

static covey_status on_verdict(covey_ctx *ctx, endpoint_actor *actor,
                               const Wire__WeightsVerdict *verdict)
{
    (void)ctx;
    subscriber *self = subscriber_of(actor->endpoint);
    self->order = verdict->order;
    if (verdict_is_current(&self->endpoint, verdict) && open_update(self)) {
        covey_status status =
            verdict->status == COVEY_OK ? switch_copy(self, verdict->version) : verdict->status;
        if (status == COVEY_OK) {
            endpoint_finish(&self->endpoint, status);
            return COVEY_OK;
        }
        abandon(&self->endpoint, status);
    }
    endpoint_report(&self->endpoint);
    return COVEY_OK;
}

static void forget(covey_weights *endpoint, uint32_t copy)
{
    subscriber *self = subscriber_of(endpoint);
    fetch_forget(&self->fetch, copy);
    self->versions[copy] = self->epochs[copy] = 0;
}

static void stop(covey_weights *endpoint)
{
    subscriber *self = subscriber_of(endpoint);
    fetch_close(&self->fetch);
    kept_clear(&self->fetch_error);
    kept_clear(&self->ending);
    LIST_FOR_EACH (node, &self->followers) {
        follower *asker = CONTAINER_OF(node, follower, node);
        covey_token_fail(asker->token, fail(COVEY_STALE, "the relay has been closed"));
        free(asker);
    }
}

COVEY_ACTOR(weights_subscriber, endpoint_actor, ENDPOINT_HANDLERS,
            COVEY_ON(Wire__FetchWeights, wire__fetch_weights, on_fetch),
            COVEY_ON(Wire__WeightsVerdict, wire__weights_verdict, on_verdict),
            COVEY_ON(Wire__AwaitBuckets, wire__await_buckets, on_await));

static const endpoint_role subscriber_role = {&weights_subscriber, report, abandon, forget, stop};

/* ---- The program's calls ---- */

static covey_status check_options(covey_ctx *ctx, const covey_tensors *tensors,
                                  const covey_subscriber_options *options, covey_weights *endpoint)
{
    COVEY_TRY(check_job_tensors(ctx, tensors));
    COVEY_TRY(endpoint_check_sets(tensors->transport, tensors, options->spare));
    if (strlen(options->group) > NAME_MOST_BYTES || strlen(options->backend) > NAME_MOST_BYTES)
        return fail(COVEY_LIMIT, "a group's or backend's name has at most %d bytes",
                    NAME_MOST_BYTES);
    COVEY_TRY(backend_require(tensors->transport, options->backend, &(int){0}));
    if (*options->group)
        return endpoint_place(ctx, options->rank, options->ranks, endpoint);
    if (options->rank || options->ranks > 1)
        return fail(COVEY_INVALID, "a subscriber with ranks needs the name of its group");
    return endpoint_place(ctx, 0, 1, endpoint);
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
    self->endpoint = start;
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
    return endpoint_open(ctx, &self->endpoint, tensors, options.spare, weights);
}

covey_future *covey_weights_update(covey_weights *endpoint, uint64_t at_least,
                                   const covey_sync_options *options)
{
    return endpoint_submit(endpoint, &subscriber_role, at_least, options);
}

covey_tensors *covey_weights_current(covey_weights *endpoint, uint64_t *version)
{
    if (version)
        *version = 0;
    if (!endpoint)
        return NULL;
    pthread_mutex_lock(&endpoint->lock);
    covey_tensors *current = endpoint->current;
    if (version)
        *version = endpoint->current_version;
    pthread_mutex_unlock(&endpoint->lock);
    return current;
}

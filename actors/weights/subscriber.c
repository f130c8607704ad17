/* A subscriber fetches as the hub orders, relays what it has, and switches copies on a verdict. */
#include "actors/buffer/buffer.h"
#include "actors/weights/endpoint.h"
#include "actors/weights/fetch.h"
#include "base/status.h"
#include "rdma/link/backends.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* So many differing tensors are named in an error. */
#define NAMES_LISTED 8

/* Another subscriber's AwaitBuckets. */
typedef struct {
    list_node node;
    covey_token *token;
    uint64_t epoch;
    uint32_t buckets;
    bool closing;
} follower;

/* All but `endpoint` is the actor's own. */
typedef struct {
    covey_weights endpoint;
    char backend[NAME_MOST_BYTES + 1];
    uint64_t layout_hash;
    uint32_t serving;
    version_id served;
    uint64_t order;
    fetcher fetch; /* which has the copies */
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
    bool open = request && request->type == REQUEST_UPDATE && request->begun;
    return open && self->ending.status == COVEY_OK ? request->id : 0;
}

static bool is_on_host(const covey_tensors *set)
{
    for (size_t i = 0; i < set->description.n_buffers; i++)
        if (set->description.buffers[i]->device != COVEY_HOST)
            return false;
    return true;
}

static covey_status report(covey_weights *endpoint, Wire__Joining *joining)
{
    subscriber *self = subscriber_of(endpoint);
    if (joining && filling(self)) /* on the orders of an earlier hub */
        return COVEY_PENDING;
    Wire__SubscriberState state = WIRE__SUBSCRIBER_STATE__INIT;
    Wire__CopyState copies[2] = {WIRE__COPY_STATE__INIT, WIRE__COPY_STATE__INIT};
    for (uint32_t i = 0; i < 2; i++) {
        copies[i].version = self->fetch.copies[i].version.number;
        copies[i].era = self->fetch.copies[i].version.era;
        copies[i].epoch = self->fetch.copies[i].epoch;
    }
    state.copies = (Wire__CopyState *[]){&copies[0], &copies[1]};
    state.n_copies = endpoint->copies;
    state.joining = joining;
    state.generation = endpoint->generation;
    state.detached = !endpoint->sets[in_place(self) ? 0 : !self->serving];
    const covey_tensors *either = endpoint->sets[0] ? endpoint->sets[0] : endpoint->sets[1];
    state.layout_hash = self->layout_hash = either ? either->layout_hash : self->layout_hash;
    state.copies_by_cpu =
        either && is_on_host(either) && (!*self->backend || strcmp(self->backend, "shm") == 0);
    state.wants_patches = self->fetch.wants_patches;
    state.order = self->order;
    state.serving = self->serving;
    state.served = self->served.number;
    state.served_era = self->served.era;
    if ((state.update = open_update(self))) {
        state.at_least = endpoint->request->version;
        state.expired = endpoint->request->expired;
    }
    state.filling = filling(self);
    state.status = self->fetch_error.status;
    state.cause = (char *)kept_text(&self->fetch_error);
    state.refused = self->fetch.progress.refused;
    state.relay_changed = self->fetch.progress.relay_changed;
    return covey_send(endpoint->ctx, endpoint->hub.ref, &state.base);
}

/* ---- Relaying ---- */

static covey_status on_describe(covey_ctx *ctx, endpoint_actor *actor,
                                const Wire__DescribeCopy *describe)
{
    const covey_tensors *set;
    COVEY_TRY(endpoint_set(actor->endpoint, describe->copy, &set));
    const covey_tensors *landing =
        subscriber_of(actor->endpoint)->fetch.copies[describe->copy].landing;
    return reply_description(ctx, landing ? landing : set);
}

/* False if the follower must wait on. */
static bool answer_follower(subscriber *self, follower *asker)
{
    const fetcher *fetch = &self->fetch;
    const weights_copy *copy = &fetch->copies[asker->epoch == fetch->copies[1].epoch];
    bool in_progress = filling(self) && asker->epoch == fetch->order.epoch;
    Wire__Buckets buckets = WIRE__BUCKETS__INIT;
    patch_message patch;
    buckets.landing_generation = fetch->landing_generation;
    if (asker->epoch && asker->epoch == copy->epoch) {
        buckets.count = ALL_BUCKETS;
        buckets.patch = patch_describe(copy->patch_memory, copy->patch, &patch);
        buckets.digests = copy->digests.expected;
        buckets.n_digests = asker->closing ? copy->set->count : 0;
    } else if (in_progress && !asker->closing && fetch->progress.done > asker->buckets) {
        buckets.count = fetch->progress.done;
    } else if ((in_progress || asker->epoch > self->order) &&
               !covey_token_cancelled(asker->token)) {
        return false; /* a follower may ask before the hub's order to fill has arrived here */
    }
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
    *asker = (follower){.token = covey_keep(ctx),
                        .epoch = await->epoch,
                        .buckets = await->buckets,
                        .closing = await->closing};
    list_append(&self->followers, &asker->node);
    answer_followers(self);
    return COVEY_OK;
}

/* ---- Fetching ---- */

static void on_writing(fetcher *fetch)
{
    subscriber *self = CONTAINER_OF(fetch, subscriber, fetch);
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

static void on_fetch_end(fetcher *fetch, covey_status status)
{
    subscriber *self = CONTAINER_OF(fetch, subscriber, fetch);
    kept_clear(&self->fetch_error);
    kept_catch(&self->fetch_error, status);
    answer_followers(self);
    if (self->ending.status != COVEY_OK)
        endpoint_finish(&self->endpoint, kept_hand_over(&self->ending));
    else
        endpoint_report(&self->endpoint);
}

/* Whether the copy that the order names may be written, or is only to be planned for. */
static bool may_follow(const subscriber *self, const Wire__FetchWeights *order)
{
    if (!in_place(self))
        return order->copy == !self->serving;
    return !order->copy &&
           (!order->version || (order->update && order->update == open_update(self)));
}

static covey_status on_fetch(covey_ctx *ctx, endpoint_actor *actor, const Wire__FetchWeights *order)
{
    subscriber *self = subscriber_of(actor->endpoint);
    self->order = order->order;
    if (may_follow(self, order) && self->endpoint.sets[order->copy] && !filling(self)) {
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

static bool is_servable(const subscriber *self, uint32_t copy, version_id version)
{
    const fetcher *fetch = &self->fetch;
    return same_version(fetch->copies[copy].version, version) &&
           !(filling(self) && fetch->target == &fetch->copies[copy]);
}

static covey_status switch_copy(subscriber *self, version_id version)
{
    uint32_t copy = is_servable(self, self->serving, version) ? self->serving : !self->serving;
    if (!is_servable(self, copy, version))
        return fail(COVEY_FAILED, "the hub chose a version that this subscriber does not hold");
    /* A rollback voids the copy that it leaves, which a new hub would not know. */
    if (copy != self->serving && version.number <= self->served.number) {
        self->fetch.copies[self->serving].version = (version_id){0};
        self->fetch.copies[self->serving].epoch = 0;
    }
    self->serving = copy;
    self->served = version;
    self->endpoint.request->reached = version.number;
    pthread_mutex_lock(&self->endpoint.lock);
    self->endpoint.current = self->endpoint.sets[copy];
    self->endpoint.current_version = version.number;
    self->endpoint.last = self->fetch.copies[copy].report;
    pthread_mutex_unlock(&self->endpoint.lock);
    return COVEY_OK;
}

/*
 * While its hub is away, a subscriber without a group goes on with the newest version that it has,
 * if that will do. The ranks of a group cannot agree on one without the hub.
 */
static void update_without_hub(subscriber *self)
{
    covey_weights *endpoint = &self->endpoint;
    if (endpoint->hub.state == HUB_ATTACHED || !endpoint->hub_address || endpoint->ranks > 1)
        return;
    version_id best = {0};
    for (uint32_t copy = 0; copy < endpoint->copies; copy++) {
        version_id held = self->fetch.copies[copy].version;
        if (is_servable(self, copy, held) && held.number > best.number)
            best = held;
    }
    if (best.number && best.number >= endpoint->request->version &&
        best.number >= self->served.number)
        endpoint_finish(endpoint, switch_copy(self, best));
}

static covey_status verify(subscriber *self)
{
    block_digests *digests = &self->fetch.copies[self->serving].digests;
    if (!covey_weights_current(&self->endpoint, NULL))
        return fail(COVEY_INVALID, "the subscriber serves no version");
    COVEY_TRY(block_digests_take(digests));
    char names[NAMES_LISTED * (NAME_TEXT_BYTES + sizeof ", \"\"")] = "";
    size_t count = 0, used = 0;
    const covey_block *block;
    for (size_t at = 0; (block = block_digests_difference(digests, &at));
         at = tensors_name_end(digests->set, at))
        if (count++ < NAMES_LISTED)
            used +=
                (size_t)sprintf(names + used, "%s\"%s\"", used ? ", " : "", NAME_TEXT(block->name));
    if (count <= 1)
        return count ? fail(COVEY_CORRUPT, "tensor %s differs from version %" PRIu64, names,
                            self->served.number)
                     : COVEY_OK;
    return fail(COVEY_CORRUPT, "%zu tensors differ from version %" PRIu64 ": %s%s", count,
                self->served.number, names, count > NAMES_LISTED ? " and more" : "");
}

static void work(covey_weights *endpoint)
{
    subscriber *self = subscriber_of(endpoint);
    const sync_request *request = endpoint->request;
    plans_unmap_invalidated(&self->fetch);
    if (open_update(self))
        update_without_hub(self);
    else if (request && request->type == REQUEST_VERIFY && request->begun)
        endpoint_finish(endpoint, verify(self));
}

static covey_status on_verdict(covey_ctx *ctx, endpoint_actor *actor,
                               const Wire__WeightsVerdict *verdict)
{
    (void)ctx;
    subscriber *self = subscriber_of(actor->endpoint);
    self->order = verdict->order;
    if (verdict_is_current(&self->endpoint, verdict) && open_update(self)) {
        covey_status status = verdict->status == COVEY_OK
                                  ? switch_copy(self, (version_id){verdict->version, verdict->era})
                                  : verdict->status;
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
    fetch_forget(&subscriber_of(endpoint)->fetch, copy);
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
            COVEY_ON(Wire__DescribeCopy, wire__describe_copy, on_describe),
            COVEY_ON(Wire__AwaitBuckets, wire__await_buckets, on_await));

static const endpoint_role subscriber_role = {.type = &weights_subscriber,
                                              .work = work,
                                              .report = report,
                                              .abandon = abandon,
                                              .forget = forget,
                                              .stop = stop};

/* ---- The program's calls ---- */

static covey_status take_options(covey_ctx *ctx, const covey_tensors *tensors,
                                 const covey_subscriber_options *options, subscriber *self)
{
    covey_weights *endpoint = &self->endpoint;
    COVEY_TRY(check_job_tensors(ctx, tensors));
    COVEY_TRY(endpoint_check_sets(tensors->transport, tensors, options->spare));
    COVEY_TRY(name_copy(options->model, "model", endpoint->model));
    COVEY_TRY(name_copy(options->group, "group", endpoint->group));
    COVEY_TRY(name_copy(options->backend, "backend", self->backend));
    COVEY_TRY(backend_require(tensors->transport, self->backend, &(int){0}));
    endpoint->delta = options->delta;
    if (*endpoint->group)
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
    COVEY_TRY(options_copy(given, sizeof options, &options));
    if (!weights)
        return fail(COVEY_INVALID, "the place for the subscriber is NULL");
    subscriber *self = calloc(1, sizeof *self);
    if (!self)
        return fail_no_memory();
    covey_status status = take_options(ctx, tensors, &options, self);
    if (status != COVEY_OK) {
        free(self);
        return status;
    }
    self->endpoint.role = &subscriber_role;
    self->endpoint.first_hub = hub;
    self->fetch = (fetcher){.backend = *self->backend ? self->backend : NULL,
                            .delta = options.delta,
                            .in_background = options.spare != NULL,
                            .writing = on_writing,
                            .advanced = on_advanced,
                            .ended = on_fetch_end};
    self->serving = options.spare != NULL; /* so that the first version lands in the first set */
    list_init(&self->followers);
    return endpoint_open(ctx, &self->endpoint, options.reconnect, tensors, options.spare, weights);
}

covey_future *covey_weights_update(covey_weights *endpoint, uint64_t at_least,
                                   const covey_sync_options *options)
{
    return endpoint_submit(endpoint, &subscriber_role, REQUEST_UPDATE, at_least, options);
}

covey_future *covey_weights_verify(covey_weights *endpoint, const covey_sync_options *options)
{
    return endpoint_submit(endpoint, &subscriber_role, REQUEST_VERIFY, 0, options);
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

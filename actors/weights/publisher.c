/* A publisher offers its set under an epoch, and tells readers whether that epoch still holds. */
#include "actors/buffer/buffer.h"
#include "actors/weights/endpoint.h"
#include "base/status.h"
#include "base/thread.h"
#include "rdma/tensors/digest.h"
#include "rdma/tensors/set.h"

#include <stdlib.h>

typedef struct {
    covey_weights endpoint;
    list_node node;    /* in `process`, from its opening until its actor's cleanup */
    uint64_t digested; /* the request that `endpoint.published` is for; the actor's own */
} publisher;

/*
 * The process's publishers. Each joins the hub from a thread of its own, so two that were opened in
 * a row can get there in either order. Only here is it known which of them was the first.
 */
static struct {
    pthread_mutex_t lock;
    list_node publishers;
} process = {PTHREAD_MUTEX_INITIALIZER, {&process.publishers, &process.publishers}};

static publisher *publisher_of(covey_weights *endpoint)
{
    return CONTAINER_OF(endpoint, publisher, endpoint);
}

static bool is_live(covey_weights *endpoint)
{
    pthread_mutex_lock(&endpoint->lock);
    bool live = !endpoint->closing && endpoint->lost.status == COVEY_OK;
    pthread_mutex_unlock(&endpoint->lock);
    return live;
}

static void forget(covey_weights *endpoint, uint32_t copy)
{
    (void)copy;
    free(endpoint->published);
    endpoint->published = NULL;
}

/* Makes `published` right for the open request. */
static covey_status digest_if_kept(covey_weights *endpoint)
{
    const covey_tensors *set = endpoint->sets[0];
    if (publisher_of(endpoint)->digested == endpoint->request->id)
        return COVEY_OK;
    forget(endpoint, 0);
    if (endpoint->request->options.keep &&
        !(endpoint->published = calloc(set->count + 1, sizeof(uint64_t))))
        return fail_no_memory();
    for (size_t i = 0; endpoint->published && i < set->count; i++) {
        box area = block_box(&set->blocks[i]);
        COVEY_TRY(boxes_digest(&set->blocks[i], &area, 1, &endpoint->published[i]));
    }
    publisher_of(endpoint)->digested = endpoint->request->id;
    return COVEY_OK;
}

static covey_status report(covey_weights *endpoint, bool joining)
{
    Wire__PublisherState state = WIRE__PUBLISHER_STATE__INIT;
    const sync_request *request = endpoint->request;
    pthread_mutex_lock(&endpoint->lock);
    if (request && request->begun && !request->cancelled)
        endpoint->offered = request->id;
    state.epoch = endpoint->offered;
    pthread_mutex_unlock(&endpoint->lock);
    state.joining = joining;
    state.generation = endpoint->generation;
    state.rank = endpoint->rank;
    state.ranks = endpoint->ranks;
    if (request) {
        state.version = request->version;
        state.subscribers = request->options.subscribers;
        state.keep = request->options.keep;
        state.expired = request->expired;
    }
    covey_status status = covey_send(endpoint->ctx, endpoint->hub, &state.base);
    if (state.epoch && request)
        (void)digest_if_kept(
            endpoint); /* while the subscribers read; on_verdict() reports a failure */
    return status;
}

static covey_status on_verdict(covey_ctx *ctx, endpoint_actor *self,
                               const Wire__WeightsVerdict *verdict)
{
    (void)ctx;
    covey_weights *endpoint = self->endpoint;
    if (!verdict_is_current(endpoint, verdict))
        return COVEY_OK;
    pthread_mutex_lock(&endpoint->lock);
    endpoint->last.holders = verdict->holders;
    endpoint->last.missed = verdict->missed;
    pthread_mutex_unlock(&endpoint->lock);
    endpoint_finish(endpoint,
                    verdict->status == COVEY_OK ? digest_if_kept(endpoint) : verdict->status);
    return COVEY_OK;
}

static covey_status on_await(covey_ctx *ctx, endpoint_actor *self, const Wire__AwaitBuckets *await)
{
    covey_weights *endpoint = self->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    bool offered = endpoint->offered == await->epoch;
    pthread_mutex_unlock(&endpoint->lock);
    if (!offered)
        return fail(COVEY_STALE, "publisher %u took the version back before it had been read",
                    endpoint->rank);
    if (!endpoint->request && !await->compared)
        return fail(COVEY_STALE, "the publish of rank %u ended during the read", endpoint->rank);
    COVEY_TRY(endpoint_set(endpoint, 0, &(const covey_tensors *){NULL}));
    Wire__Buckets buckets = WIRE__BUCKETS__INIT;
    buckets.count = ALL_BUCKETS;
    return covey_reply(ctx, &buckets.base);
}

static covey_status on_probe(covey_ctx *ctx, endpoint_actor *self, const Wire__WeightsProbe *probe)
{
    (void)probe;
    return is_live(self->endpoint) ? covey_reply(ctx, NULL)
                                   : fail(COVEY_STOPPED, "it is being closed");
}

static covey_status on_rejoin(covey_ctx *ctx, endpoint_actor *self,
                              const Wire__WeightsRejoin *rejoin)
{
    (void)ctx, (void)rejoin;
    self->endpoint->joined = false;
    endpoint_report(self->endpoint);
    return COVEY_OK;
}

static void stop(covey_weights *endpoint)
{
    forget(endpoint, 0);
    pthread_mutex_lock(&process.lock);
    list_remove(&publisher_of(endpoint)->node);
    pthread_mutex_unlock(&process.lock);
}

COVEY_ACTOR(weights_publisher, endpoint_actor, ENDPOINT_HANDLERS,
            COVEY_ON(Wire__WeightsProbe, wire__weights_probe, on_probe),
            COVEY_ON(Wire__WeightsRejoin, wire__weights_rejoin, on_rejoin),
            COVEY_ON(Wire__WeightsVerdict, wire__weights_verdict, on_verdict),
            COVEY_ON(Wire__AwaitBuckets, wire__await_buckets, on_await));

static const endpoint_role publisher_role = {&weights_publisher, report, endpoint_finish, forget,
                                             stop};

static covey_status publisher_open(covey_ctx *ctx, const covey_weights *start,
                                   covey_tensors *tensors, covey_weights **weights)
{
    assert_locked(&process.lock);
    LIST_FOR_EACH (node, &process.publishers) {
        covey_weights *other = &CONTAINER_OF(node, publisher, node)->endpoint;
        if (covey_ref_equal(other->hub, start->hub) && other->rank == start->rank && is_live(other))
            return fail_rank_taken(start->rank);
    }
    publisher *self = calloc(1, sizeof *self);
    if (!self)
        return fail_no_memory();
    self->endpoint = *start;
    COVEY_TRY(endpoint_open(ctx, &self->endpoint, tensors, NULL, weights));
    list_append(&process.publishers, &self->node);
    return COVEY_OK;
}

covey_status covey_weights_publisher(covey_ctx *ctx, covey_ref hub, covey_tensors *tensors,
                                     const covey_publisher_options *given, covey_weights **weights)
{
    covey_publisher_options options;
    covey_weights start = {.role = &publisher_role, .hub = hub};
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(check_job_tensors(ctx, tensors));
    COVEY_TRY(endpoint_place(ctx, options.rank, options.ranks, &start));
    if (!weights)
        return fail(COVEY_INVALID, "the place for the publisher is NULL");
    pthread_mutex_lock(&process.lock);
    covey_status status = publisher_open(ctx, &start, tensors, weights);
    pthread_mutex_unlock(&process.lock);
    return status;
}

covey_future *covey_weights_publish(covey_weights *endpoint, uint64_t version,
                                    const covey_sync_options *options)
{
    if (!version)
        return future_ended(fail(COVEY_INVALID, "versions start at 1"));
    return endpoint_submit(endpoint, &publisher_role, version, options);
}

void covey_weights_withdraw(covey_weights *endpoint)
{
    if (!endpoint || endpoint->role != &publisher_role)
        return;
    pthread_mutex_lock(&endpoint->lock);
    if (endpoint->open)
        endpoint->open->cancelled = true;
    if (endpoint->open || endpoint->offered)
        (void)endpoint_wake(
            endpoint); /* if this fails, a reader or the next publish tells the hub */
    endpoint->offered = 0;
    pthread_mutex_unlock(&endpoint->lock);
}

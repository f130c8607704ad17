/* A trainer's end: it offers its set under an epoch, and vouches for it to those who have read. */
#include "actors/buffer/buffer.h"
#include "actors/weights/endpoint.h"
#include "base/status.h"
#include "rdma/tensors/digest.h"
#include "rdma/tensors/set.h"

#include <stdlib.h>

typedef struct {
    covey_weights end;
    list_node node;    /* in `process`, from its opening until its actor's cleanup */
    uint64_t digested; /* the request that `end.published` is for; the actor's own */
} publisher;

/*
 * The process's publishers. Each joins the hub from a thread of its own, so two that were opened in
 * a row can get there in either order. Only here is it known which of them was the first.
 */
static struct {
    pthread_mutex_t lock;
    list_node publishers;
} process = {PTHREAD_MUTEX_INITIALIZER, {&process.publishers, &process.publishers}};

static publisher *publisher_of(covey_weights *end)
{
    return CONTAINER_OF(end, publisher, end);
}

static bool is_live(covey_weights *end)
{
    pthread_mutex_lock(&end->lock);
    bool live = !end->closing && end->lost == COVEY_OK;
    pthread_mutex_unlock(&end->lock);
    return live;
}

static void forget(covey_weights *end, uint32_t copy)
{
    (void)copy;
    free(end->published);
    end->published = NULL;
}

/* Makes `published` right for the open request. */
static covey_status digest_if_kept(covey_weights *end)
{
    const covey_tensors *set = end->sets[0];
    if (publisher_of(end)->digested == end->request->id)
        return COVEY_OK;
    forget(end, 0);
    if (end->request->options.keep && !(end->published = calloc(set->count + 1, sizeof(uint64_t))))
        return fail_no_memory();
    for (size_t i = 0; end->published && i < set->count; i++) {
        box area = block_box(&set->blocks[i]);
        COVEY_TRY(boxes_digest(&set->blocks[i], &area, 1, &end->published[i]));
    }
    publisher_of(end)->digested = end->request->id;
    return COVEY_OK;
}

static covey_status report(covey_weights *end, bool joining)
{
    Wire__PublisherState state = WIRE__PUBLISHER_STATE__INIT;
    const sync_request *request = end->request;
    pthread_mutex_lock(&end->lock);
    if (request && request->begun && !request->cancelled)
        end->offered = request->id;
    state.epoch = end->offered;
    pthread_mutex_unlock(&end->lock);
    state.joining = joining;
    state.generation = end->generation;
    state.rank = end->rank;
    state.ranks = end->ranks;
    if (request) {
        state.version = request->version;
        state.subscribers = request->options.subscribers;
        state.keep = request->options.keep;
        state.expired = request->expired;
    }
    covey_status status = covey_send(end->ctx, end->hub, &state.base);
    if (state.epoch && request)
        (void)digest_if_kept(end); /* while the subscribers read; on_verdict() reports a failure */
    return status;
}

static covey_status on_verdict(covey_ctx *ctx, end_actor *self, const Wire__WeightsVerdict *verdict)
{
    (void)ctx;
    covey_weights *end = self->end;
    if (!end_hears(end, verdict))
        return COVEY_OK;
    pthread_mutex_lock(&end->lock);
    end->last.holders = verdict->holders;
    end->last.missed = verdict->missed;
    pthread_mutex_unlock(&end->lock);
    end_finish(end, verdict->status == COVEY_OK ? digest_if_kept(end) : verdict->status);
    return COVEY_OK;
}

static covey_status on_await(covey_ctx *ctx, end_actor *self, const Wire__AwaitBuckets *await)
{
    covey_weights *end = self->end;
    pthread_mutex_lock(&end->lock);
    bool offered = end->offered == await->epoch;
    pthread_mutex_unlock(&end->lock);
    if (!offered)
        return fail(COVEY_STALE, "publisher %u took the version back before it had been read",
                    end->rank);
    if (!end->request && !await->compared)
        return fail(COVEY_STALE, "the publish of rank %u ended during the read", end->rank);
    COVEY_TRY(end_set(end, 0, &(const covey_tensors *){NULL}));
    Wire__Buckets buckets = WIRE__BUCKETS__INIT;
    buckets.count = ALL_BUCKETS;
    return covey_reply(ctx, &buckets.base);
}

static covey_status on_probe(covey_ctx *ctx, end_actor *self, const Wire__WeightsProbe *probe)
{
    (void)probe;
    return is_live(self->end) ? covey_reply(ctx, NULL) : fail(COVEY_STOPPED, "it is being closed");
}

static covey_status on_rejoin(covey_ctx *ctx, end_actor *self, const Wire__WeightsRejoin *rejoin)
{
    (void)ctx, (void)rejoin;
    self->end->joined = false;
    end_report(self->end);
    return COVEY_OK;
}

static void stop(covey_weights *end)
{
    forget(end, 0);
    pthread_mutex_lock(&process.lock);
    list_remove(&publisher_of(end)->node);
    pthread_mutex_unlock(&process.lock);
}

COVEY_ACTOR(weights_publisher, end_actor, END_HANDLERS,
            COVEY_ON(Wire__WeightsProbe, wire__weights_probe, on_probe),
            COVEY_ON(Wire__WeightsRejoin, wire__weights_rejoin, on_rejoin),
            COVEY_ON(Wire__WeightsVerdict, wire__weights_verdict, on_verdict),
            COVEY_ON(Wire__AwaitBuckets, wire__await_buckets, on_await));

static const end_role publisher_role = {&weights_publisher, report, end_finish, forget, stop};

/* Under the process's lock. */
static covey_status publisher_open(covey_ctx *ctx, const covey_weights *start,
                                   covey_tensors *tensors, covey_weights **weights)
{
    LIST_FOR_EACH (node, &process.publishers) {
        covey_weights *other = &CONTAINER_OF(node, publisher, node)->end;
        if (covey_ref_equal(other->hub, start->hub) && other->rank == start->rank && is_live(other))
            return fail_rank_taken(start->rank);
    }
    publisher *self = calloc(1, sizeof *self);
    if (!self)
        return fail_no_memory();
    self->end = *start;
    COVEY_TRY(end_open(ctx, &self->end, tensors, NULL, weights));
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
    COVEY_TRY(end_place(ctx, options.rank, options.ranks, &start));
    if (!weights)
        return fail(COVEY_INVALID, "the place for the publisher is NULL");
    pthread_mutex_lock(&process.lock);
    covey_status status = publisher_open(ctx, &start, tensors, weights);
    pthread_mutex_unlock(&process.lock);
    return status;
}

covey_future *covey_weights_publish(covey_weights *end, uint64_t version,
                                    const covey_sync_options *options)
{
    if (!version)
        return future_ended(fail(COVEY_INVALID, "versions start at 1"));
    return end_submit(end, &publisher_role, version, options);
}

void covey_weights_withdraw(covey_weights *end)
{
    if (!end || end->role != &publisher_role)
        return;
    pthread_mutex_lock(&end->lock);
    if (end->open)
        end->open->cancelled = true;
    if (end->open || end->offered)
        (void)end_wake(end); /* or the hub learns of it from a reader or the next publish */
    end->offered = 0;
    pthread_mutex_unlock(&end->lock);
}

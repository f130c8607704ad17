/* A trainer's end: it offers its set under a ticket, and vouches for it to those who have read. */
#include "actors/tensors/buffer.h"
#include "actors/tensors/end.h"
#include "base/status.h"

#include <stdlib.h>

static covey_status report(covey_weights *end, bool joining)
{
    Wire__PublisherState state = WIRE__PUBLISHER_STATE__INIT;
    const sync_request *request = end->request;
    pthread_mutex_lock(&end->lock);
    if (request && request->begun && !request->cancelled)
        end->offered = request->id;
    state.ticket = end->offered;
    pthread_mutex_unlock(&end->lock);
    state.joining = joining;
    state.opened = end->opened;
    state.rank = end->rank;
    state.ranks = end->ranks;
    if (request) {
        state.version = request->version;
        state.subscribers = request->options.subscribers;
        state.keep = request->options.keep;
        state.expired = request->expired;
    }
    return covey_send(end->ctx, end->hub, &state.base);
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
    end_finish(end, verdict->status);
    return COVEY_OK;
}

static covey_status on_await(covey_ctx *ctx, end_actor *self, const Wire__AwaitBuckets *await)
{
    pthread_mutex_lock(&self->end->lock);
    bool good = self->end->offered == await->ticket;
    pthread_mutex_unlock(&self->end->lock);
    if (!good)
        return fail(COVEY_STALE, "publisher %u took the version back before it had been read",
                    self->end->rank);
    Wire__Buckets buckets = WIRE__BUCKETS__INIT;
    buckets.count = ALL_BUCKETS;
    return covey_reply(ctx, &buckets.base);
}

COVEY_ACTOR(weights_publisher, end_actor, END_HANDLERS,
            COVEY_ON(Wire__WeightsVerdict, wire__weights_verdict, on_verdict),
            COVEY_ON(Wire__AwaitBuckets, wire__await_buckets, on_await));

static const end_role publisher_role = {&weights_publisher, report, end_finish, NULL};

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
    covey_weights *end = malloc(sizeof *end);
    if (!end)
        return fail_no_memory();
    *end = start;
    return end_open(ctx, end, tensors, NULL, weights);
}

covey_future *covey_weights_publish(covey_weights *publisher, uint64_t version,
                                    const covey_sync_options *options)
{
    if (!version)
        return future_ended(fail(COVEY_INVALID, "versions start at 1"));
    return end_submit(publisher, &publisher_role, version, options);
}

void covey_weights_withdraw(covey_weights *publisher)
{
    if (!publisher || publisher->role != &publisher_role)
        return;
    pthread_mutex_lock(&publisher->lock);
    if (publisher->open)
        publisher->open->cancelled = true;
    if (publisher->open || publisher->offered)
        (void)end_wake(publisher); /* or the hub learns of it from a reader or the next publish */
    publisher->offered = 0;
    pthread_mutex_unlock(&publisher->lock);
}

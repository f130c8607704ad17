#include "actors/cast/results.h"

#include "actors/cast/sender.h"
#include "base/clock.h"

#include <covey/mesh.h>
#include <stdio.h>
#include <string.h>

/* covey_mesh_choose() avoids a rank for this long after a message has missed it. */
#define UNWELL_TIME COVEY_SECONDS(1)

/* ---- The future ---- */

static uint32_t result_count(const mesh_cast *cast)
{
    return cast->spec.one_way ? 0 : cast->spec.route->count;
}

static size_t rank_of(const mesh_cast *cast, uint32_t index)
{
    return cast->spec.only_rank ? cast->spec.only_rank - 1 : index;
}

static void cast_destroy(covey_future *future)
{
    mesh_cast *cast = (mesh_cast *)future;
    for (uint32_t i = 0; cast->results.hold_memory && i < result_count(cast); i++) {
        free(cast->results.ranks[i].cause);
        reply_clear(&cast->results.ranks[i].reply);
    }
    reply_clear(&cast->results.reduced);
    subtotals_clear(&cast->results.subtotals);
    blob_release(cast->spec.content.shared);
    free(cast->results.first_cause);
    free(cast->order.barrier.lifted);
    arena_clear(&cast->memory);
    route_release(cast->spec.route);
    free(cast);
}

static void on_cancel(loop_task *task)
{
    mesh_cast *cast = CONTAINER_OF(task, mesh_cast, results.cancel);
    results_give_up(cast, COVEY_CANCELLED,
                    cast->results.fails_fast && cast->results.has_failed
                        ? "the call was cancelled, since another rank failed"
                        : "the call was cancelled");
    covey_future_release(&cast->future);
}

static void cast_cancel(covey_future *future)
{
    mesh_cast *cast = (mesh_cast *)future;
    if (atomic_exchange(&cast->results.cancel_posted, true))
        return;
    covey_future_retain(future);
    cast->results.cancel.run = on_cancel;
    loop_post(cast->job->loop, &cast->results.cancel);
}

static void cast_fail_fast(covey_future *future)
{
    cast_results *results = &((mesh_cast *)future)->results;
    results->fails_fast = true;
    if (results->has_failed)
        covey_future_cancel(future);
}

static size_t cast_count(const covey_future *future)
{
    return result_count((const mesh_cast *)future);
}

static covey_status result_read(const rank_result *result)
{
    if (!atomic_load_explicit(&result->known, memory_order_acquire))
        return fail(COVEY_PENDING, "that rank has not answered yet");
    if (result->status == COVEY_OK)
        return COVEY_OK;
    return fail(result->status, "%s",
                result->cause ? result->cause : covey_status_name(result->status));
}

static covey_status cast_result(covey_future *future, size_t index)
{
    return result_read(&((mesh_cast *)future)->results.ranks[index]);
}

static covey_status cast_reply(covey_future *future, size_t index, reply_slot **reply)
{
    mesh_cast *cast = (mesh_cast *)future;
    if (!cast->spec.reduction) {
        *reply = &cast->results.ranks[index].reply;
        return cast_result(future, index);
    }
    *reply = &cast->results.reduced;
    return index ? fail(COVEY_INVALID, "a reduction has only reply 0") : covey_wait_for(future, 0);
}

static size_t cast_rank(const covey_future *future)
{
    return ((const mesh_cast *)future)->spec.only_rank - 1;
}

const future_kind cast_kind = {.destroy = cast_destroy,
                               .cancel = cast_cancel,
                               .fail_fast = cast_fail_fast,
                               .count = cast_count,
                               .result = cast_result,
                               .reply = cast_reply,
                               .rank = cast_rank,
                               .borrows_loop = true};

/* Gives results, in the order of arrival, to the covey_mesh_next() calls that wait. */
static void takers_serve(mesh_cast *cast)
{
    cast_results *results = &cast->results;
    for (;;) {
        lock_take(&cast->future.lock);
        bool spent = results->taken == result_count(cast);
        list_node *node =
            spent || results->taken < results->arrived ? list_shift(&results->takers) : NULL;
        uint32_t index = node && !spent ? results->ranks[results->taken++].arrival : 0;
        lock_drop(&cast->future.lock);
        if (!node)
            return;
        covey_token *taker = CONTAINER_OF(node, covey_token, parked);
        covey_status status = spent ? fail(COVEY_STOPPED, "every rank's result has been taken")
                                    : result_read(&results->ranks[index]);
        status = status == COVEY_STOPPED && !spent ? COVEY_FAILED : status;
        taker->rank = spent ? SIZE_MAX : rank_of(cast, index);
        if (status == COVEY_OK) {
            message_view reply = envelope_message_view(results->ranks[index].reply.mail);
            call_answer(taker, &reply);
        }
        call_settle(taker, status, covey_error());
    }
}

covey_future *covey_mesh_next(covey_future *call)
{
    if (!call || call->kind != &cast_kind) {
        covey_status status = call ? covey_wait_for(call, 0) : COVEY_OK;
        return future_ended(status != COVEY_OK && status != COVEY_PENDING
                                ? status
                                : fail(COVEY_INVALID, "that is not a mesh's future"));
    }
    mesh_cast *cast = (mesh_cast *)call;
    covey_token *taker = call_create(cast->job->runtime, COVEY_FOREVER);
    if (!taker)
        return future_ended(COVEY_NO_MEMORY);
    taker->shared = true; /* a cancel would lose a result; cancelling the call ends it */
    taker->whole = covey_future_retain(call);
    lock_take(&call->lock);
    list_append(&cast->results.takers, &call_retain(taker)->parked);
    lock_drop(&call->lock);
    takers_serve(cast);
    return &taker->future;
}

/* ---- Results, on the loop ---- */

static void cast_conclude(mesh_cast *cast)
{
    cast_results *results = &cast->results;
    /* Every rank has answered, so it is queued. Say so first, so that the caller finds room. */
    if (!results->given_up)
        cast_note_queued(cast);
    if (cast_is_call(cast)) {
        open_calls_remove(&cast->job->runtime->calls, &cast->open);
        const tracer *trace = runtime_tracer(cast->job->runtime);
        if (trace)
            trace->call(cast->job->runtime, cast->type, cast->open.began, results->first_status);
    }
    const Covey__Values *values = subtotals_finish(&results->subtotals, cast->spec.reduction);
    if (values && results->first_status == COVEY_OK) {
        message_view total = message_view_wrap(&values->base);
        if (!(results->reduced.mail = envelope_encoded(&total, NULL)))
            results->first_status = COVEY_NO_MEMORY;
    }
    subtotals_clear(&results->subtotals);
    bool unfired = loop_timer_stop(cast->job->loop, &cast->deadline);
    (void)future_end(&cast->future, results->first_status, results->first_cause);
    if (unfired)
        covey_future_release(&cast->future);
}

/* Follows the results of each report. */
static void results_publish(mesh_cast *cast)
{
    if (cast->results.arrived == cast->results.known)
        return;
    lock_take(&cast->future.lock);
    cast->results.arrived = cast->results.known;
    bool awaited = !list_empty(&cast->results.takers);
    lock_drop(&cast->future.lock);
    if (awaited)
        takers_serve(cast);
    if (cast->results.known == result_count(cast))
        cast_conclude(cast);
}

static bool result_is_due(const mesh_cast *cast, uint32_t index)
{
    return index < result_count(cast) &&
           !atomic_load_explicit(&cast->results.ranks[index].known, memory_order_relaxed);
}

/* Call it once the rank's result is filled in. */
static inline void result_note(mesh_cast *cast, uint32_t index, const Wire__RankFailure *failure)
{
    const cast_route *route = cast->spec.route;
    if (cast_is_call(cast)) {
        _Atomic uint32_t *answered = &route->group->ranks[route->ranks[index]].answered;
        atomic_store_explicit(answered, atomic_load_explicit(answered, memory_order_relaxed) + 1,
                              memory_order_relaxed);
    }
    if (cast->spec.on_result)
        cast->spec.on_result(cast->spec.arg, route->ranks[index], failure);
    atomic_store_explicit(&cast->results.ranks[index].known, true, memory_order_release);
    cast->results.ranks[cast->results.known++].arrival = index;
}

static void failure_bounce(mesh_cast *cast, uint32_t rank, const Wire__RankFailure *failure)
{
    covey_runtime *runtime = cast->job->runtime;
    request_bounce(
        runtime, runtime_ref(runtime, cast->spec.sender),
        members_ref(cast->spec.route->group, rank),
        failure->status == COVEY_PEER_LOST ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED, failure->cause,
        cast->results.bounced && cast_is_large(&cast->spec) ? NULL : &cast->spec.content);
    cast->results.bounced = true;
}

static void failure_take(mesh_cast *cast, const Wire__RankFailure *failure)
{
    const cast_route *route = cast->spec.route;
    uint32_t index = failure->index;
    if (cast->spec.one_way ? index >= route->count : !result_is_due(cast, index))
        return;
    if (cast->spec.operation == OPERATION_MESSAGE &&
        (failure->status == COVEY_NOT_DELIVERED || failure->death))
        route->group->ranks[route->ranks[index]].unwell_until = clock_after(UNWELL_TIME);
    if (cast->spec.one_way) {
        failure_bounce(cast, route->ranks[index], failure);
        return;
    }
    rank_result *slot = &cast->results.ranks[index];
    slot->status =
        failure->status == COVEY_PENDING ? COVEY_FAILED : status_never_ok(failure->status);
    slot->cause = strdup(failure->cause);
    cast->results.hold_memory = true;
    if (cast->results.first_status == COVEY_OK) {
        cast->results.first_status = slot->status;
        if (asprintf(&cast->results.first_cause, "%s rank %zu: %s",
                     route->group->name ? route->group->name : "host", rank_of(cast, index),
                     failure->cause) < 0)
            cast->results.first_cause = NULL;
        cast->results.has_failed = true;
        if (cast->results.fails_fast && !cast->results.given_up)
            cast_cancel(&cast->future); /* it only posts a task, so this report is taken whole */
    }
    result_note(cast, index, failure);
}

/* For a failure that is found here, and not reported. */
static void rank_fail(mesh_cast *cast, uint32_t index, covey_status status, const char *cause)
{
    Wire__Death unknown = WIRE__DEATH__INIT;
    Wire__RankFailure failure = WIRE__RANK_FAILURE__INIT;
    failure.index = index;
    failure.status = status;
    failure.cause = (char *)cause;
    failure.death = status == COVEY_PEER_LOST ? &unknown : NULL;
    failure_take(cast, &failure);
}

static void reply_take(mesh_cast *cast, uint32_t index, const message_view *reply)
{
    if (!result_is_due(cast, index))
        return;
    cast->results.hold_memory = true;
    if (*reply->type && !(cast->results.ranks[index].reply.mail = envelope_encoded(reply, NULL)))
        rank_fail(cast, index, COVEY_NO_MEMORY, "out of memory");
    else
        result_note(cast, index, NULL);
}

static void subtotal_take(mesh_cast *cast, const Wire__Subtotal *more)
{
    if (cast->results.known == result_count(cast))
        return;
    covey_status status = subtotals_add(&cast->results.subtotals, cast->spec.reduction, more);
    uint32_t end = more->first + more->count;
    for (uint32_t index = more->first; index < end && index < result_count(cast); index++) {
        if (status != COVEY_OK)
            rank_fail(cast, index, status, covey_error());
        else if (result_is_due(cast, index))
            result_note(cast, index, NULL);
    }
}

/* After its last report. Results that have not come were lost with a relay. */
static void subcast_end(subcast *sub)
{
    mesh_cast *cast = sub->cast;
    list_remove(&sub->node);
    for (uint32_t at = 0; at < sub->count && cast->results.known < result_count(cast); at++) {
        if (result_is_due(cast, subcast_index(sub, at)))
            rank_fail(cast, subcast_index(sub, at), COVEY_PEER_LOST,
                      "its result was lost on the way");
    }
    results_publish(cast);
    if (--cast->order.undone)
        return;
    if (cast->spec.one_way)
        (void)future_end(&cast->future, COVEY_OK, NULL);
    covey_future_release(&cast->future);
}

typedef struct {
    const subcast *sub;
    uint32_t index;
} fence_search;

static void fence_visit(net_peer *proc, void *arg)
{
    const fence_search *wanted = arg;
    uint32_t index;
    if (route_find_process(wanted->sub->cast->spec.route, proc->root.process, &index) &&
        index == wanted->index)
        relay_fence(wanted->sub->relay, proc);
}

/*
 * A rank whose host was lost stops holding direct messages back, yet the cast may still come out of
 * a buffer there. So fence it off first. Direct messages may go to a newer proc than the handle
 * knows of, so every peer with that rank is told. A proc that is known to have exited needs none.
 */
static void failure_fence(const subcast *sub, const Wire__RankFailure *failure)
{
    const cast_route *route = sub->cast->spec.route;
    const Wire__Death *death = failure->death;
    if (sub->cast->spec.operation != OPERATION_MESSAGE || !sub->relay || sub->queued ||
        failure->status != COVEY_PEER_LOST || !death || death->signal || death->exit_code ||
        !route->procs || failure->index >= route->count)
        return;
    local_job *job = sub->cast->job;
    covey_ref known = members_ref(route->group, route->ranks[failure->index]);
    net_peer *proc = NULL;
    if (known.process != job->runtime->self.process) /* so that it is among the peers */
        (void)net_peer_get(job->net, &known, &proc);
    net_peers_visit(job->net, fence_visit, &(fence_search){sub, failure->index});
    net_peer_release(proc);
}

void results_take_report(void *arg, const Wire__Report *report, const message_view *payload)
{
    subcast *sub = arg;
    mesh_cast *cast = sub->cast;
    for (size_t at = 0; cast->header.actor && at + 2 <= report->n_full; at += 2) {
        for (uint32_t index = report->full[at];
             index < report->full[at + 1] && index < cast->spec.route->count; index++)
            cast_note_full(cast, index);
    }
    for (size_t i = 0; i < report->n_failures; i++) {
        failure_fence(sub, report->failures[i]);
        failure_take(cast, report->failures[i]);
    }
    uint32_t index;
    message_view reply;
    for (reply_reader reader = {report, payload, 0, 0}; reply_next(&reader, &index, &reply);)
        reply_take(cast, index, &reply);
    for (size_t i = 0; i < report->n_subtotals; i++)
        subtotal_take(cast, report->subtotals[i]);
    cast_note_progress(sub, report); /* after the bounces, which need the message */
    results_publish(cast);
    if (report->done)
        subcast_end(sub);
}

void results_fail_unsent(subcast *sub)
{
    mesh_cast *cast = sub->cast;
    covey_token *own = sub == &cast->order.first ? cast->own.call : NULL;
    /* A send that is in its own rank's mailbox must not come back as "not delivered". */
    bool own_has_it = own && cast->spec.one_way && future_status(&own->future) == COVEY_OK;
    for (uint32_t at = 0; at < sub->count && !cast->withdrawn; at++) {
        if (!own_has_it || subcast_index(sub, at) != cast->own.index)
            rank_fail(cast, subcast_index(sub, at), COVEY_NO_MEMORY, "out of memory");
    }
    call_release(own);
    results_take_report(sub, &(Wire__Report){.queued = true, .done = true}, &(message_view){0});
}

void results_give_up(mesh_cast *cast, covey_status status, const char *cause)
{
    assert_on_loop(cast->job->loop);
    if (future_status(&cast->future) != COVEY_PENDING)
        return;
    cast->results.given_up = true;
    for (uint32_t index = 0; index < result_count(cast); index++)
        rank_fail(cast, index, status, cause);
    results_publish(cast);
    LIST_FOR_EACH (node, &cast->order.under_way)
        relay_cancel(CONTAINER_OF(node, subcast, node)->relay);
}

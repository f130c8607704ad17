/* A cast's results, one for each rank. */
#include "actors/cast/cast_state.h"

#include "actors/cast/gather.h"
#include "base/clock.h"

#include <covey/mesh.h>
#include <stdio.h>
#include <string.h>

/* ---- The future ---- */

static uint32_t result_count(const cast *sent)
{
    return sent->asked.one_way ? 0 : sent->asked.way->count;
}

static size_t rank_of(const cast *sent, uint32_t index)
{
    return sent->asked.only_rank ? sent->asked.only_rank - 1 : index;
}

static void cast_destroy(covey_future *future)
{
    cast *sent = (cast *)future;
    for (uint32_t i = 0; sent->results_hold_memory && i < result_count(sent); i++) {
        free(sent->results[i].cause);
        reply_clear(&sent->results[i].reply);
    }
    reply_clear(&sent->reduced);
    values_clear(&sent->total);
    blob_release(sent->asked.content.shared);
    free(sent->first_cause);
    free(sent->barrier.lifted);
    arena_clear(&sent->memory);
    route_release(sent->asked.way);
    free(sent);
}

static void cast_cancel(covey_future *future)
{
    cast *sent = (cast *)future;
    if (atomic_exchange(&sent->cancel_posted, true))
        return;
    covey_future_retain(future);
    loop_post(sent->job->loop, &sent->cancel);
}

static size_t cast_count(const covey_future *future)
{
    return result_count((const cast *)future);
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
    return result_read(&((cast *)future)->results[index]);
}

static covey_status cast_reply(covey_future *future, size_t index, reply_slot **reply)
{
    cast *sent = (cast *)future;
    if (!sent->asked.reduction) {
        *reply = &sent->results[index].reply;
        return cast_result(future, index);
    }
    *reply = &sent->reduced;
    return index ? fail(COVEY_INVALID, "a reduction has only reply 0") : covey_wait_for(future, 0);
}

static size_t cast_rank(const covey_future *future)
{
    return ((const cast *)future)->asked.only_rank - 1;
}

const reply_kind cast_kind = {
    {.destroy = cast_destroy, .cancel = cast_cancel, .count = cast_count, .result = reply_result},
    cast_result,
    cast_reply,
    cast_rank};

static void takers_serve(cast *sent)
{
    for (;;) {
        lock_take(&sent->future.lock);
        bool spent = sent->taken == result_count(sent);
        list_node *node = spent || sent->taken < sent->arrived ? list_shift(&sent->takers) : NULL;
        uint32_t index = node && !spent ? sent->results[sent->taken++].arrival : 0;
        lock_drop(&sent->future.lock);
        if (!node)
            return;
        covey_token *taker = CONTAINER_OF(node, covey_token, parked);
        covey_status status = spent ? fail(COVEY_STOPPED, "every rank's result has been taken")
                                    : result_read(&sent->results[index]);
        status = status == COVEY_STOPPED && !spent ? COVEY_FAILED : status;
        taker->rank = spent ? SIZE_MAX : rank_of(sent, index);
        if (status == COVEY_OK) {
            message_view reply = envelope_message_view(sent->results[index].reply.mail);
            call_answer(taker, &reply);
        }
        call_settle(taker, status, covey_error());
    }
}

covey_future *covey_mesh_next(covey_future *call)
{
    if (!call || call->kind != &cast_kind.base) {
        covey_status status = call ? covey_wait_for(call, 0) : COVEY_OK;
        return future_ended(status != COVEY_OK && status != COVEY_PENDING
                                ? status
                                : fail(COVEY_INVALID, "that is not a mesh's future"));
    }
    cast *sent = (cast *)call;
    covey_token *taker = call_create(sent->job->runtime, COVEY_FOREVER);
    if (!taker)
        return future_ended(COVEY_NO_MEMORY);
    taker->shared = true; /* a cancel would lose a result; cancelling the call ends it */
    lock_take(&call->lock);
    list_append(&sent->takers, &call_retain(taker)->parked);
    lock_drop(&call->lock);
    takers_serve(sent);
    return &taker->future;
}

/* ---- Results, on the loop ---- */

static void cast_conclude(cast *sent)
{
    if (!sent->given_up) /* first, so that whoever is woken finds room */
        cast_note_queued(sent);
    if (sent->counted) {
        runtime_uncount_call(sent->job->runtime, NULL);
        const tracer *trace = runtime_tracer(sent->job->runtime);
        if (trace)
            trace->call(sent->job->runtime, sent->asked.sender, sent->type, sent->began,
                        sent->first_status);
    }
    lock_take(&sent->job->lock);
    list_remove(&sent->open);
    lock_drop(&sent->job->lock);
    if (sent->total.started) {
        message_view total = message_view_wrap(&sent->total.values.base);
        if (!(sent->reduced.mail = envelope_encoded(&total, NULL)) &&
            sent->first_status == COVEY_OK)
            sent->first_status = COVEY_NO_MEMORY;
    }
    bool unfired = loop_timer_stop(sent->job->loop, &sent->deadline);
    (void)future_end(&sent->future, sent->first_status, sent->first_cause);
    if (unfired)
        covey_future_release(&sent->future);
}

/* Follows each batch of results. */
static void results_publish(cast *sent)
{
    if (sent->arrived == sent->known)
        return;
    lock_take(&sent->future.lock);
    sent->arrived = sent->known;
    bool awaited = !list_empty(&sent->takers);
    lock_drop(&sent->future.lock);
    if (awaited)
        takers_serve(sent);
    if (sent->known == result_count(sent))
        cast_conclude(sent);
}

static bool result_is_due(const cast *sent, uint32_t index)
{
    return index < result_count(sent) &&
           !atomic_load_explicit(&sent->results[index].known, memory_order_relaxed);
}

/* Once its slot is filled in. */
static inline void result_note(cast *sent, uint32_t index, const Wire__RankFailure *failure)
{
    const route *way = sent->asked.way;
    if (sent->counted) {
        _Atomic uint32_t *answered = &way->group->ranks[way->ranks[index]].answered;
        atomic_store_explicit(answered, atomic_load_explicit(answered, memory_order_relaxed) + 1,
                              memory_order_relaxed);
    }
    if (sent->asked.on_result)
        sent->asked.on_result(sent->asked.arg, way->ranks[index], failure);
    atomic_store_explicit(&sent->results[index].known, true, memory_order_release);
    sent->results[sent->known++].arrival = index;
}

static void failure_bounce(cast *sent, uint32_t rank, const Wire__RankFailure *failure)
{
    covey_runtime *runtime = sent->job->runtime;
    request_bounce(runtime, runtime_ref(runtime, sent->asked.sender),
                   members_ref(sent->asked.way->group, rank),
                   failure->status == COVEY_PEER_LOST ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED,
                   failure->cause,
                   sent->bounced && cast_is_large(&sent->asked) ? NULL : &sent->asked.content);
    sent->bounced = true;
}

static void failure_take(cast *sent, const Wire__RankFailure *failure)
{
    const route *way = sent->asked.way;
    uint32_t index = failure->index;
    if (sent->asked.one_way ? index >= way->count : !result_is_due(sent, index))
        return;
    if (sent->asked.operation == OPERATION_MESSAGE &&
        (failure->status == COVEY_NOT_DELIVERED || failure->death))
        way->group->ranks[way->ranks[index]].unwell_until = clock_after(COVEY_SECONDS(1));
    if (sent->asked.one_way) {
        failure_bounce(sent, way->ranks[index], failure);
        return;
    }
    rank_result *slot = &sent->results[index];
    slot->status =
        failure->status == COVEY_PENDING ? COVEY_FAILED : status_never_ok(failure->status);
    slot->cause = strdup(failure->cause);
    sent->results_hold_memory = true;
    if (sent->first_status == COVEY_OK) {
        sent->first_status = slot->status;
        if (asprintf(&sent->first_cause, "%s rank %zu: %s",
                     way->group->name ? way->group->name : "host", rank_of(sent, index),
                     failure->cause) < 0)
            sent->first_cause = NULL;
    }
    result_note(sent, index, failure);
}

/* For a failure that is found here, and not reported. */
static void rank_fail(cast *sent, uint32_t index, covey_status status, const char *cause)
{
    Wire__Death unknown = WIRE__DEATH__INIT;
    Wire__RankFailure failure = WIRE__RANK_FAILURE__INIT;
    failure.index = index;
    failure.status = status;
    failure.cause = (char *)cause;
    failure.death = status == COVEY_PEER_LOST ? &unknown : NULL;
    failure_take(sent, &failure);
}

static void reply_take(cast *sent, uint32_t index, const message_view *reply)
{
    if (!result_is_due(sent, index))
        return;
    sent->results_hold_memory = true;
    if (*reply->type && !(sent->results[index].reply.mail = envelope_encoded(reply, NULL)))
        rank_fail(sent, index, COVEY_NO_MEMORY, "out of memory");
    else
        result_note(sent, index, NULL);
}

static void total_take(cast *sent, const Wire__Report *report)
{
    if (sent->known == result_count(sent))
        return;
    covey_status status = values_fold(&sent->total, sent->asked.reduction, report->total);
    for (size_t at = 0; at + 2 <= report->n_reduced; at += 2) {
        uint32_t end = report->reduced[at + 1];
        for (uint32_t index = report->reduced[at]; index < end && index < result_count(sent);
             index++) {
            if (status != COVEY_OK)
                rank_fail(sent, index, status, covey_error());
            else if (result_is_due(sent, index))
                result_note(sent, index, NULL);
        }
    }
}

static void leg_end(cast_leg *leg)
{
    cast *sent = leg->sent;
    list_remove(&leg->node);
    for (uint32_t at = 0; at < leg->count && sent->known < result_count(sent); at++) {
        if (result_is_due(sent, leg_index(leg, at)))
            rank_fail(sent, leg_index(leg, at), COVEY_PEER_LOST, "its result was lost on the way");
    }
    results_publish(sent);
    if (--sent->legs_undone)
        return;
    if (sent->asked.one_way)
        (void)future_end(&sent->future, COVEY_OK, NULL);
    covey_future_release(&sent->future);
}

typedef struct {
    const cast_leg *leg;
    uint32_t index;
} fence;

static void fence_visit(net_peer *proc, void *arg)
{
    const fence *wanted = arg;
    uint32_t index;
    if (route_find_process(wanted->leg->sent->asked.way, proc->root.process, &index) &&
        index == wanted->index)
        relay_fence(wanted->leg->relay, proc);
}

/*
 * A message whose host was lost before it was queued may yet come out of a buffer there. Direct
 * messages may go to a newer proc than the handle knows of, so each one of that rank is told.
 */
static void failure_fence(const cast_leg *leg, const Wire__RankFailure *failure)
{
    const route *way = leg->sent->asked.way;
    const Wire__Death *death = failure->death;
    if (leg->sent->asked.operation != OPERATION_MESSAGE || !leg->relay || leg->queued ||
        failure->status != COVEY_PEER_LOST || !death || death->signal || death->exit_code ||
        !way->procs || failure->index >= way->count)
        return;
    job_state *job = leg->sent->job;
    covey_ref known = members_ref(way->group, way->ranks[failure->index]);
    net_peer *proc = NULL;
    if (known.process != job->runtime->self.process) /* so that it is among the peers */
        (void)net_peer_get(job->net, &known, &proc);
    net_peers_visit(job->net, fence_visit, &(fence){leg, failure->index});
    net_peer_release(proc);
}

void leg_on_report(void *arg, const Wire__Report *report, const message_view *payload)
{
    cast_leg *leg = arg;
    cast *sent = leg->sent;
    for (size_t at = 0; sent->header.actor && at + 2 <= report->n_full; at += 2) {
        for (uint32_t index = report->full[at];
             index < report->full[at + 1] && index < sent->asked.way->count; index++)
            cast_note_full(sent, index);
    }
    for (size_t i = 0; i < report->n_failures; i++) {
        failure_fence(leg, report->failures[i]);
        failure_take(sent, report->failures[i]);
    }
    uint32_t index;
    message_view reply;
    for (reply_reader reader = {report, payload, 0, 0}; reply_next(&reader, &index, &reply);)
        reply_take(sent, index, &reply);
    if (report->total)
        total_take(sent, report);
    cast_note_progress(leg, report); /* after the bounces, which need the message */
    results_publish(sent);
    if (report->done)
        leg_end(leg);
}

void leg_fail_short(cast_leg *leg)
{
    cast *sent = leg->sent;
    covey_token *own = leg == &sent->first_leg ? sent->own_call : NULL;
    /* A send that is in its own rank's mailbox must not come back as "not delivered". */
    bool own_has_it = own && sent->asked.one_way && future_status(&own->future) == COVEY_OK;
    for (uint32_t at = 0; at < leg->count && !sent->withdrawn; at++) {
        if (!own_has_it || leg_index(leg, at) != sent->own_index)
            rank_fail(sent, leg_index(leg, at), COVEY_NO_MEMORY, "out of memory");
    }
    call_release(own);
    leg_on_report(leg, &(Wire__Report){.queued = true, .done = true}, &(message_view){0});
}

static void cast_give_up(cast *sent, covey_status status, const char *cause)
{
    if (future_status(&sent->future) == COVEY_PENDING) {
        sent->given_up = true;
        for (uint32_t index = 0; index < result_count(sent); index++)
            rank_fail(sent, index, status, cause);
        results_publish(sent);
        LIST_FOR_EACH (node, &sent->under_way)
            relay_cancel(CONTAINER_OF(node, cast_leg, node)->relay);
    }
    covey_future_release(&sent->future);
}

void cast_on_cancel(loop_task *task)
{
    cast_give_up(CONTAINER_OF(task, cast, cancel), COVEY_CANCELLED, "the call was cancelled");
}

void cast_on_deadline(loop_timer *timer)
{
    cast *sent = CONTAINER_OF(timer, cast, deadline);
    char cause[NAME_BYTES + 64];
    (void)snprintf(cause, sizeof cause, "no answer to %s within %.3g s", sent->type,
                   clock_seconds(sent->asked.timeout));
    cast_give_up(sent, COVEY_DEADLINE, cause);
}

/* A cast's results, one for each rank. */
#include "actors/job/cast_state.h"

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
    for (uint32_t i = 0; i < result_count(sent); i++) {
        free(sent->results[i].cause);
        reply_clear(&sent->results[i].reply);
    }
    reply_clear(&sent->reduced);
    values_clear(&sent->total);
    blob_release(sent->asked.content.shared);
    free(sent->first_cause);
    free(sent->reached);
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
        taker->rank = spent ? SIZE_MAX : rank_of(sent, index);
        if (status == COVEY_OK) {
            parcel reply = letter_parcel(sent->results[index].reply.mail);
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
        parcel total = parcel_wrap(&sent->total.values.base);
        if (!(sent->reduced.mail = letter_encoded(&total, NULL)) && sent->first_status == COVEY_OK)
            sent->first_status = COVEY_NO_MEMORY;
    }
    bool unfired = loop_timer_stop(sent->job->loop, &sent->deadline);
    (void)future_end(&sent->future, sent->first_status, sent->first_cause);
    if (unfired)
        covey_future_release(&sent->future);
}

static void rank_note(cast *sent, uint32_t rank, const Wire__Result *result)
{
    members *group = sent->asked.way->group;
    if (sent->asked.operation != OPERATION_MESSAGE)
        return;
    if (!sent->asked.one_way)
        atomic_fetch_sub_explicit(&group->ranks[rank].busy, 1, memory_order_relaxed);
    if (result->status == COVEY_NOT_DELIVERED || result->death)
        group->ranks[rank].unwell_until = clock_after(COVEY_SECONDS(1));
    if (!sent->asked.one_way || result->status == COVEY_OK)
        return;
    covey_runtime *runtime = sent->job->runtime;
    request_bounce(runtime, runtime_ref(runtime, sent->asked.sender), members_ref(group, rank),
                   result->status == COVEY_PEER_LOST ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED,
                   result->text,
                   sent->bounced && cast_is_large(&sent->asked) ? NULL : &sent->asked.content);
    sent->bounced = true;
}

static void result_take(cast *sent, const Wire__Result *result, const parcel *payload)
{
    const route *way = sent->asked.way;
    uint32_t index = result->index;
    if (index >= way->count || (!sent->asked.one_way && sent->results[index].known))
        return;
    rank_note(sent, way->ranks[index], result);
    if (sent->asked.one_way)
        return;
    rank_result *slot = &sent->results[index];
    slot->status = result->status;
    if (result->status != COVEY_OK) {
        slot->cause = strdup(result->text);
    } else if (*result->text) {
        parcel reply =
            payload ? *payload : (parcel){.data = result->data.data, .length = result->data.len};
        reply.type = result->text;
        slot->status =
            (slot->reply.mail = letter_encoded(&reply, NULL)) ? COVEY_OK : COVEY_NO_MEMORY;
    }
    if (slot->status != COVEY_OK && sent->first_status == COVEY_OK) {
        sent->first_status = slot->status;
        if (asprintf(&sent->first_cause, "%s rank %zu: %s",
                     way->group->name ? way->group->name : "host", rank_of(sent, index),
                     slot->cause ? slot->cause : "out of memory") < 0)
            sent->first_cause = NULL;
    }
    if (sent->asked.on_result)
        sent->asked.on_result(sent->asked.arg, way->ranks[index], result);
    atomic_store_explicit(&slot->known, true, memory_order_release);

    lock_take(&sent->future.lock);
    sent->results[sent->arrived++].arrival = index;
    bool awaited = !list_empty(&sent->takers);
    lock_drop(&sent->future.lock);
    if (awaited)
        takers_serve(sent);
    if (sent->arrived == way->count)
        cast_conclude(sent);
}

void cast_fill_results(cast *sent, covey_status status, const char *cause)
{
    Wire__Death unknown = WIRE__DEATH__INIT;
    Wire__Result result = WIRE__RESULT__INIT;
    result.status = status;
    result.text = (char *)cause;
    result.death = status == COVEY_PEER_LOST ? &unknown : NULL;
    for (; sent->arrived < result_count(sent) && result.index < result_count(sent); result.index++)
        result_take(sent, &result, NULL);
}

static void reduced_take(cast *sent, const Wire__Report *report)
{
    if (future_status(&sent->future) != COVEY_PENDING)
        return;
    Wire__Result result = WIRE__RESULT__INIT;
    char cause[ERROR_MESSAGE_BYTES] = "";
    result.status = values_fold(&sent->total, sent->asked.reduction, report->total);
    if (result.status != COVEY_OK)
        (void)snprintf(cause, sizeof cause, "%s", covey_error());
    result.text = cause;
    for (size_t i = 0; i < report->n_reduced; i++) {
        result.index = report->reduced[i];
        result_take(sent, &result, NULL);
    }
}

void cast_on_report(void *arg, const Wire__Report *report, const parcel *payload)
{
    cast *sent = arg;
    for (size_t i = 0; i < report->n_full; i++) {
        if (report->full[i] < sent->asked.way->count && sent->header.actor)
            cast_note_full(sent, report->full[i]);
    }
    if (!sent->asked.one_way) /* first, so that whoever is woken finds room */
        cast_note_progress(sent, report);
    for (size_t i = 0; i < report->n_results; i++)
        result_take(sent, report->results[i], payload);
    if (report->total)
        reduced_take(sent, report);
    if (sent->asked.one_way) /* last, since bounces need the message */
        cast_note_progress(sent, report);
    if (!report->done)
        return;
    sent->relay = NULL;
    cast_fill_results(sent, COVEY_PEER_LOST, "its result was lost on the way");
    if (sent->asked.one_way)
        (void)future_end(&sent->future, COVEY_OK, NULL);
    covey_future_release(&sent->future);
}

static void cast_give_up(cast *sent, covey_status status, const char *cause)
{
    if (future_status(&sent->future) == COVEY_PENDING) {
        cast_fill_results(sent, status, cause);
        if (sent->relay)
            relay_cancel(sent->relay);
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

/* What a relay tells its parent, and when. */
#include "actors/cast/relay_state.h"

#include "base/clock.h"
#include "base/log.h"

/* How long replies wait for others to share a report. */
#define GATHER_TIME COVEY_MILLISECONDS(1)
#define GATHER_BYTES ((size_t)256 << 10)

void relay_free(relay *cast)
{
    job_state *job = cast->job;
    list_remove(&cast->node);
    (void)map_remove(&job->relays->relays_by_id, cast->id);
    if (cast->origin)
        origin_close(job, cast->origin, cast->header->sequence);
    (void)loop_timer_stop(job->loop, &cast->flush_timer);
    (void)loop_timer_stop(job->loop, &cast->orphan_timer);
    (void)loop_timer_stop(job->loop, &cast->slow_timer);
    net_peer_release(cast->parent);
    blob_release(cast->payload.shared);
    stops_release(cast->stops);
    map_clear(&cast->by_number);
    map_clear(&cast->skipped);
    gather_clear(&cast->batch);
    gather_clear(&cast->endings);
    arena_clear(&cast->memory);
    free(cast);
}

void relay_report_to(net_peer *to, const frame_header *of_cast, const Wire__Report *report,
                     const message_view *payload)
{
    frame content = {
        .header = {.kind = FRAME_REPORT, .target = of_cast->target, .call = of_cast->call},
        .meta = message_view_wrap(&report->base),
        .payload = *payload};
    net_peer_send(to, &content, of_cast->call, false);
}

void relay_report(relay *cast, const Wire__Report *report, const message_view *payload)
{
    if (cast->sink)
        cast->sink(cast->sink_arg, report, payload);
    else if (cast->parent)
        relay_report_to(cast->parent, &cast->parent_header, report, payload);
}

void relay_flush(relay *cast)
{
    if (!cast->sink && !cast->parent && !cast->abandoned)
        return; /* until it has a parent again */
    message_view payload;
    Wire__Report report = gather_report(&cast->batch, &payload);
    cast->told_queued = !cast->unqueued;
    report.queued = cast->told_queued;
    report.done = !cast->undone;
    report.slow = cast->slow;
    relay_report(cast, &report, &payload);
    gather_clear(&cast->batch);
    if (report.done)
        relay_free(cast);
}

void relay_on_flush_task(loop_task *task)
{
    relay *cast = CONTAINER_OF(task, relay, flush);
    cast->flush_posted = false;
    relay_flush(cast);
}

void relay_on_flush_timer(loop_timer *timer)
{
    relay *cast = CONTAINER_OF(timer, relay, flush_timer);
    cast->flush_timed = false;
    if (!cast->flush_posted)
        relay_flush(cast);
}

/* Only a running call's news may wait: usually the call is done before the timer is. */
void relay_review(relay *cast)
{
    if (!cast->unqueued && cast->payload.shared) {
        blob_release(cast->payload.shared);
        cast->payload = (message_view){0};
    }
    const gathered *batch = &cast->batch;
    bool news = !gather_is_empty(batch) || (!cast->unqueued && !cast->told_queued);
    bool urgent = cast->sink || batch->full.count || batch->data.count > GATHER_BYTES ||
                  cast->header->operation != OPERATION_MESSAGE;
    if (cast->flush_posted) {
        return;
    } else if (!cast->undone || (news && urgent)) {
        cast->flush_posted = true;
        loop_post(cast->job->loop, &cast->flush);
    } else if (news && !cast->flush_timed) {
        cast->flush_timed = true;
        loop_timer_start(cast->job->loop, &cast->flush_timer, clock_after(GATHER_TIME));
    }
}

void relay_add_full(relay *cast, uint32_t index)
{
    (void)gather_range(&cast->batch, &cast->batch.full, index, index + 1);
}

static bool keeps_endings(const relay *cast)
{
    operation what = cast->header->operation;
    return (what == OPERATION_SPAWN || what == OPERATION_MONITOR) && !cast->sink;
}

void relay_add_failure(relay *cast, uint32_t index, covey_status status, const char *cause,
                       const Wire__Death *death)
{
    Wire__RankFailure failure = WIRE__RANK_FAILURE__INIT;
    failure.index = index;
    failure.status = status;
    failure.cause = (char *)cause;
    failure.death = (Wire__Death *)death;
    if (gather_failure(&cast->batch, &failure) != COVEY_OK && cast->header->one_way)
        log_write(COVEY_LOG_ERROR, "no memory to tell the sender that a %s missed a rank: %s",
                  cast->header->type, cause);
    if (keeps_endings(cast))
        (void)gather_failure(&cast->endings, &failure);
}

/* A large reply goes in a report of its own, which spares a copy. */
static void reply_pass(relay *cast, uint32_t index, const message_view *reply)
{
    uint32_t entry[] = {index, 0, (uint32_t)reply->length};
    Wire__Report report = WIRE__REPORT__INIT;
    report.replies = entry;
    report.n_replies = 3;
    report.types = (char **)&reply->type;
    report.n_types = 1;
    relay_report(cast, &report, reply);
}

void relay_add_reply(relay *cast, uint32_t index, const message_view *reply)
{
    gathered *batch = &cast->batch;
    if (cast->header->reduction) {
        covey_status status = values_fold_view(&batch->total, cast->header->reduction, reply);
        if (status == COVEY_OK)
            (void)gather_range(batch, &batch->reduced, index, index + 1);
        else
            relay_add_failure(cast, index, status, covey_error(), NULL);
    } else if (reply->length > SMALL_MESSAGE_BYTES && (cast->sink || cast->parent)) {
        reply_pass(cast, index, reply);
    } else {
        (void)gather_reply(batch, index, reply);
        if (keeps_endings(cast))
            (void)gather_reply(&cast->endings, index, reply);
    }
}

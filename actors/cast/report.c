/* What a relay tells its parent, and when. */
#include "actors/cast/relay_state.h"

#include "base/clock.h"
#include "base/log.h"

/* How long replies wait for others to share a report. */
#define GATHER_TIME COVEY_MILLISECONDS(1)
#define GATHER_BYTES ((size_t)256 << 10)

void relay_free(cast_relay *relay)
{
    job_state *job = relay->job;
    list_remove(&relay->listed);
    (void)map_remove(&job->relays->relays_by_id, relay->id);
    if (relay->origin)
        origin_close(job, relay->origin, relay->header->sequence);
    (void)loop_timer_stop(job->loop, &relay->flush_timer);
    (void)loop_timer_stop(job->loop, &relay->orphan_timer);
    (void)loop_timer_stop(job->loop, &relay->slow_timer);
    net_peer_release(relay->parent);
    blob_release(relay->payload.shared);
    tree_release(relay->tree);
    map_clear(&relay->by_number);
    map_clear(&relay->skipped);
    gather_clear(&relay->batch);
    gather_clear(&relay->endings);
    arena_clear(&relay->memory);
    free(relay);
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

void relay_report(cast_relay *relay, const Wire__Report *report, const message_view *payload)
{
    if (relay->sink)
        relay->sink(relay->sink_arg, report, payload);
    else if (relay->parent)
        relay_report_to(relay->parent, &relay->parent_header, report, payload);
}

void relay_flush(cast_relay *relay)
{
    if (!relay->sink && !relay->parent && !relay->abandoned)
        return; /* until it has a parent again */
    message_view payload;
    Wire__Report report = gather_report(&relay->batch, &payload);
    relay->told_queued = !relay->unqueued;
    report.queued = relay->told_queued;
    report.done = !relay->undone;
    report.slow = relay->slow;
    relay_report(relay, &report, &payload);
    gather_clear(&relay->batch);
    if (report.done)
        relay_free(relay);
}

void relay_on_flush_task(loop_task *task)
{
    cast_relay *relay = CONTAINER_OF(task, cast_relay, flush);
    relay->flush_posted = false;
    relay_flush(relay);
}

void relay_on_flush_timer(loop_timer *timer)
{
    cast_relay *relay = CONTAINER_OF(timer, cast_relay, flush_timer);
    relay->flush_timed = false;
    if (!relay->flush_posted)
        relay_flush(relay);
}

/* Only a running call's news may wait: usually the call is done before the timer is. */
void relay_review(cast_relay *relay)
{
    if (!relay->unqueued && relay->payload.shared) {
        blob_release(relay->payload.shared);
        relay->payload = (message_view){0};
    }
    const report_batch *batch = &relay->batch;
    bool news = !gather_is_empty(batch) || (!relay->unqueued && !relay->told_queued);
    bool urgent = relay->sink || batch->full.count || batch->data.count > GATHER_BYTES ||
                  relay->header->operation != OPERATION_MESSAGE;
    if (relay->flush_posted) {
        return;
    } else if (!relay->undone || (news && urgent)) {
        relay->flush_posted = true;
        loop_post(relay->job->loop, &relay->flush);
    } else if (news && !relay->flush_timed) {
        relay->flush_timed = true;
        loop_timer_start(relay->job->loop, &relay->flush_timer, clock_after(GATHER_TIME));
    }
}

void relay_add_full(cast_relay *relay, uint32_t index)
{
    (void)gather_range(&relay->batch, &relay->batch.full, index, index + 1);
}

static bool keeps_endings(const cast_relay *relay)
{
    operation what = relay->header->operation;
    return (what == OPERATION_SPAWN || what == OPERATION_MONITOR) && !relay->sink;
}

void relay_add_failure(cast_relay *relay, uint32_t index, covey_status status, const char *cause,
                       const Wire__Death *death)
{
    Wire__RankFailure failure = WIRE__RANK_FAILURE__INIT;
    failure.index = index;
    failure.status = status;
    failure.cause = (char *)cause;
    failure.death = (Wire__Death *)death;
    if (gather_failure(&relay->batch, &failure) != COVEY_OK && relay->header->one_way)
        log_write(COVEY_LOG_ERROR, "no memory to tell the sender that a %s missed a rank: %s",
                  relay->header->type, cause);
    if (keeps_endings(relay))
        (void)gather_failure(&relay->endings, &failure);
}

/* A large reply goes in a report of its own, which spares a copy. */
static void reply_pass(cast_relay *relay, uint32_t index, const message_view *reply)
{
    uint32_t entry[] = {index, 0, (uint32_t)reply->length};
    Wire__Report report = WIRE__REPORT__INIT;
    report.replies = entry;
    report.n_replies = 3;
    report.types = (char **)&reply->type;
    report.n_types = 1;
    relay_report(relay, &report, reply);
}

void relay_add_reply(cast_relay *relay, uint32_t index, const message_view *reply)
{
    report_batch *batch = &relay->batch;
    if (relay->header->reduction) {
        covey_status status = values_fold_view(&batch->total, relay->header->reduction, reply);
        if (status == COVEY_OK)
            (void)gather_range(batch, &batch->reduced, index, index + 1);
        else
            relay_add_failure(relay, index, status, covey_error(), NULL);
    } else if (reply->length > SMALL_MESSAGE_BYTES && (relay->sink || relay->parent)) {
        reply_pass(relay, index, reply);
    } else {
        (void)gather_reply(batch, index, reply);
        if (keeps_endings(relay))
            (void)gather_reply(&relay->endings, index, reply);
    }
}

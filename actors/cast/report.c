#include "actors/cast/report.h"

#include "actors/cast/relay.h"
#include "base/clock.h"
#include "base/log.h"

/* Replies wait this long, or until they are this large, for others to share their report. */
#define GATHER_TIME COVEY_MILLISECONDS(1)
#define GATHER_BYTES ((size_t)256 << 10)

static frame report_frame(const frame_header *of_cast, const Wire__Report *report,
                          const message_view *payload)
{
    return (frame){
        .header = {.kind = FRAME_REPORT, .target = of_cast->target, .call = of_cast->call},
        .meta = message_view_wrap(&report->base),
        .payload = *payload};
}

void report_send(net_peer *to, const frame_header *of_cast, const Wire__Report *report,
                 const message_view *payload)
{
    frame content = report_frame(of_cast, report, payload);
    net_peer_send(to, &content, of_cast->call, false);
}

void reports_withdraw(net_peer *to, const frame_header *of_cast)
{
    answers_withdraw(
        to,
        &(frame_header){.kind = FRAME_REPORT, .target = of_cast->target, .call = of_cast->call});
}

static void parent_send(cast_relay *relay, const Wire__Report *report, const message_view *payload,
                        uint16_t flags)
{
    frame content = report_frame(&relay->parent_header, report, payload);
    content.header.flags = flags;
    answer_send(relay->parent, &content, relay->parent_header.call, relay->header->sender->process);
}

/* Large replies go in a report of their own, so that they can be withdrawn and nothing else is. */
static void parent_report(cast_relay *relay, const Wire__Report *report,
                          const message_view *payload)
{
    if (payload->length <= SMALL_MESSAGE_BYTES) {
        parent_send(relay, report, payload, 0);
        return;
    }
    Wire__Report replies = WIRE__REPORT__INIT, rest = *report;
    replies.replies = report->replies;
    replies.n_replies = report->n_replies;
    replies.types = report->types;
    replies.n_types = report->n_types;
    parent_send(relay, &replies, payload, FRAME_WITHDRAWABLE);
    rest.n_replies = rest.n_types = 0;
    if (protobuf_c_message_get_packed_size(&rest.base))
        parent_send(relay, &rest, &(message_view){0}, 0);
}

static void relay_report(cast_relay *relay, const Wire__Report *report, const message_view *payload)
{
    if (relay->sink)
        relay->sink(relay->sink_arg, report, payload);
    else if (relay->parent)
        parent_report(relay, report, payload);
}

void relay_report_again(cast_relay *relay)
{
    relay->up.told_queued = false;
    message_view payload;
    Wire__Report earlier = gather_report(&relay->up.endings, &payload);
    relay_report(relay, &earlier, &payload);
}

void relay_flush(cast_relay *relay)
{
    if (relay->up.flush == FLUSH_POSTED)
        return;
    if (!relay->sink && !relay->parent && relay->state != RELAY_ABANDONED)
        return; /* until it has a parent again */
    message_view payload;
    Wire__Report report = gather_report(&relay->up.gathered, &payload);
    relay->up.told_queued = !relay->down.unqueued;
    report.queued = relay->up.told_queued;
    report.done = list_empty(&relay->down.open);
    report.slow = relay->up.slow;
    relay_report(relay, &report, &payload);
    gather_clear(&relay->up.gathered);
    if (report.done)
        relay_free(relay);
}

static void on_flush_task(loop_task *task)
{
    cast_relay *relay = CONTAINER_OF(task, cast_relay, up.task);
    relay->up.flush = FLUSH_IDLE;
    relay_flush(relay);
}

static void on_flush_timer(loop_timer *timer)
{
    on_flush_task(&CONTAINER_OF(timer, cast_relay, up.timer)->up.task);
}

/* Only reports on an OPERATION_MESSAGE are delayed: usually it ends meanwhile, and one will do. */
void relay_review(cast_relay *relay)
{
    if (!relay->down.unqueued && relay->payload.shared) {
        blob_release(relay->payload.shared);
        relay->payload = (message_view){0};
    }
    const gathered_results *gathered = &relay->up.gathered;
    bool news = !gather_is_empty(gathered) || (!relay->down.unqueued && !relay->up.told_queued);
    bool urgent = relay->sink || gathered->full.count || gathered->data.count > GATHER_BYTES ||
                  relay->header->operation != OPERATION_MESSAGE;
    relay_reports *up = &relay->up;
    if (up->flush != FLUSH_POSTED && (list_empty(&relay->down.open) || (news && urgent))) {
        if (up->flush == FLUSH_TIMED)
            (void)loop_timer_stop(relay->job->loop, &up->timer);
        up->flush = FLUSH_POSTED;
        up->task.run = on_flush_task;
        loop_post(relay->job->loop, &up->task);
    } else if (up->flush == FLUSH_IDLE && news) {
        up->flush = FLUSH_TIMED;
        up->timer.fire = on_flush_timer;
        loop_timer_start(relay->job->loop, &up->timer, clock_after(GATHER_TIME));
    }
}

void relay_add_full(cast_relay *relay, uint32_t index)
{
    (void)gather_range(&relay->up.gathered.full, index, index + 1);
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
    if (gather_failure(&relay->up.gathered, &failure) != COVEY_OK && relay->header->one_way)
        log_write(COVEY_LOG_ERROR, "no memory to tell the sender that a %s missed a rank: %s",
                  relay->header->type, cause);
    if (keeps_endings(relay))
        (void)gather_failure(&relay->up.endings, &failure);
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
    gathered_results *gathered = &relay->up.gathered;
    if (relay->state != RELAY_RUNNING && !relay->sink &&
        relay->header->operation == OPERATION_MESSAGE)
        return; /* the caller has given up */
    if (relay->header->reduction) {
        covey_status status =
            subtotals_add_reply(&gathered->subtotals, relay->header->reduction, index, reply);
        if (status != COVEY_OK)
            relay_add_failure(relay, index, status, covey_error(), NULL);
    } else if (reply->length > SMALL_MESSAGE_BYTES && (relay->sink || relay->parent)) {
        reply_pass(relay, index, reply);
    } else {
        (void)gather_reply(gathered, index, reply);
        if (keeps_endings(relay))
            (void)gather_reply(&relay->up.endings, index, reply);
    }
}

static void subtotal_take(cast_relay *relay, const Wire__Subtotal *more)
{
    covey_status status =
        subtotals_add(&relay->up.gathered.subtotals, relay->header->reduction, more);
    for (uint32_t i = 0; status != COVEY_OK && i < more->count; i++)
        relay_add_failure(relay, more->first + i, status, covey_error(), NULL);
}

void relay_add_report(cast_relay *relay, const Wire__Report *report, const message_view *payload)
{
    if (relay->sink) { /* there is no further hop to gather for */
        Wire__Report news = *report;
        news.queued = news.done = false;
        relay_report(relay, &news, payload);
        return;
    }
    for (size_t i = 0; i < report->n_failures; i++) {
        const Wire__RankFailure *failure = report->failures[i];
        relay_add_failure(relay, failure->index, failure->status, failure->cause, failure->death);
    }
    uint32_t index;
    message_view reply;
    for (reply_reader reader = {report, payload, 0, 0}; reply_next(&reader, &index, &reply);)
        relay_add_reply(relay, index, &reply);
    gathered_results *gathered = &relay->up.gathered;
    (void)gather_ranges(&gathered->full, report->full, report->n_full);
    (void)gather_ranges(&gathered->reached, report->reached, report->n_reached);
    for (size_t i = 0; i < report->n_subtotals; i++)
        subtotal_take(relay, report->subtotals[i]);
}

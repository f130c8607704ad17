/*
 * Order is kept here, at the sender. A cast leaves for a proc after the earlier casts to it, and
 * once the direct messages before it have arrived there. A direct message waits in turn, in peer.c,
 * while an earlier cast to its proc is not yet queued.
 *
 * Casts leave in the order of issue, and each waits only a moment for direct messages. Then it
 * leaves without the procs that are behind. For each of those a *hold* joins that proc's queue, and
 * leaves as a leg of its own in its turn. So a slow proc keeps no other waiting.
 */
#include "actors/cast/cast_state.h"

#include "base/clock.h"
#include "base/settings.h"

/* Many round trips: leaving in pieces costs a new route. */
#define PATIENCE COVEY_MILLISECONDS(2)

typedef struct {
    cast_leg leg;
    uint32_t index;
    uint32_t mail;   /* how much direct mail it still follows */
    list_node queue; /* a ring with no head: the procs' `holds` has the oldest */
} hold;

/* The direct messages to one process that were on their way when the cast was issued. */
typedef struct direct_mail {
    struct direct_mail *next;
    cast *sent;
    uint32_t index;
    covey_future *arrival; /* NULL once that has been seen */
    bool awaited;          /* by the whole cast */
    uint32_t lost_epoch;   /* if the link was lost instead */
    hold *follower;
    future_watcher watcher;
    loop_task arrived;
} direct_mail;

/* Starting and killing procs waits for nothing: it may be the only way out of a wait. */
static bool is_urgent(const cast *sent)
{
    const cast_request *asked = &sent->asked;
    return sent->forced ||
           (asked->way->group->kind == MEMBERS_PROCS &&
            (asked->operation == OPERATION_SPAWN || asked->operation == OPERATION_KILL));
}

/* ---- Legs ---- */

static void leg_depart(cast_leg *leg)
{
    cast *sent = leg->sent;
    const route *way = sent->asked.way;
    sent->header.epoch = leg->epoch ? leg->epoch : sent->barrier.epoch;
    relay_origin origin = {.header = &sent->header,
                           .payload = &sent->asked.content,
                           .sink = leg_on_report,
                           .arg = leg};
    if (leg == &sent->first_leg) {
        origin.own_call = sent->own_call;
        origin.own_index = sent->own_index;
        origin.own_filled = sent->own_filled;
    }
    if (!leg->indices)
        origin.stops = stops_retain(way->stops);
    if (origin.stops || route_stops(way, leg->indices, leg->count, &origin.stops) == COVEY_OK)
        leg->relay = relay_begin(sent->job, &origin);
    stops_release(origin.stops);
    list_append(&sent->under_way, &leg->node);
    if (!leg->relay)
        leg_fail_short(leg);
    else if (sent->given_up)
        relay_cancel(leg->relay);
}

/* ---- Holds ---- */

static hold *hold_of(list_node *queue)
{
    return CONTAINER_OF(queue, hold, queue);
}

/* The cast's hold for a result index. It is the newest of its queue, while holds are being made. */
static hold *hold_find(const cast *sent, uint32_t index)
{
    const route *way = sent->asked.way;
    hold *oldest = map_get(&way->procs->holds, way->proc_ranks[index]);
    hold *newest = oldest ? hold_of(oldest->queue.previous) : NULL;
    return newest && newest->leg.sent == sent ? newest : NULL;
}

static hold *hold_add(cast *sent, uint32_t index)
{
    const route *way = sent->asked.way;
    hold *oldest = map_get(&way->procs->holds, way->proc_ranks[index]);
    hold *made = arena_alloc(&sent->memory, sizeof *made);
    if (!made || (!oldest && map_put(&way->procs->holds, way->proc_ranks[index], made) != COVEY_OK))
        return NULL;
    *made = (hold){.leg = {.sent = sent, .indices = &made->index, .count = 1}, .index = index};
    list_init(&made->queue);
    if (oldest)
        list_append(&oldest->queue, &made->queue);
    list_append(&sent->held, &made->leg.node);
    sent->first_leg.count--;
    return made;
}

static void hold_remove(hold *waiting)
{
    const route *way = waiting->leg.sent->asked.way;
    uint32_t proc = way->proc_ranks[waiting->index];
    if (list_empty(&waiting->queue))
        (void)map_remove(&way->procs->holds, proc);
    else if (map_get(&way->procs->holds, proc) == waiting) /* a key that is there takes no memory */
        (void)map_put(&way->procs->holds, proc, hold_of(waiting->queue.next));
    list_remove(&waiting->queue);
    list_remove(&waiting->leg.node);
}

/* Lets the holds go whose turn has come at one of the route's procs. */
static void holds_review(const route *way, uint32_t index)
{
    for (hold *oldest;
         (oldest = map_get(&way->procs->holds, way->proc_ranks[index])) && !oldest->mail;) {
        hold_remove(oldest);
        leg_depart(&oldest->leg);
    }
}

/* The sender's own proc has the cast already. */
static bool can_hold(const cast *sent, uint32_t index)
{
    return !sent->own_call || index != sent->own_index;
}

/* Makes a hold for each proc that is behind, and leaves the first leg the rest. */
static covey_status holds_make(cast *sent)
{
    const route *way = sent->asked.way;
    uint32_t index;
    MAP_FOR_EACH (entry, &way->procs->holds) {
        if (route_find(way, (uint32_t)entry->key, &index) && can_hold(sent, index) &&
            !hold_add(sent, index))
            return COVEY_NO_MEMORY;
    }
    for (direct_mail *mail = sent->mail; mail; mail = mail->next) {
        if ((!mail->arrival && !mail->lost_epoch) || !can_hold(sent, mail->index))
            continue;
        hold *known = hold_find(sent, mail->index);
        if (!(mail->follower = known ? known : hold_add(sent, mail->index)))
            return COVEY_NO_MEMORY;
        mail->follower->mail += mail->arrival != NULL;
        if (mail->lost_epoch)
            mail->follower->leg.epoch = barrier_epoch(sent->job->net);
    }
    if (list_empty(&sent->held))
        return COVEY_OK;
    uint32_t *rest = arena_alloc(&sent->memory, way->count * sizeof *rest);
    if (!rest)
        return COVEY_NO_MEMORY;
    sent->first_leg.indices = rest;
    for (index = 0; index < way->count; index++) {
        if (!hold_find(sent, index))
            *rest++ = index;
    }
    return COVEY_OK;
}

/* ---- Casts ---- */

static void cast_depart(cast *sent)
{
    const route *way = sent->asked.way;
    cast_leg *first = &sent->first_leg;
    *first = (cast_leg){.sent = sent, .count = way->count};
    if (sent->withdrawn || (way->procs && !is_urgent(sent) && holds_make(sent) != COVEY_OK)) {
        LIST_FOR_EACH (node, &sent->held)
            hold_remove(CONTAINER_OF(node, hold, leg.node));
        first->count = way->count;
        sent->legs_unqueued = sent->legs_undone = 1;
        list_append(&sent->under_way, &first->node);
        leg_fail_short(first);
        return;
    }
    sent->legs_unqueued = sent->legs_undone = way->count - first->count + !!first->count;
    if (first->count)
        leg_depart(first);
    else /* so that it counts against these ranks alone */
        cast_note_progress(first, &(Wire__Report){.slow = true});
    for (direct_mail *mail = sent->mail; mail; mail = mail->next) {
        if (mail->lost_epoch)
            holds_review(way, mail->index);
    }
}

static void unsent_review(job_state *job)
{
    for (;;) {
        lock_take(&job->lock);
        cast *oldest = list_empty(&job->casts->unsent)
                           ? NULL
                           : CONTAINER_OF(job->casts->unsent.next, cast, unsent);
        bool leaves = oldest && oldest->ready && !oldest->awaited_mail;
        if (leaves)
            list_remove(&oldest->unsent);
        lock_drop(&job->lock);
        if (!leaves)
            return;
        cast_depart(oldest);
    }
}

static void on_patience_end(loop_timer *timer)
{
    cast *sent = CONTAINER_OF(timer, cast, patience);
    for (direct_mail *mail = sent->mail; mail; mail = mail->next)
        mail->awaited = false;
    sent->awaited_mail = 0;
    unsent_review(sent->job);
}

static void on_mail_arrived(loop_task *task)
{
    direct_mail *mail = CONTAINER_OF(task, direct_mail, arrived);
    cast *sent = mail->sent;
    if (future_status(mail->arrival) != COVEY_OK)
        mail->lost_epoch = barrier_epoch(sent->job->net);
    covey_future_release(mail->arrival);
    mail->arrival = NULL;
    if (mail->follower) {
        if (mail->lost_epoch)
            mail->follower->leg.epoch = mail->lost_epoch;
        mail->follower->mail--;
        holds_review(sent->asked.way, mail->index);
    } else if (mail->awaited && --sent->awaited_mail == 0) {
        (void)loop_timer_stop(sent->job->loop, &sent->patience);
        unsent_review(sent->job);
    }
    covey_future_release(&sent->future);
}

static void on_arrival(future_watcher *watcher, covey_future *arrival)
{
    (void)arrival;
    direct_mail *mail = CONTAINER_OF(watcher, direct_mail, watcher);
    loop_post(mail->sent->job->loop, &mail->arrived);
}

/* It does not wait whole for a proc that is known to be behind, nor if that is its only one. */
static void on_start(loop_task *task)
{
    cast *sent = CONTAINER_OF(task, cast, start);
    const route *way = sent->asked.way;
    for (direct_mail *mail = sent->mail; mail; mail = mail->next) {
        mail->awaited =
            way->count > 1 && !map_get(&way->procs->holds, way->proc_ranks[mail->index]);
        sent->awaited_mail += mail->awaited;
        covey_future_retain(&sent->future);
        future_watch(mail->arrival, &mail->watcher);
    }
    if (sent->awaited_mail)
        loop_timer_start(sent->job->loop, &sent->patience, sent->began + PATIENCE);
    sent->ready = true;
    unsent_review(sent->job);
}

/* A stop of procs, whose earlier mail may be for one that never starts. */
static void on_stop_overdue(loop_timer *timer)
{
    cast *sent = CONTAINER_OF(timer, cast, deadline);
    sent->forced = true;
    while (!list_empty(&sent->held)) {
        hold *waiting = CONTAINER_OF(sent->held.next, hold, leg.node);
        hold_remove(waiting);
        leg_depart(&waiting->leg);
        holds_review(sent->asked.way, waiting->index);
    }
    covey_future_release(&sent->future);
}

void cast_start(cast *sent)
{
    const cast_request *asked = &sent->asked;
    covey_duration timeout = sent->counted ? asked->timeout : COVEY_FOREVER;
    sent->start.run = on_start;
    sent->patience.fire = on_patience_end;
    sent->deadline.fire = cast_on_deadline;
    if (asked->operation == OPERATION_STOP && asked->way->group->kind == MEMBERS_PROCS) {
        sent->deadline.fire = on_stop_overdue;
        timeout = setting_number(SETTING_STOP_TIMEOUT);
    }
    if (timeout != COVEY_FOREVER) {
        covey_future_retain(&sent->future);
        loop_timer_start(sent->job->loop, &sent->deadline, clock_add(sent->began, timeout));
    }
    loop_post(sent->job->loop, &sent->start);
}

/* ---- Direct messages ---- */

static covey_status mail_add(void *arg, uint32_t index, covey_future *arrival)
{
    cast *sent = arg;
    direct_mail *mail = arena_alloc(&sent->memory, sizeof *mail);
    if (!mail)
        return fail_no_memory();
    *mail = (direct_mail){.next = sent->mail,
                          .sent = sent,
                          .index = index,
                          .arrival = covey_future_retain(arrival),
                          .watcher.fire = on_arrival,
                          .arrived.run = on_mail_arrived};
    sent->mail = mail;
    return COVEY_OK;
}

covey_status cast_find_direct_mail(cast *sent)
{
    return is_urgent(sent) ? COVEY_OK
                           : barrier_prepare(sent->job->net, &sent->barrier, mail_add, sent);
}

void cast_drop_direct_mail(cast *sent)
{
    for (direct_mail *mail = sent->mail; mail; mail = mail->next)
        covey_future_release(mail->arrival);
}

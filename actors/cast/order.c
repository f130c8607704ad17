/*
 * Order is kept here, at the sender. A cast leaves for a proc after the earlier casts to it, and
 * once the direct messages before it have arrived there. A direct message waits in turn, in peer.c,
 * while an earlier cast to its proc is not yet queued.
 *
 * Casts leave in the order of issue, and each waits only a moment for direct messages. Then it
 * leaves without the procs that are behind. For each of those a *hold* joins that proc's queue, and
 * leaves as a leg of its own in its turn. So a slow proc keeps no other waiting.
 */
#include "actors/cast/sender.h"

#include "base/clock.h"
#include "base/settings.h"

/* Many round trips: leaving in pieces costs a new route. */
#define PATIENCE COVEY_MILLISECONDS(2)

typedef struct {
    subcast sub;
    uint32_t index;
    uint32_t wait;   /* how much direct mail it still follows */
    list_node queue; /* a ring with no head: the procs' `holds` has the oldest */
} held_rank;

/* The direct messages to one process that were on their way when the cast was issued. */
typedef struct direct_wait {
    struct direct_wait *next;
    mesh_cast *cast;
    uint32_t index;
    covey_future *arrival; /* NULL once that has been seen */
    bool awaited;          /* by the whole cast */
    uint32_t lost_epoch;   /* if the link was lost instead */
    held_rank *follower;
    future_watcher watcher;
    loop_task arrived;
} direct_wait;

/* Starting and killing procs waits for nothing: it may be the only way out of a wait. */
static bool is_urgent(const mesh_cast *cast)
{
    const cast_request *asked = &cast->asked;
    return cast->forced ||
           (asked->route->group->kind == MEMBERS_PROCS &&
            (asked->operation == OPERATION_SPAWN || asked->operation == OPERATION_KILL));
}

/* ---- Legs ---- */

static void subcast_depart(subcast *sub)
{
    mesh_cast *cast = sub->cast;
    const cast_route *route = cast->asked.route;
    cast->header.epoch = sub->epoch ? sub->epoch : cast->barrier.epoch;
    relay_origin origin = {.header = &cast->header,
                           .payload = &cast->asked.content,
                           .sink = subcast_on_report,
                           .arg = sub};
    if (sub == &cast->first) {
        origin.own_call = cast->own_call;
        origin.own_index = cast->own_index;
        origin.own_filled = cast->own_filled;
    }
    if (!sub->indices)
        origin.tree = tree_retain(route->tree);
    if (origin.tree || route_build_tree(route, sub->indices, sub->count, &origin.tree) == COVEY_OK)
        sub->relay = relay_begin(cast->job, &origin);
    tree_release(origin.tree);
    list_append(&cast->under_way, &sub->node);
    if (!sub->relay)
        subcast_fail_short(sub);
    else if (cast->given_up)
        relay_cancel(sub->relay);
}

/* ---- Holds ---- */

static held_rank *hold_of(list_node *queue)
{
    return CONTAINER_OF(queue, held_rank, queue);
}

/* The cast's hold for a result index. It is the newest of its queue, while holds are being made. */
static held_rank *hold_find(const mesh_cast *cast, uint32_t index)
{
    const cast_route *route = cast->asked.route;
    held_rank *oldest = map_get(&route->procs->holds, route->proc_ranks[index]);
    held_rank *newest = oldest ? hold_of(oldest->queue.previous) : NULL;
    return newest && newest->sub.cast == cast ? newest : NULL;
}

static held_rank *hold_add(mesh_cast *cast, uint32_t index)
{
    const cast_route *route = cast->asked.route;
    held_rank *oldest = map_get(&route->procs->holds, route->proc_ranks[index]);
    held_rank *made = arena_alloc(&cast->memory, sizeof *made);
    if (!made ||
        (!oldest && map_put(&route->procs->holds, route->proc_ranks[index], made) != COVEY_OK))
        return NULL;
    *made = (held_rank){.sub = {.cast = cast, .indices = &made->index, .count = 1}, .index = index};
    list_init(&made->queue);
    if (oldest)
        list_append(&oldest->queue, &made->queue);
    list_append(&cast->held, &made->sub.node);
    cast->first.count--;
    return made;
}

static void hold_remove(held_rank *waiting)
{
    const cast_route *route = waiting->sub.cast->asked.route;
    uint32_t proc = route->proc_ranks[waiting->index];
    if (list_empty(&waiting->queue))
        (void)map_remove(&route->procs->holds, proc);
    else if (map_get(&route->procs->holds, proc) ==
             waiting) /* a key that is there takes no memory */
        (void)map_put(&route->procs->holds, proc, hold_of(waiting->queue.next));
    list_remove(&waiting->queue);
    list_remove(&waiting->sub.node);
}

/* Lets the holds go whose turn has come at one of the route's procs. */
static void holds_review(const cast_route *route, uint32_t index)
{
    for (held_rank *oldest;
         (oldest = map_get(&route->procs->holds, route->proc_ranks[index])) && !oldest->wait;) {
        hold_remove(oldest);
        subcast_depart(&oldest->sub);
    }
}

/* The sender's own proc has the cast already. */
static bool can_hold(const mesh_cast *cast, uint32_t index)
{
    return !cast->own_call || index != cast->own_index;
}

/* Makes a hold for each proc that is behind, and leaves the first leg the rest. */
static covey_status holds_make(mesh_cast *cast)
{
    const cast_route *route = cast->asked.route;
    uint32_t index;
    MAP_FOR_EACH (entry, &route->procs->holds) {
        if (route_find(route, (uint32_t)entry->key, &index) && can_hold(cast, index) &&
            !hold_add(cast, index))
            return COVEY_NO_MEMORY;
    }
    for (direct_wait *wait = cast->wait; wait; wait = wait->next) {
        if ((!wait->arrival && !wait->lost_epoch) || !can_hold(cast, wait->index))
            continue;
        held_rank *known = hold_find(cast, wait->index);
        if (!(wait->follower = known ? known : hold_add(cast, wait->index)))
            return COVEY_NO_MEMORY;
        wait->follower->wait += wait->arrival != NULL;
        if (wait->lost_epoch)
            wait->follower->sub.epoch = barrier_epoch(cast->job->net);
    }
    if (list_empty(&cast->held))
        return COVEY_OK;
    uint32_t *rest = arena_alloc(&cast->memory, route->count * sizeof *rest);
    if (!rest)
        return COVEY_NO_MEMORY;
    cast->first.indices = rest;
    for (index = 0; index < route->count; index++) {
        if (!hold_find(cast, index))
            *rest++ = index;
    }
    return COVEY_OK;
}

/* ---- Casts ---- */

static void cast_depart(mesh_cast *cast)
{
    const cast_route *route = cast->asked.route;
    subcast *first = &cast->first;
    *first = (subcast){.cast = cast, .count = route->count};
    if (cast->withdrawn || (route->procs && !is_urgent(cast) && holds_make(cast) != COVEY_OK)) {
        LIST_FOR_EACH (node, &cast->held)
            hold_remove(CONTAINER_OF(node, held_rank, sub.node));
        first->count = route->count;
        cast->unqueued = cast->undone = 1;
        list_append(&cast->under_way, &first->node);
        subcast_fail_short(first);
        return;
    }
    cast->unqueued = cast->undone = route->count - first->count + !!first->count;
    if (first->count)
        subcast_depart(first);
    else /* so that it counts against these ranks alone */
        cast_note_progress(first, &(Wire__Report){.slow = true});
    for (direct_wait *wait = cast->wait; wait; wait = wait->next) {
        if (wait->lost_epoch)
            holds_review(route, wait->index);
    }
}

static void unsent_review(job_state *job)
{
    for (;;) {
        lock_take(&job->lock);
        mesh_cast *oldest = list_empty(&job->casts->unsent)
                                ? NULL
                                : CONTAINER_OF(job->casts->unsent.next, mesh_cast, unsent);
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
    mesh_cast *cast = CONTAINER_OF(timer, mesh_cast, patience);
    for (direct_wait *wait = cast->wait; wait; wait = wait->next)
        wait->awaited = false;
    cast->awaited_mail = 0;
    unsent_review(cast->job);
}

static void on_mail_arrived(loop_task *task)
{
    direct_wait *wait = CONTAINER_OF(task, direct_wait, arrived);
    mesh_cast *cast = wait->cast;
    if (future_status(wait->arrival) != COVEY_OK)
        wait->lost_epoch = barrier_epoch(cast->job->net);
    covey_future_release(wait->arrival);
    wait->arrival = NULL;
    if (wait->follower) {
        if (wait->lost_epoch)
            wait->follower->sub.epoch = wait->lost_epoch;
        wait->follower->wait--;
        holds_review(cast->asked.route, wait->index);
    } else if (wait->awaited && --cast->awaited_mail == 0) {
        (void)loop_timer_stop(cast->job->loop, &cast->patience);
        unsent_review(cast->job);
    }
    covey_future_release(&cast->future);
}

static void on_arrival(future_watcher *watcher, covey_future *arrival)
{
    (void)arrival;
    direct_wait *wait = CONTAINER_OF(watcher, direct_wait, watcher);
    loop_post(wait->cast->job->loop, &wait->arrived);
}

/* It does not wait whole for a proc that is known to be behind, nor if that is its only one. */
static void on_start(loop_task *task)
{
    mesh_cast *cast = CONTAINER_OF(task, mesh_cast, start);
    const cast_route *route = cast->asked.route;
    for (direct_wait *wait = cast->wait; wait; wait = wait->next) {
        wait->awaited =
            route->count > 1 && !map_get(&route->procs->holds, route->proc_ranks[wait->index]);
        cast->awaited_mail += wait->awaited;
        covey_future_retain(&cast->future);
        future_watch(wait->arrival, &wait->watcher);
    }
    if (cast->awaited_mail)
        loop_timer_start(cast->job->loop, &cast->patience, cast->began + PATIENCE);
    cast->ready = true;
    unsent_review(cast->job);
}

/* A stop of procs, whose earlier mail may be for one that never starts. */
static void on_stop_overdue(loop_timer *timer)
{
    mesh_cast *cast = CONTAINER_OF(timer, mesh_cast, deadline);
    cast->forced = true;
    while (!list_empty(&cast->held)) {
        held_rank *waiting = CONTAINER_OF(cast->held.next, held_rank, sub.node);
        hold_remove(waiting);
        subcast_depart(&waiting->sub);
        holds_review(cast->asked.route, waiting->index);
    }
    covey_future_release(&cast->future);
}

void cast_start(mesh_cast *cast)
{
    const cast_request *asked = &cast->asked;
    covey_duration timeout = cast->counted ? asked->timeout : COVEY_FOREVER;
    cast->start.run = on_start;
    cast->patience.fire = on_patience_end;
    cast->deadline.fire = cast_on_deadline;
    if (asked->operation == OPERATION_STOP && asked->route->group->kind == MEMBERS_PROCS) {
        cast->deadline.fire = on_stop_overdue;
        timeout = setting_number(SETTING_STOP_TIMEOUT);
    }
    if (timeout != COVEY_FOREVER) {
        covey_future_retain(&cast->future);
        loop_timer_start(cast->job->loop, &cast->deadline, clock_add(cast->began, timeout));
    }
    loop_post(cast->job->loop, &cast->start);
}

/* ---- Direct messages ---- */

static covey_status mail_add(void *arg, uint32_t index, covey_future *arrival)
{
    mesh_cast *cast = arg;
    direct_wait *wait = arena_alloc(&cast->memory, sizeof *wait);
    if (!wait)
        return fail_no_memory();
    *wait = (direct_wait){.next = cast->wait,
                          .cast = cast,
                          .index = index,
                          .arrival = covey_future_retain(arrival),
                          .watcher.fire = on_arrival,
                          .arrived.run = on_mail_arrived};
    cast->wait = wait;
    return COVEY_OK;
}

covey_status cast_find_direct_mail(mesh_cast *cast)
{
    return is_urgent(cast) ? COVEY_OK
                           : barrier_prepare(cast->job->net, &cast->barrier, mail_add, cast);
}

void cast_drop_direct_mail(mesh_cast *cast)
{
    for (direct_wait *wait = cast->wait; wait; wait = wait->next)
        covey_future_release(wait->arrival);
}

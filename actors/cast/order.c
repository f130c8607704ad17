#include "actors/cast/order.h"

#include "actors/cast/sender.h"
#include "base/clock.h"

/* How long a whole cast waits: many round trips, since each held rank needs its own relay. */
#define PATIENCE COVEY_MILLISECONDS(2)

typedef struct {
    subcast sub;
    uint32_t index;
    uint32_t waits;  /* the direct_waits that it still follows */
    list_node queue; /* a ring with no head: the procs' `holds` has the oldest */
} held_rank;

/* Starts as a WAIT_BLOCKS_*, and becomes WAIT_ARRIVED or WAIT_LOST when `arrival` ends. */
typedef enum {
    WAIT_BLOCKS_RANK,
    WAIT_BLOCKS_CAST, /* until its patience ends */
    WAIT_ARRIVED,
    WAIT_LOST, /* with the link, so the rank leaves by itself, with a newer epoch */
} wait_state;

/* For the direct messages to one process that were on their way when the cast was issued. */
typedef struct direct_wait {
    struct direct_wait *next;
    mesh_cast *cast;
    uint32_t index;
    wait_state state;
    covey_future *arrival;
    held_rank *held;
    future_watcher watcher;
    loop_task ended;
} direct_wait;

static void subcast_depart(subcast *sub)
{
    mesh_cast *cast = sub->cast;
    const cast_route *route = cast->spec.route;
    cast->header.epoch = sub->link_lost ? barrier_epoch(cast->job->net) : cast->order.barrier.epoch;
    relay_options options = {.header = &cast->header,
                             .tree = sub->indices ? NULL : tree_retain(route->tree),
                             .payload = &cast->spec.content,
                             .sink = results_take_report,
                             .arg = sub};
    if (sub == &cast->order.first)
        options.own = cast->own;
    if (options.tree ||
        route_build_tree(route, sub->indices, sub->count, &options.tree) == COVEY_OK)
        sub->relay = relay_begin(cast->job, &options);
    tree_release(options.tree);
    list_append(&cast->order.under_way, &sub->node);
    if (!sub->relay)
        results_fail_unsent(sub);
    else if (cast->results.given_up)
        relay_cancel(sub->relay);
}

/* ---- Held ranks ---- */

static held_rank *held_oldest(const cast_route *route, uint32_t index)
{
    return map_get(&route->procs->holds, route->proc_ranks[index]);
}

/* While the cast is leaving, a rank of it that is held is the newest of its queue. */
static held_rank *held_find(const mesh_cast *cast, uint32_t index)
{
    held_rank *oldest = held_oldest(cast->spec.route, index);
    held_rank *newest = oldest ? CONTAINER_OF(oldest->queue.previous, held_rank, queue) : NULL;
    return newest && newest->sub.cast == cast ? newest : NULL;
}

static held_rank *held_add(mesh_cast *cast, uint32_t index)
{
    const cast_route *route = cast->spec.route;
    held_rank *oldest = held_oldest(route, index);
    held_rank *held = arena_alloc(&cast->memory, sizeof *held);
    if (!held ||
        (!oldest && map_put(&route->procs->holds, route->proc_ranks[index], held) != COVEY_OK))
        return NULL;
    *held = (held_rank){.sub = {.cast = cast, .indices = &held->index, .count = 1}, .index = index};
    list_init(&held->queue);
    if (oldest)
        list_append(&oldest->queue, &held->queue);
    list_append(&cast->order.held, &held->sub.node);
    cast->order.first.count--;
    return held;
}

static void held_remove(held_rank *held)
{
    const cast_route *route = held->sub.cast->spec.route;
    uint32_t proc = route->proc_ranks[held->index];
    if (list_empty(&held->queue))
        (void)map_remove(&route->procs->holds, proc);
    else if (held_oldest(route, held->index) == held) /* replacing a value cannot fail */
        (void)map_put(&route->procs->holds, proc, CONTAINER_OF(held->queue.next, held_rank, queue));
    list_remove(&held->queue);
    list_remove(&held->sub.node);
}

/* Sends the ranks, of any cast, whose turn has come at one of the route's procs. */
static void held_review(const cast_route *route, uint32_t index)
{
    for (held_rank *oldest; (oldest = held_oldest(route, index)) && !oldest->waits;) {
        held_remove(oldest);
        subcast_depart(&oldest->sub);
    }
}

/* The sender's own proc has the cast already. */
static bool can_hold(const mesh_cast *cast, uint32_t index)
{
    return !cast->own.call || index != cast->own.index;
}

/* Holds each rank whose proc is behind, and leaves the rest to the first subcast. */
static covey_status ranks_hold(mesh_cast *cast)
{
    const cast_route *route = cast->spec.route;
    uint32_t index;
    MAP_FOR_EACH (entry, &route->procs->holds) {
        if (route_find(route, (uint32_t)entry->key, &index) && can_hold(cast, index) &&
            !held_add(cast, index))
            return COVEY_NO_MEMORY;
    }
    for (direct_wait *wait = cast->order.waits; wait; wait = wait->next) {
        if (wait->state == WAIT_ARRIVED || !can_hold(cast, wait->index))
            continue;
        held_rank *known = held_find(cast, wait->index);
        if (!(wait->held = known ? known : held_add(cast, wait->index)))
            return COVEY_NO_MEMORY;
        if (wait->state == WAIT_LOST)
            wait->held->sub.link_lost = true;
        else
            wait->held->waits++;
    }
    if (list_empty(&cast->order.held))
        return COVEY_OK;
    uint32_t *rest = arena_alloc(&cast->memory, route->count * sizeof *rest);
    if (!rest)
        return COVEY_NO_MEMORY;
    cast->order.first.indices = rest;
    for (index = 0; index < route->count; index++) {
        if (!held_find(cast, index))
            *rest++ = index;
    }
    return COVEY_OK;
}

void order_force(mesh_cast *cast)
{
    cast->order.urgent = true;
    while (!list_empty(&cast->order.held)) {
        held_rank *held = CONTAINER_OF(cast->order.held.next, held_rank, sub.node);
        held_remove(held);
        subcast_depart(&held->sub);
        held_review(cast->spec.route, held->index);
    }
}

/* ---- Whole casts ---- */

static void cast_depart(mesh_cast *cast)
{
    const cast_route *route = cast->spec.route;
    cast_order *order = &cast->order;
    subcast *first = &order->first;
    *first = (subcast){.cast = cast, .count = route->count};
    cast->state = CAST_SENT;
    if (cast->withdrawn || (route->procs && !order->urgent && ranks_hold(cast) != COVEY_OK)) {
        LIST_FOR_EACH (node, &order->held)
            held_remove(CONTAINER_OF(node, held_rank, sub.node));
        first->count = route->count;
        order->unqueued = order->undone = 1;
        list_append(&order->under_way, &first->node);
        results_fail_unsent(first);
        return;
    }
    order->unqueued = order->undone = route->count - first->count + !!first->count;
    covey_future_retain(&cast->future); /* subcasts that fail at once may end the cast */
    if (first->count)
        subcast_depart(first);
    else /* no relay will report it as slow, so charge it to its ranks now */
        cast_note_progress(first, &(Wire__Report){.slow = true});
    for (direct_wait *wait = order->waits; wait; wait = wait->next) {
        if (wait->state == WAIT_LOST)
            held_review(route, wait->index);
    }
    covey_future_release(&cast->future);
}

/* Sends the oldest casts, for as long as they wait for nothing. */
static void unsent_review(local_job *job)
{
    list_node *unsent = &job->unsent_casts;
    for (;;) {
        lock_take(&job->lock);
        mesh_cast *oldest =
            list_empty(unsent) ? NULL : CONTAINER_OF(unsent->next, mesh_cast, order.unsent);
        bool leaves = oldest && oldest->state == CAST_WAITING && !oldest->order.blocking;
        if (leaves)
            list_remove(&oldest->order.unsent);
        lock_drop(&job->lock);
        if (!leaves)
            return;
        cast_depart(oldest);
    }
}

static void on_patience_end(loop_timer *timer)
{
    mesh_cast *cast = CONTAINER_OF(timer, mesh_cast, order.patience);
    cast->order.blocking = 0;
    unsent_review(cast->job);
}

/* The other ranks do not wait for a proc that is already known to be behind. */
static void on_start(loop_task *task)
{
    mesh_cast *cast = CONTAINER_OF(task, mesh_cast, order.start);
    const cast_route *route = cast->spec.route;
    for (direct_wait *wait = cast->order.waits; wait; wait = wait->next) {
        if (route->count > 1 && !held_oldest(route, wait->index)) {
            wait->state = WAIT_BLOCKS_CAST;
            cast->order.blocking++;
        }
        covey_future_retain(&cast->future);
        future_watch(wait->arrival, &wait->watcher);
    }
    if (cast->order.blocking)
        loop_timer_start(cast->job->loop, &cast->order.patience, cast->began + PATIENCE);
    cast->state = CAST_WAITING;
    unsent_review(cast->job);
}

void order_start(mesh_cast *cast)
{
    cast->order.start.run = on_start;
    cast->order.patience.fire = on_patience_end;
    loop_post(cast->job->loop, &cast->order.start);
}

/* ---- Waiting for direct messages ---- */

static void on_wait_ended(loop_task *task)
{
    direct_wait *wait = CONTAINER_OF(task, direct_wait, ended);
    mesh_cast *cast = wait->cast;
    bool blocked_cast = wait->state == WAIT_BLOCKS_CAST && cast->order.blocking;
    wait->state = future_status(wait->arrival) == COVEY_OK ? WAIT_ARRIVED : WAIT_LOST;
    covey_future_release(wait->arrival);
    if (wait->held) {
        wait->held->sub.link_lost |= wait->state == WAIT_LOST;
        wait->held->waits--;
        held_review(cast->spec.route, wait->index);
    } else if (blocked_cast && --cast->order.blocking == 0) {
        (void)loop_timer_stop(cast->job->loop, &cast->order.patience);
        unsent_review(cast->job);
    }
    covey_future_release(&cast->future);
}

static void on_arrival(future_watcher *watcher, covey_future *arrival)
{
    (void)arrival;
    direct_wait *wait = CONTAINER_OF(watcher, direct_wait, watcher);
    loop_post(wait->cast->job->loop, &wait->ended);
}

static covey_status wait_add(void *arg, uint32_t index, covey_future *arrival)
{
    mesh_cast *cast = arg;
    direct_wait *wait = arena_alloc(&cast->memory, sizeof *wait);
    if (!wait)
        return fail_no_memory();
    *wait = (direct_wait){.next = cast->order.waits,
                          .cast = cast,
                          .index = index,
                          .arrival = covey_future_retain(arrival),
                          .watcher.fire = on_arrival,
                          .ended.run = on_wait_ended};
    cast->order.waits = wait;
    return COVEY_OK;
}

covey_status order_prepare(mesh_cast *cast)
{
    const cast_spec *spec = &cast->spec;
    cast_order *order = &cast->order;
    order->barrier = (net_barrier){.find = route_find_process, .scope = spec->route};
    list_init(&order->held);
    list_init(&order->under_way);
    /* The direct messages may be waiting for this very proc to start, or be stuck in it. */
    order->urgent = spec->route->group->kind == MEMBERS_PROCS &&
                    (spec->operation == OPERATION_SPAWN || spec->operation == OPERATION_KILL);
    return order->urgent ? COVEY_OK
                         : barrier_prepare(cast->job->net, &order->barrier, wait_add, cast);
}

void order_discard(mesh_cast *cast)
{
    for (direct_wait *wait = cast->order.waits; wait; wait = wait->next)
        covey_future_release(wait->arrival);
}

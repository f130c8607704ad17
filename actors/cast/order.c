#include "actors/cast/order.h"

#include "actors/cast/sender.h"
#include "base/clock.h"

/* How long a whole cast waits: many round trips, since each delayed rank needs its own relay. */
#define PATIENCE COVEY_MILLISECONDS(2)

typedef struct {
    subcast sub;
    uint32_t index;
    uint32_t waits;  /* the direct_waits that it still follows */
    list_node queue; /* a ring with no head: the procs' `delayed` has the oldest */
} delayed_rank;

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
    delayed_rank *delayed;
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

/* ---- Delayed ranks ---- */

static delayed_rank *delayed_oldest(const cast_route *route, uint32_t index)
{
    return map_get(&route->procs->delayed, route->proc_ranks[index]);
}

/* While the cast is leaving, a rank of it that is delayed is the newest of its queue. */
static delayed_rank *delayed_find(const mesh_cast *cast, uint32_t index)
{
    delayed_rank *oldest = delayed_oldest(cast->spec.route, index);
    delayed_rank *newest =
        oldest ? CONTAINER_OF(oldest->queue.previous, delayed_rank, queue) : NULL;
    return newest && newest->sub.cast == cast ? newest : NULL;
}

static delayed_rank *delayed_add(mesh_cast *cast, uint32_t index)
{
    const cast_route *route = cast->spec.route;
    delayed_rank *oldest = delayed_oldest(route, index);
    delayed_rank *delayed = arena_alloc(&cast->memory, sizeof *delayed);
    if (!delayed ||
        (!oldest && map_put(&route->procs->delayed, route->proc_ranks[index], delayed) != COVEY_OK))
        return NULL;
    *delayed = (delayed_rank){.sub = {.cast = cast, .indices = &delayed->index, .count = 1},
                              .index = index};
    list_init(&delayed->queue);
    if (oldest)
        list_append(&oldest->queue, &delayed->queue);
    list_append(&cast->order.delayed, &delayed->sub.node);
    cast->order.first.count--;
    return delayed;
}

static void delayed_remove(delayed_rank *delayed)
{
    const cast_route *route = delayed->sub.cast->spec.route;
    uint32_t proc = route->proc_ranks[delayed->index];
    if (list_empty(&delayed->queue))
        (void)map_remove(&route->procs->delayed, proc);
    else if (delayed_oldest(route, delayed->index) == delayed) /* replacing a value cannot fail */
        (void)map_put(&route->procs->delayed, proc,
                      CONTAINER_OF(delayed->queue.next, delayed_rank, queue));
    list_remove(&delayed->queue);
    list_remove(&delayed->sub.node);
}

/* Sends the ranks, of any cast, whose turn has come at one of the route's procs. */
static void delayed_review(const cast_route *route, uint32_t index)
{
    for (delayed_rank *oldest; (oldest = delayed_oldest(route, index)) && !oldest->waits;) {
        delayed_remove(oldest);
        subcast_depart(&oldest->sub);
    }
}

/* The sender's own proc has the cast already. */
static bool can_delay(const mesh_cast *cast, uint32_t index)
{
    return !cast->own.call || index != cast->own.index;
}

/* Delays each rank whose proc is behind, and leaves the rest to the first subcast. */
static covey_status ranks_delay(mesh_cast *cast)
{
    const cast_route *route = cast->spec.route;
    uint32_t index;
    MAP_FOR_EACH (entry, &route->procs->delayed) {
        if (route_find(route, (uint32_t)entry->key, &index) && can_delay(cast, index) &&
            !delayed_add(cast, index))
            return COVEY_NO_MEMORY;
    }
    for (direct_wait *wait = cast->order.waits; wait; wait = wait->next) {
        if (wait->state == WAIT_ARRIVED || !can_delay(cast, wait->index))
            continue;
        delayed_rank *known = delayed_find(cast, wait->index);
        if (!(wait->delayed = known ? known : delayed_add(cast, wait->index)))
            return COVEY_NO_MEMORY;
        if (wait->state == WAIT_LOST)
            wait->delayed->sub.link_lost = true;
        else
            wait->delayed->waits++;
    }
    if (list_empty(&cast->order.delayed))
        return COVEY_OK;
    uint32_t *rest = arena_alloc(&cast->memory, route->count * sizeof *rest);
    if (!rest)
        return COVEY_NO_MEMORY;
    cast->order.first.indices = rest;
    for (index = 0; index < route->count; index++) {
        if (!delayed_find(cast, index))
            *rest++ = index;
    }
    return COVEY_OK;
}

void order_force(mesh_cast *cast)
{
    cast->order.urgent = true;
    while (!list_empty(&cast->order.delayed)) {
        delayed_rank *delayed = CONTAINER_OF(cast->order.delayed.next, delayed_rank, sub.node);
        delayed_remove(delayed);
        subcast_depart(&delayed->sub);
        delayed_review(cast->spec.route, delayed->index);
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
    if (cast->withdrawn || (route->procs && !order->urgent && ranks_delay(cast) != COVEY_OK)) {
        LIST_FOR_EACH (node, &order->delayed)
            delayed_remove(CONTAINER_OF(node, delayed_rank, sub.node));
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
            delayed_review(route, wait->index);
    }
    covey_future_release(&cast->future);
}

/* Sends the oldest casts of the line that `cast` is in, for as long as they wait for nothing. */
static void unsent_review(const mesh_cast *cast)
{
    /* A cast that fails as it leaves may have had the last reference. */
    member_group *domain = members_retain(members_domain(cast->spec.route->group));
    list_node *unsent = &domain->unsent_casts;
    for (bool more = true; more;) {
        lock_take(&domain->lock);
        mesh_cast *oldest =
            list_empty(unsent) ? NULL : CONTAINER_OF(unsent->next, mesh_cast, order.unsent);
        bool leaves = oldest && oldest->state == CAST_WAITING && !oldest->order.blocking;
        if (leaves)
            list_remove(&oldest->order.unsent);
        more = leaves && !list_empty(unsent);
        lock_drop(&domain->lock);
        if (leaves)
            cast_depart(oldest);
    }
    members_release(domain);
}

static void on_patience_end(loop_timer *timer)
{
    mesh_cast *cast = CONTAINER_OF(timer, mesh_cast, order.patience);
    cast->order.blocking = 0;
    unsent_review(cast);
}

/* The other ranks do not wait for a proc that is already known to be behind. */
static void on_start(loop_task *task)
{
    mesh_cast *cast = CONTAINER_OF(task, mesh_cast, order.start);
    const cast_route *route = cast->spec.route;
    for (direct_wait *wait = cast->order.waits; wait; wait = wait->next) {
        if (route->count > 1 && !delayed_oldest(route, wait->index)) {
            wait->state = WAIT_BLOCKS_CAST;
            cast->order.blocking++;
        }
        covey_future_retain(&cast->future);
        future_watch(wait->arrival, &wait->watcher);
    }
    if (cast->order.blocking)
        loop_timer_start(cast->job->loop, &cast->order.patience, cast->open.began + PATIENCE);
    cast->state = CAST_WAITING;
    unsent_review(cast);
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
    if (wait->delayed) {
        wait->delayed->sub.link_lost |= wait->state == WAIT_LOST;
        wait->delayed->waits--;
        delayed_review(cast->spec.route, wait->index);
    } else if (blocked_cast && --cast->order.blocking == 0) {
        (void)loop_timer_stop(cast->job->loop, &cast->order.patience);
        unsent_review(cast);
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
    order->barrier = (net_barrier){.find = route_find_process,
                                   .scope = spec->route,
                                   .group = members_domain(spec->route->group)->barriers};
    list_init(&order->delayed);
    list_init(&order->under_way);
    /* The direct messages may be waiting for this very proc to start, or be stuck in it. */
    order->urgent = spec->route->group->kind == MEMBERS_PROCS &&
                    (spec->operation == OPERATION_SPAWN || spec->operation == OPERATION_KILL ||
                     spec->operation == OPERATION_TERMINATE);
    return order->urgent ? COVEY_OK
                         : barrier_prepare(cast->job->net, &order->barrier, wait_add, cast);
}

void order_discard(mesh_cast *cast)
{
    for (direct_wait *wait = cast->order.waits; wait; wait = wait->next)
        covey_future_release(wait->arrival);
}

/*
 * Back-pressure on casts, as for direct messages: a window for each mesh, and a list of full ranks.
 * A cast is charged to the window until it is queued; a slow one, only to the ranks that lag.
 */
#include "actors/cast/sender.h"
#include "base/wait_list.h"

typedef struct {
    wait_entry entry;
    cast_route *route;
    covey_token *call;
} mesh_room_waiter;

static bool has_full_rank(const cast_route *route)
{
    uint32_t index;
    MAP_FOR_EACH (entry, &route->group->full) {
        if (route_find(route, (uint32_t)entry->key, &index))
            return true;
    }
    return false;
}

bool cast_has_room(const cast_route *route, bool large)
{
    member_group *group = route->group;
    assert_locked(members_lock(group));
    size_t window = group->job->net->window, lagging = 0;
    for (uint32_t i = 0; group->slow_casts && i < route->count; i++) {
        size_t own = group->ranks[route->ranks[i]].lagging[large];
        lagging = own > lagging ? own : lagging;
    }
    return group->unqueued[large] + lagging < window && !has_full_rank(route);
}

static bool waiter_is_ready(wait_entry *entry)
{
    const mesh_room_waiter *waiter = (mesh_room_waiter *)entry;
    return waiter->call->claimed ||
           (cast_has_room(waiter->route, false) && cast_has_room(waiter->route, true));
}

static void waiter_wake(wait_entry *entry)
{
    mesh_room_waiter *waiter = (mesh_room_waiter *)entry;
    call_settle(waiter->call, COVEY_OK, NULL);
    route_release(waiter->route);
    free(waiter);
}

covey_status cast_await_room(cast_route *route, covey_token *call)
{
    mesh_room_waiter *waiter = malloc(sizeof *waiter);
    if (!waiter)
        return fail_no_memory();
    *waiter = (mesh_room_waiter){
        {.is_ready = waiter_is_ready, .wake = waiter_wake}, route_retain(route), call_retain(call)};
    wait_list_add(&route->group->rooms, members_lock(route->group), &waiter->entry);
    return COVEY_OK;
}

static void on_room(void *arg, uint32_t rank, const Wire__RankFailure *failure)
{
    (void)failure;
    member_group *group = arg;
    lock_take(members_lock(group));
    (void)map_remove(&group->full, members_place(group, rank));
    lock_drop(members_lock(group));
    wait_list_wake(&group->rooms, members_lock(group));
}

void cast_note_full(mesh_cast *cast, uint32_t index)
{
    const cast_route *route = cast->spec.route;
    member_group *group = route->group;
    lock_take(members_lock(group));
    bool known = map_get(&group->full, route->proc_ranks[index]) ||
                 map_put(&group->full, route->proc_ranks[index], group) != COVEY_OK;
    lock_drop(members_lock(group));
    if (known)
        return;
    cast_spec spec = {
        .operation = OPERATION_ROOM, .timeout = COVEY_FOREVER, .on_result = on_room, .arg = group};
    if (route_to_rank(group, route->ranks[index], &spec.route) != COVEY_OK ||
        cast_issue(&spec, NULL) != COVEY_OK)
        on_room(group, route->ranks[index], NULL);
    route_release(spec.route);
}

/* Under the mesh's lock, as is the next. The barrier's `lifted` says which ranks have the cast. */
static void ranks_reach(mesh_cast *cast, uint32_t first, uint32_t end)
{
    const cast_route *route = cast->spec.route;
    bool large = cast_is_large(&cast->spec);
    for (uint32_t index = first; index < end && index < route->count; index++) {
        if (!atomic_exchange(&cast->order.barrier.lifted[index], true) && cast->charge)
            route->group->ranks[route->ranks[index]].lagging[large] -= cast->charge;
    }
}

/* Moves the cast's charge from the mesh to its ranks. False if there is no memory for that. */
static bool cast_make_slow(mesh_cast *cast)
{
    const cast_route *route = cast->spec.route;
    bool large = cast_is_large(&cast->spec);
    bool was_slow = cast->order.barrier.lifted != NULL;
    if (!was_slow)
        cast->order.barrier.lifted = calloc(route->count, sizeof(_Atomic bool));
    if (!was_slow && cast->order.barrier.lifted != NULL && cast->charge) {
        route->group->slow_casts++;
        route->group->unqueued[large] -= cast->charge;
        for (uint32_t i = 0; i < route->count; i++)
            route->group->ranks[route->ranks[i]].lagging[large] += cast->charge;
    }
    return cast->order.barrier.lifted;
}

/* Lets go what waited for the cast. Takes over the mesh's lock, and returns unlocked. */
static void progress_publish(mesh_cast *cast)
{
    member_group *group = cast->spec.route->group;
    bool awaited = !list_empty(&group->rooms);
    lock_drop(members_lock(group));
    if (cast->state == CAST_QUEUED)
        barrier_lower(&cast->order.barrier);
    else
        barrier_review(&cast->order.barrier);
    if (awaited)
        wait_list_wake(&group->rooms, members_lock(group));
}

void cast_note_queued(mesh_cast *cast)
{
    if (cast->state == CAST_QUEUED)
        return;
    cast->state = CAST_QUEUED;
    member_group *group = cast->spec.route->group;
    lock_take(members_lock(group));
    if (cast->order.barrier.lifted) {
        ranks_reach(cast, 0, UINT32_MAX);
        group->slow_casts -= cast->charge > 0;
    } else {
        group->unqueued[cast_is_large(&cast->spec)] -= cast->charge;
    }
    progress_publish(cast);
    blob_release(cast->spec.content.shared);
    cast->spec.content = (message_view){0};
}

void cast_note_progress(subcast *sub, const Wire__Report *report)
{
    mesh_cast *cast = sub->cast;
    bool newly_queued = report->queued && !sub->queued;
    sub->queued |= newly_queued;
    if (newly_queued && --cast->order.unqueued == 0)
        cast_note_queued(cast);
    if (cast->state == CAST_QUEUED ||
        !(newly_queued || report->slow || report->n_reached || report->n_failures))
        return;
    lock_take(members_lock(cast->spec.route->group));
    if (cast_make_slow(cast)) {
        for (uint32_t at = 0; newly_queued && at < sub->count; at++)
            ranks_reach(cast, subcast_index(sub, at), subcast_index(sub, at) + 1);
        for (size_t at = 0; at + 2 <= report->n_reached; at += 2)
            ranks_reach(cast, report->reached[at], report->reached[at + 1]);
        for (size_t i = 0; i < report->n_failures; i++)
            ranks_reach(cast, report->failures[i]->index, report->failures[i]->index + 1);
    }
    progress_publish(cast);
}

/*
 * Back-pressure on casts, as for direct messages: a window for each mesh, and a list of full ranks.
 * A cast that is slow to arrive counts only against the ranks that lag.
 */
#include "actors/cast/sender.h"

typedef struct {
    list_node node;
    cast_route *route;
    covey_token *call;
} mesh_room_waiter;

static bool finds_full(const cast_route *route)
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
    const members *group = route->group;
    size_t window = group->job->net->window, lagging = 0;
    for (uint32_t i = 0; group->slow_casts && i < route->count; i++) {
        size_t own = group->ranks[route->ranks[i]].lagging[large];
        lagging = own > lagging ? own : lagging;
    }
    return group->unqueued[large] + lagging < window && !finds_full(route);
}

static void rooms_offer(members *group)
{
    list_node ready;
    list_init(&ready);
    lock_take(&group->job->lock);
    LIST_FOR_EACH (node, &group->rooms) {
        mesh_room_waiter *waiter = CONTAINER_OF(node, mesh_room_waiter, node);
        if (waiter->call->claimed ||
            (cast_has_room(waiter->route, false) && cast_has_room(waiter->route, true))) {
            list_remove(node);
            list_append(&ready, node);
        }
    }
    lock_drop(&group->job->lock);
    LIST_FOR_EACH (node, &ready) {
        mesh_room_waiter *waiter = CONTAINER_OF(node, mesh_room_waiter, node);
        call_settle(waiter->call, COVEY_OK, NULL);
        route_release(waiter->route);
        free(waiter);
    }
}

covey_status cast_await_room(cast_route *route, covey_token *call)
{
    mesh_room_waiter *waiter = malloc(sizeof *waiter);
    if (!waiter)
        return fail_no_memory();
    *waiter = (mesh_room_waiter){.route = route_retain(route), .call = call_retain(call)};
    lock_take(&route->group->job->lock);
    list_append(&route->group->rooms, &waiter->node);
    lock_drop(&route->group->job->lock);
    rooms_offer(route->group);
    return COVEY_OK;
}

static void on_room(void *arg, uint32_t rank, const Wire__RankFailure *failure)
{
    (void)failure;
    members *group = arg;
    lock_take(&group->job->lock);
    (void)map_remove(&group->full, members_place(group, rank));
    lock_drop(&group->job->lock);
    rooms_offer(group);
}

void cast_note_full(mesh_cast *cast, uint32_t index)
{
    const cast_route *route = cast->asked.route;
    members *group = route->group;
    lock_take(&cast->job->lock);
    bool known = map_get(&group->full, route->proc_ranks[index]) ||
                 map_put(&group->full, route->proc_ranks[index], group) != COVEY_OK;
    lock_drop(&cast->job->lock);
    if (known)
        return;
    cast_request asked = {
        .operation = OPERATION_ROOM, .timeout = COVEY_FOREVER, .on_result = on_room, .arg = group};
    if (route_to_rank(group, route->ranks[index], &asked.route) != COVEY_OK ||
        cast_issue(&asked, NULL) != COVEY_OK)
        on_room(group, route->ranks[index], NULL);
    route_release(asked.route);
}

/* Under the job's lock, as is the next. */
static void ranks_reach(mesh_cast *cast, uint32_t first, uint32_t end)
{
    const cast_route *route = cast->asked.route;
    bool large = cast_is_large(&cast->asked);
    for (uint32_t index = first; index < end && index < route->count; index++) {
        if (!atomic_exchange(&cast->barrier.lifted[index], true) && cast->charge)
            route->group->ranks[route->ranks[index]].lagging[large] -= cast->charge;
    }
}

/* Moves the cast's charge from the mesh to its ranks. False if there is no memory for that. */
static bool cast_make_slow(mesh_cast *cast)
{
    const cast_route *route = cast->asked.route;
    bool large = cast_is_large(&cast->asked);
    if (!cast->barrier.lifted &&
        (cast->barrier.lifted = calloc(route->count, sizeof(_Atomic bool))) && cast->charge) {
        route->group->slow_casts++;
        route->group->unqueued[large] -= cast->charge;
        for (uint32_t i = 0; i < route->count; i++)
            route->group->ranks[route->ranks[i]].lagging[large] += cast->charge;
    }
    return cast->barrier.lifted;
}

/* Drops the job's lock, and lets go what waited for the cast. */
static void progress_publish(mesh_cast *cast)
{
    members *group = cast->asked.route->group;
    bool awaited = !list_empty(&group->rooms);
    lock_drop(&cast->job->lock);
    if (cast->queued)
        barrier_lower(cast->job->net, &cast->barrier);
    else
        barriers_review(cast->job->net);
    if (awaited)
        rooms_offer(group);
}

void cast_note_queued(mesh_cast *cast)
{
    if (cast->queued)
        return;
    cast->queued = true;
    members *group = cast->asked.route->group;
    lock_take(&cast->job->lock);
    if (cast->barrier.lifted) {
        ranks_reach(cast, 0, UINT32_MAX);
        group->slow_casts -= cast->charge > 0;
    } else {
        group->unqueued[cast_is_large(&cast->asked)] -= cast->charge;
    }
    progress_publish(cast);
    blob_release(cast->asked.content.shared);
    cast->asked.content = (message_view){0};
}

void cast_note_progress(subcast *sub, const Wire__Report *report)
{
    mesh_cast *cast = sub->cast;
    bool subcast_arrives = report->queued && !sub->queued;
    sub->queued |= subcast_arrives;
    if (subcast_arrives && --cast->unqueued == 0)
        cast_note_queued(cast);
    if (cast->queued ||
        !(subcast_arrives || report->slow || report->n_reached || report->n_failures))
        return;
    lock_take(&cast->job->lock);
    if (cast_make_slow(cast)) {
        for (uint32_t at = 0; subcast_arrives && at < sub->count; at++)
            ranks_reach(cast, subcast_index(sub, at), subcast_index(sub, at) + 1);
        for (size_t at = 0; at + 2 <= report->n_reached; at += 2)
            ranks_reach(cast, report->reached[at], report->reached[at + 1]);
        for (size_t i = 0; i < report->n_failures; i++)
            ranks_reach(cast, report->failures[i]->index, report->failures[i]->index + 1);
    }
    progress_publish(cast);
}

/*
 * Back-pressure on casts, as for direct messages: a window for each mesh, and a list of full ranks.
 * A cast that is slow to arrive counts only against the ranks that lag.
 */
#include "actors/cast/cast_state.h"

typedef struct {
    list_node node;
    route *way;
    covey_token *call;
} room_waiter;

static bool finds_full(const route *way)
{
    uint32_t index;
    MAP_FOR_EACH (entry, &way->group->full) {
        if (route_find(way, (uint32_t)entry->key, &index))
            return true;
    }
    return false;
}

bool cast_has_room(const route *way, bool large)
{
    const members *group = way->group;
    size_t window = group->job->net->window, lagging = 0;
    for (uint32_t i = 0; group->slow_casts && i < way->count; i++) {
        size_t own = group->ranks[way->ranks[i]].lagging[large];
        lagging = own > lagging ? own : lagging;
    }
    return group->unqueued[large] + lagging < window && !finds_full(way);
}

static void rooms_offer(members *group)
{
    list_node ready;
    list_init(&ready);
    lock_take(&group->job->lock);
    LIST_FOR_EACH (node, &group->rooms) {
        room_waiter *waiter = CONTAINER_OF(node, room_waiter, node);
        if (waiter->call->claimed ||
            (cast_has_room(waiter->way, false) && cast_has_room(waiter->way, true))) {
            list_remove(node);
            list_append(&ready, node);
        }
    }
    lock_drop(&group->job->lock);
    LIST_FOR_EACH (node, &ready) {
        room_waiter *waiter = CONTAINER_OF(node, room_waiter, node);
        call_settle(waiter->call, COVEY_OK, NULL);
        route_release(waiter->way);
        free(waiter);
    }
}

covey_status cast_await_room(route *way, covey_token *call)
{
    room_waiter *waiter = malloc(sizeof *waiter);
    if (!waiter)
        return fail_no_memory();
    *waiter = (room_waiter){.way = route_retain(way), .call = call_retain(call)};
    lock_take(&way->group->job->lock);
    list_append(&way->group->rooms, &waiter->node);
    lock_drop(&way->group->job->lock);
    rooms_offer(way->group);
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

void cast_note_full(cast *sent, uint32_t index)
{
    const route *way = sent->asked.way;
    members *group = way->group;
    lock_take(&sent->job->lock);
    bool known = map_get(&group->full, way->proc_ranks[index]) ||
                 map_put(&group->full, way->proc_ranks[index], group) != COVEY_OK;
    lock_drop(&sent->job->lock);
    if (known)
        return;
    cast_request asked = {
        .operation = OPERATION_ROOM, .timeout = COVEY_FOREVER, .on_result = on_room, .arg = group};
    if (route_to_rank(group, way->ranks[index], &asked.way) != COVEY_OK ||
        cast_issue(&asked, NULL) != COVEY_OK)
        on_room(group, way->ranks[index], NULL);
    route_release(asked.way);
}

/* Under the job's lock, as is the next. */
static void ranks_reach(cast *sent, uint32_t first, uint32_t end)
{
    const route *way = sent->asked.way;
    bool large = cast_is_large(&sent->asked);
    for (uint32_t index = first; index < end && index < way->count; index++) {
        if (!atomic_exchange(&sent->barrier.lifted[index], true) && sent->charge)
            way->group->ranks[way->ranks[index]].lagging[large] -= sent->charge;
    }
}

/* Moves the cast's charge from the mesh to its ranks. False if there is no memory for that. */
static bool cast_make_slow(cast *sent)
{
    const route *way = sent->asked.way;
    bool large = cast_is_large(&sent->asked);
    if (!sent->barrier.lifted &&
        (sent->barrier.lifted = calloc(way->count, sizeof(_Atomic bool))) && sent->charge) {
        way->group->slow_casts++;
        way->group->unqueued[large] -= sent->charge;
        for (uint32_t i = 0; i < way->count; i++)
            way->group->ranks[way->ranks[i]].lagging[large] += sent->charge;
    }
    return sent->barrier.lifted;
}

/* Drops the job's lock, and lets go what waited for the cast. */
static void progress_publish(cast *sent)
{
    members *group = sent->asked.way->group;
    bool awaited = !list_empty(&group->rooms);
    lock_drop(&sent->job->lock);
    if (sent->queued)
        barrier_lower(sent->job->net, &sent->barrier);
    else
        barriers_review(sent->job->net);
    if (awaited)
        rooms_offer(group);
}

void cast_note_queued(cast *sent)
{
    if (sent->queued)
        return;
    sent->queued = true;
    members *group = sent->asked.way->group;
    lock_take(&sent->job->lock);
    if (sent->barrier.lifted) {
        ranks_reach(sent, 0, UINT32_MAX);
        group->slow_casts -= sent->charge > 0;
    } else {
        group->unqueued[cast_is_large(&sent->asked)] -= sent->charge;
    }
    progress_publish(sent);
    blob_release(sent->asked.content.shared);
    sent->asked.content = (message_view){0};
}

void cast_note_progress(cast_leg *leg, const Wire__Report *report)
{
    cast *sent = leg->sent;
    bool leg_arrives = report->queued && !leg->queued;
    leg->queued |= leg_arrives;
    if (leg_arrives && --sent->legs_unqueued == 0)
        cast_note_queued(sent);
    if (sent->queued || !(leg_arrives || report->slow || report->n_reached || report->n_failures))
        return;
    lock_take(&sent->job->lock);
    if (cast_make_slow(sent)) {
        for (uint32_t at = 0; leg_arrives && at < leg->count; at++)
            ranks_reach(sent, leg_index(leg, at), leg_index(leg, at) + 1);
        for (size_t at = 0; at + 2 <= report->n_reached; at += 2)
            ranks_reach(sent, report->reached[at], report->reached[at + 1]);
        for (size_t i = 0; i < report->n_failures; i++)
            ranks_reach(sent, report->failures[i]->index, report->failures[i]->index + 1);
    }
    progress_publish(sent);
}

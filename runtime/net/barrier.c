#include "net/barrier.h"

#include "base/array.h"
#include "net/peer.h"

typedef struct {
    list_node node;
    stored_frame stored;
    uint64_t order;
    uint64_t last_barrier; /* the number of the newest one when the frame was sent */
    bool ordered;
} held_frame;

/* ---- Holding frames ---- */

/* Whether a barrier numbered up to `last` is up for the peer. */
static bool is_blocked(const net_peer *to, uint64_t last)
{
    network_barriers *barriers = &to->net->barriers;
    if (!barriers->raised_count)
        return false;
    bool blocked = false;
    const void *missed = NULL; /* a long run of barriers usually has one scope */
    lock_take(&barriers->lock);
    LIST_FOR_EACH (node, &barriers->raised) {
        const net_barrier *barrier = CONTAINER_OF(node, net_barrier, node);
        uint32_t index;
        if (blocked || barrier->number > last)
            break;
        if (barrier->scope != missed && barrier->find(barrier->scope, to->root.process, &index))
            blocked = !barrier->lifted || !barrier->lifted[index];
        else
            missed = barrier->scope;
    }
    lock_drop(&barriers->lock);
    return blocked;
}

/*
 * The node that an unordered frame goes before while there is no link. It passes the frames that
 * are blocked now, as it would on a link, even if their barrier is lowered before the link is up.
 */
static list_node *first_blocked(net_peer *to)
{
    list_node *first = &to->barrier.held;
    while (first->previous != &to->barrier.held) {
        const held_frame *held = CONTAINER_OF(first->previous, held_frame, node);
        if (!held->ordered || !is_blocked(to, held->last_barrier))
            break;
        first = first->previous;
    }
    return first;
}

covey_status net_peer_send_locked(net_peer *to, const frame *content, uint64_t order, bool ordered)
{
    assert_locked(&to->lock);
    network_barriers *barriers = &to->net->barriers;
    if (to->lost)
        return fail(COVEY_NOT_DELIVERED, "%s", net_peer_cause(to));
    net_link *link = to->connection.link;
    bool none_held = list_empty(&to->barrier.held);
    if (LIKELY(link && (!ordered || (none_held && !barriers->raised_count))))
        return link_send(link, content, order);

    /*
     * Count the frame before is_blocked() looks. Otherwise a barrier could be lowered between the
     * two, and barriers_review() would see nothing to release.
     */
    barriers->holding++;
    uint64_t last_barrier = barriers->last_number;
    if (link && none_held && !is_blocked(to, last_barrier)) {
        barriers->holding--;
        return link_send(link, content, order);
    }
    held_frame *held = pool_alloc(sizeof *held);
    if (!held || frame_store(content, &held->stored) != COVEY_OK) {
        if (held)
            pool_free(held, sizeof *held);
        barriers->holding--;
        return fail_no_memory();
    }
    held->order = order;
    held->last_barrier = last_barrier;
    held->ordered = ordered;
    list_append(ordered ? &to->barrier.held : first_blocked(to), &held->node);
    return COVEY_OK;
}

covey_status net_peer_send_request_locked(net_peer *to, frame *content, uint64_t order)
{
    /*
     * Store the state before loading the epoch; barrier_prepare() loads them the other way round.
     * So it waits for every request whose stamp is lower than its own epoch.
     */
    if (to->barrier.sync != SYNC_NEEDED)
        to->barrier.sync = SYNC_NEEDED;
    content->header.flags |= FRAME_STAMPED;
    content->header.epoch = barrier_epoch(to->net);
    return net_peer_send_locked(to, content, order, true);
}

/* Under the peer's lock: has the loop lose the peer. */
static void send_fail(net_peer *to)
{
    if (to->lost || to->send_failed)
        return;
    to->send_failed = true;
    loop_post(to->net->loop, &net_peer_retain(to)->lose);
}

void net_peer_send(net_peer *to, const frame *content, uint64_t order, bool ordered)
{
    lock_take(&to->lock);
    if (!to->lost && net_peer_send_locked(to, content, order, ordered) != COVEY_OK)
        send_fail(to);
    lock_drop(&to->lock);
}

static void held_free(network *net, held_frame *held)
{
    list_remove(&held->node);
    frame_discard(&held->stored);
    pool_free(held, sizeof *held);
    net->barriers.holding--;
}

/* Unordered frames are held only until the link is up, and then pass the blocked ones. */
static void held_send(net_peer *to, bool link_is_new)
{
    assert_locked(&to->lock);
    bool blocked = false;
    LIST_FOR_EACH (node, &to->barrier.held) {
        held_frame *held = CONTAINER_OF(node, held_frame, node);
        blocked = blocked || (held->ordered && is_blocked(to, held->last_barrier));
        if (blocked && !link_is_new)
            return;
        if (blocked && held->ordered)
            continue;
        frame content = frame_view(&held->stored);
        if (content.header.flags & FRAME_STAMPED) /* a newer epoch may have passed meanwhile */
            content.header.epoch = barrier_epoch(to->net);
        if (link_send(to->connection.link, &content, held->order) != COVEY_OK) {
            send_fail(to);
            return;
        }
        held_free(to->net, held);
    }
}

void net_peer_flush_locked(net_peer *to)
{
    held_send(to, true);
}

void barrier_raise(network *net, net_barrier *barrier)
{
    network_barriers *barriers = &net->barriers;
    lock_take(&barriers->lock);
    barriers->raised_count++;
    barrier->number = ++barriers->last_number;
    list_append(&barriers->raised, &barrier->node);
    lock_drop(&barriers->lock);
}

void barrier_lower(network *net, net_barrier *barrier)
{
    lock_take(&net->barriers.lock);
    list_remove(&barrier->node);
    net->barriers.raised_count--;
    lock_drop(&net->barriers.lock);
    barriers_review(net);
}

void barriers_review(network *net)
{
    if (!net->barriers.holding)
        return;
    lock_take(&net->lock);
    MAP_FOR_EACH (entry, &net->peers) {
        net_peer *to = entry->value;
        lock_take(&to->lock);
        if (to->connection.link)
            held_send(to, false);
        lock_drop(&to->lock);
    }
    lock_drop(&net->lock);
}

/* ---- Learning that requests have arrived ---- */

/* Under the peer's lock. */
static covey_status sync_send(net_peer *to)
{
    peer_barrier *state = &to->barrier;
    frame content = {.header = {.kind = FRAME_SYNC, .call = state->last_sync + 1}};
    covey_future *arrival = future_create(to->net->loop);
    covey_future_release(arrival); /* the table has the only reference */
    if (!arrival || map_put(&state->syncs, content.header.call, arrival) != COVEY_OK ||
        net_peer_send_locked(to, &content, ORDER_ALL, true) != COVEY_OK) {
        (void)map_remove(&state->syncs, content.header.call);
        covey_future_release(arrival);
        return fail_no_memory();
    }
    state->last_sync++;
    state->sync = SYNC_PENDING;
    return COVEY_OK;
}

static covey_future *sync_latest(const net_peer *to)
{
    return map_get(&to->barrier.syncs, to->barrier.last_sync);
}

covey_status barrier_prepare(network *net, net_barrier *barrier, in_flight_fn *found, void *arg)
{
    covey_status status = COVEY_OK;
    lock_take(&net->lock);
    barrier->epoch = barrier_epoch(net);
    MAP_FOR_EACH (entry, &net->peers) {
        net_peer *to = entry->value;
        uint32_t index;
        if (to->barrier.sync == SYNC_DONE || !barrier->find(barrier->scope, entry->key, &index))
            continue;
        lock_take(&to->lock);
        if (to->barrier.sync == SYNC_NEEDED)
            status = sync_send(to);
        if (to->barrier.sync == SYNC_PENDING)
            status = found(arg, index, sync_latest(to));
        lock_drop(&to->lock);
        if (status != COVEY_OK)
            break;
    }
    lock_drop(&net->lock);
    return status;
}

bool barriers_sync_all(network *net, covey_duration timeout)
{
    ARRAY(covey_future *) arrivals = {0};
    lock_take(&net->lock);
    MAP_FOR_EACH (entry, &net->peers) {
        net_peer *to = entry->value;
        lock_take(&to->lock);
        if ((to->connection.link || to->barrier.sync != SYNC_DONE) && sync_send(to) == COVEY_OK &&
            ARRAY_ADD(&arrivals, sync_latest(to)) == COVEY_OK)
            covey_future_retain(sync_latest(to));
        lock_drop(&to->lock);
    }
    lock_drop(&net->lock);
    covey_future *all = covey_future_join(arrivals.items, arrivals.count);
    bool in_time = covey_wait_for(all, timeout) != COVEY_PENDING;
    covey_future_release(all);
    for (size_t i = 0; i < arrivals.count; i++)
        covey_future_release(arrivals.items[i]);
    free(arrivals.items);
    return in_time;
}

void barrier_receive(net_peer *from, const frame_header *header)
{
    if (header->kind == FRAME_SYNC) {
        net_peer_send(from, &(frame){.header = {.kind = FRAME_SYNCED, .call = header->call}},
                      ORDER_NONE, false);
        return;
    }
    lock_take(&from->lock);
    covey_future *arrival = map_remove(&from->barrier.syncs, header->call);
    if (from->barrier.sync == SYNC_PENDING && header->call == from->barrier.last_sync)
        from->barrier.sync = SYNC_DONE;
    lock_drop(&from->lock);
    if (arrival)
        future_settle(arrival, COVEY_OK);
}

/* ---- Lost links ---- */

uint32_t barrier_epoch(const network *net)
{
    return net->barriers.epoch;
}

void barrier_pass(network *net, uint64_t process, uint32_t epoch)
{
    assert_on_loop(net->loop);
    if (LIKELY(!epoch))
        return;
    lock_take(&net->lock);
    net_peer *from = map_get(&net->peers, process);
    if (from && from->barrier.passed_epoch < epoch)
        from->barrier.passed_epoch = epoch;
    lock_drop(&net->lock);
}

void barrier_count_loss(net_peer *gone)
{
    assert_locked(&gone->net->lock);
    gone->net->barriers.epoch += gone->barrier.sync != SYNC_DONE;
}

void barrier_lost(net_peer *gone, void (*unsent)(net_peer *to, const frame *content))
{
    /* Nothing is added to a lost peer, and it is out of the table, so this needs no lock. */
    assert(gone->lost);
    LIST_FOR_EACH (node, &gone->barrier.held) {
        held_frame *held = CONTAINER_OF(node, held_frame, node);
        frame content = frame_view(&held->stored);
        unsent(gone, &content);
        held_free(gone->net, held);
    }
    MAP_FOR_EACH (entry, &gone->barrier.syncs)
        future_settle(entry->value, fail(COVEY_PEER_LOST, "%s", net_peer_cause(gone)));
    map_clear(&gone->barrier.syncs);
}

/* A transfer that a shortcut has started, until it ends or is adopted. shortcut.h has the rules. */
#include "rdma/transfer/batch.h"
#include "rdma/transfer/shortcut.h"

static transport_shard *shard_of(const struct transfer *transfer)
{
    return &transfer->op.transport->shards[transfer->op.shard];
}

/* ---- Adoption, under the transport's lock ---- */

/*
 * Under the shard's lock too. Lists and counts the transfer as transfer_begin(), path_add_user()
 * and batch_send() would have.
 */
static void adopt(struct transfer *transfer)
{
    struct peer_transfer *only = &transfer->peer_transfers[0];
    const transfer_batch *sent = transfer->fast.batch;
    link_lane *lane = &sent->link->lanes[sent->lane];
    list_remove(&transfer->op.node);
    list_append(&transfer->op.transport->operations, &transfer->op.node);
    transfer->plan->references++;
    path_share(only->path, &only->user);
    lane->bytes += sent->work.bytes;
    if (transfer->fast.submitting) {
        lane->submitting++;
        peer_hold(sent->link->remote);
    }
    transfer->fast.state = FAST_NO;
}

bool fast_transfer_adopt(struct transfer *transfer)
{
    assert_locked(&transfer->op.transport->lock);
    if (transfer->fast.state == FAST_NO)
        return true;
    lock_take(&shard_of(transfer)->lock);
    bool open = transfer->fast.state == FAST_MOVING;
    if (open)
        adopt(transfer);
    lock_drop(&shard_of(transfer)->lock);
    return open;
}

/* NULL stands for any. */
static void shard_adopt(transport_shard *shard, const peer_link *link, const shortcut *way)
{
    lock_take(&shard->lock);
    LIST_FOR_EACH (node, &shard->fast_transfers) {
        struct transfer *transfer = CONTAINER_OF(node, struct transfer, op.node);
        if ((!way || transfer->fast.way == way) && (!link || transfer->fast.batch->link == link))
            adopt(transfer);
    }
    lock_drop(&shard->lock);
}

static void shards_adopt(covey_transport *transport, const peer_link *link)
{
    assert_locked(&transport->lock);
    for (unsigned i = 0, used = shards_used(); i < used; i++)
        shard_adopt(&transport->shards[i], link, NULL);
}

void fast_transfers_adopt_shortcut(const shortcut *way)
{
    shard_adopt(way->shard, NULL, way);
}

void fast_transfers_adopt_link(peer_link *link)
{
    shards_adopt(link->remote->transport, link);
}

void fast_transfers_adopt_all(covey_transport *transport)
{
    shards_adopt(transport, NULL);
}

/* ---- Ending ---- */

/* Under the shard's lock. A lane's completion proves that the peer lived; a copy's does not. */
static bool has_succeeded(const struct transfer *transfer, covey_status status)
{
    const peer_link *link = transfer->fast.batch->link;
    return status == COVEY_OK && (link_has_lanes(link) || peer_seems_alive(link->remote));
}

/* Takes over the shard's lock. Once that is dropped, the path and the link may go at any time. */
static void fast_transfer_end(struct transfer *transfer)
{
    struct peer_transfer *only = &transfer->peer_transfers[0];
    transfer_batch *sent = transfer->fast.batch;
    sent->link->lanes[sent->lane].batches--;
    transfer->fast.way->bytes += only->bytes;
    list_remove(&transfer->op.node);
    only->state = PEER_TRANSFER_ENDED;
    transfer->fast.state = FAST_ENDED;
    lock_drop(&shard_of(transfer)->lock);
    pool_free(sent, sent->allocated_bytes);
    if (loop_timer_stop(transfer->op.transport->loop, &transfer->op.timer))
        covey_future_release(&transfer->op.future);
    future_settle(&transfer->op.future, COVEY_OK);
}

static void adopt_and_return(struct transfer *transfer, transfer_batch *sent, covey_status status)
{
    covey_transport *transport = transfer->op.transport;
    transport_lock(transport);
    (void)fast_transfer_adopt(transfer);
    batch_return(sent, status);
    transport_unlock(transport);
}

static void on_done(covey_batch *work, covey_status status)
{
    transfer_batch *sent = CONTAINER_OF(work, transfer_batch, work);
    struct transfer *transfer = sent->peer_transfer->transfer;
    lock_take(&shard_of(transfer)->lock);
    bool succeeded = transfer->fast.state == FAST_MOVING && has_succeeded(transfer, status);
    if (succeeded && !transfer->fast.submitting) {
        fast_transfer_end(transfer);
        return;
    }
    /* Its lane must stay open until the submit has returned, so that thread ends it. */
    transfer->fast.succeeded |= succeeded;
    lock_drop(&shard_of(transfer)->lock);
    if (!succeeded)
        adopt_and_return(transfer, sent, status);
}

/* ---- Starting ---- */

static void batch_fill(transfer_batch *sent, const transfer_path *path, const covey_range *range,
                       int lane)
{
    sent->lane = lane;
    sent->lane_object = path->link->lanes[lane].object;
    sent->epoch = path->link->lanes[lane].epoch;
    sent->pieces[0] = path->all.pieces[0];
    sent->pieces[0].local = (char *)range->local.buffer->memory.data + range->local.offset;
    sent->pieces[0].offset = range->offset;
    sent->pieces[0].bytes = sent->work.bytes = sent->work.transfer_bytes = range->local.bytes;
    sent->work.pieces = sent->pieces;
    sent->work.done = on_done;
}

struct transfer *fast_transfer_begin(shortcut *way, const covey_range *range,
                                     covey_duration timeout)
{
    assert_locked(&way->shard->lock);
    transfer_path *path = way->path;
    struct transfer *transfer;
    if (range->local.bytes > path->link->limits.batch_bytes ||
        loop_is_current(way->plan->transport->loop) ||
        transfer_create(way->plan, way->key.required, &transfer) != COVEY_OK)
        return NULL;
    transfer->picks[0].bytes = range->local.bytes;
    struct peer_transfer *only = peer_transfer_init(transfer, 0);
    only->path = path;
    transfer_batch *sent = batch_allocate(only, 1);
    int lane;
    if (!sent || !lane_take_fast(path->link, &path->lanes, small_batch_depth(path->link), &lane)) {
        if (sent)
            pool_free(sent, sent->allocated_bytes);
        transfer_discard(transfer);
        return NULL;
    }
    batch_fill(sent, path, range, lane);
    only->state = PEER_TRANSFER_MOVING;
    only->cursor = (piece_cursor){.item = 1, .items = 1};
    only->backend = path->link->table->name;
    only->description = description_retain(path->description);
    transfer->fast.way = way;
    transfer->fast.local_offset = range->local.offset;
    transfer->fast.remote_offset = range->offset;
    transfer->fast.batch = sent;
    transfer->fast.submitting = true;
    atomic_init(&transfer->fast.state, FAST_MOVING);
    transfer_init(transfer, timeout);
    list_append(&way->shard->fast_transfers, &transfer->op.node);
    return transfer;
}

void fast_transfer_submit(struct transfer *transfer)
{
    /* Once submitted, the batch may fail and be freed, or be sent again on another lane. */
    transfer_batch *sent = transfer->fast.batch;
    peer_link *link = sent->link;
    link_lane *lane = &link->lanes[sent->lane];
    covey_status status = batch_call_backend(sent);
    lock_take(&shard_of(transfer)->lock);
    bool adopted = transfer->fast.state == FAST_NO;
    transfer->fast.submitting = false;
    status = transfer->fast.succeeded ? COVEY_OK : status;
    if (!adopted && has_succeeded(transfer, status)) {
        fast_transfer_end(transfer);
        return;
    }
    lock_drop(&shard_of(transfer)->lock);
    if (adopted)
        batch_submitted(sent, link, lane, status);
    else if (status != COVEY_PENDING)
        adopt_and_return(transfer, sent, status);
}

/* ---- Polling ---- */

shortcut *fast_transfer_poll_begin(struct transfer *transfer)
{
    lock_take(&shard_of(transfer)->lock);
    shortcut *way = transfer->fast.state == FAST_MOVING && transfer->fast.batch->link->table->poll
                        ? transfer->fast.way
                        : NULL;
    if (way)
        way->pollers++;
    lock_drop(&shard_of(transfer)->lock);
    return way;
}

void fast_transfer_poll_end(shortcut *way)
{
    transport_shard *shard = way->shard;
    lock_take(&shard->lock);
    bool awaited = way->retired;
    way->pollers -= !awaited;
    lock_drop(&shard->lock);
    if (!awaited)
        return;
    covey_transport *transport = way->plan->transport;
    transport_lock(transport);
    lock_take(&shard->lock);
    way->pollers--;
    lock_drop(&shard->lock);
    step_schedule(transport, &way->user.step);
    transport_unlock(transport);
}

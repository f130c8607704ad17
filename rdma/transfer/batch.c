#include "rdma/transfer/batch.h"

#include <stdlib.h>

/* How many lane failures one batch may suffer before its transfer fails. */
#define MOST_ATTEMPTS 8

/* How often a peer transfer may start over on a new path. */
#define MOST_REROUTES 4

/* ---- Splitting ---- */

static covey_piece item_at(const struct peer_transfer *peer_transfer, size_t item)
{
    const segment_pick *pick = &peer_transfer->transfer->picks[peer_transfer->segment];
    const covey_selection *selection = &pick->selection;
    const covey_piece *pieces = peer_transfer->path->all.pieces;
    if (!selection->local_rows)
        return pieces[pick->whole ? item : selection->indices[item]];
    covey_piece page = pieces[item / selection->count];
    page.local =
        (char *)page.local + selection->local_rows[item % selection->count] * page.local_stride;
    page.offset += selection->remote_rows[item % selection->count] * page.remote_stride;
    page.rows = 1;
    return page;
}

static bool piece_continues(const covey_piece *last, const covey_piece *next)
{
    return last->rows == 1 && next->rows == 1 && last->region == next->region &&
           last->remote == next->remote && (char *)last->local + last->bytes == next->local &&
           last->offset + last->bytes == next->offset;
}

/* Takes whole rows from the cursor, or a stretch of one that is too long for what is left. */
static covey_piece cursor_take(piece_cursor *cursor, covey_piece next, uint64_t bytes_left,
                               uint64_t rows_left)
{
    uint64_t rows = next.rows, row_bytes = next.bytes;
    if (!cursor->row && !cursor->row_offset && rows <= rows_left &&
        rows * row_bytes <= bytes_left) {
        cursor->item++;
        return next;
    }
    if (next.local)
        next.local = (char *)next.local + cursor->row * next.local_stride + cursor->row_offset;
    next.offset += cursor->row * next.remote_stride + cursor->row_offset;
    if (cursor->row_offset || row_bytes > bytes_left) {
        next.rows = 1;
        next.bytes = row_bytes - cursor->row_offset < bytes_left ? row_bytes - cursor->row_offset
                                                                 : bytes_left;
        cursor->row_offset = (cursor->row_offset + next.bytes) % row_bytes;
        cursor->row += !cursor->row_offset;
    } else {
        uint64_t fitting = bytes_left / row_bytes < rows_left ? bytes_left / row_bytes : rows_left;
        next.rows = rows - cursor->row < fitting ? rows - cursor->row : fitting;
        cursor->row += next.rows;
    }
    if (cursor->row == rows)
        *cursor = (piece_cursor){.item = cursor->item + 1, .items = cursor->items};
    return next;
}

/* An upper bound on what pieces_take() returns. */
static size_t pieces_bound(const struct peer_transfer *peer_transfer,
                           const covey_link_limits *limits)
{
    size_t left = peer_transfer->cursor.items - peer_transfer->cursor.item + 2;
    return left < limits->batch_pieces ? left : limits->batch_pieces;
}

size_t pieces_take(struct peer_transfer *peer_transfer, const covey_link_limits *limits,
                   covey_piece *pieces, uint64_t *bytes)
{
    piece_cursor *cursor = &peer_transfer->cursor;
    size_t count = 0, most = pieces_bound(peer_transfer, limits);
    uint64_t bytes_left = limits->batch_bytes, rows_left = limits->batch_rows;
    while (count < most && cursor->item < cursor->items && bytes_left && rows_left) {
        covey_piece next = item_at(peer_transfer, cursor->item);
        if (count && next.bytes > bytes_left && next.bytes <= limits->batch_bytes)
            break;
        next = cursor_take(cursor, next, bytes_left, rows_left);
        bytes_left -= next.bytes * next.rows;
        rows_left -= next.rows;
        if (count && piece_continues(&pieces[count - 1], &next))
            pieces[count - 1].bytes += next.bytes;
        else
            pieces[count++] = next;
    }
    *bytes = limits->batch_bytes - bytes_left;
    return count;
}

/* ---- Completing ---- */

static void batch_free(transfer_batch *sent)
{
    list_remove(&sent->node);
    list_remove(&sent->failed);
    if (list_empty(&sent->peer_transfer->in_flight))
        peer_transfer_wake(sent->peer_transfer);
    pool_free(sent, sent->allocated_bytes);
}

static void batch_fail(transfer_batch *sent, covey_status status)
{
    const kept_error *broken = &sent->peer_transfer->path->broken;
    peer_transfer_resume(sent->peer_transfer,
                         broken->status != COVEY_OK
                             ? kept_raise(broken)
                             : fail(status, "%s to %s: %s", sent->link->table->name,
                                    sent->link->remote->name, error_for(status)));
}

/* The path's lanes have given out. True if the peer transfer will start over on a new path. */
static bool peer_transfer_reroute(struct peer_transfer *peer_transfer)
{
    transfer_path *path = peer_transfer->path;
    if (path->link->table->probe)
        path->expires_at = clock_now();
    if (path->lanes.patience == COVEY_FOREVER || peer_transfer->reroutes == MOST_REROUTES)
        return false;
    peer_transfer->rerouting = true;
    list_remove(&peer_transfer->queued);
    peer_transfer_wake(peer_transfer);
    step_schedule(path->remote->transport, &path->link->pump); /* for its other failed batches */
    return true;
}

void batch_return(transfer_batch *sent, covey_status status)
{
    struct peer_transfer *peer_transfer = sent->peer_transfer;
    peer_link *link = sent->link;
    link_lane *lane = &link->lanes[sent->lane];
    bool is_atomic = transfer_is_atomic(peer_transfer->transfer);
    lane->batches--;
    lane->bytes -= sent->work.bytes;
    step_schedule(link->remote->transport, &link->pump);
    if (status == COVEY_IO && link_has_lanes(link)) {
        if (lane->epoch == sent->epoch)
            lane_break(link, sent->lane, error_for(status));
        sent->counted = false;
        /* An atomic may have been applied already, so it is never sent again. */
        if (is_atomic)
            batch_fail(sent, fail(COVEY_PEER_LOST, "%s", error_for(status)));
        list_append(&link->failed, &sent->failed);
        return;
    }
    if (status == COVEY_OK) {
        lane->faults = 0;
        peer_transfer->bytes_done += sent->work.bytes;
        *(peer_transfer->path->writes ? &link->bytes_written : &link->bytes_read) +=
            sent->work.bytes;
        peer_transfer->transfer->previous = sent->work.previous;
    } else if (status == COVEY_NOT_IMPLEMENTED && is_atomic &&
               peer_transfer->result.status == COVEY_OK &&
               (link->table->flags & COVEY_BACKEND_OWNER_ATOMICS)) {
        peer_transfer_resume(peer_transfer, peer_transfer_ask_owner(peer_transfer));
    } else {
        if (lane->state == LANE_BROKEN && lane->epoch == sent->epoch)
            lane_mark_deliberate(lane);
        batch_fail(sent, status);
    }
    batch_free(sent);
}

static void on_batch_done(covey_batch *work, covey_status status)
{
    transfer_batch *sent = CONTAINER_OF(work, transfer_batch, work);
    covey_transport *transport = sent->link->remote->transport;
    transport_lock(transport);
    batch_return(sent, status);
    transport_unlock(transport);
}

/* ---- Sending ---- */

covey_status batch_call_backend(transfer_batch *sent)
{
    const covey_backend *table = sent->link->table;
    const transfer_path *path = sent->peer_transfer->path;
    void *link = sent->link->object;
    error_clear();
    if (path->is_prepared)
        return table->run(link, path->prepared, sent->selection, &sent->work);
    if (transfer_is_atomic(sent->peer_transfer->transfer))
        return table->atomic(link, sent->lane_object, &sent->work);
    return (path->writes ? table->write : table->read)(link, sent->lane_object, &sent->work);
}

void batch_submitted(transfer_batch *sent, peer_link *link, link_lane *lane, covey_status status)
{
    covey_transport *transport = link->remote->transport;
    transport_lock(transport);
    if (status != COVEY_PENDING)
        batch_return(sent, status);
    if (--lane->submitting == 0 && lane->state == LANE_BROKEN)
        pthread_cond_broadcast(&transport->changed);
    peer_unhold(link->remote);
    transport_unlock(transport);
}

static void batch_submit(work_item *work)
{
    transfer_batch *sent = CONTAINER_OF(work, transfer_batch, submission);
    peer_link *link = sent->link;
    link_lane *lane = &link->lanes[sent->lane];
    batch_submitted(sent, link, lane, batch_call_backend(sent));
}

static bool peer_transfer_is_small(const struct peer_transfer *peer_transfer)
{
    return peer_transfer->bytes <= INLINE_BYTES;
}

/* Takes over the place on the lane that peer_transfer_choose_lane() has reserved. */
static covey_status batch_send(transfer_batch *sent, int index)
{
    peer_link *link = sent->link;
    covey_transport *transport = link->remote->transport;
    bool long_copy =
        (link->table->flags & COVEY_BACKEND_COPIES) && !peer_transfer_is_small(sent->peer_transfer);
    bool elsewhere = long_copy || loop_is_current(transport->loop);
    link_lane *lane = &link->lanes[index];
    covey_status status = elsewhere ? work_ensure(&transport->copiers) : COVEY_OK;
    if (status != COVEY_OK) {
        lane->batches--;
        return status;
    }
    sent->lane = index;
    sent->lane_object = lane->object;
    sent->epoch = lane->epoch;
    lane->submitting++;
    lane->bytes += sent->work.bytes;
    peer_hold(link->remote);
    if (elsewhere)
        work_post(&transport->copiers, &sent->submission, batch_submit);
    else
        transport_defer(transport, &sent->submission, batch_submit);
    return COVEY_OK;
}

static bool is_batch_of(work_item *work, void *transfer)
{
    return CONTAINER_OF(work, transfer_batch, submission)->peer_transfer->transfer == transfer;
}

bool batch_steal(struct transfer *transfer)
{
    work_item *work = work_steal(&transfer->op.transport->copiers, is_batch_of, transfer);
    if (work)
        batch_submit(work);
    return work != NULL;
}

transfer_batch *batch_allocate(struct peer_transfer *peer_transfer, size_t pieces)
{
    const transfer_path *path = peer_transfer->path;
    size_t bytes = sizeof(transfer_batch) + pieces * sizeof(covey_piece);
    transfer_batch *sent = pool_alloc(bytes);
    if (!sent)
        return NULL;
    *sent = (transfer_batch){.work = path->all,
                             .peer_transfer = peer_transfer,
                             .link = path->link,
                             .allocated_bytes = bytes};
    list_init(&sent->failed);
    list_append(&peer_transfer->in_flight, &sent->node);
    return sent;
}

static covey_status batch_create(struct peer_transfer *peer_transfer, int lane)
{
    const transfer_path *path = peer_transfer->path;
    const struct transfer *transfer = peer_transfer->transfer;
    const segment_pick *pick = &transfer->picks[peer_transfer->segment];
    size_t most = path->is_prepared ? 0 : pieces_bound(peer_transfer, &path->link->limits);
    transfer_batch *sent = batch_allocate(peer_transfer, most);
    if (!sent) {
        path->link->lanes[lane].batches--;
        return fail_no_memory();
    }
    covey_batch *work = &sent->work;
    work->bytes = work->transfer_bytes = pick->bytes;
    work->atomic = transfer->atomic;
    work->operand = transfer->operand;
    work->expected = transfer->expected;
    work->done = on_batch_done;
    if (path->is_prepared) {
        sent->selection = pick->whole ? NULL : &pick->selection;
        peer_transfer->cursor.item = peer_transfer->cursor.items;
    } else {
        work->pieces = sent->pieces;
        work->count = pieces_take(peer_transfer, &path->link->limits, sent->pieces, &work->bytes);
    }
    covey_status status = batch_send(sent, lane);
    if (status != COVEY_OK)
        batch_free(sent);
    return status;
}

/*
 * Reserves a place on a lane. Bulk transfers leave one free on each, so that a small one need not
 * wait behind them. COVEY_PENDING may also say that the peer transfer is now `rerouting`.
 */
static covey_status peer_transfer_choose_lane(struct peer_transfer *peer_transfer, int *lane)
{
    peer_link *link = peer_transfer->path->link;
    uint32_t depth = link->limits.depth;
    if (peer_transfer_is_small(peer_transfer))
        depth = small_batch_depth(link);
    else if (depth > 2)
        depth--;
    covey_status status;
    do /* a fast transfer may take the place first */
        status = lane_choose(link, &peer_transfer->path->lanes, depth, lane);
    while (status == COVEY_OK && !lane_reserve(&link->lanes[*lane], depth));
    if (status == COVEY_OK || status == COVEY_PENDING)
        return status;
    if (peer_transfer_reroute(peer_transfer))
        return COVEY_PENDING;
    return fail(status, "%s to %s: %s", link->table->name, link->remote->name, covey_error());
}

/* Peer transfers take turns, a batch at a time, until the lanes are full. */
static void queue_pump(list_node *queue)
{
    while (!list_empty(queue)) {
        struct peer_transfer *peer_transfer =
            CONTAINER_OF(queue->next, struct peer_transfer, queued);
        int lane;
        covey_status status = peer_transfer->result.status;
        if (status == COVEY_OK)
            status = kept_raise(&peer_transfer->path->broken);
        if (status == COVEY_OK)
            status = peer_transfer_choose_lane(peer_transfer, &lane);
        if (status == COVEY_PENDING)
            return;
        if (status == COVEY_OK)
            status = batch_create(peer_transfer, lane);
        list_remove(&peer_transfer->queued);
        if (status != COVEY_OK)
            peer_transfer_resume(peer_transfer, status);
        else if (peer_transfer->cursor.item < peer_transfer->cursor.items)
            list_append(queue, &peer_transfer->queued);
    }
}

/*
 * Counts a failure against the batch, unless the lane was closed deliberately. Call only once both
 * ends have closed it, because either end may be the one that knows.
 */
static void batch_count_attempt(transfer_batch *sent, const link_lane *closed)
{
    if (sent->counted)
        return;
    sent->counted = true;
    if (closed->deliberate || ++sent->attempts != MOST_ATTEMPTS)
        return;
    link_rest(sent->link);
    if (!peer_transfer_reroute(sent->peer_transfer))
        batch_fail(sent, lanes_fail(sent->link, "each lane that was tried has failed"));
}

/*
 * Handles a batch whose lane has failed. To give it up, this end of the lane must be closed, so
 * that the local memory is free. To send it again, both ends must be, or late bytes of the old
 * attempt could overwrite a later write.
 */
static void batch_recover(transfer_batch *sent)
{
    struct peer_transfer *peer_transfer = sent->peer_transfer;
    link_lane *old = &sent->link->lanes[sent->lane];
    if (peer_transfer->path->broken.status != COVEY_OK && peer_transfer->result.status == COVEY_OK)
        peer_transfer_resume(peer_transfer, kept_raise(&peer_transfer->path->broken));
    if (old->epoch == sent->epoch)
        return;
    bool both_closed = old->peer_epoch > sent->epoch;
    if (both_closed)
        batch_count_attempt(sent, old);
    if (peer_transfer->result.status == COVEY_OK && both_closed && !peer_transfer->rerouting) {
        int lane;
        covey_status status = peer_transfer_choose_lane(peer_transfer, &lane);
        if (status == COVEY_OK)
            status = batch_send(sent, lane);
        if (status == COVEY_OK)
            list_remove(&sent->failed);
        else if (status != COVEY_PENDING)
            peer_transfer_resume(peer_transfer, status);
    }
    if (peer_transfer->result.status == COVEY_OK && !(peer_transfer->rerouting && both_closed))
        return;
    if (peer_transfer->path->writes)
        lane_await_peer(sent->link, old, sent->epoch);
    batch_free(sent);
}

void link_pump(step *work)
{
    peer_link *link = CONTAINER_OF(work, peer_link, pump);
    LIST_FOR_EACH (node, &link->failed) {
        batch_recover(CONTAINER_OF(node, transfer_batch, failed));
    }
    queue_pump(&link->small);
    queue_pump(&link->bulk);
    /*
     * A fast transfer that ends does not run this step, so there must be none while anything waits
     * here. One may have ended since lane_choose() found no room, hence the second run.
     */
    bool idle = list_empty(&link->failed) && list_empty(&link->small) && list_empty(&link->bulk);
    if (link_set_fast(link, idle && link->state == LINK_OPEN && !link_awaits_peer(link)))
        step_schedule(link->remote->transport, work);
}

void batches_start(struct peer_transfer *peer_transfer)
{
    peer_link *link = peer_transfer->path->link;
    list_append(peer_transfer_is_small(peer_transfer) ? &link->small : &link->bulk,
                &peer_transfer->queued);
    step_schedule(link->remote->transport, &link->pump);
}

void batches_abort(struct peer_transfer *peer_transfer)
{
    peer_link *link = peer_transfer->path->link;
    LIST_FOR_EACH (node, &peer_transfer->in_flight) {
        transfer_batch *sent = CONTAINER_OF(node, transfer_batch, node);
        __atomic_store_n(&sent->work.aborted, true, __ATOMIC_RELAXED);
        if (peer_transfer->grace_over && link->lanes[sent->lane].epoch == sent->epoch)
            lane_break(link, sent->lane, NULL);
    }
    step_schedule(link->remote->transport, &link->pump);
}

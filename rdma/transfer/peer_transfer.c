/* The state machine of a peer_transfer. transfer.h has the overview. */
#include "base/clock.h"
#include "rdma/transfer/batch.h"
#include "rdma/transfer/notify.h"
#include "rdma/transfer/request.h"
#include "rdma/transfer/staging.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/*
 * How long a failed peer_transfer lets its batches finish before it closes their lanes. Other
 * transfers share those lanes, and would have to send their batches again.
 */
#define GRACE COVEY_MILLISECONDS(250)

static const char *operation_name(const struct transfer *transfer)
{
    if (transfer->prepares)
        return "prepare";
    if (transfer_is_atomic(transfer))
        return "atomic";
    return transfer->access == COVEY_WRITE ? "write" : "read";
}

static const char *state_name(const struct peer_transfer *peer_transfer)
{
    static const char *const names[] = {[PEER_TRANSFER_STARTING] = "starting",
                                        [PEER_TRANSFER_AWAITING_PATH] = "attaching",
                                        [PEER_TRANSFER_MOVING] = "moving",
                                        [PEER_TRANSFER_FLUSHING] = "flushing",
                                        [PEER_TRANSFER_NOTIFYING] = "waiting for room to notify",
                                        [PEER_TRANSFER_AWAITING_ACK] =
                                            "waiting for the target to acknowledge",
                                        [PEER_TRANSFER_ENDED] = "ended"};
    if (peer_transfer->state == PEER_TRANSFER_AWAITING_PATH &&
        peer_transfer->path->remote->state == PEER_DIALING)
        return "connecting";
    if (peer_transfer->state == PEER_TRANSFER_AWAITING_PATH &&
        peer_transfer->path->state == PATH_READY)
        return "waiting for a stream";
    return names[peer_transfer->state];
}

transfer_report peer_transfer_report(const struct peer_transfer *peer_transfer)
{
    bool aborting =
        peer_transfer->result.status != COVEY_OK && peer_transfer->state != PEER_TRANSFER_ENDED;
    return (transfer_report){.peer = peer_transfer->peer,
                             .backend = peer_transfer->backend,
                             .operation = operation_name(peer_transfer->transfer),
                             .state = aborting ? "aborting" : state_name(peer_transfer),
                             .bytes = peer_transfer->bytes,
                             .bytes_done = peer_transfer->bytes_done,
                             .age = clock_now() - peer_transfer->transfer->started};
}

/* ---- Failing and ending ---- */

void peer_transfer_resume(struct peer_transfer *peer_transfer, covey_status status)
{
    kept_catch(&peer_transfer->result, status);
    peer_transfer_wake(peer_transfer);
}

/* For error messages: the last fault of a lane that it may be waiting for, or NULL. */
static const char *lane_trouble(const struct peer_transfer *peer_transfer)
{
    const transfer_path *path = peer_transfer->path;
    if (!path || peer_transfer->state > PEER_TRANSFER_MOVING)
        return NULL;
    /* A staged peer transfer has no backend of its own. */
    for (int backend = 0; backend < MOST_BACKENDS; backend++) {
        const peer_link *link = path->remote->links[backend];
        if (!link || (path->trying != NO_BACKEND && path->trying != backend))
            continue;
        for (uint32_t i = 0; link->lanes && i < link->limits.lanes; i++)
            if (link->lanes[i].faults)
                return kept_text(&link->last_fault);
    }
    return NULL;
}

void peer_transfer_interrupt(struct peer_transfer *peer_transfer, covey_status status)
{
    if (peer_transfer->state == PEER_TRANSFER_ENDED)
        return;
    const char *state = state_name(peer_transfer);
    const peer *remote =
        peer_transfer->path ? peer_transfer->path->remote : peer_transfer->notified;
    const char *trouble = lane_trouble(peer_transfer),
               *cause = trouble ? "; a lane has failed: " : "";
    if (peer_transfer->state == PEER_TRANSFER_NOTIFYING)
        cause = "; the target must await or discard this sender's earlier notifications, of "
                "whatever tags (COVEY_NOTIFICATIONS)";
    kept_set(&peer_transfer->result, status,
             "the %s %s while %s, after %" PRIu64 " of %" PRIu64 " bytes%s%s%s%s",
             operation_name(peer_transfer->transfer), abort_words(status), state,
             peer_transfer->bytes_done, peer_transfer->bytes, remote ? ", with " : "",
             remote ? remote->name : "", cause, trouble ? trouble : "");
    peer_transfer_wake(peer_transfer);
}

static void peer_transfer_end(struct peer_transfer *peer_transfer)
{
    struct transfer *transfer = peer_transfer->transfer;
    covey_transport *transport = transfer->op.transport;
    if (peer_transfer->path)
        path_remove_user(peer_transfer->path, &peer_transfer->user);
    if (peer_transfer->notified)
        peer_unhold(peer_transfer->notified);
    peer_transfer->path = NULL;
    peer_transfer->notified = NULL;
    peer_transfer->state = PEER_TRANSFER_ENDED;
    step_cancel(&peer_transfer->user.step);
    if (transport->observer->notify && !transfer->parent) {
        transfer_report report = peer_transfer_report(peer_transfer);
        transport->observer->notify(transport->observer->arg, &report,
                                    peer_transfer->result.status);
    }
    if (--transfer->open_peers == 0)
        transfer_end(transfer);
}

static void on_grace_over(loop_timer *timer)
{
    struct transfer *transfer = CONTAINER_OF(timer, struct transfer, grace);
    transport_lock(transfer->op.transport);
    for (size_t i = 0; i < transfer->peer_count; i++) {
        struct peer_transfer *peer_transfer = &transfer->peer_transfers[i];
        if (peer_transfer->in_grace && peer_transfer->state != PEER_TRANSFER_ENDED) {
            peer_transfer->grace_over = true;
            peer_transfer_wake(peer_transfer);
        }
    }
    transport_unlock(transfer->op.transport);
    covey_future_release(&transfer->op.future);
}

static void grace_start(struct peer_transfer *peer_transfer)
{
    struct transfer *transfer = peer_transfer->transfer;
    event_loop *loop = transfer->op.transport->loop;
    if (peer_transfer->in_grace)
        return;
    peer_transfer->in_grace = true;
    transfer->grace.fire = on_grace_over;
    if (!loop_timer_stop(loop, &transfer->grace))
        (void)covey_future_retain(&transfer->op.future);
    loop_timer_start(loop, &transfer->grace, clock_after(GRACE));
}

static void peer_transfer_abort(struct peer_transfer *peer_transfer)
{
    list_remove(&peer_transfer->queued);
    if (peer_transfer->request.number)
        request_withdraw(peer_transfer->path->remote, &peer_transfer->request);
    if (!list_empty(&peer_transfer->in_flight))
        (peer_transfer->path->link ? batches_abort : staging_abort)(peer_transfer);
    if (list_empty(&peer_transfer->in_flight))
        peer_transfer_end(peer_transfer);
    else
        grace_start(peer_transfer);
}

/* ---- Going forward ---- */

static void on_answer(peer_request *request, const kept_error *fault, uint64_t value)
{
    struct peer_transfer *peer_transfer = CONTAINER_OF(request, struct peer_transfer, request);
    peer_transfer->transfer->previous = value;
    peer_transfer_resume(peer_transfer, kept_raise(fault));
}

covey_status peer_transfer_ask_owner(struct peer_transfer *peer_transfer)
{
    const struct transfer *transfer = peer_transfer->transfer;
    const plan_remote *named = &peer_transfer->path->remotes[0].named;
    uint64_t words[] = {
        named->id, named->generation, peer_transfer->path->all.pieces->offset, sizeof(uint64_t), 1,
        0};
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.kind =
        transfer->atomic == COVEY_FETCH_ADD ? REQUEST_KIND(FETCH_ADD) : REQUEST_KIND(COMPARE_SWAP);
    what.device = peer_transfer->path->all.remote_device;
    what.operand = transfer->operand;
    what.expected = transfer->expected;
    what.pieces = words;
    what.n_pieces = REQUEST_PIECE_WORDS;
    return request_send(peer_transfer->path->remote, &peer_transfer->request, &what);
}

static covey_status atomic_start(struct peer_transfer *peer_transfer)
{
    struct transfer *transfer = peer_transfer->transfer;
    const transfer_path *path = peer_transfer->path;
    const peer_link *link = path->link;
    const remote_buffer *remote = path_remote_buffer(path, 0);
    uint64_t offset = path->all.pieces->offset;
    if (link && (remote->misalignment + offset) % sizeof(uint64_t))
        return fail(COVEY_INVALID, "an atomic's word must be at a multiple of 8 in memory");
    char *direct = link ? remote->keys[link->backend].direct : NULL;
    if (link && !direct && link->table->atomic) {
        batches_start(peer_transfer);
        return COVEY_OK;
    }
    peer_transfer->cursor.item = peer_transfer->cursor.items;
    if (!link)
        peer_transfer->backend =
            transfer->required == NO_BACKEND
                ? "tcp"
                : backend_table(transfer->op.transport, transfer->required)->name;
    if (!direct)
        return peer_transfer_ask_owner(peer_transfer);
    transfer->previous =
        atomic_apply(direct + offset, transfer->atomic, transfer->operand, transfer->expected);
    return COVEY_OK;
}

static covey_status pages_check(const transfer_path *path, const covey_selection *selection)
{
    for (size_t i = 0; i < path->segment->pieces.count; i++) {
        const plan_piece *array = &path->segment->pieces.items[i];
        const remote_grant *grant = path_remote_grant(path, array->remote);
        for (size_t j = 0; grant && j < selection->count; j++) {
            uint64_t page = selection->remote_rows[j];
            if (spans_check(&grant->spans, array->remote_offset + page * array->remote_stride,
                            array->bytes, 1, 0) != COVEY_OK)
                return fail(COVEY_OUT_OF_BOUNDS, "page %" PRIu64 " lies outside the grant", page);
        }
    }
    return COVEY_OK;
}

/* One function for each state. It moves to the next state, or returns COVEY_PENDING to wait. */

static covey_status peer_transfer_join_path(struct peer_transfer *peer_transfer)
{
    struct transfer *transfer = peer_transfer->transfer;
    uint32_t segment = peer_transfer->segment;
    while (segment != NO_SEGMENT && transfer->picks[segment].skipped)
        segment = transfer->plan->segments.items[segment].next;
    peer_transfer->segment = segment;
    if (segment == NO_SEGMENT) {
        peer_transfer->state = peer_transfer->path && transfer->notifies ? PEER_TRANSFER_NOTIFYING
                                                                         : PEER_TRANSFER_ENDED;
        return COVEY_OK;
    }
    if (peer_transfer->path)
        path_remove_user(peer_transfer->path, &peer_transfer->user);
    peer_transfer->path = NULL;
    COVEY_TRY(path_add_user(transfer->plan,
                            &transfer->plan->peers.items[peer_transfer - transfer->peer_transfers],
                            &transfer->plan->segments.items[segment], transfer->required,
                            &peer_transfer->user, &peer_transfer->path));
    peer_transfer->state = PEER_TRANSFER_AWAITING_PATH;
    return COVEY_OK;
}

static covey_status peer_transfer_start_moving(struct peer_transfer *peer_transfer)
{
    const struct transfer *transfer = peer_transfer->transfer;
    const transfer_path *path = peer_transfer->path;
    if (path->state != PATH_READY || transfer->awaits_gpu)
        return COVEY_PENDING;
    const segment_pick *pick = &transfer->picks[peer_transfer->segment];
    if (path->link)
        peer_transfer->backend = path->link->table->name;
    if (path->description) {
        description_release(peer_transfer->description);
        peer_transfer->description = description_retain(path->description);
    }
    if (transfer->on_path_ready)
        transfer->on_path_ready(transfer);
    size_t items = pick->whole ? path->all.count : pick->selection.count;
    if (pick->selection.local_rows) {
        COVEY_TRY(pages_check(path, &pick->selection));
        items *= path->all.count;
    }
    peer_transfer->cursor = (piece_cursor){.items = transfer->prepares ? 0 : items};
    peer_transfer->bytes_before = peer_transfer->bytes_done;
    peer_transfer->state = PEER_TRANSFER_MOVING;
    if (transfer_is_atomic(transfer))
        return atomic_start(peer_transfer);
    if (!path->link && !transfer->prepares)
        return staging_start(peer_transfer);
    if (peer_transfer->cursor.items)
        batches_start(peer_transfer);
    return COVEY_OK;
}

static covey_status alive_check(const peer *remote)
{
    if (peer_seems_alive(remote))
        return COVEY_OK;
    return fail(COVEY_PEER_LOST, "lost %s: it has exited", remote->name);
}

/* Once no batch of the old path can land any more. Sending bytes a second time does no harm. */
static covey_status peer_transfer_start_over(struct peer_transfer *peer_transfer)
{
    if (!list_empty(&peer_transfer->in_flight))
        return COVEY_PENDING;
    path_remove_user(peer_transfer->path, &peer_transfer->user);
    peer_transfer->path = NULL;
    peer_transfer->rerouting = false;
    peer_transfer->reroutes++;
    peer_transfer->bytes_done = peer_transfer->bytes_before;
    peer_transfer->state = PEER_TRANSFER_STARTING;
    struct transfer *transfer = peer_transfer->transfer;
    if (!transfer->fast.way)
        return COVEY_OK;
    covey_plan *own;
    COVEY_TRY(plan_make_like(transfer->plan, transfer->fast.local_offset,
                             transfer->fast.remote_offset, peer_transfer->bytes, &own));
    plan_release(transfer->plan);
    transfer->plan = own;
    transfer->fast.way = NULL;
    return COVEY_OK;
}

static covey_status peer_transfer_finish_moving(struct peer_transfer *peer_transfer)
{
    if (peer_transfer->rerouting)
        return peer_transfer_start_over(peer_transfer);
    if (peer_transfer->cursor.item < peer_transfer->cursor.items ||
        !list_empty(&peer_transfer->in_flight) || peer_transfer->request.number ||
        !list_empty(&peer_transfer->queued))
        return COVEY_PENDING;
    const transfer_path *path = peer_transfer->path;
    peer_transfer->state = PEER_TRANSFER_FLUSHING;
    if (!path->link)
        return COVEY_OK;
    /* A lane's completion proves that the peer lived. A copy to a dead peer's memory succeeds. */
    if (!link_has_lanes(path->link) || !peer_transfer->cursor.items)
        COVEY_TRY(alive_check(path->remote));
    if (!path->flushes || !peer_transfer->cursor.items)
        return COVEY_OK;
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.kind = REQUEST_KIND(FLUSH);
    what.device = path->all.remote_device;
    return request_send(path->remote, &peer_transfer->request, &what);
}

static covey_status peer_transfer_next_segment(struct peer_transfer *peer_transfer)
{
    if (peer_transfer->request.number)
        return COVEY_PENDING;
    peer_transfer->segment =
        peer_transfer->transfer->plan->segments.items[peer_transfer->segment].next;
    peer_transfer->state = PEER_TRANSFER_STARTING;
    return COVEY_OK;
}

static covey_status peer_transfer_notify(struct peer_transfer *peer_transfer)
{
    peer *target = peer_transfer->path->remote;
    COVEY_TRY(kept_raise(&peer_transfer->path->broken));
    COVEY_TRY(alive_check(target));
    if (list_empty(&peer_transfer->queued))
        list_append(&target->notes->notifiers, &peer_transfer->queued);
    if (!target->notes->credit || target->notes->notifiers.next != &peer_transfer->queued)
        return COVEY_PENDING;
    list_remove(&peer_transfer->queued);
    list_append(&target->notes->unacked, &peer_transfer->queued);
    peer_transfer->note_number = note_send(target, &peer_transfer->transfer->notification);
    /* Leave the path: the target may drop its buffer once notified, which must not fail this. */
    peer_hold(target);
    peer_transfer->notified = target;
    path_remove_user(peer_transfer->path, &peer_transfer->user);
    peer_transfer->path = NULL;
    peer_transfer->state = PEER_TRANSFER_AWAITING_ACK;
    first_notifier_wake(target);
    return COVEY_OK;
}

static covey_status peer_transfer_take_ack(struct peer_transfer *peer_transfer)
{
    const peer *target = peer_transfer->notified;
    if (target->notes->acked < peer_transfer->note_number)
        return peer_is_lost(target) ? kept_raise(&target->dependency.closed) : COVEY_PENDING;
    list_remove(&peer_transfer->queued);
    peer_transfer->state = PEER_TRANSFER_ENDED;
    return COVEY_OK;
}

/*
 * Fails the peer_transfer if its path is broken, with one exception. A target may drop its buffer
 * or exit as soon as it sees the bytes, before their completions arrive here. So if every batch has
 * been sent, they get the grace period to report success.
 */
static void peer_transfer_check_path(struct peer_transfer *peer_transfer)
{
    if (!peer_transfer->path || peer_transfer->path->broken.status == COVEY_OK)
        return;
    bool on_its_way = (peer_transfer->state == PEER_TRANSFER_MOVING ||
                       peer_transfer->state == PEER_TRANSFER_FLUSHING) &&
                      peer_transfer->cursor.item == peer_transfer->cursor.items;
    if (on_its_way && !peer_transfer->grace_over)
        grace_start(peer_transfer);
    else
        kept_catch(&peer_transfer->result, kept_raise(&peer_transfer->path->broken));
}

static void peer_transfer_step(step *work)
{
    static covey_status (*const advance[])(struct peer_transfer *) = {
        [PEER_TRANSFER_STARTING] = peer_transfer_join_path,
        [PEER_TRANSFER_AWAITING_PATH] = peer_transfer_start_moving,
        [PEER_TRANSFER_MOVING] = peer_transfer_finish_moving,
        [PEER_TRANSFER_FLUSHING] = peer_transfer_next_segment,
        [PEER_TRANSFER_NOTIFYING] = peer_transfer_notify,
        [PEER_TRANSFER_AWAITING_ACK] = peer_transfer_take_ack};
    struct peer_transfer *peer_transfer = CONTAINER_OF(work, struct peer_transfer, user.step);
    peer_transfer_check_path(peer_transfer);
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && peer_transfer->result.status == COVEY_OK &&
           peer_transfer->state != PEER_TRANSFER_ENDED)
        status = advance[peer_transfer->state](peer_transfer);
    if (status != COVEY_PENDING)
        kept_catch(&peer_transfer->result, status);
    if (peer_transfer->result.status != COVEY_OK) {
        peer *target =
            peer_transfer->state == PEER_TRANSFER_NOTIFYING ? peer_transfer->path->remote : NULL;
        peer_transfer_abort(peer_transfer);
        if (target)
            first_notifier_wake(target);
    } else if (peer_transfer->state == PEER_TRANSFER_ENDED) {
        peer_transfer_end(peer_transfer);
    }
}

struct peer_transfer *peer_transfer_init(struct transfer *transfer, size_t index)
{
    const plan_peer *owner = &transfer->plan->peers.items[index];
    struct peer_transfer *peer_transfer = &transfer->peer_transfers[index];
    peer_transfer->transfer = transfer;
    peer_transfer->peer = owner->id;
    peer_transfer->segment = owner->first_segment;
    peer_transfer->request.answered = on_answer;
    for (uint32_t segment = peer_transfer->segment; segment != NO_SEGMENT && !transfer->prepares;
         segment = transfer->plan->segments.items[segment].next)
        peer_transfer->bytes += transfer->picks[segment].bytes;
    list_init(&peer_transfer->queued);
    list_init(&peer_transfer->in_flight);
    step_init(&peer_transfer->user.step, peer_transfer_step);
    return peer_transfer;
}

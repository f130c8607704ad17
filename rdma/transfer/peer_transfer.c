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

static const char *operation_name(const transfer *run)
{
    if (run->prepares)
        return "prepare";
    if (transfer_is_atomic(run))
        return "atomic";
    return run->access == COVEY_WRITE ? "write" : "read";
}

static const char *state_name(const peer_transfer *peer_run)
{
    static const char *const names[] = {[PEER_TRANSFER_STARTING] = "starting",
                                        [PEER_TRANSFER_AWAITING_PATH] = "attaching",
                                        [PEER_TRANSFER_MOVING] = "moving",
                                        [PEER_TRANSFER_FLUSHING] = "flushing",
                                        [PEER_TRANSFER_NOTIFYING] = "waiting for room to notify",
                                        [PEER_TRANSFER_AWAITING_ACK] =
                                            "waiting for the target to acknowledge",
                                        [PEER_TRANSFER_ENDED] = "ended"};
    if (peer_run->state == PEER_TRANSFER_AWAITING_PATH &&
        peer_run->path->remote->state == PEER_DIALING)
        return "connecting";
    if (peer_run->state == PEER_TRANSFER_AWAITING_PATH && peer_run->path->state == PATH_READY)
        return "waiting for a stream";
    return names[peer_run->state];
}

transfer_report peer_transfer_report(const peer_transfer *peer_run)
{
    bool aborting = peer_run->result.status != COVEY_OK && peer_run->state != PEER_TRANSFER_ENDED;
    return (transfer_report){.peer = peer_run->peer,
                             .backend = peer_run->backend,
                             .operation = operation_name(peer_run->run),
                             .state = aborting ? "aborting" : state_name(peer_run),
                             .bytes = peer_run->bytes,
                             .bytes_done = peer_run->bytes_done,
                             .age = clock_now() - peer_run->run->started};
}

/* ---- Failing and ending ---- */

void peer_transfer_fail(peer_transfer *peer_run, covey_status status)
{
    kept_catch(&peer_run->result, status);
    peer_transfer_wake(peer_run);
}

/* For error messages: the last fault of a lane that it may be waiting for, or NULL. */
static const char *lane_trouble(const peer_transfer *peer_run)
{
    const transfer_path *path = peer_run->path;
    if (!path || peer_run->state > PEER_TRANSFER_MOVING)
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

void peer_transfer_interrupt(peer_transfer *peer_run, covey_status status)
{
    if (peer_run->state == PEER_TRANSFER_ENDED)
        return;
    const char *state = state_name(peer_run);
    const peer *remote = peer_run->path ? peer_run->path->remote : peer_run->notified;
    const char *trouble = lane_trouble(peer_run), *cause = trouble ? "; a lane has failed: " : "";
    if (peer_run->state == PEER_TRANSFER_NOTIFYING)
        cause = "; the target must await or discard this sender's earlier notifications, of "
                "whatever tags (COVEY_NOTIFICATIONS)";
    kept_set(&peer_run->result, status,
             "the %s %s while %s, after %" PRIu64 " of %" PRIu64 " bytes%s%s%s%s",
             operation_name(peer_run->run), abort_words(status), state, peer_run->bytes_done,
             peer_run->bytes, remote ? ", with " : "", remote ? remote->name : "", cause,
             trouble ? trouble : "");
    peer_transfer_wake(peer_run);
}

static void peer_transfer_end(peer_transfer *peer_run)
{
    transfer *run = peer_run->run;
    covey_transport *transport = run->op.transport;
    if (peer_run->path)
        path_remove_user(peer_run->path, &peer_run->user);
    if (peer_run->notified)
        peer_unhold(peer_run->notified);
    peer_run->path = NULL;
    peer_run->notified = NULL;
    peer_run->state = PEER_TRANSFER_ENDED;
    step_cancel(&peer_run->user.step);
    if (transport->observer->notify && !run->parent) {
        transfer_report report = peer_transfer_report(peer_run);
        transport->observer->notify(transport->observer->arg, &report, peer_run->result.status);
    }
    if (--run->open_peers == 0)
        transfer_end(run);
}

static void on_grace_over(loop_timer *timer)
{
    transfer *run = CONTAINER_OF(timer, transfer, grace);
    transport_lock(run->op.transport);
    for (size_t i = 0; i < run->peer_count; i++) {
        peer_transfer *peer_run = &run->peer_runs[i];
        if (peer_run->in_grace && peer_run->state != PEER_TRANSFER_ENDED) {
            peer_run->grace_over = true;
            peer_transfer_wake(peer_run);
        }
    }
    transport_unlock(run->op.transport);
    covey_future_release(&run->op.future);
}

static void grace_start(peer_transfer *peer_run)
{
    transfer *run = peer_run->run;
    event_loop *loop = run->op.transport->loop;
    if (peer_run->in_grace)
        return;
    peer_run->in_grace = true;
    run->grace.fire = on_grace_over;
    if (!loop_timer_stop(loop, &run->grace))
        (void)covey_future_retain(&run->op.future);
    loop_timer_start(loop, &run->grace, clock_after(GRACE));
}

static void peer_transfer_abort(peer_transfer *peer_run)
{
    list_remove(&peer_run->queued);
    if (peer_run->asked.number)
        request_withdraw(peer_run->path->remote, &peer_run->asked);
    if (!list_empty(&peer_run->in_flight))
        (peer_run->path->link ? batches_abort : staging_abort)(peer_run);
    if (list_empty(&peer_run->in_flight))
        peer_transfer_end(peer_run);
    else
        grace_start(peer_run);
}

/* ---- Going forward ---- */

static void on_answer(peer_request *asked, const kept_error *fault, uint64_t value)
{
    peer_transfer *peer_run = CONTAINER_OF(asked, peer_transfer, asked);
    peer_run->run->previous = value;
    peer_transfer_fail(peer_run, kept_raise(fault));
}

covey_status peer_transfer_ask_owner(peer_transfer *peer_run)
{
    const transfer *run = peer_run->run;
    const plan_remote *named = &peer_run->path->remotes[0].named;
    uint64_t words[] = {
        named->id, named->generation, peer_run->path->all.pieces->offset, sizeof(uint64_t), 1, 0};
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.kind =
        run->atomic == COVEY_FETCH_ADD ? REQUEST_KIND(FETCH_ADD) : REQUEST_KIND(COMPARE_SWAP);
    what.device = peer_run->path->all.remote_device;
    what.operand = run->operand;
    what.expected = run->expected;
    what.pieces = words;
    what.n_pieces = REQUEST_PIECE_WORDS;
    return request_send(peer_run->path->remote, &peer_run->asked, &what);
}

static covey_status atomic_start(peer_transfer *peer_run)
{
    transfer *run = peer_run->run;
    const transfer_path *path = peer_run->path;
    const peer_link *link = path->link;
    const remote_buffer *remote = path_remote_buffer(path, 0);
    uint64_t offset = path->all.pieces->offset;
    if (link && (remote->misalignment + offset) % sizeof(uint64_t))
        return fail(COVEY_INVALID, "an atomic's word must be at a multiple of 8 in memory");
    char *direct = link ? remote->keys[link->backend].direct : NULL;
    if (link && !direct && link->table->atomic) {
        batches_start(peer_run);
        return COVEY_OK;
    }
    peer_run->cursor.item = peer_run->cursor.items;
    if (!link)
        peer_run->backend = run->required == NO_BACKEND
                                ? "tcp"
                                : backend_table(run->op.transport, run->required)->name;
    if (!direct)
        return peer_transfer_ask_owner(peer_run);
    run->previous = atomic_apply(direct + offset, run->atomic, run->operand, run->expected);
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

static covey_status peer_transfer_join_path(peer_transfer *peer_run)
{
    transfer *run = peer_run->run;
    uint32_t segment = peer_run->segment;
    while (segment != NO_SEGMENT && run->picks[segment].skipped)
        segment = run->plan->segments.items[segment].next;
    peer_run->segment = segment;
    if (segment == NO_SEGMENT) {
        peer_run->state =
            peer_run->path && run->notifies ? PEER_TRANSFER_NOTIFYING : PEER_TRANSFER_ENDED;
        return COVEY_OK;
    }
    if (peer_run->path)
        path_remove_user(peer_run->path, &peer_run->user);
    peer_run->path = NULL;
    COVEY_TRY(path_add_user(run->plan, &run->plan->peers.items[peer_run - run->peer_runs],
                            &run->plan->segments.items[segment], run->required, &peer_run->user,
                            &peer_run->path));
    peer_run->state = PEER_TRANSFER_AWAITING_PATH;
    return COVEY_OK;
}

static covey_status peer_transfer_start_moving(peer_transfer *peer_run)
{
    const transfer *run = peer_run->run;
    const transfer_path *path = peer_run->path;
    if (path->state != PATH_READY || run->gated)
        return COVEY_PENDING;
    const segment_pick *pick = &run->picks[peer_run->segment];
    if (path->link)
        peer_run->backend = path->link->table->name;
    if (path->description) {
        free(peer_run->description);
        peer_run->description = strdup(path->description);
    }
    size_t items = pick->whole ? path->all.count : pick->selection.count;
    if (pick->selection.local_rows) {
        COVEY_TRY(pages_check(path, &pick->selection));
        items *= path->all.count;
    }
    peer_run->cursor = (piece_cursor){.items = run->prepares ? 0 : items};
    peer_run->state = PEER_TRANSFER_MOVING;
    if (transfer_is_atomic(run))
        return atomic_start(peer_run);
    if (!path->link && !run->prepares)
        return staging_start(peer_run);
    if (peer_run->cursor.items)
        batches_start(peer_run);
    return COVEY_OK;
}

static covey_status alive_check(const peer *remote)
{
    if (peer_seems_alive(remote))
        return COVEY_OK;
    return fail(COVEY_PEER_LOST, "lost %s: it has exited", remote->name);
}

static covey_status peer_transfer_finish_moving(peer_transfer *peer_run)
{
    if (peer_run->cursor.item < peer_run->cursor.items || !list_empty(&peer_run->in_flight) ||
        peer_run->asked.number || !list_empty(&peer_run->queued))
        return COVEY_PENDING;
    const transfer_path *path = peer_run->path;
    peer_run->state = PEER_TRANSFER_FLUSHING;
    if (!path->link)
        return COVEY_OK;
    /* A lane's completion proves that the peer lived. A copy to a dead peer's memory succeeds. */
    if (!link_has_lanes(path->link) || !peer_run->cursor.items)
        COVEY_TRY(alive_check(path->remote));
    if (!(path->link->table->flags & COVEY_BACKEND_FLUSH_GPU) || !path->writes ||
        path->all.remote_device == COVEY_HOST || !peer_run->cursor.items)
        return COVEY_OK;
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.device = path->all.remote_device;
    return request_send(path->remote, &peer_run->asked, &what);
}

static covey_status peer_transfer_next_segment(peer_transfer *peer_run)
{
    if (peer_run->asked.number)
        return COVEY_PENDING;
    peer_run->segment = peer_run->run->plan->segments.items[peer_run->segment].next;
    peer_run->state = PEER_TRANSFER_STARTING;
    return COVEY_OK;
}

static covey_status peer_transfer_notify(peer_transfer *peer_run)
{
    peer *target = peer_run->path->remote;
    COVEY_TRY(kept_raise(&peer_run->path->broken));
    COVEY_TRY(alive_check(target));
    if (list_empty(&peer_run->queued))
        list_append(&target->notes->notifiers, &peer_run->queued);
    if (!target->notes->credit || target->notes->notifiers.next != &peer_run->queued)
        return COVEY_PENDING;
    list_remove(&peer_run->queued);
    list_append(&target->notes->unacked, &peer_run->queued);
    peer_run->note_number = note_send(target, &peer_run->run->notification);
    /* Leave the path: the target may drop its buffer once notified, which must not fail this. */
    peer_hold(target);
    peer_run->notified = target;
    path_remove_user(peer_run->path, &peer_run->user);
    peer_run->path = NULL;
    peer_run->state = PEER_TRANSFER_AWAITING_ACK;
    first_notifier_wake(target);
    return COVEY_OK;
}

static covey_status peer_transfer_take_ack(peer_transfer *peer_run)
{
    const peer *target = peer_run->notified;
    if (target->notes->acked < peer_run->note_number)
        return peer_is_lost(target) ? kept_raise(&target->dependency.closed) : COVEY_PENDING;
    list_remove(&peer_run->queued);
    peer_run->state = PEER_TRANSFER_ENDED;
    return COVEY_OK;
}

/*
 * Fails the peer_transfer if its path is broken, with one exception. A target may drop its buffer
 * or exit as soon as it sees the bytes, before their completions arrive here. So if every batch has
 * been sent, they get the grace period to report success.
 */
static void peer_transfer_check_path(peer_transfer *peer_run)
{
    if (!peer_run->path || peer_run->path->broken.status == COVEY_OK)
        return;
    bool on_its_way =
        (peer_run->state == PEER_TRANSFER_MOVING || peer_run->state == PEER_TRANSFER_FLUSHING) &&
        peer_run->cursor.item == peer_run->cursor.items;
    if (on_its_way && !peer_run->grace_over)
        grace_start(peer_run);
    else
        kept_catch(&peer_run->result, kept_raise(&peer_run->path->broken));
}

static void peer_transfer_step(step *work)
{
    static covey_status (*const advance[])(peer_transfer *) = {
        [PEER_TRANSFER_STARTING] = peer_transfer_join_path,
        [PEER_TRANSFER_AWAITING_PATH] = peer_transfer_start_moving,
        [PEER_TRANSFER_MOVING] = peer_transfer_finish_moving,
        [PEER_TRANSFER_FLUSHING] = peer_transfer_next_segment,
        [PEER_TRANSFER_NOTIFYING] = peer_transfer_notify,
        [PEER_TRANSFER_AWAITING_ACK] = peer_transfer_take_ack};
    peer_transfer *peer_run = CONTAINER_OF(work, peer_transfer, user.step);
    peer_transfer_check_path(peer_run);
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && peer_run->result.status == COVEY_OK &&
           peer_run->state != PEER_TRANSFER_ENDED)
        status = advance[peer_run->state](peer_run);
    if (status != COVEY_PENDING)
        kept_catch(&peer_run->result, status);
    if (peer_run->result.status != COVEY_OK) {
        peer *target = peer_run->state == PEER_TRANSFER_NOTIFYING ? peer_run->path->remote : NULL;
        peer_transfer_abort(peer_run);
        if (target)
            first_notifier_wake(target);
    } else if (peer_run->state == PEER_TRANSFER_ENDED) {
        peer_transfer_end(peer_run);
    }
}

void peer_transfer_begin(transfer *run, size_t index)
{
    const plan_peer *owner = &run->plan->peers.items[index];
    peer_transfer *peer_run = &run->peer_runs[index];
    peer_run->run = run;
    peer_run->peer = owner->id;
    peer_run->segment = owner->first_segment;
    peer_run->asked.answered = on_answer;
    for (uint32_t segment = peer_run->segment; segment != NO_SEGMENT && !run->prepares;
         segment = run->plan->segments.items[segment].next)
        peer_run->bytes += run->picks[segment].bytes;
    list_init(&peer_run->queued);
    list_init(&peer_run->in_flight);
    step_init(&peer_run->user.step, peer_transfer_step);
    peer_transfer_wake(peer_run);
}

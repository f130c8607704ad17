/* The state machine of one peer's part of a transfer. */
#include "base/clock.h"
#include "rdma/link/backends.h"
#include "rdma/transfer/batch.h"
#include "rdma/transfer/notify.h"
#include "rdma/transfer/staging.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* How long a failed part lets its batches finish before it closes their shared lanes. */
#define GRACE COVEY_MILLISECONDS(250)

static const char *operation_name(const transfer *run)
{
    if (run->prepares)
        return "prepare";
    if (transfer_is_atomic(run))
        return "atomic";
    return run->access == COVEY_WRITE ? "write" : "read";
}

static const char *state_name(const part *share)
{
    static const char *const names[] = {[PART_BOARDING] = "starting",
                                        [PART_ROUTING] = "attaching",
                                        [PART_MOVING] = "moving",
                                        [PART_FLUSHING] = "flushing",
                                        [PART_NOTIFYING] = "waiting for room to notify",
                                        [PART_AWAITING_ACK] =
                                            "waiting for the target to acknowledge",
                                        [PART_ENDED] = "ended"};
    if (share->state == PART_ROUTING && share->way->remote->state == PEER_DIALING)
        return "connecting";
    if (share->state == PART_ROUTING && share->way->state == ROUTE_READY)
        return "waiting for a stream";
    return names[share->state];
}

transfer_report part_report(const part *share)
{
    bool aborting = share->result.status != COVEY_OK && share->state != PART_ENDED;
    return (transfer_report){.peer = share->peer,
                             .backend = share->backend,
                             .operation = operation_name(share->run),
                             .state = aborting ? "aborting" : state_name(share),
                             .bytes = share->bytes,
                             .bytes_done = share->bytes_done,
                             .age = clock_now() - share->run->started};
}

/* ---- Failing and ending ---- */

void part_fail(part *share, covey_status status)
{
    kept_catch(&share->result, status);
    part_wake(share);
}

/* What the lanes that the part may be waiting for last said, or NULL. */
static const char *lane_trouble(const part *share)
{
    const route *way = share->way;
    if (!way || share->state > PART_MOVING)
        return NULL;
    /* A staged part has no backend of its own. */
    for (int backend = 0; backend < MOST_BACKENDS; backend++) {
        const peer_link *link = way->remote->links[backend];
        if (!link || (way->trying != NO_BACKEND && way->trying != backend))
            continue;
        for (uint32_t i = 0; link->lanes && i < link->limits.lanes; i++)
            if (link->lanes[i].faults)
                return kept_text(&link->last_fault);
    }
    return NULL;
}

void part_interrupt(part *share, covey_status status)
{
    if (share->state == PART_ENDED)
        return;
    const char *state = state_name(share);
    const peer *remote = share->way ? share->way->remote : share->notified;
    const char *trouble = lane_trouble(share), *cause = trouble ? "; a lane has failed: " : "";
    if (share->state == PART_NOTIFYING)
        cause = "; the target must await or discard this sender's earlier notifications, of "
                "whatever tags (COVEY_NOTIFICATIONS)";
    kept_set(&share->result, status,
             "the %s %s while %s, after %" PRIu64 " of %" PRIu64 " bytes%s%s%s%s",
             operation_name(share->run), abort_words(status), state, share->bytes_done,
             share->bytes, remote ? ", with " : "", remote ? remote->name : "", cause,
             trouble ? trouble : "");
    part_wake(share);
}

static void part_end(part *share)
{
    transfer *run = share->run;
    covey_transport *transport = run->op.transport;
    if (share->way)
        route_leave(share->way, &share->rider);
    if (share->notified)
        peer_unhold(share->notified);
    share->way = NULL;
    share->notified = NULL;
    share->state = PART_ENDED;
    step_cancel(&share->rider.step);
    if (transport->observer && !run->parent) {
        transfer_report report = part_report(share);
        transport->observer(transport->observer_arg, &report, share->result.status);
    }
    if (--run->open_parts == 0)
        transfer_end(run);
}

static void on_grace_over(loop_timer *timer)
{
    transfer *run = CONTAINER_OF(timer, transfer, grace);
    transport_lock(run->op.transport);
    for (size_t i = 0; i < run->part_count; i++) {
        part *share = &run->parts[i];
        if (share->in_grace && share->state != PART_ENDED) {
            share->impatient = true;
            part_wake(share);
        }
    }
    transport_unlock(run->op.transport);
    covey_future_release(&run->op.future);
}

static void grace_start(part *share)
{
    transfer *run = share->run;
    event_loop *loop = run->op.transport->loop;
    if (share->in_grace)
        return;
    share->in_grace = true;
    run->grace.fire = on_grace_over;
    if (!loop_timer_stop(loop, &run->grace))
        (void)covey_future_retain(&run->op.future);
    loop_timer_start(loop, &run->grace, clock_after(GRACE));
}

static void part_abort(part *share)
{
    list_remove(&share->queued);
    if (share->asked.number)
        request_withdraw(share->way->remote, &share->asked);
    if (!list_empty(&share->in_flight))
        (share->way->link ? batches_abort : stage_abort)(share);
    if (list_empty(&share->in_flight))
        part_end(share);
    else
        grace_start(share);
}

/* ---- Going forward ---- */

static void on_answer(request *asked, const kept_error *fault, uint64_t value)
{
    part *share = CONTAINER_OF(asked, part, asked);
    share->run->previous = value;
    part_fail(share, kept_raise(fault));
}

covey_status part_ask_owner(part *share)
{
    const transfer *run = share->run;
    const plan_remote *named = &share->way->remotes[0].named;
    uint64_t words[] = {
        named->id, named->generation, share->way->all.pieces->offset, sizeof(uint64_t), 1, 0};
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.kind =
        run->atomic == COVEY_FETCH_ADD ? REQUEST_KIND(FETCH_ADD) : REQUEST_KIND(COMPARE_SWAP);
    what.device = share->way->all.remote_device;
    what.operand = run->operand;
    what.expected = run->expected;
    what.pieces = words;
    what.n_pieces = REQUEST_PIECE_WORDS;
    return request_send(share->way->remote, &share->asked, &what);
}

static covey_status atomic_start(part *share)
{
    transfer *run = share->run;
    const route *way = share->way;
    const peer_link *link = way->link;
    const attachment *remote = route_attachment(way, 0);
    uint64_t offset = way->all.pieces->offset;
    if (link && (remote->misalignment + offset) % sizeof(uint64_t))
        return fail(COVEY_INVALID, "an atomic's word must be at a multiple of 8 in memory");
    char *direct = link ? remote->keys[link->backend].direct : NULL;
    if (link && !direct && link->table->atomic) {
        batches_start(share);
        return COVEY_OK;
    }
    share->cursor.item = share->cursor.items;
    if (!link)
        share->backend = run->required == NO_BACKEND
                             ? "tcp"
                             : backend_table(run->op.transport, run->required)->name;
    if (!direct)
        return part_ask_owner(share);
    run->previous = atomic_apply(direct + offset, run->atomic, run->operand, run->expected);
    return COVEY_OK;
}

static covey_status pages_check(const route *way, const covey_selection *selection)
{
    for (size_t i = 0; i < way->leg->pieces.count; i++) {
        const plan_piece *array = PLAN_ITEM(way->leg->pieces, plan_piece, i);
        const permit *grant = route_permit(way, array->remote);
        for (size_t j = 0; grant && j < selection->count; j++) {
            uint64_t page = selection->remote_rows[j];
            if (spans_check(&grant->spans, array->remote_offset + page * array->remote_stride,
                            array->bytes, 1, 0) != COVEY_OK)
                return fail(COVEY_OUT_OF_BOUNDS, "page %" PRIu64 " lies outside the grant", page);
        }
    }
    return COVEY_OK;
}

/* Each of these leaves its state if it can, and returns COVEY_PENDING if it cannot. */

static covey_status part_board(part *share)
{
    transfer *run = share->run;
    uint32_t leg = share->leg;
    while (leg != NO_LEG && run->picks[leg].skipped)
        leg = plan_leg_at(run->plan, leg)->next;
    share->leg = leg;
    if (leg == NO_LEG) {
        share->state = share->way && run->notifies ? PART_NOTIFYING : PART_ENDED;
        return COVEY_OK;
    }
    if (share->way)
        route_leave(share->way, &share->rider);
    share->way = NULL;
    COVEY_TRY(route_board(run->plan, PLAN_ITEM(run->plan->peers, plan_peer, share - run->parts),
                          plan_leg_at(run->plan, leg), run->required, &share->rider, &share->way));
    share->state = PART_ROUTING;
    return COVEY_OK;
}

static covey_status part_set_off(part *share)
{
    const transfer *run = share->run;
    const route *way = share->way;
    if (way->state != ROUTE_READY || run->gated)
        return COVEY_PENDING;
    const leg_pick *pick = &run->picks[share->leg];
    if (way->link)
        share->backend = way->link->table->name;
    if (way->path) {
        free(share->path);
        share->path = strdup(way->path);
    }
    size_t items = pick->whole ? way->all.count : pick->selection.count;
    if (pick->selection.local_rows) {
        COVEY_TRY(pages_check(way, &pick->selection));
        items *= way->all.count;
    }
    share->cursor = (cut_cursor){.items = run->prepares ? 0 : items};
    share->state = PART_MOVING;
    if (transfer_is_atomic(run))
        return atomic_start(share);
    if (!way->link && !run->prepares)
        return stage_start(share);
    if (share->cursor.items)
        batches_start(share);
    return COVEY_OK;
}

static covey_status alive_check(const peer *remote)
{
    if (peer_seems_alive(remote))
        return COVEY_OK;
    return fail(COVEY_PEER_LOST, "lost %s: it has exited", remote->name);
}

static covey_status part_arrive(part *share)
{
    if (share->cursor.item < share->cursor.items || !list_empty(&share->in_flight) ||
        share->asked.number || !list_empty(&share->queued))
        return COVEY_PENDING;
    const route *way = share->way;
    share->state = PART_FLUSHING;
    if (!way->link)
        return COVEY_OK;
    /* A lane's completion comes from the peer; a copy succeeds even into the dead. */
    if (!link_has_lanes(way->link) || !share->cursor.items)
        COVEY_TRY(alive_check(way->remote));
    if (!(way->link->table->flags & COVEY_BACKEND_FLUSH_GPU) || !way->writes ||
        way->all.remote_device == COVEY_HOST || !share->cursor.items)
        return COVEY_OK;
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.device = way->all.remote_device;
    return request_send(way->remote, &share->asked, &what);
}

static covey_status part_go_on(part *share)
{
    if (share->asked.number)
        return COVEY_PENDING;
    share->leg = plan_leg_at(share->run->plan, share->leg)->next;
    share->state = PART_BOARDING;
    return COVEY_OK;
}

static void first_notifier_wake(peer *target)
{
    if (!list_empty(&target->notifiers))
        part_wake(CONTAINER_OF(target->notifiers.next, part, queued));
}

static covey_status part_notify(part *share)
{
    peer *target = share->way->remote;
    COVEY_TRY(kept_raise(&share->way->broken));
    COVEY_TRY(alive_check(target));
    if (list_empty(&share->queued))
        list_append(&target->notifiers, &share->queued);
    if (!target->credit || target->notifiers.next != &share->queued)
        return COVEY_PENDING;
    list_remove(&share->queued);
    list_append(&target->unacked, &share->queued);
    share->note_number = note_send(target, &share->run->notification);
    /* Only the connection matters now: the target may drop its buffer as soon as it is notified. */
    peer_hold(target);
    share->notified = target;
    route_leave(share->way, &share->rider);
    share->way = NULL;
    share->state = PART_AWAITING_ACK;
    first_notifier_wake(target);
    return COVEY_OK;
}

static covey_status part_take_ack(part *share)
{
    const peer *target = share->notified;
    if (target->notes_acked < share->note_number)
        return peer_is_lost(target) ? kept_raise(&target->anchor.closed) : COVEY_PENDING;
    list_remove(&share->queued);
    share->state = PART_ENDED;
    return COVEY_OK;
}

void notifiers_wake(peer *target)
{
    LIST_FOR_EACH (node, &target->unacked) {
        part *share = CONTAINER_OF(node, part, queued);
        if (share->note_number > target->notes_acked && !peer_is_lost(target))
            break;
        part_wake(share);
    }
    first_notifier_wake(target);
}

/*
 * A target may drop its buffer, or end, as soon as it sees the bytes. So if everything is on its
 * way when the route breaks, the batches get their grace to say how it went.
 */
static void part_heed_route(part *share)
{
    if (!share->way || share->way->broken.status == COVEY_OK)
        return;
    bool on_its_way = (share->state == PART_MOVING || share->state == PART_FLUSHING) &&
                      share->cursor.item == share->cursor.items;
    if (on_its_way && !share->impatient)
        grace_start(share);
    else
        kept_catch(&share->result, kept_raise(&share->way->broken));
}

static void part_step(step *work)
{
    static covey_status (*const advance[])(part *) = {
        [PART_BOARDING] = part_board,   [PART_ROUTING] = part_set_off,
        [PART_MOVING] = part_arrive,    [PART_FLUSHING] = part_go_on,
        [PART_NOTIFYING] = part_notify, [PART_AWAITING_ACK] = part_take_ack};
    part *share = CONTAINER_OF(work, part, rider.step);
    part_heed_route(share);
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && share->result.status == COVEY_OK && share->state != PART_ENDED)
        status = advance[share->state](share);
    if (status != COVEY_PENDING)
        kept_catch(&share->result, status);
    if (share->result.status != COVEY_OK) {
        peer *target = share->state == PART_NOTIFYING ? share->way->remote : NULL;
        part_abort(share);
        if (target)
            first_notifier_wake(target);
    } else if (share->state == PART_ENDED) {
        part_end(share);
    }
}

void part_begin(transfer *run, size_t index)
{
    const plan_peer *owner = PLAN_ITEM(run->plan->peers, plan_peer, index);
    part *share = &run->parts[index];
    share->run = run;
    share->peer = owner->id;
    share->leg = owner->first_leg;
    share->asked.answered = on_answer;
    for (uint32_t leg = share->leg; leg != NO_LEG && !run->prepares;
         leg = plan_leg_at(run->plan, leg)->next)
        share->bytes += run->picks[leg].bytes;
    list_init(&share->queued);
    list_init(&share->in_flight);
    step_init(&share->rider.step, part_step);
    part_wake(share);
}

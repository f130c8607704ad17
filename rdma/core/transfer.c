#include "rdma/core/transfer.h"

#include "base/clock.h"
#include "rdma/core/backends.h"
#include "rdma/core/batch.h"
#include "rdma/core/notify.h"
#include "rdma/core/stage.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* How long a failed part lets its batches finish before it closes their lanes, which others share.
 */
#define GRACE COVEY_MILLISECONDS(250)

/* How long a waiting thread polls a backend that has no lanes, and so no network to wait for. */
#define LOCAL_POLL COVEY_MILLISECONDS(2)

static const char *operation_name(const transfer *run)
{
    if (run->prepares)
        return "prepare";
    if (transfer_is_atomic(run))
        return "atomic";
    return run->access == COVEY_WRITE ? "write" : "read";
}

static const char *state_name(const part *piece)
{
    static const char *const names[] = {[PART_BOARDING] = "starting",
                                        [PART_ROUTING] = "attaching",
                                        [PART_MOVING] = "moving",
                                        [PART_FLUSHING] = "flushing",
                                        [PART_NOTIFYING] = "waiting for room to notify",
                                        [PART_ENDED] = "ended"};
    if (piece->state == PART_ROUTING && piece->way->remote->state == PEER_DIALING)
        return "connecting";
    if (piece->state == PART_ROUTING && piece->way->state == ROUTE_READY)
        return "waiting for a stream";
    return names[piece->state];
}

transfer_report part_report(const part *piece)
{
    bool aborting = piece->result.status != COVEY_OK && piece->state != PART_ENDED;
    return (transfer_report){.peer = piece->peer,
                             .backend = piece->backend,
                             .operation = operation_name(piece->run),
                             .state = aborting ? "aborting" : state_name(piece),
                             .bytes = piece->bytes,
                             .bytes_done = piece->bytes_done,
                             .age = clock_now() - piece->run->started};
}

/* ---- Parts ---- */

void part_fail(part *piece, covey_status status)
{
    failure_catch(&piece->result, status);
    part_wake(piece);
}

static void transfer_end(transfer *run)
{
    covey_transport *transport = run->op.transport;
    for (size_t i = 0; i < run->part_count; i++) {
        const failure *result = &run->parts[i].result;
        if (result->status != COVEY_OK)
            failure_set(&run->op.result, result->status, "%s", failure_text(result));
    }
    if (run->gate_armed)
        gpu_queue_cancel(transport->gpu, &run->gate);
    if (loop_timer_stop(transport->loop, &run->grace))
        covey_future_release(&run->op.future);
    if (run->parent)
        step_schedule(transport, run->parent);
    plan_release(run->plan);
    run->plan = NULL;
    operation_end(&run->op);
}

static void part_end(part *piece)
{
    transfer *run = piece->run;
    covey_transport *transport = run->op.transport;
    if (piece->way)
        route_leave(piece->way, &piece->rider);
    piece->way = NULL;
    piece->state = PART_ENDED;
    step_cancel(&piece->rider.step);
    if (transport->observer && !run->parent) {
        transfer_report report = part_report(piece);
        transport->observer(transport->observer_arg, &report, piece->result.status);
    }
    if (--run->open_parts == 0)
        transfer_end(run);
}

static void on_grace_over(loop_timer *timer)
{
    transfer *run = CONTAINER_OF(timer, transfer, grace);
    transport_lock(run->op.transport);
    for (size_t i = 0; i < run->part_count; i++) {
        part *piece = &run->parts[i];
        if (piece->in_grace && piece->state != PART_ENDED) {
            piece->impatient = true;
            part_wake(piece);
        }
    }
    transport_unlock(run->op.transport);
    covey_future_release(&run->op.future);
}

static void grace_start(part *piece)
{
    transfer *run = piece->run;
    event_loop *loop = run->op.transport->loop;
    if (piece->in_grace)
        return;
    piece->in_grace = true;
    if (!loop_timer_stop(loop, &run->grace))
        (void)covey_future_retain(&run->op.future);
    loop_timer_start(loop, &run->grace, clock_after(GRACE));
}

static void part_abort(part *piece)
{
    list_remove(&piece->queued);
    if (piece->asked.number)
        request_withdraw(piece->way->remote, &piece->asked);
    if (!list_empty(&piece->in_flight))
        (piece->way->link ? batches_abort : stage_abort)(piece);
    if (list_empty(&piece->in_flight))
        part_end(piece);
    else
        grace_start(piece);
}

static void on_answer(request *asked, const failure *fault, uint64_t value)
{
    part *piece = CONTAINER_OF(asked, part, asked);
    piece->run->previous = value;
    part_fail(piece, failure_raise(fault));
}

covey_status part_ask_owner(part *piece)
{
    const transfer *run = piece->run;
    const plan_remote *named = &piece->way->remotes[0].named;
    uint64_t words[] = {
        named->id, named->generation, piece->way->all.pieces->offset, sizeof(uint64_t), 1, 0};
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.kind =
        run->atomic == COVEY_FETCH_ADD ? REQUEST_KIND(FETCH_ADD) : REQUEST_KIND(COMPARE_SWAP);
    what.device = piece->way->all.remote_device;
    what.operand = run->operand;
    what.expected = run->expected;
    what.pieces = words;
    what.n_pieces = REQUEST_PIECE_WORDS;
    return request_send(piece->way->remote, &piece->asked, &what);
}

static covey_status atomic_start(part *piece)
{
    transfer *run = piece->run;
    const route *way = piece->way;
    const peer_link *link = way->link;
    const attachment *remote = route_attachment(way, 0);
    uint64_t offset = way->all.pieces->offset;
    if (link && (remote->misalignment + offset) % sizeof(uint64_t))
        return fail(COVEY_INVALID, "an atomic's word must be at a multiple of 8 in memory");
    char *direct = link ? remote->keys[link->backend].direct : NULL;
    if (link && !direct && link->table->atomic) {
        batches_start(piece);
        return COVEY_OK;
    }
    piece->cursor.item = piece->cursor.items;
    if (!link)
        piece->backend = run->required == NO_BACKEND
                             ? "tcp"
                             : backend_table(run->op.transport, run->required)->name;
    if (!direct)
        return part_ask_owner(piece);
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

static covey_status part_board(part *piece)
{
    transfer *run = piece->run;
    uint32_t leg = piece->leg;
    while (leg != NO_LEG && run->picks[leg].skipped)
        leg = plan_leg_at(run->plan, leg)->next;
    piece->leg = leg;
    if (leg == NO_LEG) {
        piece->state = piece->way && run->notifies ? PART_NOTIFYING : PART_ENDED;
        return COVEY_OK;
    }
    if (piece->way)
        route_leave(piece->way, &piece->rider);
    piece->way = NULL;
    COVEY_TRY(route_board(run->plan, PLAN_ITEM(run->plan->peers, plan_peer, piece - run->parts),
                          plan_leg_at(run->plan, leg), run->required, &piece->rider, &piece->way));
    piece->state = PART_ROUTING;
    return COVEY_OK;
}

static covey_status part_set_off(part *piece)
{
    const transfer *run = piece->run;
    const route *way = piece->way;
    if (way->state != ROUTE_READY || run->gated)
        return COVEY_PENDING;
    const leg_pick *pick = &run->picks[piece->leg];
    if (way->link)
        piece->backend = way->link->table->name;
    if (way->path) {
        free(piece->path);
        piece->path = strdup(way->path);
    }
    size_t items = pick->whole ? way->all.count : pick->selection.count;
    if (pick->selection.local_rows) {
        COVEY_TRY(pages_check(way, &pick->selection));
        items *= way->all.count;
    }
    piece->cursor = (cut_cursor){.items = run->prepares ? 0 : items};
    piece->state = PART_MOVING;
    if (transfer_is_atomic(run))
        return atomic_start(piece);
    if (!way->link && !run->prepares)
        return stage_start(piece);
    if (piece->cursor.items)
        batches_start(piece);
    return COVEY_OK;
}

static covey_status alive_check(const peer *remote)
{
    if (peer_seems_alive(remote))
        return COVEY_OK;
    return fail(COVEY_PEER_LOST, "lost %s: it has exited", remote->name);
}

static covey_status part_arrive(part *piece)
{
    if (piece->cursor.item < piece->cursor.items || !list_empty(&piece->in_flight) ||
        piece->asked.number || !list_empty(&piece->queued))
        return COVEY_PENDING;
    const route *way = piece->way;
    piece->state = PART_FLUSHING;
    if (!way->link)
        return COVEY_OK;
    /* A lane's completion comes from the peer; a copy succeeds even into the dead. */
    if (!link_has_lanes(way->link) || !piece->cursor.items)
        COVEY_TRY(alive_check(way->remote));
    if (!(way->link->table->flags & COVEY_BACKEND_FLUSH_GPU) || !way->writes ||
        way->all.remote_device == COVEY_HOST || !piece->cursor.items)
        return COVEY_OK;
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.device = way->all.remote_device;
    return request_send(way->remote, &piece->asked, &what);
}

static covey_status part_go_on(part *piece)
{
    if (piece->asked.number)
        return COVEY_PENDING;
    piece->leg = plan_leg_at(piece->run->plan, piece->leg)->next;
    piece->state = PART_BOARDING;
    return COVEY_OK;
}

static covey_status part_notify(part *piece)
{
    peer *target = piece->way->remote;
    COVEY_TRY(failure_raise(&piece->way->broken));
    COVEY_TRY(alive_check(target));
    if (list_empty(&piece->queued))
        list_append(&target->credit_queue, &piece->queued);
    if (!target->credit || target->credit_queue.next != &piece->queued)
        return COVEY_PENDING;
    list_remove(&piece->queued);
    note_send(target, &piece->run->notification);
    parts_take_credit(target);
    piece->state = PART_ENDED;
    return failure_raise(&target->anchor.closed);
}

void parts_take_credit(peer *target)
{
    if (target->credit && !list_empty(&target->credit_queue))
        part_wake(CONTAINER_OF(target->credit_queue.next, part, queued));
}

/*
 * A target may drop its buffer, or end, as soon as it sees the bytes. So if everything is on its
 * way when the route breaks, the batches get their grace to say how it went.
 */
static void part_heed_route(part *piece)
{
    if (!piece->way || piece->way->broken.status == COVEY_OK)
        return;
    bool on_its_way = (piece->state == PART_MOVING || piece->state == PART_FLUSHING) &&
                      piece->cursor.item == piece->cursor.items;
    if (on_its_way && !piece->impatient)
        grace_start(piece);
    else
        failure_catch(&piece->result, failure_raise(&piece->way->broken));
}

static void part_step(step *work)
{
    static covey_status (*const advance[])(part *) = {[PART_BOARDING] = part_board,
                                                      [PART_ROUTING] = part_set_off,
                                                      [PART_MOVING] = part_arrive,
                                                      [PART_FLUSHING] = part_go_on,
                                                      [PART_NOTIFYING] = part_notify};
    part *piece = CONTAINER_OF(work, part, rider.step);
    part_heed_route(piece);
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && piece->result.status == COVEY_OK && piece->state != PART_ENDED)
        status = advance[piece->state](piece);
    if (status != COVEY_PENDING)
        failure_catch(&piece->result, status);
    if (piece->result.status != COVEY_OK) {
        peer *target = piece->state == PART_NOTIFYING ? piece->way->remote : NULL;
        part_abort(piece);
        if (target)
            parts_take_credit(target);
    } else if (piece->state == PART_ENDED) {
        part_end(piece);
    }
}

/* ---- The future ---- */

void transfer_abort(operation *op, covey_status status)
{
    transfer *run = CONTAINER_OF(op, transfer, op);
    for (size_t i = 0; i < run->part_count; i++) {
        part *piece = &run->parts[i];
        if (piece->state == PART_ENDED)
            continue;
        failure_set(&piece->result, status,
                    "the %s %s while %s, after %" PRIu64 " of %" PRIu64 " bytes%s%s",
                    operation_name(run), abort_words(status), state_name(piece), piece->bytes_done,
                    piece->bytes, piece->way ? ", with " : "",
                    piece->way ? piece->way->remote->name : "");
        part_wake(piece);
    }
}

static void transfer_clear(operation *op)
{
    transfer *run = CONTAINER_OF(op, transfer, op);
    for (size_t i = 0; i < run->part_count; i++) {
        failure_clear(&run->parts[i].result);
        free(run->parts[i].path);
    }
    free(run->indices);
}

/* A link that the transfer waits on and that can be polled, with its peer held; or NULL. */
static peer_link *link_to_poll(transfer *run)
{
    peer_link *link = NULL;
    transport_lock(run->op.transport);
    for (size_t i = 0; i < run->part_count && !link; i++) {
        const part *piece = &run->parts[i];
        if (piece->state == PART_MOVING && piece->way->link && piece->way->link->table->poll)
            link = piece->way->link;
    }
    if (link)
        peer_hold(link->remote);
    transport_unlock(run->op.transport);
    return link;
}

static void transfer_assist(covey_future *future, int64_t until)
{
    transfer *run = CONTAINER_OF(future, transfer, op.future);
    covey_transport *transport = run->op.transport;
    while (future_status(future) == COVEY_PENDING && clock_now() < until && batch_steal(run))
        continue;
    peer_link *link = future_status(future) == COVEY_PENDING ? link_to_poll(run) : NULL;
    if (!link)
        return;
    int64_t stop =
        clock_after(link_has_lanes(link) || !transport->spin ? transport->spin : LOCAL_POLL);
    while (future_status(future) == COVEY_PENDING && clock_now() < (stop < until ? stop : until))
        link->table->poll(link->object);
    transport_lock(transport);
    peer_unhold(link->remote);
    transport_unlock(transport);
}

static size_t transfer_count(const covey_future *future)
{
    return CONTAINER_OF(future, const transfer, op.future)->part_count;
}

static covey_status transfer_result(covey_future *future, size_t index)
{
    transfer *run = CONTAINER_OF(future, transfer, op.future);
    const part *piece = &run->parts[index];
    transport_lock(run->op.transport);
    bool ended = piece->state == PART_ENDED;
    transport_unlock(run->op.transport);
    return ended ? failure_raise(&piece->result)
                 : fail(COVEY_PENDING, "that peer's part has not ended");
}

static const operation_kind transfer_kind = {.future = {OPERATION_FUTURE, .assist = transfer_assist,
                                                        .count = transfer_count,
                                                        .result = transfer_result},
                                             .abort = transfer_abort,
                                             .clear = transfer_clear};

transfer *transfer_of(const covey_future *future)
{
    return future && future->kind == &transfer_kind.future
               ? CONTAINER_OF(future, transfer, op.future)
               : NULL;
}

covey_status transfer_create(covey_plan *plan, int required, transfer **made)
{
    size_t parts = plan->peers.count, legs = plan->legs.count;
    transfer *run = calloc(1, sizeof *run + parts * sizeof(part) + legs * sizeof(leg_pick));
    if (!run)
        return fail_no_memory();
    run->plan = plan;
    run->access = plan->access;
    run->required = required;
    run->grace.fire = on_grace_over;
    run->part_count = run->open_parts = parts;
    run->picks = (leg_pick *)&run->parts[parts];
    for (size_t i = 0; i < legs; i++)
        run->picks[i] = (leg_pick){.whole = true, .bytes = plan_leg_at(plan, i)->bytes};
    *made = run;
    return COVEY_OK;
}

void transfer_discard(transfer *run)
{
    free(run->indices);
    free(run);
}

void transfer_begin(transfer *run, covey_duration timeout)
{
    covey_plan *plan = run->plan;
    plan->references++;
    run->started = clock_now();
    operation_begin(&run->op, plan->transport, &transfer_kind, timeout);
    for (size_t i = 0; i < run->part_count; i++) {
        const plan_peer *owner = PLAN_ITEM(plan->peers, plan_peer, i);
        part *piece = &run->parts[i];
        piece->run = run;
        piece->peer = owner->id;
        piece->leg = owner->first_leg;
        piece->asked.answered = on_answer;
        for (uint32_t leg = piece->leg; leg != NO_LEG && !run->prepares;
             leg = plan_leg_at(plan, leg)->next)
            piece->bytes += run->picks[leg].bytes;
        list_init(&piece->queued);
        list_init(&piece->in_flight);
        step_init(&piece->rider.step, part_step);
        part_wake(piece);
    }
    if (!run->part_count)
        transfer_end(run);
}

/* ---- Waiting for a stream ---- */

static void on_gate_open(gpu_job *gate, covey_status status)
{
    transfer *run = CONTAINER_OF(gate, transfer, gate);
    transport_lock(run->op.transport);
    run->gated = run->gate_armed = false;
    for (size_t i = 0; i < run->part_count; i++)
        if (run->parts[i].state != PART_ENDED)
            part_fail(&run->parts[i], status);
    transport_unlock(run->op.transport);
    covey_future_release(&run->op.future);
}

void transfer_gate(transfer *run, void *stream, void *event)
{
    covey_transport *transport = run->op.transport;
    run->gate.done = on_gate_open;
    (void)covey_future_retain(&run->op.future);
    covey_status status = gpu_queue_after(transport->gpu, stream, event, &run->gate);
    if (status != COVEY_PENDING) {
        on_gate_open(&run->gate, status);
        return;
    }
    transport_lock(transport);
    run->gate_armed = run->gated;
    if (run->gate_armed && run->op.ended)
        gpu_queue_cancel(transport->gpu, &run->gate);
    transport_unlock(transport);
}

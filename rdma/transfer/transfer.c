/* A transfer as a future: its start and end, work by the waiting thread, and CUDA ordering. */
#include "rdma/transfer/transfer.h"

#include "base/clock.h"
#include "rdma/transfer/batch.h"

#include <stdlib.h>

/* How long a waiting thread polls a backend that has no lanes, and so no network to wait for. */
#define LOCAL_POLL COVEY_MILLISECONDS(2)

void transfer_end(transfer *run)
{
    covey_transport *transport = run->op.transport;
    for (size_t i = 0; i < run->peer_count; i++) {
        const kept_error *result = &run->peer_runs[i].result;
        if (result->status != COVEY_OK)
            kept_set(&run->op.result, result->status, "%s", kept_text(result));
    }
    if (run->gate_armed)
        gpu_queue_cancel(transport->gpu, &run->gate);
    if (loop_timer_stop(transport->loop, &run->grace))
        covey_future_release(&run->op.future);
    if (run->parent)
        step_schedule(transport, run->parent);
    plan_release(run->plan);
    run->plan = NULL;
    transport_op_end(&run->op);
}

void transfer_abort(transport_op *op, covey_status status)
{
    transfer *run = CONTAINER_OF(op, transfer, op);
    for (size_t i = 0; i < run->peer_count; i++)
        peer_transfer_interrupt(&run->peer_runs[i], status);
}

static void transfer_clear(transport_op *op)
{
    transfer *run = CONTAINER_OF(op, transfer, op);
    for (size_t i = 0; i < run->peer_count; i++) {
        kept_clear(&run->peer_runs[i].result);
        free(run->peer_runs[i].description);
    }
    free(run->indices);
}

/* A link that the transfer waits on and that can be polled, with its peer held; or NULL. */
static peer_link *link_to_poll(transfer *run)
{
    peer_link *link = NULL;
    transport_lock(run->op.transport);
    for (size_t i = 0; i < run->peer_count && !link; i++) {
        const peer_transfer *peer_run = &run->peer_runs[i];
        if (peer_run->state == PEER_TRANSFER_MOVING && peer_run->path->link &&
            peer_run->path->link->table->poll)
            link = peer_run->path->link;
    }
    if (link)
        peer_hold(link->remote);
    transport_unlock(run->op.transport);
    return link;
}

/* A thread that waits for the transfer copies its batches and polls its link, to save a wake-up. */
static void transfer_assist(covey_future *future, int64_t until)
{
    transfer *run = CONTAINER_OF(future, transfer, op.future);
    covey_transport *transport = run->op.transport;
    while (future_status(future) == COVEY_PENDING && clock_now() < until && batch_steal(run))
        continue;
    peer_link *link = future_status(future) == COVEY_PENDING ? link_to_poll(run) : NULL;
    if (!link)
        return;
    int64_t poll_until =
        clock_after(link_has_lanes(link) || !transport->spin ? transport->spin : LOCAL_POLL);
    while (future_status(future) == COVEY_PENDING &&
           clock_now() < (poll_until < until ? poll_until : until))
        link->table->poll(link->object);
    transport_lock(transport);
    peer_unhold(link->remote);
    transport_unlock(transport);
}

static size_t transfer_count(const covey_future *future)
{
    return CONTAINER_OF(future, const transfer, op.future)->peer_count;
}

static covey_status transfer_result(covey_future *future, size_t index)
{
    transfer *run = CONTAINER_OF(future, transfer, op.future);
    const peer_transfer *peer_run = &run->peer_runs[index];
    transport_lock(run->op.transport);
    bool ended = peer_run->state == PEER_TRANSFER_ENDED;
    transport_unlock(run->op.transport);
    return ended ? kept_raise(&peer_run->result)
                 : fail(COVEY_PENDING, "that peer's part has not ended");
}

static const transport_op_kind transfer_kind = {
    .future = {TRANSPORT_OP_FUTURE, .assist = transfer_assist, .count = transfer_count,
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
    size_t peer_runs = plan->peers.count, segments = plan->segments.count;
    transfer *run = calloc(1, sizeof *run + peer_runs * sizeof(peer_transfer) +
                                  segments * sizeof(segment_pick));
    if (!run)
        return fail_no_memory();
    run->plan = plan;
    run->access = plan->access;
    run->required = required;
    run->peer_count = run->open_peers = peer_runs;
    run->picks = (segment_pick *)&run->peer_runs[peer_runs];
    for (size_t i = 0; i < segments; i++)
        run->picks[i] = (segment_pick){.whole = true, .bytes = plan->segments.items[i].bytes};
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
    transport_op_begin(&run->op, plan->transport, &transfer_kind, timeout);
    for (size_t i = 0; i < run->peer_count; i++)
        peer_transfer_begin(run, i);
    if (!run->peer_count)
        transfer_end(run);
}

/* ---- Waiting for a stream ---- */

static void on_gate_open(gpu_task *gate, covey_status status)
{
    transfer *run = CONTAINER_OF(gate, transfer, gate);
    transport_lock(run->op.transport);
    run->gated = run->gate_armed = false;
    for (size_t i = 0; i < run->peer_count; i++)
        if (run->peer_runs[i].state != PEER_TRANSFER_ENDED)
            peer_transfer_fail(&run->peer_runs[i], status);
    transport_unlock(run->op.transport);
    covey_future_release(&run->op.future);
}

void transfer_gate(transfer *run, const gpu_order *order)
{
    covey_transport *transport = run->op.transport;
    run->gate.done = on_gate_open;
    (void)covey_future_retain(&run->op.future);
    covey_status status = gpu_queue_after(transport->gpu, order, &run->gate);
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

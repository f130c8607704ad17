/* A transfer as a future: its start and end, work by the waiting thread, and CUDA ordering. */
#include "rdma/transfer/transfer.h"

#include "base/clock.h"
#include "rdma/transfer/batch.h"
#include "rdma/transfer/shortcut.h"

#include <stdlib.h>
#include <string.h>

/* How long a waiting thread polls a backend that has no lanes, and so no network to wait for. */
#define LOCAL_POLL COVEY_MILLISECONDS(2)

void transfer_end(struct transfer *transfer)
{
    covey_transport *transport = transfer->op.transport;
    for (size_t i = 0; i < transfer->peer_count; i++) {
        const kept_error *result = &transfer->peer_transfers[i].result;
        if (result->status != COVEY_OK)
            kept_set(&transfer->op.result, result->status, "%s", kept_text(result));
    }
    if (transfer->gpu_wait_armed)
        gpu_queue_cancel(transport->gpu, &transfer->gpu_wait);
    if (loop_timer_stop(transport->loop, &transfer->grace))
        covey_future_release(&transfer->op.future);
    if (transfer->parent)
        step_schedule(transport, transfer->parent);
    plan_release(transfer->plan);
    transfer->plan = NULL;
    transport_op_end(&transfer->op);
}

void transfer_abort(transport_op *op, covey_status status)
{
    struct transfer *transfer = CONTAINER_OF(op, struct transfer, op);
    if (!fast_transfer_adopt(transfer))
        return;
    for (size_t i = 0; i < transfer->peer_count; i++)
        peer_transfer_interrupt(&transfer->peer_transfers[i], status);
}

static void transfer_clear(transport_op *op)
{
    struct transfer *transfer = CONTAINER_OF(op, struct transfer, op);
    for (size_t i = 0; i < transfer->peer_count; i++) {
        kept_clear(&transfer->peer_transfers[i].result);
        description_release(transfer->peer_transfers[i].description);
    }
    free(transfer->indices);
}

/* A link that the transfer waits on and that can be polled, with its peer held; or NULL. */
static peer_link *link_to_poll(struct transfer *transfer)
{
    peer_link *link = NULL;
    transport_lock(transfer->op.transport);
    for (size_t i = 0; i < transfer->peer_count && !link; i++) {
        const struct peer_transfer *peer_transfer = &transfer->peer_transfers[i];
        if (peer_transfer->state == PEER_TRANSFER_MOVING && peer_transfer->path->link &&
            peer_transfer->path->link->table->poll)
            link = peer_transfer->path->link;
    }
    if (link)
        peer_hold(link->remote);
    transport_unlock(transfer->op.transport);
    return link;
}

/* With an `until` of 0 it polls just once, and only a NIC. */
static void link_poll(const peer_link *link, const covey_future *future, int64_t until)
{
    if (!until && link_has_lanes(link))
        link->table->poll(link->object);
    covey_duration spin = link->remote->transport->spin;
    int64_t poll_until = clock_after(link_has_lanes(link) || !spin ? spin : LOCAL_POLL);
    while (future_status(future) == COVEY_PENDING &&
           clock_now() < (poll_until < until ? poll_until : until))
        link->table->poll(link->object);
}

/* A thread that waits for the transfer copies its batches and polls its link, to save a wake-up. */
static void transfer_assist(covey_future *future, int64_t until)
{
    struct transfer *transfer = CONTAINER_OF(future, struct transfer, op.future);
    covey_transport *transport = transfer->op.transport;
    if (transfer->fast.state != FAST_NO) {
        shortcut *way = fast_transfer_poll_begin(transfer);
        if (way) {
            link_poll(way->path->link, future, until);
            fast_transfer_poll_end(way);
        }
        return;
    }
    while (future_status(future) == COVEY_PENDING && clock_now() < until && batch_steal(transfer))
        continue;
    peer_link *link = future_status(future) == COVEY_PENDING ? link_to_poll(transfer) : NULL;
    if (!link)
        return;
    link_poll(link, future, until);
    transport_lock(transport);
    peer_unhold(link->remote);
    transport_unlock(transport);
}

void transfer_poll(covey_future *future)
{
    if (transfer_of(future))
        transfer_assist(future, 0);
}

static size_t transfer_count(const covey_future *future)
{
    return CONTAINER_OF(future, const struct transfer, op.future)->peer_count;
}

static covey_status transfer_result(covey_future *future, size_t index)
{
    struct transfer *transfer = CONTAINER_OF(future, struct transfer, op.future);
    const struct peer_transfer *peer_transfer = &transfer->peer_transfers[index];
    fast_state fast = transfer->fast.state;
    bool ended = fast == FAST_ENDED || future_status(future) != COVEY_PENDING;
    if (!ended && fast == FAST_NO) {
        transport_lock(transfer->op.transport);
        ended = peer_transfer->state == PEER_TRANSFER_ENDED;
        transport_unlock(transfer->op.transport);
    }
    return ended ? kept_raise(&peer_transfer->result)
                 : fail(COVEY_PENDING, "that peer's part has not ended");
}

static const transport_op_kind transfer_kind = {
    .future = {TRANSPORT_OP_FUTURE, .assist = transfer_assist, .count = transfer_count,
               .result = transfer_result},
    .abort = transfer_abort,
    .clear = transfer_clear};

struct transfer *transfer_of(const covey_future *future)
{
    return future && future->kind == &transfer_kind.future
               ? CONTAINER_OF(future, struct transfer, op.future)
               : NULL;
}

covey_status transfer_create(covey_plan *plan, int required, struct transfer **made)
{
    size_t peer_transfers = plan->peers.count, segments = plan->segments.count;
    size_t bytes = sizeof(struct transfer) + peer_transfers * sizeof(struct peer_transfer) +
                   segments * sizeof(segment_pick);
    struct transfer *transfer = pool_alloc(bytes);
    if (!transfer)
        return fail_no_memory();
    memset(transfer, 0, bytes);
    transfer->op.pooled_bytes = bytes;
    transfer->plan = plan;
    transfer->access = plan->access;
    transfer->required = required;
    transfer->peer_count = transfer->open_peers = peer_transfers;
    transfer->picks = (segment_pick *)&transfer->peer_transfers[peer_transfers];
    for (size_t i = 0; i < segments; i++)
        transfer->picks[i] = (segment_pick){.whole = true, .bytes = plan->segments.items[i].bytes};
    *made = transfer;
    return COVEY_OK;
}

void transfer_discard(struct transfer *transfer)
{
    free(transfer->indices);
    pool_free(transfer, transfer->op.pooled_bytes);
}

void transfer_init(struct transfer *transfer, covey_duration timeout)
{
    transfer->started = clock_now();
    transport_op_init(&transfer->op, transfer->plan->transport, &transfer_kind, timeout);
}

void transfer_begin(struct transfer *transfer, covey_duration timeout)
{
    covey_transport *transport = transfer->plan->transport;
    assert_locked(&transport->lock);
    transfer->plan->references++;
    transfer_init(transfer, timeout);
    list_append(&transport->operations, &transfer->op.node);
    for (size_t i = 0; i < transfer->peer_count; i++)
        peer_transfer_wake(peer_transfer_init(transfer, i));
    if (!transfer->peer_count)
        transfer_end(transfer);
}

/* ---- Waiting for a stream ---- */

static void on_gpu_ready(gpu_task *gpu_wait, covey_status status)
{
    struct transfer *transfer = CONTAINER_OF(gpu_wait, struct transfer, gpu_wait);
    transport_lock(transfer->op.transport);
    transfer->awaits_gpu = transfer->gpu_wait_armed = false;
    for (size_t i = 0; i < transfer->peer_count; i++)
        if (transfer->peer_transfers[i].state != PEER_TRANSFER_ENDED)
            peer_transfer_resume(&transfer->peer_transfers[i], status);
    transport_unlock(transfer->op.transport);
    covey_future_release(&transfer->op.future);
}

void transfer_await_gpu(struct transfer *transfer, const gpu_order *order)
{
    covey_transport *transport = transfer->op.transport;
    transfer->gpu_wait.done = on_gpu_ready;
    (void)covey_future_retain(&transfer->op.future);
    covey_status status = gpu_queue_after(transport->gpu, order, &transfer->gpu_wait);
    if (status != COVEY_PENDING) {
        on_gpu_ready(&transfer->gpu_wait, status);
        return;
    }
    transport_lock(transport);
    transfer->gpu_wait_armed = transfer->awaits_gpu;
    if (transfer->gpu_wait_armed && transfer->op.ended)
        gpu_queue_cancel(transport->gpu, &transfer->gpu_wait);
    transport_unlock(transport);
}

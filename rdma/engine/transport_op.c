#include "rdma/engine/transport_op.h"

#include "base/clock.h"

#include <stdlib.h>

void transport_op_destroy(covey_future *future)
{
    transport_op *op = CONTAINER_OF(future, transport_op, future);
    if (transport_op_kind_of(op)->clear)
        transport_op_kind_of(op)->clear(op);
    kept_clear(&op->result);
    transport_release_in(op->transport, op->shard);
    if (op->pooled_bytes)
        pool_free(op, op->pooled_bytes);
    else
        free(op);
}

static void abort_if_open(transport_op *op, covey_status status)
{
    transport_lock(op->transport);
    if (!op->ended)
        transport_op_kind_of(op)->abort(op, status);
    transport_unlock(op->transport);
}

void transport_op_cancel(covey_future *future)
{
    abort_if_open(CONTAINER_OF(future, transport_op, future), COVEY_CANCELLED);
}

static void on_deadline(loop_timer *timer)
{
    transport_op *op = CONTAINER_OF(timer, transport_op, timer);
    abort_if_open(op, COVEY_DEADLINE);
    covey_future_release(&op->future);
}

void transport_op_init(transport_op *op, covey_transport *transport, const transport_op_kind *kind,
                       covey_duration timeout)
{
    future_init(&op->future, &kind->future, transport->loop);
    op->transport = transport;
    op->shard = (uint8_t)thread_shard();
    references_take(&transport->references, op->shard);
    op->timer.fire = on_deadline;
    if (timeout == COVEY_FOREVER)
        return;
    /* A running timer holds a reference. */
    (void)covey_future_retain(&op->future);
    loop_timer_start(transport->loop, &op->timer, clock_after(timeout));
}

void transport_op_begin(transport_op *op, covey_transport *transport, const transport_op_kind *kind,
                        covey_duration timeout)
{
    assert_locked(&transport->lock);
    transport_op_init(op, transport, kind, timeout);
    list_append(&transport->operations, &op->node);
}

static void ending_run(work_item *work)
{
    transport_op *op = CONTAINER_OF(work, transport_op, ending);
    (void)future_end(&op->future, op->result.status, op->result.text);
    covey_future_release(&op->future);
}

void transport_op_end(transport_op *op)
{
    op->ended = true;
    list_remove(&op->node);
    if (loop_timer_stop(op->transport->loop, &op->timer))
        covey_future_release(&op->future);
    transport_defer(op->transport, &op->ending, ending_run);
}

const char *abort_words(covey_status status)
{
    if (status == COVEY_DEADLINE)
        return "timed out";
    return status == COVEY_CANCELLED ? "was cancelled" : "ended with its transport";
}

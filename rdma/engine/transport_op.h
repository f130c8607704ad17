/* A future of the transport: it has a deadline, and is aborted and ended under the lock. */
#pragma once

#include "rdma/engine/transport.h"

typedef struct transport_op transport_op;

typedef struct {
    future_kind future; /* `destroy` and `cancel` are TRANSPORT_OP_FUTURE's */

    /* For a cancel, a deadline or the transport's destruction. May repeat until `ended`. */
    void (*abort)(transport_op *op, covey_status status);

    /* May be NULL. Frees what the operation points to, without the lock. */
    void (*clear)(transport_op *op);

    /* May be NULL. The connection to `id` has ended, for the reason in `loss`. */
    void (*peer_lost)(transport_op *op, covey_peer id, const kept_error *loss);
} transport_op_kind;

#define TRANSPORT_OP_FUTURE                                                                        \
    .destroy = transport_op_destroy, .cancel = transport_op_cancel, .borrows_loop = true

struct transport_op {
    covey_future future;
    covey_transport *transport;
    list_node node; /* in the transport's, from begin to end */
    loop_timer timer;
    work_item ending;
    kept_error result;
    bool ended;
    uint8_t shard;       /* of the thread that began it */
    size_t pooled_bytes; /* if it is from pool_alloc() */
};

void transport_op_destroy(covey_future *future);
void transport_op_cancel(covey_future *future);

static inline const transport_op_kind *transport_op_kind_of(const transport_op *op)
{
    return CONTAINER_OF(op->future.kind, const transport_op_kind, future);
}

/* `op` is the first member of a zeroed block, from malloc() or the pool, which the future then
 * owns. */
void transport_op_begin(transport_op *op, covey_transport *transport, const transport_op_kind *kind,
                        covey_duration timeout);

/* The part of that which needs no lock: all but listing it in the transport. */
void transport_op_init(transport_op *op, covey_transport *transport, const transport_op_kind *kind,
                       covey_duration timeout);

/* Marks it ended now. Its future ends with `result` after the lock is dropped. */
void transport_op_end(transport_op *op);

/* What to say of an operation that was aborted with `status`: "timed out", and so on. */
const char *abort_words(covey_status status);

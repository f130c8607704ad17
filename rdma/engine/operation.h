/* A future of the transport: it has a deadline, and is aborted and ended under the lock. */
#pragma once

#include "rdma/engine/transport.h"

typedef struct operation operation;

typedef struct {
    future_kind future; /* `destroy` and `cancel` are OPERATION_FUTURE's */

    /* For a cancel, a deadline or the transport's end. May repeat, but not after the end. */
    void (*abort)(operation *op, covey_status status);

    /* May be NULL. Frees what the operation points to, without the lock. */
    void (*clear)(operation *op);

    /* May be NULL. The connection to `lost` is over. */
    void (*peer_lost)(operation *op, const peer *lost);
} operation_kind;

#define OPERATION_FUTURE .destroy = operation_destroy, .cancel = operation_cancel

struct operation {
    covey_future future;
    covey_transport *transport;
    list_node node; /* in the transport's, from begin to end */
    loop_timer timer;
    work_item ending;
    kept_error result;
    bool ended;
};

void operation_destroy(covey_future *future);
void operation_cancel(covey_future *future);

static inline const operation_kind *operation_kind_of(const operation *op)
{
    return CONTAINER_OF(op->future.kind, const operation_kind, future);
}

/* `op` starts a zeroed block from malloc, which the future then owns. */
void operation_begin(operation *op, covey_transport *transport, const operation_kind *kind,
                     covey_duration timeout);

/* Ends the future with `result`, once the lock is dropped. */
void operation_end(operation *op);

/* What to say of an operation that was aborted with `status`: "timed out", and so on. */
const char *abort_words(covey_status status);

/* The server side of request.h: does what a peer asks of this process's memory. */
#pragma once

#include "rdma/transfer/request.h"

/* Whether it asks for an atomic. Those cannot block, so they are served on the loop. */
bool request_is_atomic(const wire_message *message);

/* Does an atomic on host memory. Needs no lock. */
uint64_t atomic_apply(void *word, covey_atomic_kind kind, uint64_t operand, uint64_t expected);

inbound_fn request_on_request;

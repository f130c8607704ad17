/* A subscriber's check of a plan's `doubts` (reshard.h) against their sources. */
#pragma once

#include "rdma/tensors/reshard.h"

#include <covey/actor.h>

/* Asks `actor`, the plan's other number `other`, for the digests of the boxes that it gave. */
covey_future *doubts_ask(covey_ctx *ctx, covey_ref actor, uint32_t copy, const reshard *moves,
                         size_t other, covey_duration timeout);

/* `answers` joins those calls, by other. Gives the first box that differs here, or NULL. */
covey_status doubts_compare(const reshard *moves, covey_future *answers,
                            const doubtful_box **differing);

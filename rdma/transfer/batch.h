/* Cutting peer transfers into batches, putting them on lanes, and what follows when they come back.
 */
#pragma once

#include "rdma/transfer/transfer.h"

/* Transfers up to this size are copied by the thread that starts them. */
#define INLINE_BYTES ((uint64_t)128 << 10)

/* Cuts the peer transfer's next pieces, within the limits' bytes, pieces and rows. Returns how
 * many. */
size_t pieces_take(peer_transfer *peer_run, const covey_link_limits *limits, covey_piece *pieces,
                   uint64_t *bytes);

/* Queues the peer transfer on its link. */
void batches_start(peer_transfer *peer_run);

/* For a peer transfer that has failed. */
void batches_abort(peer_transfer *peer_run);

/* A link's step. */
void link_pump(step *work);

/* Without the lock: runs a batch of `run` that waits for a copy thread. False if there is none. */
bool batch_steal(transfer *run);

/* Splitting a peer_transfer into batches, sending them on lanes, and retrying those that fail. */
#pragma once

#include "rdma/transfer/transfer.h"

/*
 * A transfer up to this size is *small*: it goes ahead of bulk on a link, and is copied by the
 * thread that starts it, since waking a copier would cost as much as the copy.
 */
#define INLINE_BYTES ((uint64_t)128 << 10)

/* Takes the next pieces from the cursor, as many as `limits` allow. Returns how many. */
size_t pieces_take(peer_transfer *peer_run, const covey_link_limits *limits, covey_piece *pieces,
                   uint64_t *bytes);

/* Queues the peer transfer on its link. */
void batches_start(peer_transfer *peer_run);

/* Asks the backend to give up its batches. After the grace period, closes their lanes too. */
void batches_abort(peer_transfer *peer_run);

/* A link's step: retries failed batches, then sends new ones while lanes have room. */
void link_pump(step *work);

/* Without the lock: runs a batch of `run` that waits for a copy thread. False if there is none. */
bool batch_steal(transfer *run);

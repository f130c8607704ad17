/*
 * GPU memory that no backend reaches goes through pinned host memory at that end.
 *
 * The side that starts a transfer owns a few *slots* for each peer. A slot is a stretch of its own
 * staging buffer, and the same stretch of one at the peer. A write takes a slot through three hops:
 * from the local GPU into the slot, across to the peer by an ordinary transfer of host memory, and
 * into the peer's GPU by a request. A read takes them in reverse. The slots work in parallel.
 */
#pragma once

#include "rdma/transfer/transfer.h"

/* Queues the peer transfer for slots. */
covey_status staging_start(struct peer_transfer *peer_transfer);

/* For a peer transfer that has failed. */
void staging_abort(struct peer_transfer *peer_transfer);

/* Closes both staging buffers of a peer that is lost. */
void staging_close(peer *remote);

/* Without the lock. Accepts NULL. */
void staging_free(struct staging *area);

/* Makes the staging buffer that `asker` will use here. On the setup thread; drops the lock. */
covey_status remote_staging_make(peer *asker, covey_device device, uint64_t bytes, uint64_t *id);

/* A copy between strided GPU memory and the same rows, packed. */
gpu_piece staged_piece(char *gpu, uint64_t stride, char *packed, uint64_t bytes, uint64_t rows,
                       bool to_gpu);

/* Splitting a peer_transfer into batches, sending them on lanes, and retrying those that fail. */
#pragma once

#include "rdma/transfer/transfer.h"

/*
 * A transfer up to this size is *small*: it goes ahead of bulk on a link, and is copied by the
 * thread that starts it, since waking a copier would cost as much as the copy.
 */
#define INLINE_BYTES ((uint64_t)128 << 10)

typedef struct transfer_batch {
    covey_batch work;
    struct peer_transfer *peer_transfer;
    peer_link *link;
    list_node node;   /* in the peer transfer */
    list_node failed; /* in the link, after its lane failed */
    work_item submission;
    int lane;
    void *lane_object;
    uint64_t epoch;
    unsigned attempts;
    bool counted; /* batch_count_attempt() has seen the latest failure */
    const covey_selection *selection;
    size_t allocated_bytes;
    covey_piece pieces[];
} transfer_batch;

/* How many batches a lane may have before a small one waits. A copy runs on its caller's thread. */
static inline uint32_t small_batch_depth(const peer_link *link)
{
    return link->table->flags & COVEY_BACKEND_COPIES ? UINT32_MAX : link->limits.depth;
}

/* Takes the next pieces from the cursor, as many as `limits` allow. Returns how many. */
size_t pieces_take(struct peer_transfer *peer_transfer, const covey_link_limits *limits,
                   covey_piece *pieces, uint64_t *bytes);

/* Queues the peer transfer on its link. */
void batches_start(struct peer_transfer *peer_transfer);

/* Asks the backend to give up its batches. After the grace period, closes their lanes too. */
void batches_abort(struct peer_transfer *peer_transfer);

/* Needs no lock. In flight for the peer transfer, with room for that many pieces; or NULL. */
transfer_batch *batch_allocate(struct peer_transfer *peer_transfer, size_t pieces);

/* Without the lock. If it returns COVEY_PENDING, `sent` may have ended and been freed already. */
covey_status batch_call_backend(transfer_batch *sent);

/* Without the lock, with what that returned. Read `link` and `lane` from `sent` before the call. */
void batch_submitted(transfer_batch *sent, peer_link *link, link_lane *lane, covey_status status);

/* The backend has ended the batch. */
void batch_return(transfer_batch *sent, covey_status status);

/* A link's step: retries failed batches, then sends new ones while lanes have room. */
void link_pump(step *work);

/* Without the lock: runs a batch of `transfer` that waits for a copy thread, if there is one. */
bool batch_steal(struct transfer *transfer);

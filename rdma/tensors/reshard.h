/*
 * Plans that move elements between a local set and *others*, which are sets of peers, however each
 * has cut its tensors up. A plan is cut into *buckets*, which can be moved one run at a time.
 */
#pragma once

#include "rdma/tensors/geometry.h"

#include <covey/tensors.pb-c.h>

/* A box that one local block and one block of an other have in common. */
typedef struct {
    size_t position;     /* of the local block, in its set's `order` */
    size_t other, block; /* the other, and the number of its block */
    const box *area;
    bool tied; /* it is not moved, since another piece fills the same memory with the same values */
} reshard_piece;

typedef struct {
    covey_access direction;
    const Covey__Tensors *const *others;
    size_t other_count;
    const char *where;  /* the others, in words: "at the publishers" */
    bool all;           /* a local element that no other has is an error */
    char *const *names; /* if there are any, only these, which both sides must have */
    size_t name_count;
    bool compares; /* the caller of a read will check the values if it is `doubtful` */

    /* May be NULL. Sees each piece. */
    covey_status (*on_piece)(void *arg, const reshard_piece *piece);
    void *arg;
    bool only_pieces; /* make no plan, and let dtypes differ */
} reshard_request;

/*
 * Each local element is in one range at most. The local set is cut into buckets in a way that
 * depends only on its layout_hash, and bucket b has the ranges from `buckets[b]` to the next.
 */
typedef struct {
    covey_plan *plan; /* NULL if there is nothing to move */
    uint64_t bytes;
    uint32_t *buckets;
    uint32_t bucket_count;
    /* Different elements land in one place, which is right only if their values are equal. */
    bool doubtful;
} reshard;

/* Asks no peer. The result needs neither the request nor its messages. */
covey_status reshard_create(const covey_tensors *local, const reshard_request *request,
                            reshard *result);

/* Accepts all zero. */
void reshard_clear(reshard *moves);

/* Moves buckets `first` to `end` - 1. */
covey_future *reshard_run(const reshard *moves, uint32_t first, uint32_t end,
                          const covey_transfer_options *options);

/* The backend of the first peer that a finished run reached; "" if there was none. */
const char *reshard_backend(const covey_future *run);

/*
 * Plans that move elements between a local set and *others*, which are sets of peers, however each
 * has cut its tensors up. A plan is cut into *buckets*, which can be moved one run at a time.
 */
#pragma once

#include "rdma/tensors/digest.h"

#include <covey/tensors.pb-c.h>

typedef struct {
    covey_access direction;
    const Covey__Tensors *const *others;
    size_t other_count;
    const char *where;  /* the others, in words: "at the publishers" */
    bool all;           /* a local element that no other has is an error */
    char *const *names; /* if there are any, only these, which both sides must have */
    size_t name_count;
    bool compares;   /* the caller of a read will check `doubts`; otherwise any doubt is an error */
    bool doubts_all; /* the sources may change during the read, so every box is a doubt */
} reshard_request;

/* Where a bucket starts: in the plan, and in the local set's `order`. */
typedef struct {
    uint32_t range;
    size_t position;
    int64_t
        before; /* how much of that block earlier buckets hold, along the dimension that is cut */
} bucket_start;

/*
 * A box that must be compared with its source after the read. If it `overlaps`, other elements land
 * in its memory too, and it is right only if their sources hold equal values.
 */
typedef struct {
    const covey_block *block;
    box area;
    size_t other;
    bool overlaps;
} doubtful_box;

/*
 * Each local element is in one range at most. The local set is cut into buckets in a way that
 * depends only on its layout_hash, and bucket b reaches from `buckets[b]` to the next.
 */
typedef struct {
    covey_plan *plan;
    uint64_t bytes;
    bucket_start *buckets;
    uint32_t bucket_count;
    doubtful_box *doubts;
    size_t doubt_count;
} reshard;

/* Asks no peer. The result needs neither the request nor its messages. */
covey_status reshard_create(const covey_tensors *local, const reshard_request *request,
                            reshard *result);

/* Accepts all zero. */
void reshard_clear(reshard *moves);

/* Moves buckets `first` to `end` - 1. */
covey_future *reshard_run(const reshard *moves, uint32_t first, uint32_t end,
                          const covey_transfer_options *options);

/* Adds the local values of those buckets to `*sum`. */
covey_status reshard_digest(const reshard *moves, const covey_tensors *local, uint32_t first,
                            uint32_t end, uint64_t *sum);

/* The backend of the first peer that a finished run reached; "" if there was none. */
const char *reshard_backend(const covey_future *run);

/* Plans that move elements between a set and other sets, however each has cut its tensors up. */
#pragma once

#include <covey/plan.h>
#include <covey/tensors.h>
#include <covey/tensors.pb-c.h>

typedef struct {
    covey_access direction;
    const Covey__Tensors *const *others;
    size_t other_count;
    const char *where;  /* the others, in words: "at the publishers" */
    bool all;           /* a local element that no other has is an error */
    char *const *names; /* if there are any, only these, which both sides must have */
    size_t name_count;
} reshard_request;

/*
 * Each local element is in one range at most. The local set is cut into buckets in a way that
 * depends only on its outline, and bucket b is the ranges from `bucket_starts[b]` to the next's.
 */
typedef struct {
    covey_plan *plan;
    uint64_t bytes;
    uint32_t *bucket_starts;
    uint32_t bucket_count;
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

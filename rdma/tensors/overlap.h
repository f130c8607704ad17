/*
 * Finds the blocks that a transfer would write over each other: tied weights, a fused tensor beside
 * its parts, or a block whose strides repeat its own elements.
 */
#pragma once

#include <covey/tensors.h>
#include <covey/tensors.pb-c.h>

typedef enum {
    /* It has memory of its own, or the sources share memory in just the same way. */
    OVERLAP_NONE,
    /* Skip it: an earlier block has the same memory, and so have their sources. */
    OVERLAP_TIED,
    /* Some of its bytes may get two values, from different places. */
    OVERLAP_DOUBTFUL,
} block_overlap;

typedef struct {
    const Covey__Tensors *targets;
    const covey_block *local; /* the same blocks, if they are this process's; else NULL */
    const Covey__Tensors *const *sources;
    size_t source_count;
    bool (*is_wanted)(void *arg, const char *name); /* whether the transfer moves that tensor */
    void *arg;
} overlap_request;

/* Fills in `overlaps`, which has one zeroed entry for each target block. */
covey_status overlaps_find(const overlap_request *request, block_overlap *overlaps);

/* Gives a block of either set that may share memory with one of the other, or NULL. */
covey_status sets_share_memory(const covey_tensors *first, const covey_tensors *second,
                               const covey_block **shared);

/*
 * Marks as doubtful, in zeroed `overlaps`, each block of the set whose extent meets another's.
 * Fails for a block that may repeat its own elements.
 */
covey_status overlaps_in_set(const covey_tensors *tensors, block_overlap *overlaps);

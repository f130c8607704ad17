/*
 * A *shadow* is a packed copy of one block, in Covey's own memory on the block's device. A
 * publisher keeps one to hold the block in a narrower dtype, or in its own dtype as the base of the
 * next patch. A subscriber keeps one to receive a narrower dtype than it serves.
 *
 * Tied blocks share their shadows, and a set's shadows together are never larger than the set.
 */
#pragma once

#include "base/array.h"
#include "base/map.h"
#include "rdma/tensors/set.h"

/* In a list of dtypes by block: none for this block. */
#define NO_DTYPE ((covey_dtype)-1)

/* Shadows that were allocated together, and are freed together. */
typedef struct {
    covey_tensors *blocks;
    uint64_t *keys; /* of each, in `by_key` */
    bool wanted;
} shadow_bank;

/* All zero has no set. */
typedef struct {
    const covey_tensors *set;
    uint32_t *firsts; /* by block: the first block with the same memory, layout and box */
    uint64_t signature;
    id_map by_key;
    ARRAY(shadow_bank) banks;
    uint64_t bytes;
} shadows;

/* What crosses the link between a source's dtype and a subscriber's: the narrower. */
static inline covey_dtype wire_dtype(covey_dtype source, covey_dtype target)
{
    return covey_dtype_bits(source) < covey_dtype_bits(target) ? source : target;
}

/*
 * Borrows `set`. `kept` says whether the shadows of the set before have stayed, which they do if
 * both have the same blocks, tied alike, on the same devices.
 */
covey_status shadows_bind(shadows *self, const covey_tensors *set, bool *kept);
void shadows_clear(shadows *self);

/* Allocates the missing ones of `dtypes`, which is by block. COVEY_LIMIT if they do not fit. */
covey_status shadows_add(shadows *self, const covey_dtype *dtypes);

/* NULL if there is none. */
const covey_block *shadow_find(const shadows *self, size_t block, covey_dtype dtype);

/* A set like the bound one, in which each block that has a dtype is replaced by that shadow. */
covey_status shadows_view(const shadows *self, const covey_dtype *dtypes, covey_tensors **view);

/* Mark the shadows that are still wanted, and then free the others. True if there were any. */
void shadows_mark(shadows *self, const covey_dtype *dtypes);
bool shadows_free_unmarked(shadows *self);

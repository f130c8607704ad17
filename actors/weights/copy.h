/* One of a subscriber's one or two copies of the weights, and what it knows of the values there. */
#pragma once

#include "actors/weights/block_digests.h"
#include "actors/weights/patch_buffer.h"
#include "actors/weights/shadow.h"

#include <covey/weights.h>

/*
 * A version's number is unique only in its *era*, which lasts while the same publishers go on
 * without rolling back. All zero is no version.
 */
typedef struct {
    uint64_t number, era;
} version_id;

static inline bool same_version(version_id first, version_id second)
{
    return first.number && first.number == second.number && first.era == second.era;
}

/* All zero has no memory. */
typedef struct {
    covey_tensors *set;    /* borrowed from the endpoint */
    version_id version;    /* none unless the copy is whole */
    uint64_t epoch;        /* 0 unless copy_wire() holds that version, for relaying and patching */
    block_digests digests; /* `expected` is what the publishers say of that version */
    covey_weights_report report;
    bool written; /* by any fetch so far */

    /* The patch that brought the version, to be passed on. */
    covey_buffer *patch_memory;
    patch_span patch;

    /*
     * If some of the sources' dtypes are narrower than the set's, their bytes arrive in `landing`:
     * the set with shadows in place of those blocks. `widen` then converts them.
     */
    shadows shadows;
    covey_tensors *landing;
    sweep *widen;
} weights_copy;

/* The set that has the dtypes of the link. */
static inline covey_tensors *copy_wire(const weights_copy *copy)
{
    return copy->landing ? copy->landing : copy->set;
}

/* Gets the copy ready for a fetch. `narrow` is as in tensor_match, or NULL. */
covey_status copy_prepare(weights_copy *copy, const covey_dtype *narrow);

void copy_drop_landing(weights_copy *copy);

/* Lets go of everything that refers to the set. */
void copy_clear(weights_copy *copy);

/* Makes copy_wire() equal to the other's. COVEY_UNAVAILABLE if they are on different devices. */
covey_status copy_from(weights_copy *copy, const weights_copy *other, bool after_default_stream);

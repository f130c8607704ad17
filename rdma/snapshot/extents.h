/* Where extents lie in a snapshot. Its taker and its readers work that out alike. */
#pragma once

#include <covey/snapshot.h>

/* The offset of the extent that follows one which ends at `end`. */
static inline uint64_t extent_start(uint64_t end)
{
    return (end + 255) & ~(uint64_t)255;
}

/* The size of a snapshot of these extents. */
covey_status extents_measure(const covey_extent *extents, size_t count, uint64_t *bytes);

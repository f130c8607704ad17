#include "rdma/snapshot/extents.h"

#include "base/status.h"

/* Far above any memory, and low enough that no sum or rounding of sizes overflows. */
#define MOST_BYTES ((uint64_t)1 << 56)

covey_status extents_measure(const covey_extent *extents, size_t count, uint64_t *bytes)
{
    uint64_t end = 0;
    for (size_t i = 0; extents && i < count; i++) {
        if (extents[i].bytes && !extents[i].data)
            return fail(COVEY_INVALID, "extent %zu has bytes, and no address", i);
        if (extents[i].bytes > MOST_BYTES || end > MOST_BYTES)
            return fail(COVEY_LIMIT, "extent %zu is larger than any memory", i);
        end = extent_start(end) + extents[i].bytes;
    }
    if (!end)
        return fail(COVEY_INVALID, "a snapshot needs at least one byte");
    *bytes = end;
    return COVEY_OK;
}

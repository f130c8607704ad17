#include "rdma/engine/spans.h"

#include "base/search.h"
#include "base/status.h"

#include <inttypes.h>
#include <stdlib.h>

static int span_compare(const void *left, const void *right)
{
    uint64_t a = ((const covey_span *)left)->offset, b = ((const covey_span *)right)->offset;
    return (a > b) - (a < b);
}

covey_status spans_make(const covey_span *spans, size_t count, uint64_t limit, span_set *set)
{
    if (count > MOST_SPANS)
        return fail(COVEY_LIMIT, "a grant has at most %zu spans, not %zu", MOST_SPANS, count);
    for (size_t i = 0; i < count; i++)
        if (!rows_fit(spans[i].offset, spans[i].bytes, 1, 0, limit))
            return fail(COVEY_OUT_OF_BOUNDS,
                        "span %zu, %" PRIu64 " bytes at %" PRIu64
                        ", lies outside the buffer of %" PRIu64 " bytes",
                        i, spans[i].bytes, spans[i].offset, limit);
    covey_span *sorted = malloc((count + 1) * sizeof *sorted);
    if (!sorted)
        return fail_no_memory();
    for (size_t i = 0; i < count; i++)
        sorted[i] = spans[i];
    qsort(sorted, count, sizeof *sorted, span_compare);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        covey_span *last = kept ? &sorted[kept - 1] : NULL;
        uint64_t end = sorted[i].offset + sorted[i].bytes;
        if (!last || sorted[i].offset > last->offset + last->bytes)
            sorted[kept++] = sorted[i];
        else if (end > last->offset + last->bytes)
            last->bytes = end - last->offset;
    }
    *set = (span_set){sorted, kept};
    return COVEY_OK;
}

/* Where the last span that starts by `offset` ends; 0 if there is none. */
static uint64_t covered_until(const span_set *set, uint64_t offset)
{
    size_t low = PARTITION_POINT(i, set->count, set->spans[i].offset <= offset);
    return low ? set->spans[low - 1].offset + set->spans[low - 1].bytes : 0;
}

covey_status spans_check(const span_set *set, uint64_t offset, uint64_t bytes, uint64_t rows,
                         uint64_t stride)
{
    for (uint64_t row = 0; row < rows && bytes;) {
        uint64_t start = offset + row * stride, end = covered_until(set, start);
        if (end < start + bytes)
            return fail(COVEY_OUT_OF_BOUNDS,
                        "%" PRIu64 " bytes at %" PRIu64 " lie outside the grant", bytes, start);
        row += stride ? (end - start - bytes) / stride + 1 : rows;
    }
    return COVEY_OK;
}

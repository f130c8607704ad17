/* The bytes that a grant covers. */
#pragma once

#include <covey/transport.h>

#define MOST_SPANS ((size_t)1 << 20)

/* Sorted, with gaps between. */
typedef struct {
    covey_span *spans;
    size_t count;
} span_set;

/* Checks `spans` against a buffer of `limit` bytes, then sorts and merges a copy. */
covey_status spans_make(const covey_span *spans, size_t count, uint64_t limit, span_set *set);

/* Fails unless `rows` runs of `bytes`, `stride` apart from `offset`, are all covered. */
covey_status spans_check(const span_set *set, uint64_t offset, uint64_t bytes, uint64_t rows,
                         uint64_t stride);

/* Whether those runs end within `limit` bytes. `rows` is not 0. */
static inline bool rows_fit(uint64_t offset, uint64_t bytes, uint64_t rows, uint64_t stride,
                            uint64_t limit)
{
    uint64_t end;
    return !__builtin_mul_overflow(rows - 1, stride, &end) &&
           !__builtin_add_overflow(end, offset, &end) &&
           !__builtin_add_overflow(end, bytes, &end) && end <= limit;
}

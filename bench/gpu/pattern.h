/* Bytes that differ at every place and for every seed, for any kind of memory. */
#pragma once

#include <covey/status.h>

/* `bytes` is a multiple of 8. */
covey_status pattern_fill(void *data, uint64_t bytes, uint64_t seed);

/* Whether `data` holds the pattern from its byte `offset` on. */
covey_status pattern_check(const void *data, uint64_t bytes, uint64_t seed, uint64_t offset);

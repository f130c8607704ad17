#pragma once

#include <stddef.h>
#include <stdint.h>

/*
 * Copies some rows of a transfer of `total` bytes, bypassing the cache if that is large. memcpy()
 * cannot decide this, because it sees only one row.
 */
void bulk_copy(char *to, size_t to_stride, const char *from, size_t from_stride, size_t bytes,
               size_t rows, uint64_t total);

/* Call after bulk_copy(): stores that bypass the cache may otherwise follow later stores. */
void bulk_copy_end(void);

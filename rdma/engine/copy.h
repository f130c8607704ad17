#pragma once

#include <stddef.h>
#include <stdint.h>

/*
 * Copies some rows of a transfer of `total` bytes. memcpy() sees only one row, so it would
 * drag a transfer that is far larger than the cache through it.
 */
void bulk_copy(char *to, size_t to_stride, const char *from, size_t from_stride, size_t bytes,
               size_t rows, uint64_t total);

/* Orders this thread's copies before its later stores. */
void bulk_copy_end(void);

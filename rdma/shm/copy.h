#pragma once

#include <stddef.h>
#include <stdint.h>

/*
 * Copies one stretch of a transfer of `total` bytes. memcpy() sees only the stretch, so it would
 * drag a transfer that is far larger than the cache through it.
 */
void bulk_copy(void *to, const void *from, size_t bytes, uint64_t total);

/* Orders this thread's copies before its later stores. */
void bulk_copy_end(void);

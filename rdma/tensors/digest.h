/* The digest of sweep.h, for bytes in host memory. rdma/gpu/kernels.h defines its terms. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* `position` is the place of the first byte in its whole tensor. */
uint64_t bytes_digest(const void *data, size_t bytes, uint64_t position);

typedef struct {
    uint8_t *to; /* NULL copies nothing */
    const uint8_t *from;
    size_t bytes;
    uint64_t position;
    const uint8_t *ahead; /* as many bytes are fetched into the cache from here, meanwhile */
    bool streams;         /* the stores may bypass the cache: call bulk_copy_end() after the last */
} digested_copy;

/* Reads each byte once, so the digest is of what was stored even if `from` is changing. */
uint64_t bytes_copy_and_digest(digested_copy copy);

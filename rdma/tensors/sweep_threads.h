/* Sharing the chunks of a sweep or a patch among threads. */
#pragma once

#include <stdint.h>

typedef void chunks_fn(const void *arg, uint64_t first, uint64_t end);

/*
 * Calls `run` for ranges that cover `count` chunks of `bytes` in all, and returns when all are
 * done. The calling thread takes part. Much work is shared by up to COVEY_COPY_THREADS threads.
 */
void chunks_share(uint64_t count, uint64_t bytes, chunks_fn *run, const void *arg);

/* A sweep's chunks, on the CPU. */
#pragma once

#include "rdma/gpu/walk.h"

/*
 * Does the chunks from `first` to before `end`, while other threads may do others. With `streams`,
 * it stores past the cache.
 */
void chunks_sweep(const sweep_job *job, uint64_t first, uint64_t end, bool streams);

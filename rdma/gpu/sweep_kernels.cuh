/*
 * The kernels of sweeps and patches, a part of kernels.cu. A block of threads sweeps one chunk, and
 * then, if the walk records, each thread encodes the changes of 64 words.
 */
#pragma once

#include "rdma/gpu/sweep_values.cuh"

namespace
{

/* How many blocks share a multiprocessor. More would have too few registers, and spill them. */
constexpr unsigned RESIDENT_BLOCKS = 7;

/* Combines the values of the lanes up to this one. */
template <typename Combine> __device__ unsigned warp_scan(unsigned value, Combine combine)
{
    for (unsigned distance = 1; distance < KERNEL_WARP; distance *= 2) {
        unsigned earlier = __shfl_up_sync(~0U, value, distance);
        value = threadIdx.x % KERNEL_WARP >= distance ? combine(value, earlier) : value;
    }
    return value;
}

/* Combines those of the threads before this one, from 0, and leaves each warp's in `by_warp`. */
template <typename Combine>
__device__ unsigned block_scan(unsigned value, unsigned *by_warp, Combine combine)
{
    unsigned lane = threadIdx.x % KERNEL_WARP, warp = threadIdx.x / KERNEL_WARP;
    value = warp_scan(value, combine);
    if (lane == KERNEL_WARP - 1)
        by_warp[warp] = value;
    value = __shfl_up_sync(~0U, value, 1);
    value = lane ? value : 0;
    __syncthreads();
    for (unsigned i = 0; i < CHUNK_WARPS - 1; i++)
        value = i < warp ? combine(value, by_warp[i]) : value;
    return value;
}

/* Writes those of this thread's entries that fall in the window. `at` may start before it. */
__device__ void entries_write(chunk_changes *changes, unsigned at, unsigned cursor)
{
    auto put = [&](unsigned code, unsigned value) {
        if (at < WINDOW_BYTES)
            reinterpret_cast<uint16_t *>(changes->window)[at / 2] = uint16_t(code | value << 8);
        at += 2;
    };
    uint64_t highs = changes->masks[1][threadIdx.x];
    for (uint64_t left = changes->masks[0][threadIdx.x] | highs; left; left &= left - 1) {
        unsigned bit = __ffsll(left) - 1, word = threadIdx.x * 64 + bit, gap = word - cursor;
        unsigned value = reinterpret_cast<const uint16_t *>(changes->values)[word];
        if (gap >= ENTRY_GAPS) {
            put(ENTRY_SKIP, gap / ENTRY_GAPS - 1);
            gap %= ENTRY_GAPS;
        }
        put(gap, value);
        if (highs >> bit & 1)
            put(ENTRY_HIGH, value >> 8);
        cursor = word + 1;
    }
}

/* Logs what chunk_encode() of rdma/tensors/patch_chunk.c would, byte for byte. */
__device__ void chunk_record(const sweep_job &job, chunk_changes *changes, unsigned bytes)
{
    uint64_t highs = changes->masks[1][threadIdx.x], words = changes->masks[0][threadIdx.x] | highs;
    unsigned first_word = threadIdx.x * 64;
    unsigned cursor = block_scan(words ? first_word + 64 - __clzll(words) : 0, changes->ends,
                                 [](unsigned a, unsigned b) { return max(a, b); });
    /* Only a thread's first word can be far enough from the one before to need a skip. */
    bool skips = words && first_word + __ffsll(words) - 1 - cursor >= ENTRY_GAPS;
    unsigned at = block_scan(2 * (__popcll(words) + __popcll(highs) + skips), changes->lengths,
                             [](unsigned a, unsigned b) { return a + b; });
    unsigned length = 0;
    for (unsigned warp_length : changes->lengths)
        length += warp_length;
    length = min(length, bytes);
    if (threadIdx.x == 0) {
        auto used = reinterpret_cast<unsigned long long *>(job.log_used);
        changes->log_start = length ? atomicAdd(used, log_room(length)) : 0;
        job.records[blockIdx.x] = changes->log_start << RECORD_LENGTH_BITS | length;
    }
    for (unsigned done = 0; done < length; done += WINDOW_BYTES) {
        if (done)
            __syncthreads();
        if (length < bytes)
            entries_write(changes, at - done, cursor);
        __syncthreads();
        if (changes->log_start + log_room(length) > job.log_bytes)
            return;
        const uint4 *from =
            length < bytes ? changes->window : changes->values + done / VECTOR_BYTES;
        if (done + threadIdx.x * VECTOR_BYTES < length)
            reinterpret_cast<uint4 *>(job.log + changes->log_start + done)[threadIdx.x] =
                from[threadIdx.x];
    }
}

/* Ends with all the block's threads in step. */
__device__ __forceinline__ void chunk_sweep(const sweep_job &job, unsigned owner,
                                            chunk_changes *changes)
{
    __shared__ uint64_t warp_digests[CHUNK_WARPS];
    const box_walk &walk = job.walks[owner];
    uint64_t chunk = blockIdx.x - walk.first_chunk;
    uint64_t digest =
        sweep_values(walk, chunk * CHUNK_BYTES, walk_chunk_bytes(&walk, chunk), changes);
    for (unsigned distance = KERNEL_WARP / 2; distance; distance /= 2)
        digest += __shfl_down_sync(~0U, digest, distance);
    if (threadIdx.x % KERNEL_WARP == 0)
        warp_digests[threadIdx.x / KERNEL_WARP] = digest;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (unsigned i = 1; i < CHUNK_WARPS; i++)
            digest += warp_digests[i];
        atomicAdd(reinterpret_cast<unsigned long long *>(&job.digests[owner]), digest);
    }
}

} // namespace

/* A block to a chunk, for sweeps in which no walk records. */
extern "C" __global__ void __launch_bounds__(CHUNK_THREADS, RESIDENT_BLOCKS)
    covey_sweep(const sweep_job job)
{
    chunk_sweep(job, job.owners[blockIdx.x], nullptr);
}

/* The same for the others, with shared memory for the changes. */
extern "C" __global__ void __launch_bounds__(CHUNK_THREADS, RESIDENT_BLOCKS)
    covey_record(const sweep_job job)
{
    __shared__ chunk_changes changes;
    unsigned owner = job.owners[blockIdx.x];
    changes.masks[0][threadIdx.x] = changes.masks[1][threadIdx.x] = 0;
    __syncthreads();
    const box_walk &walk = job.walks[owner];
    bool records = walk.records;
    unsigned bytes = walk_chunk_bytes(&walk, blockIdx.x - walk.first_chunk);
    chunk_sweep(job, owner, records ? &changes : nullptr);
    if (records)
        chunk_record(job, &changes, bytes);
}

/* A warp to a chunk. A lane takes one vector of its changes at a time. */
extern "C" __global__ void __launch_bounds__(KERNEL_THREADS)
    covey_patch(const patch_chunk *__restrict__ chunks, unsigned count)
{
    unsigned index = blockIdx.x * (KERNEL_THREADS / KERNEL_WARP) + threadIdx.x / KERNEL_WARP;
    if (index >= count)
        return;
    patch_chunk chunk = chunks[index];
    unsigned bytes = walk_chunk_bytes(chunk.walk, chunk.chunk), passed = 0;
    auto set = [&](unsigned offset, uint8_t value) {
        if (offset < bytes) /* a peer's memory may change between the check and the copy */
            *walk_target_byte(chunk.walk, chunk.chunk * CHUNK_BYTES + offset) = value;
    };
    for (unsigned done = 0; done < chunk.length; done += KERNEL_WARP * VECTOR_BYTES) {
        unsigned at = done + threadIdx.x % KERNEL_WARP * VECTOR_BYTES, advance = 0;
        unsigned length = at < chunk.length ? min(chunk.length - at, VECTOR_BYTES) : 0;
        ulonglong2 vector = {};
        if (length)
            vector = __ldcg(reinterpret_cast<const ulonglong2 *>(chunk.changes + at));
        auto byte = [=](unsigned i) { return uint8_t((i < 8 ? vector.x : vector.y) >> i % 8 * 8); };
        if (chunk.length == bytes) {
            for (unsigned i = 0; i < length; i++)
                set(at + i, byte(i));
            continue;
        }
        for (unsigned i = 0; i < length; i += 2)
            advance += entry_advance(byte(i), byte(i + 1));
        unsigned through = warp_scan(advance, [](unsigned a, unsigned b) { return a + b; });
        for (unsigned i = 0, cursor = passed + through - advance; i < length; i += 2) {
            cursor += entry_advance(byte(i), byte(i + 1));
            if (byte(i) != ENTRY_SKIP)
                set(entry_offset(byte(i), cursor), byte(i + 1));
        }
        passed += __shfl_sync(~0U, through, KERNEL_WARP - 1);
    }
}

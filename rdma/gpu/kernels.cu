/* The kernels of the transport: they copy many segments, reduce, and do atomics. */
#include "rdma/gpu/kernels.h"

#include "rdma/gpu/reduce_element.h"
#include "rdma/gpu/sweep_kernels.cuh"

namespace
{

constexpr unsigned WARP = KERNEL_WARP;

/* How many loads a thread has in flight before its first store. */
constexpr unsigned DEPTH = 8;

/* The copy reads each byte once, and another process may have written it: skip the L1 cache. */
template <typename Word> __device__ Word load(const Word *from)
{
    return __ldcg(from);
}

template <typename Word, typename Read>
__device__ void store_words(Word *to, unsigned count, unsigned lane, Read read)
{
    for (unsigned first = lane; first < count; first += DEPTH * WARP) {
        Word words[DEPTH];
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++)
            if (first + i * WARP < count)
                words[i] = read(first + i * WARP);
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++)
            if (first + i * WARP < count)
                to[first + i * WARP] = words[i];
    }
}

__device__ void copy_bytes(char *to, const char *from, unsigned bytes, unsigned lane)
{
    for (unsigned i = lane; i < bytes; i += WARP)
        to[i] = load(from + i);
}

/* The two ends are equally far from a word boundary. */
template <typename Word>
__device__ void copy_words(char *to, const char *from, unsigned bytes, unsigned lane)
{
    unsigned head = min(unsigned(-uintptr_t(to) % sizeof(Word)), bytes);
    unsigned count = (bytes - head) / sizeof(Word);
    unsigned done = head + count * sizeof(Word);
    auto words = reinterpret_cast<const Word *>(from + head);
    store_words(reinterpret_cast<Word *>(to + head), count, lane,
                [=](unsigned i) { return load(words + i); });
    copy_bytes(to, from, head, lane);
    copy_bytes(to + done, from + done, bytes - done, lane);
}

/*
 * Makes each aligned word of `to` from two aligned words of `from`. The head and the tail are a
 * word longer than alignment needs, so that no load reaches outside the range.
 */
__device__ void copy_shifted(char *to, const char *from, unsigned bytes, unsigned lane)
{
    unsigned head = min(unsigned(-uintptr_t(to) % 4) + 4, bytes);
    unsigned count = max((bytes - head) / 4, 1U) - 1;
    unsigned done = head + count * 4;
    unsigned skew = uintptr_t(from + head) % 4;
    auto words = reinterpret_cast<const unsigned *>(from + head - skew);
    store_words(reinterpret_cast<unsigned *>(to + head), count, lane, [=](unsigned i) {
        return __funnelshift_r(load(words + i), load(words + i + 1), 8 * skew);
    });
    copy_bytes(to, from, head, lane);
    copy_bytes(to + done, from + done, bytes - done, lane);
}

__device__ void copy_range(char *to, const char *from, unsigned bytes, unsigned lane)
{
    uintptr_t difference = uintptr_t(to) ^ uintptr_t(from);
    if (difference % 16 == 0)
        copy_words<uint4>(to, from, bytes, lane);
    else if (difference % 4 == 0)
        copy_words<unsigned>(to, from, bytes, lane);
    else
        copy_shifted(to, from, bytes, lane);
}

struct row_ends {
    char *to;
    const char *from;
};

__device__ row_ends row_of(const kernel_segment &segment, unsigned row)
{
    kernel_page page = segment.pages ? segment.pages[row] : kernel_page{row, row};
    return {segment.to + page.to * segment.to_stride,
            segment.from + page.from * segment.from_stride};
}

struct tile_range {
    row_ends ends;
    unsigned bytes;
};

/* A tile of a segment whose rows are long. */
__device__ tile_range range_of(const kernel_segment &segment, unsigned tile)
{
    auto row_tiles = unsigned(kernel_row_tiles(segment.bytes));
    row_ends row = row_of(segment, tile / row_tiles);
    uint64_t offset = uint64_t(tile % row_tiles) * KERNEL_TILE_BYTES;
    return {{row.to + offset, row.from + offset},
            unsigned(min(segment.bytes - offset, uint64_t(KERNEL_TILE_BYTES)))};
}

/* Spreads the words of several short rows over the warp. */
template <typename Word>
__device__ void copy_rows(const kernel_segment &segment, unsigned first, unsigned rows,
                          unsigned lane)
{
    unsigned width = unsigned(segment.bytes) / sizeof(Word);
    for (unsigned i = lane; i < rows * width; i += WARP) {
        row_ends row = row_of(segment, first + i / width);
        reinterpret_cast<Word *>(row.to)[i % width] =
            load(reinterpret_cast<const Word *>(row.from) + i % width);
    }
}

__device__ void copy_tile(const kernel_segment &segment, unsigned tile, unsigned lane)
{
    if (segment.bytes > KERNEL_SHORT_ROW) {
        tile_range range = range_of(segment, tile);
        copy_range(range.ends.to, range.ends.from, range.bytes, lane);
        return;
    }
    unsigned first = tile * KERNEL_SHORT_ROWS;
    unsigned rows = min(segment.rows - first, unsigned(KERNEL_SHORT_ROWS));
    uint64_t bits = uintptr_t(segment.to) | uintptr_t(segment.from) | segment.bytes |
                    segment.to_stride | segment.from_stride;
    if (bits % 16 == 0)
        copy_rows<uint4>(segment, first, rows, lane);
    else if (bits % 4 == 0)
        copy_rows<unsigned>(segment, first, rows, lane);
    else
        copy_rows<char>(segment, first, rows, lane);
}

/* The last segment that starts at or before `tile`. The warp narrows the range 32 times a step. */
__device__ unsigned find_segment(const kernel_segment *segments, unsigned count, unsigned tile,
                                 unsigned lane)
{
    unsigned first = 0;
    while (count > 1) {
        unsigned step = (count + WARP - 1) / WARP;
        bool before = lane * step < count && segments[first + lane * step].first_tile <= tile;
        unsigned skipped = (__popc(__ballot_sync(~0U, before)) - 1) * step;
        first += skipped;
        count = min(step, count - skipped);
    }
    return first;
}

} // namespace

/* A warp to a tile. */
extern "C" __global__ void __launch_bounds__(KERNEL_THREADS)
    covey_copy(const kernel_segment *__restrict__ segments, unsigned count, unsigned tiles)
{
    unsigned tile = blockIdx.x * (KERNEL_THREADS / WARP) + threadIdx.x / WARP;
    unsigned lane = threadIdx.x % WARP;
    if (tile >= tiles)
        return;
    unsigned index = count == tiles ? tile : find_segment(segments, count, tile, lane);
    kernel_segment segment = segments[index];
    copy_tile(segment, tile - segment.first_tile, lane);
}

extern "C" __global__ void __launch_bounds__(KERNEL_THREADS) covey_reduce(reduce_job job)
{
    uint64_t threads = uint64_t(gridDim.x) * KERNEL_THREADS;
    for (uint64_t at = blockIdx.x * KERNEL_THREADS + threadIdx.x; at < job.count; at += threads)
        reduce_element(&job, at);
}

extern "C" __global__ void covey_atomic(kernel_atomic atomic)
{
    auto word = reinterpret_cast<unsigned long long *>(atomic.word);
    *atomic.previous = atomic.swap ? atomicCAS_system(word, atomic.expected, atomic.operand)
                                   : atomicAdd_system(word, atomic.operand);
}

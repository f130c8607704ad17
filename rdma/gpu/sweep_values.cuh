/*
 * How a block of threads reads, converts, digests, compares and stores one chunk, by
 * sweep_values(). If the walk records, the threads leave the new values in shared memory, with a
 * bit for each byte that changed, for sweep_kernels.cuh to encode.
 */
#pragma once

#include "rdma/gpu/cast_element.h"
#include "rdma/gpu/walk.h"

#include <cuda_fp16.h>
#include <type_traits>

namespace
{

constexpr unsigned CHUNK_WARPS = CHUNK_THREADS / KERNEL_WARP;
constexpr unsigned VECTOR_BYTES = sizeof(uint4);
constexpr unsigned CHUNK_VECTORS = CHUNK_BYTES / VECTOR_BYTES;

/* Entries go to the host through a window of this size, in whole vectors, which PCIe favours. */
constexpr unsigned WINDOW_BYTES = CHUNK_THREADS * VECTOR_BYTES;

static_assert(CHUNK_BYTES == CHUNK_THREADS * 64 * 2, "each thread encodes 64 words");
static_assert(LOG_ALIGNMENT == VECTOR_BYTES, "the log is read and written in vectors");

struct chunk_changes {
    uint4 values[CHUNK_VECTORS];
    uint4 window[WINDOW_BYTES / VECTOR_BYTES];
    uint64_t masks[2][CHUNK_THREADS]; /* a bit for each word: its low byte changed; its high byte */
    unsigned ends[CHUNK_WARPS], lengths[CHUNK_WARPS];
    uint64_t log_start;
};

/* ---- Any walk, an element at a time ---- */

__device__ uint64_t element_load(const uint8_t *from, unsigned size)
{
    bool aligned = (uintptr_t(from) & (size - 1)) == 0;
    if (aligned && size == 2)
        return *reinterpret_cast<const uint16_t *>(from);
    if (aligned && size == 4)
        return *reinterpret_cast<const uint32_t *>(from);
    if (aligned && size == 8)
        return *reinterpret_cast<const uint64_t *>(from);
    uint64_t bits = 0;
#pragma unroll 1
    for (unsigned i = 0; i < size; i++)
        bits |= uint64_t(from[i]) << 8 * i;
    return bits;
}

__device__ void element_store(uint8_t *to, unsigned size, uint64_t bits)
{
    bool aligned = (uintptr_t(to) & (size - 1)) == 0;
    if (aligned && size == 2)
        *reinterpret_cast<uint16_t *>(to) = uint16_t(bits);
    else if (aligned && size == 4)
        *reinterpret_cast<uint32_t *>(to) = uint32_t(bits);
    else if (aligned && size == 8)
        *reinterpret_cast<uint64_t *>(to) = bits;
    else
#pragma unroll 1
        for (unsigned i = 0; i < size; i++)
            to[i] = uint8_t(bits >> 8 * i);
}

/* Returns this thread's share of the digest. `changes` is null unless the walk records. */
__device__ uint64_t sweep_elements(const box_walk &walk, uint64_t first, unsigned bytes,
                                   chunk_changes *changes)
{
    unsigned size = 1U << walk.to_shift;
    uint64_t digest = 0;
#pragma unroll 1
    for (unsigned at = threadIdx.x * size; at < bytes; at += CHUNK_THREADS * size) {
        uint64_t row = walk.step_count ? (first + at) / walk.row_bytes : 0;
        walk_place place = walk_element_place(&walk, row, first + at - row * walk.row_bytes);
        uint64_t bits = element_load(walk.from + place.from, 1U << walk.from_shift);
        if (walk.from_dtype != walk.to_dtype)
            bits = cast_element(walk.from_dtype, walk.to_dtype, bits);
        digest += digest_term(uint32_t(bits), walk.position + place.position);
        if (size == 8)
            digest += digest_term(uint32_t(bits >> 32), walk.position + place.position + 4);
        if (changes) {
            element_store(reinterpret_cast<uint8_t *>(changes->values) + at, size, bits);
            uint64_t changed = bits ^ element_load(walk.to + place.to, size);
            for (unsigned byte = at; changed; byte++, changed >>= 8)
                if (changed & 0xff)
                    atomicOr(reinterpret_cast<unsigned *>(changes->masks[byte % 2]) + byte / 64,
                             1U << byte / 2 % 32);
        }
        if (walk.to)
            element_store(walk.to + place.to, size, bits);
    }
    return digest;
}

/* ---- Aligned rows of the usual types, 16 converted bytes at a time ---- */

struct word_key_table {
    alignas(VECTOR_BYTES) uint32_t keys[DIGEST_PAGE_WORDS] = {};

    constexpr word_key_table()
    {
        for (uint32_t i = 0; i < DIGEST_PAGE_WORDS; i++)
            keys[i] = digest_word_key(i);
    }
};

__device__ const word_key_table word_keys;

/* Of a vector that lies so many whole pages after `position`. */
__device__ uint64_t vector_digest(uint4 words, uint64_t position, unsigned pages = 0)
{
    uint4 keys = __ldg(reinterpret_cast<const uint4 *>(word_keys.keys) +
                       position % DIGEST_PAGE_BYTES / VECTOR_BYTES);
    return (uint64_t(words.x) * keys.x + uint64_t(words.y) * keys.y + uint64_t(words.z) * keys.z +
            uint64_t(words.w) * keys.w) *
           digest_page_key(position / DIGEST_PAGE_BYTES + pages);
}

/* cast_element(), but the GPU's own instructions convert the numbers of F16. */
template <covey_dtype From, covey_dtype To> __device__ uint32_t cast_quickly(uint32_t bits)
{
    uint32_t f32 = f32_widen(From, bits);
    if constexpr (From == COVEY_F16)
        f32 = (bits & 0x7fff) > 0x7c00
                  ? (bits & 0x8000) << 16 | F32_INFINITY | F32_QUIET | bits << 13
                  : __float_as_uint(__half2float(__ushort_as_half(uint16_t(bits))));
    if constexpr (To == COVEY_F16)
        return (f32 & ~F32_SIGN) > F32_INFINITY
                   ? (f32 >> 16 & 0x8000) | 0x7e00 | (f32 >> 13 & 0x3ff)
                   : __half_as_ushort(__float2half_rn(__uint_as_float(f32)));
    else
        return f32_narrow(From, To, f32);
}

/* The source of one vector. Types that are equal are given as COVEY_U8. */
template <covey_dtype From, covey_dtype To> struct source_vector {
    static constexpr unsigned FROM_SIZE = From == COVEY_F32 ? 4 : 2,
                              TO_SIZE = To == COVEY_F32 ? 4 : 2;
    static constexpr unsigned WORDS = 4 * FROM_SIZE / TO_SIZE;
    uint32_t words[WORDS];

    /* Two loads that are side by side share the cache's sectors, so these do not skip the L1. */
    __device__ void load(const uint8_t *from, unsigned vector)
    {
        using part = std::conditional_t<WORDS == 2, uint2, uint4>;
        constexpr unsigned PARTS = sizeof words / sizeof(part);
        part parts[PARTS];
        for (unsigned i = 0; i < PARTS; i++)
            parts[i] = __ldca(reinterpret_cast<const part *>(from) + vector * PARTS + i);
        memcpy(words, parts, sizeof words);
    }

    __device__ uint32_t element(unsigned i) const
    {
        return cast_quickly<From, To>(FROM_SIZE == 4 ? words[i]
                                                     : words[i / 2] >> i % 2 * 16 & 0xffff);
    }

    __device__ uint32_t word(unsigned i) const
    {
        if constexpr (From == To)
            return words[i];
        else if constexpr (TO_SIZE == 4)
            return element(i);
        else
            return element(2 * i) | element(2 * i + 1) << 16;
    }

    __device__ uint4 converted() const
    {
        return {word(0), word(1), word(2), word(3)};
    }
};

/* A bit for each of eight bytes that is not zero. */
__device__ uint8_t nonzero_bytes(uint32_t first, uint32_t second)
{
    auto top_bits = [](uint32_t bytes) {
        return (((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes) & 0x80808080;
    };
    /* The product has all eight bits in its top byte. */
    return uint8_t((top_bits(first) >> 4 | top_bits(second)) * 0x00204081 >> 24);
}

/* Returns whether anything changed. */
__device__ bool vector_compare(chunk_changes *changes, unsigned vector, uint4 fresh, uint4 old)
{
    uint4 flips = {fresh.x ^ old.x, fresh.y ^ old.y, fresh.z ^ old.z, fresh.w ^ old.w};
    changes->values[vector] = fresh;
    for (unsigned half = 0; half < 2; half++) {
        unsigned pick = half ? 0x7531 : 0x6420;
        reinterpret_cast<uint8_t *>(changes->masks[half])[vector] =
            nonzero_bytes(__byte_perm(flips.x, flips.y, pick), __byte_perm(flips.z, flips.w, pick));
    }
    return flips.x | flips.y | flips.z | flips.w;
}

/*
 * A *slab* is a run of a chunk's vectors whose rows are evenly spaced. Most chunks are one slab.
 * Within it, a vector is found without a division.
 */
struct vector_slab {
    walk_place start;
    walk_place gap; /* from the end of a row to the start of the next */
    unsigned first, count;
    unsigned column, reciprocal; /* as if no row were longer than a chunk */

    /* It starts at vector `done` of the chunk at `chunk_offset`. */
    __device__ vector_slab(const box_walk &walk, uint64_t chunk_offset, unsigned done,
                           unsigned chunk_vectors)
        : start{}, gap{}, first(done), count(chunk_vectors - done), column(0), reciprocal(0)
    {
        uint64_t offset = chunk_offset + done * VECTOR_BYTES, row = 0;
        if (walk.step_count) {
            const walk_step &step = walk.steps[walk.step_count - 1];
            row = offset / walk.row_bytes;
            offset -= row * walk.row_bytes;
            gap = {step.stride.from - (walk.row_bytes >> walk.to_shift << walk.from_shift),
                   step.stride.to - walk.row_bytes, step.stride.position - walk.row_bytes};
            unsigned width = capped_vectors(walk.row_bytes);
            column = width - capped_vectors(walk.row_bytes - offset);
            reciprocal = (1U << RECIPROCAL_BITS) / width + 1;
            if (walk.step_count > 1)
                count = min(count, capped_vectors((step.count - row % step.count) * walk.row_bytes -
                                                  offset));
        }
        start = walk_element_place(&walk, row, offset);
    }

    __device__ unsigned rows_before(unsigned vector) const
    {
        return (column + vector) * reciprocal >> RECIPROCAL_BITS;
    }

  private:
    /* Enough for an exact quotient of less than two chunks by at most one. */
    static constexpr unsigned RECIPROCAL_BITS = 21;
    static_assert(2 * CHUNK_VECTORS * CHUNK_VECTORS == 1U << RECIPROCAL_BITS);

    __device__ static unsigned capped_vectors(uint64_t bytes)
    {
        return unsigned(min(bytes, uint64_t(CHUNK_BYTES))) / VECTOR_BYTES;
    }
};

template <covey_dtype From, covey_dtype To>
__device__ uint64_t sweep_slab(const box_walk &walk, const vector_slab &slab,
                               chunk_changes *changes)
{
    using source = source_vector<From, To>;
    constexpr unsigned DEPTH = 2; /* vectors in flight */
    auto from = walk.from + slab.start.from;
    auto to = walk.to ? walk.to + slab.start.to : nullptr;
    auto target = [&](unsigned vector) {
        return reinterpret_cast<uint4 *>(to + slab.rows_before(vector) * slab.gap.to) + vector;
    };
    uint64_t position = walk.position + slab.start.position, digest = 0;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < slab.count; first += DEPTH * CHUNK_THREADS) {
        source sources[DEPTH];
        uint4 olds[DEPTH];
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            /* Past the end it loads the last vector again, which costs less than a branch. */
            unsigned vector = min(first + i * CHUNK_THREADS, slab.count - 1);
            sources[i].load(from + slab.rows_before(vector) * slab.gap.from, vector);
            if (changes)
                olds[i] = __ldcg(target(vector));
        }
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            unsigned vector = first + i * CHUNK_THREADS;
            if (i && vector >= slab.count)
                break;
            uint4 fresh = sources[i].converted();
            digest += vector_digest(fresh, position + slab.rows_before(vector) * slab.gap.position +
                                               vector * VECTOR_BYTES);
            if (changes ? vector_compare(changes, slab.first + vector, fresh, olds[i])
                        : to != nullptr)
                __stcg(target(vector), fresh);
        }
    }
    return digest;
}

/*
 * sweep_slab() for a whole chunk inside one row, as nearly all of a model's are. Every address is
 * then a constant away from the thread's first, which saves many instructions.
 */
template <covey_dtype From, covey_dtype To, bool Records>
__device__ uint64_t sweep_contiguous(const box_walk &walk, walk_place start, chunk_changes *changes)
{
    using source = source_vector<From, To>;
    constexpr unsigned EACH = CHUNK_VECTORS / CHUNK_THREADS, STRIDE = CHUNK_THREADS * VECTOR_BYTES;
    constexpr unsigned DEPTH = Records && From != To ? 2 : 4; /* vectors in flight */
    auto from = walk.from + start.from + threadIdx.x * sizeof(source);
    auto to = reinterpret_cast<uint4 *>(walk.to + start.to) + threadIdx.x;
    bool stores = walk.to;
    uint64_t position = walk.position + start.position + threadIdx.x * VECTOR_BYTES, digest = 0;
#pragma unroll
    for (unsigned first = 0; first < EACH; first += DEPTH) {
        source sources[DEPTH];
        uint4 olds[DEPTH];
#pragma unroll
        for (unsigned i = first; i < first + DEPTH; i++) {
            sources[i % DEPTH].load(from, i * CHUNK_THREADS);
            if (Records)
                olds[i % DEPTH] = __ldcg(to + i * CHUNK_THREADS);
        }
#pragma unroll
        for (unsigned i = first; i < first + DEPTH; i++) {
            uint4 fresh = sources[i % DEPTH].converted();
            digest += vector_digest(fresh, position + i * STRIDE % DIGEST_PAGE_BYTES,
                                    i * STRIDE / DIGEST_PAGE_BYTES);
            if (Records ? vector_compare(changes, threadIdx.x + i * CHUNK_THREADS, fresh,
                                         olds[i % DEPTH])
                        : stores)
                __stcg(to + i * CHUNK_THREADS, fresh);
        }
    }
    return digest;
}

__device__ bool is_usual(covey_dtype dtype)
{
    return dtype == COVEY_F32 || dtype == COVEY_BF16 || dtype == COVEY_F16;
}

__device__ __forceinline__ uint64_t sweep_values(const box_walk &walk, uint64_t first,
                                                 unsigned bytes, chunk_changes *changes)
{
    covey_dtype from = walk.from_dtype, to = walk.to_dtype;
    if (!walk.in_vectors || bytes % VECTOR_BYTES ||
        (from != to && !(is_usual(from) && is_usual(to))))
        return sweep_elements(walk, first, bytes, changes);
    uint64_t row = walk.step_count ? first / walk.row_bytes : 0,
             column = first - row * walk.row_bytes;
    if (column + CHUNK_BYTES <= walk.row_bytes) {
        walk_place start = walk_element_place(&walk, row, column);
        if (from == to)
            return changes ? sweep_contiguous<COVEY_U8, COVEY_U8, true>(walk, start, changes)
                           : sweep_contiguous<COVEY_U8, COVEY_U8, false>(walk, start, changes);
        if (from == COVEY_F32 && to == COVEY_BF16)
            return changes ? sweep_contiguous<COVEY_F32, COVEY_BF16, true>(walk, start, changes)
                           : sweep_contiguous<COVEY_F32, COVEY_BF16, false>(walk, start, changes);
    }
    uint64_t digest = 0;
    for (unsigned done = 0; done < bytes / VECTOR_BYTES;) {
        vector_slab slab(walk, first, done, bytes / VECTOR_BYTES);
        done += slab.count;
        if (from == to)
            digest += sweep_slab<COVEY_U8, COVEY_U8>(walk, slab, changes);
        else if (from == COVEY_F32)
            digest += to == COVEY_BF16 ? sweep_slab<COVEY_F32, COVEY_BF16>(walk, slab, changes)
                                       : sweep_slab<COVEY_F32, COVEY_F16>(walk, slab, changes);
        else if (from == COVEY_BF16)
            digest += to == COVEY_F32 ? sweep_slab<COVEY_BF16, COVEY_F32>(walk, slab, changes)
                                      : sweep_slab<COVEY_BF16, COVEY_F16>(walk, slab, changes);
        else
            digest += to == COVEY_F32 ? sweep_slab<COVEY_F16, COVEY_F32>(walk, slab, changes)
                                      : sweep_slab<COVEY_F16, COVEY_BF16>(walk, slab, changes);
    }
    return digest;
}

} // namespace

/* What the host and the kernels of kernels.cu agree on. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define KERNEL_THREADS 256
#define KERNEL_WARP 32

/* What one warp copies at a time: a part of a long row, or as many short rows as fit. */
#define KERNEL_TILE_BYTES 4096

typedef struct {
    uint32_t to, from;
} kernel_page;

/* `rows` rows of `bytes` each; neither is 0. */
typedef struct {
    char *to;
    const char *from;
    uint64_t bytes;
    uint64_t to_stride, from_stride;
    const kernel_page *pages; /* each row's number at both ends; NULL for 0, 1, 2... */
    uint32_t rows;
    uint32_t first_tile; /* the number of tiles in the segments before this one */
} kernel_segment;

#ifdef __CUDACC__
#define KERNEL_SHARED __host__ __device__ static constexpr
#define KERNEL_INLINE __device__ static __forceinline__
#else
#define KERNEL_SHARED static inline
#define KERNEL_INLINE static inline __attribute__((always_inline))
#endif

/* Rows of this size or less go several to a tile, and are copied side by side. */
#define KERNEL_SHORT_ROW 256
#define KERNEL_SHORT_ROWS (KERNEL_TILE_BYTES / KERNEL_SHORT_ROW)

KERNEL_SHARED uint64_t kernel_row_tiles(uint64_t bytes)
{
    return (bytes + KERNEL_TILE_BYTES - 1) / KERNEL_TILE_BYTES;
}

KERNEL_SHARED uint64_t kernel_tiles(uint64_t bytes, uint64_t rows)
{
    if (bytes <= KERNEL_SHORT_ROW)
        return (rows + KERNEL_SHORT_ROWS - 1) / KERNEL_SHORT_ROWS;
    return rows * kernel_row_tiles(bytes);
}

/*
 * The digest of rdma/tensors/sweep.h is a sum of terms, one for each 32-bit word: the word, times
 * a key for its place in its page, times a key for the page. Both keys are odd, so a change to any
 * one word changes the sum. A term is linear in the word's bytes, so those may be added one by one.
 */
#define DIGEST_PAGE_WORDS 1024
#define DIGEST_PAGE_BYTES 4096

KERNEL_SHARED uint32_t digest_word_key(uint32_t word_in_page)
{
    uint32_t key = (word_in_page + 1) * 0x9e3779b1U;
    key = (key ^ key >> 15) * 0x85ebca6bU;
    return (key ^ key >> 13) | 1;
}

KERNEL_SHARED uint64_t digest_page_key(uint64_t page)
{
    uint64_t key = (page + 1) * 0x9e3779b97f4a7c15U;
    key = (key ^ key >> 32) * 0xbf58476d1ce4e5b9U;
    return (key ^ key >> 32) | 1;
}

/* The term of a byte, or of a word whose position is a multiple of 4. */
KERNEL_SHARED uint64_t digest_term(uint32_t value, uint64_t position)
{
    uint64_t word = position / 4;
    return ((uint64_t)value << 8 * (position % 4)) * digest_word_key(word % DIGEST_PAGE_WORDS) *
           digest_page_key(word / DIGEST_PAGE_WORDS);
}

typedef struct {
    uint64_t *word;
    uint64_t *previous;
    uint64_t operand, expected;
    uint32_t swap; /* compare and swap, rather than add */
} kernel_atomic;

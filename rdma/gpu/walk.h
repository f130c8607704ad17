/*
 * What sweeps and patches (rdma/tensors/sweep.h and patch.h) hand to the CPU's loops and to the
 * GPU's kernels.
 *
 * A *walk* visits the elements of a box in row-major order. An *offset* in a walk counts the bytes
 * of the converted values in that order, so it does not depend on any strides. A *chunk* is the
 * unit of work: CHUNK_BYTES of a walk, or what is left at its end.
 */
#pragma once

#include "rdma/gpu/kernels.h"

#include <covey/layout.h>

#define CHUNK_BYTES 16384
#define CHUNK_THREADS 128

/* Distances in bytes: in the source, in the target, and in the whole converted tensor. */
typedef struct {
    uint64_t from, to, position;
} walk_place;

typedef struct {
    uint64_t count;
    walk_place stride;
} walk_step;

/* Types that are smaller than a byte are walked as bytes. */
typedef struct {
    const uint8_t *from;
    uint8_t *to; /* may be NULL */
    uint64_t position, bytes;

    /* A row's elements are adjacent in the whole tensor, and these strides apart in memory. */
    uint64_t row_bytes, from_stride, to_stride;

    uint32_t first_chunk;         /* the number of chunks in the sweep's earlier walks */
    uint8_t from_dtype, to_dtype; /* covey_dtype */
    uint8_t from_shift, to_shift; /* an element has 1 << shift bytes */
    bool records;                 /* log the changes */
    bool in_vectors;              /* rows are contiguous, and start at multiples of 16 bytes */
    uint8_t step_count;           /* if 0, there is one row, and steps[0] is zero */
    walk_step steps[COVEY_MAX_DIMS - 1]; /* from row to row, outermost first */
} box_walk;

KERNEL_INLINE uint64_t walk_chunk_count(const box_walk *walk)
{
    return (walk->bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
}

KERNEL_INLINE uint32_t walk_chunk_bytes(const box_walk *walk, uint64_t chunk)
{
    uint64_t left = walk->bytes - chunk * CHUNK_BYTES;
    return left < CHUNK_BYTES ? (uint32_t)left : CHUNK_BYTES;
}

KERNEL_INLINE void place_advance(walk_place *place, walk_place stride, uint64_t count)
{
    place->from += count * stride.from;
    place->to += count * stride.to;
    place->position += count * stride.position;
}

KERNEL_INLINE walk_place walk_row_place(const box_walk *walk, uint64_t row)
{
    walk_place place = {0, 0, 0};
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int i = walk->step_count - 1; i > 0; i--) {
        place_advance(&place, walk->steps[i].stride, row % walk->steps[i].count);
        row /= walk->steps[i].count;
    }
    place_advance(&place, walk->steps[0].stride, row);
    return place;
}

/* Of the element that holds byte `column` of a row. */
KERNEL_INLINE walk_place walk_element_place(const box_walk *walk, uint64_t row, uint64_t column)
{
    walk_place place = walk_row_place(walk, row);
    walk_place stride = {walk->from_stride, walk->to_stride, (uint64_t)1 << walk->to_shift};
    place_advance(&place, stride, column >> walk->to_shift);
    return place;
}

/* Where the target holds the byte at `offset`. */
KERNEL_INLINE uint8_t *walk_target_byte(const box_walk *walk, uint64_t offset)
{
    uint64_t row = walk->step_count ? offset / walk->row_bytes : 0;
    return walk->to + walk_element_place(walk, row, offset - row * walk->row_bytes).to +
           (offset & ((1U << walk->to_shift) - 1));
}

/* ---- A chunk's changes, as rdma/tensors/patch.h describes them ---- */

#define ENTRY_GAPS 254 /* the codes below this are gaps */
#define ENTRY_HIGH 254
#define ENTRY_SKIP 255

/* How many words an entry moves the cursor. */
KERNEL_INLINE uint32_t entry_advance(uint8_t code, uint8_t value)
{
    return (code < ENTRY_GAPS) * (code + 1U) + (code == ENTRY_SKIP) * (value + 1U) * ENTRY_GAPS;
}

/* The byte of the chunk that an entry sets, given the cursor after it. */
KERNEL_INLINE uint32_t entry_offset(uint8_t code, uint32_t cursor)
{
    return 2 * (cursor - 1) + (code == ENTRY_HIGH);
}

/* In a log, each chunk's changes start at a multiple of this. */
#define LOG_ALIGNMENT 16

KERNEL_INLINE uint64_t log_room(uint64_t bytes)
{
    return (bytes + LOG_ALIGNMENT - 1) / LOG_ALIGNMENT * LOG_ALIGNMENT;
}

/* A chunk's *record* is where its changes start in the log, shifted by this, plus their length. */
#define RECORD_LENGTH_BITS 16

/* One device's share of a sweep. */
typedef struct {
    const box_walk *walks;
    const uint32_t *owners; /* the walk of each chunk */
    uint32_t chunk_count;
    uint64_t *log_used; /* starts at 0, and passes `log_bytes` if the log overflows */
    uint64_t *digests;  /* of each walk; they start at 0 */
    uint64_t *records;  /* in host memory: of each chunk of the walks that record */
    uint8_t *log;       /* in host memory; NULL if no walk records */
    uint64_t log_bytes;
} sweep_job;

/* One chunk of a patch, which has been checked. */
typedef struct {
    const box_walk *walk;
    const uint8_t *changes;
    uint64_t chunk;
    uint32_t length;
} patch_chunk;

/* Boxes of a tensor's elements, and the rows of bytes that they become in memory. */
#pragma once

#include <covey/plan.h>
#include <covey/tensors.h>

/* Only the tensor's own number of dimensions is used. */
typedef struct {
    int64_t start[COVEY_MAX_DIMS], shape[COVEY_MAX_DIMS];
} box;

/* The element at `start` lies at byte `offset`. Strides are in elements, and never implied. */
typedef struct {
    int64_t start[COVEY_MAX_DIMS], strides[COVEY_MAX_DIMS];
    uint64_t offset;
} placement;

/* A run of `bytes` at each end, repeated by `strides`, outermost first. */
typedef struct {
    uint64_t local, remote, bytes;
    size_t stride_count;
    covey_stride strides[COVEY_MAX_DIMS];
} row_pattern;

/* Checks a block and fills in `whole`. `extent` is from its first byte to past its last. */
covey_status block_check(covey_block *block, uint64_t *extent);

/* The rest take blocks that have been checked. */
box block_box(const covey_block *block);
uint64_t block_bytes(const covey_block *block);
placement block_placement(const covey_block *block, uint64_t offset);

/* The block's elements packed on their own, and in place in its whole tensor packed at `offset`. */
placement packed_alone(const covey_block *block);
placement packed_whole(const covey_block *block, uint64_t offset);

/* Fails, naming the tensor, unless the two are of one dtype and one whole shape. */
covey_status block_match(const covey_block *local, const covey_block *other, const char *where);

uint64_t box_elements(const box *area, uint32_t dims);

static inline uint64_t box_bytes(const box *area, uint32_t dims, covey_dtype dtype)
{
    return box_elements(area, dims) * covey_dtype_bits(dtype) / 8;
}

/* False if they share no element. */
bool box_intersect(const box *first, const box *second, uint32_t dims, box *shared);

/* Cuts what is left of `area` without `hole`, which lies inside it, into boxes. Returns how many.
 */
size_t box_remainder(box area, const box *hole, uint32_t dims, box parts[2 * COVEY_MAX_DIMS]);

/*
 * The fewest, longest rows that carry `area` of `block`'s tensor, which is not empty, between two
 * placements. They come in the order of `remote`. Fails if a row would start or end inside a byte.
 */
covey_status box_rows(const covey_block *block, const box *area, const placement *local,
                      const placement *remote, row_pattern *rows);

#define SHAPE_TEXT_BYTES 400

/* "[2, 3]", and "[0:2, 4:7]". Both return `text`. */
char *shape_text(const int64_t *shape, uint32_t dims, char text[SHAPE_TEXT_BYTES]);
char *box_text(const box *area, uint32_t dims, char text[SHAPE_TEXT_BYTES]);

#define NAME_TEXT_BYTES 256

/* A name from a file or a peer, safe for a terminal. It lasts until the end of the block. */
#define NAME_TEXT(name) name_text((name), (char[NAME_TEXT_BYTES]){0})
char *name_text(const char *name, char text[NAME_TEXT_BYTES]);

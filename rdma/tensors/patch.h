/*
 * A *patch* carries only what a sweep changed. It is a run of *sections*, each of which sets the
 * changed elements of one box. A patch that was made on one kind of device applies on any other.
 *
 * A section takes its box's bytes in row-major order, whatever the strides at either end, and cuts
 * them into *chunks* of 16 KiB, which are encoded and applied independently. It is made of:
 *
 *     position, dtype, dimensions
 *     start, length                  for each dimension, in the whole tensor's coordinates
 *     step, length, changes          for each chunk that changed
 *     0
 *
 * All but `changes` are varints, as in protobuf. `step` is 1 plus the number of unchanged chunks
 * just before this one. If `length` is the chunk's own, `changes` are all its bytes. If it is less,
 * they are *entries* of two bytes, a code and a value, which move a cursor over the chunk's 16-bit
 * words:
 *
 *     0 to 253    pass so many words, and set the low byte of the next to the value
 *     254         set the high byte of the word that was passed or set last
 *     255         pass 254 * (value + 1) words
 *
 * A training step mostly changes only the low byte of a BF16 weight, which then costs one entry.
 * Other types are treated as words too.
 */
#pragma once

#include "rdma/tensors/sweep.h"

/*
 * Whether the latest run logged every change. Its log, which is in host memory, holds about an
 * eighth of the bytes of the items that record. The next two functions need a true answer.
 */
bool patch_recorded(const sweep *pass);

/* The most that the item's section takes, at most 4 bytes too many; 0 if nothing changed. */
uint64_t patch_section_bound(const sweep *pass, size_t item);

/*
 * Writes the item's changes as a section for block `order[position]` of the receiver's set, whose
 * box contains the item's area. Returns its length.
 */
uint64_t patch_section_write(const sweep *pass, size_t item, uint32_t position, uint8_t *into);

/*
 * Applies any number of sections, which lie in host memory, and blocks until that is done. They may
 * come from a peer: what is malformed gives COVEY_CORRUPT, before anything has changed. Applying a
 * patch twice does no harm. Sections are applied in no particular order, so the patches of two
 * versions need a call each. It follows no CUDA stream.
 */
covey_status patch_apply(const covey_tensors *set, const uint8_t *bytes, uint64_t length);

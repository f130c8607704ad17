/* One chunk of a patch, on the CPU. patch.h describes the format. */
#pragma once

#include "rdma/gpu/walk.h"

/* chunk_encode() may write this much before it gives up on entries. */
#define CHUNK_ENTRY_ROOM (CHUNK_BYTES + 512)

/*
 * Writes the entries that turn `old` into `fresh`, and returns their length. It returns `bytes` if
 * they would be no shorter than `fresh` itself. Both are followed by zeros up to a multiple of
 * CHUNK_COMPARED_BYTES.
 */
#define CHUNK_COMPARED_BYTES 128
uint32_t chunk_encode(const uint8_t *fresh, const uint8_t *old, uint32_t bytes,
                      uint8_t entries[CHUNK_ENTRY_ROOM]);

/* Whether these are the changes of a chunk of so many bytes. */
bool chunk_is_sound(const uint8_t *changes, uint64_t length, uint32_t bytes);

void chunk_apply(const patch_chunk *chunk);

/* Copies `count` elements of 1 << `shift` bytes. */
void elements_copy(uint8_t *to, uint64_t to_stride, const uint8_t *from, uint64_t from_stride,
                   size_t count, unsigned shift);

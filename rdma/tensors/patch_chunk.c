#include "rdma/tensors/patch_chunk.h"

#include <string.h>
#include <sys/param.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* A bit for each of 64 words that differs. */
static uint64_t words_compare(const uint8_t *fresh, const uint8_t *old)
{
    uint64_t changed = 0;
#ifdef __SSE2__
    const __m128i *ours = (const __m128i *)fresh, *theirs = (const __m128i *)old;
#pragma GCC unroll 4
    for (int i = 0; i < 8; i += 2) {
        __m128i same = _mm_packs_epi16(
            _mm_cmpeq_epi16(_mm_loadu_si128(ours + i), _mm_loadu_si128(theirs + i)),
            _mm_cmpeq_epi16(_mm_loadu_si128(ours + i + 1), _mm_loadu_si128(theirs + i + 1)));
        changed |= (uint64_t)(_mm_movemask_epi8(same) ^ 0xffff) << 8 * i;
    }
#else
    for (int four = 0; four < 64; four += 4)
        if (memcmp(fresh + 2 * four, old + 2 * four, 8) != 0)
            for (int i = four; i < four + 4; i++)
                changed |= (uint64_t)(memcmp(fresh + 2 * i, old + 2 * i, 2) != 0) << i;
#endif
    return changed;
}

/* Writes the entry in any case, and keeps it if it is wanted: a branch would be hard to predict. */
static uint32_t entry_put(uint8_t *entry, bool wanted, uint32_t code, uint32_t value)
{
    entry[0] = (uint8_t)code;
    entry[1] = (uint8_t)value;
    return 2 * wanted;
}

uint32_t chunk_encode(const uint8_t *fresh, const uint8_t *old, uint32_t bytes,
                      uint8_t entries[CHUNK_ENTRY_ROOM])
{
    uint32_t length = 0, cursor = 0;
    for (uint32_t first = 0; first < bytes && length < bytes; first += CHUNK_COMPARED_BYTES) {
        for (uint64_t left = words_compare(fresh + first, old + first); left; left &= left - 1) {
            uint32_t word = first / 2 + (uint32_t)__builtin_ctzll(left), gap = word - cursor;
            uint8_t high = fresh[2 * word + 1];
            length +=
                entry_put(entries + length, gap >= ENTRY_GAPS, ENTRY_SKIP, gap / ENTRY_GAPS - 1);
            length += entry_put(entries + length, true, gap % ENTRY_GAPS, fresh[2 * word]);
            length += entry_put(entries + length, high != old[2 * word + 1], ENTRY_HIGH, high);
            cursor = word + 1;
        }
    }
    return MIN(length, bytes);
}

/* The sum of entry_advance() for at most 255 entries, in a form that compilers vectorise well. */
static inline uint32_t entries_advance(const uint8_t *entries, size_t count)
{
    uint16_t words = 0, skips = 0;
    for (size_t i = 0; i < count; i++) {
        uint16_t entry;
        memcpy(&entry, entries + 2 * i, sizeof entry);
        int16_t code = entry & 0xff;
        words += code < ENTRY_GAPS ? code + 1 : 0;
        skips += -(code == ENTRY_SKIP) & ((entry >> 8) + 1);
    }
    return words + skips * ENTRY_GAPS;
}

/* The cursor never moves back, so only the first and the last entry can reach outside the chunk. */
bool chunk_is_sound(const uint8_t *changes, uint64_t length, uint32_t bytes)
{
    if (length >= bytes)
        return length == bytes;
    if (!length || length % 2 || changes[0] == ENTRY_HIGH)
        return false;
    uint32_t cursor = 0, count = (uint32_t)length / 2, done = 0;
    for (; done + 32 <= count; done += 32)
        cursor += entries_advance(changes + 2 * done, 32);
    for (; done + 8 <= count; done += 8)
        cursor += entries_advance(changes + 2 * done, 8);
    cursor += entries_advance(changes + 2 * done, count - done);
    return entry_offset(changes[length - 2], cursor) < bytes;
}

static inline void strided_copy(uint8_t *to, uint64_t to_stride, const uint8_t *from,
                                uint64_t from_stride, size_t count, size_t size)
{
    for (size_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, size);
}

void elements_copy(uint8_t *to, uint64_t to_stride, const uint8_t *from, uint64_t from_stride,
                   size_t count, unsigned shift)
{
    if (to_stride == 1U << shift && from_stride == to_stride)
        memcpy(to, from, count << shift);
    else if (shift == 0)
        strided_copy(to, to_stride, from, from_stride, count, 1);
    else if (shift == 1)
        strided_copy(to, to_stride, from, from_stride, count, 2);
    else if (shift == 2)
        strided_copy(to, to_stride, from, from_stride, count, 4);
    else
        strided_copy(to, to_stride, from, from_stride, count, 8);
}

static void values_store(const box_walk *walk, uint64_t first, const uint8_t *values, size_t bytes)
{
    for (size_t done = 0, run; done < bytes; done += run) {
        run = MIN(bytes - done, walk->row_bytes - (first + done) % walk->row_bytes);
        elements_copy(walk_target_byte(walk, first + done), walk->to_stride, values + done,
                      1U << walk->to_shift, run >> walk->to_shift, walk->to_shift);
    }
}

void chunk_apply(const patch_chunk *chunk)
{
    const box_walk *walk = chunk->walk;
    uint64_t first = chunk->chunk * CHUNK_BYTES;
    uint32_t bytes = walk_chunk_bytes(walk, chunk->chunk), cursor = 0;
    if (chunk->length == bytes) {
        values_store(walk, first, chunk->changes, bytes);
        return;
    }
    /* The bytes of the chunk from `run_start` to `run_end` are adjacent in memory, at `run`. */
    uint64_t run_start = 0, run_end = 0;
    uint8_t *run = NULL;
    bool contiguous_rows = walk->to_stride == 1U << walk->to_shift;
    for (const uint8_t *entry = chunk->changes, *end = entry + chunk->length; entry < end;
         entry += 2) {
        uint8_t code = entry[0], value = entry[1];
        cursor += entry_advance(code, value);
        uint32_t offset = entry_offset(code, cursor);
        if (code == ENTRY_SKIP || offset >= bytes) /* a peer's memory may change after the check */
            continue;
        if (offset < run_start || offset >= run_end) {
            run = walk_target_byte(walk, first + offset);
            run_start = offset;
            run_end = offset +
                      (contiguous_rows ? walk->row_bytes - (first + offset) % walk->row_bytes : 1);
        }
        run[offset - run_start] = value;
    }
}

#include "rdma/tensors/sweep_host.h"

#include "rdma/engine/copy.h"
#include "rdma/tensors/cast.h"
#include "rdma/tensors/digest.h"
#include "rdma/tensors/patch_chunk.h"

#include <string.h>
#include <sys/param.h>

/* A *piece* is a part of a row that is short enough to stay in the first-level cache. */
#define PIECE_ELEMENTS 2048

/*
 * How far ahead the source is prefetched. The hardware's own prefetching stops at the end of a
 * page, and cannot follow the stride from row to row.
 */
#define LEAD_BYTES 8192

/* A shorter piece has too few whole cache lines to gain from stores that bypass the cache. */
#define STREAMED_PIECE_BYTES 512

typedef struct {
    walk_place place;
    size_t bytes;
} walk_piece;

typedef struct {
    _Alignas(64) uint8_t fresh[CHUNK_BYTES]; /* the converted values, at their offsets */
    uint8_t old[CHUNK_BYTES];
    uint8_t gathered[PIECE_ELEMENTS * sizeof(uint64_t)];
    uint8_t entries[CHUNK_ENTRY_ROOM];
} chunk_memory;

/* It ends with its row or its chunk, at the latest. */
static walk_piece piece_at(const box_walk *walk, uint64_t offset)
{
    uint64_t row = walk->step_count ? offset / walk->row_bytes : 0;
    uint64_t column = offset - row * walk->row_bytes;
    uint64_t most = (uint64_t)PIECE_ELEMENTS << walk->to_shift;
    return (walk_piece){
        walk_element_place(walk, row, column),
        MIN(walk->row_bytes - column, MIN(most, CHUNK_BYTES - offset % CHUNK_BYTES))};
}

/* The piece's converted values, side by side: in the source if they are so there, else in `fresh`.
 */
static const uint8_t *piece_values(const box_walk *walk, walk_piece piece, uint8_t *fresh,
                                   uint8_t *gathered)
{
    const uint8_t *values = walk->from + piece.place.from;
    size_t count = piece.bytes >> walk->to_shift, size = 1U << walk->from_shift;
    bool converts = walk->from_dtype != walk->to_dtype;
    if (walk->from_stride != size) {
        uint8_t *into = converts ? gathered : fresh;
        elements_copy(into, size, values, walk->from_stride, count, walk->from_shift);
        values = into;
    }
    if (!converts)
        return values;
    elements_cast(walk->to_dtype, fresh, walk->from_dtype, values, count);
    return fresh;
}

/* Returns the digest. A walk that records leaves the piece in `fresh` and `old`, and stores none.
 */
static uint64_t piece_sweep(const box_walk *walk, walk_piece piece, const uint8_t *ahead,
                            chunk_memory *memory, size_t at, bool streams)
{
    uint8_t *fresh = memory->fresh + (walk->records ? at : 0);
    uint8_t *target = walk->to ? walk->to + piece.place.to : NULL;
    size_t count = piece.bytes >> walk->to_shift, size = 1U << walk->to_shift;
    digested_copy copy = {.from = piece_values(walk, piece, fresh, memory->gathered),
                          .bytes = piece.bytes,
                          .position = walk->position + piece.place.position,
                          .ahead = ahead};
    if (!target || (walk->to_stride == size && !walk->records)) {
        copy.to = target;
        copy.streams = streams && piece.bytes >= STREAMED_PIECE_BYTES;
        return bytes_copy_and_digest(copy);
    }
    copy.to = copy.from == fresh ? NULL : fresh;
    uint64_t digest = bytes_copy_and_digest(copy);
    if (walk->records)
        elements_copy(memory->old + at, size, target, walk->to_stride, count, walk->to_shift);
    else
        elements_copy(target, walk->to_stride, fresh, size, count, walk->to_shift);
    return digest;
}

/* Logs and stores what differs between `fresh` and `old`, and returns the chunk's record. */
static uint64_t chunk_record(const sweep_job *job, const box_walk *walk, uint64_t chunk,
                             chunk_memory *memory)
{
    uint32_t bytes = walk_chunk_bytes(walk, chunk), padding = -bytes % CHUNK_COMPARED_BYTES;
    memset(memory->fresh + bytes, 0, padding);
    memset(memory->old + bytes, 0, padding);
    uint32_t length = chunk_encode(memory->fresh, memory->old, bytes, memory->entries);
    if (!length)
        return 0;
    const uint8_t *changes = length == bytes ? memory->fresh : memory->entries;
    chunk_apply(&(patch_chunk){walk, changes, chunk, length});
    uint64_t start = __atomic_fetch_add(job->log_used, log_room(length), __ATOMIC_RELAXED);
    if (start + log_room(length) <= job->log_bytes)
        memcpy(job->log + start, changes, length);
    return start << RECORD_LENGTH_BITS | length;
}

static uint64_t chunk_sweep(const box_walk *walk, uint64_t chunk, chunk_memory *memory,
                            bool streams)
{
    uint64_t first = chunk * CHUNK_BYTES, digest = 0;
    /* The source of a short row is prefetched from the same column of a later one. */
    uint64_t lead =
        walk->row_bytes < LEAD_BYTES ? roundup(LEAD_BYTES, walk->row_bytes) : LEAD_BYTES;
    for (size_t at = 0, bytes = walk_chunk_bytes(walk, chunk); at < bytes;) {
        walk_piece piece = piece_at(walk, first + at);
        walk_piece ahead =
            first + at + lead < walk->bytes ? piece_at(walk, first + at + lead) : piece;
        digest += piece_sweep(walk, piece, walk->from + ahead.place.from, memory, at, streams);
        at += piece.bytes;
    }
    return digest;
}

void chunks_sweep(const sweep_job *job, uint64_t first, uint64_t end, bool streams)
{
    chunk_memory memory;
    for (uint64_t number = first; number < end;) {
        uint32_t owner = job->owners[number];
        const box_walk *walk = &job->walks[owner];
        uint64_t digest = 0;
        for (; number < end && job->owners[number] == owner; number++) {
            digest += chunk_sweep(walk, number - walk->first_chunk, &memory, streams);
            if (walk->records)
                job->records[number] = chunk_record(job, walk, number - walk->first_chunk, &memory);
        }
        __atomic_fetch_add(&job->digests[owner], digest, __ATOMIC_RELAXED);
    }
    bulk_copy_end();
}

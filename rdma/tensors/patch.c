#include "rdma/tensors/patch.h"

#include "base/status.h"
#include "rdma/tensors/patch_chunk.h"
#include "rdma/tensors/set.h"
#include "rdma/tensors/sweep_state.h"
#include "rdma/tensors/sweep_threads.h"
#include "rdma/tensors/sweep_walk.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- Writing ---- */

bool patch_recorded(const sweep *pass)
{
    for (size_t i = 0; pass->ran && i < pass->parts.count; i++) {
        const sweep_job *job = &pass->parts.items[i].job;
        if (job->log && *job->log_used > job->log_bytes)
            return false;
    }
    return pass->ran;
}

typedef struct {
    uint8_t *into; /* NULL only measures */
    uint64_t length;
} section_writer;

static void varint_write(section_writer *writer, uint64_t value)
{
    do {
        if (writer->into)
            writer->into[writer->length] = (uint8_t)(value | (value >> 7 ? 0x80 : 0));
        writer->length++;
    } while (value >>= 7);
}

static void header_write(section_writer *writer, uint32_t position, covey_dtype dtype,
                         const uint64_t *shape)
{
    varint_write(writer, position);
    varint_write(writer, (uint64_t)dtype);
    for (uint64_t i = 0; i < 1 + 2 * shape[0]; i++)
        varint_write(writer, shape[i]);
}

/* A GPU logs chunks out of order, so the hardware cannot tell which one is read next. */
#define CHUNKS_AHEAD 8
#define USUAL_CHANGES_BYTES 384

static void record_prefetch(const sweep_job *job, uint64_t record)
{
    const uint8_t *changes = job->log + (record >> RECORD_LENGTH_BITS);
    for (size_t at = 0; at < USUAL_CHANGES_BYTES; at += 64)
        __builtin_prefetch(changes + at);
}

uint64_t patch_section_write(const sweep *pass, size_t item, uint32_t position, uint8_t *into)
{
    const sweep_member *member = &pass->items.items[item];
    const sweep_job *job = &pass->parts.items[member->part].job;
    const box_walk *walk = &job->walks[member->walk];
    section_writer writer = {into, 0};
    uint64_t count = walk->records ? walk_chunk_count(walk) : 0, passed = 0;
    for (uint64_t chunk = 0; chunk < count; chunk++) {
        uint64_t record = job->records[walk->first_chunk + chunk];
        uint64_t start = record >> RECORD_LENGTH_BITS, length = record % (1U << RECORD_LENGTH_BITS);
        if (into && chunk + CHUNKS_AHEAD < count)
            record_prefetch(job, job->records[walk->first_chunk + chunk + CHUNKS_AHEAD]);
        if (!length)
            continue;
        if (!passed)
            header_write(&writer, position, walk->to_dtype, &pass->shapes.items[member->shape]);
        varint_write(&writer, chunk + 1 - passed);
        varint_write(&writer, length);
        assert(!into || start + length <= job->log_bytes);
        if (into)
            memcpy(into + writer.length, job->log + start, length);
        writer.length += length;
        passed = chunk + 1;
    }
    if (passed)
        varint_write(&writer, 0);
    return writer.length;
}

uint64_t patch_section_bound(const sweep *pass, size_t item)
{
    return patch_section_write(pass, item, UINT32_MAX, NULL);
}

/* ---- Reading ---- */

typedef struct {
    const uint8_t *at, *end;
} patch_reader;

/* What is to be done on one device. Each chunk's `walk` is set once all of them are read. */
typedef struct {
    covey_device device;
    ARRAY(box_walk) walks; /* `first_chunk` counts in `chunks` */
    ARRAY(patch_chunk) chunks;
} patch_part;

typedef ARRAY(patch_part) patch_parts;

/* Nothing in a patch needs more than 63 bits. */
static covey_status varint_read(patch_reader *reader, uint64_t *value)
{
    *value = 0;
    for (unsigned shift = 0; shift < 63 && reader->at < reader->end; shift += 7) {
        uint8_t byte = *reader->at++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return COVEY_OK;
    }
    return fail(COVEY_CORRUPT, "a number is cut short, or too large");
}

static covey_status header_read(patch_reader *reader, const covey_block *block, box_walk *walk)
{
    uint64_t dtype, dims;
    COVEY_TRY(varint_read(reader, &dtype));
    COVEY_TRY(varint_read(reader, &dims));
    if (dtype != (uint64_t)block->layout.dtype || dims != block->layout.dims)
        return fail(COVEY_CORRUPT, "its section is for another dtype or number of dimensions");
    sweep_item item = {.from = block, .to = block, .dtype = block->layout.dtype};
    for (uint32_t i = 0; i < dims; i++) {
        COVEY_TRY(varint_read(reader, (uint64_t *)&item.area.start[i]));
        COVEY_TRY(varint_read(reader, (uint64_t *)&item.area.shape[i]));
    }
    return walk_make(&item, walk) == COVEY_OK ? COVEY_OK : COVEY_CORRUPT;
}

static covey_status chunks_read(patch_reader *reader, const box_walk *walk, patch_part *part)
{
    for (uint64_t passed = 0, step, length;; reader->at += length) {
        COVEY_TRY(varint_read(reader, &step));
        if (!step)
            return passed ? COVEY_OK : fail(COVEY_CORRUPT, "its section has no chunks");
        COVEY_TRY(varint_read(reader, &length));
        if (step > walk_chunk_count(walk) - passed)
            return fail(COVEY_CORRUPT, "a chunk lies outside the box");
        passed += step;
        if (length > (uint64_t)(reader->end - reader->at) ||
            !chunk_is_sound(reader->at, length, walk_chunk_bytes(walk, passed - 1)))
            return fail(COVEY_CORRUPT, "the changes of chunk %" PRIu64 " do not fit it",
                        passed - 1);
        if (part->chunks.count == UINT32_MAX)
            return fail(COVEY_CORRUPT, "there are too many chunks");
        COVEY_TRY(ARRAY_ADD(&part->chunks,
                            (patch_chunk){NULL, reader->at, passed - 1, (uint32_t)length}));
    }
}

static covey_status section_read(patch_reader *reader, const covey_block *block, patch_parts *parts)
{
    box_walk walk;
    COVEY_TRY(header_read(reader, block, &walk));
    size_t index = 0;
    while (index < parts->count && parts->items[index].device != block_device(block))
        index++;
    if (index == parts->count)
        COVEY_TRY(ARRAY_ADD(parts, (patch_part){.device = block_device(block)}));
    patch_part *part = &parts->items[index];
    walk.first_chunk = (uint32_t)part->chunks.count;
    COVEY_TRY(chunks_read(reader, &walk, part));
    return ARRAY_ADD(&part->walks, walk);
}

static covey_status sections_read(const covey_tensors *set, patch_reader reader, patch_parts *parts)
{
    while (reader.at < reader.end) {
        uint64_t position;
        if (varint_read(&reader, &position) != COVEY_OK || position >= set->count)
            return fail(COVEY_CORRUPT, "the patch is malformed: a section is for no block");
        const covey_block *block = set->order[position].block;
        covey_status status = section_read(&reader, block, parts);
        if (status == COVEY_CORRUPT)
            return fail(status, "the patch is malformed at tensor \"%s\": %s",
                        NAME_TEXT(block->name), covey_error());
        COVEY_TRY(status);
    }
    return COVEY_OK;
}

/* ---- Applying ---- */

static void chunks_apply(const void *arg, uint64_t first, uint64_t end)
{
    for (uint64_t i = first; i < end; i++)
        chunk_apply((const patch_chunk *)arg + i);
}

static covey_status part_apply(const patch_part *part)
{
    size_t count = part->chunks.count;
    const box_walk *walk = part->walks.items, *last = walk + part->walks.count - 1;
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        walk += walk < last && walk[1].first_chunk == i;
        part->chunks.items[i].walk = walk;
        bytes += walk_chunk_bytes(walk, part->chunks.items[i].chunk);
    }
    if (part->device != COVEY_HOST)
        return gpu_patch_apply(part->device, part->chunks.items, count);
    chunks_share(count, bytes, chunks_apply, part->chunks.items);
    return COVEY_OK;
}

covey_status patch_apply(const covey_tensors *set, const uint8_t *bytes, uint64_t length)
{
    if (!length)
        return COVEY_OK;
    patch_parts parts = {0};
    covey_status status = sections_read(set, (patch_reader){bytes, bytes + length}, &parts);
    for (size_t i = 0; i < parts.count; i++) {
        if (status == COVEY_OK)
            status = part_apply(&parts.items[i]);
        free(parts.items[i].walks.items);
        free(parts.items[i].chunks.items);
    }
    free(parts.items);
    return status;
}

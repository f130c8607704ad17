#include "rdma/tensors/values.h"

#include "base/status.h"
#include "base/thread.h"
#include "rdma/tensors/set.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A multiple of every element's size, so that no element is split. */
#define PART_BYTES ((uint64_t)8 << 20)
#define STAGE_PIECES 16384

/* ---- Stages ---- */

typedef struct value_stage {
    struct value_stage *next;
    void *pinned; /* PART_BYTES, which every GPU reaches */
    gpu_piece pieces[STAGE_PIECES];
    uint64_t offsets[STAGE_PIECES];
} value_stage;

/* Stages are never freed: pinning takes milliseconds, and unpinning waits for running kernels. */
static struct {
    small_lock lock;
    value_stage *first;
} idle;

static covey_status stage_open(value_stream *stream)
{
    lock_take(&idle.lock);
    if ((stream->stage = idle.first))
        idle.first = stream->stage->next;
    lock_drop(&idle.lock);
    if (stream->stage)
        return COVEY_OK;
    value_stage *stage = malloc(sizeof *stage);
    if (!stage)
        return fail_no_memory();
    covey_status status = covey_cuda_host_alloc(stream->device, PART_BYTES, &stage->pinned);
    if (status == COVEY_OK)
        stream->stage = stage;
    else
        free(stage);
    return status;
}

void values_close(value_stream *stream)
{
    if (!stream->stage)
        return;
    lock_take(&idle.lock);
    stream->stage->next = idle.first;
    idle.first = stream->stage;
    lock_drop(&idle.lock);
}

static covey_status stage_flush(value_stream *stream)
{
    if (!stream->piece_count)
        return COVEY_OK;
    const value_stage *stage = stream->stage;
    gpu_task copy = {.kind = GPU_COPY,
                     .device = stream->device,
                     .pieces = stage->pieces,
                     .count = stream->piece_count};
    stream->piece_count = stream->staged = 0;
    COVEY_TRY(gpu_task_run(&copy));
    for (size_t i = 0; i < copy.count && !stream->inward; i++)
        COVEY_TRY(
            stream->row(stream, stage->pieces[i].to, stage->pieces[i].bytes, stage->offsets[i]));
    return COVEY_OK;
}

/* ---- Streams ---- */

static covey_status stream_part(value_stream *stream, char *data, uint64_t bytes, uint64_t offset)
{
    if (stream->device == COVEY_HOST)
        return stream->row(stream, data, bytes, offset);
    if (!stream->stage)
        COVEY_TRY(stage_open(stream));
    if (stream->piece_count == STAGE_PIECES || bytes > PART_BYTES - stream->staged)
        COVEY_TRY(stage_flush(stream));
    char *slot = (char *)stream->stage->pinned + stream->staged;
    stream->staged += bytes;
    stream->stage->offsets[stream->piece_count] = offset;
    stream->stage->pieces[stream->piece_count++] = (gpu_piece){
        .to = stream->inward ? data : slot, .from = stream->inward ? slot : data, .bytes = bytes};
    return stream->inward ? stream->row(stream, slot, bytes, offset) : COVEY_OK;
}

static covey_status stream_rows(value_stream *stream, size_t depth, char *data, uint64_t offset)
{
    const row_pattern *pattern = &stream->pattern;
    if (depth == pattern->stride_count) {
        for (uint64_t done = 0, part; done < pattern->bytes; done += part) {
            part = pattern->bytes - done < PART_BYTES ? pattern->bytes - done : PART_BYTES;
            COVEY_TRY(stream_part(stream, data + done, part, offset + done));
        }
        return COVEY_OK;
    }
    const covey_stride *step = &pattern->strides[depth];
    for (uint64_t i = 0; i < step->count; i++)
        COVEY_TRY(
            stream_rows(stream, depth + 1, data + i * step->local, offset + i * step->remote));
    return COVEY_OK;
}

covey_status values_pass(value_stream *stream, const covey_block *block, const placement *far)
{
    if (!block->buffer)
        return COVEY_OK;
    box area = block_box(block);
    placement near = block_placement(block, 0);
    COVEY_TRY(box_rows(block, &area, &near, far, &stream->pattern));
    stream->device = covey_buffer_handle(block->buffer)->device;
    if (stream->device != COVEY_HOST) {
        COVEY_TRY(covey_buffer_check(block->buffer));
        COVEY_TRY(default_stream_wait(stream->device));
    }
    COVEY_TRY(stream_rows(stream, 0, block->data, stream->pattern.remote));
    return stage_flush(stream);
}

/* ---- Copies ---- */

static covey_status copy_row(value_stream *stream, void *row, uint64_t bytes, uint64_t offset)
{
    char *values = (char *)stream->arg + offset;
    memmove(stream->inward ? row : values, stream->inward ? values : row, bytes);
    return COVEY_OK;
}

static covey_status copy_values(const covey_tensors *tensors, size_t index, void *values,
                                uint64_t bytes, bool inward)
{
    if (!tensors || (bytes && !values))
        return fail(COVEY_INVALID, "the set or the values are NULL");
    if (index >= tensors->count)
        return fail(COVEY_OUT_OF_BOUNDS, "there is no block %zu: the set has %zu", index,
                    tensors->count);
    const covey_block *block = &tensors->blocks[index];
    if (bytes != block_bytes(block))
        return fail(COVEY_INVALID, "the block of \"%s\" has %" PRIu64 " bytes, not %" PRIu64,
                    NAME_TEXT(block->name), block_bytes(block), bytes);
    value_stream stream = {.inward = inward, .row = copy_row, .arg = values};
    placement packed = packed_alone(block);
    covey_status status = values_pass(&stream, block, &packed);
    values_close(&stream);
    return status;
}

covey_status covey_tensors_get(const covey_tensors *tensors, size_t index, void *values,
                               uint64_t bytes)
{
    return copy_values(tensors, index, values, bytes, false);
}

covey_status covey_tensors_put(covey_tensors *tensors, size_t index, const void *values,
                               uint64_t bytes)
{
    return copy_values(tensors, index, (void *)values, bytes, true);
}

/* ---- Hashes ---- */

/* No library's hash adds up over shards, so this one sums a mix of each element and its place. */
typedef struct {
    uint64_t key, sum;
    size_t width; /* of an element; types narrower than a byte count in bytes */
} running_hash;

#define PLACE_STEP 0x9e3779b97f4a7c15

static inline uint64_t hash_elements(const char *row, uint64_t bytes, size_t width, uint64_t place)
{
    uint64_t sum = 0;
    for (uint64_t at = 0; at < bytes; at += width, place += width * PLACE_STEP) {
        uint64_t value = 0;
        memcpy(&value, row + at, width);
        sum += hash_mix(place ^ value);
    }
    return sum;
}

static covey_status hash_row(value_stream *stream, void *row, uint64_t bytes, uint64_t offset)
{
    running_hash *hash = stream->arg;
    uint64_t place = hash->key + offset * PLACE_STEP;
    /* Constant widths let the compiler turn the copy into a load. */
    hash->sum += hash->width == 8   ? hash_elements(row, bytes, 8, place)
                 : hash->width == 4 ? hash_elements(row, bytes, 4, place)
                 : hash->width == 2 ? hash_elements(row, bytes, 2, place)
                                    : hash_elements(row, bytes, 1, place);
    return COVEY_OK;
}

covey_status covey_tensors_hash(const covey_tensors *tensors, uint64_t *result)
{
    if (!tensors || !result)
        return fail(COVEY_INVALID, "the set or the place for its hash is NULL");
    running_hash hash = {0};
    value_stream stream = {.row = hash_row, .arg = &hash};
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < tensors->count && status == COVEY_OK; i++) {
        const covey_block *block = &tensors->blocks[i];
        placement whole = packed_whole(block, 0);
        hash.key = name_hash(block->name);
        hash.width = (covey_dtype_bits(block->layout.dtype) + 7) / 8;
        status = values_pass(&stream, block, &whole);
    }
    values_close(&stream);
    if (status == COVEY_OK)
        *result = hash.sum;
    return status;
}

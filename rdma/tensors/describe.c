/* Sets of tensors as messages. */
#include "base/map.h"
#include "base/status.h"
#include "rdma/tensors/set.h"

#include <string.h>

static size_t unless_equal(const int64_t *values, const int64_t *usual, uint32_t dims)
{
    return memcmp(values, usual, dims * sizeof *values) == 0 ? 0 : dims;
}

static void describe_block(covey_block *block, Covey__Block *message)
{
    static const int64_t zeros[COVEY_MAX_DIMS];
    uint32_t dims = block->layout.dims;
    covey__block__init(message);
    message->name = (char *)block->name;
    message->dtype = block->layout.dtype;
    message->shape = block->layout.shape;
    message->n_shape = dims;
    message->whole = block->whole;
    message->n_whole = unless_equal(block->whole, block->layout.shape, dims);
    message->start = block->start;
    message->n_start = unless_equal(block->start, zeros, dims);
    message->strides = block->layout.strides;
    message->n_strides = unless_equal(block->layout.strides, zeros, dims);
    message->offset = block->buffer ? block_offset(block) : 0;
}

/* `listed` takes a buffer to its slot in the description. */
static covey_status list_buffer(covey_tensors *tensors, id_map *listed, const covey_buffer *buffer,
                                uint32_t *index)
{
    Covey__Tensors *description = &tensors->description;
    Covey__Handle **slot = map_get(listed, (uintptr_t)buffer);
    if (!slot) {
        slot = &description->buffers[description->n_buffers];
        covey_handle *handle = arena_alloc(&tensors->memory, sizeof *handle);
        if (!handle || !(*slot = arena_alloc(&tensors->memory, sizeof **slot)))
            return fail_no_memory();
        *handle = *covey_buffer_handle(buffer);
        covey_handle_to_message(handle, *slot);
        description->n_buffers++;
        COVEY_TRY(map_put(listed, (uintptr_t)buffer, slot));
    }
    *index = (uint32_t)(slot - description->buffers);
    return COVEY_OK;
}

covey_status tensors_describe(covey_tensors *tensors)
{
    Covey__Tensors *description = &tensors->description;
    covey__tensors__init(description);
    Covey__Block *blocks = arena_array(&tensors->memory, tensors->count, sizeof *blocks);
    description->blocks = arena_array(&tensors->memory, tensors->count, sizeof(void *));
    description->buffers = arena_array(&tensors->memory, tensors->count, sizeof(void *));
    if (!blocks || !description->blocks || !description->buffers)
        return fail_no_memory();
    description->n_blocks = tensors->count;
    description->metadata = (char **)tensors->metadata;
    while (tensors->metadata[description->n_metadata])
        description->n_metadata++;

    id_map listed = {0};
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < tensors->count && status == COVEY_OK; i++) {
        description->blocks[i] = &blocks[i];
        describe_block(&tensors->blocks[i], &blocks[i]);
        if (tensors->blocks[i].buffer)
            status = list_buffer(tensors, &listed, tensors->blocks[i].buffer, &blocks[i].buffer);
    }
    map_clear(&listed);
    return status;
}

static bool take_list(const int64_t *values, size_t count, size_t dims, int64_t *into)
{
    if (count != dims)
        return count == 0;
    for (size_t i = 0; i < count; i++)
        into[i] = values[i];
    return true;
}

covey_status block_from_message(const Covey__Block *message, covey_block *block)
{
    size_t dims = message->n_shape;
    *block = (covey_block){.name = message->name,
                           .layout = {.dtype = message->dtype, .dims = (uint32_t)dims}};
    if (dims > COVEY_MAX_DIMS || !take_list(message->shape, dims, dims, block->layout.shape) ||
        !take_list(message->whole, message->n_whole, dims, block->whole) ||
        !take_list(message->start, message->n_start, dims, block->start) ||
        !take_list(message->strides, message->n_strides, dims, block->layout.strides))
        return fail(COVEY_INVALID,
                    "the lists that describe tensor \"%s\" differ in length, or are longer than %d",
                    NAME_TEXT(message->name), COVEY_MAX_DIMS);
    uint64_t extent;
    return block_check(block, &extent);
}

#include "rdma/tensors/geometry.h"

#include "base/status.h"
#include "base/text.h"
#include "rdma/memory/dlpack.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static bool all_zero(const int64_t *values, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        if (values[i])
            return false;
    return true;
}

static covey_status check_box(covey_block *block, uint64_t *extent)
{
    COVEY_TRY(covey_layout_bytes(&block->layout, extent));
    uint32_t dims = block->layout.dims;
    if (all_zero(block->whole, dims))
        memcpy(block->whole, block->layout.shape, sizeof block->whole);
    covey_layout whole = {.dtype = block->layout.dtype, .dims = dims};
    memcpy(whole.shape, block->whole, sizeof whole.shape);
    uint64_t whole_bytes;
    COVEY_TRY(covey_layout_bytes(&whole, &whole_bytes));
    for (uint32_t i = 0; i < dims; i++)
        if (block->start[i] < 0 || block->start[i] > block->whole[i] - block->layout.shape[i])
            return fail(COVEY_OUT_OF_BOUNDS,
                        "in dimension %" PRIu32 ", %" PRId64 " elements from %" PRId64
                        " do not fit in the whole length of %" PRId64,
                        i, block->layout.shape[i], block->start[i], block->whole[i]);
    return COVEY_OK;
}

covey_status block_check(covey_block *block, uint64_t *extent)
{
    if (!block->name)
        return fail(COVEY_INVALID, "a block's name is NULL");
    covey_status status = check_box(block, extent);
    if (status != COVEY_OK)
        return fail(status, "tensor \"%s\": %s", NAME_TEXT(block->name), covey_error());
    return COVEY_OK;
}

covey_status covey_block_shard(covey_block *block, uint32_t dimension, size_t rank, size_t ranks)
{
    uint64_t extent;
    if (!block)
        return fail(COVEY_INVALID, "the block is NULL");
    COVEY_TRY(block_check(block, &extent));
    if (dimension >= block->layout.dims)
        return fail(COVEY_OUT_OF_BOUNDS, "tensor \"%s\" has no dimension %" PRIu32 " to shard",
                    NAME_TEXT(block->name), dimension);
    if (rank >= ranks)
        return fail(COVEY_OUT_OF_BOUNDS, "there is no rank %zu of %zu", rank, ranks);
    if (block->data)
        return fail(COVEY_INVALID, "tensor \"%s\" has memory already: shard it first",
                    NAME_TEXT(block->name));
    uint64_t length = (uint64_t)block->layout.shape[dimension];
    uint64_t each = length / ranks, longer = length % ranks;
    block->start[dimension] += (int64_t)(rank * each + (rank < longer ? rank : longer));
    block->layout.shape[dimension] = (int64_t)(each + (rank < longer));
    return COVEY_OK;
}

covey_status covey_block_from_tensor(const struct DLManagedTensor *tensor, covey_block *block)
{
    if (!block)
        return fail(COVEY_INVALID, "the block is NULL");
    covey_block described = *block;
    COVEY_TRY(tensor_describe(tensor, &described.layout, &described.data, &(uint64_t){0}));
    *block = described;
    return COVEY_OK;
}

box block_box(const covey_block *block)
{
    box area;
    memcpy(area.start, block->start, sizeof area.start);
    memcpy(area.shape, block->layout.shape, sizeof area.shape);
    return area;
}

uint64_t box_elements(const box *area, uint32_t dims)
{
    uint64_t elements = 1;
    for (uint32_t i = 0; i < dims; i++)
        elements *= (uint64_t)area->shape[i];
    return elements;
}

uint64_t block_bytes(const covey_block *block)
{
    box area = block_box(block);
    return box_bytes(&area, block->layout.dims, block->layout.dtype);
}

static void dense_strides(const int64_t *shape, uint32_t dims, int64_t *strides)
{
    uint64_t stride = 1; /* may wrap for an empty tensor, whose strides are never used */
    for (uint32_t i = dims; i-- > 0; stride *= (uint64_t)shape[i])
        strides[i] = (int64_t)stride;
}

placement packed_alone(const covey_block *block)
{
    placement place = {0};
    memcpy(place.start, block->start, sizeof place.start);
    dense_strides(block->layout.shape, block->layout.dims, place.strides);
    return place;
}

placement packed_whole(const covey_block *block, uint64_t offset)
{
    placement place = {.offset = offset};
    dense_strides(block->whole, block->layout.dims, place.strides);
    return place;
}

placement block_placement(const covey_block *block, uint64_t offset)
{
    placement place = packed_alone(block);
    place.offset = offset;
    if (!all_zero(block->layout.strides, block->layout.dims))
        memcpy(place.strides, block->layout.strides, sizeof place.strides);
    return place;
}

covey_status block_match(const covey_block *local, const covey_block *other, const char *where)
{
    uint32_t dims = local->layout.dims;
    if (local->layout.dtype != other->layout.dtype)
        return fail(COVEY_INVALID, "tensor \"%s\" is %s here, but %s %s", NAME_TEXT(local->name),
                    covey_dtype_name(local->layout.dtype), covey_dtype_name(other->layout.dtype),
                    where);
    if (dims == other->layout.dims &&
        memcmp(local->whole, other->whole, dims * sizeof *local->whole) == 0)
        return COVEY_OK;
    char here[SHAPE_TEXT_BYTES], there[SHAPE_TEXT_BYTES];
    return fail(COVEY_INVALID, "tensor \"%s\" has the whole shape %s here, but %s %s",
                NAME_TEXT(local->name), shape_text(local->whole, dims, here),
                shape_text(other->whole, other->layout.dims, there), where);
}

bool box_intersect(const box *first, const box *second, uint32_t dims, box *shared)
{
    for (uint32_t i = 0; i < dims; i++) {
        int64_t first_end = first->start[i] + first->shape[i];
        int64_t second_end = second->start[i] + second->shape[i];
        int64_t start = first->start[i] > second->start[i] ? first->start[i] : second->start[i];
        int64_t end = first_end < second_end ? first_end : second_end;
        if (end <= start)
            return false;
        shared->start[i] = start;
        shared->shape[i] = end - start;
    }
    return true;
}

size_t box_remainder(box area, const box *hole, uint32_t dims, box parts[2 * COVEY_MAX_DIMS])
{
    size_t count = 0;
    for (uint32_t i = 0; i < dims; i++) {
        box before = area, after = area;
        before.shape[i] = hole->start[i] - area.start[i];
        after.start[i] = hole->start[i] + hole->shape[i];
        after.shape[i] = area.start[i] + area.shape[i] - after.start[i];
        if (before.shape[i])
            parts[count++] = before;
        if (after.shape[i])
            parts[count++] = after;
        area.start[i] = hole->start[i];
        area.shape[i] = hole->shape[i];
    }
    return count;
}

/* The dimensions longer than 1, widest remote stride first, with those that adjoin merged. */
static size_t box_steps(const box *area, uint32_t dims, const placement *local,
                        const placement *remote, covey_stride *steps)
{
    size_t count = 0, merged = 0;
    for (uint32_t i = 0; i < dims; i++) {
        if (area->shape[i] == 1)
            continue;
        covey_stride step = {(uint64_t)area->shape[i], (uint64_t)local->strides[i],
                             (uint64_t)remote->strides[i]};
        size_t at = count++;
        for (; at > 0 && steps[at - 1].remote < step.remote; at--)
            steps[at] = steps[at - 1];
        steps[at] = step;
    }
    for (size_t i = 0; i < count; i++) {
        covey_stride step = steps[i];
        if (merged && steps[merged - 1].local == step.count * step.local &&
            steps[merged - 1].remote == step.count * step.remote)
            step.count *= steps[--merged].count;
        steps[merged++] = step;
    }
    return merged;
}

static uint64_t elements_before(const box *area, uint32_t dims, const placement *place)
{
    uint64_t elements = 0;
    for (uint32_t i = 0; i < dims; i++)
        elements += (uint64_t)(area->start[i] - place->start[i]) * (uint64_t)place->strides[i];
    return elements;
}

/* Adds any bits that are left over to `loose`. */
static uint64_t whole_bytes(uint64_t elements, uint32_t bits, uint64_t *loose)
{
    *loose |= elements * bits % 8;
    return elements * bits / 8;
}

covey_status box_rows(const covey_block *block, const box *area, const placement *local,
                      const placement *remote, row_pattern *rows)
{
    uint32_t dims = block->layout.dims, bits = covey_dtype_bits(block->layout.dtype);
    covey_stride *steps = rows->strides;
    size_t count = box_steps(area, dims, local, remote, steps);
    uint64_t run = 1, loose = 0;
    if (count && steps[count - 1].local == 1 && steps[count - 1].remote == 1)
        run = steps[--count].count;
    for (size_t i = 0; i < count; i++) {
        steps[i].local = whole_bytes(steps[i].local, bits, &loose);
        steps[i].remote = whole_bytes(steps[i].remote, bits, &loose);
    }
    rows->stride_count = count;
    rows->bytes = whole_bytes(run, bits, &loose);
    rows->local = local->offset + whole_bytes(elements_before(area, dims, local), bits, &loose);
    rows->remote = remote->offset + whole_bytes(elements_before(area, dims, remote), bits, &loose);
    if (!loose)
        return COVEY_OK;
    char text[SHAPE_TEXT_BYTES];
    return fail(COVEY_INVALID, "tensor \"%s\" is %s, and the rows of %s start or end inside a byte",
                NAME_TEXT(block->name), covey_dtype_name(block->layout.dtype),
                box_text(area, dims, text));
}

char *shape_text(const int64_t *shape, uint32_t dims, char text[SHAPE_TEXT_BYTES])
{
    char *end = stpcpy(text, "[");
    for (uint32_t i = 0; i < dims; i++)
        end += sprintf(end, "%s%" PRId64, i ? ", " : "", shape[i]);
    (void)stpcpy(end, "]");
    return text;
}

char *box_text(const box *area, uint32_t dims, char text[SHAPE_TEXT_BYTES])
{
    char *end = stpcpy(text, "[");
    for (uint32_t i = 0; i < dims; i++) {
        int64_t stop; /* wraps for a box that is being refused as too large */
        (void)__builtin_add_overflow(area->start[i], area->shape[i], &stop);
        end += sprintf(end, "%s%" PRId64 ":%" PRId64, i ? ", " : "", area->start[i], stop);
    }
    (void)stpcpy(end, "]");
    return text;
}

char *name_text(const char *name, char text[NAME_TEXT_BYTES])
{
    return text_printable(name, strlen(name), text, NAME_TEXT_BYTES);
}

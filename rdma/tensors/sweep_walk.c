#include "rdma/tensors/sweep_walk.h"

#include "base/status.h"
#include "rdma/tensors/cast.h"

#include <string.h>

#define VECTOR_BYTES 16

bool dtypes_convert(covey_dtype from, covey_dtype to)
{
    return from == to || (dtype_is_castable(from) && dtype_is_castable(to));
}

static bool block_holds(const covey_block *block, const box *area)
{
    for (uint32_t i = 0; i < block->layout.dims; i++) {
        int64_t start = block->start[i], length = block->layout.shape[i];
        if (area->shape[i] <= 0 || area->start[i] < start || start > block->whole[i] - length ||
            area->start[i] - start > length - area->shape[i])
            return false;
    }
    return block->data;
}

static covey_status item_check(const sweep_item *item)
{
    const covey_block *from = item->from, *to = item->to ? item->to : from;
    uint32_t dims = from->layout.dims;
    char text[SHAPE_TEXT_BYTES];
    if (!covey_dtype_bits(from->layout.dtype) || !covey_dtype_bits(item->dtype))
        return fail(COVEY_INVALID, "a sweep was given an unknown dtype");
    if (!dtypes_convert(from->layout.dtype, item->dtype))
        return fail(COVEY_INVALID, "%s cannot be converted to %s",
                    covey_dtype_name(from->layout.dtype), covey_dtype_name(item->dtype));
    if (item->to ? to->layout.dtype != item->dtype : item->records)
        return fail(COVEY_INVALID, "a sweep lacks a target of %s", covey_dtype_name(item->dtype));
    if (to->layout.dims != dims || memcmp(from->whole, to->whole, dims * sizeof *to->whole) != 0)
        return fail(COVEY_INVALID, "a sweep's blocks are parts of tensors of different shapes");
    if (!block_holds(from, &item->area) || !block_holds(to, &item->area))
        return fail(COVEY_OUT_OF_BOUNDS, "the box %s is empty, or reaches outside a block",
                    box_text(&item->area, dims, text));
    return COVEY_OK;
}

static bool step_continues(walk_step outer, walk_step inner)
{
    return outer.stride.from == inner.count * inner.stride.from &&
           outer.stride.to == inner.count * inner.stride.to &&
           outer.stride.position == inner.count * inner.stride.position;
}

/*
 * The box's dimensions, outermost first and counted in elements, with those that adjoin merged. The
 * last is the row. Returns how many there are.
 */
static size_t steps_find(const sweep_item *item, walk_place *start, walk_step *steps)
{
    placement from = block_placement(item->from, 0), whole = packed_whole(item->from, 0);
    placement to = item->to ? block_placement(item->to, 0) : whole;
    const box *area = &item->area;
    size_t count = 0;
    for (uint32_t i = 0; i < item->from->layout.dims; i++) {
        walk_step step = {
            (uint64_t)area->shape[i],
            {(uint64_t)from.strides[i], (uint64_t)to.strides[i], (uint64_t)whole.strides[i]}};
        start->from += (uint64_t)(area->start[i] - from.start[i]) * step.stride.from;
        start->to += (uint64_t)(area->start[i] - to.start[i]) * step.stride.to;
        start->position += (uint64_t)area->start[i] * step.stride.position;
        if (step.count == 1)
            continue;
        if (count && step_continues(steps[count - 1], step))
            step.count *= steps[--count].count;
        steps[count++] = step;
    }
    /* Only a box whose last dimension has length 1 needs this, so there is room. */
    if (!count || steps[count - 1].stride.position != 1)
        steps[count++] = (walk_step){1, {1, 1, 1}};
    return count;
}

/* From elements to bytes. Adds any bits that are left over to `loose`. */
static walk_place place_bytes(walk_place place, uint32_t from_bits, uint32_t to_bits,
                              uint64_t *loose)
{
    walk_place bits = {place.from * from_bits, place.to * to_bits, place.position * to_bits};
    *loose |= (bits.from | bits.to | bits.position) % 8;
    return (walk_place){bits.from / 8, bits.to / 8, bits.position / 8};
}

static bool walk_is_in_vectors(const box_walk *walk)
{
    uint64_t bits = (uintptr_t)walk->from | (uintptr_t)walk->to | walk->position;
    for (const walk_step *step = walk->steps; step < walk->steps + walk->step_count; step++)
        bits |= walk->row_bytes | step->stride.from | step->stride.to | step->stride.position;
    return bits % VECTOR_BYTES == 0 && walk->from_stride == 1U << walk->from_shift &&
           walk->to_stride == 1U << walk->to_shift;
}

covey_status walk_make(const sweep_item *item, box_walk *walk)
{
    COVEY_TRY(item_check(item));
    covey_dtype from_dtype = item->from->layout.dtype;
    uint32_t from_bits = covey_dtype_bits(from_dtype), to_bits = covey_dtype_bits(item->dtype);
    uint32_t dims = item->from->layout.dims;
    walk_step steps[COVEY_MAX_DIMS];
    walk_place start = {0};
    size_t step_count = steps_find(item, &start, steps) - 1;
    walk_step row = steps[step_count];

    bool in_bytes = to_bits < 8;
    uint64_t loose = row.count * to_bits % 8;
    loose |= in_bytes && (row.stride.from != 1 || row.stride.to != 1);
    start = place_bytes(start, from_bits, to_bits, &loose);
    *walk = (box_walk){
        .from = (const uint8_t *)item->from->data + start.from,
        .to = item->to ? (uint8_t *)item->to->data + start.to : NULL,
        .position = start.position,
        .bytes = box_bytes(&item->area, dims, item->dtype),
        .row_bytes = row.count * to_bits / 8,
        .from_dtype = (uint8_t)from_dtype,
        .to_dtype = (uint8_t)item->dtype,
        .from_shift = in_bytes ? 0 : (uint8_t)__builtin_ctz(from_bits / 8),
        .to_shift = in_bytes ? 0 : (uint8_t)__builtin_ctz(to_bits / 8),
        .records = item->records,
        .step_count = (uint8_t)step_count,
    };
    walk->from_stride = row.stride.from << walk->from_shift;
    walk->to_stride = row.stride.to << walk->to_shift;
    for (size_t i = 0; i < step_count; i++)
        walk->steps[i] =
            (walk_step){steps[i].count, place_bytes(steps[i].stride, from_bits, to_bits, &loose)};
    walk->in_vectors = walk_is_in_vectors(walk);
    char text[SHAPE_TEXT_BYTES];
    if (loose)
        return fail(COVEY_INVALID, "the rows of %s start or end inside a byte of %s",
                    box_text(&item->area, dims, text), covey_dtype_name(item->dtype));
    if (!walk->bytes) /* only a conversion to a wider type can make the size wrap */
        return fail(COVEY_LIMIT, "the tensor's size overflows 64 bits");
    return COVEY_OK;
}

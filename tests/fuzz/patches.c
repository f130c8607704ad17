/*
 * Patches for a set of blocks with gaps between their elements. Each step is a patch, whatever its
 * command.
 */
#include "rdma/tensors/patch.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <stdlib.h>
#include <string.h>

#define BLOCK_COUNT 5

static const covey_block shapes[BLOCK_COUNT] = {
    {.name = "w",
     .layout = {COVEY_BF16, 2, {3, 9000}, {9004, 1}},
     .whole = {20, 9000},
     .start = {0, 0}},
    {.name = "w",
     .layout = {COVEY_BF16, 2, {4, 50}, {2, 8}},
     .whole = {20, 9000},
     .start = {3, 100}},
    {.name = "bytes", .layout = {COVEY_U8, 1, {7}, {2}}},
    {.name = "packed", .layout = {COVEY_F4, 2, {3, 10}, {12, 1}}},
    {.name = "scalar", .layout = {.dtype = COVEY_F64}},
};

/* Whether any byte outside the block's elements is set. It clears the elements. */
static bool gaps_are_touched(covey_tensors *set, size_t index, uint64_t extent)
{
    const covey_block *block = covey_tensors_block(set, index);
    uint8_t *zeros = calloc(extent, 1);
    expect_ok(covey_tensors_put(set, index, zeros, block_bytes(block)));
    bool touched = memcmp(block->data, zeros, extent) != 0;
    free(zeros);
    return touched;
}

static bool patch_try(covey_tensors *set, const script *step)
{
    uint64_t before, after, again;
    expect_ok(covey_tensors_hash(set, &before));
    covey_status status = patch_apply(set, step->bytes, step->length);
    bool sound = taken(status);
    expect_ok(covey_tensors_hash(set, &after));
    expect(sound || (status == COVEY_CORRUPT && after == before));
    expect(patch_apply(set, step->bytes, step->length) == status);
    expect_ok(covey_tensors_hash(set, &again));
    expect(again == after);
    return sound;
}

bool fuzz_patches(const char *input, size_t size)
{
    covey_block blocks[BLOCK_COUNT];
    uint64_t extents[BLOCK_COUNT];
    for (size_t i = 0; i < BLOCK_COUNT; i++) {
        blocks[i] = shapes[i];
        expect_ok(covey_layout_bytes(&blocks[i].layout, &extents[i]));
        blocks[i].data = calloc(extents[i], 1);
    }
    covey_transport *transport;
    covey_tensors *set;
    expect_ok(covey_transport_create(NULL, &transport));
    expect_ok(covey_tensors_create(transport, blocks, BLOCK_COUNT, NULL, &set));
    bool sound = true;
    for (script step = script_open(input, size); script_next(&step);)
        sound &= patch_try(set, &step);
    for (size_t i = 0; i < BLOCK_COUNT; i++)
        expect(!gaps_are_touched(set, i, extents[i]));
    covey_tensors_release(set);
    covey_transport_destroy(transport);
    for (size_t i = 0; i < BLOCK_COUNT; i++)
        free(blocks[i].data);
    return sound;
}

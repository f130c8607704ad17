#include "tests/tensors/fixture.h"

#include <stdatomic.h>
#include <string.h>

TENSOR_SUITE(set);

Test(set, packs_its_blocks_into_one_zeroed_buffer)
{
    covey_tensors *tensors = set_of(BLOCKS({.name = "odd", .layout = {COVEY_U8, 1, {3}}},
                                           {.name = "none", .layout = {COVEY_F32, 2, {4, 0}}},
                                           {.name = "scalar", .layout = {COVEY_F64}}));
    const covey_block *odd = covey_tensors_block(tensors, 0);
    const covey_block *scalar = covey_tensors_block(tensors, 2);
    cr_assert(odd->buffer == scalar->buffer && (uintptr_t)scalar->data % 256 == 0);
    cr_assert(*(double *)scalar->data == 0 && odd->whole[0] == 3);
    cr_assert(!covey_tensors_block(tensors, 1)->data && !covey_tensors_block(tensors, 3));
    cr_assert(covey_tensors_count(tensors) == 3 && covey_tensors_bytes(tensors) == 11);
    size_t index;
    assert_ok(covey_tensors_find(tensors, "scalar", &index));
    cr_assert_eq(index, 2);
    assert_fails(covey_tensors_find(tensors, "even", &index), COVEY_NOT_FOUND, "\"even\"");
    covey_tensors_release(tensors);
}

static void count_release(void *count)
{
    ++*(_Atomic int *)count;
}

Test(set, registers_a_fused_tensor_once_and_says_when_it_is_let_go)
{
    int16_t fused[2][4] = {0};
    _Atomic int released = 0;
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(
        transport,
        BLOCKS({.name = "k", .layout = {COVEY_I16, 2, {2, 2}, {4, 1}}, .data = &fused[0][2]},
               {.name = "q", .layout = {COVEY_I16, 2, {2, 2}, {4, 1}}, .data = &fused[0][0]}),
        COVEY_OPTIONS(covey_tensors_options, .release = count_release, .release_arg = &released),
        &tensors));
    cr_assert(covey_tensors_block(tensors, 0)->buffer == covey_tensors_block(tensors, 1)->buffer);
    int16_t back[4];
    assert_ok(covey_tensors_put(tensors, 0, (int16_t[]){1, 2, 3, 4}, sizeof back));
    cr_assert(memcmp(fused, (int16_t[]){0, 0, 1, 2, 0, 0, 3, 4}, sizeof fused) == 0);
    assert_ok(covey_tensors_get(tensors, 0, back, sizeof back));
    cr_assert(back[0] == 1 && back[3] == 4);
    assert_fails(covey_tensors_get(tensors, 0, back, 2), COVEY_INVALID, "has 8 bytes, not 2");

    assert_fails(covey_finish(covey_tensors_drop(covey_tensors_retain(tensors), 0)), COVEY_INVALID,
                 "still has a reference");
    cr_assert_eq(released, 0);
    assert_ok(covey_finish(covey_tensors_drop(tensors, 0)));
    assert_eventually(atomic_load(&released) == 1);
}

static void refuse(const covey_block *blocks, size_t count, covey_status status, const char *part)
{
    covey_tensors *tensors;
    assert_fails(covey_tensors_create(transport, blocks, count, NULL, &tensors), status, part);
}

Test(set, may_hold_an_element_twice_but_is_then_not_saved)
{
    covey_layout four = {COVEY_F32, 1, {4}, {0}};
    covey_tensors *tensors =
        set_of(BLOCKS({.name = "w", .layout = four, .whole = {6}},
                      {.name = "w", .layout = four, .whole = {6}, .start = {2}}));
    assert_fails(covey_tensors_save(tensors, test_format("%s/w.safetensors", test_directory())),
                 COVEY_INVALID, "\"w\" both hold [2:4]");
    covey_tensors_release(tensors);
}

Test(set, refuses_bad_blocks_by_name)
{
    covey_layout four = {COVEY_F32, 1, {4}, {0}};
    refuse(BLOCKS({.layout = four}), COVEY_INVALID, "name is NULL");
    refuse(BLOCKS({.name = "w", .layout = {99}}), COVEY_INVALID, "\"w\": there is no dtype");
    refuse(BLOCKS({.name = "w", .layout = four, .whole = {6}, .start = {3}}), COVEY_OUT_OF_BOUNDS,
           "\"w\": in dimension 0");
    refuse(BLOCKS({.name = "w", .layout = four, .whole = {8}},
                  {.name = "w", .layout = four, .whole = {9}, .start = {4}}),
           COVEY_INVALID, "whole shape");
    covey_buffer *small;
    assert_ok(covey_buffer_alloc(transport, 15, NULL, &small));
    refuse(BLOCKS({.name = "w", .layout = four, .data = covey_buffer_data(small), .buffer = small}),
           COVEY_OUT_OF_BOUNDS, "inside its buffer");
    assert_ok(covey_finish(covey_buffer_drop(small, 0)));
}

Test(set, shards_unevenly_with_the_longer_parts_first)
{
    static const int64_t starts[] = {0, 2, 4, 5, 6};
    for (size_t rank = 0; rank < 4; rank++) {
        covey_block block = {.name = "w", .layout = {COVEY_F32, 2, {3, 6}}};
        assert_ok(covey_block_shard(&block, 1, rank, 4));
        cr_assert(block.start[1] == starts[rank] && block.whole[1] == 6);
        cr_assert_eq(block.layout.shape[1], starts[rank + 1] - starts[rank]);
        assert_fails(covey_block_shard(&block, 2, 0, 1), COVEY_OUT_OF_BOUNDS, "no dimension 2");
        assert_fails(covey_block_shard(&block, 0, 0, 0), COVEY_OUT_OF_BOUNDS, "no rank 0 of 0");
    }
}

Test(set, hashes_add_up_over_shards_and_see_values_places_and_names)
{
    int32_t values[2][2] = {{1, 2}, {3, 4}};
    covey_layout column = {COVEY_I32, 2, {2, 1}, {2, 1}}, square = {COVEY_I32, 2, {2, 2}, {0}};
    covey_tensors *sets[] = {
        set_of(BLOCKS({.name = "w", .layout = square, .data = values})),
        set_of(BLOCKS({"w", column, {2, 2}, {0, 0}, &values[0][0], NULL})),
        set_of(BLOCKS({"w", column, {2, 2}, {0, 1}, &values[0][1], NULL})),
        set_of(BLOCKS({.name = "w", .layout = {COVEY_I32, 2, {2, 2}, {1, 2}}, .data = values})),
        set_of(BLOCKS({.name = "v", .layout = square, .data = values}))};
    uint64_t whole = hash_of(sets[0]);
    cr_assert_eq(whole, hash_of(sets[1]) + hash_of(sets[2]));
    cr_assert(whole != hash_of(sets[3]) && whole != hash_of(sets[4]));
    values[1][1] ^= 1 << 30;
    cr_assert_neq(whole, hash_of(sets[0]));
    for (size_t i = 0; i < sizeof sets / sizeof *sets; i++)
        assert_ok(covey_finish(covey_tensors_drop(sets[i], 0)));
}

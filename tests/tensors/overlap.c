/* Targets that share memory, against an element-by-element look at what has landed. */
#include "rdma/tensors/reshard.h"
#include "rdma/tensors/set.h"
#include "tests/tensors/fixture.h"

#include <string.h>

TENSOR_SUITE(overlap);

#define CELLS 96
#define NAMES 3

static _Alignas(4096) uint16_t sources[CELLS], targets[CELLS];

static covey_status plan(covey_access direction, bool compares, covey_tensors *source,
                         covey_tensors *target, reshard *moves)
{
    const Covey__Tensors *other = &(direction == COVEY_READ ? source : target)->description;
    return reshard_create(direction == COVEY_READ ? target : source,
                          &(reshard_request){.direction = direction,
                                             .others = &other,
                                             .other_count = 1,
                                             .where = "there",
                                             .compares = compares},
                          moves);
}

static uint16_t element(const covey_block *block, int64_t row, int64_t column)
{
    const int64_t *strides = block->layout.strides;
    return ((uint16_t *)block->data)[row * strides[0] + column * strides[1]];
}

static bool is_right(const covey_block *source, const covey_block *target)
{
    bool right = true;
    for (int64_t row = 0; row < source->layout.shape[0]; row++)
        for (int64_t column = 0; column < source->layout.shape[1]; column++)
            right &= element(source, row, column) == element(target, row, column);
    return right;
}

/* Small enough, in a space small enough, that every kind of overlap is common. */
static void place_at_random(test_random *random, uint16_t *cells, covey_block *block)
{
    static const int64_t strides[][2] = {{4, 1}, {8, 1}, {8, 2}, {1, 4}, {0, 1}, {2, 1}, {12, 1}};
    memcpy(block->layout.strides, strides[random_below(random, 7)], sizeof *strides);
    block->data = cells + random_below(random, 14) * (random_below(random, 2) ? 4 : 1);
}

static void blocks_at_random(test_random *random, covey_block *from, covey_block *to)
{
    bool alike = random_below(random, 3) == 0;
    for (size_t i = 0; i < NAMES; i++) {
        from[i] =
            (covey_block){.name = (const char *[]){"a", "b", "c"}[i],
                          .layout = {COVEY_U16, 2, {1 + (int64_t)random_below(random, 3), 4}}};
        to[i] = from[i];
        place_at_random(random, sources, &from[i]);
        place_at_random(random, targets, &to[i]);
        if (alike) {
            to[i].layout = from[i].layout;
            to[i].data = targets + ((uint16_t *)from[i].data - sources);
        }
    }
}

Test(overlap, every_target_is_right_or_in_doubt)
{
    test_random random = random_start();
    size_t outcomes[2] = {0};
    for (int round = 0; round < 3000; round++) {
        covey_block from[NAMES], to[NAMES];
        blocks_at_random(&random, from, to);
        for (size_t i = 0; i < CELLS; i++)
            sources[i] = (uint16_t)(i + 1), targets[i] = 0;
        covey_tensors *source = set_of(from, NAMES), *target = set_of(to, NAMES);
        covey_access direction = round % 2 ? COVEY_READ : COVEY_WRITE;
        reshard moves;
        covey_status status = plan(direction, false, source, target, &moves);
        outcomes[status == COVEY_OK]++;
        if (status == COVEY_OK) {
            assert_ok(covey_finish(reshard_run(&moves, 0, moves.bucket_count, NULL)));
            for (size_t i = 0; i < NAMES; i++)
                cr_assert(is_right(&from[i], &to[i]), "round %d, tensor %zu", round, i);
            reshard_clear(&moves);
        } else {
            assert_fails(status, COVEY_INVALID, "shares memory");
        }
        assert_ok(covey_finish(covey_tensors_drop(source, 0)));
        assert_ok(covey_finish(covey_tensors_drop(target, 0)));
    }
    cr_assert(outcomes[0] > 300 && outcomes[1] > 300);
}

#define MATRIX(label, cells, rows, columns, ...)                                                   \
    ((covey_block){.name = (label),                                                                \
                   .layout = {COVEY_U16, 2, {rows, columns}, {__VA_ARGS__}},                       \
                   .data = (cells)})

/* The bytes that the two directions move, with no doubt left. */
static uint64_t bytes_moved(covey_tensors *source, covey_tensors *target)
{
    reshard read, write;
    assert_ok(plan(COVEY_READ, false, source, target, &read));
    assert_ok(plan(COVEY_WRITE, false, source, target, &write));
    uint64_t bytes = read.bytes;
    cr_assert_eq(write.bytes, bytes);
    reshard_clear(&read);
    reshard_clear(&write);
    covey_tensors_release(source);
    covey_tensors_release(target);
    return bytes;
}

Test(overlap, the_columns_of_a_fused_tensor_and_its_alternate_elements_are_apart)
{
    for (int64_t step = 1; step <= 2; step++) {
        covey_tensors *source =
            set_of(BLOCKS(MATRIX("q", sources, 4, 4, 4, 1), MATRIX("k", sources + 16, 4, 4, 4, 1)));
        covey_tensors *target = set_of(BLOCKS(MATRIX("q", targets, 4, 4, 8, step),
                                              MATRIX("k", targets + 7 - 3 * step, 4, 4, 8, step)));
        cr_assert_eq(bytes_moved(source, target), 64);
    }
}

Test(overlap, tensors_tied_on_both_sides_move_once_whatever_their_strides)
{
    covey_tensors *source =
        set_of(BLOCKS(MATRIX("embed", sources, 4, 4, 1, 4), MATRIX("head", sources, 4, 4, 1, 4)));
    covey_tensors *target =
        set_of(BLOCKS(MATRIX("embed", targets, 4, 4, 8, 1), MATRIX("head", targets, 4, 4, 8, 1)));
    cr_assert_eq(bytes_moved(source, target), 32);
}

Test(overlap, a_tensor_that_the_transfer_leaves_out_overlaps_nothing)
{
    covey_tensors *source = set_of(BLOCKS(MATRIX("q", sources, 2, 4, 4, 1)));
    covey_tensors *target =
        set_of(BLOCKS(MATRIX("q", targets, 2, 4, 4, 1), MATRIX("qk", targets, 4, 4, 4, 1)));
    cr_assert_eq(bytes_moved(source, target), 16);
}

Test(overlap, a_checkpoint_fills_tied_tensors_only_with_equal_values)
{
    const char *path = test_format("%s/model.safetensors", test_directory());
    covey_tensors *saved =
        set_of(BLOCKS(MATRIX("embed", sources, 4, 4, 0), MATRIX("head", sources + 16, 4, 4, 0)));
    covey_tensors *tied =
        set_of(BLOCKS(MATRIX("embed", targets, 4, 4, 0), MATRIX("head", targets, 4, 4, 0)));
    covey_tensors *expanded = set_of(BLOCKS(MATRIX("embed", targets, 4, 4, 0, 1)));
    for (uint16_t i = 0; i < 32; i++)
        sources[i] = i % 16;
    assert_ok(covey_tensors_save(saved, path));
    assert_ok(covey_tensors_fill(tied, path));
    cr_assert(memcmp(targets, sources, 32) == 0);
    assert_fails(covey_tensors_fill(expanded, path), COVEY_INVALID, "repeat its elements");
    sources[31]++;
    assert_ok(covey_tensors_save(saved, path));
    assert_fails(covey_tensors_fill(tied, path), COVEY_INVALID, "their values differ");
    covey_tensors_release(saved);
    covey_tensors_release(tied);
    covey_tensors_release(expanded);
}

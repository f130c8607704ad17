/* Syncs between dtypes. tests/tensors has the conversions of single values. */
#include "tests/weights/ends.h"

#include <string.h>

#define COLUMNS 96

TestSuite(casts, .init = rig_start, .fini = ends_stop);

/* Part `rank` of `ranks` along `dimension` of one matrix. */
static covey_tensors *matrix(covey_dtype dtype, uint32_t dimension, size_t rank, size_t ranks)
{
    covey_block block = {.name = "w", .layout = {dtype, 2, {ROWS, COLUMNS}}};
    assert_ok(covey_block_shard(&block, dimension, rank, ranks));
    return set_from(&block, 1);
}

/* The top half of a float between 1 and 2, and so a bf16. */
static uint16_t top_bits(const covey_block *block, int64_t index, uint64_t version)
{
    int64_t row = block->start[0] + index / block->layout.shape[1];
    int64_t column = block->start[1] + index % block->layout.shape[1];
    return (uint16_t)(0x3f80 + (row * 7 + column * 3 + (int64_t)version) % 127);
}

/* As f32 each value is a little less than its bf16, which only rounding, not cutting, gives. */
static void fill(covey_tensors *tensors, uint64_t version)
{
    const covey_block *block = covey_tensors_block(tensors, 0);
    for (int64_t i = 0; i < block->layout.shape[0] * block->layout.shape[1]; i++) {
        if (block->layout.dtype == COVEY_BF16)
            ((uint16_t *)block->data)[i] = top_bits(block, i, version);
        else
            ((uint32_t *)block->data)[i] = ((uint32_t)top_bits(block, i, version) << 16) - 5;
    }
}

static void assert_holds(covey_weights *generator, uint64_t version)
{
    const covey_block *block = covey_tensors_block(covey_weights_current(generator, NULL), 0);
    bool right = true;
    for (int64_t i = 0; i < block->layout.shape[0] * block->layout.shape[1]; i++)
        right &= block->layout.dtype == COVEY_BF16
                     ? ((uint16_t *)block->data)[i] == top_bits(block, i, version)
                     : ((uint32_t *)block->data)[i] == (uint32_t)top_bits(block, i, version) << 16;
    cr_assert(right);
}

/* Two publishers' rows go to two generators with one block of columns, the second by relay on tcp.
 */
static void check_casts(covey_dtype from, covey_dtype to, const char *backend, bool spare)
{
    covey_tensors *rows[] = {matrix(from, 0, 0, 2), matrix(from, 0, 1, 2)};
    covey_weights *sources[] = {publisher_of(rows[0], 0, 2), publisher_of(rows[1], 1, 2)};
    covey_weights *generators[2];
    for (size_t i = 0; i < 2; i++)
        generators[i] =
            subscriber_with(matrix(to, 1, 1, 3),
                            (covey_subscriber_options){
                                .backend = backend, .spare = spare ? matrix(to, 1, 1, 3) : NULL});
    for (uint64_t version = 1; version <= 3; version++) {
        fill(rows[0], version);
        fill(rows[1], version);
        covey_future *other = covey_weights_publish(sources[1], version, NULL);
        sync_all(sources[0], version, generators, 2);
        assert_ok(covey_finish(other));
        for (size_t i = 0; i < 2; i++) {
            assert_holds(generators[i], version);
            cr_assert_eq(last(generators[i]).bytes, ROWS * COLUMNS / 3 * sizeof(uint16_t));
        }
        cr_assert_eq(last(generators[0]).relayed + last(generators[1]).relayed, backend != NULL);
    }
    close_ends();
    assert_ok(covey_weights_hub_spawn(rig.ctx, &rig.hub));
}

Test(casts, the_narrower_type_crosses_every_link)
{
    for (int way = 0; way < 8; way++)
        check_casts(way & 1 ? COVEY_F32 : COVEY_BF16, way & 1 ? COVEY_BF16 : COVEY_F32,
                    way & 2 ? "tcp" : NULL, way & 4);
}

Test(casts, verify_sees_a_bit_that_the_publishers_type_does_not_have)
{
    covey_tensors *narrow = matrix(COVEY_BF16, 0, 0, 1), *wide = matrix(COVEY_F32, 0, 0, 1);
    covey_weights *generator = subscriber_of(wide, NULL, NULL, 0, 0);
    assert_fails(covey_finish(covey_weights_verify(generator, NULL)), COVEY_INVALID, "no version");
    fill(narrow, 1);
    sync_all(publisher_of(narrow, 0, 1), 1, &generator, 1);
    ((uint32_t *)covey_tensors_block(wide, 0)->data)[77] ^= 1;
    assert_fails(covey_finish(covey_weights_verify(generator, NULL)), COVEY_CORRUPT,
                 "tensor \"w\" differs from version 1");
}

Test(casts, a_latecomer_gets_a_kept_version_converted)
{
    covey_tensors *wide = matrix(COVEY_F32, 0, 0, 1);
    fill(wide, 4);
    assert_ok(covey_finish(covey_weights_publish(publisher_of(wide, 0, 1), 4, SYNC(.keep = true))));
    covey_weights *late = subscriber_of(matrix(COVEY_BF16, 1, 0, 2), NULL, NULL, 0, 0);
    assert_ok(covey_finish(covey_weights_update(late, 0, NULL)));
    assert_holds(late, 4);
}

Test(casts, tied_weights_are_converted_and_moved_once)
{
    static float trained[1024];
    static uint16_t serving[1024];
    for (size_t i = 0; i < 1024; i++)
        trained[i] = 2.0F;
    covey_layout wide = {COVEY_F32, 1, {1024}, {0}}, narrow = {COVEY_BF16, 1, {1024}, {0}};
    covey_weights *source =
        publisher_of(set_from(BLOCKS({.name = "embed", .layout = wide, .data = trained},
                                     {.name = "head", .layout = wide, .data = trained})),
                     0, 1);
    covey_weights *generator =
        subscriber_of(set_from(BLOCKS({.name = "embed", .layout = narrow, .data = serving},
                                      {.name = "head", .layout = narrow, .data = serving})),
                      NULL, NULL, 0, 0);
    sync_all(source, 1, &generator, 1);
    cr_assert(serving[0] == 0x4000 && serving[1023] == 0x4000);
    cr_assert_eq(last(generator).bytes, sizeof serving);
}

Test(casts, only_floating_types_convert)
{
    covey_future *published = covey_weights_publish(publisher_of(matrix(COVEY_F32, 0, 0, 1), 0, 1),
                                                    1, SYNC(.subscribers = 1));
    covey_weights *generator = subscriber_of(matrix(COVEY_I32, 0, 0, 1), NULL, NULL, 0, 0);
    assert_fails(covey_finish(covey_weights_update(generator, 0, NULL)), COVEY_INVALID,
                 "\"w\" is I32 here, but F32 at the publishers");
    assert_status(covey_finish(published), COVEY_INVALID);
}

Test(casts, a_publisher_holds_no_more_than_one_extra_copy)
{
    covey_weights *source = publisher_of(matrix(COVEY_F32, 0, 0, 1), 0, 1), *generators[3];
    const covey_dtype dtypes[] = {COVEY_BF16, COVEY_F16, COVEY_F8_E5M2};
    assert_ok(covey_finish(covey_weights_publish(source, 1, SYNC(.keep = true))));
    for (size_t i = 0; i < 3; i++) {
        generators[i] = subscriber_of(matrix(dtypes[i], 0, 0, 1), NULL, NULL, 0, 0);
        covey_status status = covey_finish(covey_weights_update(generators[i], 0, NULL));
        assert_status(status, i < 2 ? COVEY_OK : COVEY_LIMIT);
    }
    assert_contains(covey_error(), "so many dtypes");

    close_end(generators[0]);
    close_end(generators[1]);
    covey_weights_withdraw(source);
    assert_ok(covey_finish(covey_weights_publish(source, 2, SYNC(.timeout = COVEY_FOREVER))));
    cr_assert_eq(last(source).missed, 1);
}

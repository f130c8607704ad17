/* Sending only what has changed. */
#include "tests/weights/ends.h"

#define TALL 512
#define WIDE 384
#define WHOLE_BYTES ((uint64_t)TALL * WIDE * sizeof(uint16_t))

/* The model as bf16. Publishers have it as that or as f32, and so do subscribers. */
static uint16_t model[TALL][WIDE];
static test_random dice;

static void deltas_start(void)
{
    rig_start();
    dice = random_start();
    for (size_t i = 0; i < (size_t)TALL * WIDE; i++)
        model[i / WIDE][i % WIDE] = (uint16_t)(0x3000 + random_below(&dice, 0x1000));
}

TestSuite(deltas, .init = deltas_start, .fini = ends_stop);

static covey_tensors *part(covey_dtype dtype, uint32_t dimension, size_t rank, size_t ranks)
{
    covey_block block = {.name = "w", .layout = {dtype, 2, {TALL, WIDE}}};
    assert_ok(covey_block_shard(&block, dimension, rank, ranks));
    return set_from(&block, 1);
}

/* Writes the model into the set, or else compares with it. */
static bool visit(const covey_tensors *tensors, bool fill)
{
    const covey_block *block = covey_tensors_block(tensors, 0);
    uint16_t *narrow = block->data;
    uint32_t *wide = block->data;
    bool same = true;
    for (int64_t i = 0, columns = block->layout.shape[1]; i < block->layout.shape[0] * columns;
         i++) {
        uint16_t value = model[block->start[0] + i / columns][block->start[1] + i % columns];
        if (block->layout.dtype == COVEY_BF16)
            same &= (fill ? narrow[i] = value : narrow[i]) == value;
        else
            same &= (fill ? wide[i] = (uint32_t)value << 16 : wide[i]) == (uint32_t)value << 16;
    }
    return same;
}

/* Nudges one element in `one_in`. */
static void train(size_t one_in)
{
    for (size_t i = 0; i < (size_t)TALL * WIDE; i++)
        model[i / WIDE][i % WIDE] += !random_below(&dice, one_in);
}

static covey_weights *generator_of(covey_tensors *tensors, covey_tensors *spare, covey_delta delta)
{
    return subscriber_with(
        tensors, (covey_subscriber_options){.spare = spare, .backend = "tcp", .delta = delta});
}

/* Syncs the model, and gives how many of the generators got a delta. */
static size_t step(trainer source, uint64_t version, covey_weights **generators, size_t count)
{
    size_t deltas = 0;
    (void)visit(source.tensors, true);
    sync_all(source.weights, version, generators, count);
    for (size_t i = 0; i < count; i++) {
        cr_assert(visit(covey_weights_current(generators[i], NULL), false));
        deltas += last(generators[i]).delta;
    }
    return deltas;
}

static trainer trainer_of(covey_dtype dtype, covey_delta delta)
{
    covey_tensors *tensors = part(dtype, 0, 0, 1);
    return (trainer){tensors, publisher_with(tensors, (covey_publisher_options){.delta = delta})};
}

Test(deltas, go_to_layouts_that_overlap_and_through_relays_whatever_the_dtypes)
{
    for (int way = 0; way < 8; way++) {
        covey_dtype from = way & 1 ? COVEY_F32 : COVEY_BF16, to = way & 2 ? COVEY_F32 : COVEY_BF16;
        trainer source = trainer_of(from, COVEY_DELTA_ALWAYS);
        covey_weights *generators[7];
        for (size_t i = 0; i < 7;
             i++) { /* five alike, which form a tree, and two that cross them */
            uint32_t dimension = i == 6;
            size_t rank = i >= 5, ranks = i < 5 ? 1 : 3;
            generators[i] = generator_of(part(to, dimension, rank, ranks),
                                         way & 4 ? part(to, dimension, rank, ranks) : NULL, 0);
        }
        cr_assert_eq(step(source, 1, generators, 7), 0);
        for (uint64_t version = 2; version <= 4; version++) {
            train(100);
            cr_assert_eq(step(source, version, generators, 7), 7);
            cr_assert(last(generators[0]).bytes && last(generators[0]).bytes < WHOLE_BYTES / 30);
            cr_assert(last(source.weights).delta && last(source.weights).bytes < WHOLE_BYTES / 15);
        }
        close_ends();
        assert_ok(covey_weights_hub_spawn(rig.ctx, &rig.hub));
    }
}

Test(deltas, go_from_shard_to_shard)
{
    covey_tensors *rows[3];
    covey_weights *sources[3], *generators[2];
    for (size_t i = 0; i < 3; i++)
        sources[i] = publisher_of(rows[i] = part(COVEY_F32, 0, i, 3), i, 3);
    for (size_t i = 0; i < 2; i++)
        generators[i] = generator_of(part(COVEY_BF16, 1, i, 2), NULL, COVEY_DELTA_ALWAYS);
    for (uint64_t version = 1; version <= 3; version++) {
        covey_future *others[2];
        train(100);
        for (size_t i = 0; i < 2; i++) {
            (void)visit(rows[i + 1], true);
            others[i] = covey_weights_publish(sources[i + 1], version, NULL);
        }
        cr_assert_eq(step((trainer){rows[0], sources[0]}, version, generators, 2),
                     version > 1 ? 2 : 0);
        finish_all(others, 2);
        cr_assert_eq(last(sources[0]).bytes + last(sources[1]).bytes + last(sources[2]).bytes,
                     last(generators[0]).bytes + last(generators[1]).bytes);
    }
}

Test(deltas, give_way_to_a_whole_copy_for_dense_changes_latecomers_and_changed_copies)
{
    trainer source = trainer_of(COVEY_BF16, COVEY_DELTA_ALWAYS);
    covey_weights *generators[2] = {generator_of(part(COVEY_BF16, 0, 0, 1), NULL, 0)};
    cr_assert_eq(step(source, 1, generators, 1), 0);
    cr_assert(step(source, 2, generators, 1) == 1 && last(generators[0]).bytes == 0);
    train(1);
    cr_assert(step(source, 3, generators, 1) == 0 && last(generators[0]).bytes == WHOLE_BYTES);

    train(100);
    generators[1] = generator_of(part(COVEY_BF16, 0, 0, 1), NULL, 0);
    cr_assert(step(source, 4, generators, 2) == 1 && last(generators[0]).delta);

    train(100);
    ((uint8_t *)covey_tensors_block(covey_weights_current(generators[0], NULL), 0)->data)[99] ^= 64;
    (void)step(source, 5, generators, 2);
    cr_assert(!last(generators[0]).delta && last(generators[0]).bytes > WHOLE_BYTES);
}

Test(deltas, go_on_after_the_publishers_memory_has_moved)
{
    trainer source = trainer_of(COVEY_F32, COVEY_DELTA_ALWAYS);
    covey_weights *generator = generator_of(part(COVEY_BF16, 0, 0, 1), NULL, 0);
    for (uint64_t version = 1; version <= 3; version++) {
        train(100);
        cr_assert_eq(step(source, version, &generator, 1), version > 1);
        source.tensors = part(COVEY_F32, 0, 0, 1);
        assert_ok(covey_finish(covey_weights_replace(source.weights, source.tensors, NULL)));
        covey_tensors_release(source.tensors);
    }
}

Test(deltas, a_layout_that_comes_back_after_many_versions_is_served_again)
{
    trainer source = trainer_of(COVEY_F32, COVEY_DELTA_ALWAYS);
    covey_weights *generator = generator_of(part(COVEY_BF16, 0, 0, 1), NULL, 0);
    cr_assert_eq(step(source, 1, &generator, 1), 0);
    for (uint64_t version = 2; version < 10; version++)
        assert_ok(covey_finish(covey_weights_publish(source.weights, version, SOON)));
    for (uint64_t version = 10; version < 12; version++) {
        train(100);
        cr_assert_eq(step(source, version, &generator, 1), version > 10);
    }
}

Test(deltas, are_not_used_on_one_host_unless_an_end_insists_and_none_refuses)
{
    trainer source = trainer_of(COVEY_BF16, COVEY_DELTA_AUTO);
    covey_weights *generators[] = {
        generator_of(part(COVEY_BF16, 0, 0, 3), NULL, COVEY_DELTA_AUTO),
        generator_of(part(COVEY_BF16, 0, 1, 3), NULL, COVEY_DELTA_NEVER),
        subscriber_with(part(COVEY_BF16, 0, 2, 3),
                        (covey_subscriber_options){.delta = COVEY_DELTA_ALWAYS})};
    cr_assert_eq(step(source, 1, generators, 3), 0);
    train(100);
    cr_assert(step(source, 2, generators, 3) == 1 && last(generators[2]).delta);

    close_end(source.weights);
    close_end(generators[0]);
    close_end(generators[1]);
    source = trainer_of(COVEY_BF16, COVEY_DELTA_NEVER);
    covey_future *published = covey_weights_publish(source.weights, 3, SYNC(.subscribers = 1));
    assert_fails(covey_finish(covey_weights_update(generators[2], 3, NULL)), COVEY_INVALID,
                 "the subscriber insists on deltas, which the publishers refuse");
    assert_status(covey_finish(published), COVEY_INVALID);
}

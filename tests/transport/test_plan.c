/* Plans, against the same copies done by a plain loop. */
#include "tests/transport/rig.h"

#include <stdlib.h>
#include <string.h>

#define BUFFERS 3
#define CELLS 8 /* in each buffer; a range stays in its own, so that no two overlap */
#define CELL ((uint64_t)16 << 10)
#define RANGES ((size_t)BUFFERS * CELLS)

TestSuite(plan, .init = pair_start, .fini = pair_finish);

typedef struct {
    covey_buffer *locals[BUFFERS];
    covey_handle remotes[BUFFERS];
    uint8_t *local_model[BUFFERS], *remote_model[BUFFERS];
    covey_range ranges[RANGES];
    covey_stride strides[RANGES][3];
} scene;

static void range_invent(scene *world, size_t i, test_random *random)
{
    covey_range *range = &world->ranges[i];
    uint64_t bytes = random_below(random, 40), local = bytes, remote = bytes;
    *range = (covey_range){
        view_of(world->locals[i % BUFFERS], i / BUFFERS * CELL + random_below(random, 16), bytes),
        &world->remotes[i / CELLS], i % CELLS * CELL + random_below(random, 16), world->strides[i],
        random_below(random, 4)};
    for (size_t level = range->stride_count; level-- > 0;) {
        covey_stride *stride = &world->strides[i][level];
        *stride = (covey_stride){random_below(random, 7), local + random_below(random, 2) * 3,
                                 remote + random_below(random, 2) * 5};
        local = stride->local * stride->count;
        remote = stride->remote * stride->count;
    }
}

static void model_move(scene *world, size_t i, covey_access direction)
{
    const covey_range *range = &world->ranges[i];
    uint64_t repeats = 1;
    for (size_t level = 0; level < range->stride_count; level++)
        repeats *= range->strides[level].count;
    for (uint64_t n = 0; n < repeats; n++) {
        uint8_t *local = world->local_model[i % BUFFERS] + range->local.offset;
        uint8_t *remote = world->remote_model[i / CELLS] + range->offset;
        uint64_t rest = n;
        for (size_t level = 0; level < range->stride_count; rest /= range->strides[level++].count) {
            local += rest % range->strides[level].count * range->strides[level].local;
            remote += rest % range->strides[level].count * range->strides[level].remote;
        }
        memcpy(direction == COVEY_WRITE ? remote : local, direction == COVEY_WRITE ? local : remote,
               range->local.bytes);
    }
}

static void scene_compare(const scene *world)
{
    for (size_t i = 0; i < BUFFERS; i++) {
        uint8_t *local = buffer_load(world->locals[i], 0, CELLS * CELL),
                *remote = far_load(&far, &world->remotes[i]);
        cr_assert(memcmp(local, world->local_model[i], CELLS * CELL) == 0);
        cr_assert(memcmp(remote, world->remote_model[i], CELLS * CELL) == 0);
        free(local);
        free(remote);
    }
}

static void scene_play(scene *world, covey_access direction, test_random *random)
{
    uint32_t some[RANGES];
    size_t count = 0;
    for (size_t i = 0; i < RANGES; i++)
        range_invent(world, i, random);
    covey_plan *plan;
    assert_ok(covey_plan_create(here.transport, direction, world->ranges, RANGES, &plan));
    for (size_t i = RANGES; i-- > 0;) {
        if (random_below(random, 2)) {
            some[count++] = (uint32_t)i;
            model_move(world, i, direction);
        }
    }
    assert_ok(covey_finish(covey_plan_run_some(plan, some, count, NULL)));
    scene_compare(world);
    COVEY_AUTO covey_future *run = covey_plan_run(plan, NULL);
    covey_plan_destroy(plan);
    assert_ok(covey_wait(run));
    for (size_t i = 0; i < RANGES; i++)
        model_move(world, i, direction);
    scene_compare(world);
}

Test(plan, random_strided_ranges_match_a_plain_loop)
{
    test_random random = random_start();
    scene world;
    for (uint8_t i = 0; i < BUFFERS; i++) {
        world.locals[i] = side_buffer(&here, CELLS * CELL, 0, 1 + i);
        world.remotes[i] = far_buffer(&far, CELLS * CELL, 0, 11 + i);
        world.local_model[i] = buffer_load(world.locals[i], 0, CELLS * CELL);
        world.remote_model[i] = far_load(&far, &world.remotes[i]);
    }
    for (int round = 0; round < 6; round++)
        scene_play(&world, round % 2 ? COVEY_READ : COVEY_WRITE, &random);
    for (size_t i = 0; i < BUFFERS; i++) {
        free(world.local_model[i]);
        free(world.remote_model[i]);
    }
}

Test(plan, moves_a_column_of_more_rows_than_a_batch_holds)
{
    enum {
        WIDTH = 1536,
        PITCH = 1601
    };
    const uint64_t rows = rig_large() / WIDTH | 3;
    covey_buffer *source = side_buffer(&here, rows * PITCH, 0, 1);
    covey_handle target = far_buffer(&far, rows * WIDTH, 0, 0);
    covey_range column = {view_of(source, 7, WIDTH), &target, 0,
                          &(covey_stride){rows, PITCH, WIDTH}, 1};
    covey_plan *plan;
    assert_ok(covey_plan_create(here.transport, COVEY_WRITE, &column, 1, &plan));
    assert_ok(covey_finish(covey_plan_run(plan, NULL)));
    uint8_t *found = far_load(&far, &target), expected[WIDTH];
    for (uint64_t row = 0; row < rows; row++) {
        pattern_make(expected, WIDTH, 1, 7 + row * PITCH);
        assert_true(memcmp(found + row * WIDTH, expected, WIDTH) == 0);
    }
    free(found);
    covey_plan_destroy(plan);
}

#define PAGE 520
#define PAGES 16
#define LAYER ((uint64_t)PAGE * PAGES)

static covey_plan *two_layers(covey_buffer *local, const covey_handle *remote)
{
    covey_pages layers[] = {{view_of(local, 0, LAYER), remote, 0, PAGE, 0, 0},
                            {view_of(local, LAYER, LAYER), remote, LAYER, PAGE, 0, 0}};
    covey_plan *plan;
    assert_ok(covey_plan_create_paged(here.transport, COVEY_WRITE, layers, 2, &plan));
    return plan;
}

Test(plan, moves_pages_by_separate_indices_in_every_layer)
{
    covey_handle target = far_buffer(&far, 2 * LAYER, 0, 0);
    covey_plan *plan = two_layers(side_buffer(&here, 2 * LAYER, 0, 1), &target);
    const uint32_t from[] = {15, 3, 4, 0}, to[] = {0, 8, 9, 15};
    assert_ok(covey_finish(covey_plan_prepare(plan, NULL)));
    cr_assert(far_holds(&far, &target, 0, 2 * LAYER, 0, 0));
    assert_ok(covey_finish(covey_plan_run_pages(plan, from, to, 4, NULL)));
    for (uint64_t layer = 0; layer < 2 * LAYER; layer += LAYER) {
        for (size_t i = 0; i < 4; i++)
            cr_assert(far_holds(&far, &target, layer + (uint64_t)to[i] * PAGE, PAGE, 1,
                                layer + (uint64_t)from[i] * PAGE));
        cr_assert(far_holds(&far, &target, layer + PAGE, 7 * (uint64_t)PAGE, 0, 0));
    }
    assert_fails(covey_finish(covey_plan_run_pages(plan, from, (uint32_t[]){PAGES}, 1, NULL)),
                 COVEY_OUT_OF_BOUNDS, "remote page 16");
    assert_status(covey_finish(covey_plan_run(plan, NULL)), COVEY_INVALID);
    assert_ok(far_drop(&far, &target));
    assert_status(covey_finish(covey_plan_run_pages(plan, from, to, 4, NULL)), COVEY_STALE);
    covey_plan_destroy(plan);
}

Test(plan, pages_keep_to_a_grant)
{
    covey_handle whole = far_buffer(&far, 2 * LAYER, 0, 0);
    covey_handle grant = far_grant(&far, &whole, covey_transport_id(here.transport),
                                   (covey_span){PAGE, PAGE}, (covey_span){LAYER + PAGE, PAGE}, 0);
    covey_plan *plan = two_layers(side_buffer(&here, 2 * LAYER, 0, 1), &grant);
    const uint32_t from[] = {5, 6}, to[] = {1, 2};
    assert_fails(covey_finish(covey_plan_run_pages(plan, from, to, 2, NULL)), COVEY_OUT_OF_BOUNDS,
                 "page 2 lies outside the grant");
    cr_assert(far_holds(&far, &whole, 0, 2 * LAYER, 0, 0));
    assert_ok(covey_finish(covey_plan_run_pages(plan, from, to, 1, NULL)));
    cr_assert(far_holds(&far, &whole, LAYER + PAGE, PAGE, 1, LAYER + 5 * (uint64_t)PAGE));
    assert_ok(far_revoke(&far, &grant));
    assert_status(covey_finish(covey_plan_run_pages(plan, from, to, 1, NULL)), COVEY_STALE);
    covey_plan_destroy(plan);
}

Test(plan, refuses_bad_ranges_and_outlives_its_buffers)
{
    covey_buffer *source = side_buffer(&here, KIB, 0, 1);
    covey_handle target = far_buffer(&far, KIB, 0, 0);
    covey_stride stride = {4, 256, 342};
    covey_range ranges[] = {{view_of(source, 0, 8), &target, 0, NULL, 0},
                            {view_of(source, 0, 8), &target, 0, &stride, 1}};
    covey_plan *plan;
    assert_fails(covey_plan_create(here.transport, COVEY_WRITE, ranges, 2, &plan),
                 COVEY_OUT_OF_BOUNDS, "range 1: ");
    stride = (covey_stride){UINT64_MAX, 2, 2};
    assert_status(covey_plan_create(here.transport, COVEY_WRITE, ranges, 2, &plan),
                  COVEY_OUT_OF_BOUNDS);
    assert_ok(covey_plan_create(here.transport, COVEY_WRITE, ranges, 1, &plan));
    assert_fails(covey_finish(covey_plan_run_some(plan, (uint32_t[]){1}, 1, NULL)),
                 COVEY_OUT_OF_BOUNDS, "no range 1");
    assert_ok(covey_finish(covey_plan_run_some(plan, (uint32_t[]){0}, 1, NULL)));
    assert_ok(covey_finish(covey_buffer_drop(source, PATIENCE)));
    assert_fails(covey_finish(covey_plan_run(plan, NULL)), COVEY_STALE, "local buffer");
    covey_plan_destroy(plan);
}

/* What a piece of a plan costs, at a usual number of pieces and at ten times that. */
#include "bench/bench.h"

#include "base/status.h"

#include <covey/plan.h>
#include <stdlib.h>
#include <string.h>

#define PIECES 4096
#define PIECE_BYTES 256

/* The pieces that each figure is timed over, whatever the plan's size. */
#define TIMED_PIECES 409600

typedef struct {
    double create, run, copy;
} piece_costs;

static const struct {
    uint64_t factor;
    const char *create, *run, *copy;
} sizes[] = {{1, "create", "run", "memcpy"}, {10, "create_10x", "run_10x", "memcpy_10x"}};

/* Both buffers are one transport's, so that the floor can copy between the very same pages. */
typedef struct {
    covey_transport *transport;
    covey_buffer *source, *target;
    covey_range *ranges;
} scene;

static covey_status create_time(const scene *world, uint64_t count, uint64_t rounds, double *cost)
{
    int64_t start = clock_now();
    for (uint64_t i = 0; i < rounds; i++) {
        covey_plan *plan;
        COVEY_TRY(covey_plan_create(world->transport, COVEY_WRITE, world->ranges, count, &plan));
        covey_plan_destroy(plan);
    }
    *cost = bench_ns_each(rounds * count, start);
    return COVEY_OK;
}

static covey_status run_time(const scene *world, uint64_t count, uint64_t rounds, double *cost)
{
    covey_plan *plan;
    COVEY_TRY(covey_plan_create(world->transport, COVEY_WRITE, world->ranges, count, &plan));
    covey_status status = covey_finish(covey_plan_run(plan, NULL));
    int64_t start = clock_now();
    for (uint64_t i = 0; i < rounds && status == COVEY_OK; i++)
        status = covey_finish(covey_plan_run(plan, NULL));
    *cost = bench_ns_each(rounds * count, start);
    covey_plan_destroy(plan);
    return status;
}

static double copy_time(const scene *world, uint64_t count, uint64_t rounds)
{
    char *to = covey_buffer_data(world->target);
    const char *from = covey_buffer_data(world->source);
    int64_t start = clock_now();
    for (uint64_t i = 0; i < rounds; i++)
        for (const covey_range *range = world->ranges; range < world->ranges + count; range++)
            memcpy(to + range->offset, from + range->local.offset, range->local.bytes);
    return bench_ns_each(rounds * count, start);
}

static covey_status size_measure(const scene *world, uint64_t count, uint64_t rounds,
                                 piece_costs *costs)
{
    char *to = covey_buffer_data(world->target), *from = covey_buffer_data(world->source);
    memset(to, 0, count * PIECE_BYTES);
    /* In reverse order, so that no two can be joined. */
    for (uint64_t i = 0; i < count; i++) {
        world->ranges[i] = (covey_range){.local = {world->source, i * PIECE_BYTES, PIECE_BYTES, 0},
                                         .remote = covey_buffer_handle(world->target),
                                         .offset = (count - 1 - i) * PIECE_BYTES};
        memset(from + i * PIECE_BYTES, (int)(i % 255 + 1), PIECE_BYTES);
    }
    COVEY_TRY(create_time(world, count, rounds, &costs->create));
    COVEY_TRY(run_time(world, count, rounds, &costs->run));
    for (uint64_t i = 0; i < count; i++)
        if (memcmp(to + world->ranges[i].offset, from + i * PIECE_BYTES, PIECE_BYTES) != 0)
            return fail(COVEY_CORRUPT, "the target differs from the source");
    costs->copy = copy_time(world, count, rounds);
    return COVEY_OK;
}

static covey_status growth_measure(bench *run, scene *world, uint64_t usual)
{
    uint64_t bytes = 10 * usual * PIECE_BYTES;
    COVEY_TRY(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .backend = "shm"),
                                     &world->transport));
    COVEY_TRY(covey_buffer_alloc(world->transport, bytes, NULL, &world->source));
    COVEY_TRY(covey_buffer_alloc(world->transport, bytes, NULL, &world->target));
    while (bench_next(run)) {
        piece_costs costs[2];
        for (size_t i = 0; i < 2; i++) {
            uint64_t count = usual * sizes[i].factor;
            COVEY_TRY(
                size_measure(world, count, bench_scale(run, TIMED_PIECES) / count, &costs[i]));
            bench_record_extra(run, sizes[i].create, costs[i].create, "ns");
            bench_record_extra(run, sizes[i].run, costs[i].run, "ns");
            bench_record_extra(run, sizes[i].copy, costs[i].copy, "ns");
        }
        bench_record(run, costs[1].run / costs[0].run);
    }
    return COVEY_OK;
}

BENCH_EXTRA_WORKLOAD(plan_growth, "ratio",
                     "Cost of running a piece of 256 bytes on shm, 40,960 against 4,096")
{
    uint64_t usual = bench_scale(run, PIECES);
    scene world = {.ranges = calloc(10 * usual, sizeof(covey_range))};
    covey_status status = world.ranges ? growth_measure(run, &world, usual) : fail_no_memory();
    covey_transport_destroy(world.transport);
    free(world.ranges);
    return status;
}

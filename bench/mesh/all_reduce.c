/* A group's all-reduce, in place, on memory from malloc. bench/peers has the same for its peers. */
#include "base/status.h"
#include "bench/actors/stage.h"

#include <covey/group.h>
#include <stdio.h>
#include <stdlib.h>

#define LARGE ((uint64_t)16 << 20)

/* Each workload has a process to itself. */
static struct {
    unsigned ranks;
    uint64_t elements, times;
    const char *backend;
    double unit; /* in nanoseconds */
} plan;

typedef struct {
    covey_group *group;
    float *values;
} summer;

/* The request holds the number of elements, how often to add them up, and whether to use `tcp`. */
static covey_status on_sum(covey_ctx *ctx, summer *self, const Covey__Values *asked)
{
    size_t elements = (size_t)asked->integers[0], ranks = covey_rank_count(ctx);
    int64_t times = asked->integers[1];
    if (!self->group) {
        const char *backend = asked->integers[2] ? "tcp" : NULL;
        COVEY_TRY(covey_finish(covey_group_join(
            ctx, COVEY_OPTIONS(covey_group_options, .backend = backend), &self->group)));
        if (!(self->values = malloc(elements * sizeof(float))))
            return fail_no_memory();
    }
    for (size_t i = 0; i < elements; i++)
        self->values[i] = (float)(i % 1000);
    COVEY_TRY(covey_finish(covey_group_barrier(self->group, NULL)));
    int64_t start = clock_now();
    float factor = 1;
    for (int64_t i = 0; i < times; i++) {
        if (i && i % 32 == 0) { /* before the values overflow; only `allreduce_small` gets here */
            self->values[elements - 1] /= factor;
            factor = 1;
        }
        COVEY_TRY(covey_finish(covey_group_all_reduce(self->group, self->values, self->values,
                                                      elements, COVEY_F32, COVEY_SUM, NULL)));
        factor *= (float)ranks;
    }
    COVEY_TRY(covey_finish(covey_group_barrier(self->group, NULL)));
    Bench__Count took = BENCH__COUNT__INIT;
    took.value = clock_now() - start;
    for (size_t i = 0; i < elements; i++) {
        if (self->values[i] != (float)(i % 1000) * factor)
            return fail(COVEY_CORRUPT, "element %zu of the sum is %g", i, self->values[i]);
    }
    return covey_reply(ctx, &took.base);
}

static void summer_end(covey_ctx *ctx, summer *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_group_close(self->group));
    free(self->values);
}

COVEY_ACTOR(summers, summer, COVEY_ON(Covey__Values, covey__values, on_sum),
            COVEY_CLEANUP(summer_end), COVEY_DEDICATED);

BENCH_ENTRY(all_reduce_proc)
{
    return covey_main(argc, argv, NULL, COVEY_TYPES(&summers));
}

static covey_status sums_measure(bench *run, covey_ctx *ctx)
{
    char shape[32];
    (void)snprintf(shape, sizeof shape, "procs=%u", plan.ranks);
    covey_procs *procs;
    covey_mesh *mesh;
    COVEY_TRY(covey_procs_spawn(
        covey_hosts(ctx), shape,
        COVEY_OPTIONS(covey_procs_options,
                      .command = (const char *const *)bench_command("all_reduce_proc")),
        &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &summers, NULL, &mesh));
    int64_t numbers[] = {(int64_t)plan.elements, (int64_t)plan.times, plan.backend != NULL};
    Covey__Values asked = COVEY__VALUES__INIT;
    asked.integers = numbers;
    asked.n_integers = 3;
    while (bench_next(run)) {
        COVEY_AUTO covey_future *call = covey_mesh_call(ctx, mesh, &asked.base, BENCH_PATIENCE);
        COVEY_TRY(covey_wait(call));
        double took = (double)COVEY_REPLY(call, 0, Bench__Count, bench__count)->value;
        bench_record(run, took / (double)plan.times / plan.unit);
    }
    return COVEY_OK;
}

BENCH_WORKLOAD(allreduce, "ms", "Sum 64 MiB of f32 over 4 procs")
{
    plan = (__typeof__(plan)){4, bench_scale(run, LARGE), 4, NULL, 1e6};
    return with_runtime(run, true, sums_measure);
}

BENCH_WORKLOAD(allreduce_tcp, "ms", "The same, kept on tcp")
{
    plan = (__typeof__(plan)){4, bench_scale(run, LARGE), 4, "tcp", 1e6};
    return with_runtime(run, true, sums_measure);
}

BENCH_WORKLOAD(allreduce_small, "ns", "Sum 8 bytes of f32 over 2 procs")
{
    plan = (__typeof__(plan)){2, 2, bench_scale(run, 200000), NULL, 1};
    return with_runtime(run, true, sums_measure);
}

/* What one more costs, at a usual size and at ten times that; and what an idle mesh costs. */
#include "bench/actors/stage.h"

#include "base/limits.h"

#include <stdlib.h>

/* Makes `count` of something, all alive at once, and then ends them. */
typedef covey_status growth_fn(covey_ctx *ctx, uint64_t count, void **items);

static covey_status futures_end(covey_status status, uint64_t count, void **futures,
                                covey_status expected)
{
    for (uint64_t i = 0; i < count; i++) {
        covey_status ended = futures[i] ? covey_finish(futures[i]) : expected;
        if (ended != expected && status == COVEY_OK)
            status = covey_fail(COVEY_FAILED, "a future ended wrongly: %s", covey_error());
    }
    return status;
}

static covey_status grow_actors(covey_ctx *ctx, uint64_t count, void **items)
{
    covey_ref *refs = calloc(count, sizeof *refs);
    covey_status status = refs ? COVEY_OK : COVEY_NO_MEMORY;
    for (uint64_t i = 0; i < count && status == COVEY_OK; i++)
        status = covey_spawn(ctx, &counter, NULL, &refs[i]);
    for (uint64_t i = 0; i < count; i++)
        items[i] = status == COVEY_OK ? covey_stop(ctx, refs[i]) : NULL;
    free(refs);
    return futures_end(status, count, items, COVEY_OK);
}

/* Keeps every call until the last, whose Count is 1. The first says how many there are. */
typedef struct {
    covey_token **kept;
    size_t count;
} Hoarder;

static covey_status on_hoard(covey_ctx *ctx, Hoarder *self, const Bench__Count *left)
{
    if (!self->kept && !(self->kept = calloc((size_t)left->value, sizeof *self->kept)))
        return COVEY_NO_MEMORY;
    self->kept[self->count++] = covey_keep(ctx);
    if (left->value > 1)
        return COVEY_OK;
    for (size_t i = 0; i < self->count; i++)
        (void)covey_token_reply(self->kept[i], NULL);
    free(self->kept);
    *self = (Hoarder){0};
    return COVEY_OK;
}

COVEY_ACTOR(hoarder, Hoarder, COVEY_ON(Bench__Count, bench__count, on_hoard));

static covey_status grow_calls(covey_ctx *ctx, uint64_t count, void **items)
{
    covey_ref keeper;
    COVEY_TRY(covey_spawn(ctx, &hoarder,
                          COVEY_OPTIONS(covey_spawn_options, .mailbox_bytes = 1U << 30), &keeper));
    Bench__Count left = BENCH__COUNT__INIT;
    for (uint64_t i = 0; i < count; i++) {
        left.value = (int64_t)(count - i);
        items[i] = covey_call(ctx, keeper, &left.base, BENCH_PATIENCE);
    }
    return futures_end(covey_finish(covey_stop(ctx, keeper)), count, items, COVEY_OK);
}

static covey_status grow_timers(covey_ctx *ctx, uint64_t count, void **items)
{
    for (uint64_t i = 0; i < count; i++)
        items[i] =
            covey_timer(ctx, NULL, BENCH_PATIENCE + (covey_duration)(i * 7919 % count) * 1000, 0);
    for (uint64_t i = 0; i < count; i++)
        covey_future_cancel(items[i]);
    return futures_end(COVEY_OK, count, items, COVEY_CANCELLED);
}

static covey_status grow_buffers(covey_ctx *ctx, uint64_t count, void **items)
{
    covey_transport *transport;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    uint64_t *words = calloc(count, sizeof *words), made = 0;
    covey_status status = words ? COVEY_OK : COVEY_NO_MEMORY;
    for (covey_buffer *buffer; status == COVEY_OK && made < count; made += status == COVEY_OK) {
        status = covey_buffer_register(transport, &words[made], sizeof *words, NULL, &buffer);
        items[made] = status == COVEY_OK ? buffer : NULL;
    }
    for (uint64_t i = 0; i < made; i++)
        items[i] = covey_buffer_drop(items[i], BENCH_PATIENCE);
    status = futures_end(status, made, items, COVEY_OK);
    free(words);
    return status;
}

static covey_status grow_procs(covey_ctx *ctx, uint64_t count, void **items)
{
    (void)items;
    covey_procs *procs;
    covey_mesh *mesh;
    Bench__Ask ask = BENCH__ASK__INIT;
    COVEY_TRY(counters_spawn(ctx, count, &procs, &mesh));
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, mesh, &ask.base, BENCH_PATIENCE)));
    return covey_finish(covey_mesh_stop(procs));
}

static const struct {
    const char *usual, *tenfold;
    growth_fn *grow;
    uint64_t count;
} growths[] = {
    {"actors", "actors_10x", grow_actors, 100000}, {"calls", "calls_10x", grow_calls, 100000},
    {"timers", "timers_10x", grow_timers, 100000}, {"buffers", "buffers_10x", grow_buffers, 10000},
    {"procs", "procs_10x", grow_procs, 64},
};

static covey_status growth(bench *run, covey_ctx *ctx)
{
    void **items = calloc(1000000, sizeof *items);
    covey_status status = items ? COVEY_OK : COVEY_NO_MEMORY;
    while (status == COVEY_OK && bench_next(run)) {
        double worst = 0;
        for (size_t i = 0; status == COVEY_OK && i < sizeof growths / sizeof *growths; i++) {
            double each[2] = {1, 1};
            for (int tenfold = 0; status == COVEY_OK && tenfold < 2; tenfold++) {
                uint64_t count = bench_scale(run, growths[i].count) * (tenfold ? 10 : 1);
                int64_t start = clock_now();
                status = growths[i].grow(ctx, count, items);
                each[tenfold] = bench_ns_each(count, start);
                bench_record_extra(run, tenfold ? growths[i].tenfold : growths[i].usual,
                                   each[tenfold], "ns");
            }
            worst = each[1] / each[0] > worst ? each[1] / each[0] : worst;
        }
        bench_record(run, worst);
    }
    free(items);
    return status;
}

BENCH_EXTRA_WORKLOAD(growth, "ratio",
                     "Cost of each actor, call, timer, buffer and proc at 10x; the worst")
{
    raise_descriptor_limit();
    return with_runtime(run, true, growth);
}

/* The CPU time of this process and of all the mesh's, in nanoseconds. */
static covey_status cpu_time(covey_ctx *ctx, const covey_mesh *mesh, int64_t *total)
{
    Bench__Usage usage = BENCH__USAGE__INIT;
    COVEY_AUTO covey_future *sum =
        covey_mesh_reduce(ctx, mesh, &usage.base, COVEY_SUM, BENCH_PATIENCE);
    COVEY_TRY(covey_wait(sum));
    *total = COVEY_REPLY(sum, 0, Covey__Values, covey__values)->integers[0] + own_cpu_time();
    return COVEY_OK;
}

static covey_status idle_mesh(bench *run, covey_ctx *ctx)
{
    covey_mesh *mesh;
    int64_t before, after;
    COVEY_TRY(counters_spawn(ctx, bench_scale(run, 64), NULL, &mesh));
    COVEY_TRY(cpu_time(ctx, mesh, &before));
    covey_duration rest = (covey_duration)bench_scale(run, COVEY_SECONDS(10));
    COVEY_TRY(covey_finish(covey_timer(ctx, NULL, rest, 0)));
    COVEY_TRY(cpu_time(ctx, mesh, &after));
    bench_record(run, 100 * (double)(after - before) / (double)rest);
    return COVEY_OK;
}

BENCH_EXTRA_WORKLOAD(idle_mesh, "%",
                     "Share of one core that 64 idle procs and their controller use")
{
    return with_runtime(run, true, idle_mesh);
}

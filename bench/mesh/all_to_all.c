/* Every proc calls every other, with no link between any two beforehand. */
#include "base/limits.h"
#include "base/status.h"
#include "bench/actors/stage.h"

#include <stdio.h>
#include <stdlib.h>

#define FEW 81
#define MANY 256 /* ten times the pairs */

static covey_status on_rank(covey_ctx *ctx, char *state, const Bench__Ask *ask)
{
    (void)state, (void)ask;
    Bench__Count rank = BENCH__COUNT__INIT;
    rank.value = (int64_t)covey_rank(ctx);
    return covey_reply(ctx, &rank.base);
}

COVEY_ACTOR(callee, char, COVEY_ON(Bench__Ask, bench__ask, on_rank));

static covey_status on_callees(covey_ctx *ctx, char *state, const Covey__Mesh *message)
{
    (void)state;
    static const Bench__Ask ask = BENCH__ASK__INIT;
    covey_mesh *callees;
    COVEY_TRY(covey_mesh_from_message(ctx, message, &callees));
    size_t count = covey_mesh_size(callees), own = covey_rank(ctx);
    covey_future *calls[MANY];
    for (size_t i = 1; i < count; i++)
        calls[i] =
            covey_call(ctx, covey_mesh_ref(callees, (own + i) % count), &ask.base, BENCH_PATIENCE);
    covey_status status = COVEY_OK;
    for (size_t i = 1; i < count; i++) {
        if (status == COVEY_OK)
            status = count_expect(calls[i], (int64_t)((own + i) % count));
        else
            covey_future_release(calls[i]);
    }
    covey_mesh_release(callees);
    return status == COVEY_OK ? covey_reply(ctx, NULL) : status;
}

COVEY_ACTOR(caller, char, COVEY_ON(Covey__Mesh, covey__mesh, on_callees), COVEY_DEDICATED);

BENCH_ENTRY(all_to_all_proc)
{
    return covey_main(argc, argv, NULL, COVEY_TYPES(&callee, &caller));
}

/* Each workload has a process to itself. */
static unsigned proc_count;
static double seconds;

static covey_status exchange(bench *run, covey_ctx *ctx)
{
    char shape[32];
    (void)snprintf(shape, sizeof shape, "procs=%u", 1 + (unsigned)bench_scale(run, proc_count - 1));
    covey_procs *procs;
    covey_mesh *callees, *callers;
    Covey__Mesh message;
    COVEY_TRY(covey_procs_spawn(
        covey_hosts(ctx), shape,
        COVEY_OPTIONS(covey_procs_options,
                      .command = (const char *const *)bench_command("all_to_all_proc")),
        &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &callee, NULL, &callees));
    COVEY_TRY(covey_mesh_spawn(procs, &caller, NULL, &callers));
    COVEY_TRY(covey_finish(
        covey_mesh_call(ctx, callees, &(Bench__Ask)BENCH__ASK__INIT.base, BENCH_PATIENCE)));
    COVEY_TRY(covey_mesh_to_message(callees, &message));
    int64_t start = clock_now();
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, callers, &message.base, BENCH_PATIENCE)));
    seconds = clock_seconds(clock_now() - start);
    return COVEY_OK;
}

BENCH_EXTRA_WORKLOAD(all_to_all, "ratio", "256 procs each call every other from cold, against 81")
{
    raise_descriptor_limit();
    while (bench_next(run)) {
        proc_count = FEW;
        COVEY_TRY(with_runtime(run, true, exchange));
        double few = seconds;
        proc_count = MANY;
        COVEY_TRY(with_runtime(run, true, exchange));
        bench_record(run, seconds / few);
        bench_record_extra(run, "81", few, "s");
        bench_record_extra(run, "256", seconds, "s");
    }
    return COVEY_OK;
}

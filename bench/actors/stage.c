#include "bench/actors/stage.h"

#include <stdio.h>
#include <stdlib.h>

static covey_status on_count(covey_ctx *ctx, int64_t *total, const Bench__Count *count)
{
    (void)ctx;
    *total += count->value;
    return COVEY_OK;
}

static covey_status on_ask(covey_ctx *ctx, int64_t *total, const Bench__Ask *ask)
{
    (void)ask;
    Bench__Count count = BENCH__COUNT__INIT;
    count.value = *total;
    *total = 0;
    return covey_reply(ctx, &count.base);
}

static covey_status on_payload(covey_ctx *ctx, int64_t *total, const Bench__Payload *payload)
{
    (void)total;
    return covey_reply(ctx, &payload->base);
}

int64_t own_cpu_time(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * COVEY_SECONDS(1) + used.tv_nsec;
}

static covey_status on_usage(covey_ctx *ctx, int64_t *total, const Bench__Usage *usage)
{
    (void)total, (void)usage;
    Covey__Values values = COVEY__VALUES__INIT;
    values.integers = &(int64_t){own_cpu_time()};
    values.n_integers = 1;
    return covey_reply(ctx, &values.base);
}

COVEY_ACTOR(counter, int64_t, COVEY_ON(Bench__Count, bench__count, on_count),
            COVEY_ON(Bench__Ask, bench__ask, on_ask),
            COVEY_ON(Bench__Payload, bench__payload, on_payload),
            COVEY_ON(Bench__Usage, bench__usage, on_usage));

BENCH_ENTRY(counter_proc)
{
    return covey_main(argc, argv, NULL, COVEY_TYPES(&counter, &sink));
}

covey_status with_runtime(bench *run, bool joined,
                          covey_status (*measure)(bench *run, covey_ctx *ctx))
{
    covey_runtime *runtime;
    COVEY_TRY(covey_runtime_create(NULL, &runtime));
    covey_status status = joined ? covey_runtime_join(runtime, NULL, NULL) : COVEY_OK;
    if (status == COVEY_OK)
        status = measure(run, covey_runtime_root(runtime));
    char cause[1024];
    (void)snprintf(cause, sizeof cause, "%s", covey_error());
    covey_runtime_destroy(runtime);
    return status == COVEY_OK ? COVEY_OK : covey_fail(status, "%s", cause);
}

covey_status with_tcp_runtime(bench *run, covey_status (*measure)(bench *run, covey_ctx *ctx))
{
    if (setenv("COVEY_LINKS", "tcp", 1) != 0)
        return covey_fail(COVEY_NO_MEMORY, "cannot set COVEY_LINKS");
    return with_runtime(run, true, measure);
}

covey_status counters_spawn(covey_ctx *ctx, uint64_t count, covey_procs **procs, covey_mesh **mesh)
{
    char shape[32];
    covey_procs *made;
    (void)snprintf(shape, sizeof shape, "procs=%u", (unsigned)count);
    COVEY_TRY(covey_procs_spawn(
        covey_hosts(ctx), shape,
        COVEY_OPTIONS(covey_procs_options,
                      .command = (const char *const *)bench_command("counter_proc")),
        &made));
    if (procs)
        *procs = made;
    return covey_mesh_spawn(made, &counter, NULL, mesh);
}

covey_status count_expect(covey_future *call, int64_t expected)
{
    COVEY_AUTO covey_future *owned = call;
    COVEY_TRY(covey_wait(owned));
    const Bench__Count *count = COVEY_REPLY(owned, 0, Bench__Count, bench__count);
    if (!count || count->value != expected)
        return covey_fail(COVEY_FAILED, "the result is %lld, not %lld",
                          count ? (long long)count->value : 0, (long long)expected);
    return COVEY_OK;
}

covey_status flood_measure(bench *run, covey_ctx *ctx, covey_ref target, uint64_t messages)
{
    Bench__Count one = BENCH__COUNT__INIT;
    Bench__Ask ask = BENCH__ASK__INIT;
    one.value = 1;
    while (bench_next(run)) {
        int64_t start = clock_now();
        for (uint64_t sent = 0; sent < messages;) {
            covey_status status = covey_send(ctx, target, &one.base);
            sent += status == COVEY_OK;
            COVEY_TRY(status == COVEY_FULL ? covey_finish(covey_room(ctx, target)) : status);
        }
        covey_future *total;
        while (covey_wait_for(total = covey_call(ctx, target, &ask.base, BENCH_PATIENCE), 0) ==
               COVEY_FULL) {
            covey_future_release(total);
            COVEY_TRY(covey_finish(covey_room(ctx, target)));
        }
        COVEY_TRY(count_expect(total, (int64_t)messages));
        bench_record(run, bench_ns_each(messages, start));
    }
    return COVEY_OK;
}

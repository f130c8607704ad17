/* Actors in other processes of this host. */
#include "bench/actors/stage.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

covey_status echo_call(covey_ctx *ctx, const covey_mesh *mesh, covey_ref target, uint64_t serial)
{
    uint64_t data[8] = {serial};
    Bench__Payload payload = BENCH__PAYLOAD__INIT;
    payload.data = (ProtobufCBinaryData){sizeof data, (uint8_t *)data};
    COVEY_AUTO covey_future *call = mesh ? covey_mesh_call(ctx, mesh, &payload.base, BENCH_PATIENCE)
                                         : covey_call(ctx, target, &payload.base, BENCH_PATIENCE);
    COVEY_TRY(covey_wait(call));
    for (size_t i = 0; i < covey_future_count(call); i++) {
        const Bench__Payload *echo = COVEY_REPLY(call, i, Bench__Payload, bench__payload);
        if (!echo || echo->data.len != sizeof data ||
            memcmp(echo->data.data, data, sizeof data) != 0)
            return covey_fail(COVEY_FAILED, "an echo differs from what was sent");
    }
    return COVEY_OK;
}

static long own_sleeps(void)
{
    struct rusage usage = {0};
    (void)getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

covey_status echoes_measure(bench *run, covey_ctx *ctx, const covey_mesh *mesh, covey_ref target,
                            uint64_t calls)
{
    while (bench_next(run)) {
        long sleeps = own_sleeps();
        int64_t start = clock_now();
        for (uint64_t i = 0, before = (uint64_t)start; i < calls; i++) {
            COVEY_TRY(echo_call(ctx, mesh, target, i));
            uint64_t now = (uint64_t)clock_now();
            bench_latency(run, (covey_duration)(now - before));
            before = now;
        }
        bench_record(run, bench_ns_each(calls, start));
        /* A hand-off between threads would show here as a sleep or more for each call. */
        bench_record_extra(run, "sleeps", (double)(own_sleeps() - sleeps) / (double)calls, "each");
    }
    return COVEY_OK;
}

static covey_status remote_pingpong(bench *run, covey_ctx *ctx)
{
    covey_mesh *mesh;
    COVEY_TRY(counters_spawn(ctx, 1, NULL, &mesh));
    return echoes_measure(run, ctx, NULL, covey_mesh_ref(mesh, 0), bench_scale(run, 30000));
}

BENCH_WORKLOAD(remote_pingpong, "ns", "64-byte call to another process over TCP")
{
    return with_tcp_runtime(run, remote_pingpong);
}

static covey_status host_pingpong(bench *run, covey_ctx *ctx)
{
    covey_mesh *mesh;
    COVEY_TRY(counters_spawn(ctx, 1, NULL, &mesh));
    return echoes_measure(run, ctx, NULL, covey_mesh_ref(mesh, 0), bench_scale(run, 200000));
}

BENCH_WORKLOAD(host_pingpong, "ns", "64-byte call to another process of this host")
{
    return with_runtime(run, true, host_pingpong);
}

BENCH_WORKLOAD(remote_pingpong_tls, "ns", "64-byte call to another process over TCP, encrypted")
{
    if (setenv("COVEY_ENCRYPTION", "required", true) != 0)
        return COVEY_NO_MEMORY;
    return workload_remote_pingpong(run);
}

static covey_status remote_counting(bench *run, covey_ctx *ctx)
{
    covey_mesh *mesh;
    COVEY_TRY(counters_spawn(ctx, 1, NULL, &mesh));
    return flood_measure(run, ctx, covey_mesh_ref(mesh, 0), bench_scale(run, 1000000));
}

BENCH_WORKLOAD(remote_counting, "ns", "One-way message over TCP")
{
    return with_tcp_runtime(run, remote_counting);
}

BENCH_EXTRA_WORKLOAD(host_counting, "ns", "One-way message to another process of this host")
{
    return with_runtime(run, true, remote_counting);
}

static covey_status mesh_call8(bench *run, covey_ctx *ctx)
{
    covey_mesh *mesh;
    COVEY_TRY(counters_spawn(ctx, 8, NULL, &mesh));
    return echoes_measure(run, ctx, mesh, (covey_ref){0}, bench_scale(run, 2000));
}

BENCH_WORKLOAD(mesh_call8, "ns", "Call 8 procs and gather")
{
    return with_runtime(run, true, mesh_call8);
}

static covey_status mesh_call64(bench *run, covey_ctx *ctx)
{
    covey_mesh *mesh;
    COVEY_TRY(counters_spawn(ctx, bench_scale(run, 64), NULL, &mesh));
    return echoes_measure(run, ctx, mesh, (covey_ref){0}, bench_scale(run, 250));
}

BENCH_EXTRA_WORKLOAD(mesh_call64, "ns", "Call 64 procs, however few the cores, and gather")
{
    return with_runtime(run, true, mesh_call64);
}

static covey_status launch(bench *run, covey_ctx *ctx)
{
    covey_mesh *mesh;
    COVEY_TRY(counters_spawn(ctx, bench_scale(run, 64), NULL, &mesh));
    return echo_call(ctx, mesh, (covey_ref){0}, 1);
}

BENCH_WORKLOAD(launch64, "s", "Start 64 procs, hear from all, stop")
{
    while (bench_next(run)) {
        int64_t start = clock_now();
        COVEY_TRY(with_runtime(run, true, launch));
        bench_record(run, clock_seconds(clock_now() - start));
    }
    return COVEY_OK;
}

/* What the actor workloads share: a runtime around the measurement, and one actor to talk to. */
#pragma once

#include "bench.pb-c.h"
#include "bench/bench.h"

#include <covey/covey.h>

#define BENCH_PATIENCE COVEY_SECONDS(120)

/* Adds up Counts, answers an Ask with the total and starts again, and echoes a Payload. */
extern const covey_actor_type counter;

/* Answers a Count with a buffer of that size, and checks what is written there or sent to it. */
extern const covey_actor_type sink;

int64_t own_cpu_time(void);

/* Runs `measure` in a fresh runtime, which has joined a job if `joined`. */
covey_status with_runtime(bench *run, bool joined,
                          covey_status (*measure)(bench *run, covey_ctx *ctx));

/* The same, joined, with the links of this process and its procs kept on TCP. */
covey_status with_tcp_runtime(bench *run, covey_status (*measure)(bench *run, covey_ctx *ctx));

/* A counter in each of `count` new procs. `procs` may be NULL. */
covey_status counters_spawn(covey_ctx *ctx, uint64_t count, covey_procs **procs, covey_mesh **mesh);

/* Waits for a Count, which must be `expected`, and releases the future. */
covey_status count_expect(covey_future *call, int64_t expected);

/* Floods a counter from this thread, and records the time for each message. */
covey_status flood_measure(bench *run, covey_ctx *ctx, covey_ref target, uint64_t messages);

/* Calls `mesh`, or if that is NULL `target`, with 64 bytes, and checks every echo. */
covey_status echo_call(covey_ctx *ctx, const covey_mesh *mesh, covey_ref target, uint64_t serial);

/* Records the time of `calls` of those. */
covey_status echoes_measure(bench *run, covey_ctx *ctx, const covey_mesh *mesh, covey_ref target,
                            uint64_t calls);

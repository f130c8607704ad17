/*
 * How a publish grows with its subscribers. They are in one process and their tensor is tiny, so
 * the time is that of the hub's decisions and of the messages.
 */
#include "base/limits.h"
#include "base/status.h"
#include "bench/actors/stage.h"

#include <covey/weights.h>
#include <stdlib.h>

#define VERSIONS 4

static covey_status end_open(covey_ctx *ctx, covey_ref hub, bool publishes, covey_weights **end)
{
    const covey_block block = {.name = "w", .layout = {COVEY_U32, 1, {16}}};
    covey_transport *transport;
    covey_tensors *sets[2] = {0};
    covey_status status = covey_transport_of(ctx, &transport);
    for (size_t i = 0; i < 2 && status == COVEY_OK; i++)
        status = covey_tensors_create(transport, &block, 1, NULL, &sets[i]);
    /* On `tcp` they relay, as subscribers on other hosts would. */
    if (status == COVEY_OK)
        status = publishes
                     ? covey_weights_publisher(ctx, hub, sets[0], NULL, end)
                     : covey_weights_subscriber(ctx, hub, sets[0],
                                                COVEY_OPTIONS(covey_subscriber_options,
                                                              .spare = sets[1], .backend = "tcp"),
                                                end);
    covey_tensors_release(sets[0]);
    covey_tensors_release(sets[1]);
    return status;
}

/* The first version, for which the plans are made, is not timed. */
static covey_status publishes_time(covey_weights *publisher, size_t count, double *each)
{
    int64_t start = 0;
    for (uint64_t version = 1; version <= 1 + VERSIONS; version++) {
        COVEY_TRY(covey_finish(covey_weights_publish(
            publisher, version, COVEY_OPTIONS(covey_sync_options, .subscribers = count))));
        start = version == 1 ? clock_now() : start;
    }
    *each = bench_ns_each(VERSIONS * count, start);
    return COVEY_OK;
}

static covey_status crowd_time(covey_ctx *ctx, size_t count, double *each)
{
    covey_ref hub;
    COVEY_TRY(covey_weights_hub_spawn(ctx, &hub));
    covey_weights **ends = calloc(count + 1, sizeof *ends);
    covey_status status = ends ? COVEY_OK : fail_no_memory();
    for (size_t i = 0; i <= count && status == COVEY_OK; i++)
        status = end_open(ctx, hub, !i, &ends[i]);
    if (status == COVEY_OK)
        status = publishes_time(ends[0], count, each);
    for (size_t i = 0; ends && i <= count; i++)
        (void)covey_finish(covey_weights_close(ends[i]));
    free(ends);
    return status;
}

static covey_status crowds_time(bench *run, covey_ctx *ctx)
{
    while (bench_next(run)) {
        double usual, tenfold;
        COVEY_TRY(crowd_time(ctx, bench_scale(run, 100), &usual));
        COVEY_TRY(crowd_time(ctx, bench_scale(run, 1000), &tenfold));
        bench_record(run, usual);
        bench_record_extra(run, "tenfold", tenfold, "ns");
    }
    return COVEY_OK;
}

BENCH_WORKLOAD(sync_subscribers, "ns", "A publish, for each of 100 subscribers, and of 1,000")
{
    raise_descriptor_limit();
    return with_runtime(run, true, crowds_time);
}

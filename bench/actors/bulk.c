/* What large messages cost, and what a small call costs while bulk goes to the same proc. */
#include "bench/actors/stage.h"

#include <covey/transport.pb-c.h>
#include <stdlib.h>
#include <string.h>

#define WRITE_BYTES ((uint64_t)256 << 20)
#define MESSAGE_BYTES ((uint64_t)32 << 20)
#define FILL 0x5a

static covey_status on_lend(covey_ctx *ctx, covey_buffer **buffer, const Bench__Count *bytes)
{
    covey_transport *transport;
    Covey__Handle handle;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, (uint64_t)bytes->value, NULL, buffer));
    covey_handle_to_message(covey_buffer_handle(*buffer), &handle);
    return covey_reply(ctx, &handle.base);
}

static covey_status filled_check(const uint8_t *data, size_t bytes)
{
    if (data[0] != FILL || memcmp(data, data + 1, bytes - 1) != 0)
        return covey_fail(COVEY_CORRUPT, "the bulk bytes differ from their source");
    return COVEY_OK;
}

static covey_status on_check(covey_ctx *ctx, covey_buffer **buffer, const Bench__Ask *ask)
{
    (void)ask;
    COVEY_TRY(filled_check(covey_buffer_data(*buffer), covey_buffer_handle(*buffer)->bytes));
    return covey_reply(ctx, NULL);
}

static covey_status on_bulk(covey_ctx *ctx, covey_buffer **buffer, const Bench__Payload *payload)
{
    (void)buffer;
    COVEY_TRY(filled_check(payload->data.data, payload->data.len));
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(sink, covey_buffer *, COVEY_ON(Bench__Count, bench__count, on_lend),
            COVEY_ON(Bench__Ask, bench__ask, on_check),
            COVEY_ON(Bench__Payload, bench__payload, on_bulk));

typedef struct {
    covey_ctx *ctx;
    covey_ref sink, counter;
    covey_view source;
    covey_handle target; /* of no bytes, if the source goes as a message */
} traffic;

static covey_future *bulk_start(const traffic *load)
{
    if (load->target.bytes)
        return covey_write(load->source, &load->target, 0,
                           COVEY_OPTIONS(covey_transfer_options, .backend = "tcp"));
    Bench__Payload payload = BENCH__PAYLOAD__INIT;
    payload.data =
        (ProtobufCBinaryData){load->source.bytes, covey_buffer_data(load->source.buffer)};
    return covey_call(load->ctx, load->sink, &payload.base, BENCH_PATIENCE);
}

/* Calls, one after another, for as long as each of `count` bulk operations is open. */
static covey_status calls_measure(bench *run, const traffic *load, uint64_t count)
{
    while (bench_next(run)) {
        int64_t start = clock_now(), calling = 0, calls = 0;
        for (uint64_t i = 0; i < count; i++) {
            COVEY_AUTO covey_future *bulk = bulk_start(load);
            do {
                int64_t before = clock_now();
                COVEY_TRY(echo_call(load->ctx, NULL, load->counter, (uint64_t)calls++));
                covey_duration took = clock_now() - before;
                bench_latency(run, took);
                calling += took;
            } while (covey_wait_for(bulk, 0) == COVEY_PENDING);
            COVEY_TRY(covey_wait(bulk));
        }
        bench_record(run, (double)calling / (double)calls);
        bench_record_extra(run, "bulk", bench_gbps(count * load->source.bytes, start), "GB/s");
    }
    return COVEY_OK;
}

static covey_status traffic_open(covey_ctx *ctx, uint64_t bytes, traffic *load)
{
    covey_procs *procs;
    covey_mesh *counters, *sinks;
    covey_transport *transport;
    covey_buffer *source;
    COVEY_TRY(counters_spawn(ctx, 1, &procs, &counters));
    COVEY_TRY(covey_mesh_spawn(procs, &sink, NULL, &sinks));
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, bytes, NULL, &source));
    memset(covey_buffer_data(source), FILL, bytes);
    *load = (traffic){.ctx = ctx,
                      .sink = covey_mesh_ref(sinks, 0),
                      .counter = covey_mesh_ref(counters, 0),
                      .source = covey_buffer_view(source)};
    return COVEY_OK;
}

static covey_status call_during_write(bench *run, covey_ctx *ctx)
{
    traffic load;
    COVEY_TRY(traffic_open(ctx, bench_scale(run, WRITE_BYTES), &load));
    Bench__Count bytes = BENCH__COUNT__INIT;
    bytes.value = (int64_t)load.source.bytes;
    COVEY_AUTO covey_future *lent = covey_call(ctx, load.sink, &bytes.base, BENCH_PATIENCE);
    COVEY_TRY(covey_wait(lent));
    COVEY_TRY(covey_handle_from_message(COVEY_REPLY(lent, 0, Covey__Handle, covey__handle),
                                        &load.target));
    COVEY_TRY(calls_measure(run, &load, bench_scale(run, 4)));
    Bench__Ask ask = BENCH__ASK__INIT;
    return covey_finish(covey_call(ctx, load.sink, &ask.base, BENCH_PATIENCE));
}

BENCH_EXTRA_WORKLOAD(call_during_write, "ns", "remote_pingpong while 256 MiB go there on tcp")
{
    return with_tcp_runtime(run, call_during_write);
}

static covey_status call_during_message(bench *run, covey_ctx *ctx)
{
    traffic load;
    COVEY_TRY(traffic_open(ctx, bench_scale(run, MESSAGE_BYTES), &load));
    return calls_measure(run, &load, bench_scale(run, 16));
}

BENCH_EXTRA_WORKLOAD(call_during_message, "ns",
                     "remote_pingpong beside 32 MiB messages on its link")
{
    return with_tcp_runtime(run, call_during_message);
}

static covey_status messages_measure(bench *run, covey_ctx *ctx)
{
    static const struct {
        uint64_t bytes;
        const char *name; /* none is the workload's own figure */
    } sizes[] = {{16 << 10, "16k"}, {1 << 20, "1m"}, {MESSAGE_BYTES, NULL}};
    traffic load;
    COVEY_TRY(traffic_open(ctx, MESSAGE_BYTES, &load));
    while (bench_next(run)) {
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            uint64_t count = bench_scale(run, 4 * MESSAGE_BYTES / sizes[i].bytes);
            load.source.bytes = sizes[i].bytes;
            int64_t start = clock_now();
            for (uint64_t sent = 0; sent < count; sent++)
                COVEY_TRY(covey_finish(bulk_start(&load)));
            double rate = bench_gbps(count * sizes[i].bytes, start);
            if (sizes[i].name)
                bench_record_extra(run, sizes[i].name, rate, "GB/s");
            else
                bench_record(run, rate);
        }
    }
    return COVEY_OK;
}

BENCH_EXTRA_WORKLOAD(host_message, "GB/s", "Calls of 32 MiB, 1 MiB and 16 KiB within this host")
{
    return with_runtime(run, true, messages_measure);
}

BENCH_EXTRA_WORKLOAD(remote_message, "GB/s", "Calls of 32 MiB, 1 MiB and 16 KiB over TCP")
{
    return with_tcp_runtime(run, messages_measure);
}

/* One-sided writes between two processes on this host. */
#include "bench/bench.h"

#include "base/status.h"

#include <covey/plan.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BLOCK_BYTES ((uint64_t)256 << 20)
#define COPIES 4
#define FILL 0x5a

typedef struct {
    const char *backend;
    bool callers_memory;
    uint64_t bytes, writes; /* of each write, and in each repeat */
    uint64_t pieces;        /* if not 0, a write is a plan of so many */
} write_load;

typedef struct {
    uint8_t bind[COVEY_BIND_BYTES];
    size_t bind_length;
    covey_handle handle;
} invitation;

static void transport_cleanup(covey_transport **transport)
{
    covey_transport_destroy(*transport);
}

#define AUTO_DESTROY __attribute__((cleanup(transport_cleanup)))

static covey_status buffer_make(covey_transport *transport, const write_load *work, int fill,
                                covey_buffer **buffer)
{
    if (work->callers_memory) {
        void *data = malloc(work->bytes);
        covey_status status = covey_buffer_register(
            transport, data, work->bytes,
            COVEY_OPTIONS(covey_buffer_options, .release = free, .release_arg = data), buffer);
        if (status != COVEY_OK) {
            free(data);
            return status;
        }
    } else {
        COVEY_TRY(covey_buffer_alloc(transport, work->bytes, NULL, buffer));
    }
    memset(covey_buffer_data(*buffer), fill, work->bytes);
    return COVEY_OK;
}

BENCH_PEER(write_target)
{
    write_load work;
    AUTO_DESTROY covey_transport *transport = NULL;
    covey_buffer *buffer;
    invitation invited = {0};
    COVEY_TRY(bench_receive(parent, &work, sizeof work));
    COVEY_TRY(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .ptracer = getppid()),
                                     &transport));
    COVEY_TRY(buffer_make(transport, &work, 1, &buffer));
    COVEY_TRY(covey_transport_bind(transport, invited.bind, &invited.bind_length));
    invited.handle = *covey_buffer_handle(buffer);
    COVEY_TRY(bench_send(parent, &invited, sizeof invited));
    char finished;
    COVEY_TRY(bench_receive(parent, &finished, 1));
    const char *data = covey_buffer_data(buffer);
    if (data[0] != FILL || memcmp(data, data + 1, work.bytes - 1) != 0)
        return fail(COVEY_CORRUPT, "the target differs from the source");
    return COVEY_OK;
}

/* The pieces go in reverse order, so that no two can be joined. */
static covey_status plan_make(covey_transport *transport, const write_load *work,
                              covey_buffer *source, const covey_handle *target, covey_plan **plan)
{
    covey_range *ranges = calloc(work->pieces, sizeof *ranges);
    if (!ranges)
        return fail_no_memory();
    uint64_t bytes = work->bytes / work->pieces;
    for (uint64_t i = 0; i < work->pieces; i++)
        ranges[i] = (covey_range){
            {source, i * bytes, bytes, 0}, target, work->bytes - (i + 1) * bytes, NULL, 0};
    covey_status status = covey_plan_create(transport, COVEY_WRITE, ranges, work->pieces, plan);
    free(ranges);
    return status;
}

static covey_status repeats_run(bench *run, const write_load *work, covey_view source,
                                const covey_handle *target, covey_plan *plan)
{
    while (bench_next(run)) {
        int64_t start = clock_now();
        for (uint64_t i = 0; i < work->writes; i++)
            COVEY_TRY(covey_finish(plan ? covey_plan_run(plan, NULL)
                                        : covey_write(source, target, 0, NULL)));
        if (plan)
            bench_record(run, bench_ns_each(work->writes * work->pieces, start));
        else if (work->bytes == sizeof(uint64_t))
            bench_record(run, bench_ns_each(work->writes, start));
        else
            bench_record(run, bench_gbps(work->writes * work->bytes, start));
    }
    return COVEY_OK;
}

static covey_status measure(bench *run, write_load work)
{
    bench_peer peer;
    invitation invited;
    AUTO_DESTROY covey_transport *transport = NULL;
    covey_buffer *source;
    covey_plan *plan = NULL;
    COVEY_TRY(bench_peer_start("write_target", &peer));
    COVEY_TRY(bench_send(&peer, &work, sizeof work));
    COVEY_TRY(covey_transport_create(
        COVEY_OPTIONS(covey_transport_options, .backend = work.backend), &transport));
    COVEY_TRY(buffer_make(transport, &work, FILL, &source));
    COVEY_TRY(bench_receive(&peer, &invited, sizeof invited));
    COVEY_TRY(covey_finish(
        covey_transport_connect(transport, invited.bind, invited.bind_length, 0, NULL)));
    if (work.pieces)
        COVEY_TRY(plan_make(transport, &work, source, &invited.handle, &plan));
    covey_status status = repeats_run(run, &work, covey_buffer_view(source), &invited.handle, plan);
    covey_plan_destroy(plan);
    COVEY_TRY(status);
    COVEY_TRY(bench_send(&peer, "", 1));
    return bench_peer_finish(&peer);
}

BENCH_WORKLOAD(write_shm, "GB/s", "256 MiB into Covey-allocated memory")
{
    return measure(run, (write_load){"shm", false, bench_scale(run, BLOCK_BYTES), COPIES, 0});
}

BENCH_WORKLOAD(write_caller, "GB/s", "256 MiB into the peer's malloc memory")
{
    return measure(run, (write_load){"shm", true, bench_scale(run, BLOCK_BYTES), COPIES, 0});
}

BENCH_WORKLOAD(write_small, "ns", "8 bytes on shm, to completion")
{
    return measure(run, (write_load){"shm", false, sizeof(uint64_t), bench_scale(run, 1000000), 0});
}

BENCH_WORKLOAD(write_tcp, "GB/s", "256 MiB on tcp")
{
    return measure(run, (write_load){"tcp", false, bench_scale(run, BLOCK_BYTES), COPIES, 0});
}

BENCH_EXTRA_WORKLOAD(write_small_tcp, "ns", "8 bytes on tcp, to completion")
{
    return measure(run, (write_load){"tcp", false, sizeof(uint64_t), bench_scale(run, 5000), 0});
}

BENCH_EXTRA_WORKLOAD(plan_pieces, "ns", "A piece of 256 bytes on shm, in a plan of 4,096")
{
    uint64_t pieces = bench_scale(run, 4096);
    return measure(run, (write_load){"shm", false, pieces * 256, 100, pieces});
}

BENCH_EXTRA_WORKLOAD(plan_pieces_10x, "ns", "The same in a plan of 40,960")
{
    uint64_t pieces = bench_scale(run, 40960);
    return measure(run, (write_load){"shm", false, pieces * 256, 10, pieces});
}

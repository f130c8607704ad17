/* One-sided writes between two processes on this host. */
#include "bench/bench.h"

#include "base/status.h"

#include <covey/transport.h>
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

static covey_status repeats_run(bench *run, const write_load *work, covey_view source,
                                const covey_handle *target)
{
    while (bench_next(run)) {
        int64_t start = clock_now();
        for (uint64_t i = 0; i < work->writes; i++)
            COVEY_TRY(covey_finish(covey_write(source, target, 0, NULL)));
        if (work->bytes == sizeof(uint64_t))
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
    COVEY_TRY(bench_peer_start("write_target", &peer));
    COVEY_TRY(bench_send(&peer, &work, sizeof work));
    COVEY_TRY(covey_transport_create(
        COVEY_OPTIONS(covey_transport_options, .backend = work.backend), &transport));
    COVEY_TRY(buffer_make(transport, &work, FILL, &source));
    COVEY_TRY(bench_receive(&peer, &invited, sizeof invited));
    COVEY_TRY(covey_finish(
        covey_transport_connect(transport, invited.bind, invited.bind_length, 0, NULL)));
    COVEY_TRY(repeats_run(run, &work, covey_buffer_view(source), &invited.handle));
    COVEY_TRY(bench_send(&peer, "", 1));
    return bench_peer_finish(&peer);
}

BENCH_WORKLOAD(write_shm, "GB/s", "256 MiB into Covey-allocated memory")
{
    return measure(run, (write_load){"shm", false, bench_scale(run, BLOCK_BYTES), COPIES});
}

BENCH_WORKLOAD(write_caller, "GB/s", "256 MiB into the peer's malloc memory")
{
    return measure(run, (write_load){"shm", true, bench_scale(run, BLOCK_BYTES), COPIES});
}

BENCH_WORKLOAD(write_small, "ns", "8 bytes on shm, to completion")
{
    return measure(run, (write_load){"shm", false, sizeof(uint64_t), bench_scale(run, 1000000)});
}

BENCH_WORKLOAD(write_tcp, "GB/s", "256 MiB on tcp")
{
    return measure(run, (write_load){"tcp", false, bench_scale(run, BLOCK_BYTES), COPIES});
}

BENCH_WORKLOAD(write_tcp_tls, "GB/s", "256 MiB on tcp, encrypted")
{
    if (setenv("COVEY_ENCRYPTION", "required", true) != 0)
        return fail_no_memory();
    return measure(run, (write_load){"tcp", false, bench_scale(run, BLOCK_BYTES), COPIES});
}

BENCH_EXTRA_WORKLOAD(write_small_tcp, "ns", "8 bytes on tcp, to completion")
{
    return measure(run, (write_load){"tcp", false, sizeof(uint64_t), bench_scale(run, 5000)});
}

/* Channels between two host ends. A send is timed until the receiver has copied all of it out. */
#include "base/status.h"
#include "bench/channel/session.h"

#include <glob.h>

#define LARGE ((uint64_t)256 << 20)
#define LARGE_ON_VERBS ((uint64_t)64 << 20) /* Soft-RoCE needs seconds for it */

/* Each repeat also times a plain write of the same memory to the same place. */
static covey_status stream_measure(bench *run, channel_session *session, bool registered)
{
    covey_view source = covey_buffer_view(session->memory);
    for (uint64_t seed = 1; bench_next(run); seed += 2) {
        channel_session_fill(session, seed);
        COVEY_TRY(channel_session_expect_stream(session));
        char answer;
        int64_t start = clock_now();
        COVEY_TRY(registered
                      ? covey_channel_send_registered(session->channel, source, 0)
                      : covey_channel_send(session->channel, covey_buffer_data(source.buffer),
                                           source.bytes, 0));
        COVEY_TRY(covey_channel_receive(session->channel, &answer, 1, 0));
        double speed = bench_gbps(source.bytes, start);
        COVEY_TRY(channel_session_check(session, seed));

        channel_session_fill(session, seed + 1);
        start = clock_now();
        COVEY_TRY(covey_finish(covey_write(source, &session->peer_memory, 0, NULL)));
        double plain = bench_gbps(source.bytes, start);
        COVEY_TRY(channel_session_check(session, seed + 1));
        bench_record(run, speed);
        bench_record_extra(run, "write", plain, "GB/s");
        bench_record_extra(run, "share", speed / plain, "of a write");
    }
    return COVEY_OK;
}

static covey_status stream(bench *run, const char *backend, uint64_t bytes, bool registered)
{
    channel_session session;
    covey_status status = channel_session_open(backend, bench_scale(run, bytes), &session);
    if (status == COVEY_OK)
        status = stream_measure(run, &session, registered);
    return channel_session_close(&session, status);
}

static covey_status stream_on_verbs(bench *run, bool registered)
{
    glob_t devices;
    bool found = glob("/sys/class/infiniband/*", 0, NULL, &devices) == 0;
    globfree(&devices);
    return found ? stream(run, "verbs", LARGE_ON_VERBS, registered)
                 : fail(COVEY_UNAVAILABLE, "this host has no RDMA device");
}

BENCH_WORKLOAD(channel_staged, "GB/s", "256 MiB by staged send on shm")
{
    return stream(run, "shm", LARGE, false);
}

BENCH_WORKLOAD(channel_registered, "GB/s", "256 MiB by registered-source send on shm")
{
    return stream(run, "shm", LARGE, true);
}

BENCH_WORKLOAD(channel_staged_tcp, "GB/s", "256 MiB by staged send on tcp")
{
    return stream(run, "tcp", LARGE, false);
}

BENCH_WORKLOAD(channel_registered_tcp, "GB/s", "256 MiB by registered-source send on tcp")
{
    return stream(run, "tcp", LARGE, true);
}

BENCH_WORKLOAD(channel_staged_verbs, "GB/s", "64 MiB by staged send on verbs")
{
    return stream_on_verbs(run, false);
}

BENCH_WORKLOAD(channel_registered_verbs, "GB/s", "64 MiB by registered-source send on verbs")
{
    return stream_on_verbs(run, true);
}

static covey_status puts_measure(bench *run, channel_session *session)
{
    uint64_t count = bench_scale(run, 20000), *word = covey_buffer_data(session->memory);
    while (bench_next(run)) {
        COVEY_TRY(channel_session_expect_puts(session, count));
        int64_t start = clock_now();
        for (uint64_t i = 0; i < count; i++) {
            *word = ++session->signal;
            COVEY_TRY(covey_channel_put(session->channel, covey_buffer_view(session->memory), 0,
                                        session->signal, 0));
            COVEY_TRY(covey_channel_wait_signal(session->channel, session->signal, 0));
        }
        bench_record(run, bench_ns_each(count, start));
    }
    return COVEY_OK;
}

BENCH_WORKLOAD(channel_put, "ns", "An 8-byte put on shm, and the signal that answers it")
{
    channel_session session;
    covey_status status = channel_session_open("shm", sizeof(uint64_t), &session);
    if (status == COVEY_OK)
        status = puts_measure(run, &session);
    return channel_session_close(&session, status);
}

/* One thread block drives a channel to a host end in another process. The kernel keeps the time. */
#include "bench/channel/kernels.h"
#include "bench/channel/session.h"
#include "rdma/gpu/driver.h"

#include <covey/cuda.h>

#define GPU COVEY_GPU(0)
#define STREAM_BYTES ((uint64_t)256 << 20)

/* Absent from a build without CUDA, where no device call succeeds either. */
extern const unsigned long long channel_kernel_image[] __attribute__((weak));

typedef struct {
    channel_session session;
    void *module;
    channel_job *job; /* pinned */
} device_session;

static covey_status kernel_run(device_session *self, const char *name, unsigned threads)
{
    void *kernel, *arguments[] = {&self->job};
    ENTER_DEVICE(GPU);
    if (!self->module)
        COVEY_TRY(DRIVER(cuModuleLoadData, &self->module, channel_kernel_image));
    COVEY_TRY(DRIVER(cuModuleGetFunction, &kernel, self->module, name));
    COVEY_TRY(DRIVER(cuLaunchKernel, kernel, 1, 1, 1, threads, 1, 1, 0, NULL, arguments, NULL));
    COVEY_TRY(covey_cuda_device_wait(GPU));
    covey_status status = self->job->status;
    return status ? fail(status, "the kernel failed: %s", covey_status_name(status)) : COVEY_OK;
}

static covey_status stream_measure(bench *run, device_session *self, bool registered)
{
    channel_job *job = self->job;
    job->count = self->session.bytes / sizeof(uint64_t);
    job->first++;
    job->registered = registered;
    COVEY_TRY(channel_session_expect_stream(&self->session));
    COVEY_TRY(kernel_run(self, "channel_stream", 512));
    bench_record_extra(run, registered ? "registered" : "staged",
                       (double)self->session.bytes / (double)job->nanoseconds, "GB/s");
    return channel_session_check(&self->session, job->first);
}

static covey_status device_measure(bench *run, device_session *self, bool proxy)
{
    channel_session *session = &self->session;
    covey_buffer *source;
    COVEY_TRY(covey_buffer_alloc(session->transport, session->bytes,
                                 COVEY_OPTIONS(covey_buffer_options, .device = GPU), &source));
    channel_job *job = self->job;
    job->words = covey_buffer_data(source);
    COVEY_TRY(covey_channel_lend(
        session->channel, GPU,
        COVEY_OPTIONS(covey_lend_options, .sources = &source, .source_count = 1, .proxy = proxy),
        &job->channel));
    if (covey_channel_direct(session->channel) == proxy)
        return fail(COVEY_UNAVAILABLE, "kernels cannot map the peer; COVEY_LOG=info says why");
    while (bench_next(run)) {
        job->count = bench_scale(run, proxy ? 500 : 10000);
        job->first = session->signal + 1;
        session->signal += job->count;
        COVEY_TRY(channel_session_expect_puts(session, job->count));
        COVEY_TRY(kernel_run(self, "channel_puts", 32));
        bench_record(run, (double)job->nanoseconds / (double)job->count);
        COVEY_TRY(stream_measure(run, self, false));
        COVEY_TRY(stream_measure(run, self, true));
    }
    return covey_channel_reclaim(session->channel);
}

static covey_status device_run(bench *run, const char *backend, bool proxy)
{
    device_session self = {0};
    COVEY_TRY(covey_cuda_host_alloc(GPU, sizeof *self.job, (void **)&self.job));
    covey_status status =
        channel_session_open(backend, bench_scale(run, STREAM_BYTES), &self.session);
    if (status == COVEY_OK)
        status = device_measure(run, &self, proxy);
    COVEY_TRY(channel_session_close(&self.session, status));
    return covey_cuda_host_free(GPU, self.job);
}

BENCH_WORKLOAD(channel_device, "ns", "A kernel's 8-byte put to a host peer, and its answer")
{
    return device_run(run, NULL, false);
}

BENCH_WORKLOAD(channel_device_proxy, "ns", "The same through the proxy, on one host")
{
    return device_run(run, NULL, true);
}

BENCH_WORKLOAD(channel_device_tcp, "ns", "The same through the proxy, on tcp")
{
    return device_run(run, "tcp", true);
}

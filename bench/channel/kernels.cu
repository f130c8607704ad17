#include "bench/channel/kernels.h"

#include <covey/device.cuh>

static __device__ covey_status puts_run(const channel_job &job)
{
    for (uint64_t signal = job.first; signal < job.first + job.count; signal++) {
        if (threadIdx.x == 0)
            job.words[0] = signal;
        COVEY_TRY(covey_device_put(job.channel, job.words, sizeof(uint64_t), 0, signal, 0));
        COVEY_TRY(covey_device_wait_signal(job.channel, signal, 0));
    }
    return COVEY_OK;
}

static __device__ covey_status stream_run(const channel_job &job)
{
    uint64_t bytes = job.count * sizeof(uint64_t);
    COVEY_TRY(job.registered ? covey_device_send_registered(job.channel, job.words, bytes, 0)
                             : covey_device_send(job.channel, job.words, bytes, 0));
    return covey_device_receive(job.channel, job.words, 1, 0);
}

static __device__ void report(channel_job *job, covey_status status, uint64_t start)
{
    if (threadIdx.x == 0) {
        job->nanoseconds = covey_block_now() - start;
        job->status = status;
    }
}

extern "C" __global__ void channel_puts(channel_job *job)
{
    const channel_job given = *job;
    uint64_t start = covey_block_now();
    report(job, puts_run(given), start);
}

extern "C" __global__ void __launch_bounds__(512) channel_stream(channel_job *job)
{
    const channel_job given = *job;
    for (uint64_t i = threadIdx.x; i < given.count; i += blockDim.x)
        given.words[i] = given.first + i;
    __syncthreads();
    uint64_t start = covey_block_now();
    report(job, stream_run(given), start);
}

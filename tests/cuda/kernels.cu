/* Stand for a program's own GPU work. */
#include "kernels.h"

static __device__ uint64_t now()
{
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

extern "C" __global__ void test_fill(fill_job job)
{
    constexpr uint64_t patience = 20000000000; /* a broken test must not hang the GPU */
    uint64_t start = now();
    if (threadIdx.x == 0)
        while (now() - start < (job.gate && !*job.gate ? patience : job.delay))
            __nanosleep(1000);
    __syncthreads();
    for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < job.bytes;
         i += gridDim.x * blockDim.x)
        job.data[i] = job.value;
}

extern "C" __global__ void test_checksum(checksum_job job)
{
    unsigned long long sum = 0;
    for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < job.bytes;
         i += gridDim.x * blockDim.x)
        sum += job.data[job.bytes - 1 - i] * (job.bytes - i); /* the last to land, first */
    atomicAdd(job.sum, sum);
}

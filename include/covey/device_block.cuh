/* The GPU instructions that covey/device.cuh is written in. These names are private, and may
 * change. */
#ifndef COVEY_DEVICE_BLOCK_CUH
#define COVEY_DEVICE_BLOCK_CUH

#include <stdint.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "covey/device.cuh needs compute capability 7.0 or later: give nvcc an -arch"
#endif

#define COVEY_DEVICE_FN static __device__ inline

COVEY_DEVICE_FN uint32_t covey_block_rank(void)
{
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

COVEY_DEVICE_FN uint32_t covey_block_size(void)
{
    return blockDim.x * blockDim.y * blockDim.z;
}

COVEY_DEVICE_FN void covey_block_sync(void)
{
    __syncthreads();
}

/* In nanoseconds. */
COVEY_DEVICE_FN uint64_t covey_block_now(void)
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* These five are atomic and ordered among all GPUs and the host. */

COVEY_DEVICE_FN uint64_t covey_block_load(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

COVEY_DEVICE_FN uint64_t covey_block_acquire(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

COVEY_DEVICE_FN void covey_block_store(uint64_t *word, uint64_t value)
{
    asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

/* After a barrier, this releases what the whole block did before it. */
COVEY_DEVICE_FN void covey_block_release(uint64_t *word, uint64_t value)
{
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

COVEY_DEVICE_FN void covey_block_fence(void)
{
    asm volatile("fence.acq_rel.sys;" : : : "memory");
}

/* Among the blocks of one GPU. False if the lock is held. */
COVEY_DEVICE_FN bool covey_block_lock(uint32_t *lock)
{
    uint32_t held;
    asm volatile("atom.acquire.gpu.exch.b32 %0, [%1], 1;" : "=r"(held) : "l"(lock) : "memory");
    return !held;
}

COVEY_DEVICE_FN void covey_block_unlock(uint32_t *lock)
{
    asm volatile("st.release.gpu.u32 [%0], 0;" : : "l"(lock) : "memory");
}

/* Sixteen aligned bytes. Loads pass by the L1 cache, since a ring changes under a kernel. */
typedef struct covey_vector {
    uint64_t low, high;
} covey_vector;

COVEY_DEVICE_FN covey_vector covey_block_load_vector(const char *from)
{
    covey_vector vector;
    asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];"
                 : "=l"(vector.low), "=l"(vector.high)
                 : "l"(from)
                 : "memory");
    return vector;
}

COVEY_DEVICE_FN void covey_block_store_vector(char *to, covey_vector vector)
{
    asm volatile("st.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(to), "l"(vector.low), "l"(vector.high)
                 : "memory");
}

#endif

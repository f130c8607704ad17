/*
 * Scripts without a GPU: covey/device.cuh runs on threads, with host instructions in place of
 * covey/device_block.cuh's, and the linker's --wrap makes host memory stand in for the GPU's.
 */
#include "base/clock.h"
#include "tests/support/support.h"

#include <covey/cuda.h>
#include <pthread.h>

#define COVEY_DEVICE_BLOCK_CUH
#define COVEY_DEVICE_FN static inline
#define __shared__ static /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

#define THREADS 3

static _Thread_local uint32_t own_rank;
static pthread_barrier_t barrier;
static int fence_word; /* ThreadSanitizer knows no fences */

#define covey_block_rank() own_rank
#define covey_block_size() THREADS
#define covey_block_sync() pthread_barrier_wait(&barrier)
#define covey_block_now() ((uint64_t)clock_now())
#define covey_block_load(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define covey_block_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define covey_block_store(word, value) __atomic_store_n(word, value, __ATOMIC_RELAXED)
#define covey_block_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define covey_block_fence() __atomic_fetch_add(&fence_word, 0, __ATOMIC_SEQ_CST)
#define covey_block_lock(lock) (!__atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE))
#define covey_block_unlock(lock) __atomic_store_n(lock, 0, __ATOMIC_RELEASE)

typedef struct {
    uint64_t low, high;
} covey_vector;

static covey_vector covey_block_load_vector(const char *from)
{
    covey_vector vector;
    assert_true((uintptr_t)from % sizeof vector == 0);
    memcpy(&vector, from, sizeof vector);
    return vector;
}

static void covey_block_store_vector(char *to, covey_vector vector)
{
    assert_true((uintptr_t)to % sizeof vector == 0);
    memcpy(to, &vector, sizeof vector);
}

#include "tests/channel/script_run.cuh"

static struct {
    covey_device_channel *channel;
    script *lines;
    pthread_t threads[THREADS];
    _Atomic uint32_t started;
} kernel;

static void *kernel_thread(void *unused)
{
    (void)unused;
    own_rank = kernel.started++ % THREADS;
    script_run(kernel.channel, kernel.lines);
    return NULL;
}

const char *script_obstacle(void)
{
    return NULL;
}

int script_most_blocks(void)
{
    return 1;
}

void script_launch(covey_device_channel *channel, script *lines)
{
    kernel.channel = channel;
    kernel.lines = lines;
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (size_t i = 0; i < THREADS; i++)
        assert_true(!pthread_create(&kernel.threads[i], NULL, kernel_thread, NULL));
}

/* Gives `standing_NAME` the linker's name for a wrapper of NAME, and the same type. */
#define STAND_IN(name) __typeof__(name) standing_##name __asm__("__wrap_" #name)

STAND_IN(covey_cuda_device_wait);
STAND_IN(covey_cuda_host_register);
STAND_IN(covey_cuda_host_unregister);
STAND_IN(covey_buffer_alloc);
__typeof__(covey_buffer_alloc) real_buffer_alloc __asm__("__real_covey_buffer_alloc");

covey_status standing_covey_cuda_device_wait(covey_device device)
{
    (void)device;
    if (!kernel.lines)
        return COVEY_OK;
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(kernel.threads[i], NULL);
    pthread_barrier_destroy(&barrier);
    kernel.lines = NULL;
    return COVEY_OK;
}

covey_status standing_covey_cuda_host_register(covey_device device, void *data, uint64_t bytes,
                                               void **device_data)
{
    (void)device, (void)bytes;
    *device_data = data;
    return COVEY_OK;
}

covey_status standing_covey_cuda_host_unregister(covey_device device, void *data)
{
    (void)device, (void)data;
    return COVEY_OK;
}

covey_status standing_covey_buffer_alloc(covey_transport *transport, uint64_t bytes,
                                         const covey_buffer_options *options, covey_buffer **buffer)
{
    return real_buffer_alloc(transport, bytes, options && options->device ? NULL : options, buffer);
}

/* Under AddressSanitizer, the source's block ends where its range does. */
Test(copy, is_right_at_every_alignment_and_stays_in_its_ranges)
{
    enum {
        MOST = 300
    };
    _Alignas(16) char to[MOST + 32], expected[sizeof to];
    for (size_t shifts = 0; shifts < 256; shifts++) {
        for (size_t bytes = 0; bytes <= MOST; bytes++) {
            char *block = malloc(shifts % 16 + bytes + !bytes), *from = block + shifts % 16;
            assert_true(block);
            for (size_t i = 0; i < bytes; i++)
                from[i] = (char)pattern_at(i);
            memset(to, 0, sizeof to);
            memset(expected, 0, sizeof to);
            memcpy(expected + shifts / 16, from, bytes);
            for (own_rank = 0; own_rank < THREADS; own_rank++)
                covey_device_copy(to + shifts / 16, from, bytes);
            assert_true(memcmp(to, expected, sizeof to) == 0);
            free(block);
        }
    }
}

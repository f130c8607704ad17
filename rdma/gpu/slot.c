#include "rdma/gpu/slot.h"

#include "base/log.h"
#include "base/thread.h"
#include "rdma/gpu/driver.h"

#include <covey/cuda.h>
#include <stdlib.h>

#define SLOT_COUNT 6
#define PINNED_BYTES                                                                               \
    (SLOT_TABLE_BYTES + SLOT_BOUNCE_BYTES + (uint64_t)SLOT_SEGMENTS * SLOT_BOUNCE_ALIGNMENT)

#if WITH_CUDA
extern const unsigned long long kernel_image[]; /* the build makes it of kernels.cu */
#else
static const void *const kernel_image; /* never loaded, since the driver does not start */
#endif

typedef struct {
    void *module;
    kept_error load_error;
    gpu_slot slots[SLOT_COUNT];
    copy_back copy_backs[SLOT_COUNT][SLOT_SEGMENTS];
    small_lock lock;
    gpu_slot *idle[SLOT_COUNT]; /* a stack, so that a quiet process keeps to one stream */
    size_t idle_count;
} slot_pool;

static struct {
    pthread_mutex_t lock;
    slot_pool *pools[DRIVER_MAX_DEVICES];
    _Atomic uint64_t prepared; /* a bit for each pool that is whole; its store publishes it */
} devices = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool is_prepared(covey_device device)
{
    return device >= COVEY_GPU(0) && device < COVEY_GPU(DRIVER_MAX_DEVICES) &&
           (atomic_load(&devices.prepared) >> (device - COVEY_GPU(0)) & 1);
}

/* Asking for an attribute makes a lazily loading driver load the kernel now. */
static covey_status kernel_load(void *module, const char *name, void **kernel)
{
    int threads;
    COVEY_TRY(DRIVER(cuModuleGetFunction, kernel, module, name));
    return DRIVER(cuFuncGetAttribute, &threads, DRIVER_FUNCTION_MAX_THREADS, *kernel);
}

static covey_status kernels_load(slot_pool *pool, gpu_slot *slot)
{
    if (!pool->module)
        COVEY_TRY(DRIVER(cuModuleLoadData, &pool->module, kernel_image));
    void *module = pool->module;
    COVEY_TRY(kernel_load(module, "covey_copy", &slot->copy_kernel));
    COVEY_TRY(kernel_load(module, "covey_sweep", &slot->sweep_kernel));
    COVEY_TRY(kernel_load(module, "covey_record", &slot->record_kernel));
    COVEY_TRY(kernel_load(module, "covey_patch", &slot->patch_kernel));
    COVEY_TRY(kernel_load(module, "covey_reduce", &slot->reduce_kernel));
    return kernel_load(module, "covey_atomic", &slot->atomic_kernel);
}

/* A lack of memory may pass, so it fails this attempt. Any other failure is kept for slot_run(). */
static covey_status kernels_try(slot_pool *pool, gpu_slot *slot)
{
    static bool warned; /* under `devices.lock`; a host's GPUs mostly fail for one reason */
    int32_t ordinal = slot->device - COVEY_GPU(0);
    covey_status status = kernels_load(pool, slot);
    if (status == COVEY_OK)
        return COVEY_OK;
    if (status == COVEY_NO_MEMORY)
        return fail(status, "GPU %d has no room for Covey's kernels: %s", ordinal, covey_error());
    kept_set(
        &pool->load_error, COVEY_UNAVAILABLE,
        "GPU %d cannot load Covey's kernels: %s. They need compute capability 7.5 and a driver "
        "as new as the CUDA Toolkit that built them: update the driver, or build Covey with "
        "an older toolkit and this GPU in -Dgpu_architectures",
        ordinal, covey_error());
    if (!warned)
        log_write(COVEY_LOG_WARNING,
                  "short GPU copies will be slow, and atomics, casts, digests, patches and "
                  "reductions will fail, because %s",
                  kept_text(&pool->load_error));
    warned = true;
    return COVEY_OK;
}

/* Fills in what an earlier attempt left out. */
static covey_status slot_complete(slot_pool *pool, gpu_slot *slot)
{
    int least, greatest;
    if (pool->load_error.status == COVEY_OK)
        COVEY_TRY(kernels_try(pool, slot));
    COVEY_TRY(DRIVER(cuCtxGetStreamPriorityRange, &least, &greatest));
    if (!slot->stream)
        COVEY_TRY(DRIVER(cuStreamCreateWithPriority, &slot->stream, DRIVER_STREAM_NON_BLOCKING,
                         greatest));
    if (!slot->device_table)
        COVEY_TRY(covey_cuda_alloc(slot->device, SLOT_TABLE_BYTES, (void **)&slot->device_table));
    if (!slot->table)
        COVEY_TRY(covey_cuda_host_alloc(slot->device, PINNED_BYTES, (void **)&slot->table));
    slot->bounce = slot->table + SLOT_TABLE_BYTES;
    return COVEY_OK;
}

static covey_status pool_complete(covey_device device)
{
    slot_pool **place = &devices.pools[device - COVEY_GPU(0)];
    if (!*place && !(*place = calloc(1, sizeof **place)))
        return fail_no_memory();
    slot_pool *pool = *place;
    for (size_t i = 0; i < SLOT_COUNT; i++) {
        pool->slots[i].device = device;
        pool->slots[i].copy_backs = pool->copy_backs[i];
        pool->slots[i].load_error = &pool->load_error;
        COVEY_TRY(slot_complete(pool, &pool->slots[i]));
        pool->idle[i] = &pool->slots[i];
    }
    pool->idle_count = SLOT_COUNT;
    atomic_fetch_or(&devices.prepared, (uint64_t)1 << (device - COVEY_GPU(0)));
    return COVEY_OK;
}

covey_status slots_prepare(covey_device device)
{
    COVEY_TRY(driver_start());
    if (LIKELY(is_prepared(device)))
        return COVEY_OK;
    ENTER_DEVICE(device);
    pthread_mutex_lock(&devices.lock);
    covey_status status = is_prepared(device) ? COVEY_OK : pool_complete(device);
    pthread_mutex_unlock(&devices.lock);
    return status;
}

covey_device slots_device_in_use(covey_device preferred)
{
    uint64_t prepared = atomic_load(&devices.prepared);
    return !prepared || is_prepared(preferred) ? preferred : COVEY_GPU(__builtin_ctzll(prepared));
}

gpu_slot *slot_take(covey_device device, size_t spare)
{
    slot_pool *pool = devices.pools[device - COVEY_GPU(0)];
    lock_take(&pool->lock);
    gpu_slot *slot = pool->idle_count > spare ? pool->idle[--pool->idle_count] : NULL;
    lock_drop(&pool->lock);
    return slot;
}

void slot_give(gpu_slot *slot)
{
    slot_pool *pool = devices.pools[slot->device - COVEY_GPU(0)];
    slot->copy_back_count = 0;
    lock_take(&pool->lock);
    pool->idle[pool->idle_count++] = slot;
    lock_drop(&pool->lock);
}

covey_status slot_run(const gpu_slot *slot, void *kernel, unsigned blocks, unsigned threads,
                      void **arguments)
{
    COVEY_TRY(kept_raise(slot->load_error));
    return DRIVER(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, slot->stream, arguments,
                  NULL);
}

/* Allocating, pinning and checking memory. */
#include "rdma/gpu/memory.h"

#include "base/log.h"
#include "base/map.h"
#include "rdma/gpu/driver.h"
#include "rdma/gpu/pointer.h"
#include "rdma/gpu/slot.h"
#include "rdma/gpu/stream.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

covey_status covey_cuda_alloc(covey_device device, uint64_t bytes, void **data)
{
    ENTER_DEVICE(device);
    covey_status status = DRIVER(cuMemAlloc, data, bytes ? bytes : 1);
    if (status != COVEY_OK)
        return fail(status, "cannot allocate %" PRIu64 " bytes on GPU %d: %s", bytes,
                    device - COVEY_GPU(0), covey_error());
    return COVEY_OK;
}

static covey_status free_on(covey_device device, void *data)
{
    ENTER_DEVICE(device);
    return DRIVER(cuMemFree, data);
}

covey_status covey_cuda_free(void *data)
{
    if (!data)
        return COVEY_OK;
    covey_cuda_pointer_info info;
    COVEY_TRY(pointer_on_gpu(data, &info));
    return free_on(info.device, data);
}

covey_status covey_cuda_host_alloc(covey_device device, uint64_t bytes, void **data)
{
    ENTER_DEVICE(device);
    covey_status status = DRIVER(cuMemHostAlloc, data, bytes ? bytes : 1, DRIVER_HOST_ALLOC_FLAGS);
    if (status != COVEY_OK)
        return fail(status, "cannot allocate %" PRIu64 " bytes of pinned memory: %s", bytes,
                    covey_error());
    return COVEY_OK;
}

covey_status covey_cuda_host_free(covey_device device, void *data)
{
    if (!data)
        return COVEY_OK;
    ENTER_DEVICE(device);
    return DRIVER(cuMemFreeHost, data);
}

typedef struct {
    uint64_t bytes;
    size_t count;
} pin;

/* By start address. The driver pins for the whole process, and refuses to pin twice. */
static id_map pins;
static pthread_mutex_t pins_lock = PTHREAD_MUTEX_INITIALIZER;

static covey_status pin_take(void *data, uint64_t bytes)
{
    pin *known = map_get(&pins, (uintptr_t)data);
    if (known && bytes > known->bytes)
        return fail(COVEY_INVALID, "%p is pinned already, with only %" PRIu64 " bytes", data,
                    known->bytes);
    if (known) {
        known->count++;
        return COVEY_OK;
    }
    pin *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (pin){bytes, 1};
    covey_status status = map_put(&pins, (uintptr_t)data, fresh);
    if (status == COVEY_OK)
        status = DRIVER(cuMemHostRegister, data, bytes, DRIVER_HOST_REGISTER_FLAGS);
    if (status == COVEY_OK)
        return COVEY_OK;
    map_remove(&pins, (uintptr_t)data);
    free(fresh);
    return fail(status, "cannot pin %" PRIu64 " bytes at %p: %s", bytes, data, covey_error());
}

covey_status covey_cuda_host_register(covey_device device, void *data, uint64_t bytes,
                                      void **device_data)
{
    ENTER_DEVICE(device);
    pthread_mutex_lock(&pins_lock);
    covey_status status = pin_take(data, bytes);
    pthread_mutex_unlock(&pins_lock);
    if (status != COVEY_OK || !device_data)
        return status;
    status = DRIVER(cuMemHostGetDevicePointer, device_data, data, 0);
    if (status != COVEY_OK)
        (void)covey_cuda_host_unregister(device, data);
    return status;
}

covey_status covey_cuda_host_unregister(covey_device device, void *data)
{
    ENTER_DEVICE(device);
    pthread_mutex_lock(&pins_lock);
    covey_status status = COVEY_OK;
    pin *known = map_get(&pins, (uintptr_t)data);
    if (!known) {
        status = fail(COVEY_INVALID, "%p is not the start of a registered range", data);
    } else if (--known->count == 0) {
        free(map_remove(&pins, (uintptr_t)data));
        status = DRIVER(cuMemHostUnregister, data);
    }
    pthread_mutex_unlock(&pins_lock);
    return status;
}

/* Plain memory must hold the whole range; a VMM chunk may hand over to the next. */
static covey_status check_mapped(const char *data, uint64_t bytes, covey_cuda_pointer_info info)
{
    covey_device device = info.device;
    uint64_t mapped;
    for (;;) {
        mapped = (uint64_t)((char *)info.base + info.bytes - data);
        if (mapped >= bytes)
            return COVEY_OK;
        if (info.kind != COVEY_CUDA_VMM || pointer_look(data + mapped, &info) != COVEY_OK ||
            info.kind != COVEY_CUDA_VMM || info.device != device)
            break;
    }
    return fail(COVEY_OUT_OF_BOUNDS,
                "the GPU memory at %p ends after %" PRIu64 " bytes, short of the %" PRIu64
                " that were given",
                (const void *)data, mapped, bytes);
}

covey_status gpu_locate(const void *data, uint64_t bytes, covey_device *device)
{
    covey_cuda_pointer_info info;
    COVEY_TRY(pointer_look(data, &info));
    if (info.device != COVEY_HOST) {
        COVEY_TRY(check_mapped(data, bytes, info));
        COVEY_TRY(slots_prepare(info.device));
    }
    *device = info.device;
    return COVEY_OK;
}

/* Added to the id of VMM memory, the only kind of which a range may span several allocations. */
#define ID_OF_CHUNKS ((uint64_t)1 << 63)

/*
 * The sum of the allocations' ids. The driver gives each new allocation a higher id than any
 * before, so replacing one raises the sum.
 */
uint64_t gpu_memory_id(const void *data, uint64_t bytes)
{
    uint64_t sum = 0;
    covey_cuda_pointer_info info;
    for (const char *next = data; next < (const char *)data + bytes;
         next = (const char *)info.base + info.bytes) {
        if (pointer_look(next, &info) != COVEY_OK || info.device == COVEY_HOST)
            return 0;
        sum = (sum + info.id) | (info.kind == COVEY_CUDA_VMM ? ID_OF_CHUNKS : 0);
    }
    return sum;
}

bool gpu_memory_has_id(const void *data, uint64_t bytes, uint64_t id)
{
    if (id & ID_OF_CHUNKS)
        return gpu_memory_id(data, bytes) == id;
    /* Every run of a plan asks this of each of its buffers, and each attribute costs time. */
    uint64_t now = 0;
    int name = DRIVER_POINTER_ID;
    return !driver.cuPointerGetAttributes(1, &name, (void *[]){&now}, data) && now == id;
}

covey_status gpu_alloc(covey_device device, uint64_t bytes, void **data)
{
    COVEY_TRY(slots_prepare(device));
    void *memory;
    COVEY_TRY(covey_cuda_alloc(device, bytes, &memory));
    covey_status status = fill_now(device, memory, 0, bytes);
    if (status == COVEY_OK)
        *data = memory;
    else
        gpu_free(device, memory);
    return status;
}

void gpu_free(covey_device device, void *data)
{
    if (data && free_on(device, data) != COVEY_OK)
        log_write(COVEY_LOG_WARNING, "cannot free GPU memory: %s", covey_error());
}

void gpu_pinned_free(covey_device device, void *data)
{
    if (covey_cuda_host_free(device, data) != COVEY_OK)
        log_write(COVEY_LOG_WARNING, "cannot free pinned memory: %s", covey_error());
}

covey_status gpu_prepare_for_nic(covey_device device, void *data)
{
    covey_cuda_pointer_info info;
    COVEY_TRY(pointer_on_gpu(data, &info));
    /*
     * The NIC's driver would accept managed memory, by pinning it as host pages. The next kernel to
     * touch it moves it back to the GPU, and transfers then reach the abandoned pages.
     */
    if (info.kind == COVEY_CUDA_MANAGED || info.kind == COVEY_CUDA_POOLED)
        return fail(COVEY_UNAVAILABLE, "a NIC cannot reach memory from %s",
                    info.kind == COVEY_CUDA_MANAGED ? "cudaMallocManaged" : "cudaMallocAsync");
    ENTER_DEVICE(device);
    unsigned on = 1;
    int result = driver.cuPointerSetAttribute(&on, DRIVER_POINTER_SYNC_MEMOPS, data);
    /* VMM memory has no such attribute. */
    return result == DRIVER_NOT_SUPPORTED ? COVEY_OK
                                          : driver_check(result, "cuPointerSetAttribute");
}

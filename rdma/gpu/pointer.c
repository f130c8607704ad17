#include "rdma/gpu/pointer.h"

#include "rdma/gpu/driver.h"
#include "rdma/gpu/memory.h"

#include <string.h>

covey_status info_give(const void *ours, size_t size, void *theirs)
{
    size_t room = theirs ? *(size_t *)theirs : 0;
    if (room <= sizeof room)
        return fail(COVEY_INVALID, "set the `size` of the result to its struct's size first");
    memset((char *)theirs + sizeof room, 0, room - sizeof room);
    memcpy((char *)theirs + sizeof room, (const char *)ours + sizeof room,
           (size < room ? size : room) - sizeof room);
    return COVEY_OK;
}

typedef struct {
    unsigned type, managed, legacy_ipc;
    int ordinal;
    void *pool;
} pointer_traits;

static covey_cuda_memory_kind kind_of(const pointer_traits *traits)
{
    if (traits->managed)
        return COVEY_CUDA_MANAGED;
    if (traits->type != DRIVER_MEMORY_DEVICE)
        return traits->type == DRIVER_MEMORY_HOST ? COVEY_CUDA_PINNED : COVEY_CUDA_PAGEABLE;
    if (traits->pool)
        return COVEY_CUDA_POOLED;
    return traits->legacy_ipc ? COVEY_CUDA_PLAIN : COVEY_CUDA_VMM;
}

/* The pointer attributes give the whole reservation, mapped or not. */
static covey_status find_chunk(const void *data, covey_cuda_pointer_info *info)
{
    ENTER_DEVICE(info->device);
    return DRIVER(cuMemGetAddressRange, &info->base, &info->bytes, data);
}

covey_status pointer_look(const void *data, covey_cuda_pointer_info *info)
{
    *info = (covey_cuda_pointer_info){.size = sizeof *info};
    if (!data || !driver_is_loaded())
        return COVEY_OK;
    pointer_traits traits = {0};
    covey_cuda_pointer_info found = *info;
    int names[] = {DRIVER_POINTER_TYPE,    DRIVER_POINTER_MANAGED, DRIVER_POINTER_LEGACY_IPC,
                   DRIVER_POINTER_ORDINAL, DRIVER_POINTER_POOL,    DRIVER_POINTER_ID,
                   DRIVER_POINTER_START,   DRIVER_POINTER_SIZE};
    void *values[] = {&traits.type, &traits.managed, &traits.legacy_ipc, &traits.ordinal,
                      &traits.pool, &found.id,       &found.base,        &found.bytes};
    /* A driver that is not running, or is only the toolkit's stub, has allocated nothing. */
    if (driver.cuPointerGetAttributes(sizeof names / sizeof *names, names, values, data))
        return COVEY_OK;
    found.kind = kind_of(&traits);
    if (found.kind == COVEY_CUDA_PAGEABLE)
        return COVEY_OK;
    if (found.kind != COVEY_CUDA_PINNED)
        found.device = COVEY_GPU(traits.ordinal < 0 ? 0 : traits.ordinal);
    if (found.kind == COVEY_CUDA_VMM)
        COVEY_TRY(find_chunk(data, &found));
    *info = found;
    return COVEY_OK;
}

covey_status covey_cuda_pointer_describe(const void *data, covey_cuda_pointer_info *info)
{
    COVEY_TRY(driver_start());
    covey_cuda_pointer_info found;
    COVEY_TRY(pointer_look(data, &found));
    return info_give(&found, sizeof found, info);
}

covey_status pointer_on_gpu(const void *data, covey_cuda_pointer_info *info)
{
    COVEY_TRY(driver_start());
    COVEY_TRY(pointer_look(data, info));
    if (info->device == COVEY_HOST)
        return fail(COVEY_INVALID, "%p is not GPU memory of this process", data);
    return COVEY_OK;
}

covey_status pointer_pin(covey_device device, void *data, uint64_t bytes)
{
    void *device_data;
    COVEY_TRY(covey_cuda_host_register(device, data, bytes, &device_data));
    if (device_data == data)
        return COVEY_OK;
    COVEY_TRY(covey_cuda_host_unregister(device, data));
    return fail(COVEY_UNAVAILABLE, "GPU %d sees pinned host memory at other addresses",
                device - COVEY_GPU(0));
}

covey_status gpu_allocation_of(covey_device device, const void *data, gpu_allocation *allocation)
{
    covey_cuda_pointer_info info;
    COVEY_TRY(pointer_on_gpu(data, &info));
    if (info.device != device)
        return fail(COVEY_INVALID, "%p is on GPU %d, not GPU %d", data, info.device - COVEY_GPU(0),
                    device - COVEY_GPU(0));
    *allocation = (gpu_allocation){info.id, info.base, info.bytes};
    return COVEY_OK;
}

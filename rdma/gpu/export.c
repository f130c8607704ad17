/* Exporting GPU memory to NICs by dma-buf, and to other processes by IPC handle. */
#include "rdma/gpu/driver.h"
#include "rdma/gpu/memory.h"
#include "rdma/gpu/pointer.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

covey_status gpu_export_dmabuf(covey_device device, const void *data, uint64_t bytes, int *fd,
                               uint64_t *offset)
{
    int handle;
    COVEY_TRY(driver_device(device, &handle));
    if (!driver_attribute(handle, DRIVER_DEVICE_DMABUF))
        return fail(COVEY_UNAVAILABLE,
                    "GPU %d cannot export a dma-buf: that needs NVIDIA's open kernel module and "
                    "Linux 5.12 or later",
                    device - COVEY_GPU(0));
    ENTER_DEVICE(device);
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t before = (uintptr_t)data % page;
    uint64_t whole = (before + bytes + page - 1) / page * page;
    COVEY_TRY(DRIVER(cuMemGetHandleForAddressRange, fd, (const char *)data - before, whole,
                     DRIVER_RANGE_DMABUF, 0));
    (void)fcntl(*fd, F_SETFD, FD_CLOEXEC);
    *offset = before;
    return COVEY_OK;
}

covey_status covey_cuda_dmabuf_export(const void *data, uint64_t bytes, int *fd, uint64_t *offset)
{
    covey_cuda_pointer_info info;
    COVEY_TRY(pointer_on_gpu(data, &info));
    return gpu_export_dmabuf(info.device, data, bytes, fd, offset);
}

covey_status covey_cuda_ipc_export(const void *data, covey_cuda_ipc_handle *handle)
{
    covey_cuda_pointer_info info;
    COVEY_TRY(pointer_on_gpu(data, &info));
    if (info.kind != COVEY_CUDA_PLAIN)
        return fail(COVEY_UNAVAILABLE, "%p has no IPC handle: only cudaMalloc's memory has one",
                    data);
    ENTER_DEVICE(info.device);
    driver_ipc_handle allocation;
    COVEY_TRY(DRIVER(cuIpcGetMemHandle, &allocation, info.base));
    memcpy(handle->allocation, &allocation, sizeof allocation);
    handle->offset = (uint64_t)((const char *)data - (char *)info.base);
    return COVEY_OK;
}

covey_status covey_cuda_ipc_open(covey_device device, const covey_cuda_ipc_handle *handle,
                                 void **data)
{
    ENTER_DEVICE(device);
    driver_ipc_handle allocation;
    memcpy(&allocation, handle->allocation, sizeof allocation);
    void *base;
    covey_status status = DRIVER(cuIpcOpenMemHandle, &base, allocation, DRIVER_IPC_ENABLE_PEERS);
    if (status != COVEY_OK)
        return fail(status,
                    "GPU %d cannot open the IPC handle, which must name live memory of another "
                    "process, on this GPU or a peer of it: %s",
                    device - COVEY_GPU(0), covey_error());
    *data = (char *)base + handle->offset;
    return COVEY_OK;
}

covey_status covey_cuda_ipc_close(covey_device device, void *data)
{
    ENTER_DEVICE(device);
    void *base;
    size_t bytes;
    COVEY_TRY(DRIVER(cuMemGetAddressRange, &base, &bytes, data));
    return DRIVER(cuIpcCloseMemHandle, base);
}

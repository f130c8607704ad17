/* Virtual memory management: chunks, reservations and their descriptors. */
#include "rdma/gpu/driver.h"
#include "rdma/gpu/pointer.h"

#include <fcntl.h>

static covey_status properties_for(covey_device device, bool exportable,
                                   driver_chunk_properties *properties)
{
    int handle;
    COVEY_TRY(driver_device(device, &handle));
    *properties = (driver_chunk_properties){
        .type = DRIVER_VMM_PINNED,
        .handle_types = exportable ? DRIVER_VMM_FD : 0,
        .location_type = DRIVER_VMM_ON_DEVICE,
        .location_id = handle,
        .rdma_capable = driver_attribute(handle, DRIVER_DEVICE_VMM_RDMA) != 0,
    };
    return COVEY_OK;
}

covey_status covey_cuda_vmm_granularity(covey_device device, uint64_t *bytes)
{
    driver_chunk_properties properties;
    COVEY_TRY(properties_for(device, true, &properties));
    return DRIVER(cuMemGetAllocationGranularity, bytes, &properties, 0);
}

covey_status covey_cuda_vmm_create(covey_device device, uint64_t bytes, bool exportable,
                                   covey_cuda_chunk *chunk)
{
    ENTER_DEVICE(device);
    driver_chunk_properties properties;
    COVEY_TRY(properties_for(device, exportable, &properties));
    driver_word handle;
    COVEY_TRY(DRIVER(cuMemCreate, &handle, bytes, &properties, 0));
    *chunk = handle;
    return COVEY_OK;
}

covey_status covey_cuda_vmm_release(covey_device device, covey_cuda_chunk chunk)
{
    ENTER_DEVICE(device);
    return DRIVER(cuMemRelease, chunk);
}

covey_status covey_cuda_vmm_reserve(covey_device device, uint64_t bytes, void **data)
{
    ENTER_DEVICE(device);
    return DRIVER(cuMemAddressReserve, data, bytes, 0, NULL, 0);
}

covey_status covey_cuda_vmm_unreserve(covey_device device, void *data, uint64_t bytes)
{
    ENTER_DEVICE(device);
    return DRIVER(cuMemAddressFree, data, bytes);
}

covey_status covey_cuda_vmm_map(covey_device device, void *data, uint64_t bytes,
                                covey_cuda_chunk chunk)
{
    ENTER_DEVICE(device);
    driver_access access = {.location_type = DRIVER_VMM_ON_DEVICE, .flags = DRIVER_VMM_READ_WRITE};
    COVEY_TRY(driver_device(device, &access.location_id));
    COVEY_TRY(DRIVER(cuMemMap, data, bytes, 0, chunk, 0));
    covey_status status = DRIVER(cuMemSetAccess, data, bytes, &access, 1);
    if (status != COVEY_OK)
        (void)driver.cuMemUnmap(data, bytes);
    return status;
}

covey_status covey_cuda_vmm_unmap(covey_device device, void *data, uint64_t bytes)
{
    ENTER_DEVICE(device);
    return DRIVER(cuMemUnmap, data, bytes);
}

static bool is_only_for_fabric(driver_word chunk)
{
    driver_chunk_properties properties = {0};
    return !driver.cuMemGetAllocationPropertiesFromHandle(&properties, chunk) &&
           (properties.handle_types & (DRIVER_VMM_FABRIC | DRIVER_VMM_FD)) == DRIVER_VMM_FABRIC;
}

covey_status covey_cuda_vmm_export(const void *data, int *fd)
{
    covey_cuda_pointer_info info;
    COVEY_TRY(pointer_on_gpu(data, &info));
    if (info.kind != COVEY_CUDA_VMM)
        return fail(COVEY_INVALID, "%p is not VMM memory", data);
    ENTER_DEVICE(info.device);
    driver_word chunk;
    COVEY_TRY(DRIVER(cuMemRetainAllocationHandle, &chunk, data));
    covey_status status = DRIVER(cuMemExportToShareableHandle, fd, chunk, DRIVER_VMM_FD, 0);
    bool for_fabric = status != COVEY_OK && is_only_for_fabric(chunk);
    (void)driver.cuMemRelease(chunk); /* the mapping holds it still */
    if (for_fabric)
        return fail(COVEY_UNAVAILABLE,
                    "the VMM memory at %p was created for fabric handles, which Covey does not "
                    "use: take it from cudaMalloc (for PyTorch, set expandable_segments:False)",
                    data);
    if (status != COVEY_OK)
        return fail(COVEY_UNAVAILABLE,
                    "the VMM memory at %p gives no descriptor; it must be created with "
                    "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR (for PyTorch, set "
                    "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1): %s",
                    data, covey_error());
    (void)fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return COVEY_OK;
}

covey_status covey_cuda_vmm_import(covey_device device, int fd, covey_cuda_chunk *chunk)
{
    ENTER_DEVICE(device);
    driver_word handle;
    COVEY_TRY(DRIVER(cuMemImportFromShareableHandle, &handle, (size_t)fd, DRIVER_VMM_FD));
    *chunk = handle;
    return COVEY_OK;
}

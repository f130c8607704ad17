/*
 * The part of the CUDA driver's ABI that Covey uses, so that the library needs no CUDA header.
 * tests/cuda/abi.c holds it against the toolkit's cuda.h.
 *
 * Device addresses are `void *` here, where the driver has an integer of the same size.
 */
#pragma once

#include <stddef.h>

/* CONSTANT(name, value, the toolkit's name) */
#define DRIVER_CONSTANTS(CONSTANT)                                                                 \
    CONSTANT(INVALID_VALUE, 1, CUDA_ERROR_INVALID_VALUE)                                           \
    CONSTANT(OUT_OF_MEMORY, 2, CUDA_ERROR_OUT_OF_MEMORY)                                           \
    CONSTANT(NOT_INITIALIZED, 3, CUDA_ERROR_NOT_INITIALIZED)                                       \
    CONSTANT(NO_DEVICE, 100, CUDA_ERROR_NO_DEVICE)                                                 \
    CONSTANT(INVALID_CONTEXT, 201, CUDA_ERROR_INVALID_CONTEXT)                                     \
    CONSTANT(NO_PEER_ACCESS, 217, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)                              \
    CONSTANT(INVALID_HANDLE, 400, CUDA_ERROR_INVALID_HANDLE)                                       \
    CONSTANT(NOT_READY, 600, CUDA_ERROR_NOT_READY)                                                 \
    CONSTANT(PEER_ALREADY_ENABLED, 704, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)                    \
    CONSTANT(ALREADY_REGISTERED, 712, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)                   \
    CONSTANT(NOT_SUPPORTED, 801, CUDA_ERROR_NOT_SUPPORTED)                                         \
    CONSTANT(CAPTURE_IMPLICIT, 906, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)                            \
    CONSTANT(CAPTURE_RELAXED, 2, CU_STREAM_CAPTURE_MODE_RELAXED)                                   \
    CONSTANT(DEVICE_MAJOR, 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)                       \
    CONSTANT(DEVICE_MINOR, 76, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)                       \
    CONSTANT(DEVICE_VMM_FD, 103, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)  \
    CONSTANT(DEVICE_VMM_RDMA, 110, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)    \
    CONSTANT(DEVICE_RDMA, 116, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)                      \
    CONSTANT(DEVICE_FLUSH_OPTIONS, 117, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)  \
    CONSTANT(DEVICE_WRITE_ORDERING, 118, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)      \
    CONSTANT(DEVICE_DMABUF, 124, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)                            \
    CONSTANT(POINTER_TYPE, 2, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)                                    \
    CONSTANT(POINTER_FOR_KERNELS, 3, CU_POINTER_ATTRIBUTE_DEVICE_POINTER)                          \
    CONSTANT(POINTER_SYNC_MEMOPS, 6, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)                             \
    CONSTANT(POINTER_ID, 7, CU_POINTER_ATTRIBUTE_BUFFER_ID)                                        \
    CONSTANT(POINTER_MANAGED, 8, CU_POINTER_ATTRIBUTE_IS_MANAGED)                                  \
    CONSTANT(POINTER_ORDINAL, 9, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)                              \
    CONSTANT(POINTER_LEGACY_IPC, 10, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)              \
    CONSTANT(POINTER_START, 11, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)                             \
    CONSTANT(POINTER_SIZE, 12, CU_POINTER_ATTRIBUTE_RANGE_SIZE)                                    \
    CONSTANT(POINTER_POOL, 17, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)                                \
    CONSTANT(MEMORY_HOST, 1, CU_MEMORYTYPE_HOST)                                                   \
    CONSTANT(MEMORY_DEVICE, 2, CU_MEMORYTYPE_DEVICE)                                               \
    CONSTANT(HOST_ALLOC_FLAGS, 3, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)            \
    CONSTANT(HOST_REGISTER_FLAGS, 3, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)   \
    CONSTANT(VMM_PINNED, 1, CU_MEM_ALLOCATION_TYPE_PINNED)                                         \
    CONSTANT(VMM_ON_DEVICE, 1, CU_MEM_LOCATION_TYPE_DEVICE)                                        \
    CONSTANT(VMM_FD, 1, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)                                  \
    CONSTANT(VMM_FABRIC, 8, CU_MEM_HANDLE_TYPE_FABRIC)                                             \
    CONSTANT(VMM_READ_WRITE, 3, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)                                \
    CONSTANT(RANGE_DMABUF, 1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)                                 \
    CONSTANT(IPC_ENABLE_PEERS, 1, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)                              \
    CONSTANT(FLUSH_FROM_HOST, 1, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST)                      \
    CONSTANT(FLUSH_CURRENT, 0, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX)                 \
    CONSTANT(FLUSH_TO_OWNER, 100, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER)                        \
    CONSTANT(STREAM_NON_BLOCKING, 1, CU_STREAM_NON_BLOCKING)                                       \
    CONSTANT(EVENT_NO_TIMING, 2, CU_EVENT_DISABLE_TIMING)                                          \
    CONSTANT(FUNCTION_MAX_THREADS, 0, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)

#define DRIVER_ENUMERATOR(name, value, theirs) DRIVER_##name = (value),
enum {
    DRIVER_CONSTANTS(DRIVER_ENUMERATOR)
};

typedef struct {
    char bytes[64];
} driver_ipc_handle;

typedef struct {
    int type, handle_types;
    int location_type, location_id;
    void *windows_only;
    unsigned char compression, rdma_capable;
    unsigned char reserved[6];
} driver_chunk_properties;

typedef struct {
    int location_type, location_id, flags;
} driver_access;

typedef struct {
    int type, id;
} driver_location;

typedef unsigned long long driver_word;

/* CALL(name, the symbol's version suffix, parameters...). Each returns a CUresult. */
#define DRIVER_CALLS(CALL)                                                                         \
    CALL(cuInit, , unsigned)                                                                       \
    CALL(cuGetErrorName, , int, const char **)                                                     \
    CALL(cuGetErrorString, , int, const char **)                                                   \
    CALL(cuDeviceGetCount, , int *)                                                                \
    CALL(cuDeviceGet, , int *, int)                                                                \
    CALL(cuDeviceGetName, , char *, int, int)                                                      \
    CALL(cuDeviceGetUuid, _v2, void *, int)                                                        \
    CALL(cuDeviceGetPCIBusId, , char *, int, int)                                                  \
    CALL(cuDeviceGetAttribute, , int *, int, int)                                                  \
    CALL(cuDeviceTotalMem, _v2, size_t *, int)                                                     \
    CALL(cuDeviceCanAccessPeer, , int *, int, int)                                                 \
    CALL(cuDevicePrimaryCtxRetain, , void **, int)                                                 \
    CALL(cuCtxPushCurrent, _v2, void *)                                                            \
    CALL(cuCtxPopCurrent, _v2, void **)                                                            \
    CALL(cuCtxGetCurrent, , void **)                                                               \
    CALL(cuCtxEnablePeerAccess, , void *, unsigned)                                                \
    CALL(cuCtxSynchronize, , void)                                                                 \
    CALL(cuCtxGetStreamPriorityRange, , int *, int *)                                              \
    CALL(cuMemGetInfo, _v2, size_t *, size_t *)                                                    \
    CALL(cuMemAlloc, _v2, void **, size_t)                                                         \
    CALL(cuMemFree, _v2, void *)                                                                   \
    CALL(cuMemGetAddressRange, _v2, void **, size_t *, const void *)                               \
    CALL(cuMemHostAlloc, , void **, size_t, unsigned)                                              \
    CALL(cuMemFreeHost, , void *)                                                                  \
    CALL(cuMemHostRegister, _v2, void *, size_t, unsigned)                                         \
    CALL(cuMemHostUnregister, , void *)                                                            \
    CALL(cuMemHostGetDevicePointer, _v2, void **, void *, unsigned)                                \
    CALL(cuPointerGetAttributes, , unsigned, int *, void **, const void *)                         \
    CALL(cuPointerSetAttribute, , const void *, int, void *)                                       \
    CALL(cuMemGetAllocationGranularity, , size_t *, const driver_chunk_properties *, int)          \
    CALL(cuMemCreate, , driver_word *, size_t, const driver_chunk_properties *, driver_word)       \
    CALL(cuMemRelease, , driver_word)                                                              \
    CALL(cuMemAddressReserve, , void **, size_t, size_t, void *, driver_word)                      \
    CALL(cuMemAddressFree, , void *, size_t)                                                       \
    CALL(cuMemMap, , void *, size_t, size_t, driver_word, driver_word)                             \
    CALL(cuMemUnmap, , void *, size_t)                                                             \
    CALL(cuMemSetAccess, , void *, size_t, const driver_access *, size_t)                          \
    CALL(cuMemGetAccess, , driver_word *, const driver_location *, const void *)                   \
    CALL(cuMemRetainAllocationHandle, , driver_word *, const void *)                               \
    CALL(cuMemGetAllocationPropertiesFromHandle, , driver_chunk_properties *, driver_word)         \
    CALL(cuMemExportToShareableHandle, , void *, driver_word, int, driver_word)                    \
    CALL(cuMemImportFromShareableHandle, , driver_word *, size_t, int)                             \
    CALL(cuMemGetHandleForAddressRange, , void *, const void *, size_t, int, driver_word)          \
    CALL(cuFlushGPUDirectRDMAWrites, , int, int)                                                   \
    CALL(cuIpcGetMemHandle, , driver_ipc_handle *, void *)                                         \
    CALL(cuIpcOpenMemHandle, _v2, void **, driver_ipc_handle, unsigned)                            \
    CALL(cuIpcCloseMemHandle, , void *)                                                            \
    CALL(cuMemcpyAsync, , void *, const void *, size_t, void *)                                    \
    CALL(cuMemcpyPeerAsync, , void *, void *, const void *, void *, size_t, void *)                \
    CALL(cuMemsetD8Async, , void *, unsigned char, size_t, void *)                                 \
    CALL(cuStreamCreateWithPriority, , void **, unsigned, int)                                     \
    CALL(cuStreamDestroy, _v2, void *)                                                             \
    CALL(cuStreamGetCtx, , void *, void **)                                                        \
    CALL(cuStreamIsCapturing, , void *, int *)                                                     \
    CALL(cuThreadExchangeStreamCaptureMode, , int *)                                               \
    CALL(cuStreamQuery, , void *)                                                                  \
    CALL(cuStreamSynchronize, , void *)                                                            \
    CALL(cuStreamWaitEvent, , void *, void *, unsigned)                                            \
    CALL(cuEventCreate, , void **, unsigned)                                                       \
    CALL(cuEventDestroy, _v2, void *)                                                              \
    CALL(cuEventRecord, , void *, void *)                                                          \
    CALL(cuEventQuery, , void *)                                                                   \
    CALL(cuEventSynchronize, , void *)                                                             \
    CALL(cuModuleLoadData, , void **, const void *)                                                \
    CALL(cuModuleGetFunction, , void **, void *, const char *)                                     \
    CALL(cuFuncGetAttribute, , int *, int, void *)                                                 \
    CALL(cuLaunchKernel, , void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,     \
         unsigned, void *, void **, void **)

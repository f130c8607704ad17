#include "standin.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STACK_DEPTH 16

struct CUctx_st {
    int gpu;
    bool reaches[GPU_COUNT];
};

static struct CUctx_st contexts[GPU_COUNT] = {{.gpu = 0}, {.gpu = 1}};
static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;
static _Atomic bool initialised;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int standin_lock(void)
{
    return pthread_mutex_lock(&lock);
}

void standin_unlock(const int *unused)
{
    pthread_mutex_unlock(&lock);
}

bool is_initialised(void)
{
    return initialised;
}

int current_gpu(void)
{
    return depth ? stack[depth - 1]->gpu : -1;
}

CUcontext context_of(int gpu)
{
    return &contexts[gpu];
}

int gpu_of(CUcontext context)
{
    return context->gpu;
}

CUresult cuInit(unsigned Flags)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    REQUIRE(!visible || *visible, NO_DEVICE);
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
    static _Thread_local char name[32];
    snprintf(name, sizeof name, "error %d", error);
    *pStr = name;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
    *pStr = "the stand-in refuses";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    REQUIRE(initialised, NOT_INITIALIZED);
    *count = GPU_COUNT;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    snprintf(name, (size_t)len, "stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice dev)
{
    memset(uuid, 'a' + dev, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *pciBusId, int len, CUdevice dev)
{
    snprintf(pciBusId, (size_t)len, "FFFF:F%d:00.0", dev);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    *pi = attrib == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED ||
          attrib == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    *pctx = context_of(dev);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
    REQUIRE(ctx && depth < STACK_DEPTH, INVALID_CONTEXT);
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
    REQUIRE(depth, INVALID_CONTEXT);
    *pctx = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
    REQUIRE(initialised, NOT_INITIALIZED);
    *pctx = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    *leastPriority = *greatestPriority = 0;
    return CUDA_SUCCESS;
}

bool are_peers(int gpu, int other)
{
    return gpu != other && !getenv("STANDIN_NO_PEERS");
}

bool has_peer_access(int gpu, int other)
{
    return contexts[gpu].reaches[other];
}

CUresult cuDeviceCanAccessPeer(int *canAccessPeer, CUdevice dev, CUdevice peerDev)
{
    *canAccessPeer = are_peers(dev, peerDev);
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned Flags)
{
    IN_CONTEXT;
    REQUIRE(!Flags, INVALID_VALUE);
    REQUIRE(peerContext && peerContext->gpu != current_gpu(), INVALID_CONTEXT);
    REQUIRE(are_peers(current_gpu(), peerContext->gpu), PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!has_peer_access(current_gpu(), peerContext->gpu), PEER_ACCESS_ALREADY_ENABLED);
    contexts[current_gpu()].reaches[peerContext->gpu] = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peerContext)
{
    IN_CONTEXT;
    REQUIRE(has_peer_access(current_gpu(), peerContext->gpu), PEER_ACCESS_NOT_ENABLED);
    contexts[current_gpu()].reaches[peerContext->gpu] = false;
    return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                    CUflushGPUDirectRDMAWritesScope scope)
{
    IN_CONTEXT;
    return CUDA_SUCCESS;
}

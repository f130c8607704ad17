/*
 * A stand-in for libcuda.so.1, so that the code around the GPU is tested on machines without one.
 *
 * It has two GPUs, whose memory faults if the CPU touches it. Work in a stream runs only when
 * somebody asks about it, so code that does not wait sees old bytes. As in the real driver, frees
 * wait for all running work. The kernels are imitated, so kernels.cu is tested only on a GPU.
 *
 * A GPU reaches the other's plain memory after cuCtxEnablePeerAccess(), and a VMM mapping only
 * after cuMemSetAccess(). A kernel that touches anything else aborts the process.
 *
 * Variables of the environment make it another kind of machine:
 *   STANDIN_NO_PEERS=1           the GPUs cannot reach each other
 *   STANDIN_LOAD_ERROR=N         cuModuleLoadData() returns N
 *   STANDIN_LAZY_LOAD_ERROR=N    cuModuleGetFunction() does, as when the driver loads lazily
 */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

#define GPU_COUNT 2

int standin_lock(void);
void standin_unlock(const int *unused);

/* Holds the one lock until the end of the scope. */
#define LOCKED __attribute__((cleanup(standin_unlock), unused)) const int locked = standin_lock()

#define REQUIRE(condition, error)                                                                  \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return CUDA_ERROR_##error;                                                             \
    } while (0)

#define IN_CONTEXT                                                                                 \
    LOCKED;                                                                                        \
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT)

bool is_initialised(void);

/* -1 without a context. */
int current_gpu(void);
CUcontext context_of(int gpu);
int gpu_of(CUcontext context);

bool are_peers(int gpu, int other);

/* For tests: how many copies and kernels the process has queued. */
uint64_t standin_work_count(void);

/* The rest need the lock. */
bool has_peer_access(int gpu, int other);
void *as_pointer(CUdeviceptr address);
bool is_on_gpu(const void *address);
bool is_pinned(const void *address);

/* Whether a GPU's kernels, or else its plain copies, may touch a range. */
bool may_touch(int gpu, const void *address, size_t bytes, bool kernel);

/* Where the CPU finds the bytes of any address. */
void *bytes_behind(const void *address);

void finish_all_work(void);

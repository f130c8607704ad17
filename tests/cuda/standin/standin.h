/*
 * A stand-in for libcuda.so.1, so that the code around the GPU is tested on machines without one.
 *
 * It has two GPUs, whose memory faults if the CPU touches it. Work in a stream runs only when
 * somebody asks about it, so code that does not wait sees old bytes. As in the real driver, frees
 * wait for all running work. The kernels are imitated, so kernels.cu is tested only on a GPU.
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

/* The rest need the lock. */
void *as_pointer(CUdeviceptr address);
bool is_on_gpu(const void *address);
bool is_pinned(const void *address);

/* Where the CPU finds a range. Aborts if it is pageable and a kernel asks. */
void *reach(const void *address, size_t bytes, bool kernel);

void finish_all_work(void);

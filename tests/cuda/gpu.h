/* What the GPU tests share. Everything here works in a child too, and fails the test if it must. */
#pragma once

#include "tests/cuda/kernels.h"
#include "tests/support/support.h"

#include <covey/cuda.h>
#include <dlfcn.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GPU COVEY_GPU(0)

/* A call that the program makes to the driver itself. */
#define CUDA(name, ...) ((int (*)(__VA_ARGS__))dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))

/* A suite's `init`: skips the test without a GPU. */
void need_gpu(void);
void need_two_gpus(void);
bool gpu_is_standin(void);

typedef enum {
    MEMORY_PLAIN,
    MEMORY_VMM,          /* in chunks of the least size */
    MEMORY_VMM_UNSHARED, /* the same, but not exportable */
    MEMORY_PINNED,
    MEMORY_PAGEABLE,
    MEMORY_COVEY_GPU, /* these two only as buffers */
    MEMORY_COVEY_HOST,
} memory_kind;

typedef struct {
    memory_kind kind;
    covey_device device;
    uint8_t *data;
    uint64_t bytes;
} test_memory;

/* Zeroed. */
test_memory memory_make(memory_kind kind, covey_device device, uint64_t bytes);
void memory_free(test_memory memory);

/* Host memory for the caller to free: random bytes, and a copy of any memory. */
uint8_t *bytes_of_seed(uint64_t seed, uint64_t bytes);
uint8_t *bytes_at(const void *data, uint64_t bytes);

/* For any memory. */
void fill_by_seed(void *data, uint64_t seed, uint64_t bytes);
void assert_holds(const void *data, const uint8_t *expected, uint64_t bytes);
void assert_holds_seed(const void *data, uint64_t seed, uint64_t bytes);
void assert_holds_value(const void *data, uint8_t value, uint64_t bytes);

/* These run the kernels of kernels.cu. Load them before one waits at a gate. */
void kernels_load(void);
void launch_fill(void *stream, fill_job job);
void launch_checksum(void *stream, checksum_job job);
uint64_t checksum_of(const uint8_t *data, uint64_t bytes);

/* A word of pinned memory that holds test_fill back until it is opened. */
uint32_t *gate_make(void);
void gate_open(uint32_t *gate);

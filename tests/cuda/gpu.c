#include "tests/cuda/gpu.h"

#include "rdma/gpu/driver.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#if WITH_CUDA
extern const unsigned long long test_kernel_image[];
#else
static const void *const test_kernel_image;
#endif

static void *fill_kernel, *checksum_kernel;

void need_gpu(void)
{
    int32_t count;
    if (covey_cuda_device_count(&count) != COVEY_OK)
        cr_skip_test("%s", covey_error());
}

void need_two_gpus(void)
{
    int32_t count = 0;
    if (covey_cuda_device_count(&count) != COVEY_OK || count < 2)
        cr_skip_test("needs two GPUs, and there are %d", count);
}

bool gpu_is_standin(void)
{
    covey_cuda_device_info info = {.size = sizeof info};
    assert_ok(covey_cuda_device_describe(GPU, &info));
    return strcmp(info.name, "stand-in") == 0;
}

static uint64_t granularity(covey_device device)
{
    uint64_t bytes;
    assert_ok(covey_cuda_vmm_granularity(device, &bytes));
    return bytes;
}

static void *vmm_make(const test_memory *memory)
{
    uint64_t grain = granularity(memory->device), count = (memory->bytes + grain - 1) / grain;
    void *data;
    /* The last chunk's place stays empty, as the end of an expandable segment does. */
    assert_ok(covey_cuda_vmm_reserve(memory->device, (count + 1) * grain, &data));
    for (uint64_t i = 0; i < count; i++) {
        covey_cuda_chunk chunk;
        assert_ok(covey_cuda_vmm_create(memory->device, grain, memory->kind == MEMORY_VMM, &chunk));
        assert_ok(covey_cuda_vmm_map(memory->device, (char *)data + i * grain, grain, chunk));
        assert_ok(covey_cuda_vmm_release(memory->device, chunk));
    }
    return data;
}

static void vmm_free(const test_memory *memory)
{
    uint64_t grain = granularity(memory->device), count = (memory->bytes + grain - 1) / grain;
    for (uint64_t i = 0; i < count; i++)
        assert_ok(covey_cuda_vmm_unmap(memory->device, memory->data + i * grain, grain));
    assert_ok(covey_cuda_vmm_unreserve(memory->device, memory->data, (count + 1) * grain));
}

test_memory memory_make(memory_kind kind, covey_device device, uint64_t bytes)
{
    test_memory memory = {.kind = kind, .device = device, .bytes = bytes};
    void *data = NULL;
    if (kind == MEMORY_PLAIN)
        assert_ok(covey_cuda_alloc(device, bytes, &data));
    else if (kind == MEMORY_PINNED)
        assert_ok(covey_cuda_host_alloc(device, bytes, &data));
    else
        data = kind == MEMORY_PAGEABLE ? malloc(bytes) : vmm_make(&memory);
    assert_ok(covey_cuda_fill(data, 0, bytes));
    memory.data = data;
    return memory;
}

void memory_free(test_memory memory)
{
    if (memory.kind == MEMORY_PLAIN)
        assert_ok(covey_cuda_free(memory.data));
    else if (memory.kind == MEMORY_PINNED)
        assert_ok(covey_cuda_host_free(memory.device, memory.data));
    else if (memory.kind == MEMORY_PAGEABLE)
        free(memory.data);
    else
        vmm_free(&memory);
}

uint8_t *bytes_of_seed(uint64_t seed, uint64_t bytes)
{
    uint8_t *copy = malloc(bytes);
    assert_true(copy);
    random_fill(&(test_random){seed}, copy, bytes);
    return copy;
}

uint8_t *bytes_at(const void *data, uint64_t bytes)
{
    uint8_t *copy = malloc(bytes);
    assert_true(copy);
    assert_ok(covey_cuda_copy(copy, data, bytes));
    return copy;
}

void fill_by_seed(void *data, uint64_t seed, uint64_t bytes)
{
    uint8_t *copy = bytes_of_seed(seed, bytes);
    assert_ok(covey_cuda_copy(data, copy, bytes));
    free(copy);
}

void assert_holds(const void *data, const uint8_t *expected, uint64_t bytes)
{
    uint8_t *found = bytes_at(data, bytes);
    for (uint64_t i = memcmp(found, expected, bytes) ? 0 : bytes; i < bytes; i++)
        if (found[i] != expected[i])
            test_fail(__FILE__, __LINE__, "byte %" PRIu64 " of %" PRIu64 " is %u, not %u", i, bytes,
                      found[i], expected[i]);
    free(found);
}

void assert_holds_seed(const void *data, uint64_t seed, uint64_t bytes)
{
    uint8_t *expected = bytes_of_seed(seed, bytes);
    assert_holds(data, expected, bytes);
    free(expected);
}

void assert_holds_value(const void *data, uint8_t value, uint64_t bytes)
{
    uint8_t *expected = malloc(bytes);
    assert_true(expected);
    assert_holds(data, memset(expected, value, bytes), bytes);
    free(expected);
}

void kernels_load(void)
{
    void *module;
    int threads;
    assert_ok(covey_cuda_context_push(GPU));
    assert_ok(DRIVER(cuModuleLoadData, &module, test_kernel_image));
    assert_ok(DRIVER(cuModuleGetFunction, &fill_kernel, module, "test_fill"));
    assert_ok(DRIVER(cuModuleGetFunction, &checksum_kernel, module, "test_checksum"));
    assert_ok(DRIVER(cuFuncGetAttribute, &threads, DRIVER_FUNCTION_MAX_THREADS, fill_kernel));
    assert_ok(DRIVER(cuFuncGetAttribute, &threads, DRIVER_FUNCTION_MAX_THREADS, checksum_kernel));
    assert_ok(covey_cuda_context_pop());
}

static void launch(void *kernel, void *stream, void *job)
{
    assert_ok(covey_cuda_context_push(GPU));
    assert_ok(DRIVER(cuLaunchKernel, kernel, 32, 1, 1, 256, 1, 1, 0, stream, &job, NULL));
    assert_ok(covey_cuda_context_pop());
}

void launch_fill(void *stream, fill_job job)
{
    launch(fill_kernel, stream, &job);
}

void launch_checksum(void *stream, checksum_job job)
{
    launch(checksum_kernel, stream, &job);
}

uint64_t checksum_of(const uint8_t *data, uint64_t bytes)
{
    uint64_t sum = 0;
    for (uint64_t i = 0; i < bytes; i++)
        sum += data[i] * (i + 1);
    return sum;
}

uint32_t *gate_make(void)
{
    return (uint32_t *)memory_make(MEMORY_PINNED, GPU, sizeof(uint32_t)).data;
}

void gate_open(uint32_t *gate)
{
    __atomic_store_n(gate, 1, __ATOMIC_RELEASE);
}

/* covey/cuda.h. */
#include "rdma/gpu/driver.h"
#include "rdma/gpu/memory.h"
#include "tests/cuda/gpu.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(layer, .init = need_gpu);

static covey_cuda_pointer_info describe(const void *data)
{
    covey_cuda_pointer_info info = {.size = sizeof info};
    assert_ok(covey_cuda_pointer_describe(data, &info));
    return info;
}

Test(layer, finds_a_gpu_by_its_uuid)
{
    covey_cuda_device_info info = {.size = sizeof info};
    assert_ok(covey_cuda_device_describe(GPU, &info));
    cr_assert(info.bytes > 0 && strlen(info.pci_address) == strlen("0000:00:00.0"));
    cr_assert_null(strpbrk(info.pci_address, "ABCDEF"));
    covey_device device;
    assert_ok(covey_cuda_device_find(info.uuid, &device));
    cr_assert_eq(device, GPU);
    info.uuid[0] ^= 1;
    assert_fails(covey_cuda_device_find(info.uuid, &device), COVEY_NOT_FOUND,
                 "CUDA_VISIBLE_DEVICES");

    covey_cuda_device_info older = {.size = offsetof(covey_cuda_device_info, bytes), .bytes = 7};
    assert_ok(covey_cuda_device_describe(GPU, &older));
    cr_assert(older.name[0] && older.bytes == 7);
}

Test(layer, refuses_bad_arguments_with_the_reason)
{
    void *data;
    covey_cuda_device_info info = {0};
    assert_fails(covey_cuda_device_describe(GPU, &info), COVEY_INVALID, "size");
    assert_fails(covey_cuda_alloc(COVEY_HOST, 1, &data), COVEY_INVALID, "COVEY_GPU");
    assert_fails(covey_cuda_alloc(COVEY_GPU(999), 1, &data), COVEY_UNAVAILABLE, "no GPU 999");
    assert_fails(covey_cuda_alloc(GPU, (uint64_t)1 << 46, &data), COVEY_NO_MEMORY, "on GPU 0");
    assert_fails(covey_cuda_free(&info), COVEY_INVALID, "not GPU memory");
    assert_fails(covey_cuda_host_unregister(GPU, &info), COVEY_INVALID, "registered");
    assert_fails(covey_cuda_copy(NULL, &info, 1), COVEY_INVALID, "NULL");
    assert_ok(covey_cuda_free(NULL));
}

Test(layer, leaves_the_threads_context_alone)
{
    void *before, *after;
    memory_free(memory_make(MEMORY_PLAIN, GPU, 100));
    assert_ok(DRIVER(cuCtxGetCurrent, &after));
    cr_assert_null(after);

    assert_ok(covey_cuda_context_push(GPU));
    assert_ok(DRIVER(cuCtxGetCurrent, &before));
    memory_free(memory_make(MEMORY_PLAIN, GPU, 100));
    assert_ok(DRIVER(cuCtxGetCurrent, &after));
    cr_assert(before && before == after);
    assert_ok(covey_cuda_context_pop());
}

Test(layer, tells_kinds_of_memory_apart_and_copies_between_them)
{
    const covey_cuda_memory_kind kinds[] = {COVEY_CUDA_PLAIN, COVEY_CUDA_VMM, COVEY_CUDA_VMM,
                                            COVEY_CUDA_PINNED, COVEY_CUDA_PAGEABLE};
    test_memory previous = memory_make(MEMORY_PAGEABLE, GPU, 5 * MIB + 1);
    fill_by_seed(previous.data, 1, previous.bytes);
    for (memory_kind kind = MEMORY_PLAIN; kind <= MEMORY_PAGEABLE; kind++) {
        test_memory memory = memory_make(kind, GPU, previous.bytes);
        covey_cuda_pointer_info info = describe(memory.data + 5);
        cr_assert_eq(info.kind, kinds[kind], "memory %d is of kind %d", kind, info.kind);
        cr_assert_eq(info.device, kind < MEMORY_PINNED ? GPU : COVEY_HOST);
        cr_assert_eq(info.base, kind == MEMORY_PAGEABLE ? NULL : memory.data);
        assert_ok(covey_cuda_copy(memory.data, previous.data, memory.bytes));
        memory_free(previous);
        previous = memory;
    }
    assert_holds_seed(previous.data, 1, previous.bytes);
    memory_free(previous);
}

Test(layer, never_reuses_an_allocations_id)
{
    for (memory_kind kind = MEMORY_PLAIN; kind <= MEMORY_VMM; kind++) {
        test_memory memory = memory_make(kind, GPU, 4 * MIB);
        uint64_t id = describe(memory.data).id;
        memory_free(memory);
        memory = memory_make(kind, GPU, 4 * MIB);
        cr_assert_neq(describe(memory.data).id, id);
        memory_free(memory);
    }
}

Test(layer, follows_a_range_over_vmm_chunks_to_its_end)
{
    uint64_t grain;
    covey_device device;
    assert_ok(covey_cuda_vmm_granularity(GPU, &grain));
    test_memory memory = memory_make(MEMORY_VMM, GPU, 3 * grain);
    covey_cuda_pointer_info second = describe(memory.data + grain + 1);
    cr_assert(second.base == memory.data + grain && second.bytes == grain);
    cr_assert_neq(second.id, describe(memory.data).id);
    assert_ok(gpu_locate(memory.data + 1, memory.bytes - 1, &device));
    cr_assert_eq(device, GPU);
    assert_fails(gpu_locate(memory.data + 1, memory.bytes, &device), COVEY_OUT_OF_BOUNDS, "ends");
    memory_free(memory);

    memory = memory_make(MEMORY_PLAIN, GPU, 4 * MIB);
    assert_fails(gpu_locate(memory.data + 1, memory.bytes, &device), COVEY_OUT_OF_BOUNDS, "ends");
    memory_free(memory);
}

Test(layer, maps_an_exported_chunk_a_second_time)
{
    uint64_t grain;
    int fd;
    void *again;
    covey_cuda_chunk chunk;
    assert_ok(covey_cuda_vmm_granularity(GPU, &grain));
    test_memory memory = memory_make(MEMORY_VMM, GPU, grain);
    assert_ok(covey_cuda_vmm_export(memory.data + 9, &fd));
    assert_ok(covey_cuda_vmm_import(GPU, fd, &chunk));
    close(fd);
    assert_ok(covey_cuda_vmm_reserve(GPU, grain, &again));
    assert_ok(covey_cuda_vmm_map(GPU, again, grain, chunk));
    assert_ok(covey_cuda_vmm_release(GPU, chunk));
    fill_by_seed(memory.data, 2, grain);
    assert_holds_seed(again, 2, grain);

    test_memory unshared = memory_make(MEMORY_VMM_UNSHARED, GPU, grain);
    assert_fails(covey_cuda_vmm_export(unshared.data, &fd), COVEY_UNAVAILABLE, "FILE_DESCRIPTOR");
    covey_cuda_ipc_handle handle;
    assert_fails(covey_cuda_ipc_export(memory.data, &handle), COVEY_UNAVAILABLE, "cudaMalloc");
}

static void fill_by_ipc(test_child *parent, void *handle)
{
    (void)parent;
    void *data;
    assert_ok(covey_cuda_ipc_open(GPU, handle, &data));
    fill_by_seed(data, 3, 1000);
    assert_ok(covey_cuda_ipc_close(GPU, data));
}

Test(layer, lends_the_middle_of_an_allocation_to_another_process)
{
    test_memory first = memory_make(MEMORY_PLAIN, GPU, 3000);
    test_memory memory = memory_make(MEMORY_PLAIN, GPU, 3000); /* these two share a GPU page */
    covey_cuda_ipc_handle handle;
    assert_ok(covey_cuda_ipc_export(memory.data + 777, &handle));
    test_child child = child_start(fill_by_ipc, &handle, sizeof handle);
    child_finish(&child);
    assert_holds_value(first.data, 0, first.bytes);
    assert_holds_value(memory.data, 0, 777);
    assert_holds_seed(memory.data + 777, 3, 1000);
    void *data;
    assert_fails(covey_cuda_ipc_open(GPU, &handle, &data), COVEY_INVALID, "another process");
}

Test(layer, readies_memory_for_a_nic)
{
    covey_cuda_device_info info = {.size = sizeof info};
    assert_ok(covey_cuda_device_describe(GPU, &info));
    for (memory_kind kind = MEMORY_PLAIN; kind <= MEMORY_VMM; kind++) {
        test_memory memory = memory_make(kind, GPU, 4 * MIB);
        assert_ok(gpu_prepare_for_nic(GPU, memory.data));
        int fd;
        uint64_t offset, page = (uint64_t)sysconf(_SC_PAGESIZE);
        covey_status status =
            covey_cuda_dmabuf_export(memory.data + page + 3, 3 * MIB, &fd, &offset);
        if (info.dmabuf) {
            assert_ok(status);
            cr_assert_eq(offset, 3);
            cr_assert_eq((uint64_t)lseek(fd, 0, SEEK_END), 3 * MIB + page);
            close(fd);
        } else {
            assert_fails(status, COVEY_UNAVAILABLE, "open kernel module");
        }
        memory_free(memory);
    }
    assert_ok(covey_cuda_flush_nic_writes(GPU));
}

Test(layer, counts_registrations_of_host_memory)
{
    uint8_t *data = aligned_alloc(64 * KIB, MIB);
    void *device_data;
    assert_ok(covey_cuda_host_register(GPU, data, MIB / 2, &device_data));
    assert_ok(covey_cuda_host_register(GPU, data, 100, NULL));
    assert_fails(covey_cuda_host_register(GPU, data, MIB, NULL), COVEY_INVALID, "already");
    assert_fails(covey_cuda_host_register(GPU, data + 8, 8, NULL), COVEY_INVALID, "cannot pin");
    assert_ok(covey_cuda_host_unregister(GPU, data));
    cr_assert_eq(describe(data).kind, COVEY_CUDA_PINNED);
    assert_ok(covey_cuda_host_unregister(GPU, data));
    cr_assert_eq(describe(data).kind, COVEY_CUDA_PAGEABLE);
    free(data);
}

Test(layer, orders_streams_by_events)
{
    kernels_load();
    test_memory first = memory_make(MEMORY_PLAIN, GPU, MIB);
    test_memory second = memory_make(MEMORY_PLAIN, GPU, MIB);
    uint32_t *gate = gate_make();
    void *stream, *event;
    assert_ok(covey_cuda_stream_create(GPU, &stream));
    assert_ok(covey_cuda_event_create(GPU, &event));

    launch_fill(NULL, (fill_job){.data = first.data, .bytes = MIB, .gate = gate, .value = 7});
    assert_ok(covey_cuda_event_record(GPU, event, COVEY_CUDA_STREAM(NULL)));
    assert_ok(covey_cuda_stream_after(GPU, stream, event));
    assert_ok(covey_cuda_stream_copy(GPU, stream, second.data, first.data, MIB));
    assert_status(covey_cuda_event_query(GPU, event), COVEY_PENDING);
    assert_status(covey_cuda_stream_query(GPU, stream), COVEY_PENDING);
    gate_open(gate);
    assert_ok(covey_cuda_event_wait(GPU, event));
    assert_ok(covey_cuda_stream_wait(GPU, stream));
    assert_holds_value(second.data, 7, MIB);

    assert_ok(covey_cuda_device_wait(GPU));
    assert_ok(covey_cuda_event_destroy(GPU, event));
    assert_ok(covey_cuda_stream_destroy(GPU, stream));
}

Test(layer, says_so_in_a_forked_child)
{
    pid_t pid = fork();
    if (pid == 0) {
        void *data;
        _exit(covey_cuda_alloc(GPU, 1, &data) != COVEY_UNAVAILABLE ||
              !strstr(covey_error(), "does not survive fork"));
    }
    int status;
    cr_assert(waitpid(pid, &status, 0) == pid && status == 0);
}

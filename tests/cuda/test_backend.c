/* The `cuda` backend: kinds of memory, shared mappings, plans and atomics. */
#include "rdma/gpu/driver.h"
#include "tests/cuda/owner.h"

#include <covey/plan.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

TestSuite(backend, .init = need_gpu);

static void assert_carried(covey_future *transfer, const char *backend, const char *path)
{
    assert_ok(covey_wait(transfer));
    if (backend)
        assert_contains(covey_transfer_backend(transfer, 0), backend);
    assert_contains(covey_transfer_path(transfer, 0), path);
    covey_future_release(transfer);
}

/* Writes all but the edges of `local` into a zeroed `remote`, and reads them back elsewhere. */
static void round_trip(test_owner *owner, test_buffer local, const owned_buffer *remote,
                       const char *backend, const char *path)
{
    uint64_t bytes = remote->handle.bytes, moved = bytes - 20;
    uint8_t *source = bytes_of_seed(bytes, bytes), *expected = calloc(1, bytes);
    assert_ok(covey_cuda_copy(local.data, source, bytes));
    assert_carried(covey_write(view_of(local.buffer, 3, moved), &remote->handle, 9, NULL), backend,
                   path);
    memcpy(expected + 9, source + 3, moved);
    owner_assert_holds(owner, remote->buffer.data, expected, bytes);

    assert_carried(covey_read(view_of(local.buffer, 14, moved), &remote->handle, 9, NULL), backend,
                   path);
    memcpy(source + 14, expected + 9, moved);
    assert_holds(local.data, source, bytes);
    free(expected);
    free(source);
}

static bool on_host(memory_kind kind)
{
    return kind == MEMORY_PINNED || kind == MEMORY_PAGEABLE || kind == MEMORY_COVEY_HOST;
}

Test(backend, moves_between_every_two_kinds_of_memory)
{
    const uint64_t bytes = 5 * MIB + 1;
    test_owner owner = owner_start(NULL);
    for (memory_kind here = MEMORY_PLAIN; here <= MEMORY_COVEY_HOST; here++) {
        test_buffer local = buffer_make(owner.transport, here, GPU, 1, bytes);
        for (memory_kind there = MEMORY_PLAIN; there <= MEMORY_COVEY_HOST; there++) {
            if (on_host(here) && on_host(there))
                continue;
            owned_buffer remote = owner_make(&owner, there, GPU, 2 * MIB + 6, bytes);
            if (there == MEMORY_VMM_UNSHARED)
                round_trip(&owner, local, &remote, NULL, "FILE_DESCRIPTOR");
            else if (there == MEMORY_PINNED || there == MEMORY_PAGEABLE)
                round_trip(&owner, local, &remote, NULL, "covey_buffer_alloc");
            else
                round_trip(&owner, local, &remote, "cuda", "direct");
            owner_free(&owner, remote);
        }
        buffer_free(local);
    }
    owner_finish(&owner);
}

Test(backend, moves_between_different_gpus, .init = need_two_gpus)
{
    test_owner owner = owner_start("cuda");
    for (memory_kind kind = MEMORY_PLAIN; kind <= MEMORY_VMM; kind++) {
        owned_buffer remote = owner_make(&owner, kind, COVEY_GPU(1), 5, 3 * MIB);
        for (int32_t ordinal = 0; ordinal < 2; ordinal++) {
            test_buffer local = buffer_make(owner.transport, kind, COVEY_GPU(ordinal), 0, 3 * MIB);
            round_trip(&owner, local, &remote, "cuda", "direct");
            buffer_free(local);
        }
        owner_free(&owner, remote);
    }
    owner_finish(&owner);
}

Test(backend, reaches_buffers_of_its_own_process)
{
    int32_t count;
    covey_transport *transport;
    assert_ok(covey_cuda_device_count(&count));
    assert_ok(covey_transport_create(NULL, &transport));
    test_buffer source = buffer_make(transport, MEMORY_PLAIN, GPU, 1, MIB);
    fill_by_seed(source.data, 1, MIB);
    const memory_kind kinds[] = {MEMORY_PLAIN, MEMORY_VMM_UNSHARED, MEMORY_COVEY_HOST};
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        test_buffer target = buffer_make(transport, kinds[i], COVEY_GPU(count - 1), 2, MIB);
        assert_carried(covey_write(covey_buffer_view(source.buffer),
                                   covey_buffer_handle(target.buffer), 0, NULL),
                       "cuda", "direct");
        assert_holds_seed(target.data, 1, MIB);
        buffer_free(target);
    }
    buffer_free(source);
    covey_transport_destroy(transport);
}

enum {
    PIECES = 40,
    PIECE_BYTES = 1001
};

/* What a caching allocator hands out. */
typedef struct {
    test_memory memory;
    covey_buffer *buffers[PIECES];
    covey_handle handles[PIECES];
    size_t dropped;
} carved_memory;

static void carve(covey_transport *transport, void *arg)
{
    carved_memory *carved = arg;
    carved->memory = memory_make(carved->memory.kind, GPU, (uint64_t)PIECES * PIECE_BYTES);
    for (size_t i = 0; i < PIECES; i++) {
        carved->buffers[i] =
            buffer_over(transport, carved->memory.data + i * PIECE_BYTES, PIECE_BYTES);
        carved->handles[i] = *covey_buffer_handle(carved->buffers[i]);
    }
}

static void drop_half(covey_transport *transport, void *arg)
{
    (void)transport;
    carved_memory *carved = arg;
    for (size_t i = 0; i < PIECES / 2; i++)
        assert_ok(covey_finish(covey_buffer_drop(carved->buffers[carved->dropped++], PATIENCE)));
    if (carved->dropped == PIECES)
        memory_free(carved->memory);
}

static void write_pieces(test_owner *owner, test_buffer source, const carved_memory *carved)
{
    for (size_t i = 0; i < PIECES; i++)
        assert_status(covey_finish(covey_write(view_of(source.buffer, i * PIECE_BYTES, PIECE_BYTES),
                                               &carved->handles[i], 0, NULL)),
                      i < carved->dropped ? COVEY_STALE : COVEY_OK);
    uint8_t *expected = bytes_at(source.data, carved->memory.bytes);
    owner_assert_holds(owner, carved->memory.data, expected, carved->memory.bytes);
    free(expected);
}

/* Each round's memory is likely to get the last one's address. */
Test(backend, maps_an_allocation_once_for_all_its_pieces)
{
    const uint64_t bytes = (uint64_t)PIECES * PIECE_BYTES;
    test_owner owner = owner_start("cuda");
    test_buffer source = buffer_make(owner.transport, MEMORY_PLAIN, GPU, 0, bytes);
    for (uint64_t round = 0; round < 4; round++) {
        carved_memory carved = {.memory.kind = round < 2 ? MEMORY_PLAIN : MEMORY_VMM};
        owner_run(&owner, carve, &carved, sizeof carved);
        size_t before = count_mappings("gpu-memory");
        fill_by_seed(source.data, round, bytes);
        write_pieces(&owner, source, &carved);
        if (gpu_is_standin())
            cr_assert_eq(count_mappings("gpu-memory"), before + 1);

        owner_run(&owner, drop_half, &carved, sizeof carved);
        fill_by_seed(source.data + bytes / 2, round + 100, bytes / 2);
        write_pieces(&owner, source, &carved);
        owner_run(&owner, drop_half, &carved, sizeof carved);
        cr_assert_eq(count_mappings("gpu-memory"), before);
    }
    buffer_free(source);
    owner_finish(&owner);
}

enum {
    PAGE_BYTES = 4099,
    PAGES = 300,
    MOVED_PAGES = 100,
    STRIDE = PAGE_BYTES + 3
};

/* Each direction of one kind of run, between two buffers of pages. */
static void check_pages(test_owner *owner, test_buffer local, const owned_buffer *remote,
                        bool paged)
{
    uint64_t bytes = remote->handle.bytes;
    uint32_t near[MOVED_PAGES], far[MOVED_PAGES];
    for (uint32_t i = 0; i < MOVED_PAGES; i++) {
        near[i] = i * 7 % PAGES;
        far[i] = paged ? i * 11 % PAGES : near[i];
    }
    covey_pages pages = {view_of(local.buffer, 0, (uint64_t)PAGES * PAGE_BYTES),
                         &remote->handle,
                         1,
                         PAGE_BYTES,
                         0,
                         STRIDE};
    covey_range ranges[PAGES];
    for (uint64_t i = 0; i < PAGES; i++)
        ranges[i] = (covey_range){.local = view_of(local.buffer, i * PAGE_BYTES, PAGE_BYTES),
                                  .remote = &remote->handle,
                                  .offset = 1 + i * STRIDE};

    uint8_t *there = calloc(1, bytes);
    for (covey_access direction = COVEY_WRITE; direction >= COVEY_READ; direction--) {
        uint8_t *here = bytes_of_seed(direction + 2 * paged, bytes);
        assert_ok(covey_cuda_copy(local.data, here, bytes));
        covey_plan *plan;
        assert_ok(paged ? covey_plan_create_paged(owner->transport, direction, &pages, 1, &plan)
                        : covey_plan_create(owner->transport, direction, ranges, PAGES, &plan));
        assert_carried(paged ? covey_plan_run_pages(plan, near, far, MOVED_PAGES, NULL)
                             : covey_plan_run_some(plan, near, MOVED_PAGES, NULL),
                       "cuda", "direct");
        covey_plan_destroy(plan);
        for (size_t i = 0; i < MOVED_PAGES; i++) {
            uint8_t *ours = here + (size_t)near[i] * PAGE_BYTES;
            uint8_t *theirs = there + 1 + (size_t)far[i] * STRIDE;
            memcpy(direction == COVEY_WRITE ? theirs : ours,
                   direction == COVEY_WRITE ? ours : theirs, PAGE_BYTES);
        }
        assert_holds(local.data, here, bytes);
        owner_assert_holds(owner, remote->buffer.data, there, bytes);
        free(here);
    }
    free(there);
}

Test(backend, runs_plans_by_index_and_by_page)
{
    const memory_kind pairs[][2] = {{MEMORY_PLAIN, MEMORY_VMM},
                                    {MEMORY_PLAIN, MEMORY_COVEY_HOST},
                                    {MEMORY_COVEY_HOST, MEMORY_PLAIN},
                                    {MEMORY_PAGEABLE, MEMORY_PLAIN}};
    const uint64_t bytes = 1 + (uint64_t)PAGES * STRIDE;
    test_owner owner = owner_start("cuda");
    for (size_t i = 0; i < 2 * sizeof pairs / sizeof *pairs; i++) {
        test_buffer local = buffer_make(owner.transport, pairs[i / 2][0], GPU, 0, bytes);
        owned_buffer remote = owner_make(&owner, pairs[i / 2][1], GPU, 0, bytes);
        check_pages(&owner, local, &remote, i % 2);
        owner_free(&owner, remote);
        buffer_free(local);
    }
    owner_finish(&owner);
}

/* The plan is a petabyte, so it ends only by its deadline. */
Test(backend, ends_a_long_plan_at_its_deadline)
{
    test_owner owner = owner_start("cuda");
    test_buffer local = buffer_make(owner.transport, MEMORY_PAGEABLE, GPU, 0, MIB);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, MIB);
    covey_range range = {covey_buffer_view(local.buffer), &remote.handle, 0,
                         &(covey_stride){.count = 1 << 30}, 1};
    covey_plan *plan;
    assert_ok(covey_plan_create(owner.transport, COVEY_WRITE, &range, 1, &plan));
    assert_ok(covey_finish(covey_plan_prepare(plan, NULL)));
    assert_status(
        covey_finish(covey_plan_run(
            plan, COVEY_OPTIONS(covey_transfer_options, .timeout = COVEY_MILLISECONDS(50)))),
        COVEY_DEADLINE);
    covey_plan_destroy(plan);
    round_trip(&owner, local, &remote, "cuda", "direct");
    buffer_free(local);
    owner_finish(&owner);
}

Test(backend, does_atomics_without_the_owners_help)
{
    test_owner owner = owner_start("cuda");
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, 16);
    assert_ok(covey_finish(covey_fetch_add(owner.transport, &remote.handle, 8, 40, NULL)));
    process_stop(owner.child.pid);
    uint64_t previous;
    COVEY_AUTO covey_future *swap =
        covey_compare_swap(owner.transport, &remote.handle, 8, 40, 42, NULL);
    assert_ok(covey_wait(swap));
    assert_ok(covey_atomic_result(swap, &previous));
    cr_assert_eq(previous, 40);
    process_resume(owner.child.pid);
    owner_assert_holds(&owner, remote.buffer.data, (const uint8_t *)(uint64_t[]){0, 42}, 16);
    owner_free(&owner, remote);
    owner_finish(&owner);
}

static void assert_no_driver(covey_transport *transport, void *unused)
{
    (void)transport, (void)unused;
    assert_true(count_mappings("libcuda.so") == 0);
}

Test(backend, leaves_a_lender_of_host_memory_free_of_cuda)
{
    test_owner owner = owner_start(NULL);
    test_buffer local = buffer_make(owner.transport, MEMORY_COVEY_GPU, GPU, 0, MIB);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_HOST, GPU, 0, MIB);
    round_trip(&owner, local, &remote, "cuda", "direct");
    owner_free(&owner, remote);
    owner_run(&owner, assert_no_driver, &(char){0}, 1);
    owner_finish(&owner);
}

/* ---- With or without a GPU ---- */

static void move_host_memory(void)
{
    test_owner owner = owner_start(NULL);
    test_buffer local = buffer_make(owner.transport, MEMORY_PAGEABLE, GPU, 0, MIB);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_HOST, GPU, 0, MIB);
    round_trip(&owner, local, &remote, "shm", "direct");
    buffer_free(local);
    owner_finish(&owner);
}

Test(host_only, neither_loads_the_driver_nor_starts_a_loaded_one)
{
    move_host_memory();
    assert_no_driver(NULL, NULL);
    if (!dlopen("libcuda.so.1", RTLD_NOW))
        return;
    move_host_memory();
    int count;
    cr_assert(driver_is_loaded());
    cr_assert_eq(driver.cuDeviceGetCount(&count), DRIVER_NOT_INITIALIZED);
}

Test(host_only, says_why_there_is_no_gpu_memory)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    covey_transport *transport;
    covey_buffer *buffer;
    assert_ok(covey_transport_create(NULL, &transport));
    const char *reason = dlopen("libcuda.so.1", RTLD_NOW) ? "nvidia-smi" : "NVIDIA driver";
    assert_fails(covey_buffer_alloc(transport, 1,
                                    COVEY_OPTIONS(covey_buffer_options, .device = GPU), &buffer),
                 COVEY_UNAVAILABLE, WITH_CUDA ? reason : "built without CUDA");
    covey_transport_destroy(transport);
}

/* Beside the program's own use of the GPU: its default stream, its graphs and its kinds of memory.
 */
#include "rdma/gpu/memory.h"
#include "tests/cuda/owner.h"

#include <covey/channel.h>
#include <covey/plan.h>
#include <covey/tensors.h>
#include <stdlib.h>
#include <string.h>

#define SLOWLY COVEY_MILLISECONDS(100)

TestSuite(program, .init = need_gpu);

static void assert_owner_has_value(test_owner *owner, const owned_buffer *owned, uint64_t offset,
                                   uint8_t value)
{
    static uint8_t expected[MIB];
    owner_assert_holds(owner, owned->buffer.data + offset, memset(expected, value, MIB), MIB);
}

Test(program, writes_reads_plans_and_copies_follow_the_default_stream_untold)
{
    test_owner owner = owner_start(NULL);
    test_buffer local = buffer_make(owner.transport, MEMORY_PLAIN, GPU, 0, MIB);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, MIB);
    covey_range range = {.local = covey_buffer_view(local.buffer), .remote = &remote.handle};
    covey_plan *plan;
    assert_ok(covey_plan_create(owner.transport, COVEY_WRITE, &range, 1, &plan));
    assert_ok(covey_finish(covey_plan_run(plan, NULL)));
    kernels_load();
    fill_job fill = {.data = local.data, .bytes = MIB, .delay = SLOWLY};
    for (fill.value = 1; fill.value <= 2; fill.value++) {
        launch_fill(fill.value == 1 ? NULL : COVEY_CUDA_STREAM_PER_THREAD, fill);
        assert_ok(covey_finish(fill.value == 1 ? covey_write(range.local, &remote.handle, 0, NULL)
                                               : covey_plan_run(plan, NULL)));
        assert_owner_has_value(&owner, &remote, 0, fill.value);
    }
    launch_fill(NULL, fill);
    assert_ok(covey_finish(covey_read(range.local, &remote.handle, 0, NULL)));
    assert_holds_value(local.data, 2, MIB);
    launch_fill(NULL, fill);
    assert_holds_value(local.data, fill.value, MIB);
    covey_plan_destroy(plan);
    owner_finish(&owner);
}

Test(program, a_sets_values_follow_the_default_stream)
{
    covey_transport *transport;
    covey_tensors *tensors;
    static uint8_t got[MIB];
    assert_ok(covey_transport_create(NULL, &transport));
    assert_ok(covey_tensors_create(transport,
                                   &(covey_block){.name = "w", .layout = {COVEY_U8, 1, {MIB}}}, 1,
                                   COVEY_OPTIONS(covey_tensors_options, .device = GPU), &tensors));
    assert_ok(covey_tensors_get(tensors, 0, got, MIB));
    kernels_load();
    launch_fill(NULL, (fill_job){covey_tensors_block(tensors, 0)->data, MIB, SLOWLY, .value = 5});
    assert_ok(covey_tensors_get(tensors, 0, got, MIB));
    assert_holds_value(got, 5, MIB);
    covey_tensors_release(tensors);
    covey_transport_destroy(transport);
}

Test(program, a_channels_send_follows_the_default_stream)
{
    covey_transport *transport;
    covey_channel *ends[2];
    static uint8_t got[KIB];
    assert_ok(covey_transport_create(NULL, &transport));
    for (size_t i = 0; i < 2; i++)
        assert_ok(covey_channel_create(transport, NULL, &ends[i]));
    for (size_t i = 0; i < 2; i++) {
        uint8_t bound[COVEY_CHANNEL_BIND_BYTES];
        size_t length;
        assert_ok(covey_channel_bind(ends[!i], bound, &length));
        assert_ok(covey_finish(covey_channel_connect(ends[i], bound, length, 0)));
    }
    test_buffer source = buffer_make(transport, MEMORY_COVEY_GPU, GPU, 0, KIB);
    kernels_load();
    for (uint8_t value = 1; value <= 2; value++) {
        launch_fill(NULL, (fill_job){source.data, KIB, SLOWLY, .value = value});
        assert_ok(covey_channel_send_registered(ends[0], covey_buffer_view(source.buffer), 0));
        assert_ok(covey_channel_receive(ends[1], got, KIB, 0));
        assert_holds_value(got, value, KIB);
    }
    for (size_t i = 0; i < 2; i++)
        (void)covey_finish(covey_channel_close(ends[i], 0));
    covey_transport_destroy(transport);
}

Test(program, a_plan_follows_the_default_stream_of_each_of_its_gpus, .init = need_two_gpus)
{
    test_owner owner = owner_start(NULL);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_HOST, COVEY_HOST, 0, 2 * MIB);
    test_buffer locals[2];
    covey_range ranges[2];
    for (int gpu = 0; gpu < 2; gpu++) {
        locals[gpu] = buffer_make(owner.transport, MEMORY_COVEY_GPU, COVEY_GPU(gpu), 0, MIB);
        ranges[gpu] = (covey_range){covey_buffer_view(locals[gpu].buffer), &remote.handle,
                                    .offset = gpu * MIB};
    }
    covey_plan *plan;
    assert_ok(covey_plan_create(owner.transport, COVEY_WRITE, ranges, 2, &plan));
    assert_ok(covey_finish(covey_plan_run(plan, NULL)));
    for (int gpu = 0; gpu < 2; gpu++) {
        assert_ok(covey_cuda_context_push(COVEY_GPU(gpu)));
        for (int value = 1; value <= 50 - 40 * gpu; value++)
            cr_assert_eq(CUDA("cuMemsetD8Async", void *, uint8_t, size_t, void *)(locals[gpu].data,
                                                                                  value, MIB, NULL),
                         0);
        assert_ok(covey_cuda_context_pop());
    }
    assert_ok(covey_finish(covey_plan_run(plan, NULL)));
    assert_owner_has_value(&owner, &remote, 0, 50);
    assert_owner_has_value(&owner, &remote, MIB, 10);
    covey_plan_destroy(plan);
    owner_finish(&owner);
}

Test(program, a_transfer_of_memory_that_was_freed_is_refused)
{
    test_owner owner = owner_start(NULL);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, 4 * MIB);
    for (memory_kind kind = MEMORY_PLAIN; kind <= MEMORY_VMM; kind++) {
        test_buffer local = buffer_make(owner.transport, kind, GPU, 0, 4 * MIB);
        covey_view view = covey_buffer_view(local.buffer);
        assert_ok(covey_finish(covey_write(view, &remote.handle, 0, NULL)));
        memory_free(local.memory);
        assert_fails(covey_finish(covey_read(view, &remote.handle, 0, NULL)), COVEY_STALE, "freed");
        test_memory again = memory_make(kind, GPU, 4 * MIB); /* most likely at the same address */
        assert_fails(covey_finish(covey_write(view, &remote.handle, 0, NULL)), COVEY_STALE, "anew");
        assert_ok(covey_finish(covey_buffer_drop(local.buffer, 0)));
        memory_free(again);
    }
    owner_finish(&owner);
}

Test(program, managed_memory_is_staged_and_never_given_to_a_nic)
{
    test_owner owner = owner_start(NULL);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, MIB);
    uint8_t *managed;
    kernels_load();
    assert_ok(covey_cuda_context_push(GPU));
    cr_assert_eq(CUDA("cuMemAllocManaged", uint8_t **, size_t, unsigned)(&managed, 2 * MIB, 1), 0);
    assert_ok(covey_cuda_context_pop());
    assert_fails(gpu_prepare_for_nic(GPU, managed), COVEY_UNAVAILABLE, "cudaMallocManaged");
    covey_buffer *buffer = buffer_over(owner.transport, managed, 2 * MIB);
    for (uint8_t value = 1; value <= 3; value++) {
        if (value == 2 && !gpu_is_standin())
            memset(managed, value, MIB); /* which moves its pages to the host */
        else
            launch_fill(NULL, (fill_job){managed, MIB, .value = value});
        assert_ok(covey_finish(covey_write(view_of(buffer, 0, MIB), &remote.handle, 0, NULL)));
        assert_owner_has_value(&owner, &remote, 0, value);
        assert_ok(covey_finish(covey_read(view_of(buffer, MIB, MIB), &remote.handle, 0, NULL)));
        assert_holds_value(managed + MIB, value, MIB);
    }
    owner_finish(&owner);
}

/* ---- Graphs ---- */

typedef struct {
    void *stream, *graph;
} capture;

/* In the global mode, which forbids most calls to every thread that has not asked otherwise. */
static capture capture_begin(bool blocking)
{
    if (gpu_is_standin())
        cr_skip_test("needs a real GPU");
    capture made = {0};
    assert_ok(covey_cuda_context_push(GPU));
    cr_assert_eq(CUDA("cuStreamCreate", void **, unsigned)(&made.stream, !blocking), 0);
    cr_assert_eq(CUDA("cuStreamBeginCapture_v2", void *, int)(made.stream, 0), 0);
    return made;
}

/* Ends the capture with a kernel that fills `data`, and runs the graph. */
static void capture_prove(capture *open, uint8_t *data)
{
    void *runnable;
    launch_fill(open->stream, (fill_job){data, MIB, .value = 9});
    cr_assert_eq(CUDA("cuStreamEndCapture", void *, void **)(open->stream, &open->graph), 0);
    cr_assert_eq(
        CUDA("cuGraphInstantiateWithFlags", void **, void *, uint64_t)(&runnable, open->graph, 0),
        0);
    cr_assert_eq(CUDA("cuGraphLaunch", void *, void *)(runnable, open->stream), 0);
    assert_ok(covey_cuda_stream_wait(GPU, open->stream));
    assert_holds_value(data, 9, MIB);
    assert_ok(covey_cuda_context_pop());
}

static void transfers_and_drops_spare_a_capture(const char *backend)
{
    test_owner owner = owner_start(backend);
    test_memory result = memory_make(MEMORY_PLAIN, GPU, MIB);
    kernels_load();
    capture open = capture_begin(false);
    for (uint8_t value = 1; value <= 3; value++) {
        owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, MIB);
        test_buffer local = buffer_make(owner.transport, MEMORY_COVEY_GPU, GPU, 0, MIB);
        launch_fill(NULL, (fill_job){local.data, MIB, SLOWLY, .value = value});
        covey_view view = covey_buffer_view(local.buffer);
        assert_ok(covey_finish(covey_write(view, &remote.handle, 0, NULL)));
        assert_owner_has_value(&owner, &remote, 0, value);
        assert_fails(covey_finish(covey_write(
                         view, &remote.handle, 0,
                         COVEY_OPTIONS(covey_transfer_options, .after_stream = open.stream))),
                     COVEY_INVALID, "capturing");
        buffer_free(local);
        owner_free(&owner, remote);
    }
    capture_prove(&open, result.data);
    owner_finish(&owner);
}

Test(program, a_graph_is_captured_while_direct_transfers_and_drops_run)
{
    transfers_and_drops_spare_a_capture("cuda");
}

Test(program, a_graph_is_captured_while_staged_transfers_and_drops_run)
{
    transfers_and_drops_spare_a_capture("tcp");
}

Test(program, a_capture_on_a_blocking_stream_outlasts_a_transfer_that_needs_the_default_one)
{
    test_owner owner = owner_start(NULL);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, MIB);
    test_buffer local = buffer_make(owner.transport, MEMORY_COVEY_GPU, GPU, 0, MIB);
    covey_view view = covey_buffer_view(local.buffer);
    assert_ok(covey_cuda_fill(local.data, 4, MIB));
    kernels_load();
    capture open = capture_begin(true);
    assert_fails(covey_finish(covey_write(view, &remote.handle, 0, NULL)), COVEY_INVALID,
                 "COVEY_NO_STREAM");
    assert_ok(covey_finish(
        covey_write(view, &remote.handle, 0,
                    COVEY_OPTIONS(covey_transfer_options, .after_stream = COVEY_NO_STREAM))));
    assert_owner_has_value(&owner, &remote, 0, 4);
    capture_prove(&open, local.data);
    owner_finish(&owner);
}

/* Whole transfers and final drops of GPU memory, direct and staged. */
#include "tests/cuda/owner.h"

#include <covey/tensors.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

TestSuite(on_cuda, .init = need_gpu);
TestSuite(on_tcp, .init = need_gpu);

/* The body follows, and has `backend`. */
#define PROMISE(name)                                                                              \
    static void name(const char *backend);                                                         \
    Test(on_cuda, name)                                                                            \
    {                                                                                              \
        name("cuda");                                                                              \
    }                                                                                              \
    Test(on_tcp, name)                                                                             \
    {                                                                                              \
        name("tcp");                                                                               \
    }                                                                                              \
    static void name(const char *backend)

static covey_status write_all(covey_buffer *source, const covey_handle *target)
{
    return covey_finish(covey_write(covey_buffer_view(source), target, 0, NULL));
}

static void assert_owner_has_value(test_owner *owner, const owned_buffer *remote, uint8_t value)
{
    uint8_t *expected = malloc(remote->handle.bytes);
    memset(expected, value, remote->handle.bytes);
    owner_assert_holds(owner, remote->buffer.data, expected, remote->handle.bytes);
    free(expected);
}

/* ---- Stalled and dead peers ---- */

enum {
    CANARY = 0xca
};

static void write_until_refused(test_child *parent, void *backend)
{
    covey_transport *transport = transport_meet(parent, backend);
    covey_handle target;
    child_receive(parent, &target, sizeof target);
    test_buffer source = buffer_make(transport, MEMORY_COVEY_GPU, GPU, 0, target.bytes);
    assert_ok(write_all(source.buffer, &target));
    covey_peer self = covey_transport_id(transport);
    child_send(parent, &self, sizeof self);
    covey_status status;
    while ((status = write_all(source.buffer, &target)) == COVEY_OK)
        continue;
    assert_true(status == COVEY_STALE || status == COVEY_PEER_LOST);
    covey_transport_destroy(transport);
}

static void note_release(void *released)
{
    atomic_store((_Atomic bool *)released, true);
}

PROMISE(a_stopped_writer_lands_nothing_after_a_drop)
{
    test_child writer = child_start(write_until_refused, backend, strlen(backend) + 1);
    covey_transport *transport = transport_meet(&writer, backend);
    test_memory memory = memory_make(MEMORY_PLAIN, GPU, 32 * MIB);
    _Atomic bool released = false;
    covey_buffer *buffer;
    assert_ok(covey_buffer_register(
        transport, memory.data, memory.bytes,
        COVEY_OPTIONS(covey_buffer_options, .release = note_release, .release_arg = &released),
        &buffer));
    covey_peer peer;
    child_send(&writer, covey_buffer_handle(buffer), sizeof(covey_handle));
    child_receive(&writer, &peer, sizeof peer);
    process_stop(writer.pid);

    covey_status dropped = covey_finish(covey_buffer_drop(buffer, COVEY_MILLISECONDS(500)));
    if (strcmp(backend, "cuda") == 0)
        cr_assert_neq(dropped, COVEY_OK, "nothing can take a mapping from a stopped process");
    if (dropped != COVEY_OK) {
        assert_contains(covey_error(), test_format("%" PRIx64, peer));
        cr_assert(!released);
        process_resume(writer.pid);
        assert_eventually(atomic_load(&released));
    }
    assert_ok(covey_cuda_fill(memory.data, CANARY, memory.bytes));
    if (dropped == COVEY_OK)
        process_resume(writer.pid);
    child_finish(&writer);
    covey_transport_destroy(transport);
    assert_holds_value(memory.data, CANARY, memory.bytes);
}

/* The driver itself reports success for these. */
PROMISE(a_write_into_a_dead_process_fails)
{
    for (memory_kind kind = MEMORY_PLAIN; kind <= MEMORY_VMM; kind++) {
        test_owner owner = owner_start(backend);
        test_buffer source = buffer_make(owner.transport, MEMORY_COVEY_GPU, GPU, 0, MIB);
        owned_buffer remote = owner_make(&owner, kind, GPU, 0, MIB);
        assert_ok(write_all(source.buffer, &remote.handle));
        child_kill(&owner.child);
        for (int attempt = 0; attempt < 3; attempt++)
            cr_assert_neq(write_all(source.buffer, &remote.handle), COVEY_OK);
        assert_ok(covey_cuda_device_wait(GPU));
        covey_transport_destroy(owner.transport);
    }
}

/* ---- Order with kernels ---- */

enum {
    CHECKSUM_TAG = 1,
    CHECKSUM_ROUNDS = 40,
    CHECKSUM_BYTES = (4 << 20) + 3
};

typedef struct {
    covey_buffer *source;
    covey_handle target;
    _Atomic bool stop;
} noise;

static void *make_noise(void *arg)
{
    noise *work = arg;
    for (uint64_t i = 0; !work->stop; i++)
        assert_ok(covey_finish(covey_write(view_of(work->source, 0, i % 4 ? 8 : CHECKSUM_BYTES),
                                           &work->target, 0, NULL)));
    return NULL;
}

/* Sends each round's checksum as the notification's payload. */
static void write_and_notify(test_child *parent, void *backend)
{
    covey_transport *transport = transport_meet(parent, backend);
    noise work = {.source =
                      buffer_make(transport, MEMORY_COVEY_GPU, GPU, 0, CHECKSUM_BYTES).buffer};
    test_buffer source = buffer_make(transport, MEMORY_COVEY_GPU, GPU, 0, CHECKSUM_BYTES);
    covey_handle target;
    child_receive(parent, &work.target, sizeof work.target);
    child_receive(parent, &target, sizeof target);
    pthread_t thread;
    assert_true(pthread_create(&thread, NULL, make_noise, &work) == 0);
    for (uint64_t round = 0; round < CHECKSUM_ROUNDS; round++) {
        uint64_t report[2] = {round % 2 ? CHECKSUM_BYTES : 1 + round * 97};
        uint8_t *bytes = bytes_of_seed(round, report[0]);
        report[1] = checksum_of(bytes, report[0]);
        assert_ok(covey_cuda_copy(source.data, bytes, report[0]));
        free(bytes);
        covey_notification notify = {.tag = CHECKSUM_TAG, .length = sizeof report};
        memcpy(notify.payload, report, sizeof report);
        child_meet(parent);
        assert_ok(
            covey_finish(covey_write(view_of(source.buffer, 0, report[0]), &target, 0,
                                     COVEY_OPTIONS(covey_transfer_options, .notify = &notify))));
    }
    work.stop = true;
    pthread_join(thread, NULL);
    covey_transport_destroy(transport);
}

PROMISE(a_kernel_launched_on_a_notification_sees_every_byte)
{
    test_child writer = child_start(write_and_notify, backend, strlen(backend) + 1);
    covey_transport *transport = transport_meet(&writer, backend);
    kernels_load();
    void *stream;
    assert_ok(covey_cuda_stream_create(GPU, &stream));
    unsigned long long *sum = (void *)memory_make(MEMORY_PLAIN, GPU, sizeof *sum).data;
    test_buffer target;
    for (int i = 0; i < 2; i++) {
        target = buffer_make(transport, MEMORY_COVEY_GPU, GPU, 0, CHECKSUM_BYTES);
        child_send(&writer, covey_buffer_handle(target.buffer), sizeof(covey_handle));
    }
    for (int round = 0; round < CHECKSUM_ROUNDS; round++) {
        assert_ok(covey_cuda_fill(sum, 0, sizeof *sum));
        COVEY_AUTO covey_future *wait =
            covey_wait_for_write(transport, CHECKSUM_TAG, 1, NULL, 0, PATIENCE);
        child_meet(&writer);
        assert_ok(covey_wait(wait));
        uint64_t report[2];
        memcpy(report, covey_future_notification(wait, 0)->payload, sizeof report);
        launch_checksum(stream, (checksum_job){target.data, report[0], sum});
        assert_ok(covey_cuda_stream_wait(GPU, stream));
        assert_holds(sum, (const uint8_t *)&report[1], sizeof *sum);
    }
    child_finish(&writer);
    covey_transport_destroy(transport);
}

PROMISE(a_write_behind_a_slow_kernel_sends_its_output)
{
    test_owner owner = owner_start(backend);
    test_buffer source = buffer_make(owner.transport, MEMORY_COVEY_GPU, GPU, 0, MIB);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, MIB);
    kernels_load();
    void *stream, *event;
    assert_ok(covey_cuda_stream_create(GPU, &stream));
    assert_ok(covey_cuda_event_create(GPU, &event));
    void *streams[] = {stream, COVEY_CUDA_STREAM(NULL), COVEY_CUDA_STREAM_PER_THREAD, stream};
    for (uint8_t way = 0; way < 4; way++) {
        launch_fill(streams[way], (fill_job){.data = source.data,
                                             .bytes = MIB,
                                             .delay = COVEY_MILLISECONDS(100),
                                             .value = way + 1});
        covey_transfer_options options = {.size = sizeof options, .after_stream = streams[way]};
        if (way == 3) {
            assert_ok(covey_cuda_event_record(GPU, event, stream));
            options = (covey_transfer_options){.size = sizeof options, .after_event = event};
        }
        assert_ok(covey_finish(
            covey_write(covey_buffer_view(source.buffer), &remote.handle, 0, &options)));
        assert_owner_has_value(&owner, &remote, way + 1);
    }
    assert_ok(covey_cuda_event_destroy(GPU, event));
    owner_finish(&owner);
}

/* The kernel ends only once the test has seen all of this, so nothing here may wait for it. */
PROMISE(a_spinning_kernel_holds_up_only_the_writes_behind_it)
{
    test_owner owner = owner_start(backend);
    test_buffer held = buffer_make(owner.transport, MEMORY_COVEY_GPU, GPU, 0, MIB);
    test_buffer other = buffer_make(owner.transport, MEMORY_COVEY_GPU, GPU, 0, MIB);
    owned_buffer remote = owner_make(&owner, MEMORY_COVEY_GPU, GPU, 0, MIB);
    kernels_load();
    uint32_t *gate = gate_make();
    assert_ok(covey_cuda_fill(other.data, 1, MIB));
    launch_fill(NULL, (fill_job){.data = held.data, .bytes = MIB, .gate = gate, .value = 2});

    covey_view view = covey_buffer_view(held.buffer);
    covey_transfer_options after = {.size = sizeof after, .after_stream = COVEY_CUDA_STREAM_LEGACY};
    covey_future *patient = covey_write(view, &remote.handle, 0, &after);
    covey_future *cancelled = covey_write(view, &remote.handle, 0, &after);
    covey_future_cancel(cancelled);
    assert_status(covey_finish(cancelled), COVEY_CANCELLED);
    after.timeout = COVEY_MILLISECONDS(50);
    assert_status(covey_finish(covey_write(view, &remote.handle, 0, &after)), COVEY_DEADLINE);
    assert_ok(covey_finish(
        covey_write(covey_buffer_view(other.buffer), &remote.handle, 0,
                    COVEY_OPTIONS(covey_transfer_options, .after_stream = COVEY_NO_STREAM))));
    assert_owner_has_value(&owner, &remote, 1);
    assert_status(covey_wait_for(patient, 0), COVEY_PENDING);

    gate_open(gate);
    assert_ok(covey_finish(patient));
    assert_owner_has_value(&owner, &remote, 2);
    owner_finish(&owner);
}

Test(sets, values_are_copied_while_a_kernel_spins_in_another_stream, .init = need_gpu)
{
    covey_transport *transport;
    covey_tensors *tensors;
    assert_ok(covey_transport_create(NULL, &transport));
    covey_block blocks[] = {{.name = "free", .layout = {COVEY_U8, 1, {MIB}}},
                            {.name = "held", .layout = {COVEY_U8, 1, {MIB}}}};
    assert_ok(covey_tensors_create(transport, blocks, 2,
                                   COVEY_OPTIONS(covey_tensors_options, .device = GPU), &tensors));
    uint8_t *put = bytes_of_seed(1, MIB), *got = bytes_of_seed(2, MIB);
    kernels_load();
    uint32_t *gate = gate_make();
    void *stream;
    assert_ok(covey_cuda_stream_create(GPU, &stream));
    launch_fill(
        stream,
        (fill_job){.data = covey_tensors_block(tensors, 1)->data, .bytes = MIB, .gate = gate});
    assert_ok(covey_tensors_put(tensors, 0, put, MIB));
    assert_ok(covey_tensors_get(tensors, 0, got, MIB));
    gate_open(gate);
    assert_holds(got, put, MIB);
    free(put);
    free(got);
    assert_ok(covey_finish(covey_tensors_drop(tensors, 0)));
    covey_transport_destroy(transport);
}

/* ---- Threads ---- */

typedef struct {
    covey_transport *transport;
    covey_handle target;
    test_buffer source;
    int step;
} relay;

static void *take_step(void *arg)
{
    relay *run = arg;
    test_buffer *source = &run->source;
    if (run->step == 0)
        source->memory = memory_make(source->memory.kind, GPU, MIB);
    else if (run->step == 1)
        assert_ok(covey_cuda_fill(source->memory.data, 9 + source->memory.kind, MIB));
    else if (run->step == 2)
        source->buffer = buffer_over(run->transport, source->memory.data, MIB);
    else if (run->step == 3)
        assert_ok(write_all(source->buffer, &run->target));
    else
        buffer_free(*source);
    return NULL;
}

PROMISE(each_step_may_come_on_a_fresh_thread)
{
    test_owner owner = owner_start(backend);
    owned_buffer remote = owner_make(&owner, MEMORY_PLAIN, GPU, 0, MIB);
    for (memory_kind kind = MEMORY_PLAIN; kind <= MEMORY_VMM; kind++) {
        relay run = {owner.transport, remote.handle, {.memory.kind = kind}, 0};
        for (; run.step < 5; run.step++) {
            pthread_t thread;
            cr_assert_eq(pthread_create(&thread, NULL, take_step, &run), 0);
            pthread_join(thread, NULL);
        }
        assert_owner_has_value(&owner, &remote, 9 + kind);
    }
    owner_finish(&owner);
}

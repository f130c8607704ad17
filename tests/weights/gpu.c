#include "tests/weights/ends.h"

#include <covey/cuda.h>
#include <string.h>

#define GPU COVEY_GPU(0)

enum {
    TALL = 2048,
    COLUMNS = 1536,
    FILLER_BYTES = 64 << 20
};

static covey_tensors *make_matrix(size_t rank, size_t ranks)
{
    covey_block block = {.name = "w", .layout = {COVEY_U32, 2, {TALL, COLUMNS}}};
    covey_tensors *tensors;
    assert_ok(covey_block_shard(&block, 1, rank, ranks));
    assert_ok(covey_tensors_create(rig.transport, &block, 1,
                                   COVEY_OPTIONS(covey_tensors_options, .device = GPU), &tensors));
    return tensors;
}

/* Keeps the stream busy, and then has it copy `from` into `to`. */
static void copy_late(void *stream, covey_buffer *filler, covey_tensors *to, covey_tensors *from)
{
    char *spare = covey_buffer_data(filler);
    for (int i = 0; i < 32; i++)
        assert_ok(
            covey_cuda_stream_copy(GPU, stream, spare, spare + FILLER_BYTES / 2, FILLER_BYTES / 2));
    assert_ok(covey_cuda_stream_copy(GPU, stream, covey_tensors_block(to, 0)->data,
                                     covey_tensors_block(from, 0)->data, covey_tensors_bytes(to)));
}

static void start(void)
{
    int32_t gpus = 0;
    if (covey_cuda_device_count(&gpus) != COVEY_OK || !gpus)
        cr_skip_test("no GPU");
    rig_start();
}

Test(gpu, a_publish_behind_a_stream_reshards_what_the_stream_wrote)
{
    start();
    static uint32_t values[TALL][COLUMNS], held[TALL][COLUMNS / 3];
    test_random random = random_start();
    random_fill(&random, values, sizeof values);
    covey_tensors *trained = make_matrix(0, 1), *weights = make_matrix(0, 1),
                  *part = make_matrix(1, 3);
    assert_ok(covey_tensors_put(trained, 0, values, sizeof values));
    covey_weights *source, *generator;
    covey_buffer *filler;
    void *stream;
    assert_ok(covey_weights_publisher(rig.ctx, rig.hub, weights, NULL, &source));
    assert_ok(covey_weights_subscriber(rig.ctx, rig.hub, part, NULL, &generator));
    assert_ok(covey_buffer_alloc(rig.transport, FILLER_BYTES,
                                 COVEY_OPTIONS(covey_buffer_options, .device = GPU), &filler));
    assert_ok(covey_cuda_stream_create(GPU, &stream));
    for (uint64_t version = 1; version <= 2; version++) { /* the first only makes the plan */
        covey_future *updated = covey_weights_update(generator, version, NULL);
        if (version == 2)
            copy_late(stream, filler, weights, trained);
        assert_ok(covey_finish(covey_weights_publish(
            source, version, SYNC(.subscribers = 1, .after_stream = stream))));
        assert_ok(covey_finish(updated));
    }
    assert_ok(covey_tensors_get(part, 0, held, sizeof held));
    for (size_t row = 0; row < TALL; row++)
        assert_true(memcmp(held[row], &values[row][COLUMNS / 3], sizeof held[row]) == 0);

    assert_ok(covey_cuda_stream_destroy(GPU, stream));
    assert_ok(covey_finish(covey_weights_close(source)));
    assert_ok(covey_finish(covey_weights_close(generator)));
    assert_ok(covey_finish(covey_buffer_drop(filler, 0)));
    covey_tensors_release(trained);
    covey_tensors_release(weights);
    covey_tensors_release(part);
    rig_stop();
}

static uint64_t hash_of(const covey_tensors *tensors)
{
    uint64_t hash;
    assert_ok(covey_tensors_hash(tensors, &hash));
    return hash;
}

static covey_tensors *random_matrix(test_random *random)
{
    static uint32_t values[TALL][COLUMNS];
    random_fill(random, values, sizeof values);
    covey_tensors *matrix = make_matrix(0, 1);
    assert_ok(covey_tensors_put(matrix, 0, values, sizeof values));
    return matrix;
}

static void sync_once(covey_weights *source, covey_weights *generator, uint64_t version)
{
    covey_future *updated = covey_weights_update(generator, version, SYNC(.timeout = PATIENCE));
    assert_ok(covey_finish(covey_weights_publish(source, version, SYNC(.subscribers = 1))));
    assert_ok(covey_finish(updated));
}

Test(gpu, a_publish_follows_the_default_stream_untold)
{
    start();
    test_random random = random_start();
    covey_tensors *trained = random_matrix(&random), *weights = make_matrix(0, 1),
                  *copy = make_matrix(0, 1);
    covey_weights *source = publisher_of(weights, 0, 1);
    covey_weights *generator = subscriber_of(copy, NULL, NULL, 0, 0);
    covey_buffer *filler;
    assert_ok(covey_buffer_alloc(rig.transport, FILLER_BYTES,
                                 COVEY_OPTIONS(covey_buffer_options, .device = GPU), &filler));
    sync_once(source, generator, 1);
    copy_late(NULL, filler, weights, trained);
    sync_once(source, generator, 2);
    cr_assert_eq(hash_of(copy), hash_of(trained));
    covey_tensors_release(trained);
    ends_stop();
}

Test(gpu, a_relay_passes_on_only_what_it_received)
{
    start();
    test_random random = random_start();
    covey_tensors *weights = random_matrix(&random), *relayed = make_matrix(0, 1), *on_host;
    covey_weights *source = publisher_of(weights, 0, 1);
    sync_once(source, subscriber_of(relayed, NULL, NULL, 0, 0), 1);

    covey_block block = {.name = "w", .layout = {COVEY_U32, 2, {TALL, COLUMNS}}};
    assert_ok(covey_tensors_create(rig.transport, &block, 1, NULL, &on_host));
    covey_weights *late = subscriber_of(on_host, NULL, NULL, 0, 0);
    assert_ok(covey_finish(covey_weights_update(late, 0, SYNC(.timeout = PATIENCE))));
    cr_assert(last(late).relayed && hash_of(on_host) == hash_of(weights));
    close_end(late);

    uint8_t byte, *place = (uint8_t *)covey_tensors_block(relayed, 0)->data + 1234567;
    assert_ok(covey_cuda_copy(&byte, place, 1));
    assert_ok(covey_cuda_fill(place, byte ^ 1, 1));
    late = subscriber_of(make_matrix(0, 1), NULL, NULL, 0, 0);
    assert_status(covey_finish(covey_weights_update(late, 0, SYNC(.timeout = COVEY_SECONDS(1)))),
                  COVEY_DEADLINE);
    cr_assert_null(covey_weights_current(late, NULL));
    ends_stop();
}

/* As a sleeping engine wakes: new memory, at the address of the old. */
static void map_anew(void *data, uint64_t bytes)
{
    covey_cuda_chunk chunk;
    assert_ok(covey_cuda_vmm_create(GPU, bytes, true, &chunk));
    assert_ok(covey_cuda_vmm_map(GPU, data, bytes, chunk));
    assert_ok(covey_cuda_vmm_release(GPU, chunk));
}

static covey_tensors *bytes_at(void *data, uint64_t bytes)
{
    covey_block block = {.name = "w", .layout = {COVEY_U8, 1, {(int64_t)bytes}}, .data = data};
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(rig.transport, &block, 1, NULL, &tensors));
    return tensors;
}

Test(gpu, memory_that_was_mapped_anew_is_refused_until_it_is_replaced)
{
    start();
    uint64_t bytes;
    void *data;
    assert_ok(covey_cuda_vmm_granularity(GPU, &bytes));
    assert_ok(covey_cuda_vmm_reserve(GPU, bytes, &data));
    map_anew(data, bytes);
    covey_tensors *copy = bytes_at(NULL, bytes);
    covey_weights *source = publisher_of(bytes_at(data, bytes), 0, 1);
    covey_weights *generator = subscriber_of(copy, NULL, NULL, 0, 0);
    sync_once(source, generator, 1);

    assert_ok(covey_cuda_vmm_unmap(GPU, data, bytes));
    assert_fails(covey_finish(covey_weights_publish(source, 2, NULL)), COVEY_STALE, "tensor \"w\"");
    map_anew(data, bytes);
    assert_ok(covey_cuda_fill(data, 2, bytes));
    assert_fails(covey_finish(covey_weights_publish(source, 2, NULL)), COVEY_STALE, "mapped anew");

    covey_tensors *woken = bytes_at(data, bytes);
    assert_ok(covey_finish(covey_weights_replace(source, woken, NULL)));
    sync_once(source, generator, 2);
    const uint8_t *got = covey_tensors_block(copy, 0)->data;
    cr_assert(got[0] == 2 && hash_of(copy) == hash_of(woken));
    covey_tensors_release(woken);
    ends_stop();
}

#include "tests/weights/rig.h"

#include <covey/cuda.h>
#include <string.h>

#define GPU COVEY_GPU(0)

enum {
    ROWS = 2048,
    COLUMNS = 1536,
    FILLER_BYTES = 64 << 20
};

static covey_tensors *make_matrix(size_t rank, size_t ranks)
{
    covey_block block = {.name = "w", .layout = {COVEY_U32, 2, {ROWS, COLUMNS}}};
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

Test(gpu, a_publish_behind_a_stream_reshards_what_the_stream_wrote)
{
    int32_t gpus = 0;
    if (covey_cuda_device_count(&gpus) != COVEY_OK || !gpus)
        cr_skip_test("no GPU");
    rig_start();
    static uint32_t values[ROWS][COLUMNS], held[ROWS][COLUMNS / 3];
    test_random random = random_start();
    random_fill(&random, values, sizeof values);
    covey_tensors *trained = make_matrix(0, 1), *weights = make_matrix(0, 1),
                  *part = make_matrix(1, 3);
    assert_ok(covey_tensors_put(trained, 0, values, sizeof values));
    covey_weights *trainer, *generator;
    covey_buffer *filler;
    void *stream;
    assert_ok(covey_weights_publisher(rig.ctx, rig.hub, weights, NULL, &trainer));
    assert_ok(covey_weights_subscriber(rig.ctx, rig.hub, part, NULL, &generator));
    assert_ok(covey_buffer_alloc(rig.transport, FILLER_BYTES,
                                 COVEY_OPTIONS(covey_buffer_options, .device = GPU), &filler));
    assert_ok(covey_cuda_stream_create(GPU, &stream));
    for (uint64_t version = 1; version <= 2; version++) { /* the first only makes the plan */
        covey_future *updated = covey_weights_update(generator, version, NULL);
        if (version == 2)
            copy_late(stream, filler, weights, trained);
        assert_ok(covey_finish(covey_weights_publish(
            trainer, version, SYNC(.subscribers = 1, .after_stream = stream))));
        assert_ok(covey_finish(updated));
    }
    assert_ok(covey_tensors_get(part, 0, held, sizeof held));
    for (size_t row = 0; row < ROWS; row++)
        assert_true(memcmp(held[row], &values[row][COLUMNS / 3], sizeof held[row]) == 0);

    assert_ok(covey_cuda_stream_destroy(GPU, stream));
    assert_ok(covey_finish(covey_weights_close(trainer)));
    assert_ok(covey_finish(covey_weights_close(generator)));
    assert_ok(covey_finish(covey_buffer_drop(filler, 0)));
    covey_tensors_release(trained);
    covey_tensors_release(weights);
    covey_tensors_release(part);
    rig_stop();
}

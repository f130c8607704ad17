/* Running the examples and tests/weights/job.c, which meson says where to find. */
#pragma once

#include "tests/support/support.h"

#include <covey/tensors.h>
#include <stdlib.h>
#include <string.h>

static inline const char *built(const char *path)
{
    assert_true(getenv("TEST_BUILD"));
    return test_format("%s/%s", getenv("TEST_BUILD"), path);
}

#define WEIGHT_SYNC built("examples/weight_sync/weight_sync")
#define WEIGHTS_JOB built("tests/weights/weights-job")

/* A file of random values, in which one matrix has `rows` of 4 KiB. */
static inline const char *make_checkpoint(int64_t rows)
{
    covey_block blocks[] = {{.name = "embedding", .layout = {COVEY_BF16, 2, {rows, 2048}}},
                            {.name = "bias", .layout = {COVEY_F32, 1, {77}}},
                            {.name = "nibbles", .layout = {COVEY_F4, 2, {2, 6}}},
                            {.name = "none", .layout = {COVEY_I64, 1, {0}}}};
    covey_transport *transport;
    covey_tensors *tensors;
    test_random random = {1};
    assert_ok(covey_transport_create(NULL, &transport));
    assert_ok(covey_tensors_create(
        transport, blocks, 4,
        COVEY_OPTIONS(covey_tensors_options, .metadata = ARGS("format", "pt")), &tensors));
    covey_buffer *buffer = covey_tensors_block(tensors, 0)->buffer;
    random_fill(&random, covey_buffer_data(buffer), covey_buffer_handle(buffer)->bytes);
    const char *path = test_format("%s/model.safetensors", test_directory());
    assert_ok(covey_tensors_save(tensors, path));
    covey_tensors_release(tensors);
    covey_transport_destroy(transport);
    return path;
}

/* The main job, from a file to a copy that must be the same. */
static inline void copy_checkpoint(const char *device, const char *backend)
{
    const char *original = make_checkpoint(601), *copy = test_format("%s.copy", original);
    test_program *job =
        program_run(ARGS(WEIGHT_SYNC, "--in", original, "--out", copy, "--steps", "1", "--trainers",
                         "3", "--device", device, "--backend", backend));
    assert_exits(job, 0);
    assert_contains(job->out, test_format("step 1: %s, ", backend));
    assert_exits(program_run(ARGS("cmp", original, copy)), 0);
}

/*
 * The publisher's side of a delta, on a GPU. The figure is one sweep, from its start until the host
 * has its results: it compares the weights with the last version, stores those that changed, takes
 * their digests, and logs the encoded changes in host memory. Two further figures follow that
 * patch: `write` gathers it from the log with one thread, and `apply` puts it in another copy.
 */
#include "base/status.h"
#include "bench/bench.h"
#include "rdma/tensors/patch.h"
#include "rdma/tensors/set.h"

#include <covey/cuda.h>
#include <stdio.h>
#include <stdlib.h>

#define GPU COVEY_GPU(0)

enum {
    TENSORS = 128,
    WIDTH = 4096,
    CHANGED_IN_THOUSAND = 15,
};

/* The new version, the publisher's copy of the last, and a subscriber's. */
enum {
    FRESH,
    LAST,
    RECEIVED,
    COPIES
};

typedef struct {
    size_t tensors;
    uint64_t elements, changed; /* in each tensor */
    covey_transport *transport;
    covey_tensors *sets[COPIES];
    void *old_values; /* of one tensor, on the GPU */
    sweep *pass, *check;
    uint8_t *patch;
} delta_bench;

static covey_status sets_make(delta_bench *self, int64_t rows)
{
    char names[TENSORS][32];
    covey_block blocks[TENSORS];
    for (size_t i = 0; i < self->tensors; i++) {
        (void)snprintf(names[i], sizeof names[i], "layers.%zu.weight", i);
        blocks[i] = (covey_block){.name = names[i], .layout = {COVEY_BF16, 2, {rows, WIDTH}}};
    }
    COVEY_TRY(covey_transport_create(NULL, &self->transport));
    for (size_t i = 0; i < COPIES; i++)
        COVEY_TRY(covey_tensors_create(self->transport, blocks, self->tensors,
                                       COVEY_OPTIONS(covey_tensors_options, .device = GPU),
                                       &self->sets[i]));
    return covey_cuda_alloc(GPU, 2 * self->elements, &self->old_values);
}

static covey_status tensors_assign(const delta_bench *self, size_t copy, const void *values)
{
    for (size_t i = 0; i < self->tensors; i++)
        COVEY_TRY(covey_cuda_copy(self->sets[copy]->blocks[i].data, values, 2 * self->elements));
    return COVEY_OK;
}

/* Weights of about 0.001 to 0.06, of which some, at random, step to the next value up or down. */
static covey_status values_make(delta_bench *self, uint16_t *values)
{
    for (uint64_t i = 0; i < self->elements; i++)
        values[i] = (uint16_t)((hash_mix(i) & 0x8000) | (0x3a80 + hash_mix(i) % 0x300));
    COVEY_TRY(covey_cuda_copy(self->old_values, values, 2 * self->elements));
    for (uint64_t i = 0; i < self->elements; i++) {
        if (hash_mix(~i) % 1000 < CHANGED_IN_THOUSAND)
            values[i] += self->changed++ % 2 ? 1 : -1;
    }
    return tensors_assign(self, FRESH, values);
}

/* Item `position` is the block at that position in the sets' order. */
static covey_status sweeps_make(delta_bench *self)
{
    COVEY_TRY(sweep_create(&self->pass));
    COVEY_TRY(sweep_create(&self->check));
    for (size_t position = 0; position < self->tensors; position++) {
        const covey_block *fresh = self->sets[FRESH]->order[position].block;
        sweep_item item = {
            fresh, self->sets[LAST]->order[position].block, COVEY_BF16, GPU, block_box(fresh),
            true};
        COVEY_TRY(sweep_add(self->pass, &item));
        item = (sweep_item){
            self->sets[RECEIVED]->order[position].block, NULL, COVEY_BF16, GPU, item.area, false};
        COVEY_TRY(sweep_add(self->check, &item));
    }
    return COVEY_OK;
}

static double milliseconds_since(int64_t start)
{
    return bench_ns_each(1, start) / 1e6;
}

static covey_status patch_follow(bench *run, delta_bench *self)
{
    if (!patch_recorded(self->pass))
        return fail(COVEY_FAILED, "the log overflowed");
    int64_t start = clock_now();
    uint64_t room = 1, length = 0;
    for (size_t i = 0; i < self->tensors; i++)
        room += patch_section_bound(self->pass, i);
    if (!self->patch && !(self->patch = malloc(room))) /* every repeat has the same changes */
        return fail_no_memory();
    for (uint32_t i = 0; i < self->tensors; i++)
        length += patch_section_write(self->pass, i, i, self->patch + length);
    bench_record_extra(run, "write", milliseconds_since(start), "ms");
    bench_record_extra(run, "each", (double)length / (double)(self->changed * self->tensors), "B");
    start = clock_now();
    COVEY_TRY(patch_apply(self->sets[RECEIVED], self->patch, length));
    bench_record_extra(run, "apply", milliseconds_since(start), "ms");
    COVEY_TRY(sweep_run(self->check, false));
    for (size_t i = 0; i < self->tensors; i++)
        if (sweep_digests(self->check)[i] != sweep_digests(self->pass)[i])
            return fail(COVEY_CORRUPT, "the patched weights are not the new version's");
    return COVEY_OK;
}

static covey_status measure(bench *run, delta_bench *self)
{
    int64_t rows = (int64_t)bench_scale(run, WIDTH);
    self->tensors = bench_scale(run, TENSORS);
    self->elements = (uint64_t)rows * WIDTH;
    COVEY_TRY(sets_make(self, rows));
    uint16_t *values = malloc(2 * self->elements);
    covey_status status = values ? values_make(self, values) : fail_no_memory();
    free(values);
    COVEY_TRY(status);
    COVEY_TRY(sweeps_make(self));
    while (bench_next(run)) {
        COVEY_TRY(tensors_assign(self, LAST, self->old_values));
        COVEY_TRY(tensors_assign(self, RECEIVED, self->old_values));
        int64_t start = clock_now();
        COVEY_TRY(sweep_run(self->pass, true));
        bench_record(run, milliseconds_since(start));
        COVEY_TRY(patch_follow(run, self));
    }
    return COVEY_OK;
}

BENCH_WORKLOAD(gpu_delta, "ms", "Compare, store and encode 2 G bf16 weights, 1.5% changed")
{
    int32_t count;
    COVEY_TRY(covey_cuda_device_count(&count));
    delta_bench self = {0};
    covey_status status = measure(run, &self);
    free(self.patch);
    sweep_destroy(self.pass);
    sweep_destroy(self.check);
    (void)covey_cuda_free(self.old_values);
    for (size_t i = 0; i < COPIES; i++)
        covey_tensors_release(self.sets[i]);
    covey_transport_destroy(self.transport);
    return status;
}

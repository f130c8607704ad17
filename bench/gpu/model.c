/* A controller asks one proc's buffer actor to write a model's tensors into another proc's GPU. */
#include "bench/actors/stage.h"

#include "base/status.h"
#include "bench/gpu/pattern.h"

#include <covey/covey.h>
#include <covey/cuda.h>
#include <covey/weights.h>
#include <stdio.h>
#include <string.h>

#define GPU COVEY_GPU(0)
#define PATIENCE COVEY_SECONDS(120)

/* One layer of a small transformer, in bf16 elements. */
static const int64_t layer[] = {1024,    1024,    128,     128,     2 << 20, 1 << 20,
                                1 << 20, 2 << 20, 3 << 20, 3 << 20, 3 << 20};

enum {
    LAYER_TENSORS = sizeof layer / sizeof *layer,
    LAYERS = 28,
    TENSORS = LAYERS * LAYER_TENSORS,
    NAME_BYTES = 16,
    REQUESTS = 20,
    SOURCE = 0,
    TARGET = 1,
};

static uint64_t tensor_bytes(size_t index)
{
    return 2 * (uint64_t)layer[index % LAYER_TENSORS];
}

/* ---- In the procs ---- */

typedef struct {
    covey_block blocks[TENSORS];
    size_t count;
    covey_ref actor;
} holder;

/* Each tensor is an allocation and a buffer of its own. The message gives the number of layers. */
static covey_status holder_start(covey_ctx *ctx, holder *self, const Covey__Values *layers)
{
    char names[TENSORS][NAME_BYTES];
    self->count = (size_t)layers->integers[0] * LAYER_TENSORS;
    for (size_t i = 0; i < self->count; i++) {
        snprintf(names[i], NAME_BYTES, "tensor%zu", i);
        self->blocks[i] = (covey_block){
            .name = names[i],
            .layout = {.dtype = COVEY_BF16, .dims = 1, .shape = {layer[i % LAYER_TENSORS]}},
        };
        COVEY_TRY(covey_cuda_alloc(GPU, tensor_bytes(i), &self->blocks[i].data));
    }
    covey_transport *transport;
    covey_tensors *tensors;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_tensors_create(transport, self->blocks, self->count, NULL, &tensors));
    covey_status status = covey_buffer_actor_spawn(ctx, tensors, &self->actor);
    covey_tensors_release(tensors);
    return status;
}

static covey_status holder_name_actor(covey_ctx *ctx, holder *self, const Covey__Describe *request)
{
    (void)request;
    Covey__Ref actor;
    covey_ref_to_message(self->actor, &actor);
    return covey_reply(ctx, &actor.base);
}

/* The source takes the seed's values, and the target checks that it has them. */
static covey_status holder_use_seed(covey_ctx *ctx, holder *self, const Covey__Values *seed)
{
    for (size_t i = 0; i < self->count; i++) {
        uint64_t own_seed = (uint64_t)seed->integers[0] * TENSORS + i;
        COVEY_TRY(covey_rank(ctx) == SOURCE
                      ? pattern_fill(self->blocks[i].data, tensor_bytes(i), own_seed)
                      : pattern_check(self->blocks[i].data, tensor_bytes(i), own_seed, 0));
    }
    return covey_reply(ctx, &seed->base);
}

COVEY_ACTOR(gpu_model_holder, holder, COVEY_INIT(Covey__Values, covey__values, holder_start),
            COVEY_ON(Covey__Describe, covey__describe, holder_name_actor),
            COVEY_ON(Covey__Values, covey__values, holder_use_seed), COVEY_DEDICATED);

BENCH_ENTRY(gpu_model_proc)
{
    return covey_main(argc, argv, NULL, COVEY_TYPES(&gpu_model_holder));
}

/* ---- In the controller ---- */

static Covey__Values one_integer(int64_t *value)
{
    Covey__Values values = COVEY__VALUES__INIT;
    values.n_integers = 1;
    values.integers = value;
    return values;
}

static covey_status use_seed(covey_ctx *ctx, const covey_mesh *holders, size_t rank, int64_t seed)
{
    Covey__Values message = one_integer(&seed);
    return covey_finish(covey_mesh_call_one(ctx, holders, rank, &message.base, PATIENCE));
}

/* One plain copy of as many bytes, within this process. */
static covey_status time_floor(bench *run, char *memory, uint64_t bytes)
{
    int64_t start = clock_now();
    for (int i = 0; i < REQUESTS; i++)
        COVEY_TRY(covey_cuda_copy(memory + bytes, memory, bytes));
    bench_record_extra(run, "floor", bench_ns_each(REQUESTS, start) / 1e6, "ms");
    return COVEY_OK;
}

static covey_status time_requests(bench *run, covey_ctx *ctx, covey_future *actors)
{
    Covey__Ref target = *COVEY_REPLY(actors, TARGET, Covey__Ref, covey__ref);
    covey_ref source = covey_ref_from_message(COVEY_REPLY(actors, SOURCE, Covey__Ref, covey__ref));
    Covey__Transfer transfer = COVEY__TRANSFER__INIT;
    Covey__WriteTo request = COVEY__WRITE_TO__INIT;
    transfer.actor = &target;
    request.target = &transfer;
    int64_t start = clock_now();
    for (int i = 0; i < REQUESTS; i++) {
        int64_t before = clock_now();
        COVEY_TRY(covey_finish(covey_call(ctx, source, &request.base, PATIENCE)));
        bench_latency(run, clock_now() - before);
    }
    bench_record(run, bench_ns_each(REQUESTS, start) / 1e6);
    return COVEY_OK;
}

static covey_status measure(bench *run, covey_ctx *ctx)
{
    int64_t layers = (int64_t)bench_scale(run, LAYERS);
    Covey__Values init = one_integer(&layers);
    covey_procs *procs;
    covey_mesh *holders;
    const char *const *command = (const char *const *)bench_command("gpu_model_proc");
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "procs=2",
                                COVEY_OPTIONS(covey_procs_options, .command = command), &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &gpu_model_holder,
                               COVEY_OPTIONS(covey_mesh_options, .init = &init.base), &holders));
    Covey__Describe describe = COVEY__DESCRIBE__INIT;
    COVEY_AUTO covey_future *actors = covey_mesh_call(ctx, holders, &describe.base, PATIENCE);

    uint64_t bytes = 0;
    for (size_t i = 0; i < (size_t)layers * LAYER_TENSORS; i++)
        bytes += tensor_bytes(i);
    void *memory;
    COVEY_TRY(covey_cuda_alloc(GPU, 2 * bytes, &memory));
    COVEY_TRY(pattern_fill(memory, bytes, 0));
    COVEY_TRY(covey_wait(actors));
    for (int64_t seed = 1; bench_next(run); seed++) {
        COVEY_TRY(use_seed(ctx, holders, SOURCE, seed));
        COVEY_TRY(time_floor(run, memory, bytes));
        COVEY_TRY(time_requests(run, ctx, actors));
        COVEY_TRY(use_seed(ctx, holders, TARGET, seed));
    }
    return covey_cuda_free(memory);
}

BENCH_WORKLOAD(gpu_model, "ms", "308 GPU tensors, 881 MB, requested by a third process")
{
    int32_t count;
    COVEY_TRY(covey_cuda_device_count(&count));
    return with_runtime(run, true, measure);
}

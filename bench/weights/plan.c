/* One generator rank's planning, from the publishers' encoded descriptions to a finished plan. */
#include "base/status.h"
#include "bench/bench.h"
#include "rdma/tensors/reshard.h"
#include "rdma/tensors/set.h"

#include <stdio.h>

enum {
    TENSORS = 1000,
    TRAINERS = 512,
    GENERATORS = 256,
    SIDE = 4096
};

typedef struct {
    covey_transport *transport;
    arena memory;
    size_t tensor_count;
    covey_block blocks[TENSORS];
    covey_tensors *columns;
    ProtobufCBinaryData encoded[TRAINERS];
} setup;

static covey_status make_shard(setup *self, uint32_t dimension, size_t rank, size_t ranks,
                               covey_tensors **shard)
{
    for (size_t i = 0; i < self->tensor_count; i++) {
        self->blocks[i] =
            (covey_block){.name = self->blocks[i].name, .layout = {COVEY_BF16, 2, {SIDE, SIDE}}};
        COVEY_TRY(covey_block_shard(&self->blocks[i], dimension, rank, ranks));
    }
    return covey_tensors_create(self->transport, self->blocks, self->tensor_count, NULL, shard);
}

/* Planning asks no peer, so one real shard's description, moved along, stands for every trainer's.
 */
static covey_status encode_trainers(setup *self, covey_tensors *rows)
{
    Covey__Tensors *description = &rows->description;
    for (size_t rank = 0; rank < TRAINERS; rank++) {
        description->buffers[0]->owner = rank + 1;
        for (size_t i = 0; i < rows->count; i++) {
            description->blocks[i]->n_start = 2;
            description->blocks[i]->start[0] = (int64_t)rank * SIDE / TRAINERS;
        }
        ProtobufCBinaryData *encoded = &self->encoded[rank];
        encoded->len = covey__tensors__get_packed_size(description);
        if (!(encoded->data = arena_alloc(&self->memory, encoded->len)))
            return fail_no_memory();
        (void)covey__tensors__pack(description, encoded->data);
    }
    return COVEY_OK;
}

static covey_status prepare(setup *self)
{
    for (size_t i = 0; i < self->tensor_count; i++) {
        char name[64];
        (void)snprintf(name, sizeof name, "model.layers.%zu.mlp.experts.%zu.weight", i / 10,
                       i % 10);
        if (!(self->blocks[i].name = arena_text(&self->memory, name)))
            return fail_no_memory();
    }
    covey_tensors *rows;
    COVEY_TRY(covey_transport_create(NULL, &self->transport));
    COVEY_TRY(make_shard(self, 0, 0, TRAINERS, &rows));
    covey_status status = encode_trainers(self, rows);
    covey_tensors_release(rows);
    COVEY_TRY(status);
    return make_shard(self, 1, GENERATORS / 2, GENERATORS, &self->columns);
}

static covey_status plan_once(bench *run, const setup *self, arena *memory)
{
    const Covey__Tensors *trainers[TRAINERS];
    int64_t start = clock_now();
    for (size_t rank = 0; rank < TRAINERS; rank++)
        COVEY_TRY(decode_message(&covey__tensors__descriptor, self->encoded[rank].data,
                                 self->encoded[rank].len, memory, &trainers[rank]));
    reshard moves;
    COVEY_TRY(reshard_create(self->columns,
                             &(reshard_request){.direction = COVEY_READ,
                                                .others = trainers,
                                                .other_count = TRAINERS,
                                                .where = "at the publishers",
                                                .all = true},
                             &moves));
    bench_record(run, clock_seconds(clock_now() - start));
    bool whole =
        moves.bytes == self->columns->bytes && covey_plan_peer_count(moves.plan) == TRAINERS;
    reshard_clear(&moves);
    return whole ? COVEY_OK : fail(COVEY_CORRUPT, "the plan does not cover the rank's blocks");
}

BENCH_WORKLOAD(reshard_plan, "s",
               "One rank's plan for 1,000 tensors, 512 row shards to 256 columns")
{
    static setup self;
    self.tensor_count = bench_scale(run, TENSORS);
    covey_status status = prepare(&self);
    while (status == COVEY_OK && bench_next(run)) {
        arena memory = {0};
        status = plan_once(run, &self, &memory);
        arena_clear(&memory);
    }
    covey_tensors_release(self.columns);
    covey_transport_destroy(self.transport);
    arena_clear(&self.memory);
    return status;
}

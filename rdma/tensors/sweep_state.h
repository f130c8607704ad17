/* The inside of a sweep, which patch.c reads too. */
#pragma once

#include "base/array.h"
#include "rdma/gpu/sweep.h"
#include "rdma/tensors/sweep.h"

/* The items of one device. */
typedef struct {
    covey_device device;
    ARRAY(box_walk) walks;
    uint64_t chunk_count, bytes;
    uint64_t recorded_room; /* what the log would need if every byte changed */

    /* These are made by the first run. All that `job` points to is in host memory. */
    sweep_job job;
    uint32_t *owners;
    uint8_t *memory; /* the job's log and results; pinned if a GPU logs there */
    gpu_sweep *on_gpu;
} sweep_part;

typedef struct {
    uint32_t part, walk;
    size_t shape; /* if it records: where `shapes` has its dimensions, and each start and length */
} sweep_member;

struct sweep {
    ARRAY(sweep_part) parts;
    ARRAY(sweep_member) items;
    ARRAY(uint64_t) shapes;
    uint64_t *digests; /* NULL until the first run */
    bool ran;          /* the latest run succeeded */
};

/*
 * Slots: a stream and the memory to run one chunk of a task on a GPU.
 *
 * Loading kernels and freeing memory wait for every running kernel, and a program's kernel may be
 * spinning until a transfer ends. So a GPU's slots are made once, before its first transfer, are
 * shared by the process's transports, and are never freed.
 *
 * Where the driver cannot load the kernels, the slots still serve the copy engine.
 */
#pragma once

#include "rdma/gpu/kernels.h"
#include "rdma/gpu/memory.h"

#define SLOT_SEGMENTS 8192
#define SLOT_PAGES 16384
#define SLOT_TABLE_BYTES (SLOT_PAGES * sizeof(kernel_page) + SLOT_SEGMENTS * sizeof(kernel_segment))
#define SLOT_BOUNCE_BYTES ((uint64_t)2 << 20)

/* Each segment in the bounce buffer may be moved along by less than this, for alignment. */
#define SLOT_BOUNCE_ALIGNMENT 16

/* A copy from the bounce buffer to pageable memory, owed once the chunk has run. */
typedef struct {
    void *to;
    const void *from;
    uint64_t bytes;
} copy_back;

typedef struct gpu_slot {
    covey_device device;
    void *stream;
    void *copy_kernel, *atomic_kernel, *sweep_kernel, *record_kernel, *patch_kernel, *reduce_kernel;
    const kept_error *load_error; /* unless this is COVEY_OK, none of the kernels may run */
    char *table; /* pinned: pages and then segments, a patch's chunks, or an atomic's result */
    char *device_table; /* where the kernel reads them */
    char *bounce;       /* pinned */
    copy_back *copy_backs;
    size_t copy_back_count;
} gpu_slot;

/* Starts the device's context, loads the kernels and makes the slots, the first time. */
covey_status slots_prepare(covey_device device);

/* `preferred` if it is prepared; else the first GPU that is; else `preferred` after all. */
covey_device slots_device_in_use(covey_device preferred);

/* An idle slot of a prepared device, if more than `spare` are; else NULL. */
gpu_slot *slot_take(covey_device device, size_t spare);
void slot_give(gpu_slot *slot);

/* Queues one of the slot's kernels in its stream, or says why they did not load. */
covey_status slot_run(const gpu_slot *slot, void *kernel, unsigned blocks, unsigned threads,
                      void **arguments);

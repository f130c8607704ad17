#include "rdma/gpu/sweep.h"

#include "base/thread.h"
#include "rdma/gpu/driver.h"
#include "rdma/gpu/slot.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/*
 * Freeing GPU memory waits for every running kernel (see slot.h), and many sweeps run only once. So
 * a few sweeps that have ended keep their memory for later ones, unless it is large.
 */
#define IDLE_SWEEPS 16
#define LEAST_MEMORY ((uint64_t)64 << 10)
#define MOST_IDLE_MEMORY ((uint64_t)1 << 20)

struct gpu_sweep {
    gpu_task task; /* first, for sweep_launch() */
    char *memory;  /* on the GPU: the sums, the walks and the owners */
    uint64_t memory_bytes;
    const sweep_job *on_host;
    sweep_job on_gpu;
    size_t walk_count;
    bool uploaded;
};

static struct {
    small_lock lock;
    gpu_sweep *sweeps[IDLE_SWEEPS];
} idle[DRIVER_MAX_DEVICES];

static gpu_sweep *idle_take(covey_device device, uint64_t memory_bytes)
{
    gpu_sweep *found = NULL, **sweeps = idle[device - COVEY_GPU(0)].sweeps;
    lock_take(&idle[device - COVEY_GPU(0)].lock);
    for (size_t i = 0; i < IDLE_SWEEPS && !found; i++) {
        if (sweeps[i] && sweeps[i]->memory_bytes >= memory_bytes) {
            found = sweeps[i];
            sweeps[i] = NULL;
        }
    }
    lock_drop(&idle[device - COVEY_GPU(0)].lock);
    return found;
}

static bool idle_keep(gpu_sweep *pass)
{
    size_t ordinal = (size_t)(pass->task.device - COVEY_GPU(0)), place = 0;
    lock_take(&idle[ordinal].lock);
    while (place < IDLE_SWEEPS && idle[ordinal].sweeps[place])
        place++;
    if (place < IDLE_SWEEPS)
        idle[ordinal].sweeps[place] = pass;
    lock_drop(&idle[ordinal].lock);
    return place < IDLE_SWEEPS;
}

void gpu_sweep_destroy(gpu_sweep *pass)
{
    if (!pass || (pass->memory_bytes <= MOST_IDLE_MEMORY && idle_keep(pass)))
        return;
    gpu_free(pass->task.device, pass->memory);
    free(pass);
}

static covey_status sweep_allocate(covey_device device, uint64_t memory_bytes, gpu_sweep **made)
{
    gpu_sweep *pass = calloc(1, sizeof *pass);
    if (!pass)
        return fail_no_memory();
    pass->memory_bytes = MAX(memory_bytes, LEAST_MEMORY);
    covey_status status = covey_cuda_alloc(device, pass->memory_bytes, (void **)&pass->memory);
    if (status == COVEY_OK)
        *made = pass;
    else
        free(pass);
    return status;
}

/* Of `log_used` and the digests. */
static uint64_t sum_bytes(size_t walk_count)
{
    return (1 + walk_count) * sizeof(uint64_t);
}

static covey_status sweep_launch(gpu_task *task, gpu_slot *slot)
{
    gpu_sweep *pass = (gpu_sweep *)task;
    const sweep_job *host = pass->on_host;
    sweep_job *job = &pass->on_gpu;
    task->progress.piece = 1;
    if (!pass->uploaded) {
        COVEY_TRY(DRIVER(cuMemcpyAsync, (void *)job->walks, host->walks,
                         pass->walk_count * sizeof *job->walks, slot->stream));
        COVEY_TRY(DRIVER(cuMemcpyAsync, (void *)job->owners, host->owners,
                         job->chunk_count * sizeof *job->owners, slot->stream));
        pass->uploaded = true;
    }
    COVEY_TRY(DRIVER(cuMemsetD8Async, job->log_used, 0, sum_bytes(pass->walk_count), slot->stream));
    void *arguments[] = {job};
    COVEY_TRY(slot_run(slot, job->log ? slot->record_kernel : slot->sweep_kernel, job->chunk_count,
                       CHUNK_THREADS, arguments));
    COVEY_TRY(DRIVER(cuMemcpyAsync, host->log_used, job->log_used, sum_bytes(pass->walk_count),
                     slot->stream));
    /* gpu_task_run() would wait too, but its naps add a twentieth to a sweep of a few ms. */
    return DRIVER(cuStreamSynchronize, slot->stream);
}

covey_status gpu_sweep_create(covey_device device, const sweep_job *job, size_t walk_count,
                              gpu_sweep **made)
{
    COVEY_TRY(slots_prepare(device));
    uint64_t walks_at = sum_bytes(walk_count);
    uint64_t owners_at = walks_at + walk_count * sizeof *job->walks;
    uint64_t memory_bytes = owners_at + job->chunk_count * sizeof *job->owners;
    gpu_sweep *pass = idle_take(device, memory_bytes);
    if (!pass)
        COVEY_TRY(sweep_allocate(device, memory_bytes, &pass));
    pass->task =
        (gpu_task){.kind = GPU_LAUNCH, .device = device, .count = 1, .launch = sweep_launch};
    pass->on_host = job;
    pass->on_gpu = *job;
    pass->on_gpu.log_used = (uint64_t *)pass->memory;
    pass->on_gpu.digests = pass->on_gpu.log_used + 1;
    pass->on_gpu.walks = (const box_walk *)(pass->memory + walks_at);
    pass->on_gpu.owners = (const uint32_t *)(pass->memory + owners_at);
    pass->walk_count = walk_count;
    pass->uploaded = false;
    *made = pass;
    return COVEY_OK;
}

covey_status gpu_sweep_run(gpu_sweep *pass)
{
    return gpu_task_run(&pass->task);
}

/* ---- Patches ---- */

/* A slot's table holds the walks of one launch, and then its chunks. */
#define PATCH_WALKS 1024
#define PATCH_CHUNKS 8192

_Static_assert(PATCH_WALKS * sizeof(box_walk) + PATCH_CHUNKS * sizeof(patch_chunk) <=
                   SLOT_TABLE_BYTES,
               "a launch must fit in a slot");

typedef struct {
    gpu_task task; /* first, for patch_launch() */
    const patch_chunk *chunks;
} patch_task;

/* Takes as many chunks as the slot holds. The kernel reads their changes in the bounce buffer. */
static covey_status patch_launch(gpu_task *task, gpu_slot *slot)
{
    const patch_chunk *chunks = ((patch_task *)task)->chunks + task->progress.piece;
    size_t most = MIN(task->count - task->progress.piece, PATCH_CHUNKS);
    box_walk *walks = (box_walk *)slot->table, *gpu_walks = (box_walk *)slot->device_table;
    patch_chunk *list = (patch_chunk *)(walks + PATCH_WALKS);
    void *gpu_list = gpu_walks + PATCH_WALKS;
    unsigned count = 0, walk_count = 0;
    for (uint64_t used = 0; count < most; used += log_room(chunks[count++].length)) {
        const patch_chunk *chunk = &chunks[count];
        bool new_walk = !count || chunk->walk != chunk[-1].walk;
        if (used + chunk->length > SLOT_BOUNCE_BYTES || (new_walk && walk_count == PATCH_WALKS))
            break;
        if (new_walk)
            walks[walk_count++] = *chunk->walk;
        list[count] = *chunk;
        list[count].walk = gpu_walks + walk_count - 1;
        list[count].changes = memcpy(slot->bounce + used, chunk->changes, chunk->length);
    }
    task->progress.piece += count;
    COVEY_TRY(DRIVER(cuMemcpyAsync, gpu_walks, walks, walk_count * sizeof *walks, slot->stream));
    COVEY_TRY(DRIVER(cuMemcpyAsync, gpu_list, list, count * sizeof *list, slot->stream));
    void *arguments[] = {&gpu_list, &count};
    return slot_run(slot, slot->patch_kernel, howmany(count, KERNEL_THREADS / KERNEL_WARP),
                    KERNEL_THREADS, arguments);
}

covey_status gpu_patch_apply(covey_device device, const patch_chunk *chunks, size_t count)
{
    patch_task patch = {
        {.kind = GPU_LAUNCH, .device = device, .count = count, .launch = patch_launch}, chunks};
    return gpu_task_run(&patch.task);
}

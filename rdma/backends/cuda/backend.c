/*
 * The `cuda` backend: on one host, this process's GPU copies to and from the peer's mapped memory.
 *
 * Nothing here starts the driver until a transfer with a GPU at one end begins in this process, so
 * a process that only exports host memory to a GPU's process stays free of CUDA.
 */
#include "base/list.h"
#include "base/log.h"
#include "rdma/backends/cuda/mapping.h"
#include "rdma/engine/backend_support.h"
#include "rdma/gpu/driver.h"
#include "rdma/gpu/memory.h"
#include "rdma/gpu/pointer.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>

/* The queue cuts batches into chunks itself, so they can be large. */
#define BATCH_BYTES ((uint64_t)1 << 30)
#define BATCH_PIECES ((uint64_t)1 << 16)

/* Pinning costs about as much as bouncing the same bytes, so wait until a quarter have bounced. */
#define PIN_AFTER_FRACTION 4

typedef struct {
    gpu_queue *queue;
    mapping_table mappings;
} cuda_link;

typedef enum {
    HOST_PAGEABLE, /* for good: the caller's memory may overlap what the program pins */
    HOST_PINNABLE,
    HOST_PINNING,
    HOST_PINNED_BY_US,
    HOST_PINNED_BY_CALLER,
} host_pinning;

/* A local buffer in host memory. One in GPU memory needs nothing, and is NULL. */
typedef struct {
    void *data;
    uint64_t bytes;
    _Atomic host_pinning state;
    _Atomic uint64_t bounced;
    covey_device pinned_for;
} host_region;

/* Lives in the batch's scratch. */
typedef struct {
    gpu_task task;
    const uint32_t *indices;
    bool writes;
} cuda_work;

static_assert(sizeof(cuda_work) <= sizeof((covey_batch *)0)->scratch, "the work must fit");

/* ---- Setting up ---- */

static covey_status cuda_serves(const covey_pair *pair, covey_device local, covey_device remote)
{
    if (local == COVEY_HOST && remote == COVEY_HOST)
        return fail(COVEY_UNAVAILABLE, "neither end is GPU memory");
    if (!pair->same_host)
        return fail(COVEY_UNAVAILABLE, "the peer is on another host");
    return COVEY_OK;
}

static covey_status cuda_open(covey_parcel *greeting, void **backend)
{
    (void)greeting;
    return gpu_queue_create((gpu_queue **)backend);
}

static void cuda_close(void *backend)
{
    gpu_queue_destroy(backend);
}

static covey_status cuda_link_open(void *backend, const covey_pair *pair,
                                   const covey_parcel *greeting, covey_link_limits *limits,
                                   void **opened)
{
    (void)greeting;
    cuda_link *link = malloc(sizeof *link);
    if (!link)
        return fail_no_memory();
    *link = (cuda_link){
        .queue = backend,
        .mappings = {.same_process = pair->same_process, .lock = PTHREAD_MUTEX_INITIALIZER},
    };
    limits->batch_bytes = BATCH_BYTES;
    limits->batch_pieces = BATCH_PIECES;
    *opened = link;
    return COVEY_OK;
}

static void cuda_link_close(void *opened)
{
    cuda_link *link = opened;
    map_clear(&link->mappings.shared);
    pthread_mutex_destroy(&link->mappings.lock);
    free(link);
}

static host_pinning host_pinning_of(const covey_region *memory)
{
    if (memory->fd >= 0)
        return HOST_PINNABLE;
    covey_cuda_pointer_info info;
    bool pinned = pointer_look(memory->data, &info) == COVEY_OK && info.kind == COVEY_CUDA_PINNED &&
                  (char *)info.base <= (char *)memory->data &&
                  (char *)memory->data + memory->bytes <= (char *)info.base + info.bytes;
    return pinned ? HOST_PINNED_BY_CALLER : HOST_PAGEABLE;
}

static covey_status cuda_region_open(void *backend, const covey_region *memory, void **opened)
{
    (void)backend;
    host_region *region = malloc(sizeof *region);
    if (!region)
        return fail_no_memory();
    *region = (host_region){
        .data = memory->data, .bytes = memory->bytes, .state = host_pinning_of(memory)};
    *opened = region;
    return COVEY_OK;
}

static void cuda_region_close(void *backend, void *opened)
{
    (void)backend;
    host_region *region = opened;
    if (region->state == HOST_PINNED_BY_US &&
        covey_cuda_host_unregister(region->pinned_for, region->data) != COVEY_OK)
        log_write(COVEY_LOG_WARNING, "cannot unpin host memory: %s", covey_error());
    free(region);
}

static covey_status cuda_keys_export(void *link, const covey_region *memory, void *region,
                                     covey_parcel *keys, void **exported)
{
    (void)region;
    *exported = NULL;
    return mapping_export(&((cuda_link *)link)->mappings, memory, keys);
}

static covey_status cuda_keys_import(void *link, const covey_handle *handle,
                                     const covey_parcel *keys, void **imported)
{
    mapped_buffer *remote = malloc(sizeof *remote);
    if (!remote)
        return fail_no_memory();
    covey_status status = mapping_import(&((cuda_link *)link)->mappings, handle, keys, remote);
    if (status == COVEY_OK)
        *imported = remote;
    else
        free(remote);
    return status;
}

static void cuda_keys_release(void *link, void *remote)
{
    mapping_release(&((cuda_link *)link)->mappings, remote);
    free(remote);
}

static void *cuda_pointer(void *link, void *remote, covey_device device)
{
    (void)link;
    return mapping_reach(remote, device, &(uint64_t){0}) ? mapping_address(remote, device) : NULL;
}

/* ---- Moving bytes ---- */

/* Whether the GPU reaches the region itself, about to move `bytes` of it. */
static bool region_is_pinned(host_region *region, covey_device device, uint64_t bytes)
{
    host_pinning state = atomic_load(&region->state);
    if (state == HOST_PINNABLE &&
        atomic_fetch_add(&region->bounced, bytes) + bytes >= region->bytes / PIN_AFTER_FRACTION &&
        atomic_compare_exchange_strong(&region->state, &state, HOST_PINNING)) {
        bool pinned = pointer_pin(device, region->data, region->bytes) == COVEY_OK;
        if (!pinned)
            log_write(COVEY_LOG_INFO, "host memory goes through a bounce buffer: %s",
                      covey_error());
        region->pinned_for = device;
        state = pinned ? HOST_PINNED_BY_US : HOST_PAGEABLE;
        atomic_store(&region->state, state);
    }
    return state == HOST_PINNED_BY_US || state == HOST_PINNED_BY_CALLER;
}

static covey_batch *batch_of(const gpu_task *task)
{
    return CONTAINER_OF(task, covey_batch, scratch);
}

static const covey_piece *piece_of(const cuda_work *work, size_t index)
{
    return &batch_of(&work->task)->pieces[work->indices ? work->indices[index] : index];
}

static void make_piece(const gpu_task *task, size_t index, gpu_piece *made)
{
    const cuda_work *work = (const cuda_work *)task;
    const covey_piece *piece = piece_of(work, index);
    const mapped_buffer *remote = piece->remote;
    bool at_home = remote->home == task->device || task->ends == GPU_ENDS_FAR;
    char *far = (at_home ? remote->data : mapping_address(remote, task->device)) + piece->offset;
    if (work->writes)
        *made = (gpu_piece){far,         piece->local,         piece->bytes,
                            piece->rows, piece->remote_stride, piece->local_stride};
    else
        *made =
            (gpu_piece){piece->local,        far, piece->bytes, piece->rows, piece->local_stride,
                        piece->remote_stride};
}

/* The fastest way that suits every piece. For GPU_ENDS_FAR it also sets the task's two devices. */
static gpu_ends choose_ends(cuda_work *work, const covey_batch *batch)
{
    covey_device device = work->task.device;
    uint64_t round = 0;
    bool pinned = true;
    for (size_t i = 0; i < work->task.count; i++) {
        const covey_piece *piece = piece_of(work, i);
        const mapped_buffer *remote = piece->remote;
        uint64_t rows = work->task.to_pages ? work->task.page_count : piece->rows;
        if (remote->home != device && !mapping_reach(remote, device, &round)) {
            work->task.to_device = work->writes ? remote->home : batch->local_device;
            work->task.from_device = work->writes ? batch->local_device : remote->home;
            return GPU_ENDS_FAR;
        }
        if (piece->region)
            pinned &= region_is_pinned(piece->region, device, piece->bytes * rows);
    }
    if (!pinned)
        return work->writes ? GPU_ENDS_FROM_PAGEABLE : GPU_ENDS_TO_PAGEABLE;
    return batch->local_device && batch->remote_device ? GPU_ENDS_NEAR : GPU_ENDS_PINNED;
}

static void work_done(gpu_task *task, covey_status status)
{
    covey_batch *batch = batch_of(task);
    batch->previous = task->previous;
    /* COVEY_IO would ask for a retry, and a GPU's faults last as long as its context. */
    batch->done(batch, status == COVEY_IO ? fail(COVEY_FAILED, "%s", covey_error()) : status);
}

static covey_status work_start(const cuda_link *link, cuda_work *work)
{
    work->task.done = work_done;
    work->task.given_up = &batch_of(&work->task)->aborted;
    COVEY_TRY(gpu_queue_start(link->queue, &work->task));
    return COVEY_PENDING;
}

static covey_status copy(const cuda_link *link, bool writes, const covey_selection *selection,
                         covey_batch *batch)
{
    cuda_work *work = (cuda_work *)batch->scratch;
    gpu_task *task = &work->task;
    *work = (cuda_work){.task = {.piece_at = make_piece, .count = batch->count}, .writes = writes};
    if (selection && selection->indices) {
        work->indices = selection->indices;
        task->count = selection->count;
    } else if (selection) {
        task->to_pages = writes ? selection->remote_rows : selection->local_rows;
        task->from_pages = writes ? selection->local_rows : selection->remote_rows;
        task->page_count = selection->count;
    }
    if (!task->count || (selection && !selection->count))
        return COVEY_OK;
    task->device = batch->local_device ?: ((mapped_buffer *)piece_of(work, 0)->remote)->home;
    task->ends = choose_ends(work, batch);
    return work_start(link, work);
}

static covey_status cuda_write(void *link, void *lane, covey_batch *batch)
{
    (void)lane;
    return copy(link, true, NULL, batch);
}

static covey_status cuda_read(void *link, void *lane, covey_batch *batch)
{
    (void)lane;
    return copy(link, false, NULL, batch);
}

static covey_status cuda_atomic(void *link, void *lane, covey_batch *batch)
{
    (void)lane;
    const mapped_buffer *remote = batch->pieces->remote;
    if (remote->home == COVEY_HOST || remote->home != remote->owner)
        return fail(COVEY_NOT_IMPLEMENTED, "PCIe carries no atomics between GPUs");
    cuda_work *work = (cuda_work *)batch->scratch;
    *work =
        (cuda_work){.task = {
                        .kind = batch->atomic == COVEY_FETCH_ADD ? GPU_FETCH_ADD : GPU_COMPARE_SWAP,
                        .device = remote->home,
                        .word = (uint64_t *)(remote->data + batch->pieces->offset),
                        .operand = batch->operand,
                        .expected = batch->expected,
                    }};
    return work_start(link, work);
}

/* The kernel takes a plan's pieces as they are, so all there is to keep is the direction. */
static const bool directions[] = {false, true};

static covey_status cuda_prepare(void *link, bool writes, const covey_batch *all, void **prepared)
{
    (void)link;
    (void)all;
    *prepared = (void *)&directions[writes];
    return COVEY_OK;
}

static covey_status cuda_run(void *link, void *prepared, const covey_selection *selection,
                             covey_batch *batch)
{
    return copy(link, *(const bool *)prepared, selection, batch);
}

static void cuda_poll(void *link)
{
    gpu_queue_poll(((cuda_link *)link)->queue);
}

const covey_backend cuda_backend = {
    COVEY_BACKEND_HEAD,
    .name = "cuda",
    .rank = 400,
    .flags = COVEY_BACKEND_OWNER_ATOMICS | COVEY_BACKEND_CONFIDENTIAL | COVEY_BACKEND_HOST_REGIONS |
             COVEY_BACKEND_WARN_FALLBACK,
    .serves = cuda_serves,
    .open = cuda_open,
    .close = cuda_close,
    .link_open = cuda_link_open,
    .link_close = cuda_link_close,
    .region_open = cuda_region_open,
    .region_close = cuda_region_close,
    .keys_export = cuda_keys_export,
    .keys_import = cuda_keys_import,
    .keys_release = cuda_keys_release,
    .pointer = cuda_pointer,
    .write = cuda_write,
    .read = cuda_read,
    .atomic = cuda_atomic,
    .prepare = cuda_prepare,
    .run = cuda_run,
    .poll = cuda_poll,
};

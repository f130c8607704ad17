#include "rdma/transfer/staging.h"

#include "rdma/transfer/batch.h"

#include <stdlib.h>
#include <string.h>

/* Enough to keep all three hops busy. Each slot has this fraction of COVEY_STAGING_BYTES. */
#define SLOTS 8
#define SLOT_PIECES 512
/* The most pinned memory that one peer can make this process allocate. */
#define MOST_STAGING_BYTES ((uint64_t)1 << 30)

typedef enum {
    HOP_LOCAL, /* between this side's GPU and its staging buffer */
    HOP_ACROSS,
    HOP_REMOTE,
    HOP_END,
} hop;

typedef struct {
    struct staging *area;
    bool used;
    struct peer_transfer *peer_transfer; /* NULL if it failed while `request` was still out */
    list_node node;
    step step;
    unsigned hops_done;
    bool copying;       /* `copy` is on the GPU */
    bool needs_barrier; /* see slot_step() */
    struct transfer *across;
    peer_request request;
    gpu_task copy;
    exportable *in_use; /* the staging buffer, while the GPU job is out */
    uint64_t at, bytes;
    size_t count;
    covey_piece pieces[SLOT_PIECES];
    gpu_piece copies[SLOT_PIECES];
} staging_slot;

typedef struct staging {
    peer *remote;
    step pump;
    list_node waiting;
    covey_buffer *buffer;
    uint64_t remote_staging; /* the id of the peer's buffer */
    bool making;
    covey_device device; /* for which the buffer is being made */
    work_item maker;
    peer_request request;
    kept_error refusal; /* for the peer transfers that wait now */
    staging_slot slots[SLOTS];
} staging;

gpu_piece staged_piece(char *gpu, uint64_t stride, char *packed, uint64_t bytes, uint64_t rows,
                       bool to_gpu)
{
    return (gpu_piece){.to = to_gpu ? gpu : packed,
                       .from = to_gpu ? packed : gpu,
                       .bytes = bytes,
                       .rows = rows,
                       .to_stride = to_gpu ? stride : bytes,
                       .from_stride = to_gpu ? bytes : stride};
}

/* ---- Staging buffers ---- */

typedef struct {
    covey_device device;
    void *data;
} pinned_block;

static void pinned_release(void *arg)
{
    pinned_block *block = arg;
    gpu_pinned_free(block->device, block->data);
    free(block);
}

/* Without the lock. */
static covey_status pinned_make(covey_transport *transport, covey_device device, uint64_t bytes,
                                covey_buffer **buffer)
{
    pinned_block *block = malloc(sizeof *block);
    if (!block)
        return fail_no_memory();
    block->device = device;
    covey_status status = covey_cuda_host_alloc(device, bytes, &block->data);
    if (status != COVEY_OK) {
        free(block);
        return fail(status, "cannot stage GPU memory: %s", covey_error());
    }
    status = covey_buffer_register(
        transport, block->data, bytes,
        COVEY_OPTIONS(covey_buffer_options, .release = pinned_release, .release_arg = block),
        buffer);
    if (status != COVEY_OK)
        pinned_release(block);
    return status;
}

/* On the setup thread, which drops the lock. The buffer lasts as long as the connection. */
static covey_status pinned_make_for(peer *remote, covey_device device, uint64_t bytes,
                                    covey_buffer **kept)
{
    assert_on_setup(remote->transport);
    covey_transport *transport = remote->transport;
    covey_buffer *buffer = NULL;
    transport_unlock(transport);
    covey_status status = pinned_make(transport, device, bytes, &buffer);
    transport_lock(transport);
    if (!peer_is_lost(remote))
        *kept = buffer;
    else if (buffer && !transport->closing)
        exportable_close(&buffer->base);
    return peer_is_lost(remote) ? kept_raise(&remote->dependency.closed) : status;
}

covey_status remote_staging_make(peer *asker, covey_device device, uint64_t bytes, uint64_t *id)
{
    if (bytes > MOST_STAGING_BYTES || device <= COVEY_HOST)
        return fail(COVEY_INVALID, "that is no request for a staging buffer");
    covey_buffer **buffer = &asker->requests->remote_staging;
    covey_status status = *buffer ? COVEY_OK : pinned_make_for(asker, device, bytes, buffer);
    if (*buffer)
        *id = (*buffer)->base.handle.id;
    return status;
}

static void make_on_setup(work_item *work)
{
    staging *area = CONTAINER_OF(work, staging, maker);
    covey_transport *transport = area->remote->transport;
    transport_lock(transport);
    kept_catch(&area->refusal, pinned_make_for(area->remote, area->device, transport->staging_bytes,
                                               &area->buffer));
    area->making = false;
    step_schedule(transport, &area->pump);
    peer_unhold(area->remote);
    transport_unlock(transport);
}

static void on_remote_staging(peer_request *request, const kept_error *fault, uint64_t id)
{
    staging *area = CONTAINER_OF(request, staging, request);
    area->remote_staging = id;
    kept_catch(&area->refusal, kept_raise(fault));
    step_schedule(area->remote->transport, &area->pump);
}

static covey_status buffers_ready(staging *area, const transfer_path *path)
{
    covey_transport *transport = area->remote->transport;
    bool needs_local = path->all.local_device != COVEY_HOST && !area->buffer;
    bool needs_remote = path->all.remote_device != COVEY_HOST && !area->remote_staging;
    if (needs_local || needs_remote)
        COVEY_TRY(kept_raise(&area->refusal));
    if (needs_local && !area->making) {
        area->making = true;
        area->device = path->all.local_device;
        peer_hold(area->remote);
        work_post(&transport->setup, &area->maker, make_on_setup);
    }
    if (needs_remote && !area->request.number) {
        wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
        what.kind = REQUEST_KIND(STAGING);
        what.device = path->all.remote_device;
        what.operand = transport->staging_bytes;
        COVEY_TRY(request_send(area->remote, &area->request, &what));
    }
    return needs_local || needs_remote ? COVEY_PENDING : COVEY_OK;
}

void staging_close(peer *remote)
{
    if (remote->requests->remote_staging)
        exportable_close(&remote->requests->remote_staging->base);
    remote->requests->remote_staging = NULL;
    if (remote->staging && remote->staging->buffer) {
        exportable_close(&remote->staging->buffer->base);
        remote->staging->buffer = NULL;
    }
}

void staging_free(staging *area)
{
    if (area)
        kept_clear(&area->refusal);
    free(area);
}

/* ---- A slot's hops ---- */

static void on_copied(gpu_task *copy, covey_status status)
{
    staging_slot *slot = CONTAINER_OF(copy, staging_slot, copy);
    covey_transport *transport = slot->area->remote->transport;
    transport_lock(transport);
    slot->copying = false;
    exportable_unhold(slot->in_use);
    peer_transfer_resume(slot->peer_transfer, status);
    step_schedule(transport, &slot->step);
    transport_unlock(transport);
}

static covey_status hop_local(staging_slot *slot)
{
    const transfer_path *path = slot->peer_transfer->path;
    covey_buffer *buffer = slot->area->buffer;
    if (path->all.local_device == COVEY_HOST || !slot->bytes)
        return COVEY_OK;
    char *packed = (char *)buffer->memory.data + slot->at;
    for (size_t i = 0; i < slot->count; i++) {
        const covey_piece *next = &slot->pieces[i];
        slot->copies[i] = staged_piece(next->local, next->local_stride, packed, next->bytes,
                                       next->rows, !path->writes);
        packed += next->bytes * next->rows;
    }
    slot->copy = (gpu_task){.kind = GPU_COPY,
                            .device = path->all.local_device,
                            .pieces = slot->copies,
                            .count = slot->count,
                            .done = on_copied};
    COVEY_TRY(gpu_queue_submit(path->remote->transport->gpu, &slot->copy));
    slot->copying = true;
    slot->in_use = &buffer->base;
    buffer->base.holds++;
    return COVEY_OK;
}

/* What the middle hop moves for one piece, which is packed at `at` at each end that is staged. */
static void range_describe(const staging_slot *slot, const covey_piece *from, uint64_t at,
                           covey_range *range, covey_handle *handle, covey_stride *stride)
{
    const transfer_path *path = slot->peer_transfer->path;
    const plan_peer *owner =
        &path->plan->peers
             .items[slot->peer_transfer - slot->peer_transfer->transfer->peer_transfers];
    const plan_remote *named = &((const path_remote *)from->remote)->named;
    covey_buffer *local = from->region;
    *handle = (covey_handle){.owner = owner->id,
                             .port = owner->address.port,
                             .access = COVEY_READ | COVEY_WRITE,
                             .id = named->id,
                             .generation = named->generation,
                             .bytes = named->reach};
    memcpy(handle->host, owner->address.host, sizeof handle->host);
    *stride = (covey_stride){from->rows, from->local_stride, from->remote_stride};
    *range = (covey_range){
        {local, (uintptr_t)from->local - (uintptr_t)local->memory.data, from->bytes, 0},
        handle,
        from->offset,
        stride,
        1};
    if (path->all.local_device != COVEY_HOST) {
        range->local = (covey_view){slot->area->buffer, at, from->bytes, 0};
        stride->local = from->bytes;
    }
    if (path->all.remote_device != COVEY_HOST) {
        handle->id = slot->area->remote_staging;
        handle->generation = BUFFER_GENERATION;
        handle->bytes = path->remote->transport->staging_bytes;
        range->offset = at;
        stride->remote = from->bytes;
    }
}

static covey_status across_plan(const staging_slot *slot, covey_plan **plan)
{
    const transfer_path *path = slot->peer_transfer->path;
    size_t count = slot->count;
    covey_range *ranges =
        malloc(count * (sizeof *ranges + sizeof(covey_handle) + sizeof(covey_stride)));
    if (!ranges)
        return fail_no_memory();
    covey_handle *handles = (covey_handle *)&ranges[count];
    covey_stride *strides = (covey_stride *)&handles[count];
    uint64_t at = slot->at;
    for (size_t i = 0; i < count; i++) {
        covey_piece from = slot->pieces[i];
        range_describe(slot, &from, at, &ranges[i], &handles[i], &strides[i]);
        at += from.bytes * from.rows;
    }
    covey_status status =
        plan_make(path->remote->transport, path->plan->access, ranges, count, plan);
    free(ranges);
    return status;
}

static covey_status hop_across(staging_slot *slot)
{
    covey_plan *plan;
    COVEY_TRY(across_plan(slot, &plan));
    covey_status status =
        transfer_create(plan, slot->peer_transfer->transfer->required, &slot->across);
    if (status == COVEY_OK) {
        slot->across->parent = &slot->step;
        transfer_begin(slot->across, COVEY_FOREVER);
    }
    plan_release(plan);
    return status;
}

static void across_collect(staging_slot *slot)
{
    struct transfer *across = slot->across;
    if (across->peer_transfers[0].backend)
        slot->peer_transfer->backend = across->peer_transfers[0].backend;
    slot->needs_barrier = across->op.result.status != COVEY_OK;
    peer_transfer_resume(slot->peer_transfer, kept_raise(&across->op.result));
    slot->across = NULL;
    covey_future_release(&across->op.future);
}

static void on_answer(peer_request *request, const kept_error *fault, uint64_t value)
{
    (void)value;
    staging_slot *slot = CONTAINER_OF(request, staging_slot, request);
    if (slot->peer_transfer)
        peer_transfer_resume(slot->peer_transfer, kept_raise(fault));
    step_schedule(slot->area->remote->transport, &slot->step);
}

static covey_status hop_remote(staging_slot *slot)
{
    const transfer_path *path = slot->peer_transfer->path;
    if (path->all.remote_device == COVEY_HOST)
        return COVEY_OK;
    size_t count = slot->count;
    uint64_t(*words)[REQUEST_PIECE_WORDS] = malloc(count * sizeof *words);
    if (!words)
        return fail_no_memory();
    for (size_t i = 0; i < count; i++) {
        covey_piece from = slot->pieces[i];
        const plan_remote *named = &((const path_remote *)from.remote)->named;
        uint64_t row[] = {named->id,  named->generation, from.offset,
                          from.bytes, from.rows,         from.remote_stride};
        memcpy(words[i], row, sizeof row);
    }
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.kind = path->writes ? REQUEST_KIND(SCATTER) : REQUEST_KIND(GATHER);
    what.device = path->all.remote_device;
    what.operand = slot->at;
    what.pieces = words[0];
    what.n_pieces = count * REQUEST_PIECE_WORDS;
    covey_status status = request_send(path->remote, &slot->request, &what);
    free(words);
    return status;
}

static void slot_detach(staging_slot *slot)
{
    list_remove(&slot->node);
    peer_transfer_wake(slot->peer_transfer);
    slot->peer_transfer = NULL;
}

static bool slot_is_waiting(const staging_slot *slot)
{
    return slot->copying || slot->across || slot->request.number;
}

static void slot_advance(staging_slot *slot)
{
    static covey_status (*const hops[])(staging_slot *) = {hop_local, hop_across, hop_remote};
    struct peer_transfer *peer_transfer = slot->peer_transfer;
    while (slot->hops_done < HOP_END && peer_transfer->result.status == COVEY_OK &&
           !slot_is_waiting(slot)) {
        unsigned next = slot->hops_done++;
        covey_status status = kept_raise(&peer_transfer->path->broken);
        peer_transfer_resume(
            peer_transfer,
            status != COVEY_OK
                ? status
                : hops[peer_transfer->path->writes ? next : HOP_REMOTE - next](slot));
    }
    if (slot_is_waiting(slot))
        return;
    if (peer_transfer->result.status == COVEY_OK)
        peer_transfer->bytes_done += slot->bytes;
    slot_detach(slot);
}

static void slot_step(step *work)
{
    staging_slot *slot = CONTAINER_OF(work, staging_slot, step);
    peer *remote = slot->area->remote;
    if (slot->across && slot->across->op.ended)
        across_collect(slot);
    if (slot->peer_transfer)
        slot_advance(slot);
    /*
     * The middle hop failed, so its bytes may still land in the peer's stretch. Keep the slot until
     * a FLUSH of host memory is answered. That does nothing, but the peer serves it on its setup
     * thread, after it has closed the failed lanes.
     */
    if (slot->needs_barrier) {
        wire_request barrier = WIRE__TRANSPORT_REQUEST__INIT;
        slot->needs_barrier = false;
        (void)request_send(remote, &slot->request, &barrier);
    }
    if (slot->peer_transfer || slot_is_waiting(slot) || !slot->used)
        return;
    slot->used = false;
    step_schedule(remote->transport, &slot->area->pump);
    peer_unhold(remote);
}

/* ---- Giving out slots ---- */

static void slot_fill(staging_slot *slot, struct peer_transfer *peer_transfer)
{
    covey_transport *transport = slot->area->remote->transport;
    covey_link_limits limits = {.batch_bytes = transport->staging_bytes / SLOTS,
                                .batch_pieces = SLOT_PIECES,
                                .batch_rows = UINT64_MAX};
    slot->at = (uint64_t)(slot - slot->area->slots) * limits.batch_bytes;
    slot->count = pieces_take(peer_transfer, &limits, slot->pieces, &slot->bytes);
    if (!slot->count) {
        /* A transfer of no bytes still sends a piece, so that a stale handle fails. */
        covey_buffer *local = peer_transfer->path->segment->locals.items[0];
        slot->pieces[slot->count++] = (covey_piece){.local = local->memory.data,
                                                    .region = local,
                                                    .remote = peer_transfer->path->remotes,
                                                    .rows = 1};
    }
    slot->used = true;
    slot->peer_transfer = peer_transfer;
    slot->hops_done = 0;
    list_append(&peer_transfer->in_flight, &slot->node);
    peer_hold(slot->area->remote);
    step_schedule(transport, &slot->step);
}

static void staging_pump(step *work)
{
    staging *area = CONTAINER_OF(work, staging, pump);
    for (staging_slot *slot = area->slots;
         slot < area->slots + SLOTS && !list_empty(&area->waiting);) {
        if (slot->used) {
            slot++;
            continue;
        }
        struct peer_transfer *peer_transfer =
            CONTAINER_OF(area->waiting.next, struct peer_transfer, queued);
        covey_status status = peer_transfer->result.status;
        if (status == COVEY_OK)
            status = kept_raise(&peer_transfer->path->broken);
        if (status == COVEY_OK)
            status = buffers_ready(area, peer_transfer->path);
        if (status == COVEY_PENDING)
            return;
        list_remove(&peer_transfer->queued);
        if (status != COVEY_OK) {
            peer_transfer_resume(peer_transfer, status);
            continue;
        }
        slot_fill(slot, peer_transfer);
        if (peer_transfer->cursor.item < peer_transfer->cursor.items)
            list_append(&area->waiting, &peer_transfer->queued);
    }
    if (list_empty(&area->waiting))
        kept_clear(&area->refusal);
}

covey_status staging_start(struct peer_transfer *peer_transfer)
{
    peer *remote = peer_transfer->path->remote;
    staging *area = remote->staging;
    if (!area) {
        if (!(area = remote->staging = calloc(1, sizeof *area)))
            return fail_no_memory();
        area->remote = remote;
        area->request.answered = on_remote_staging;
        step_init(&area->pump, staging_pump);
        list_init(&area->waiting);
        for (staging_slot *slot = area->slots; slot < area->slots + SLOTS; slot++) {
            slot->area = area;
            slot->request.answered = on_answer;
            step_init(&slot->step, slot_step);
        }
    }
    list_append(&area->waiting, &peer_transfer->queued);
    step_schedule(remote->transport, &area->pump);
    return COVEY_OK;
}

void staging_abort(struct peer_transfer *peer_transfer)
{
    LIST_FOR_EACH (node, &peer_transfer->in_flight) {
        staging_slot *slot = CONTAINER_OF(node, staging_slot, node);
        if (slot->across && !slot->across->op.ended)
            transfer_abort(&slot->across->op, COVEY_CANCELLED);
        else if (slot->request.number)
            slot_detach(slot);
    }
}

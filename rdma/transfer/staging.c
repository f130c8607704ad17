#include "rdma/transfer/staging.h"

#include "rdma/link/backends.h"
#include "rdma/transfer/batch.h"

#include <stdlib.h>
#include <string.h>

#define SLOTS 8
#define SLOT_PIECES 512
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
    part *share; /* NULL once it has ended without waiting for the peer's answer */
    list_node node;
    step step;
    unsigned hops_done;
    bool copying, tainted; /* a GPU job is out; late bytes may yet land in the peer's stretch */
    transfer *across;
    request asked;
    gpu_job copy;
    lendable *kept; /* the staging buffer, while the GPU job is out */
    uint64_t at, bytes;
    size_t count;
    covey_piece pieces[SLOT_PIECES];
    gpu_piece copies[SLOT_PIECES];
} slot;

typedef struct staging {
    peer *remote;
    step pump;
    list_node waiting;
    covey_buffer *buffer;
    uint64_t landing; /* the id of the peer's buffer */
    bool making;
    covey_device device; /* for which the buffer is being made */
    work_item maker;
    request asked;
    kept_error refusal; /* for the parts that wait now */
    slot slots[SLOTS];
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
    covey_status status = gpu_pinned_alloc(device, bytes, &block->data);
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
    covey_transport *transport = remote->transport;
    covey_buffer *buffer = NULL;
    kept_error refusal = {0};
    transport_unlock(transport);
    kept_catch(&refusal, pinned_make(transport, device, bytes, &buffer));
    transport_lock(transport);
    if (!peer_is_lost(remote))
        *kept = buffer;
    else if (buffer && !transport->closing)
        lendable_close(&buffer->base);
    covey_status status = kept_raise(peer_is_lost(remote) ? &remote->anchor.closed : &refusal);
    kept_clear(&refusal);
    return status;
}

covey_status landing_make(peer *asker, covey_device device, uint64_t bytes, uint64_t *id)
{
    if (bytes > MOST_STAGING_BYTES || device <= COVEY_HOST)
        return fail(COVEY_INVALID, "that is no request for a staging buffer");
    covey_status status =
        asker->landing ? COVEY_OK : pinned_make_for(asker, device, bytes, &asker->landing);
    if (asker->landing)
        *id = asker->landing->base.handle.id;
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

static void on_landing(request *asked, const kept_error *fault, uint64_t id)
{
    staging *area = CONTAINER_OF(asked, staging, asked);
    area->landing = id;
    kept_catch(&area->refusal, kept_raise(fault));
    step_schedule(area->remote->transport, &area->pump);
}

static covey_status buffers_ready(staging *area, const route *way)
{
    covey_transport *transport = area->remote->transport;
    bool needs_local = way->all.local_device != COVEY_HOST && !area->buffer;
    bool needs_remote = way->all.remote_device != COVEY_HOST && !area->landing;
    if (needs_local || needs_remote)
        COVEY_TRY(kept_raise(&area->refusal));
    if (needs_local && !area->making) {
        area->making = true;
        area->device = way->all.local_device;
        peer_hold(area->remote);
        work_post(&transport->setup, &area->maker, make_on_setup);
    }
    if (needs_remote && !area->asked.number) {
        wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
        what.kind = REQUEST_KIND(STAGING);
        what.device = way->all.remote_device;
        what.operand = transport->staging_bytes;
        COVEY_TRY(request_send(area->remote, &area->asked, &what));
    }
    return needs_local || needs_remote ? COVEY_PENDING : COVEY_OK;
}

void staging_close(peer *remote)
{
    if (remote->landing)
        lendable_close(&remote->landing->base);
    remote->landing = NULL;
    if (remote->staging && remote->staging->buffer) {
        lendable_close(&remote->staging->buffer->base);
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

static void on_copied(gpu_job *copy, covey_status status)
{
    slot *place = CONTAINER_OF(copy, slot, copy);
    covey_transport *transport = place->area->remote->transport;
    transport_lock(transport);
    place->copying = false;
    lendable_unbusy(place->kept);
    part_fail(place->share, status);
    step_schedule(transport, &place->step);
    transport_unlock(transport);
}

static covey_status hop_local(slot *place)
{
    const route *way = place->share->way;
    covey_buffer *buffer = place->area->buffer;
    if (way->all.local_device == COVEY_HOST || !place->count)
        return COVEY_OK;
    char *packed = (char *)buffer->memory.data + place->at;
    for (size_t i = 0; i < place->count; i++) {
        const covey_piece *next = &place->pieces[i];
        place->copies[i] = staged_piece(next->local, next->local_stride, packed, next->bytes,
                                        next->rows, !way->writes);
        packed += next->bytes * next->rows;
    }
    place->copy = (gpu_job){.kind = GPU_COPY,
                            .device = way->all.local_device,
                            .pieces = place->copies,
                            .count = place->count,
                            .done = on_copied};
    COVEY_TRY(gpu_queue_submit(way->remote->transport->gpu, &place->copy));
    place->copying = true;
    place->kept = &buffer->base;
    buffer->base.busy++;
    return COVEY_OK;
}

/* What the middle hop moves for one piece, which is packed at `at` at each end that is staged. */
static void range_describe(const slot *place, const covey_piece *from, uint64_t at,
                           covey_range *range, covey_handle *handle, covey_stride *stride)
{
    const route *way = place->share->way;
    const plan_peer *owner =
        PLAN_ITEM(way->plan->peers, plan_peer, place->share - place->share->run->parts);
    const plan_remote *named = &((const route_remote *)from->remote)->named;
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
    if (way->all.local_device != COVEY_HOST) {
        range->local = (covey_view){place->area->buffer, at, from->bytes, 0};
        stride->local = from->bytes;
    }
    if (way->all.remote_device != COVEY_HOST) {
        handle->id = place->area->landing;
        handle->generation = BUFFER_GENERATION;
        handle->bytes = way->remote->transport->staging_bytes;
        range->offset = at;
        stride->remote = from->bytes;
    }
}

/* A transfer of no bytes still asks the owner whether its first handle is good. */
static covey_piece empty_piece(const route *way)
{
    covey_buffer *local = *PLAN_ITEM(way->leg->locals, covey_buffer *, 0);
    return (covey_piece){
        .local = local->memory.data, .region = local, .remote = (void *)way->remotes, .rows = 1};
}

static covey_status across_plan(const slot *place, covey_plan **plan)
{
    const route *way = place->share->way;
    size_t count = place->count ? place->count : 1;
    covey_range *ranges =
        malloc(count * (sizeof *ranges + sizeof(covey_handle) + sizeof(covey_stride)));
    if (!ranges)
        return fail_no_memory();
    covey_handle *handles = (covey_handle *)&ranges[count];
    covey_stride *strides = (covey_stride *)&handles[count];
    uint64_t at = place->at;
    for (size_t i = 0; i < count; i++) {
        covey_piece from = place->count ? place->pieces[i] : empty_piece(way);
        range_describe(place, &from, at, &ranges[i], &handles[i], &strides[i]);
        at += from.bytes * from.rows;
    }
    covey_status status = plan_make(way->remote->transport, way->plan->access, ranges, count, plan);
    free(ranges);
    return status;
}

static covey_status hop_across(slot *place)
{
    covey_plan *plan;
    COVEY_TRY(across_plan(place, &plan));
    covey_status status = transfer_create(plan, place->share->run->required, &place->across);
    if (status == COVEY_OK) {
        place->across->parent = &place->step;
        transfer_begin(place->across, COVEY_FOREVER);
    }
    plan_release(plan);
    return status;
}

static void across_collect(slot *place)
{
    transfer *across = place->across;
    if (across->parts[0].backend)
        place->share->backend = across->parts[0].backend;
    place->tainted = across->op.result.status != COVEY_OK;
    part_fail(place->share, kept_raise(&across->op.result));
    place->across = NULL;
    covey_future_release(&across->op.future);
}

static void on_answer(request *asked, const kept_error *fault, uint64_t value)
{
    (void)value;
    slot *place = CONTAINER_OF(asked, slot, asked);
    if (place->share)
        part_fail(place->share, kept_raise(fault));
    step_schedule(place->area->remote->transport, &place->step);
}

static covey_status hop_remote(slot *place)
{
    const route *way = place->share->way;
    if (way->all.remote_device == COVEY_HOST)
        return COVEY_OK;
    size_t count = place->count ? place->count : 1;
    uint64_t(*words)[REQUEST_PIECE_WORDS] = malloc(count * sizeof *words);
    if (!words)
        return fail_no_memory();
    for (size_t i = 0; i < count; i++) {
        covey_piece from = place->count ? place->pieces[i] : empty_piece(way);
        const plan_remote *named = &((const route_remote *)from.remote)->named;
        uint64_t row[] = {named->id,  named->generation, from.offset,
                          from.bytes, from.rows,         from.remote_stride};
        memcpy(words[i], row, sizeof row);
    }
    wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
    what.kind = way->writes ? REQUEST_KIND(SCATTER) : REQUEST_KIND(GATHER);
    what.device = way->all.remote_device;
    what.operand = place->at;
    what.pieces = words[0];
    what.n_pieces = count * REQUEST_PIECE_WORDS;
    covey_status status = request_send(way->remote, &place->asked, &what);
    free(words);
    return status;
}

static void slot_detach(slot *place)
{
    list_remove(&place->node);
    part_wake(place->share);
    place->share = NULL;
}

static bool slot_is_waiting(const slot *place)
{
    return place->copying || place->across || place->asked.number;
}

static void slot_advance(slot *place)
{
    static covey_status (*const hops[])(slot *) = {hop_local, hop_across, hop_remote};
    part *share = place->share;
    while (place->hops_done < HOP_END && share->result.status == COVEY_OK &&
           !slot_is_waiting(place)) {
        unsigned next = place->hops_done++;
        covey_status status = kept_raise(&share->way->broken);
        part_fail(share, status != COVEY_OK
                             ? status
                             : hops[share->way->writes ? next : HOP_REMOTE - next](place));
    }
    if (slot_is_waiting(place))
        return;
    if (share->result.status == COVEY_OK)
        share->bytes_done += place->bytes;
    slot_detach(place);
}

static void slot_step(step *work)
{
    slot *place = CONTAINER_OF(work, slot, step);
    peer *remote = place->area->remote;
    if (place->across && place->across->op.ended)
        across_collect(place);
    if (place->share)
        slot_advance(place);
    /* The answer comes from the peer's setup thread, so it has closed the failed lanes by then. */
    if (place->tainted) {
        wire_request barrier = WIRE__TRANSPORT_REQUEST__INIT;
        place->tainted = false;
        (void)request_send(remote, &place->asked, &barrier);
    }
    if (place->share || slot_is_waiting(place) || !place->used)
        return;
    place->used = false;
    step_schedule(remote->transport, &place->area->pump);
    peer_unhold(remote);
}

/* ---- Giving out slots ---- */

static void slot_fill(slot *place, part *share)
{
    covey_transport *transport = place->area->remote->transport;
    covey_link_limits limits = {.batch_bytes = transport->staging_bytes / SLOTS,
                                .batch_pieces = SLOT_PIECES,
                                .batch_rows = UINT64_MAX};
    place->at = (uint64_t)(place - place->area->slots) * limits.batch_bytes;
    place->count = part_cut(share, &limits, place->pieces, &place->bytes);
    place->used = true;
    place->share = share;
    place->hops_done = 0;
    list_append(&share->in_flight, &place->node);
    peer_hold(place->area->remote);
    step_schedule(transport, &place->step);
}

static void staging_pump(step *work)
{
    staging *area = CONTAINER_OF(work, staging, pump);
    for (slot *place = area->slots; place < area->slots + SLOTS && !list_empty(&area->waiting);) {
        if (place->used) {
            place++;
            continue;
        }
        part *share = CONTAINER_OF(area->waiting.next, part, queued);
        covey_status status = share->result.status;
        if (status == COVEY_OK)
            status = kept_raise(&share->way->broken);
        if (status == COVEY_OK)
            status = buffers_ready(area, share->way);
        if (status == COVEY_PENDING)
            return;
        list_remove(&share->queued);
        if (status != COVEY_OK) {
            part_fail(share, status);
            continue;
        }
        slot_fill(place, share);
        if (share->cursor.item < share->cursor.items)
            list_append(&area->waiting, &share->queued);
    }
    if (list_empty(&area->waiting))
        kept_clear(&area->refusal);
}

covey_status stage_start(part *share)
{
    peer *remote = share->way->remote;
    staging *area = remote->staging;
    if (!area) {
        if (!(area = remote->staging = calloc(1, sizeof *area)))
            return fail_no_memory();
        area->remote = remote;
        area->asked.answered = on_landing;
        step_init(&area->pump, staging_pump);
        list_init(&area->waiting);
        for (slot *place = area->slots; place < area->slots + SLOTS; place++) {
            place->area = area;
            place->asked.answered = on_answer;
            step_init(&place->step, slot_step);
        }
    }
    list_append(&area->waiting, &share->queued);
    step_schedule(remote->transport, &area->pump);
    return COVEY_OK;
}

void stage_abort(part *share)
{
    LIST_FOR_EACH (node, &share->in_flight) {
        slot *place = CONTAINER_OF(node, slot, node);
        if (place->across && !place->across->op.ended)
            transfer_abort(&place->across->op, COVEY_CANCELLED);
        else if (place->asked.number)
            slot_detach(place);
    }
}

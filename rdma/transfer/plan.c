#include "rdma/transfer/plan.h"

#include "rdma/transfer/path.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/*
 * The index of `key` in an array of `count` items; `count` if it is new, and the caller appends it.
 * Item 0 is recognized by `is_first` and not by the table, so a plan of one range allocates no
 * table.
 */
static covey_status index_find(id_map *indices, uint64_t key, bool is_first, size_t count,
                               uint32_t *index)
{
    *index = is_first || !count ? 0 : (uint32_t)(uintptr_t)map_get(indices, key);
    if (is_first || *index || !count)
        return COVEY_OK;
    *index = (uint32_t)count;
    return map_put(indices, key, (void *)count); /* NOLINT(performance-no-int-to-ptr) */
}

static covey_status segment_find(covey_plan *plan, const covey_handle *remote,
                                 covey_device local_device, uint32_t *found)
{
    uint32_t number;
    bool is_first = plan->peers.count && plan->peers.items[0].id == remote->owner;
    COVEY_TRY(index_find(&plan->peer_numbers, remote->owner, is_first, plan->peers.count, &number));
    if (number == plan->peers.count) {
        plan_peer added = {remote->owner, {.port = (uint16_t)remote->port}, NO_SEGMENT};
        memcpy(added.address.host, remote->host, sizeof remote->host);
        COVEY_TRY(ARRAY_ADD(&plan->peers, added));
    }
    plan_peer *owner = &plan->peers.items[number];
    for (*found = owner->first_segment; *found != NO_SEGMENT;
         *found = plan->segments.items[*found].next) {
        const plan_segment *segment = &plan->segments.items[*found];
        if (segment->local_device == local_device && segment->remote_device == remote->device)
            return COVEY_OK;
    }
    plan_segment added = {.next = owner->first_segment,
                          .local_device = local_device,
                          .remote_device = remote->device};
    COVEY_TRY(ARRAY_ADD(&plan->segments, added));
    *found = owner->first_segment = (uint32_t)plan->segments.count - 1;
    return COVEY_OK;
}

/* Adds both buffers to the segment if they are new, and stores their indices in `piece`. */
static covey_status ends_enter(plan_segment *segment, covey_buffer *local,
                               const covey_handle *remote, uint64_t reach, plan_piece *piece)
{
    if (local) {
        bool is_first = segment->locals.count && segment->locals.items[0] == local;
        COVEY_TRY(index_find(&segment->local_numbers, (uintptr_t)local, is_first,
                             segment->locals.count, &piece->local));
        if (piece->local == segment->locals.count) {
            COVEY_TRY(ARRAY_ADD(&segment->locals, local));
            local->base.owned.references++;
        }
    }
    const plan_remote *first = segment->remotes.items;
    bool is_first = segment->remotes.count && first->id == remote->id &&
                    first->generation == remote->generation;
    uint64_t key = remote->generation == BUFFER_GENERATION ? remote->id : ~remote->generation;
    COVEY_TRY(index_find(&segment->remote_numbers, key, is_first, segment->remotes.count,
                         &piece->remote));
    if (piece->remote == segment->remotes.count)
        return ARRAY_ADD(&segment->remotes, (plan_remote){remote->id, remote->generation, reach});
    plan_remote *entry = &segment->remotes.items[piece->remote];
    if (entry->id != remote->id)
        return fail(COVEY_STALE, "two handles name one grant on different buffers");
    if (reach > entry->reach)
        entry->reach = reach;
    return COVEY_OK;
}

static covey_status ends_check(const covey_plan *plan, covey_view local, const covey_handle *remote)
{
    if (!remote || !remote->owner || !remote->id)
        return fail(COVEY_INVALID, "the handle is NULL or empty");
    if (plan->access & ~remote->access)
        return fail(COVEY_DENIED, "the peer's buffer may not be %s",
                    plan->access & ~remote->access & COVEY_WRITE ? "written" : "read");
    if (plan->access == (COVEY_READ | COVEY_WRITE))
        return COVEY_OK;
    if (!local.buffer)
        return fail(COVEY_INVALID, "the view has no buffer");
    if (local.buffer->base.transport != plan->transport)
        return fail(COVEY_INVALID, "the view's buffer belongs to another transport");
    covey_access needed = plan->access == COVEY_WRITE ? COVEY_READ : COVEY_WRITE;
    if (local.access && !(local.access & needed))
        return fail(COVEY_DENIED, "the view may not be %s",
                    needed == COVEY_WRITE ? "written" : "read");
    if (needed == COVEY_WRITE && local.buffer->read_only)
        return fail(COVEY_DENIED, "the view's memory is read-only");
    return COVEY_OK;
}

static covey_status bounds_check(const char *end, uint64_t offset, uint64_t extent, uint64_t limit)
{
    if (rows_fit(offset, extent, 1, 0, limit))
        return COVEY_OK;
    return fail(COVEY_OUT_OF_BOUNDS,
                "%" PRIu64 " bytes at %" PRIu64 " lie outside the %s buffer of %" PRIu64 " bytes",
                extent, offset, end, limit);
}

/* A range, folded into as few pieces as its strides allow. */
typedef struct {
    plan_piece piece; /* the first; the stride with the highest count gives its rows */
    covey_stride outer[COVEY_MAX_DIMS];
    size_t outer_count;
    uint64_t pieces, bytes, local_extent, remote_extent;
} range_shape;

static bool extent_grow(uint64_t *extent, uint64_t count, uint64_t stride)
{
    uint64_t more;
    return !__builtin_mul_overflow(count - 1, stride, &more) &&
           !__builtin_add_overflow(*extent, more, extent);
}

static covey_status shape_measure(const covey_range *range, range_shape *shape)
{
    if (range->stride_count > COVEY_MAX_DIMS || (range->stride_count && !range->strides))
        return fail(COVEY_INVALID, "a range has up to %d strides, which must be given",
                    COVEY_MAX_DIMS);
    shape->bytes = range->local.bytes;
    for (size_t i = 0; i < range->stride_count; i++)
        if (!range->strides[i].count)
            shape->bytes = 0;
    shape->local_extent = shape->remote_extent = shape->bytes;
    for (size_t i = 0; i < range->stride_count && shape->bytes; i++) {
        const covey_stride *stride = &range->strides[i];
        if (!extent_grow(&shape->local_extent, stride->count, stride->local) ||
            !extent_grow(&shape->remote_extent, stride->count, stride->remote) ||
            __builtin_mul_overflow(shape->bytes, stride->count, &shape->bytes))
            return fail(COVEY_OUT_OF_BOUNDS, "the strides overflow 64 bits");
    }
    return COVEY_OK;
}

static void shape_fold(const covey_range *range, range_shape *shape)
{
    plan_piece *piece = &shape->piece;
    *piece = (plan_piece){.local_offset = range->local.offset,
                          .remote_offset = range->offset,
                          .bytes = range->local.bytes,
                          .rows = 1};
    shape->outer_count = 0;
    shape->pieces = shape->bytes > 0;
    for (size_t i = range->stride_count; i-- > 0 && shape->bytes;) {
        covey_stride stride = range->strides[i];
        if (stride.local == piece->bytes && stride.remote == piece->bytes) {
            piece->bytes *= stride.count;
            continue;
        }
        if (stride.count > piece->rows) {
            covey_stride shorter = {piece->rows, piece->local_stride, piece->remote_stride};
            piece->rows = stride.count;
            piece->local_stride = stride.local;
            piece->remote_stride = stride.remote;
            stride = shorter;
        }
        if (stride.count > 1)
            shape->outer[shape->outer_count++] = stride;
        shape->pieces *= stride.count;
    }
}

static covey_status shape_add(covey_plan *plan, plan_segment *segment, const range_shape *shape)
{
    for (uint64_t n = 0; n < shape->pieces; n++) {
        plan_piece piece = shape->piece;
        uint64_t rest = n;
        for (size_t i = 0; i < shape->outer_count; rest /= shape->outer[i++].count) {
            piece.local_offset += rest % shape->outer[i].count * shape->outer[i].local;
            piece.remote_offset += rest % shape->outer[i].count * shape->outer[i].remote;
        }
        COVEY_TRY(ARRAY_ADD(&segment->pieces, piece));
    }
    plan->piece_count += shape->pieces;
    segment->bytes += shape->bytes;
    return COVEY_OK;
}

static covey_status range_add(covey_plan *plan, const covey_range *range)
{
    covey_buffer *local = range->local.buffer;
    range_shape shape;
    COVEY_TRY(ends_check(plan, range->local, range->remote));
    COVEY_TRY(shape_measure(range, &shape));
    if (local)
        COVEY_TRY(
            bounds_check("local", range->local.offset, shape.local_extent, local->memory.bytes));
    COVEY_TRY(bounds_check("peer's", range->offset, shape.remote_extent, range->remote->bytes));
    shape_fold(range, &shape);
    if (shape.pieces > MOST_PIECES - plan->piece_count)
        return fail(COVEY_LIMIT, "a plan has at most %zu pieces", MOST_PIECES);
    uint32_t number;
    COVEY_TRY(
        segment_find(plan, range->remote, local ? local->memory.device : COVEY_HOST, &number));
    plan_segment *segment = &plan->segments.items[number];
    COVEY_TRY(ends_enter(segment, local, range->remote, range->offset + shape.remote_extent,
                         &shape.piece));
    if (plan->reusable) {
        plan_range added = {number, (uint32_t)segment->pieces.count, (uint32_t)shape.pieces,
                            shape.bytes};
        COVEY_TRY(ARRAY_ADD(&plan->ranges, added));
        plan->uniform &= !number && shape.pieces == 1 && shape.bytes == plan->ranges.items[0].bytes;
    }
    return shape_add(plan, segment, &shape);
}

static uint64_t pages_in(uint64_t bytes, uint64_t page_bytes, uint64_t stride, uint64_t *fewest)
{
    uint64_t pages = (bytes - page_bytes) / stride + 1;
    if (pages < *fewest)
        *fewest = pages;
    return pages;
}

static covey_status pages_add(covey_plan *plan, const covey_pages *pages)
{
    const covey_handle *remote = pages->remote;
    covey_view local = pages->local;
    COVEY_TRY(ends_check(plan, local, remote));
    plan_piece piece = {
        .local_offset = local.offset,
        .remote_offset = pages->offset,
        .bytes = pages->page_bytes,
        .local_stride = pages->local_stride ? pages->local_stride : pages->page_bytes,
        .remote_stride = pages->remote_stride ? pages->remote_stride : pages->page_bytes};
    if (!piece.bytes || piece.local_stride < piece.bytes || piece.remote_stride < piece.bytes)
        return fail(COVEY_INVALID, "pages must have a size, and must not overlap");
    COVEY_TRY(bounds_check("local", local.offset, local.bytes, local.buffer->memory.bytes));
    COVEY_TRY(bounds_check("peer's", pages->offset, piece.bytes, remote->bytes));
    if (local.bytes < piece.bytes)
        return fail(COVEY_OUT_OF_BOUNDS, "the view is smaller than a page");
    piece.rows = pages_in(local.bytes, piece.bytes, piece.local_stride, &plan->local_pages);
    (void)pages_in(remote->bytes - pages->offset, piece.bytes, piece.remote_stride,
                   &plan->remote_pages);
    uint32_t number;
    COVEY_TRY(segment_find(plan, remote, local.buffer->memory.device, &number));
    plan_segment *segment = &plan->segments.items[number];
    COVEY_TRY(ends_enter(segment, local.buffer, remote, remote->bytes, &piece));
    segment->bytes += piece.bytes;
    return ARRAY_ADD(&segment->pieces, piece);
}

static covey_status plan_build(const covey_plan *model, const void *items, size_t count,
                               covey_plan **made)
{
    if (count > MOST_PIECES)
        return fail(COVEY_LIMIT, "a plan has at most %zu ranges, not %zu", MOST_PIECES, count);
    covey_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return fail_no_memory();
    *plan = *model;
    plan->references = 1;
    plan->uniform = true;
    plan->local_pages = plan->remote_pages = UINT64_MAX;
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < count && status == COVEY_OK; i++) {
        status = plan->paged ? pages_add(plan, (const covey_pages *)items + i)
                             : range_add(plan, (const covey_range *)items + i);
        if (status != COVEY_OK && plan->reusable)
            (void)covey_fail(status, "%s %zu: %s", plan->paged ? "array" : "range", i,
                             covey_error());
    }
    map_clear(&plan->peer_numbers);
    for (size_t i = 0; i < plan->segments.count; i++) {
        map_clear(&plan->segments.items[i].local_numbers);
        map_clear(&plan->segments.items[i].remote_numbers);
    }
    if (status == COVEY_OK)
        *made = plan;
    else
        plan_release(plan);
    return status;
}

covey_status plan_make(covey_transport *transport, covey_access access, const covey_range *ranges,
                       size_t count, covey_plan **plan)
{
    return plan_build(&(covey_plan){.transport = transport, .access = access}, ranges, count, plan);
}

covey_status plan_make_like(const covey_plan *model, uint64_t local_offset, uint64_t remote_offset,
                            uint64_t bytes, covey_plan **plan)
{
    const plan_segment *segment = model->segments.items;
    const plan_peer *owner = model->peers.items;
    covey_handle remote = {.owner = owner->id,
                           .port = owner->address.port,
                           .access = model->access,
                           .id = segment->remotes.items->id,
                           .generation = segment->remotes.items->generation,
                           .bytes = remote_offset + bytes,
                           .device = segment->remote_device};
    memcpy(remote.host, owner->address.host, sizeof remote.host);
    covey_range range = {.local = {segment->locals.items[0], local_offset, bytes, 0},
                         .remote = &remote,
                         .offset = remote_offset};
    return plan_make(model->transport, model->access, &range, 1, plan);
}

void plan_release(covey_plan *plan)
{
    if (--plan->references)
        return;
    for (size_t i = 0; i < plan->segments.count; i++) {
        plan_segment *segment = &plan->segments.items[i];
        path_forget(segment);
        for (size_t j = 0; j < segment->locals.count; j++)
            resource_release(&segment->locals.items[j]->base.owned);
        free(segment->locals.items);
        free(segment->remotes.items);
        free(segment->pieces.items);
    }
    free(plan->peers.items);
    free(plan->segments.items);
    free(plan->ranges.items);
    free(plan);
}

static covey_status plan_create(covey_transport *transport, covey_access direction, bool paged,
                                const void *items, size_t count, covey_plan **plan)
{
    if (!transport || (count && !items) || !plan)
        return fail(COVEY_INVALID, "a plan needs a transport, its ranges and a place to go");
    if (direction != COVEY_READ && direction != COVEY_WRITE)
        return fail(COVEY_INVALID, "a plan's direction is COVEY_WRITE or COVEY_READ");
    covey_plan model = {
        .transport = transport, .access = direction, .reusable = true, .paged = paged};
    COVEY_TRY(plan_build(&model, items, count, plan));
    (void)transport_retain(transport);
    return COVEY_OK;
}

covey_status covey_plan_create(covey_transport *transport, covey_access direction,
                               const covey_range *ranges, size_t count, covey_plan **plan)
{
    return plan_create(transport, direction, false, ranges, count, plan);
}

covey_status covey_plan_create_paged(covey_transport *transport, covey_access direction,
                                     const covey_pages *arrays, size_t count, covey_plan **plan)
{
    return plan_create(transport, direction, true, arrays, count, plan);
}

void covey_plan_destroy(covey_plan *plan)
{
    if (!plan || loop_is_inherited(plan->transport->loop))
        return;
    covey_transport *transport = plan->transport;
    transport_lock(transport);
    plan_release(plan);
    transport_unlock(transport);
    transport_release(transport);
}

size_t covey_plan_peer_count(const covey_plan *plan)
{
    return plan ? plan->peers.count : 0;
}

covey_peer covey_plan_peer(const covey_plan *plan, size_t index)
{
    return index < covey_plan_peer_count(plan) ? plan->peers.items[index].id : 0;
}

#include "rdma/transfer/plan.h"

#include "rdma/transfer/path.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A new, zeroed item at the end; NULL if memory has run out. */
static void *list_grow(plan_list *list, size_t item_size)
{
    if (list->count == list->capacity) {
        size_t capacity = list->capacity * 2 + 1;
        void *grown = realloc(list->items, capacity * item_size);
        if (!grown)
            return NULL;
        list->items = grown;
        list->capacity = capacity;
    }
    return memset((char *)list->items + list->count++ * item_size, 0, item_size);
}

/* The item with `key`, added if it is new. The first needs no table, and is known by `is_first`. */
static covey_status list_intern(plan_list *list, size_t item_size, id_map *numbers, uint64_t key,
                                bool is_first, uint32_t *number)
{
    *number = is_first ? 0 : (uint32_t)(uintptr_t)map_get(numbers, key);
    if (is_first || *number)
        return COVEY_OK;
    *number = (uint32_t)list->count;
    if (*number)
        COVEY_TRY(map_put(numbers, key, (void *)(uintptr_t)*number)); /* NOLINT(*-no-int-to-ptr) */
    return list_grow(list, item_size) ? COVEY_OK : fail_no_memory();
}

static covey_status segment_find(covey_plan *plan, const covey_handle *remote,
                                 covey_device local_device, uint32_t *found)
{
    uint32_t number;
    bool is_first = plan->peers.count && PLAN_ITEM(plan->peers, plan_peer, 0)->id == remote->owner;
    COVEY_TRY(list_intern(&plan->peers, sizeof(plan_peer), &plan->peer_numbers, remote->owner,
                          is_first, &number));
    plan_peer *owner = PLAN_ITEM(plan->peers, plan_peer, number);
    if (!owner->id) {
        *owner = (plan_peer){remote->owner, {.port = (uint16_t)remote->port}, NO_SEGMENT};
        memcpy(owner->address.host, remote->host, sizeof remote->host);
    }
    for (*found = owner->first_segment; *found != NO_SEGMENT;
         *found = plan_segment_at(plan, *found)->next) {
        const plan_segment *segment = plan_segment_at(plan, *found);
        if (segment->local_device == local_device && segment->remote_device == remote->device)
            return COVEY_OK;
    }
    plan_segment *segment = list_grow(&plan->segments, sizeof *segment);
    if (!segment)
        return fail_no_memory();
    segment->next = owner->first_segment;
    segment->local_device = local_device;
    segment->remote_device = remote->device;
    *found = owner->first_segment = (uint32_t)plan->segments.count - 1;
    return COVEY_OK;
}

/* Enters both ends in the segment, and numbers them in `piece`. */
static covey_status ends_enter(plan_segment *segment, covey_buffer *local,
                               const covey_handle *remote, uint64_t reach, plan_piece *piece)
{
    if (local) {
        bool is_first =
            segment->locals.count && *PLAN_ITEM(segment->locals, covey_buffer *, 0) == local;
        COVEY_TRY(list_intern(&segment->locals, sizeof(covey_buffer *), &segment->local_numbers,
                              (uintptr_t)local, is_first, &piece->local));
        covey_buffer **entry = PLAN_ITEM(segment->locals, covey_buffer *, piece->local);
        if (!*entry)
            buffer_retain(local);
        *entry = local;
    }
    const plan_remote *first = segment->remotes.items;
    bool is_first = first && first->id == remote->id && first->generation == remote->generation;
    uint64_t key = remote->generation == BUFFER_GENERATION ? remote->id : ~remote->generation;
    COVEY_TRY(list_intern(&segment->remotes, sizeof *first, &segment->remote_numbers, key, is_first,
                          &piece->remote));
    plan_remote *entry = PLAN_ITEM(segment->remotes, plan_remote, piece->remote);
    if (entry->id && entry->id != remote->id)
        return fail(COVEY_STALE, "two handles name one grant on different buffers");
    *entry =
        (plan_remote){remote->id, remote->generation, reach > entry->reach ? reach : entry->reach};
    return COVEY_OK;
}

static covey_status piece_add(covey_plan *plan, plan_segment *segment, const plan_piece *piece)
{
    plan_piece *added = list_grow(&segment->pieces, sizeof *added);
    if (!added)
        return fail_no_memory();
    *added = *piece;
    plan->piece_count++;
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

/* A range with its strides in the fewest pieces. */
typedef struct {
    plan_piece piece; /* the first; its rows are the longest stride's */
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
        COVEY_TRY(piece_add(plan, segment, &piece));
    }
    segment->bytes += shape->bytes;
    return COVEY_OK;
}

static covey_status range_add(covey_plan *plan, const void *item)
{
    const covey_range *range = item;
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
    plan_segment *segment = plan_segment_at(plan, number);
    COVEY_TRY(ends_enter(segment, local, range->remote, range->offset + shape.remote_extent,
                         &shape.piece));
    if (plan->kept) {
        plan_range *entry = list_grow(&plan->ranges, sizeof *entry);
        if (!entry)
            return fail_no_memory();
        *entry = (plan_range){number, (uint32_t)segment->pieces.count, (uint32_t)shape.pieces,
                              shape.bytes};
        plan->uniform &= !number && shape.pieces == 1 &&
                         shape.bytes == PLAN_ITEM(plan->ranges, plan_range, 0)->bytes;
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

static covey_status pages_add(covey_plan *plan, const void *item)
{
    const covey_pages *pages = item;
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
    plan_segment *segment = plan_segment_at(plan, number);
    COVEY_TRY(ends_enter(segment, local.buffer, remote, remote->bytes, &piece));
    segment->bytes += piece.bytes;
    return piece_add(plan, segment, &piece);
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
        if (status != COVEY_OK && plan->kept)
            (void)covey_fail(status, "%s %zu: %s", plan->paged ? "array" : "range", i,
                             covey_error());
    }
    map_clear(&plan->peer_numbers);
    for (size_t i = 0; i < plan->segments.count; i++) {
        map_clear(&plan_segment_at(plan, i)->local_numbers);
        map_clear(&plan_segment_at(plan, i)->remote_numbers);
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

void plan_release(covey_plan *plan)
{
    if (--plan->references)
        return;
    for (size_t i = 0; i < plan->segments.count; i++) {
        plan_segment *segment = plan_segment_at(plan, i);
        path_forget(segment);
        for (size_t j = 0; j < segment->locals.count; j++)
            buffer_release(*PLAN_ITEM(segment->locals, covey_buffer *, j));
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
    covey_plan model = {.transport = transport, .access = direction, .kept = true, .paged = paged};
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
    if (!plan)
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
    return index < covey_plan_peer_count(plan) ? PLAN_ITEM(plan->peers, plan_peer, index)->id : 0;
}

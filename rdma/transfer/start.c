/* The calls that start a transfer, and those that ask one how it went. */
#include "rdma/engine/backend_support.h"
#include "rdma/transfer/transfer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Up to this size, a copy to mapped memory is done under the lock and needs no transfer. */
#define TINY_BYTES 8192

typedef struct {
    covey_transfer_options given;
    int required;
} start_options;

static covey_status options_read(const covey_transport *transport,
                                 const covey_transfer_options *given, covey_access access,
                                 start_options *options)
{
    COVEY_TRY(options_copy(given, sizeof options->given, &options->given));
    const covey_notification *notify = options->given.notify;
    if (notify && access != COVEY_WRITE)
        return fail(COVEY_INVALID, "only a write can notify");
    if (notify && notify->length > COVEY_PAYLOAD_BYTES)
        return fail(COVEY_LIMIT, "a notification's payload has at most %d bytes, not %" PRIu32,
                    COVEY_PAYLOAD_BYTES, notify->length);
    if (options->given.timeout < 0)
        return fail(COVEY_DEADLINE, "the transfer timed out before it began");
    if (!options->given.timeout)
        options->given.timeout = transport->transfer_timeout;
    return backend_require(transport, options->given.backend, &options->required);
}

/* Checks the GPU memory that the run will touch, and finds the GPU work that it must follow. */
static covey_status gpu_memory_prepare(const transfer *run, const covey_transfer_options *given,
                                       gpu_order *order)
{
    uint64_t gpus = 0;
    for (size_t i = 0; i < run->plan->segments.count; i++) {
        const plan_segment *segment = &run->plan->segments.items[i];
        if (segment->local_device == COVEY_HOST || run->picks[i].skipped)
            continue;
        gpus |= gpu_bit(segment->local_device);
        for (size_t j = 0; j < segment->locals.count; j++)
            COVEY_TRY(covey_buffer_check(segment->locals.items[j]));
    }
    *order = gpu_order_of(given->after_stream, given->after_event, run->prepares ? 0 : gpus);
    return COVEY_OK;
}

/* Begins the transfer, or frees it on failure. Either way it takes over a plan made for one run. */
static covey_future *launch(transfer *run, const start_options *options)
{
    covey_plan *plan = run->plan;
    covey_transport *transport = plan->transport;
    const covey_transfer_options *given = &options->given;
    run->notifies = given->notify && !run->prepares;
    if (run->notifies)
        run->notification = *given->notify;
    gpu_order order = {0};
    covey_status status = gpu_memory_prepare(run, given, &order);
    bool gated = run->gated = gpu_order_waits(&order);
    transport_lock(transport);
    if (status == COVEY_OK)
        status = transport_check_open(transport);
    if (status == COVEY_OK)
        transfer_begin(run, given->timeout);
    if (!plan->reusable)
        plan_release(plan);
    if (transport_unlock_with(transport, status) != COVEY_OK) {
        transfer_discard(run);
        return future_ended(status);
    }
    if (gated)
        transfer_gate(run, &order);
    return &run->op.future;
}

static covey_status single_create(covey_transport *transport, covey_access access,
                                  const covey_range *range, int required, transfer **run)
{
    covey_plan *plan;
    COVEY_TRY(plan_make(transport, access, range, 1, &plan));
    covey_status status = transfer_create(plan, required, run);
    if (status != COVEY_OK)
        plan_release(plan);
    return status;
}

/* ---- Writes and reads ---- */

static bool grant_allows(const peer *owner, const covey_range *range, covey_access access)
{
    const remote_grant *grant = map_get(&owner->memory->remote_grants, range->remote->generation);
    return grant && grant->base.id == range->remote->id &&
           !dependency_closed(&grant->base.dependency) && !(access & ~grant->base.access) &&
           spans_check(&grant->spans, range->offset, range->local.bytes, 1, 0) == COVEY_OK;
}

/*
 * The fast case: copies at once if the remote buffer is mapped and every check passes. NULL leaves
 * it to an ordinary transfer, which also reports any error.
 */
static covey_future *tiny_copy(covey_transport *transport, const covey_range *range,
                               covey_access access, int required)
{
    const covey_view *local = &range->local;
    const covey_handle *handle = range->remote;
    peer *owner = map_get(&transport->peers->by_id, handle->owner);
    remote_buffer *remote = owner ? map_get(&owner->memory->remote_buffers, handle->id) : NULL;
    if (!remote || dependency_closed(&remote->base.dependency) ||
        dependency_closed(&local->buffer->base.dependency))
        return NULL;
    int backend = required == NO_BACKEND ? remote->usual_backend : required;
    char *there = backend == NO_BACKEND ? NULL : remote->keys[backend].direct;
    if (!there || !(backend_table(transport, backend)->flags & COVEY_BACKEND_COPIES) ||
        (access & ~(remote->base.access & handle->access)) || handle->device != COVEY_HOST ||
        !rows_fit(range->offset, local->bytes, 1, 0,
                  remote->bytes < handle->bytes ? remote->bytes : handle->bytes) ||
        (handle->generation != BUFFER_GENERATION && !grant_allows(owner, range, access)))
        return NULL;
    char *here = (char *)local->buffer->memory.data + local->offset;
    peer_link *link = owner->links[backend];
    if (access == COVEY_WRITE) {
        word_or_bytes_copy(there + range->offset, here, local->bytes);
        link->bytes_written += local->bytes;
    } else {
        word_or_bytes_copy(here, there + range->offset, local->bytes);
        link->bytes_read += local->bytes;
    }
    return peer_seems_alive(owner) ? transport->backends->slots[backend].done : NULL;
}

static bool may_be_tiny(const covey_range *range, const covey_transfer_options *given)
{
    const covey_view *local = &range->local;
    const covey_region *memory = &local->buffer->memory;
    return local->bytes && local->bytes <= TINY_BYTES && memory->device == COVEY_HOST &&
           rows_fit(local->offset, local->bytes, 1, 0, memory->bytes) && range->remote &&
           !given->notify && !given->after_event &&
           (!given->after_stream || given->after_stream == COVEY_NO_STREAM) &&
           !local->buffer->base.transport->observer->notify;
}

static covey_future *move(covey_access access, const covey_range *range,
                          const covey_transfer_options *given)
{
    if (!range->local.buffer)
        return future_ended(fail(COVEY_INVALID, "the view has no buffer"));
    covey_transport *transport = range->local.buffer->base.transport;
    start_options options;
    covey_status status = options_read(transport, given, access, &options);
    if (status != COVEY_OK)
        return future_ended(status);
    /* The local end is used the other way round: a write reads it, and a read writes it. */
    if (may_be_tiny(range, &options.given) && range->local.access != access &&
        !(access == COVEY_READ && range->local.buffer->read_only)) {
        transport_lock(transport);
        covey_future *done = tiny_copy(transport, range, access, options.required);
        transport_unlock(transport);
        if (done)
            return done;
    }
    transfer *run;
    status = single_create(transport, access, range, options.required, &run);
    return status == COVEY_OK ? launch(run, &options) : future_ended(status);
}

covey_future *covey_write(covey_view source, const covey_handle *target, uint64_t offset,
                          const covey_transfer_options *options)
{
    return move(COVEY_WRITE, &(covey_range){.local = source, .remote = target, .offset = offset},
                options);
}

covey_future *covey_read(covey_view target, const covey_handle *source, uint64_t offset,
                         const covey_transfer_options *options)
{
    return move(COVEY_READ, &(covey_range){.local = target, .remote = source, .offset = offset},
                options);
}

/* ---- Atomics ---- */

static covey_future *atomic_start(covey_transport *transport, const covey_handle *target,
                                  uint64_t offset, const covey_batch *what,
                                  const covey_transfer_options *given)
{
    if (!transport)
        return future_ended(fail(COVEY_INVALID, "the transport is NULL"));
    covey_range range = {.local.bytes = sizeof(uint64_t), .remote = target, .offset = offset};
    start_options options;
    transfer *run;
    covey_status status = options_read(transport, given, COVEY_READ | COVEY_WRITE, &options);
    if (status == COVEY_OK)
        status = single_create(transport, COVEY_READ | COVEY_WRITE, &range, options.required, &run);
    if (status != COVEY_OK)
        return future_ended(status);
    run->atomic = what->atomic;
    run->operand = what->operand;
    run->expected = what->expected;
    return launch(run, &options);
}

covey_future *covey_fetch_add(covey_transport *transport, const covey_handle *target,
                              uint64_t offset, uint64_t addend,
                              const covey_transfer_options *options)
{
    covey_batch what = {.atomic = COVEY_FETCH_ADD, .operand = addend};
    return atomic_start(transport, target, offset, &what, options);
}

covey_future *covey_compare_swap(covey_transport *transport, const covey_handle *target,
                                 uint64_t offset, uint64_t expected, uint64_t desired,
                                 const covey_transfer_options *options)
{
    covey_batch what = {.atomic = COVEY_COMPARE_SWAP, .operand = desired, .expected = expected};
    return atomic_start(transport, target, offset, &what, options);
}

covey_status covey_atomic_result(covey_future *atomic, uint64_t *previous)
{
    COVEY_TRY(covey_wait_for(atomic, 0));
    const transfer *run = transfer_of(atomic);
    if (!run || !transfer_is_atomic(run) || !previous)
        return fail(COVEY_INVALID,
                    "the future is not an atomic's, or the place for its result is NULL");
    *previous = run->previous;
    return COVEY_OK;
}

/* ---- Plans ---- */

/* Copies the indices, which must be below `limit`. */
static covey_status indices_copy(const uint32_t *indices, size_t count, uint64_t limit,
                                 const char *what, uint32_t *copy)
{
    uint32_t largest = 0;
    if (count && !indices)
        return fail(COVEY_INVALID, "the list of indices is NULL");
    for (size_t i = 0; i < count; i++) {
        copy[i] = indices[i];
        largest = indices[i] > largest ? indices[i] : largest;
    }
    if (count && largest >= limit)
        return fail(COVEY_OUT_OF_BOUNDS, "there is no %s %" PRIu32 ": the plan has %" PRIu64, what,
                    largest, limit);
    return COVEY_OK;
}

/* Turns the numbers of ranges into those of each segment's pieces. */
static covey_status pick_pieces(transfer *run, size_t count)
{
    const covey_plan *plan = run->plan;
    const plan_range *ranges = plan->ranges.items;
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        const plan_range *range = &ranges[run->indices[i]];
        segment_pick *pick = &run->picks[range->segment];
        pick->skipped = false;
        pick->bytes += range->bytes;
        pick->selection.count += range->piece_count;
        total += range->piece_count;
    }
    if (total > MOST_PIECES)
        return fail(COVEY_LIMIT, "a run has at most %zu pieces", MOST_PIECES);
    uint32_t *pieces = malloc((total + 1) * sizeof *pieces), *next = pieces;
    if (!pieces)
        return fail_no_memory();
    for (size_t i = 0; i < plan->segments.count; i++) {
        covey_selection *selection = &run->picks[i].selection;
        selection->indices = next;
        next += selection->count;
        selection->count = 0;
    }
    for (size_t i = 0; i < count; i++) {
        const plan_range *range = &ranges[run->indices[i]];
        covey_selection *selection = &run->picks[range->segment].selection;
        for (uint32_t j = 0; j < range->piece_count; j++)
            ((uint32_t *)selection->indices)[selection->count++] = range->first_piece + j;
    }
    free(run->indices);
    run->indices = pieces;
    return COVEY_OK;
}

static covey_status pick_ranges(transfer *run, const uint32_t *indices, size_t count)
{
    const covey_plan *plan = run->plan;
    COVEY_TRY(indices_copy(indices, count, plan->ranges.count, "range", run->indices));
    for (size_t i = 0; i < plan->segments.count; i++)
        run->picks[i] = (segment_pick){.skipped = true};
    if (!plan->uniform || !count)
        return pick_pieces(run, count);
    run->picks[0] = (segment_pick){.selection = {.count = count, .indices = run->indices},
                                   .bytes = count * plan->ranges.items[0].bytes};
    return COVEY_OK;
}

static covey_status pick_pages(transfer *run, const uint32_t *local, const uint32_t *remote,
                               size_t count)
{
    const covey_plan *plan = run->plan;
    COVEY_TRY(indices_copy(local, count, plan->local_pages, "local page", run->indices));
    COVEY_TRY(indices_copy(remote, count, plan->remote_pages, "remote page", run->indices + count));
    covey_selection selection = {count, NULL, run->indices, run->indices + count};
    for (size_t i = 0; i < plan->segments.count; i++)
        run->picks[i] =
            (segment_pick){.selection = selection, .bytes = count * plan->segments.items[i].bytes};
    return COVEY_OK;
}

typedef enum {
    RUN_NOTHING,
    RUN_WHOLE,
    RUN_RANGES,
    RUN_PAGES,
} run_kind;

static covey_status run_pick(transfer *run, run_kind kind, const covey_selection *chosen)
{
    run->prepares = kind == RUN_NOTHING;
    if (kind != RUN_NOTHING && run->plan->paged != (kind == RUN_PAGES))
        return fail(COVEY_INVALID, "covey_plan_run_pages() runs paged plans, and only it does");
    if (kind <= RUN_WHOLE)
        return COVEY_OK;
    if (chosen->count > MOST_PIECES)
        return fail(COVEY_LIMIT, "a run has at most %zu indices", MOST_PIECES);
    if (!(run->indices = malloc((2 * chosen->count + 1) * sizeof *run->indices)))
        return fail_no_memory();
    return kind == RUN_RANGES
               ? pick_ranges(run, chosen->indices, chosen->count)
               : pick_pages(run, chosen->local_rows, chosen->remote_rows, chosen->count);
}

static covey_future *plan_run(covey_plan *plan, run_kind kind, const covey_selection *chosen,
                              const covey_transfer_options *given)
{
    if (!plan)
        return future_ended(fail(COVEY_INVALID, "the plan is NULL"));
    start_options options;
    transfer *run;
    covey_status status = options_read(plan->transport, given, plan->access, &options);
    if (status == COVEY_OK)
        status = transfer_create(plan, options.required, &run);
    if (status != COVEY_OK)
        return future_ended(status);
    status = run_pick(run, kind, chosen);
    if (status == COVEY_OK)
        return launch(run, &options);
    transfer_discard(run);
    return future_ended(status);
}

covey_future *covey_plan_prepare(covey_plan *plan, const covey_transfer_options *options)
{
    return plan_run(plan, RUN_NOTHING, NULL, options);
}

covey_future *covey_plan_run(covey_plan *plan, const covey_transfer_options *options)
{
    return plan_run(plan, RUN_WHOLE, NULL, options);
}

covey_future *covey_plan_run_some(covey_plan *plan, const uint32_t *indices, size_t count,
                                  const covey_transfer_options *options)
{
    return plan_run(plan, RUN_RANGES, &(covey_selection){.count = count, .indices = indices},
                    options);
}

covey_future *covey_plan_run_pages(covey_plan *plan, const uint32_t *local, const uint32_t *remote,
                                   size_t count, const covey_transfer_options *options)
{
    return plan_run(plan, RUN_PAGES, &(covey_selection){count, NULL, local, remote}, options);
}

/* ---- Results ---- */

static const peer_transfer *ended_peer_transfer(const covey_future *future, size_t index)
{
    const transfer *run = transfer_of(future);
    bool ended = run && future_status(future) != COVEY_PENDING && index < run->peer_count;
    return ended ? &run->peer_runs[index] : NULL;
}

const char *covey_transfer_backend(const covey_future *future, size_t index)
{
    const peer_transfer *peer_run = ended_peer_transfer(future, index);
    if (peer_run)
        return peer_run->backend;
    return future && !index ? backend_of_done(future) : NULL;
}

const char *covey_transfer_path(const covey_future *future, size_t index)
{
    const peer_transfer *peer_run = ended_peer_transfer(future, index);
    if (peer_run && peer_run->description)
        return peer_run->description;
    return covey_transfer_backend(future, index) ? "direct" : NULL;
}

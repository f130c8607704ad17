/* The calls that start a transfer, and those that ask one how it went. */
#include "rdma/transfer/batch.h"
#include "rdma/transfer/shortcut.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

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
static covey_status gpu_memory_prepare(const struct transfer *transfer,
                                       const covey_transfer_options *given, gpu_order *order)
{
    uint64_t gpus = 0;
    for (size_t i = 0; i < transfer->plan->segments.count; i++) {
        const plan_segment *segment = &transfer->plan->segments.items[i];
        if (segment->local_device == COVEY_HOST || transfer->picks[i].skipped)
            continue;
        gpus |= gpu_bit(segment->local_device);
        for (size_t j = 0; j < segment->locals.count; j++)
            COVEY_TRY(covey_buffer_check(segment->locals.items[j]));
    }
    *order = gpu_order_of(given->after_stream, given->after_event, transfer->prepares ? 0 : gpus);
    return COVEY_OK;
}

/* Begins the transfer, or frees it on failure. Either way it takes over a plan made for one run. */
static covey_future *launch(struct transfer *transfer, const start_options *options)
{
    covey_plan *plan = transfer->plan;
    covey_transport *transport = plan->transport;
    const covey_transfer_options *given = &options->given;
    transfer->notifies = given->notify && !transfer->prepares;
    if (transfer->notifies)
        transfer->notification = *given->notify;
    gpu_order order = {0};
    covey_status status = gpu_memory_prepare(transfer, given, &order);
    bool awaits_gpu = transfer->awaits_gpu = gpu_order_waits(&order);
    transport_lock(transport);
    if (status == COVEY_OK)
        status = transport_check_open(transport);
    if (status == COVEY_OK)
        transfer_begin(transfer, given->timeout);
    if (!plan->reusable)
        plan_release(plan);
    if (transport_unlock_with(transport, status) != COVEY_OK) {
        transfer_discard(transfer);
        return future_ended(status);
    }
    if (awaits_gpu)
        transfer_await_gpu(transfer, &order);
    return &transfer->op.future;
}

static covey_status single_create(covey_transport *transport, covey_access access,
                                  const covey_range *ranges, size_t count, int required,
                                  struct transfer **transfer)
{
    covey_plan *plan;
    COVEY_TRY(plan_make(transport, access, ranges, count, &plan));
    covey_status status = transfer_create(plan, required, transfer);
    if (status != COVEY_OK)
        plan_release(plan);
    return status;
}

/* ---- Writes and reads ---- */

/* Small, plain, between host memory, and sound at the local end. A trace shows every transfer. */
static bool suits_shortcut(const covey_range *range, covey_access access,
                           const covey_transfer_options *given)
{
    const covey_view *local = &range->local;
    const covey_region *memory = &local->buffer->memory;
    /* The local end is used the other way round: a write reads it, and a read writes it. */
    bool allowed = (!local->access || local->access & (access ^ (COVEY_READ | COVEY_WRITE))) &&
                   !(access == COVEY_READ && local->buffer->read_only);
    return allowed && local->bytes && local->bytes <= INLINE_BYTES &&
           memory->device == COVEY_HOST &&
           rows_fit(local->offset, local->bytes, 1, 0, memory->bytes) && range->remote &&
           range->remote->device == COVEY_HOST && !given->notify && !given->after_event &&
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
    bool suits = suits_shortcut(range, access, &options.given);
    covey_future *future =
        suits ? shortcut_move(range, access, options.required, options.given.timeout) : NULL;
    if (future)
        return future;
    struct transfer *transfer;
    status = single_create(transport, access, range, 1, options.required, &transfer);
    if (status != COVEY_OK)
        return future_ended(status);
    transfer->on_path_ready = suits ? shortcut_add : NULL;
    return launch(transfer, &options);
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

covey_future *transfer_once(covey_transport *transport, covey_access access,
                            const covey_range *ranges, size_t count,
                            const covey_transfer_options *given)
{
    start_options options;
    struct transfer *transfer;
    covey_status status = options_read(transport, given, access, &options);
    if (status == COVEY_OK)
        status = single_create(transport, access, ranges, count, options.required, &transfer);
    return status == COVEY_OK ? launch(transfer, &options) : future_ended(status);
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
    struct transfer *transfer;
    covey_status status = options_read(transport, given, COVEY_READ | COVEY_WRITE, &options);
    if (status == COVEY_OK)
        status = single_create(transport, COVEY_READ | COVEY_WRITE, &range, 1, options.required,
                               &transfer);
    if (status != COVEY_OK)
        return future_ended(status);
    transfer->atomic = what->atomic;
    transfer->operand = what->operand;
    transfer->expected = what->expected;
    return launch(transfer, &options);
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
    const struct transfer *transfer = transfer_of(atomic);
    if (!transfer || !transfer_is_atomic(transfer) || !previous)
        return fail(COVEY_INVALID,
                    "the future is not an atomic's, or the place for its result is NULL");
    *previous = transfer->previous;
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
static covey_status pick_pieces(struct transfer *transfer, size_t count)
{
    const covey_plan *plan = transfer->plan;
    const plan_range *ranges = plan->ranges.items;
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        const plan_range *range = &ranges[transfer->indices[i]];
        segment_pick *pick = &transfer->picks[range->segment];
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
        covey_selection *selection = &transfer->picks[i].selection;
        selection->indices = next;
        next += selection->count;
        selection->count = 0;
    }
    for (size_t i = 0; i < count; i++) {
        const plan_range *range = &ranges[transfer->indices[i]];
        covey_selection *selection = &transfer->picks[range->segment].selection;
        for (uint32_t j = 0; j < range->piece_count; j++)
            ((uint32_t *)selection->indices)[selection->count++] = range->first_piece + j;
    }
    free(transfer->indices);
    transfer->indices = pieces;
    return COVEY_OK;
}

static covey_status pick_ranges(struct transfer *transfer, const uint32_t *indices, size_t count)
{
    const covey_plan *plan = transfer->plan;
    COVEY_TRY(indices_copy(indices, count, plan->ranges.count, "range", transfer->indices));
    for (size_t i = 0; i < plan->segments.count; i++)
        transfer->picks[i] = (segment_pick){.skipped = true};
    if (!plan->uniform || !count)
        return pick_pieces(transfer, count);
    transfer->picks[0] = (segment_pick){.selection = {.count = count, .indices = transfer->indices},
                                        .bytes = count * plan->ranges.items[0].bytes};
    return COVEY_OK;
}

static covey_status pick_pages(struct transfer *transfer, const uint32_t *local,
                               const uint32_t *remote, size_t count)
{
    const covey_plan *plan = transfer->plan;
    COVEY_TRY(indices_copy(local, count, plan->local_pages, "local page", transfer->indices));
    COVEY_TRY(
        indices_copy(remote, count, plan->remote_pages, "remote page", transfer->indices + count));
    covey_selection selection = {count, NULL, transfer->indices, transfer->indices + count};
    for (size_t i = 0; i < plan->segments.count; i++)
        transfer->picks[i] =
            (segment_pick){.selection = selection, .bytes = count * plan->segments.items[i].bytes};
    return COVEY_OK;
}

typedef enum {
    RUN_NOTHING,
    RUN_WHOLE,
    RUN_RANGES,
    RUN_PAGES,
} run_kind;

static covey_status run_pick(struct transfer *transfer, run_kind kind,
                             const covey_selection *chosen)
{
    transfer->prepares = kind == RUN_NOTHING;
    if (kind != RUN_NOTHING && transfer->plan->paged != (kind == RUN_PAGES))
        return fail(COVEY_INVALID, "covey_plan_run_pages() runs paged plans, and only it does");
    if (kind <= RUN_WHOLE)
        return COVEY_OK;
    if (chosen->count > MOST_PIECES)
        return fail(COVEY_LIMIT, "a run has at most %zu indices", MOST_PIECES);
    if (!(transfer->indices = malloc((2 * chosen->count + 1) * sizeof *transfer->indices)))
        return fail_no_memory();
    return kind == RUN_RANGES
               ? pick_ranges(transfer, chosen->indices, chosen->count)
               : pick_pages(transfer, chosen->local_rows, chosen->remote_rows, chosen->count);
}

static covey_future *plan_run(covey_plan *plan, run_kind kind, const covey_selection *chosen,
                              const covey_transfer_options *given)
{
    if (!plan)
        return future_ended(fail(COVEY_INVALID, "the plan is NULL"));
    start_options options;
    struct transfer *transfer;
    covey_status status = options_read(plan->transport, given, plan->access, &options);
    if (status == COVEY_OK)
        status = transfer_create(plan, options.required, &transfer);
    if (status != COVEY_OK)
        return future_ended(status);
    status = run_pick(transfer, kind, chosen);
    if (status == COVEY_OK)
        return launch(transfer, &options);
    transfer_discard(transfer);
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

static const struct peer_transfer *ended_peer_transfer(const covey_future *future, size_t index)
{
    const struct transfer *transfer = transfer_of(future);
    bool ended = transfer && future_status(future) != COVEY_PENDING && index < transfer->peer_count;
    return ended ? &transfer->peer_transfers[index] : NULL;
}

const char *covey_transfer_backend(const covey_future *future, size_t index)
{
    const struct peer_transfer *peer_transfer = ended_peer_transfer(future, index);
    if (peer_transfer)
        return peer_transfer->backend;
    return future && !index ? backend_of_done(future) : NULL;
}

const char *covey_transfer_path(const covey_future *future, size_t index)
{
    const struct peer_transfer *peer_transfer = ended_peer_transfer(future, index);
    if (peer_transfer && peer_transfer->description)
        return peer_transfer->description->text;
    return covey_transfer_backend(future, index) ? "direct" : NULL;
}

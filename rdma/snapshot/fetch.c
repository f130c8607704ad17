/* A reader's side of a snapshot: one read of its cell, and then a look at its stamp (pool.c). */
#include "rdma/engine/transport.h"
#include "rdma/snapshot/extents.h"
#include "rdma/transfer/transfer.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    covey_future future;
    future_watcher watcher;
    covey_transport *transport;
    covey_ticket ticket;
    covey_duration timeout;
    covey_future *read;
    covey_future *_Atomic look;
    _Atomic bool cancelled;
    size_t range_count;
    covey_range ranges[];
} snapshot_fetch;

static void fetch_destroy(covey_future *future)
{
    snapshot_fetch *fetch = CONTAINER_OF(future, snapshot_fetch, future);
    covey_future_release(fetch->read);
    covey_future_release(fetch->look);
    transport_release(fetch->transport);
    free(fetch);
}

/* This sets `cancelled` and then loads `look`, and on_read() does the reverse, so one sees both. */
static void fetch_cancel(covey_future *future)
{
    snapshot_fetch *fetch = CONTAINER_OF(future, snapshot_fetch, future);
    fetch->cancelled = true;
    covey_future *look = fetch->look;
    covey_future_cancel(look ? look : fetch->read);
}

static void fetch_assist(covey_future *future, int64_t until)
{
    covey_future *read = CONTAINER_OF(future, snapshot_fetch, future)->read;
    if (future_status(read) == COVEY_PENDING && read->kind->assist)
        read->kind->assist(read, until);
}

static const future_kind fetch_kind = {
    .destroy = fetch_destroy, .cancel = fetch_cancel, .assist = fetch_assist};

static covey_status fail_ended(void)
{
    return fail(COVEY_STALE, "the snapshot's owner no longer holds it");
}

static covey_status result_of(const covey_future *part)
{
    covey_status status = future_status(part);
    if (status == COVEY_STALE)
        return fail_ended();
    return status ? fail(status, "cannot fetch the snapshot: %s", future_message(part)) : COVEY_OK;
}

static void on_look(future_watcher *watcher, covey_future *look)
{
    snapshot_fetch *fetch = CONTAINER_OF(watcher, snapshot_fetch, watcher);
    uint64_t stamp = 0;
    covey_status status = result_of(look);
    if (status == COVEY_OK)
        status = covey_atomic_result(look, &stamp);
    if (status == COVEY_OK && stamp != fetch->ticket.stamp)
        status = fail_ended();
    future_settle(&fetch->future, status);
}

static void on_read(future_watcher *watcher, covey_future *read)
{
    snapshot_fetch *fetch = CONTAINER_OF(watcher, snapshot_fetch, watcher);
    /* No peer can reach these buffers, so nothing touches their memory once the read has ended. */
    for (size_t i = 0; i < fetch->range_count; i++)
        covey_future_release(covey_buffer_drop(fetch->ranges[i].local.buffer, 0));
    if (future_status(read) != COVEY_OK) {
        future_settle(&fetch->future, result_of(read));
        return;
    }
    const covey_ticket *ticket = &fetch->ticket;
    fetch->look =
        covey_fetch_add(fetch->transport, &ticket->stamps, ticket->slot * sizeof(uint64_t), 0,
                        COVEY_OPTIONS(covey_transfer_options, .timeout = fetch->timeout));
    if (fetch->cancelled)
        covey_future_cancel(fetch->look);
    watcher->fire = on_look;
    future_watch(fetch->look, watcher);
}

static covey_status read_start(snapshot_fetch *fetch, const covey_extent *extents, size_t count,
                               const covey_transfer_options *options)
{
    uint64_t at = 0;
    for (const covey_extent *to = extents; to < extents + count; to++) {
        if (!to->bytes)
            continue;
        covey_buffer *buffer;
        COVEY_TRY(covey_buffer_register(fetch->transport, to->data, to->bytes,
                                        COVEY_OPTIONS(covey_buffer_options, .grants_only = true),
                                        &buffer));
        covey_buffer_disown(buffer);
        fetch->ranges[fetch->range_count++] = (covey_range){.local = covey_buffer_view(buffer),
                                                            .remote = &fetch->ticket.memory,
                                                            .offset = fetch->ticket.offset + at};
        at = extent_start(at + to->bytes);
    }
    fetch->read =
        transfer_once(fetch->transport, COVEY_READ, fetch->ranges, fetch->range_count, options);
    return COVEY_OK;
}

static covey_status fetch_check(const covey_ticket *ticket, const covey_extent *extents,
                                size_t count)
{
    uint64_t bytes;
    COVEY_TRY(extents_measure(extents, count, &bytes));
    if (!ticket->stamp)
        return fail(COVEY_INVALID, "the ticket is not one that covey_snapshot_take() has set");
    if (bytes != ticket->bytes)
        return fail(COVEY_INVALID,
                    "the extents span %" PRIu64 " bytes, and the snapshot %" PRIu64
                    ": give the sizes that it was taken from",
                    bytes, ticket->bytes);
    return COVEY_OK;
}

covey_future *covey_snapshot_fetch(covey_transport *transport, const covey_ticket *ticket,
                                   const covey_extent *extents, size_t count,
                                   const covey_transfer_options *given)
{
    if (!transport || !ticket)
        return future_ended(fail(COVEY_INVALID, "the transport or the ticket is NULL"));
    covey_transfer_options options;
    covey_status status = options_copy(given, sizeof options, &options);
    if (status == COVEY_OK)
        status = fetch_check(ticket, extents, count);
    if (status != COVEY_OK)
        return future_ended(status);
    snapshot_fetch *fetch = calloc(1, sizeof *fetch + count * sizeof *fetch->ranges);
    if (!fetch)
        return future_ended(fail_no_memory());
    future_init(&fetch->future, &fetch_kind, transport->loop);
    fetch->transport = transport_retain(transport);
    fetch->ticket = *ticket;
    fetch->timeout = options.timeout;
    fetch->watcher.fire = on_read;
    status = read_start(fetch, extents, count, given);
    if (status != COVEY_OK)
        fetch->read = future_ended(status);
    future_watch(fetch->read, &fetch->watcher);
    return &fetch->future;
}

const covey_future *covey_snapshot_transfer(const covey_future *fetch)
{
    if (!fetch || fetch->kind != &fetch_kind)
        return NULL;
    return CONTAINER_OF(fetch, snapshot_fetch, future)->read;
}

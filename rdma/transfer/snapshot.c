#include "rdma/transfer/snapshot.h"
#include "rdma/transfer/shortcut.h"

#include <stdlib.h>

/* These return how many there are, and fill in `reports` unless it is NULL. */

static size_t transfers_report(const covey_transport *transport, transfer_report *reports)
{
    size_t count = 0;
    LIST_FOR_EACH (node, &transport->operations) {
        const struct transfer *transfer =
            transfer_of(&CONTAINER_OF(node, transport_op, node)->future);
        for (size_t i = 0; transfer && !transfer->parent && i < transfer->peer_count; i++) {
            if (transfer->peer_transfers[i].state == PEER_TRANSFER_ENDED)
                continue;
            if (reports)
                reports[count] = peer_transfer_report(&transfer->peer_transfers[i]);
            count++;
        }
    }
    return count;
}

static link_report link_describe(const peer_link *link)
{
    link_report report = {.peer = link->view.pair.peer,
                          .backend = link->table->name,
                          .bytes_written = link->bytes_written,
                          .bytes_read = link->bytes_read,
                          .lanes = link->limits.lanes,
                          .lanes_opened = link->lanes_opened};
    for (uint32_t i = 0; i < link->limits.lanes; i++)
        report.lanes_up += link->lanes[i].state == LANE_UP;
    return report;
}

static size_t links_report(const covey_transport *transport, link_report *reports)
{
    size_t count = 0;
    MAP_FOR_EACH (entry, &transport->peers->by_id) {
        const peer *remote = entry->value;
        for (int i = 0; i < MOST_BACKENDS; i++) {
            if (!remote->links[i] || remote->links[i]->state != LINK_OPEN)
                continue;
            if (reports)
                reports[count] = link_describe(remote->links[i]);
            count++;
        }
    }
    return count;
}

covey_status transport_snapshot_take(covey_transport *transport, transport_snapshot *snapshot)
{
    transport_lock(transport);
    fast_transfers_adopt_all(transport);
    shortcuts_count(transport);
    transport_snapshot taken = {
        .transfers = calloc(transfers_report(transport, NULL) + 1, sizeof *taken.transfers),
        .links = calloc(links_report(transport, NULL) + 1, sizeof *taken.links)};
    taken.transfer_count = transfers_report(transport, taken.transfers);
    taken.link_count = links_report(transport, taken.links);
    MAP_FOR_EACH (entry, &transport->exportables->by_key) {
        const covey_handle *handle = &((const exportable *)entry->value)->handle;
        taken.buffers += handle->generation == BUFFER_GENERATION;
        taken.buffer_bytes += handle->generation == BUFFER_GENERATION ? handle->bytes : 0;
    }
    transport_unlock(transport);
    if (!taken.transfers || !taken.links) {
        transport_snapshot_free(&taken);
        return fail_no_memory();
    }
    *snapshot = taken;
    return COVEY_OK;
}

void transport_snapshot_free(transport_snapshot *snapshot)
{
    free(snapshot->transfers);
    free(snapshot->links);
    *snapshot = (transport_snapshot){0};
}

void transport_observe(covey_transport *transport, transfer_observer_fn *observer, void *arg)
{
    transport->observer->notify = observer;
    transport->observer->arg = arg;
}

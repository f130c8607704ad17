/* What inspection tools see of a transport. */
#pragma once

#include <covey/transport.h>

typedef struct {
    covey_peer peer;
    const char *backend;   /* static; NULL while it is being chosen */
    const char *operation; /* static: "write", "read", "atomic" or "prepare" */
    const char *state;     /* static, such as "attaching" */
    uint64_t bytes, bytes_done;
    covey_duration age;
} transfer_report;

/* What this side has started, and finished, over the present connection to a peer. */
typedef struct {
    covey_peer peer;
    const char *backend;
    uint64_t bytes_written, bytes_read;
    uint32_t lanes, lanes_up;
    uint64_t lanes_opened;
} link_report;

typedef struct {
    transfer_report *transfers;
    size_t transfer_count;
    link_report *links;
    size_t link_count;
    size_t buffers;
    uint64_t buffer_bytes;
} transport_snapshot;

/* Never waits for a transfer. Any thread, and any loop. The caller frees the snapshot. */
covey_status transport_snapshot_take(covey_transport *transport, transport_snapshot *snapshot);
void transport_snapshot_free(transport_snapshot *snapshot);

/* Hears of the end of each transfer, once for each peer. Brief, and calls no transport. */
typedef void transfer_observer_fn(void *arg, const transfer_report *report, covey_status status);

/* Before the first transfer. */
void transport_observe(covey_transport *transport, transfer_observer_fn *observer, void *arg);

/* What the transport offers the rest of the library, beyond its public interface. */
#pragma once

#include "base/loop.h"

#include <covey/transport.h>

/* Lent. It stops when the transport is destroyed. */
event_loop *transport_loop(covey_transport *transport);

/* Before first use: the secret is a job's, and covey_transport_bind() must leave it out. */
void transport_guard_secret(covey_transport *transport);

/* As covey_transport_bind(), but a secret that was given, and so is shared already, is left out. */
covey_status transport_bind_in_job(covey_transport *transport, uint8_t bytes[COVEY_BIND_BYTES],
                                   size_t *length);

/* ---- Direct access to a peer's buffer ---- */

typedef struct remote_pin remote_pin;

/* The owner wants its buffer back, or is lost. Runs at most once, on any thread; must be brief. */
typedef void pin_invalidated_fn(void *arg);

/*
 * Attaches `remote` and gives its address for loads and stores by the device of `local`, or fails
 * with COVEY_UNAVAILABLE. The address stays valid until remote_unpin(), whatever the owner does;
 * the owner's drop, the drop of `local` and this transport's destruction wait for that. Blocks.
 */
covey_status remote_pin_create(covey_buffer *local, const covey_handle *remote,
                               const covey_transfer_options *options,
                               pin_invalidated_fn *invalidated, void *arg, remote_pin **made);

void *remote_pin_address(const remote_pin *pin);

/* Waits for a `invalidated` in progress on another thread; none follows. Accepts NULL. */
void remote_unpin(remote_pin *pin);

/* ---- Looking inside ---- */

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

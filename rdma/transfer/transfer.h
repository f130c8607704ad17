/*
 * A transfer is one run of a plan. It has a *peer transfer* for each peer, which travels that
 * peer's segments in turn and then notifies. A peer transfer that fails cuts nothing more, and ends
 * when what it has in flight has come back.
 */
#pragma once

#include "rdma/engine/transport_op.h"
#include "rdma/gpu/memory.h"
#include "rdma/transfer/path.h"
#include "rdma/transfer/request.h"
#include "rdma/transfer/snapshot.h"

typedef struct transfer transfer;

/* Set by transport_observe(). */
typedef struct transfer_observer {
    transfer_observer_fn *notify;
    void *arg;
} transfer_observer;

typedef enum {
    PEER_TRANSFER_STARTING,
    PEER_TRANSFER_AWAITING_PATH, /* also while the transfer waits for a stream */
    PEER_TRANSFER_MOVING,
    PEER_TRANSFER_FLUSHING,
    PEER_TRANSFER_NOTIFYING,
    PEER_TRANSFER_AWAITING_ACK, /* of its notification */
    PEER_TRANSFER_ENDED,
} peer_transfer_state;

/* What a run takes of one segment. */
typedef struct {
    covey_selection selection;
    bool whole, skipped;
    uint64_t bytes;
} segment_pick;

/* The next byte to cut. An item is a piece of the selection, or one page of a piece. */
typedef struct {
    size_t item, items;
    uint64_t row, row_offset;
} piece_cursor;

typedef struct {
    transfer *run;
    peer_transfer_state state;
    path_user user;
    transfer_path *path;
    uint32_t segment;
    piece_cursor cursor;
    list_node queued;    /* for a lane, a staging slot, credit or an acknowledgement */
    list_node in_flight; /* batches, or staging slots */
    peer_request asked;
    peer *notified; /* held in place of the path, once the notification has been sent */
    uint64_t note_number;
    kept_error result;
    bool in_grace;
    bool grace_over; /* its grace is over: lanes are closed to get its batches back */

    covey_peer peer;
    uint64_t bytes, bytes_done;
    const char *backend;
    char *description;
} peer_transfer;

struct transfer {
    transport_op op;
    covey_plan *plan; /* until the end */
    covey_access access;
    int required;
    bool prepares; /* moves nothing */
    bool notifies;
    covey_notification notification;
    covey_atomic_kind atomic;
    uint64_t operand, expected, previous;
    int64_t started;
    loop_timer grace;

    bool gated, gate_armed;
    gpu_job gate;

    /* For a transfer that another is made of: its end schedules this. */
    step *parent;

    segment_pick *picks;
    uint32_t *indices; /* what the picks point into */
    size_t peer_count, open_peers;
    peer_transfer peer_runs[];
};

static inline bool transfer_is_atomic(const transfer *run)
{
    return run->access == (COVEY_READ | COVEY_WRITE);
}

/* Not yet begun, and picking every segment whole. Needs no lock. */
covey_status transfer_create(covey_plan *plan, int required, transfer **made);
void transfer_discard(transfer *run);

/* Takes a reference to the plan. The transport is open. */
void transfer_begin(transfer *run, covey_duration timeout);

/* Without the lock: waits for a stream or an event before a transfer that was begun `gated`. */
void transfer_gate(transfer *run, const gpu_order *order);

void transfer_abort(transport_op *op, covey_status status);

/* Follows the end of its last peer transfer. */
void transfer_end(transfer *run);

/* The transfer that `future` is, or NULL. */
transfer *transfer_of(const covey_future *future);

/* ---- peer transfer.c ---- */

void peer_transfer_begin(transfer *run, size_t index);

/* For a cancel, a deadline or the transport's end. */
void peer_transfer_interrupt(peer_transfer *peer_run, covey_status status);

/* Fails the peer transfer with `status` and this thread's message, unless it has failed. */
void peer_transfer_fail(peer_transfer *peer_run, covey_status status);

static inline void peer_transfer_wake(peer_transfer *peer_run)
{
    step_schedule(peer_run->run->op.transport, &peer_run->user.step);
}

/* Asks the owner to do the peer transfer's atomic. */
covey_status peer_transfer_ask_owner(peer_transfer *peer_run);

transfer_report peer_transfer_report(const peer_transfer *peer_run);

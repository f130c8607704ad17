/*
 * A transfer is one run of a plan. It has a *part* for each peer, which travels that peer's legs in
 * turn and then notifies. A part that fails cuts nothing more, and ends when what it has in flight
 * has come back.
 */
#pragma once

#include "rdma/engine/operation.h"
#include "rdma/gpu/memory.h"
#include "rdma/transfer/path.h"
#include "rdma/transfer/request.h"

typedef struct transfer transfer;

typedef enum {
    PART_BOARDING,
    PART_ROUTING, /* also while the transfer waits for a stream */
    PART_MOVING,
    PART_FLUSHING,
    PART_NOTIFYING,
    PART_AWAITING_ACK, /* of its notification */
    PART_ENDED,
} part_state;

/* What a run takes of one leg. */
typedef struct {
    covey_selection selection;
    bool whole, skipped;
    uint64_t bytes;
} leg_pick;

/* The next byte to cut. An item is a piece of the selection, or one page of a piece. */
typedef struct {
    size_t item, items;
    uint64_t row, within;
} cut_cursor;

typedef struct {
    transfer *run;
    part_state state;
    rider rider;
    route *way;
    uint32_t leg;
    cut_cursor cursor;
    list_node queued;    /* for a lane, a staging slot, credit or an acknowledgement */
    list_node in_flight; /* batches, or staging slots */
    request asked;
    peer *notified; /* held in place of the route, once the notification has been sent */
    uint64_t note_number;
    kept_error result;
    bool in_grace;
    bool impatient; /* its grace is over: lanes are closed to get its batches back */

    covey_peer peer;
    uint64_t bytes, bytes_done;
    const char *backend;
    char *path;
} part;

struct transfer {
    operation op;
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

    leg_pick *picks;
    uint32_t *indices; /* what the picks point into */
    size_t part_count, open_parts;
    part parts[];
};

static inline bool transfer_is_atomic(const transfer *run)
{
    return run->access == (COVEY_READ | COVEY_WRITE);
}

/* Not yet begun, and picking every leg whole. Needs no lock. */
covey_status transfer_create(covey_plan *plan, int required, transfer **made);
void transfer_discard(transfer *run);

/* Takes a reference to the plan. The transport is open. */
void transfer_begin(transfer *run, covey_duration timeout);

/* Without the lock: waits for a stream or an event before a transfer that was begun `gated`. */
void transfer_gate(transfer *run, const gpu_order *order);

void transfer_abort(operation *op, covey_status status);

/* Follows the end of its last part. */
void transfer_end(transfer *run);

/* The transfer that `future` is, or NULL. */
transfer *transfer_of(const covey_future *future);

/* ---- part.c ---- */

void part_begin(transfer *run, size_t index);

/* For a cancel, a deadline or the transport's end. */
void part_interrupt(part *share, covey_status status);

/* Fails the part with `status` and this thread's message, unless it has failed. */
void part_fail(part *share, covey_status status);

static inline void part_wake(part *share)
{
    step_schedule(share->run->op.transport, &share->rider.step);
}

/* Asks the owner to do the part's atomic. */
covey_status part_ask_owner(part *share);

/* Wakes the parts that credit from `target`, its acknowledgement or its loss lets go on. */
void notifiers_wake(peer *target);

transfer_report part_report(const part *share);

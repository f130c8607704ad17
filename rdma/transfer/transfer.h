/*
 * A transfer is one run of a plan, with a peer_transfer for each peer that the plan names.
 *
 * One write goes like this:
 *
 *   1. covey_write() (start.c) checks its options. A small write that repeats an earlier one takes
 *      a shortcut (shortcut.h). Otherwise it makes a plan of one range (plan.h) and a transfer,
 *      which is the future that the caller gets.
 *   2. Each peer_transfer takes its peer's segments in turn (peer_transfer.c). For each it waits
 *      for a path (path.h), which connects to the peer, chooses a backend, registers the local
 *      buffer and imports the keys of the remote one. A reusable plan keeps its paths.
 *   3. The link's pump (batch.c) splits the pieces into batches, and submits each to a lane of the
 *      backend, without the lock. A batch whose lane fails is sent again once both ends have closed
 *      that lane. If a fabric has no lane left, the segment starts over on a new path. GPU memory
 *      that no backend reaches goes through staging.h instead.
 *   4. When every batch has completed, the bytes are in the target's memory. If a NIC wrote them to
 *      a GPU that needs it, the target is first asked to flush them (request.h).
 *   5. If the write notifies, the notification now goes over the control connection, and the
 *      peer_transfer waits for its acknowledgement (notify.h).
 *   6. When the last peer_transfer has ended, transfer_end() ends the future with the first error.
 *
 * A peer_transfer that fails sends nothing more, but ends only when its batches have come back, so
 * the caller may reuse its memory as soon as the future ends. If they take longer than a short
 * *grace* period, their lanes are closed.
 */
#pragma once

#include "rdma/engine/transport_op.h"
#include "rdma/gpu/memory.h"
#include "rdma/transfer/path.h"
#include "rdma/transfer/request.h"
#include "rdma/transfer/snapshot.h"

/* Set by transport_observe(). */
typedef struct transfer_observer {
    transfer_observer_fn *notify;
    void *arg;
} transfer_observer;

typedef enum {
    PEER_TRANSFER_STARTING,
    PEER_TRANSFER_AWAITING_PATH, /* also while the transfer `awaits_gpu` */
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

/* The next byte to send. An item is a piece of the selection, or one page of a piece. */
typedef struct {
    size_t item, items;
    uint64_t row, row_offset;
} piece_cursor;

struct peer_transfer {
    struct transfer *transfer;
    peer_transfer_state state;
    path_user user;
    transfer_path *path;
    uint32_t segment;
    piece_cursor cursor;
    list_node queued;     /* in line for a lane, a staging slot, credit or an acknowledgement */
    list_node in_flight;  /* batches, or staging slots */
    peer_request request; /* an atomic or a flush that the owner does */
    peer *notified;       /* held in place of the path, once the notification has been sent */
    uint64_t note_number;
    kept_error result;
    bool rerouting; /* its lanes gave out; it restarts the segment once its batches are back */
    unsigned reroutes;
    uint64_t bytes_before; /* `bytes_done` at the start of the segment */
    bool in_grace;
    bool grace_over; /* close lanes to get the batches back */

    covey_peer peer;
    uint64_t bytes, bytes_done;
    const char *backend;
    path_description *description; /* for covey_transfer_path() */
};

typedef enum {
    FAST_NO, /* it began as an ordinary transfer, or has been adopted */
    FAST_MOVING,
    FAST_ENDED,
} fast_state;

struct transfer {
    transport_op op;
    covey_plan *plan; /* until the end */
    covey_access access;
    int required;  /* the backend that the user named, or NO_BACKEND */
    bool prepares; /* covey_plan_prepare(): makes the paths, and moves nothing */
    bool notifies;
    void (*on_path_ready)(const struct transfer *transfer); /* may be NULL */
    covey_notification notification;
    covey_atomic_kind atomic;
    uint64_t operand, expected, previous;
    int64_t started;
    loop_timer grace;

    bool awaits_gpu;     /* for a CUDA stream or event */
    bool gpu_wait_armed; /* so `gpu_wait` can be cancelled */
    gpu_task gpu_wait;

    /* Set if this is the middle hop of a staging slot: the step that its end schedules. */
    step *parent;

    /* See shortcut.h. Under the lock of `op.shard`; `state` may be read without it. */
    struct {
        _Atomic fast_state state;
        bool submitting;                      /* its thread is still in the backend's call */
        bool succeeded;                       /* the backend reported success during that call */
        struct shortcut *way;                 /* not NULL for as long as `plan` is the shortcut's */
        uint64_t local_offset, remote_offset; /* which may differ from that plan's */
        struct transfer_batch *batch;
    } fast;

    segment_pick *picks;
    uint32_t *indices; /* what the picks point into */
    size_t peer_count, open_peers;
    struct peer_transfer peer_transfers[];
};

static inline bool transfer_is_atomic(const struct transfer *transfer)
{
    return transfer->access == (COVEY_READ | COVEY_WRITE);
}

/* Not yet begun, and picking every segment whole. Needs no lock. */
covey_status transfer_create(covey_plan *plan, int required, struct transfer **made);
void transfer_discard(struct transfer *transfer);

/* Needs no lock: makes it a future, with its deadline. transfer_begin() starts with this. */
void transfer_init(struct transfer *transfer, covey_duration timeout);

/* Takes a reference to the plan. The transport is open. */
void transfer_begin(struct transfer *transfer, covey_duration timeout);

/*
 * Without the lock: lets a transfer that `awaits_gpu` move once the GPU work in `order` is done.
 */
void transfer_await_gpu(struct transfer *transfer, const gpu_order *order);

void transfer_abort(transport_op *op, covey_status status);

/* Call when its last peer_transfer has ended. */
void transfer_end(struct transfer *transfer);

/* The transfer that `future` is, or NULL. */
struct transfer *transfer_of(const covey_future *future);

/* Without the lock. Ends those of its batches that a NIC has finished. Accepts any future. */
void transfer_poll(covey_future *future);

/* ---- peer_transfer.c ---- */

/* Needs no lock. It starts when it is first woken. */
struct peer_transfer *peer_transfer_init(struct transfer *transfer, size_t index);

/* For a cancel, a deadline or the transport's end. */
void peer_transfer_interrupt(struct peer_transfer *peer_transfer, covey_status status);

/* Wakes it with the outcome of what it waited for. It keeps its first failure and message. */
void peer_transfer_resume(struct peer_transfer *peer_transfer, covey_status status);

static inline void peer_transfer_wake(struct peer_transfer *peer_transfer)
{
    step_schedule(peer_transfer->transfer->op.transport, &peer_transfer->user.step);
}

/* Asks the owner to do the peer transfer's atomic. */
covey_status peer_transfer_ask_owner(struct peer_transfer *peer_transfer);

transfer_report peer_transfer_report(const struct peer_transfer *peer_transfer);

/*
 * Moves the ranges as a plan's only run. No backend prepares anything for later runs, which saves
 * a visit to the setup thread.
 */
covey_future *transfer_once(covey_transport *transport, covey_access access,
                            const covey_range *ranges, size_t count,
                            const covey_transfer_options *given);

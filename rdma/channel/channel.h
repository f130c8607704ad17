/* A channel end, for the files that open it, run its operations and lend it to kernels. */
#pragma once

#include "rdma/channel/sender.h"
#include "rdma/engine/owner.h"
#include "rdma/gpu/order.h"

typedef enum {
    CHANNEL_NEW,
    CHANNEL_CONNECTING,
    CHANNEL_CONNECTED,
    CHANNEL_LENT,
    CHANNEL_FAILED, /* to connect */
} channel_state;

typedef enum {
    OP_SEND,
    OP_SEND_REGISTERED,
    OP_PUT,
    OP_DRAIN,
    OP_RECEIVE,
    OP_WAIT_SIGNAL,
} op_kind;

typedef struct {
    op_kind kind;
    char *data;
    covey_view source;
    uint64_t bytes;
    uint64_t offset; /* in the peer's window */
    uint64_t goal;   /* the signal; for a drain, how many writes must have retired */
} op_request;

/* Each role's thread has its own cache lines. */
struct covey_channel_op {
    _Alignas(64) covey_channel *channel;
    _Atomic bool open; /* guards the rest, and the role's cursors */
    op_request request;
    gpu_mark ready; /* the work in the default stream that a source on a GPU must follow */
    uint64_t moved;
    covey_duration timeout;
    int64_t deadline;
    backoff waiting;
};

struct covey_channel {
    channel_sender sender;
    resource owned; /* references: the sender's, and the program's after its owner has failed */
    _Atomic bool given_up; /* by a close or a failure */
    _Atomic channel_state state;
    uint64_t id, peer_id;
    covey_ring ring;
    covey_duration default_timeout, spin;
    covey_buffer *incoming, *staging, *window;
    covey_cursors cursors; /* but `posted`, which the sender keeps */
    covey_channel_op ops[COVEY_ROLE_TOTAL];
    struct lent_end *_Atomic lent;
    bool direct; /* the kernels store straight into the peer */

    tracked_future connect_step;
    int64_t connect_deadline;
    covey_future *connecting, *closing;
    covey_future *released; /* ends with `closing`, but never fails: the owner waits for it */
};

_Static_assert(sizeof(covey_channel) < 20 << 10, "docs/guarantees.md states what a failure keeps");

/*
 * The owner's failure may close the channel while another thread is in a call on it. So each call
 * holds the board and the rings, and fails if they have gone. channel_unhold() returns `status`.
 */
covey_status channel_hold(covey_channel *channel);

static inline covey_status channel_unhold(covey_channel *channel, covey_status status)
{
    sender_release(&channel->sender);
    return status;
}

/* Moves the state from `from` to `to`, or fails and says what the channel is doing instead. */
covey_status channel_enter(covey_channel *channel, channel_state from, channel_state to);

/* Takes a lent end back from its kernels once the GPU is idle. A failure aborts the channel. */
void channel_take_back(covey_channel *channel);

/* Fails on a thread that others depend on. */
covey_status channel_may_block(void);

static inline covey_duration channel_timeout(const covey_channel *channel, covey_duration timeout)
{
    return timeout ? timeout : channel->default_timeout;
}

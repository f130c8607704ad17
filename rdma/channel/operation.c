/* The host's operations. covey/device.cuh has the same ones for kernels. */
#include "base/clock.h"
#include "base/status.h"
#include "rdma/channel/channel.h"
#include "rdma/engine/copy.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A wait for up to this many bytes is likely to be short, and so spins longer. */
#define SMALL_BYTES ((uint64_t)64 << 10)

/* Moves what it can, and says in `went` whether anything moved. The caller words any failure. */
typedef covey_status op_advance_fn(covey_channel_op *op, bool *went);

static covey_status send_advance(covey_channel_op *op, bool *went)
{
    covey_channel *channel = op->channel;
    const op_request *request = &op->request;
    COVEY_TRY(sender_verdict(&channel->sender));
    uint64_t sent = channel->cursors.sent;
    uint64_t credit = word_load(&channel->sender.board->counters[COVEY_COUNTER_CREDIT]);
    uint64_t bytes = covey_ring_writable(&channel->ring, sent, credit, request->bytes - op->moved);
    *went = !request->bytes;
    if (!bytes || !sender_has_room(&channel->sender))
        return COVEY_OK;
    uint64_t offset = covey_ring_offset(&channel->ring, sent);
    covey_view source = {channel->staging, offset, bytes, COVEY_READ};
    if (request->kind == OP_SEND) {
        memcpy((char *)covey_buffer_data(source.buffer) + offset, request->data + op->moved, bytes);
    } else {
        source.buffer = request->source.buffer;
        source.offset = request->source.offset + op->moved;
    }
    sender_post(&channel->sender, source, offset,
                COVEY_COUNTER_READY + covey_ring_lane(&channel->ring, sent), sent + bytes);
    channel->cursors.sent += bytes;
    op->moved += bytes;
    *went = true;
    return COVEY_OK;
}

static covey_status put_advance(covey_channel_op *op, bool *went)
{
    covey_channel *channel = op->channel;
    const op_request *request = &op->request;
    COVEY_TRY(sender_verdict(&channel->sender));
    *went = sender_has_room(&channel->sender);
    if (!*went)
        return COVEY_OK;
    sender_post(&channel->sender, request->source, request->offset, COVEY_COUNTER_SIGNAL,
                request->goal);
    channel->cursors.signalled = request->goal;
    op->moved = request->bytes;
    return COVEY_OK;
}

/* A failure cancels the writes, and is reported only when they have let go of their sources. */
static covey_status drain_advance(covey_channel_op *op, bool *went)
{
    channel_sender *sender = &op->channel->sender;
    bool aborted = word_load(&sender->board->aborted);
    bool failed = aborted || word_load(&sender->board->lost);
    bool settled = failed && !sender_reads_sources(sender);
    *went = !aborted && word_load(&sender->board->retired) >= op->request.goal;
    return !*went && settled ? sender_verdict(sender) : COVEY_OK;
}

/* Reads a counter, and says in `verdict` whether it can still rise. An abort voids it. */
static uint64_t counter_poll(const channel_sender *sender, uint32_t counter, covey_status *verdict)
{
    *verdict = sender_verdict(sender); /* first: the peer wrote its last counters before it ended */
    if (*verdict != COVEY_OK && word_load(&sender->board->aborted))
        return 0;
    return word_load(&sender->board->counters[counter]);
}

static covey_status receive_advance(covey_channel_op *op, bool *went)
{
    covey_channel *channel = op->channel;
    const covey_ring *ring = &channel->ring;
    uint64_t received = channel->cursors.received;
    covey_status verdict;
    uint64_t ready = counter_poll(&channel->sender,
                                  COVEY_COUNTER_READY + covey_ring_lane(ring, received), &verdict);
    uint64_t bytes = covey_ring_readable(ring, received, ready, op->request.bytes - op->moved);
    *went = bytes || !op->request.bytes;
    if (!bytes)
        return *went ? COVEY_OK : verdict;
    const char *incoming = covey_buffer_data(channel->incoming);
    bulk_copy(op->request.data + op->moved, 0, incoming + covey_ring_offset(ring, received), 0,
              bytes, 1, op->request.bytes);
    bulk_copy_end();
    op->moved += bytes;
    channel->cursors.received = received += bytes;
    if (covey_ring_owes_credit(ring, received) && verdict == COVEY_OK)
        sender_raise(&channel->sender, COVEY_COUNTER_CREDIT, received);
    return COVEY_OK;
}

static covey_status signal_advance(covey_channel_op *op, bool *went)
{
    covey_status verdict;
    *went = counter_poll(&op->channel->sender, COVEY_COUNTER_SIGNAL, &verdict) >= op->request.goal;
    return *went ? COVEY_OK : verdict;
}

static const struct {
    const char *name;
    uint32_t role;
    covey_step last;
    op_advance_fn *advance;
} kinds[] = {
    [OP_SEND] = {"send", COVEY_ROLE_SEND, COVEY_STEP_DONE, send_advance},
    [OP_SEND_REGISTERED] = {"send", COVEY_ROLE_SEND, COVEY_STEP_POSTED, send_advance},
    [OP_PUT] = {"put", COVEY_ROLE_SEND, COVEY_STEP_POSTED, put_advance},
    [OP_DRAIN] = {"drain", COVEY_ROLE_DRAIN, COVEY_STEP_DRAINED, drain_advance},
    [OP_RECEIVE] = {"receive", COVEY_ROLE_RECEIVE, COVEY_STEP_DONE, receive_advance},
    [OP_WAIT_SIGNAL] = {"wait for a signal", COVEY_ROLE_SIGNAL, COVEY_STEP_DONE, signal_advance},
};

/* ---- Resumable forms ---- */

static covey_status range_check(const char *what, uint64_t offset, uint64_t bytes, uint64_t size)
{
    if (offset <= size && bytes <= size - offset)
        return COVEY_OK;
    return fail(COVEY_OUT_OF_BOUNDS,
                "%" PRIu64 " bytes at %" PRIu64 " do not fit in %s, which has %" PRIu64, bytes,
                offset, what, size);
}

static covey_status request_check(const covey_channel *channel, const op_request *request)
{
    const covey_view *source = &request->source;
    if (request->bytes && !request->data && !source->buffer)
        return fail(COVEY_INVALID, "the %s's memory is NULL", kinds[request->kind].name);
    if (source->buffer)
        COVEY_TRY(range_check("the source's buffer", source->offset, source->bytes,
                              covey_buffer_handle(source->buffer)->bytes));
    if (source->access && !(source->access & COVEY_READ))
        return fail(COVEY_DENIED, "the source's view may not be read");
    if (request->kind == OP_RECEIVE && covey_buffer_handle(channel->incoming)->device != COVEY_HOST)
        return fail(COVEY_INVALID, "the channel's ring is on a GPU, so only kernels receive from "
                                   "it: leave ring_device unset to receive on the host");
    if (request->kind != OP_PUT)
        return COVEY_OK;
    if (request->bytes && !channel->sender.peer_window.owner)
        return fail(COVEY_OUT_OF_BOUNDS, "the peer created its end of the channel with no window");
    if (request->goal < channel->cursors.signalled)
        return fail(COVEY_INVALID, "the signal may not go down from %" PRIu64 " to %" PRIu64,
                    channel->cursors.signalled, request->goal);
    return range_check("the peer's window", request->offset, request->bytes,
                       channel->sender.peer_window.bytes);
}

static covey_status source_mark(const covey_view *source, gpu_mark *ready)
{
    uint64_t gpus = source->buffer ? gpu_bit(covey_buffer_handle(source->buffer)->device) : 0;
    gpu_order order = gpu_order_of(NULL, NULL, gpus);
    return gpus ? order_mark(&order, ready) : COVEY_OK;
}

static covey_status op_advance(covey_channel_op *op, bool *went)
{
    if (op->ready.event) {
        covey_status status = mark_query(&op->ready);
        if (status != COVEY_OK)
            return status == COVEY_PENDING ? COVEY_OK : status;
        mark_clear(&op->ready);
    }
    return sender_explain(&op->channel->sender, kinds[op->request.kind].advance(op, went));
}

static void op_close(covey_channel_op *op)
{
    mark_clear(&op->ready);
    atomic_store_explicit(&op->open, false, memory_order_release); /* to op_open_held() */
}

static covey_status op_open_held(covey_channel *channel, op_request request, covey_duration timeout,
                                 covey_channel_op **opened)
{
    covey_channel_op *op = &channel->ops[kinds[request.kind].role];
    /*
     * Set `open` and then read the state. lend_held() sets the state and then reads `open`, so an
     * operation and a lend cannot both start.
     */
    if (atomic_exchange(&op->open, true))
        return fail(COVEY_INVALID, "cannot start a %s: the one before has not taken its last step",
                    kinds[request.kind].name);
    covey_status status = channel_enter(channel, CHANNEL_CONNECTED, CHANNEL_CONNECTED);
    if (status == COVEY_OK)
        status = request_check(channel, &request);
    if (status == COVEY_OK)
        status = source_mark(&request.source, &op->ready);
    if (status != COVEY_OK) {
        op_close(op);
        return status;
    }
    if (request.kind == OP_DRAIN)
        request.goal = sender_posted(&channel->sender);
    op->request = request;
    op->moved = 0;
    op->waiting.spin = channel->spin * (request.bytes <= SMALL_BYTES ? SPINS_FOR_AN_ANSWER : 1);
    op->timeout = channel_timeout(channel, timeout);
    op->deadline = clock_after(op->timeout);
    *opened = op;
    return COVEY_OK;
}

static covey_status op_open(covey_channel *channel, op_request request, covey_duration timeout,
                            covey_channel_op **opened)
{
    if (!channel || !opened)
        return fail(COVEY_INVALID, "the channel or the place for the operation is NULL");
    COVEY_TRY(channel_hold(channel));
    return channel_unhold(channel, op_open_held(channel, request, timeout, opened));
}

/*
 * An operation has passed its deadline. If it has moved bytes the stream is broken, so the channel
 * is aborted. A drain then goes on until no write reads the program's memory.
 */
static covey_status op_expire(covey_channel_op *op)
{
    char message[128];
    (void)snprintf(message, sizeof message, "a channel's %s did not end within %g s",
                   kinds[op->request.kind].name, op->timeout > 0 ? clock_seconds(op->timeout) : 0);
    if (op->moved || op->request.kind == OP_DRAIN)
        sender_abort(&op->channel->sender, fail(COVEY_DEADLINE, "%s", message));
    if (op->request.kind == OP_DRAIN && sender_reads_sources(&op->channel->sender))
        return COVEY_OK;
    return fail(COVEY_DEADLINE, "%s%s", message,
                word_load(&op->channel->sender.board->aborted) ? ", and the channel is aborted"
                                                               : "");
}

static covey_status op_hold(const covey_channel_op *op)
{
    if (!op || !atomic_load_explicit(&op->open, memory_order_relaxed))
        return fail(COVEY_INVALID, "the operation is NULL or has ended");
    return channel_hold(op->channel);
}

static covey_status op_progress(covey_channel_op *op, covey_step *step)
{
    channel_sender *sender = &op->channel->sender;
    bool went = false;
    covey_status status = op_advance(op, &went);
    /* A drain that has expired meets its own abort, and reports the deadline instead. */
    bool expired = status == COVEY_CANCELLED && op->request.kind == OP_DRAIN &&
                   word_load(&sender->board->aborted) == COVEY_DEADLINE;
    if (!went && (status == COVEY_OK || expired) && clock_now() >= op->deadline)
        status = op_expire(op);
    bool last = went && op->moved == op->request.bytes;
    if (status == COVEY_OK && last)
        *step = kinds[op->request.kind].last;
    else if (status == COVEY_OK)
        *step = went ? COVEY_STEP_PROGRESSED : COVEY_STEP_WAITING;
    if (went || status != COVEY_OK)
        backoff_reset(&op->waiting);
    if (last || status != COVEY_OK)
        op_close(op);
    return status;
}

covey_status covey_channel_progress(covey_channel_op *op, covey_step *step)
{
    if (!step)
        return fail(COVEY_INVALID, "the place for the step is NULL");
    COVEY_TRY(op_hold(op));
    return channel_unhold(op->channel, op_progress(op, step));
}

uint64_t covey_channel_cancel(covey_channel_op *op)
{
    if (op_hold(op) != COVEY_OK)
        return 0;
    uint64_t moved = op->moved;
    backoff_reset(&op->waiting);
    op_close(op);
    (void)channel_unhold(op->channel, COVEY_OK);
    return moved;
}

covey_status covey_channel_send_init(covey_channel *channel, const void *data, uint64_t bytes,
                                     covey_duration timeout, covey_channel_op **op)
{
    op_request request = {.kind = OP_SEND, .data = (char *)data, .bytes = bytes};
    return op_open(channel, request, timeout, op);
}

covey_status covey_channel_send_registered_init(covey_channel *channel, covey_view source,
                                                covey_duration timeout, covey_channel_op **op)
{
    op_request request = {.kind = OP_SEND_REGISTERED, .source = source, .bytes = source.bytes};
    return op_open(channel, request, timeout, op);
}

covey_status covey_channel_put_init(covey_channel *channel, covey_view source, uint64_t offset,
                                    uint64_t signal, covey_duration timeout, covey_channel_op **op)
{
    op_request request = {
        .kind = OP_PUT, .source = source, .bytes = source.bytes, .offset = offset, .goal = signal};
    return op_open(channel, request, timeout, op);
}

covey_status covey_channel_drain_init(covey_channel *channel, covey_duration timeout,
                                      covey_channel_op **op)
{
    return op_open(channel, (op_request){.kind = OP_DRAIN}, timeout, op);
}

covey_status covey_channel_receive_init(covey_channel *channel, void *data, uint64_t bytes,
                                        covey_duration timeout, covey_channel_op **op)
{
    op_request request = {.kind = OP_RECEIVE, .data = data, .bytes = bytes};
    return op_open(channel, request, timeout, op);
}

covey_status covey_channel_wait_signal_init(covey_channel *channel, uint64_t signal,
                                            covey_duration timeout, covey_channel_op **op)
{
    return op_open(channel, (op_request){.kind = OP_WAIT_SIGNAL, .goal = signal}, timeout, op);
}

/* ---- Blocking forms ---- */

covey_status channel_may_block(void)
{
    if (!thread_must_not_block)
        return COVEY_OK;
    return fail(COVEY_INVALID, "a pool worker or a callback may not block on a channel: use the "
                               "resumable forms, or give the actor a dedicated thread");
}

static covey_status op_finish(covey_channel_op *op)
{
    for (;;) {
        covey_step step = COVEY_STEP_WAITING;
        COVEY_TRY(op_progress(op, &step));
        if (step >= COVEY_STEP_DONE)
            return COVEY_OK;
        if (step == COVEY_STEP_WAITING) {
            bool aborting = word_load(&op->channel->sender.board->aborted);
            backoff_pause(&op->waiting, aborting ? COVEY_FOREVER : op->deadline);
        }
    }
}

covey_status covey_channel_finish(covey_channel_op *op)
{
    COVEY_TRY(channel_may_block());
    COVEY_TRY(op_hold(op));
    return channel_unhold(op->channel, op_finish(op));
}

static covey_status op_run(covey_channel *channel, op_request request, covey_duration timeout)
{
    covey_channel_op *op;
    COVEY_TRY(channel_may_block());
    COVEY_TRY(op_open(channel, request, timeout, &op));
    return covey_channel_finish(op);
}

covey_status covey_channel_send(covey_channel *channel, const void *data, uint64_t bytes,
                                covey_duration timeout)
{
    return op_run(channel, (op_request){.kind = OP_SEND, .data = (char *)data, .bytes = bytes},
                  timeout);
}

/*
 * Posts and drains under one deadline. The drain is private, so that it cannot be refused, and runs
 * after a failure too if anything was posted.
 */
static covey_status finish_drained(covey_channel_op *op)
{
    covey_channel *channel = op->channel;
    covey_channel_op drain = {.channel = channel,
                              .open = true,
                              .request = {.kind = OP_DRAIN},
                              .timeout = op->timeout,
                              .deadline = op->deadline,
                              .waiting = op->waiting};
    uint64_t before = sender_posted(&channel->sender);
    covey_status status = covey_channel_finish(op);
    drain.request.goal = sender_posted(&channel->sender);
    if (status == COVEY_OK)
        return covey_channel_finish(&drain);
    if (drain.request.goal == before)
        return status;
    char message[2 * SENDER_CAUSE_BYTES];
    (void)snprintf(message, sizeof message, "%s", covey_error());
    (void)covey_channel_finish(&drain);
    return fail(status, "%s", message);
}

covey_status covey_channel_send_registered(covey_channel *channel, covey_view source,
                                           covey_duration timeout)
{
    covey_channel_op *op;
    COVEY_TRY(channel_may_block());
    COVEY_TRY(covey_channel_send_registered_init(channel, source, timeout, &op));
    return finish_drained(op);
}

covey_status covey_channel_put(covey_channel *channel, covey_view source, uint64_t offset,
                               uint64_t signal, covey_duration timeout)
{
    covey_channel_op *op;
    COVEY_TRY(channel_may_block());
    COVEY_TRY(covey_channel_put_init(channel, source, offset, signal, timeout, &op));
    return finish_drained(op);
}

covey_status covey_channel_drain(covey_channel *channel, covey_duration timeout)
{
    return op_run(channel, (op_request){.kind = OP_DRAIN}, timeout);
}

covey_status covey_channel_receive(covey_channel *channel, void *data, uint64_t bytes,
                                   covey_duration timeout)
{
    return op_run(channel, (op_request){.kind = OP_RECEIVE, .data = data, .bytes = bytes}, timeout);
}

covey_status covey_channel_wait_signal(covey_channel *channel, uint64_t signal,
                                       covey_duration timeout)
{
    return op_run(channel, (op_request){.kind = OP_WAIT_SIGNAL, .goal = signal}, timeout);
}

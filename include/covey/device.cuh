/*
 * Channels from inside GPU kernels, for compute capability 7.0 and later. Nothing here is linked.
 *
 * The calls are those of covey/channel.h, on an end from covey_channel_lend(). A thread block makes
 * each one together: all of its threads, with the same arguments, and all get the same answer. A
 * call begins and ends with a block-wide barrier, so it sees what the block wrote, and the block
 * sees what it received. Data lies in global or shared memory, at any alignment. One block may send
 * while another receives; a second block in the same role gets COVEY_INVALID.
 *
 * Every wait ends: with the peer's death, an abort or the timeout. covey_channel_reclaim() gives
 * the cause in words. Once the channel has failed any source may be overwritten, and freed after
 * the reclaim. Misuse, or a timeout that leaves the channel usable, frees no earlier call's source.
 */
#ifndef COVEY_DEVICE_CUH
#define COVEY_DEVICE_CUH

#include <covey/channel_protocol.h>
#include <covey/device_block.cuh>

/** An open operation. Each thread has its own copy, and only these calls use its fields. */
typedef struct covey_device_op {
    covey_device_channel *channel; /* NULL once it has ended */
    uint32_t role;
    bool registered, put;
    bool holds_role; /* false for the drain inside a blocking form */
    char *data;
    uint64_t bytes, moved;
    uint64_t offset; /* in the peer's window */
    uint64_t signal;
    /* The rest is kept by the block's first thread alone. */
    uint64_t source; /* the index of the source that holds `data` */
    uint64_t drain_mark;
    uint64_t deadline;
} covey_device_op;

/* ---- Private, up to the resumable forms: these names may change. ---- */

/** @cond */

/* Sixteen bytes that start `skew` past an aligned address. */
COVEY_DEVICE_FN covey_vector covey_device_gather(const char *aligned, uint32_t skew)
{
    covey_vector near = covey_block_load_vector(aligned);
    if (!skew)
        return near;
    covey_vector far = covey_block_load_vector(aligned + 16);
    uint64_t a = skew < 8 ? near.low : near.high;
    uint64_t b = skew < 8 ? near.high : far.low;
    uint64_t c = skew < 8 ? far.low : far.high;
    uint32_t bits = skew % 8 * 8;
    covey_vector vector = {a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits)};
    return vector;
}

/* The middle goes in aligned vectors, and the edges in bytes: nothing outside a range is read. */
COVEY_DEVICE_FN void covey_device_copy(char *to, const char *from, uint64_t bytes)
{
    uint64_t rank = covey_block_rank(), stride = (uint64_t)covey_block_size() * 16;
    uint64_t head = -(uintptr_t)to % 16;
    uint32_t skew = (uint32_t)((uintptr_t)from + head) % 16;
    uint64_t margin = skew ? 16 : 0;
    head += margin;
    uint64_t middle = bytes > head + margin ? (bytes - head - margin) / 16 * 16 : 0;
    for (uint64_t edge = rank; edge < bytes - middle; edge += covey_block_size()) {
        uint64_t at = edge < head ? edge : edge + middle;
        to[at] = *(const volatile char *)(from + at);
    }
    uint64_t at = head + rank * 16;
    for (; at + 3 * stride < head + middle; at += 4 * stride) {
        covey_vector vectors[4];
        for (int i = 0; i < 4; i++)
            vectors[i] = covey_device_gather(from + at + i * stride - skew, skew);
        for (int i = 0; i < 4; i++)
            covey_block_store_vector(to + at + i * stride, vectors[i]);
    }
    for (; at < head + middle; at += stride)
        covey_block_store_vector(to + at, covey_device_gather(from + at - skew, skew));
}

/* What the first thread decides for the block. */
typedef struct covey_device_move {
    covey_status status;
    bool go;
    uint64_t bytes;
    char *to; /* NULL: nothing to copy */
    const char *from;
} covey_device_move;

/* Gives every thread the first thread's `move`. A barrier must lie between two calls. */
COVEY_DEVICE_FN covey_device_move covey_device_share(covey_device_move move)
{
    __shared__ covey_device_move shared;
    if (covey_block_rank() == 0)
        shared = move;
    covey_block_sync();
    return shared;
}

/*
 * Acquires a word of the board, and says in `verdict` whether it can still rise. Loads from the
 * board cross the bus, so all of them start before any is used.
 */
COVEY_DEVICE_FN uint64_t covey_device_poll(const covey_board *board, const covey_word *word,
                                           covey_status *verdict)
{
    const uint64_t *ending = &board->counters[COVEY_COUNTER_ENDED].value;
    uint64_t aborted = covey_block_load(&board->aborted.value);
    uint64_t ended = covey_block_load(ending);
    uint64_t lost = covey_block_load(&board->lost.value);
    uint64_t value = covey_block_acquire(&word->value);
    *verdict = COVEY_OK;
    if (!(aborted | ended | lost))
        return value;
    covey_block_fence(); /* the peer wrote its last counters before it ended */
    *verdict = covey_board_verdict(aborted, covey_block_load(ending), lost);
    return aborted ? 0 : covey_block_acquire(&word->value);
}

COVEY_DEVICE_FN void covey_device_give_up(const covey_device_channel *channel, covey_status status)
{
    if (covey_block_load(&channel->board->aborted.value))
        return;
    covey_block_store(&channel->board->aborted.value, (uint64_t)status);
    if (channel->peer_board)
        covey_block_store(&channel->peer_board->counters[COVEY_COUNTER_ENDED].value,
                          (uint64_t)status);
    covey_block_fence(); /* so the host announces no piece whose source changes after this */
}

COVEY_DEVICE_FN bool covey_device_find_source(covey_device_op *op)
{
    for (op->source = 0; op->source < op->channel->source_count; op->source++) {
        covey_source source = op->channel->sources[op->source];
        uint64_t offset = (uintptr_t)op->data - (uintptr_t)source.data;
        if (offset <= source.bytes && op->bytes <= source.bytes - offset)
            return true;
    }
    return false;
}

COVEY_DEVICE_FN covey_status covey_device_admit(covey_device_op *op, covey_duration timeout)
{
    covey_device_channel *channel = op->channel;
    if (!channel || (op->bytes && !op->data))
        return COVEY_INVALID;
    if (channel->size < sizeof *channel)
        return COVEY_INCOMPATIBLE;
    if (op->registered && op->bytes && !covey_device_find_source(op))
        return COVEY_OUT_OF_BOUNDS;
    uint64_t window = channel->peer_window_bytes;
    if (op->put && (op->offset > window || op->bytes > window - op->offset))
        return COVEY_OUT_OF_BOUNDS;
    if (!covey_block_lock(&channel->open[op->role]))
        return COVEY_INVALID;
    if (op->put && op->signal < covey_block_load(&channel->cursors.signalled)) {
        covey_block_unlock(&channel->open[op->role]);
        return COVEY_INVALID;
    }
    op->drain_mark = covey_block_load(&channel->cursors.posted);
    if (timeout >= 0) /* or it stays 0, which has passed */
        op->deadline = covey_block_now() + (uint64_t)(timeout ? timeout : channel->default_timeout);
    return COVEY_OK;
}

COVEY_DEVICE_FN covey_device_op covey_device_describe(covey_device_channel *channel, uint32_t role,
                                                      const void *data, uint64_t bytes)
{
    covey_device_op op = {channel, role, false, false, true, (char *)data, bytes, 0, 0, 0, 0, 0, 0};
    return op;
}

COVEY_DEVICE_FN covey_status covey_device_open(covey_device_op *op, covey_duration timeout)
{
    covey_device_move move = {COVEY_OK, false, 0, NULL, NULL};
    if (covey_block_rank() == 0)
        move.status = covey_device_admit(op, timeout);
    covey_status status = covey_device_share(move).status;
    covey_block_sync();
    if (status != COVEY_OK)
        op->channel = NULL;
    return status;
}

COVEY_DEVICE_FN bool covey_device_is_small_put(const covey_device_op *op)
{
    return op->put && op->bytes <= COVEY_SMALL_PUT_BYTES;
}

COVEY_DEVICE_FN void covey_device_plan_send(const covey_device_op *op, covey_device_move *move)
{
    const covey_device_channel *channel = op->channel;
    const covey_board *board = channel->board;
    uint64_t sent = covey_block_load(&channel->cursors.sent);
    uint64_t posted = covey_block_load(&channel->cursors.posted);
    /* No acquire: the proxy has read a request long before its write retires. */
    uint64_t retired = covey_block_load(&board->retired.value);
    uint64_t credit =
        covey_device_poll(board, &board->counters[COVEY_COUNTER_CREDIT], &move->status);
    if (move->status != COVEY_OK || posted - retired == COVEY_CHANNEL_WRITES)
        return;
    move->bytes = op->put
                      ? op->bytes
                      : covey_ring_writable(&channel->ring, sent, credit, op->bytes - op->moved);
    move->go = move->bytes || !op->bytes;
    move->from = op->data + op->moved;
    if (!move->bytes)
        return;
    if (op->put && channel->peer_board)
        move->to = channel->peer_window + op->offset;
    else if (covey_device_is_small_put(op))
        move->to = channel->board->requests[posted % COVEY_CHANNEL_WRITES].small_put;
    else if (!op->registered || channel->peer_board)
        move->to = channel->outgoing + covey_ring_offset(&channel->ring, sent);
}

COVEY_DEVICE_FN void covey_device_plan_drain(const covey_device_op *op, covey_device_move *move)
{
    const covey_board *board = op->channel->board;
    covey_status verdict;
    uint64_t retired = covey_device_poll(board, &board->retired, &verdict);
    /* A store to a dead peer succeeds, so direct stores count only if it lives or has closed. */
    bool doubtful = op->channel->peer_board && verdict != COVEY_OK && verdict != COVEY_STOPPED;
    move->go = !doubtful && retired >= op->drain_mark;
    /* A peer that closes may still have writes to acknowledge: they end one way or the other. */
    if (!move->go && (verdict != COVEY_STOPPED || covey_block_load(&board->lost.value)))
        move->status = verdict;
}

COVEY_DEVICE_FN void covey_device_plan_receive(const covey_device_op *op, covey_device_move *move)
{
    const covey_device_channel *channel = op->channel;
    uint64_t received = covey_block_load(&channel->cursors.received);
    uint32_t counter = COVEY_COUNTER_READY + covey_ring_lane(&channel->ring, received);
    covey_status verdict;
    uint64_t ready =
        covey_device_poll(channel->board, &channel->board->counters[counter], &verdict);
    move->bytes = covey_ring_readable(&channel->ring, received, ready, op->bytes - op->moved);
    move->go = move->bytes || !op->bytes;
    move->status = move->go ? COVEY_OK : verdict;
    move->from = channel->incoming + covey_ring_offset(&channel->ring, received);
    move->to = move->bytes ? op->data + op->moved : NULL;
}

COVEY_DEVICE_FN void covey_device_plan_signal(const covey_device_op *op, covey_device_move *move)
{
    const covey_board *board = op->channel->board;
    covey_status verdict;
    uint64_t signal = covey_device_poll(board, &board->counters[COVEY_COUNTER_SIGNAL], &verdict);
    move->go = signal >= op->signal;
    move->status = move->go ? COVEY_OK : verdict;
}

COVEY_DEVICE_FN void covey_device_plan(const covey_device_op *op, covey_device_move *move)
{
    if (op->role == COVEY_ROLE_SEND)
        covey_device_plan_send(op, move);
    else if (op->role == COVEY_ROLE_DRAIN)
        covey_device_plan_drain(op, move);
    else if (op->role == COVEY_ROLE_RECEIVE)
        covey_device_plan_receive(op, move);
    else
        covey_device_plan_signal(op, move);

    if (move->go || move->status != COVEY_OK || covey_block_now() < op->deadline)
        return;
    move->status = COVEY_DEADLINE;
    if (op->moved || op->role == COVEY_ROLE_DRAIN)
        covey_device_give_up(op->channel, COVEY_DEADLINE);
}

COVEY_DEVICE_FN void covey_device_announce(const covey_device_op *op, uint64_t bytes)
{
    covey_device_channel *channel = op->channel;
    uint64_t sent = covey_block_load(&channel->cursors.sent);
    uint64_t offset = op->put ? op->offset : covey_ring_offset(&channel->ring, sent);
    uint64_t value = op->put ? op->signal : sent + bytes;
    uint32_t counter = op->put ? (uint32_t)COVEY_COUNTER_SIGNAL
                               : COVEY_COUNTER_READY + covey_ring_lane(&channel->ring, sent);
    covey_block_store(op->put ? &channel->cursors.signalled : &channel->cursors.sent, value);
    if (channel->peer_board) {
        covey_block_release(&channel->peer_board->counters[counter].value, value);
        return;
    }
    uint64_t posted = covey_block_load(&channel->cursors.posted);
    covey_request *request = &channel->board->requests[posted % COVEY_CHANNEL_WRITES];
    if (covey_device_is_small_put(op)) {
        request->source = COVEY_SOURCE_BOARD;
        request->source_offset = (uint64_t)(request->small_put - (char *)channel->board);
    } else if (op->registered) {
        request->source = op->source;
        request->source_offset =
            (uint64_t)(op->data + op->moved - channel->sources[op->source].data);
    } else {
        request->source = COVEY_SOURCE_STAGING;
        request->source_offset = offset;
    }
    request->target_offset = offset;
    request->bytes = bytes;
    request->counter = counter;
    request->value = value;
    covey_block_release(&request->number, posted + 1);
    covey_block_store(&channel->cursors.posted, posted + 1);
}

COVEY_DEVICE_FN void covey_device_consume(covey_device_channel *channel, uint64_t bytes)
{
    uint64_t received = covey_block_load(&channel->cursors.received) + bytes;
    covey_block_store(&channel->cursors.received, received);
    if (covey_ring_owes_credit(&channel->ring, received))
        covey_block_release(channel->peer_board
                                ? &channel->peer_board->counters[COVEY_COUNTER_CREDIT].value
                                : &channel->board->credit_due.value,
                            received);
}

/** @endcond */

/* ---- Resumable forms ---- */

/** Each init starts the call of the same name. `data` is in use until the operation has ended. */
COVEY_DEVICE_FN covey_status covey_device_send_init(covey_device_channel *channel, const void *data,
                                                    uint64_t bytes, covey_duration timeout,
                                                    covey_device_op *op)
{
    *op = covey_device_describe(channel, COVEY_ROLE_SEND, data, bytes);
    return covey_device_open(op, timeout);
}

/** The range lies in one of the lent sources, and is in use until a later drain has ended. */
COVEY_DEVICE_FN covey_status covey_device_send_registered_init(covey_device_channel *channel,
                                                               const void *source, uint64_t bytes,
                                                               covey_duration timeout,
                                                               covey_device_op *op)
{
    *op = covey_device_describe(channel, COVEY_ROLE_SEND, source, bytes);
    op->registered = true;
    return covey_device_open(op, timeout);
}

/** The range lies in one of the lent sources, and is in use until a later drain has ended. */
COVEY_DEVICE_FN covey_status covey_device_put_init(covey_device_channel *channel,
                                                   const void *source, uint64_t bytes,
                                                   uint64_t offset, uint64_t signal,
                                                   covey_duration timeout, covey_device_op *op)
{
    *op = covey_device_describe(channel, COVEY_ROLE_SEND, source, bytes);
    op->registered = op->put = true;
    op->offset = offset;
    op->signal = signal;
    return covey_device_open(op, timeout);
}

/** Covers the sends and puts that have been posted so far. */
COVEY_DEVICE_FN covey_status covey_device_drain_init(covey_device_channel *channel,
                                                     covey_duration timeout, covey_device_op *op)
{
    *op = covey_device_describe(channel, COVEY_ROLE_DRAIN, NULL, 0);
    return covey_device_open(op, timeout);
}

/** `data` is in use until the operation has ended. */
COVEY_DEVICE_FN covey_status covey_device_receive_init(covey_device_channel *channel, void *data,
                                                       uint64_t bytes, covey_duration timeout,
                                                       covey_device_op *op)
{
    *op = covey_device_describe(channel, COVEY_ROLE_RECEIVE, data, bytes);
    return covey_device_open(op, timeout);
}

/** Ends once this end's signal is at least `signal`. */
COVEY_DEVICE_FN covey_status covey_device_wait_signal_init(covey_device_channel *channel,
                                                           uint64_t signal, covey_duration timeout,
                                                           covey_device_op *op)
{
    *op = covey_device_describe(channel, COVEY_ROLE_SIGNAL, NULL, 0);
    op->signal = signal;
    return covey_device_open(op, timeout);
}

/** Never waits. A kernel must take each operation to a last step or a failure before it ends. */
COVEY_DEVICE_FN covey_status covey_device_progress(covey_device_op *op, covey_step *step)
{
    if (!op->channel)
        return COVEY_INVALID;
    bool first = covey_block_rank() == 0;
    covey_device_move move = {COVEY_OK, false, 0, NULL, NULL};
    if (first)
        covey_device_plan(op, &move);
    move = covey_device_share(move);
    if (move.to) {
        covey_device_copy(move.to, move.from, move.bytes);
        covey_block_sync();
    }
    if (first && op->role == COVEY_ROLE_SEND && (move.bytes || (move.go && op->put)))
        covey_device_announce(op, move.bytes);
    if (first && op->role == COVEY_ROLE_RECEIVE && move.bytes)
        covey_device_consume(op->channel, move.bytes);
    op->moved += move.bytes;

    bool last = move.go && op->moved == op->bytes;
    if (last || move.status != COVEY_OK) {
        if (first && op->holds_role)
            covey_block_unlock(&op->channel->open[op->role]);
        op->channel = NULL;
    }
    covey_block_sync();
    if (move.status != COVEY_OK)
        return move.status;
    if (!last)
        *step = move.go ? COVEY_STEP_PROGRESSED : COVEY_STEP_WAITING;
    else if (op->role == COVEY_ROLE_DRAIN)
        *step = COVEY_STEP_DRAINED;
    else
        *step = op->registered ? COVEY_STEP_POSTED : COVEY_STEP_DONE;
    return COVEY_OK;
}

/** Spins until `op` has taken its last step. */
COVEY_DEVICE_FN covey_status covey_device_finish(covey_device_op *op)
{
    for (covey_step step = COVEY_STEP_WAITING; step < COVEY_STEP_DONE;)
        COVEY_TRY(covey_device_progress(op, &step));
    return COVEY_OK;
}

/* ---- Blocking forms ---- */

/** Staged send of any memory that the block reaches, which is free again on return. */
COVEY_DEVICE_FN covey_status covey_device_send(covey_device_channel *channel, const void *data,
                                               uint64_t bytes, covey_duration timeout)
{
    covey_device_op op;
    COVEY_TRY(covey_device_send_init(channel, data, bytes, timeout, &op));
    return covey_device_finish(&op);
}

/** Waits until the sources of all sends and puts so far are free. */
COVEY_DEVICE_FN covey_status covey_device_drain(covey_device_channel *channel,
                                                covey_duration timeout)
{
    covey_device_op op;
    COVEY_TRY(covey_device_drain_init(channel, timeout, &op));
    return covey_device_finish(&op);
}

/** @cond */

/*
 * Private. Posts and drains under one deadline; direct stores have nothing left to drain. The drain
 * holds no role, so that it cannot be refused once the source is in use.
 */
COVEY_DEVICE_FN covey_status covey_device_finish_drained(covey_device_op *op)
{
    covey_device_channel *channel = op->channel;
    COVEY_TRY(covey_device_finish(op));
    if (channel->peer_board)
        return COVEY_OK;
    covey_device_op drain = covey_device_describe(channel, COVEY_ROLE_DRAIN, NULL, 0);
    drain.holds_role = false;
    if (covey_block_rank() == 0)
        drain.drain_mark = covey_block_load(&channel->cursors.posted);
    drain.deadline = op->deadline;
    return covey_device_finish(&drain);
}

/** @endcond */

/** Sends straight from one of the lent sources, and drains. */
COVEY_DEVICE_FN covey_status covey_device_send_registered(covey_device_channel *channel,
                                                          const void *source, uint64_t bytes,
                                                          covey_duration timeout)
{
    covey_device_op op;
    COVEY_TRY(covey_device_send_registered_init(channel, source, bytes, timeout, &op));
    return covey_device_finish_drained(&op);
}

/** Writes from a lent source to `offset` in the peer's window, raises its signal, and drains. */
COVEY_DEVICE_FN covey_status covey_device_put(covey_device_channel *channel, const void *source,
                                              uint64_t bytes, uint64_t offset, uint64_t signal,
                                              covey_duration timeout)
{
    covey_device_op op;
    COVEY_TRY(covey_device_put_init(channel, source, bytes, offset, signal, timeout, &op));
    return covey_device_finish_drained(&op);
}

/** Fills `data` with the stream's next `bytes`. */
COVEY_DEVICE_FN covey_status covey_device_receive(covey_device_channel *channel, void *data,
                                                  uint64_t bytes, covey_duration timeout)
{
    covey_device_op op;
    COVEY_TRY(covey_device_receive_init(channel, data, bytes, timeout, &op));
    return covey_device_finish(&op);
}

/** Waits until the peer's puts have raised this end's signal to at least `signal`. */
COVEY_DEVICE_FN covey_status covey_device_wait_signal(covey_device_channel *channel,
                                                      uint64_t signal, covey_duration timeout)
{
    covey_device_op op;
    COVEY_TRY(covey_device_wait_signal_init(channel, signal, timeout, &op));
    return covey_device_finish(&op);
}

#endif

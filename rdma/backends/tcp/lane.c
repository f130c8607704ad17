#include "rdma/backends/tcp/lane.h"

#include "base/status.h"
#include "conn/tls.h"
#include "rdma/backends/tcp/frame.h"
#include "rdma/engine/backend_support.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* On an idle lane, a read's request or a write up to this size is sent by the submitting thread. */
#define DIRECT_BYTES ((uint64_t)32 << 10)

/* Budgets are in bytes: the least that allows a send, and what a receive costs beyond its own. */
#define ONE_SYSCALL 1
#define SYSCALL_COST_BYTES (32 << 10)

/* What one lane may move in each direction before the thread's others have a turn. */
#define TURN_BYTES ((ssize_t)1 << 20)

/*
 * The poller can read a request's answer before the thread that sent its last bytes is back from
 * the system call. Whichever of the two comes second ends the batch.
 */
typedef enum {
    BATCH_SENDING,
    BATCH_SENT,     /* on_bytes() ends it */
    BATCH_ANSWERED, /* during that system call, so frame_settle() ends it */
} pending_state;

/* In a batch's scratch space. */
typedef struct {
    list_node node;
    pending_state state;
    bool writes;
    bool bad_here, bad_there; /* a page at that end could not be read or written */
} pending_batch;

typedef enum {
    AWAITING_HEAD,
    AWAITING_SPANS,
    AWAITING_BYTES,
} receive_state;

struct tcp_lane {
    polled socket;
    tcp_link *link;
    uint32_t index;
    poller *thread;
    data_socket *request;
    lane_stream wire; /* set before the lane is watched */

    small_lock lock;
    list_node outgoing, pending;
    bool watched, wants_writing;
    bool sending; /* a thread has the first frame */
    bool failed;

    /* The poller's own. */
    receive_state state;
    run_cursor cursor;
    struct {
        frame_head head;
        frame_span more[TCP_BATCH_PIECES - 1];
    } in;
    byte_run runs[TCP_BATCH_PIECES + 1];
    size_t memory_runs;  /* how many of those are registered memory, in AWAITING_BYTES */
    bool bad_page;       /* some of it could not be written */
    uint8_t peer_padded; /* the byte that ends FRAME_DATA */
};

static const char early_answer[] = "the peer answered a request before it had been sent";

static covey_batch *batch_of(list_node *node)
{
    return CONTAINER_OF(CONTAINER_OF(node, pending_batch, node), covey_batch, scratch);
}

static void lane_fail(tcp_lane *lane, const char *why)
{
    lock_take(&lane->lock);
    bool first = !lane->failed;
    lane->failed = true;
    if (lane->watched)
        (void)poller_watch(lane->thread, &lane->socket, EPOLL_CTL_DEL, false);
    lane->watched = false;
    lock_drop(&lane->lock);
    if (first)
        covey_lane_failed(lane->link->pair, lane->index, why);
}

static void batch_end(pending_batch *request)
{
    covey_batch *batch = batch_of(&request->node);
    bool bad = request->bad_here || request->bad_there;
    batch->done(batch, bad ? fail_bad_memory(request->bad_here) : COVEY_OK);
}

/* ---- Sending ---- */

static void interest_update(tcp_lane *lane)
{
    assert_locked(&lane->lock);
    bool wanted = !list_empty(&lane->outgoing) && !lane->sending;
    if (lane->watched && wanted != lane->wants_writing &&
        poller_watch(lane->thread, &lane->socket, EPOLL_CTL_MOD, wanted) == 0)
        lane->wants_writing = wanted;
}

/*
 * Under the lane's lock, after a system call on the first frame. If the frame's answer came during
 * that call, its batch goes on `ended`. Returns false if that answer came too early to be true.
 */
static bool frame_settle(tcp_lane *lane, frame_out *frame, list_node *ended)
{
    pending_batch *request = frame->batch ? (pending_batch *)frame->batch->scratch : NULL;
    bool done = runs_done(&frame->cursor), answered = request && request->state == BATCH_ANSWERED;
    if (request) {
        request->state = done ? BATCH_SENT : BATCH_SENDING;
        request->bad_here |= frame->padded;
    }
    if (answered)
        list_append(done ? ended : &lane->pending, &request->node);
    if (done) {
        list_remove(&frame->node);
        frame_free(frame);
    }
    return done || !answered;
}

/* Sends up to about `budget` bytes, unless another thread is at it. Returns unlocked. */
static void lane_send(tcp_lane *lane, ssize_t budget)
{
    int error = 0;
    bool sound = true;
    list_node ended;
    list_init(&ended);
    while (budget > 0 && !error && sound && lane->watched && !lane->sending &&
           !list_empty(&lane->outgoing)) {
        frame_out *frame = CONTAINER_OF(lane->outgoing.next, frame_out, node);
        lane->sending = true;
        lock_drop(&lane->lock);
        ssize_t sent = frame_send(frame, &lane->wire);
        error = sent < 0 ? (int)-sent : 0;
        budget -= sent;
        lock_take(&lane->lock);
        lane->sending = false;
        sound = frame_settle(lane, frame, &ended);
    }
    interest_update(lane);
    lock_drop(&lane->lock);
    if (!sound)
        lane_fail(lane, early_answer);
    else if (error && error != EAGAIN)
        lane_fail(lane, conn_stream_error_text(error));
    for (list_node *node; (node = list_shift(&ended));)
        batch_end(CONTAINER_OF(node, pending_batch, node));
}

covey_status tcp_lane_submit(tcp_lane *lane, covey_batch *batch, bool writes)
{
    frame_out *frame;
    COVEY_TRY(frame_request(batch, writes, &frame));
    pending_batch *waiting = (pending_batch *)batch->scratch;
    *waiting = (pending_batch){.writes = writes};
    bool brief = !writes || batch->bytes <= DIRECT_BYTES;
    lock_take(&lane->lock);
    brief &= list_empty(&lane->outgoing);
    list_append(&lane->pending, &waiting->node);
    list_append(&lane->outgoing, &frame->node);
    lane_send(lane, brief ? ONE_SYSCALL : 0);
    return COVEY_PENDING;
}

/* ---- Receiving. These return NULL, or what is wrong. ---- */

static void await(tcp_lane *lane, receive_state state, size_t run_count)
{
    lane->state = state;
    lane->cursor = runs_begin(lane->runs, run_count);
}

static void await_head(tcp_lane *lane)
{
    lane->runs[0] = (byte_run){(char *)&lane->in.head, sizeof lane->in.head, 1, 0};
    await(lane, AWAITING_HEAD, 1);
}

static const char *answer(tcp_lane *lane, uint32_t kind, size_t run_count)
{
    frame_out *frame = frame_answer(kind, lane->runs, run_count);
    if (!frame)
        return "out of memory";
    await_head(lane);
    lock_take(&lane->lock);
    list_append(&lane->outgoing, &frame->node);
    lane_send(lane, ONE_SYSCALL);
    return NULL;
}

static const char *spans_find(tcp_lane *lane, covey_access access)
{
    const frame_span *spans = (const frame_span *)((char *)&lane->in + offsetof(frame_head, spans));
    const char *fault = NULL;
    lock_take(&lane->link->lock);
    for (size_t i = 0; i < lane->in.head.count && !fault; i++) {
        const frame_span *span = &spans[i];
        const covey_region *memory = map_get(&lane->link->exports, span->key);
        if (memory && (memory->access & access) && span->bytes && span->rows &&
            span->rows <= UINT32_MAX && span->bytes <= UINT32_MAX &&
            rows_fit(span->offset, span->bytes, span->rows, span->stride, memory->bytes))
            lane->runs[i] = (byte_run){(char *)memory->data + span->offset, span->bytes, span->rows,
                                       span->stride};
        else
            fault = "the peer named memory that it was not lent";
    }
    lock_drop(&lane->link->lock);
    return fault;
}

static void await_bytes(tcp_lane *lane, size_t run_count)
{
    lane->bad_page = false;
    lane->peer_padded = 0;
    if (is_word(lane->runs, run_count)) {
        lane->bad_page = !word_store(lane->runs->base, lane->in.head.word);
        run_count = 0;
    }
    lane->memory_runs = run_count;
    if (run_count && lane->in.head.kind == FRAME_DATA)
        lane->runs[run_count++] = (byte_run){(char *)&lane->peer_padded, 1, 1, 0};
    await(lane, AWAITING_BYTES, run_count);
}

static const char *on_spans(tcp_lane *lane)
{
    bool writes = lane->in.head.kind == FRAME_WRITE;
    const char *fault = spans_find(lane, writes ? COVEY_WRITE : COVEY_READ);
    if (fault || !writes)
        return fault ? fault : answer(lane, FRAME_DATA, lane->in.head.count);
    await_bytes(lane, lane->in.head.count);
    return NULL;
}

static const char *on_head(tcp_lane *lane)
{
    const frame_head *head = &lane->in.head;
    if (head->kind == FRAME_WRITE || head->kind == FRAME_READ) {
        if (!head->count || head->count > TCP_BATCH_PIECES)
            return "the peer sent a malformed request";
        lane->runs[0] =
            (byte_run){(char *)lane->in.more, (head->count - 1) * sizeof(frame_span), 1, 0};
        await(lane, AWAITING_SPANS, head->count > 1);
        return NULL;
    }
    lock_take(&lane->lock);
    list_node *oldest = list_empty(&lane->pending) ? NULL : lane->pending.next;
    lock_drop(&lane->lock);
    if (!oldest)
        return "the peer answered what was not asked";
    uint32_t expected =
        CONTAINER_OF(oldest, pending_batch, node)->writes ? FRAME_WRITTEN : FRAME_DATA;
    if (head->kind != expected && head->kind != FRAME_FAULT)
        return "the peer answered what was not asked";
    const covey_batch *batch = batch_of(oldest);
    size_t count = head->kind == FRAME_DATA ? batch->count : 0;
    for (size_t i = 0; i < count; i++)
        lane->runs[i] = local_run(&batch->pieces[i]);
    await_bytes(lane, count);
    return NULL;
}

static bool is_being_sent(tcp_lane *lane, pending_batch *request)
{
    assert_locked(&lane->lock);
    return lane->sending &&
           CONTAINER_OF(lane->outgoing.next, frame_out, node)->batch == batch_of(&request->node);
}

static const char *on_bytes(tcp_lane *lane)
{
    if (lane->in.head.kind == FRAME_WRITE)
        return answer(lane, lane->bad_page ? FRAME_FAULT : FRAME_WRITTEN, 0);
    lock_take(&lane->lock);
    pending_batch *request = CONTAINER_OF(lane->pending.next, pending_batch, node);
    bool sent = request->state == BATCH_SENT, early = !sent && !is_being_sent(lane, request);
    if (!early) {
        list_remove(&request->node);
        request->state = BATCH_ANSWERED;
        request->bad_here |= lane->bad_page;
        request->bad_there = lane->in.head.kind == FRAME_FAULT || lane->peer_padded;
    }
    lock_drop(&lane->lock);
    await_head(lane);
    if (sent)
        batch_end(request);
    return early ? early_answer : NULL;
}

/* As runs_receive(). After a bad page it returns 0, and throws the rest of the batch away. */
static ssize_t receive_once(tcp_lane *lane)
{
    ssize_t count = runs_receive(&lane->cursor, &lane->wire, lane->state != AWAITING_BYTES);
    if (count != -EFAULT || lane->bad_page)
        return count;
    lane->bad_page = true;
    runs_skip(&lane->cursor, lane->runs, lane->memory_runs);
    return 0;
}

static const char *lane_receive(tcp_lane *lane)
{
    static const char *(*const handlers[])(tcp_lane *) = {
        [AWAITING_HEAD] = on_head, [AWAITING_SPANS] = on_spans, [AWAITING_BYTES] = on_bytes};
    const char *fault = NULL;
    /* No event would come for what the stream holds, which is a few records at most. */
    for (ssize_t budget = TURN_BYTES;
         !fault && (budget > 0 || conn_stream_holds_input(lane->wire.stream));) {
        ssize_t count = receive_once(lane);
        if (count < 0)
            return count == -EAGAIN ? NULL : conn_stream_error_text((int)-count);
        budget -= count + SYSCALL_COST_BYTES;
        while (!fault && runs_done(&lane->cursor))
            fault = handlers[lane->state](lane);
    }
    return fault;
}

static void on_ready(polled *socket, uint32_t events)
{
    tcp_lane *lane = CONTAINER_OF(socket, tcp_lane, socket);
    lock_take(&lane->lock);
    bool watched = lane->watched;
    lock_drop(&lane->lock);
    /* A stream may come holding input from behind its hello. The first event is then EPOLLOUT. */
    bool readable = watched && ((events & ~EPOLLOUT) || conn_stream_holds_input(lane->wire.stream));
    const char *fault = readable ? lane_receive(lane) : NULL;
    if (fault) {
        lane_fail(lane, fault);
    } else if (events & EPOLLOUT) {
        lock_take(&lane->lock);
        lane_send(lane, TURN_BYTES);
    }
}

/* ---- Opening and closing ---- */

static void on_stream(void *arg, conn_stream *stream)
{
    tcp_lane *lane = arg;
    bounce_buffer *bounce = NULL;
    if (!stream || (tls_carries(stream) && poller_bounce(lane->thread, &bounce) != COVEY_OK)) {
        conn_stream_close(stream);
        lane_fail(lane, covey_error());
        return;
    }
    lock_take(&lane->lock);
    lane->wire = (lane_stream){stream, bounce};
    lane->socket.fd = stream->fd;
    int error = poller_watch(lane->thread, &lane->socket, EPOLL_CTL_ADD, true);
    lane->watched = lane->wants_writing = !error;
    lock_drop(&lane->lock);
    if (error)
        lane_fail(lane, strerror(error));
}

covey_status tcp_lane_create(tcp_link *link, uint32_t index, poller *thread, tcp_lane **made)
{
    tcp_lane *lane = calloc(1, sizeof *lane);
    if (!lane)
        return fail_no_memory();
    lane->socket = (polled){on_ready, -1};
    lane->link = link;
    lane->index = index;
    lane->thread = thread;
    list_init(&lane->outgoing);
    list_init(&lane->pending);
    await_head(lane);
    *made = lane;
    return COVEY_OK;
}

covey_status tcp_lane_connect(tcp_lane *lane, uint64_t token)
{
    if (lane->request)
        return fail(COVEY_CORRUPT, "both ends have made the lane's token");
    return data_socket_open(lane->link->pair, token, on_stream, lane, &lane->request);
}

void tcp_lane_close(void *opened)
{
    tcp_lane *lane = opened;
    data_socket_close(lane->request);
    lane_fail(lane, "it was closed");
    poller_quiesce(lane->thread);
    /* A write that fails now must not go on being sent, and land after its retry. */
    if (lane->wire.stream && !list_empty(&lane->pending))
        conn_stream_discard_output(lane->wire.stream);
    conn_stream_close(lane->wire.stream);
    for (list_node *node; (node = list_shift(&lane->outgoing));)
        frame_free(CONTAINER_OF(node, frame_out, node));
    for (list_node *node; (node = list_shift(&lane->pending));)
        batch_of(node)->done(batch_of(node), fail(COVEY_IO, "the connection broke"));
    free(lane);
}

#include "rdma/tcp/lane.h"

#include "base/status.h"
#include "rdma/core/spans.h"
#include "rdma/tcp/runs.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* A batch up to this size is sent by the thread that submits it. */
#define DIRECT_BYTES ((uint64_t)32 << 10)

/* What one lane may move in each direction before the thread's others have a turn. */
#define TURN_BYTES ((ssize_t)1 << 20)

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are little-endian");

enum {
    FRAME_WRITE = 1, /* the spans after the first follow, and then the bytes */
    FRAME_READ = 2,  /* the spans after the first follow */
    FRAME_WRITTEN = 3,
    FRAME_DATA = 4, /* the bytes follow */
};

typedef struct {
    uint64_t key, offset, bytes, rows, stride;
} frame_span;

/* A batch of one 8-byte row has its bytes in `word`, so that they are loaded and stored whole. */
typedef struct {
    uint32_t kind, count;
    uint64_t word;
    frame_span spans[1];
} frame_head;

typedef struct {
    list_node node;
    run_cursor cursor;
    byte_run runs[]; /* the head and spans, then the bytes; the head itself follows these */
} frame_out;

/* In a batch's scratch space. */
typedef struct {
    list_node node;
    bool writes;
} pending;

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
    pair_stream *stream;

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
    byte_run runs[TCP_BATCH_PIECES];
};

static bool is_word(const byte_run *runs, size_t count)
{
    return count == 1 && runs->rows == 1 && runs->bytes == sizeof(uint64_t);
}

static covey_batch *batch_of(list_node *node)
{
    return CONTAINER_OF(CONTAINER_OF(node, pending, node), covey_batch, scratch);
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

static const char *socket_fault(int error)
{
    return error == EFAULT ? "registered memory is read-only or no longer mapped"
                           : strerrordesc_np(error);
}

/* ---- Sending ---- */

/* Under the lane's lock. */
static void interest_update(tcp_lane *lane)
{
    bool wanted = !list_empty(&lane->outgoing) && !lane->sending;
    if (lane->watched && wanted != lane->wants_writing &&
        poller_watch(lane->thread, &lane->socket, EPOLL_CTL_MOD, wanted) == 0)
        lane->wants_writing = wanted;
}

/* Sends up to about `budget` bytes, unless another thread is at it. Drops the lane's lock. */
static void lane_send(tcp_lane *lane, ssize_t budget)
{
    int error = 0;
    while (budget > 0 && !error && lane->watched && !lane->sending &&
           !list_empty(&lane->outgoing)) {
        frame_out *frame = CONTAINER_OF(lane->outgoing.next, frame_out, node);
        lane->sending = true;
        lock_drop(&lane->lock);
        ssize_t sent =
            runs_send(&frame->cursor, lane->socket.fd, frame->cursor.end == frame->runs + 1);
        error = sent < 0 ? errno : 0;
        budget -= sent;
        lock_take(&lane->lock);
        lane->sending = false;
        if (runs_done(&frame->cursor))
            free(CONTAINER_OF(list_shift(&lane->outgoing), frame_out, node));
    }
    interest_update(lane);
    lock_drop(&lane->lock);
    if (error && error != EAGAIN && error != EINTR)
        lane_fail(lane, socket_fault(error));
}

/* Room for `run_count` runs after the head's own, and for the head with `span_count` spans. */
static frame_out *frame_create(uint32_t kind, size_t span_count, size_t run_count,
                               frame_head **head)
{
    size_t head_bytes = sizeof **head + (span_count ? span_count - 1 : 0) * sizeof(frame_span);
    frame_out *frame = malloc(sizeof *frame + (1 + run_count) * sizeof(byte_run) + head_bytes);
    if (!frame)
        return NULL;
    *head = (frame_head *)&frame->runs[1 + run_count];
    **head = (frame_head){.kind = kind, .count = (uint32_t)span_count};
    frame->runs[0] = (byte_run){(char *)*head, head_bytes, 1, 0};
    frame->cursor = runs_begin(frame->runs, 1 + run_count);
    return frame;
}

static void frame_take_word(frame_out *frame, frame_head *head)
{
    if (!is_word(frame->runs + 1, (size_t)(frame->cursor.end - frame->runs) - 1))
        return;
    head->word = word_load(frame->runs[1].base);
    frame->cursor.end--;
}

static byte_run local_run(const covey_piece *piece)
{
    return (byte_run){piece->local, piece->bytes, piece->rows, piece->local_stride};
}

covey_status tcp_lane_submit(tcp_lane *lane, covey_batch *batch, bool writes)
{
    frame_head *head;
    frame_out *frame = frame_create(writes ? FRAME_WRITE : FRAME_READ, batch->count,
                                    writes ? batch->count : 0, &head);
    if (!frame)
        return fail_no_memory();
    frame_span *spans = (frame_span *)((char *)head + offsetof(frame_head, spans));
    for (size_t i = 0; i < batch->count; i++) {
        const covey_piece *piece = &batch->pieces[i];
        spans[i] = (frame_span){(uintptr_t)piece->remote, piece->offset, piece->bytes, piece->rows,
                                piece->remote_stride};
        if (writes)
            frame->runs[1 + i] = local_run(piece);
    }
    frame_take_word(frame, head);
    pending *waiting = (pending *)batch->scratch;
    waiting->writes = writes;
    bool brief = !writes || batch->bytes <= DIRECT_BYTES;
    lock_take(&lane->lock);
    brief &= list_empty(&lane->outgoing);
    list_append(&lane->pending, &waiting->node);
    list_append(&lane->outgoing, &frame->node);
    lane_send(lane, brief);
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
    frame_head *head;
    frame_out *frame = frame_create(kind, 0, run_count, &head);
    if (!frame)
        return "out of memory";
    memcpy(frame->runs + 1, lane->runs, run_count * sizeof(byte_run));
    frame_take_word(frame, head);
    await_head(lane);
    lock_take(&lane->lock);
    list_append(&lane->outgoing, &frame->node);
    lane_send(lane, 1);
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
    if (is_word(lane->runs, run_count)) {
        word_store(lane->runs->base, lane->in.head.word);
        run_count = 0;
    }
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
    if (!oldest ||
        head->kind != (CONTAINER_OF(oldest, pending, node)->writes ? FRAME_WRITTEN : FRAME_DATA))
        return "the peer answered what was not asked";
    const covey_batch *batch = batch_of(oldest);
    size_t count = head->kind == FRAME_DATA ? batch->count : 0;
    for (size_t i = 0; i < count; i++)
        lane->runs[i] = local_run(&batch->pieces[i]);
    await_bytes(lane, count);
    return NULL;
}

static const char *on_bytes(tcp_lane *lane)
{
    if (lane->in.head.kind == FRAME_WRITE)
        return answer(lane, FRAME_WRITTEN, 0);
    await_head(lane);
    lock_take(&lane->lock);
    covey_batch *batch = batch_of(list_shift(&lane->pending));
    lock_drop(&lane->lock);
    batch->done(batch, COVEY_OK);
    return NULL;
}

static const char *lane_receive(tcp_lane *lane)
{
    static const char *(*const handlers[])(tcp_lane *) = {
        [AWAITING_HEAD] = on_head, [AWAITING_SPANS] = on_spans, [AWAITING_BYTES] = on_bytes};
    const char *fault = NULL;
    for (ssize_t budget = TURN_BYTES; !fault && budget > 0;) {
        ssize_t count = runs_receive(&lane->cursor, lane->socket.fd, lane->state == AWAITING_HEAD);
        if (count < 0)
            return errno == EAGAIN || errno == EINTR ? NULL : socket_fault(errno);
        budget -= count + (ssize_t)DIRECT_BYTES;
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
    const char *fault = watched && (events & ~EPOLLOUT) ? lane_receive(lane) : NULL;
    if (fault) {
        lane_fail(lane, fault);
    } else if (events & EPOLLOUT) {
        lock_take(&lane->lock);
        lane_send(lane, TURN_BYTES);
    }
}

/* ---- Opening and closing ---- */

static void on_stream(void *arg, int fd)
{
    tcp_lane *lane = arg;
    if (fd < 0) {
        lane_fail(lane, covey_error());
        return;
    }
    lock_take(&lane->lock);
    lane->socket.fd = fd;
    int error = poller_watch(lane->thread, &lane->socket, EPOLL_CTL_ADD, true);
    lane->watched = lane->wants_writing = !error;
    lock_drop(&lane->lock);
    if (error)
        lane_fail(lane, strerrordesc_np(error));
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
    if (lane->stream)
        return fail(COVEY_CORRUPT, "both ends have made the lane's token");
    return stream_open(lane->link->pair, token, on_stream, lane, &lane->stream);
}

void tcp_lane_close(tcp_lane *lane)
{
    stream_close(lane->stream);
    lane_fail(lane, "it was closed");
    poller_settle(lane->thread);
    if (lane->socket.fd >= 0) {
        /* A reset drops what is still queued; after a plain close it would go on being sent. */
        if (!list_empty(&lane->pending))
            (void)setsockopt(lane->socket.fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
                             sizeof(struct linger));
        close(lane->socket.fd);
    }
    for (list_node *node; (node = list_shift(&lane->outgoing));)
        free(CONTAINER_OF(node, frame_out, node));
    for (list_node *node; (node = list_shift(&lane->pending));)
        batch_of(node)->done(batch_of(node), fail(COVEY_IO, "the connection broke"));
    free(lane);
}

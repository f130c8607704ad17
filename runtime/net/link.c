/*
 * A sender writes to the stream itself while the link is idle. In a burst, or when the stream is
 * full, frames gather in `out` and the loop writes them. Large frames, and the frames that must
 * follow them, wait in the `bulk` queue, from which only the loop writes, a fragment at a time.
 */
#include "net/link.h"

#include "base/clock.h"
#include "conn/framer.h"
#include "conn/ring_stream.h"

#include <string.h>
#include <sys/socket.h>

#define LARGEST_WHOLE_FRAME ((size_t)32 << 10)
#define FRAGMENT_BYTES ((size_t)128 << 10)  /* a small frame waits behind about three of these */
#define INPUT_BYTES ((size_t)128 << 10)     /* buffered at most */
#define FIRST_INPUT_BYTES ((size_t)1 << 10) /* and at first, since most links stay quiet */
#define WRITE_AT_BYTES ((size_t)64 << 10)   /* a sender writes each time this much has gathered */
#define TURN_BYTES ((size_t)1 << 20)        /* moved before the loop's other work gets its turn */
#define ORDER_BUCKETS 251 /* order keys are hashed; a collision only orders more than is needed */
#define FRAGMENT_HEAD_BYTES (sizeof(frame_prefix) + sizeof(frame_header))

/* Sends without a read between them, each this soon after the last, are a burst. */
#define BURST_SENDS 4
#define BURST_GAP 20000 /* nanoseconds */

typedef struct bulk_frame {
    struct bulk_frame *next;
    stored_frame stored;
    size_t size, sent;
    uint32_t bucket;
    bool is_answer, withdrawable, withdrawn;
} bulk_frame;

struct net_link {
    event_loop *loop;
    conn_stream *stream;

    /* The loop's. */
    const link_events *events;
    void *arg;
    loop_task poll;
    framer in;
    size_t input_bytes;         /* doubles, up to INPUT_BYTES, each time that `in` fills */
    blob *assembly;             /* the large frame that is coming in */
    struct iovec fragment_rest; /* the part of it that the present fragment has yet to fill */
    bool reading, closed;

    small_lock lock;
    framer out;
    bool flushing;    /* the flush task is posted, or else room is awaited */
    bool task_posted; /* which of the two */
    bool write_failed;
    _Atomic unsigned burst;
    int64_t last_write;
    loop_task flush;
    bulk_frame *bulk, **bulk_end;
    uint32_t bulk_orders[ORDER_BUCKETS + 1]; /* how many frames in `bulk` have each key */
    size_t answer_bytes, withdrawable_count; /* of `bulk` */
    size_t drained_bytes;                    /* not 0 while `drained` is due */
    struct {
        uint8_t head[FRAGMENT_HEAD_BYTES];
        size_t out_before; /* what was in `out` when it began, and goes first */
        size_t head_left, data_left;
    } fragment;
};

/* ---- Writing, under the lock ---- */

static void bulk_remove(net_link *link, bulk_frame **place)
{
    bulk_frame *removed = *place;
    *place = removed->next;
    if (!*place)
        link->bulk_end = place;
    link->bulk_orders[removed->bucket]--;
    link->answer_bytes -= removed->is_answer ? removed->size : 0;
    link->withdrawable_count -= removed->withdrawable;
    frame_discard(&removed->stored);
    pool_free(removed, sizeof *removed);
}

static size_t congestion_bytes(const net_link *link)
{
    size_t being_sent = link->bulk && link->bulk->is_answer ? link->bulk->size : 0;
    return framer_waiting(&link->out) + link->answer_bytes - being_sent;
}

static covey_status out_append(net_link *link, const frame *content)
{
    uint8_t *body = framer_add(&link->out, frame_size(content));
    if (!body)
        return fail_no_memory();
    message_view_write(&content->payload, frame_write_start(content, body));
    return COVEY_OK;
}

static void fragment_begin(net_link *link)
{
    bulk_frame *first = link->bulk;
    size_t length = first->size - first->sent;
    length = length < FRAGMENT_BYTES ? length : FRAGMENT_BYTES;
    frame_header header = {.payload_length = (uint32_t)length,
                           .kind = FRAME_FRAGMENT,
                           .target = first->size,
                           .call = first->sent};
    frame_prefix prefix = (frame_prefix)(sizeof header + length);
    memcpy(link->fragment.head, &prefix, sizeof prefix);
    memcpy(link->fragment.head + sizeof prefix, &header, sizeof header);
    link->fragment.out_before = framer_waiting(&link->out);
    link->fragment.head_left = FRAGMENT_HEAD_BYTES;
    link->fragment.data_left = length;
}

static size_t take_from(size_t *count, size_t *left)
{
    size_t taken = *count < *left ? *count : *left;
    *count -= taken;
    *left -= taken;
    return taken;
}

/* As out_write() does, returns how many bytes went, or a negated errno. */
static ssize_t fragment_write(net_link *link)
{
    bulk_frame *first = link->bulk;
    blob *start = first->stored.start;
    size_t left = link->fragment.data_left;
    size_t start_at = first->sent < start->length ? first->sent : start->length;
    size_t of_start = start->length - start_at < left ? start->length - start_at : left;
    const uint8_t *payload = first->stored.payload.data;
    struct iovec parts[] = {
        {link->out.bytes ? link->out.bytes + link->out.start : NULL, link->fragment.out_before},
        {link->fragment.head + FRAGMENT_HEAD_BYTES - link->fragment.head_left,
         link->fragment.head_left},
        {start->data + start_at, of_start},
        {payload ? (void *)(payload + (first->sent - start_at)) : NULL, left - of_start},
    };
    ssize_t written = conn_stream_write(link->stream, parts, 4, STREAM_NO_FD);
    size_t count = written > 0 ? (size_t)written : 0;
    framer_consume(&link->out, take_from(&count, &link->fragment.out_before));
    take_from(&count, &link->fragment.head_left);
    first->sent += take_from(&count, &link->fragment.data_left);
    if (first->sent == first->size)
        bulk_remove(link, &link->bulk);
    return written;
}

static ssize_t out_write(net_link *link)
{
    size_t waiting = framer_waiting(&link->out);
    int error = framer_send(&link->out, link->stream);
    return error ? -error : (ssize_t)waiting;
}

/*
 * After a write error the link only reads, since what the peer sent before it went is still good.
 * The shutdown makes sure that the reader then comes to an end, and reports the loss.
 */
static void write_result(net_link *link, ssize_t written)
{
    if (written >= 0 || written == -EAGAIN)
        return;
    link->write_failed = true;
    conn_stream_shutdown(link->stream, SHUT_RD);
}

static bool has_output(const net_link *link)
{
    return !link->write_failed && (link->bulk || framer_waiting(&link->out));
}

static void link_free(net_link *link)
{
    while (link->bulk)
        bulk_remove(link, &link->bulk);
    blob_release(link->assembly);
    framer_clear(&link->in);
    framer_clear(&link->out);
    free(link);
}

/* On the loop. The lock is dropped between writes, so that senders get their turn. */
static void flush(void *arg)
{
    net_link *link = arg;
    ssize_t written = 1;
    lock_take(&link->lock);
    for (size_t total = 0; written > 0 && total < TURN_BYTES && has_output(link);
         total += (size_t)written) {
        if (link->bulk && !link->fragment.data_left && link->bulk->withdrawn &&
            out_append(link, &(frame){.header.kind = FRAME_DISCARD}) == COVEY_OK)
            bulk_remove(link, &link->bulk);
        if (link->bulk && !link->fragment.data_left)
            fragment_begin(link);
        written = link->bulk ? fragment_write(link) : out_write(link);
        write_result(link, written);
        lock_drop(&link->lock);
        lock_take(&link->lock);
    }
    link->task_posted = false;
    link->flushing = has_output(link);
    if (link->burst >= BURST_SENDS)
        link->last_write = clock_now();
    if (link->flushing && !conn_stream_await_room(link->stream))
        write_result(link, -ENOMEM);
    bool drained = link->drained_bytes && congestion_bytes(link) <= link->drained_bytes;
    if (drained)
        link->drained_bytes = 0;
    lock_drop(&link->lock);
    if (drained)
        link->events->drained(link->arg);
}

static void on_flush_task(loop_task *task)
{
    net_link *link = CONTAINER_OF(task, net_link, flush);
    if (link->closed)
        link_free(link);
    else
        flush(link);
}

static covey_status bulk_append(net_link *link, const frame *content, uint32_t bucket)
{
    bulk_frame *made = pool_alloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (bulk_frame){.size = frame_size(content),
                         .bucket = bucket,
                         .is_answer = content->header.kind == FRAME_REPLY ||
                                      content->header.kind == FRAME_REPORT,
                         .withdrawable = content->header.flags & FRAME_WITHDRAWABLE};
    covey_status status = frame_store(content, &made->stored);
    if (status != COVEY_OK) {
        pool_free(made, sizeof *made);
        return status;
    }
    *link->bulk_end = made;
    link->bulk_end = &made->next;
    link->bulk_orders[bucket]++;
    link->answer_bytes += made->is_answer ? made->size : 0;
    link->withdrawable_count += made->withdrawable;
    return COVEY_OK;
}

/* Writes from the sender's thread, unless it pays to gather more. `before` bytes were waiting. */
static void out_offer(net_link *link, size_t before)
{
    size_t waiting = framer_waiting(&link->out);
    unsigned burst = atomic_load_explicit(&link->burst, memory_order_relaxed);
    bool writes;
    if (link->flushing)
        writes = before / WRITE_AT_BYTES != waiting / WRITE_AT_BYTES;
    else /* on the loop, more frames may follow before the flush task runs */
        writes = !loop_is_current(link->loop) &&
                 (burst < BURST_SENDS || clock_now() - link->last_write > BURST_GAP);
    if (!writes || link->bulk)
        return;
    write_result(link, out_write(link));
    if (burst < BURST_SENDS)
        atomic_store_explicit(&link->burst, ++burst, memory_order_relaxed);
    if (burst == BURST_SENDS)
        link->last_write = clock_now();
}

covey_status link_send(net_link *link, const frame *content, uint64_t order)
{
    covey_status status = COVEY_OK;
    bool large = frame_size(content) > LARGEST_WHOLE_FRAME;
    lock_take(&link->lock);
    uint32_t bucket = order == ORDER_NONE ? ORDER_BUCKETS : (uint32_t)(order % ORDER_BUCKETS);
    bool follows =
        link->bulk && order != ORDER_NONE && (order == ORDER_ALL || link->bulk_orders[bucket]);
    if (link->write_failed) {
        /* the reading side reports the loss */
    } else if (large || follows) {
        status = bulk_append(link, content, bucket);
    } else {
        size_t before = framer_waiting(&link->out);
        status = out_append(link, content);
        if (status == COVEY_OK)
            out_offer(link, before);
    }
    bool posts = !link->flushing && has_output(link);
    if (posts)
        link->flushing = link->task_posted = true;
    lock_drop(&link->lock);
    if (posts)
        loop_post(link->loop, &link->flush);
    return status;
}

bool link_is_congested(net_link *link, size_t limit)
{
    lock_take(&link->lock);
    bool congested = congestion_bytes(link) > limit;
    if (congested)
        link->drained_bytes = limit / 2;
    lock_drop(&link->lock);
    return congested;
}

void link_withdraw(net_link *link, const frame_header *answer)
{
    lock_take(&link->lock);
    for (bulk_frame **place = &link->bulk, *each; link->withdrawable_count && (each = *place);) {
        frame_header header = frame_view(&each->stored).header;
        each->withdrawn |= each->withdrawable && header.kind == answer->kind &&
                           header.target == answer->target && header.call == answer->call;
        bool begun = each == link->bulk && (each->sent || link->fragment.data_left);
        if (each->withdrawn && !begun) /* otherwise flush() ends it after the present fragment */
            bulk_remove(link, place);
        else
            place = &each->next;
    }
    lock_drop(&link->lock);
}

/* ---- Reading, on the loop. Each step returns what is wrong with the input, or NULL. ---- */

static size_t assembled(const net_link *link)
{
    return (size_t)((uint8_t *)link->fragment_rest.iov_base - link->assembly->data);
}

/* Takes a fragment's head. Its data then goes to `fragment_rest`. */
static const char *fragment_expect(net_link *link, const frame_header *header, size_t length)
{
    if (!link->assembly) {
        if (header->target > LARGEST_FRAME)
            return "it sent a frame over the size limit";
        link->assembly = blob_create(header->target);
        if (!link->assembly)
            return "there is no memory for its message";
        link->fragment_rest.iov_base = link->assembly->data;
    }
    size_t count = header->payload_length;
    if (!count || length != sizeof *header + count || header->call != assembled(link) ||
        count > link->assembly->length - assembled(link))
        return "it sent a fragment out of place";
    (void)framer_take(&link->in, FRAGMENT_HEAD_BYTES);
    link->fragment_rest.iov_len = count;
    return NULL;
}

static const char *frame_deliver(net_link *link, const uint8_t *bytes, size_t length, blob *shared)
{
    frame content;
    if (!frame_read(bytes, length, shared, &content))
        return "it sent a frame whose lengths disagree";
    if (UNLIKELY(content.header.kind == FRAME_DISCARD)) {
        blob_release(link->assembly);
        link->assembly = NULL;
    } else {
        link->events->received(link->arg, &content);
    }
    return NULL;
}

/* Moves what `in` holds of the present fragment to its place, and delivers a completed frame. */
static const char *fragment_fill(net_link *link)
{
    struct iovec *rest = &link->fragment_rest;
    size_t waiting = framer_waiting(&link->in), count = take_from(&waiting, &rest->iov_len);
    rest->iov_base = mempcpy(rest->iov_base, framer_take(&link->in, count), count);
    blob *whole = link->assembly;
    if (assembled(link) < whole->length)
        return NULL;
    link->assembly = NULL;
    const char *fault = frame_deliver(link, whole->data, whole->length, whole);
    blob_release(whole);
    return fault;
}

static const char *input_parse(net_link *link)
{
    framer *in = &link->in;
    const char *fault = link->assembly ? fragment_fill(link) : NULL;
    const uint8_t *body;
    while (!fault && !link->closed && (body = framer_peek(in, 0))) {
        size_t length = framer_next_length(in);
        frame_header header;
        if (length < sizeof header)
            return "it sent a frame without a header";
        if (!framer_peek(in, sizeof header))
            break;
        memcpy(&header, body, sizeof header);
        if (header.kind == FRAME_FRAGMENT) {
            fault = fragment_expect(link, &header, length);
            fault = fault ? fault : fragment_fill(link);
        } else if (length > LARGEST_WHOLE_FRAME) {
            fault = "it sent a large frame in one piece";
        } else if (framer_peek(in, length)) {
            (void)framer_take(in, sizeof(frame_prefix) + length);
            fault = frame_deliver(link, body, length, NULL);
        } else {
            break;
        }
    }
    return fault;
}

/* Reads once; or, while a large frame is coming in, for a turn. */
static const char *input_read(net_link *link)
{
    for (size_t i = 0; i < TURN_BYTES / FRAGMENT_BYTES && !link->closed; i++) {
        /* A fragment goes straight to its place, and with it only the head that follows. */
        struct iovec *direct = link->fragment_rest.iov_len ? &link->fragment_rest : NULL;
        size_t most = direct ? FRAGMENT_HEAD_BYTES : link->input_bytes - framer_waiting(&link->in);
        int error = framer_receive(&link->in, link->stream, most, direct);
        if (error)
            return error == EAGAIN ? NULL : conn_stream_error_text(error);
        bool filled = framer_waiting(&link->in) == link->input_bytes;
        bool grows = filled && link->input_bytes < INPUT_BYTES;
        link->input_bytes <<= grows;
        loop_favour(link->loop, link->stream->reads_memory ? NULL : &link->poll);
        atomic_store_explicit(&link->burst, 0, memory_order_relaxed);
        const char *fault = input_parse(link);
        if (fault || !(link->assembly || grows))
            return fault;
    }
    return NULL;
}

static void on_readable(void *arg)
{
    net_link *link = arg;
    link->reading = true;
    const char *fault = input_read(link);
    if (fault && !link->closed)
        link->events->broken(link->arg, fault);
    link->reading = false;
    if (link->closed && !link->task_posted)
        link_free(link);
}

static void on_poll(loop_task *task)
{
    on_readable(CONTAINER_OF(task, net_link, poll));
}

/* ---- The link's life ---- */

covey_status link_open(event_loop *loop, conn_stream *stream, const link_events *events, void *arg,
                       net_link **opened)
{
    assert_on_loop(loop);
    net_link *link = malloc(sizeof *link);
    if (!link ||
        (stream->is_unix && !stream->carrier && ring_stream_enable(stream, loop) != COVEY_OK) ||
        conn_stream_watch(stream, loop, on_readable, flush, link) != COVEY_OK) {
        free(link);
        conn_stream_close(stream);
        return fail_no_memory();
    }
    *link = (net_link){.loop = loop,
                       .stream = stream,
                       .events = events,
                       .arg = arg,
                       .input_bytes = FIRST_INPUT_BYTES,
                       .poll.run = on_poll,
                       .flush.run = on_flush_task,
                       .bulk_end = &link->bulk};
    /* What the kernel has taken can no longer be passed by a small frame. */
    conn_stream_limit_unsent(stream, 2 * FRAGMENT_BYTES);
    *opened = link;
    return COVEY_OK;
}

void link_close(net_link *link)
{
    if (!link)
        return;
    assert_on_loop(link->loop);
    if (has_output(link) && !link->bulk) /* frames that this turn of the loop has gathered */
        (void)out_write(link);
    conn_stream_close(link->stream);
    loop_disfavour(link->loop, &link->poll);
    link->closed = true;
    if (!link->reading && !link->task_posted)
        link_free(link);
}

bool link_read_waiting(net_link *link)
{
    assert_on_loop(link->loop);
    if (link->reading || !conn_stream_has_input(link->stream))
        return false;
    on_readable(link);
    return true;
}

link_kind link_kind_of(const net_link *link)
{
    return link->stream->reads_memory ? LINK_RING : link->stream->is_unix ? LINK_UNIX : LINK_TCP;
}

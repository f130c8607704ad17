/*
 * A sender writes to the socket itself while the link is idle. In a burst, or when the socket is
 * full, frames gather in `out` and the loop writes them. Only the loop writes fragments.
 *
 * `flushing` says that the flush task is posted or the write event is pending: exactly one of them.
 */
#include "net/link.h"

#include "base/clock.h"

#include <errno.h>
#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#define LARGEST_WHOLE_FRAME ((size_t)32 << 10)
#define FRAGMENT_BYTES ((size_t)128 << 10)
#define INPUT_BYTES ((size_t)128 << 10)
#define WRITE_AT_BYTES ((size_t)64 << 10)
#define KEPT_OUTPUT_BYTES ((size_t)256 << 10)
#define TURN_BYTES ((size_t)1 << 20)
#define ORDER_BUCKETS 251

/* Sends without a read between them, each this soon after the last, are a burst. */
#define BURST_SENDS 4
#define BURST_GAP 20000

typedef struct bulk_frame {
    struct bulk_frame *next;
    stored_frame stored;
    size_t size, sent;
    uint32_t bucket;
} bulk_frame;

struct net_link {
    event_loop *loop;
    int fd;
    struct event *readable, *writable;

    /* The loop's. */
    const link_events *events;
    void *arg;
    loop_task poll;
    uint8_t *in;
    size_t in_length;
    blob *assembly;
    size_t assembled, fragment_left;
    int64_t last_heard;
    bool reading, closed, task_posted;

    small_lock lock;
    uint8_t *out;
    size_t out_start, out_end, out_capacity;
    bool flushing, mute;
    _Atomic unsigned burst;
    int64_t last_write;
    loop_task flush;
    bulk_frame *bulk, **bulk_end;
    uint32_t bulk_orders[ORDER_BUCKETS + 1];
    struct {
        frame_header header;
        size_t out_before; /* what was in `out` when it began, and goes first */
        size_t header_left, data_left;
    } fragment;
};

/* ---- Writing, under the lock ---- */

static void bulk_shift(net_link *link)
{
    bulk_frame *first = link->bulk;
    link->bulk = first->next;
    if (!link->bulk)
        link->bulk_end = &link->bulk;
    link->bulk_orders[first->bucket]--;
    frame_discard(&first->stored);
    pool_free(first, sizeof *first);
}

static void fragment_begin(net_link *link)
{
    bulk_frame *first = link->bulk;
    size_t length = first->size - first->sent;
    length = length < FRAGMENT_BYTES ? length : FRAGMENT_BYTES;
    link->fragment.header = (frame_header){.payload_length = (uint32_t)length,
                                           .kind = FRAME_FRAGMENT,
                                           .target = first->size,
                                           .call = first->sent};
    link->fragment.out_before = link->out_end - link->out_start;
    link->fragment.header_left = sizeof(frame_header);
    link->fragment.data_left = length;
}

static size_t take_from(size_t *count, size_t *left)
{
    size_t taken = *count < *left ? *count : *left;
    *count -= taken;
    *left -= taken;
    return taken;
}

static ssize_t fragment_write(net_link *link)
{
    bulk_frame *first = link->bulk;
    blob *start = first->stored.start;
    size_t left = link->fragment.data_left;
    size_t start_at = first->sent < start->length ? first->sent : start->length;
    size_t of_start = start->length - start_at < left ? start->length - start_at : left;
    const uint8_t *payload = first->stored.payload.data;
    struct iovec parts[] = {
        {link->out ? link->out + link->out_start : NULL, link->fragment.out_before},
        {(char *)(&link->fragment.header + 1) - link->fragment.header_left,
         link->fragment.header_left},
        {start->data + start_at, of_start},
        {payload ? (void *)(payload + (first->sent - start_at)) : NULL, left - of_start},
    };
    ssize_t written =
        sendmsg(link->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 4}, MSG_NOSIGNAL);
    size_t count = written > 0 ? (size_t)written : 0;
    link->out_start += take_from(&count, &link->fragment.out_before);
    take_from(&count, &link->fragment.header_left);
    first->sent += take_from(&count, &link->fragment.data_left);
    if (first->sent == first->size)
        bulk_shift(link);
    return written;
}

static ssize_t out_write(net_link *link)
{
    ssize_t written =
        send(link->fd, link->out + link->out_start, link->out_end - link->out_start, MSG_NOSIGNAL);
    link->out_start += written > 0 ? (size_t)written : 0;
    return written;
}

/* After a write error the link only reads: what the peer sent before it went is still good. */
static void write_result(net_link *link, ssize_t written)
{
    if (written < 0 && errno != EAGAIN && errno != EINTR) {
        link->mute = true;
        link->out_start = link->out_end;
        (void)shutdown(link->fd, SHUT_RD);
    }
    if (link->out_start < link->out_end)
        return;
    link->out_start = link->out_end = 0;
    if (link->out_capacity > KEPT_OUTPUT_BYTES) {
        free(link->out);
        link->out = NULL;
        link->out_capacity = 0;
    }
}

static bool has_output(const net_link *link)
{
    return !link->mute && (link->bulk || link->out_start < link->out_end);
}

static void link_free(net_link *link)
{
    while (link->bulk)
        bulk_shift(link);
    blob_release(link->assembly);
    free(link->in);
    free(link->out);
    free(link);
}

/* On the loop. The lock is dropped between writes, so that senders get their turn. */
static void flush(net_link *link)
{
    ssize_t written = 1;
    lock_take(&link->lock);
    for (size_t total = 0; written > 0 && total < TURN_BYTES && has_output(link);
         total += (size_t)written) {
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
    if (link->flushing && event_add(link->writable, NULL) != 0) {
        errno = ENOMEM;
        write_result(link, -1);
    }
    lock_drop(&link->lock);
}

static void on_flush_task(loop_task *task)
{
    net_link *link = CONTAINER_OF(task, net_link, flush);
    if (link->closed)
        link_free(link);
    else
        flush(link);
}

static void on_writable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    flush(arg);
}

static covey_status out_append(net_link *link, const frame *content)
{
    size_t size = frame_size(content), waiting = link->out_end - link->out_start;
    if (link->out_end + size > link->out_capacity) {
        size_t capacity = link->out_capacity ? link->out_capacity : 1024;
        while (capacity < waiting + size + waiting / 2)
            capacity *= 2;
        uint8_t *out = capacity == link->out_capacity ? link->out : realloc(link->out, capacity);
        if (!out)
            return fail_no_memory();
        memmove(out, out + link->out_start, waiting);
        link->out = out;
        link->out_capacity = capacity;
        link->out_start = 0;
        link->out_end = waiting;
    }
    message_view_write(&content->payload, frame_write_start(content, link->out + link->out_end));
    link->out_end += size;
    return COVEY_OK;
}

static covey_status bulk_append(net_link *link, const frame *content, uint32_t bucket)
{
    bulk_frame *made = pool_alloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (bulk_frame){.size = frame_size(content), .bucket = bucket};
    covey_status status = frame_store(content, &made->stored);
    if (status != COVEY_OK) {
        pool_free(made, sizeof *made);
        return status;
    }
    *link->bulk_end = made;
    link->bulk_end = &made->next;
    link->bulk_orders[bucket]++;
    return COVEY_OK;
}

/* Writes from the sender's thread, unless it pays to gather more. `before` bytes were waiting. */
static void out_offer(net_link *link, size_t before)
{
    size_t waiting = link->out_end - link->out_start;
    unsigned burst = atomic_load_explicit(&link->burst, memory_order_relaxed);
    bool writes;
    if (link->flushing)
        writes = before / WRITE_AT_BYTES != waiting / WRITE_AT_BYTES;
    else /* on the loop, this turn may bring more */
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
    if (link->mute) {
        /* the reading side reports the loss */
    } else if (large || follows) {
        status = bulk_append(link, content, bucket);
    } else {
        size_t before = link->out_end - link->out_start;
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

/* ---- Reading, on the loop. Each step returns what is wrong with the input, or NULL. ---- */

static const char *fragment_expect(net_link *link, const frame_header *header)
{
    if (!link->assembly) {
        if (header->target > LARGEST_FRAME)
            return "it sent a frame over the size limit";
        link->assembly = blob_create(header->target);
        link->assembled = 0;
        if (!link->assembly)
            return "there is no memory for its message";
    }
    bool fits = !header->meta_length && header->payload_length && header->call == link->assembled &&
                header->payload_length <= link->assembly->length - link->assembled;
    link->fragment_left = header->payload_length;
    return fits ? NULL : "it sent a fragment out of place";
}

static const char *fragment_advance(net_link *link, size_t count)
{
    link->assembled += count;
    link->fragment_left -= count;
    blob *whole = link->assembly;
    if (link->assembled < whole->length)
        return NULL;
    link->assembly = NULL;
    frame content;
    bool sound = frame_read(whole->data, whole->length, whole, &content);
    if (sound)
        link->events->received(link->arg, link, &content);
    blob_release(whole);
    return sound ? NULL : "it sent a frame whose lengths disagree";
}

static const char *input_parse(net_link *link)
{
    const char *fault = NULL;
    size_t at = 0;
    while (!fault && !link->closed && at < link->in_length) {
        size_t available = link->in_length - at;
        if (link->fragment_left) {
            size_t count = available < link->fragment_left ? available : link->fragment_left;
            memcpy(link->assembly->data + link->assembled, link->in + at, count);
            at += count;
            fault = fragment_advance(link, count);
            continue;
        }
        frame content;
        if (available < sizeof content.header)
            break;
        memcpy(&content.header, link->in + at, sizeof content.header);
        size_t size = sizeof content.header + (size_t)content.header.meta_length +
                      content.header.payload_length;
        if (content.header.kind == FRAME_FRAGMENT) {
            at += sizeof content.header;
            fault = fragment_expect(link, &content.header);
        } else if (size > LARGEST_WHOLE_FRAME) {
            fault = "it sent a large frame in one piece";
        } else if (size <= available && frame_read(link->in + at, size, NULL, &content)) {
            at += size;
            link->events->received(link->arg, link, &content);
        } else {
            break;
        }
    }
    link->in_length -= at;
    if (link->in_length)
        memmove(link->in, link->in + at, link->in_length);
    return fault;
}

static const char *input_read(net_link *link)
{
    for (size_t total = 0; total < TURN_BYTES && !link->closed;) {
        /* A fragment goes straight to its place, and with it only the header that follows. */
        size_t direct = link->fragment_left;
        struct iovec parts[] = {
            {direct ? link->assembly->data + link->assembled : NULL, direct},
            {link->in + link->in_length,
             direct ? sizeof(frame_header) : INPUT_BYTES - link->in_length},
        };
        ssize_t count = direct ? readv(link->fd, parts, 2)
                               : recv(link->fd, parts[1].iov_base, parts[1].iov_len, 0);
        if (count < 0 && (errno == EAGAIN || errno == EINTR))
            return NULL;
        if (count <= 0)
            return count && errno != ECONNRESET ? strerrordesc_np(errno)
                                                : "it closed the connection";
        link->last_heard = clock_now();
        loop_favour(link->loop, &link->poll);
        atomic_store_explicit(&link->burst, 0, memory_order_relaxed);
        direct = (size_t)count < direct ? (size_t)count : direct;
        link->in_length += (size_t)count - direct;
        const char *fault = direct ? fragment_advance(link, direct) : NULL;
        fault = fault ? fault : input_parse(link);
        if (fault || !link->assembly)
            return fault;
        total += (size_t)count;
    }
    return NULL;
}

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    net_link *link = arg;
    link->reading = true;
    const char *fault = input_read(link);
    if (fault && !link->closed)
        link->events->broken(link->arg, link, fault);
    link->reading = false;
    if (link->closed && !link->task_posted)
        link_free(link);
}

static void on_poll(loop_task *task)
{
    on_readable(-1, EV_READ, CONTAINER_OF(task, net_link, poll));
}

/* ---- The link's life ---- */

covey_status link_open(event_loop *loop, int fd, const link_events *events, void *arg,
                       net_link **opened)
{
    net_link *link = calloc(1, sizeof *link);
    if (!link) {
        close(fd);
        return fail_no_memory();
    }
    link->loop = loop;
    link->fd = fd;
    link_rebind(link, events, arg);
    link->last_heard = clock_now();
    link->flush.run = on_flush_task;
    link->poll.run = on_poll;
    link->bulk_end = &link->bulk;
    link->in = malloc(INPUT_BYTES);
    link->readable = event_new(loop_base(loop), fd, EV_READ | EV_PERSIST, on_readable, link);
    link->writable = event_new(loop_base(loop), fd, EV_WRITE, on_writable, link);
    if (!link->in || !link->readable || !link->writable || event_add(link->readable, NULL) != 0) {
        link_close(link);
        return fail_no_memory();
    }
    /* What the kernel has taken can no longer be passed by a small frame. */
    int unsent = 2 * FRAGMENT_BYTES;
    (void)setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent, sizeof unsent);
    *opened = link;
    return COVEY_OK;
}

void link_rebind(net_link *link, const link_events *events, void *arg)
{
    link->events = events;
    link->arg = arg;
}

void link_close(net_link *link)
{
    if (!link)
        return;
    if (has_output(link) && !link->bulk) /* so that a refusal is heard */
        (void)out_write(link);
    if (link->readable)
        event_free(link->readable);
    if (link->writable)
        event_free(link->writable);
    close(link->fd);
    loop_disfavour(link->loop, &link->poll);
    link->closed = true;
    if (!link->reading && !link->task_posted)
        link_free(link);
}

void link_discard_output(net_link *link)
{
    (void)setsockopt(link->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
                     sizeof(struct linger));
}

static bool has_input(const net_link *link)
{
    int waiting = 0;
    return ioctl(link->fd, FIONREAD, &waiting) == 0 && waiting;
}

bool link_read_waiting(net_link *link)
{
    if (link->reading || !has_input(link))
        return false;
    on_readable(link->fd, EV_READ, link);
    return true;
}

int64_t link_last_heard(net_link *link)
{
    return has_input(link) ? clock_now() : link->last_heard;
}

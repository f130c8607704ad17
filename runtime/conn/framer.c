#include "conn/framer.h"

#include "base/status.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LEAST_CAPACITY ((size_t)1 << 10)

/* An output buffer that a burst has grown beyond this is freed when it empties. */
#define KEPT_CAPACITY ((size_t)256 << 10)

void framer_clear(framer *frames)
{
    while (framer_fd_count(frames)) {
        int fd = framer_next_fd(frames);
        if (fd >= 0)
            close(fd);
    }
    free(frames->bytes);
    free(frames->fds.items);
    *frames = (framer){0};
}

int framer_next_fd(framer *in)
{
    int fd = in->fds.items[in->next_fd++].fd;
    if (in->next_fd == in->fds.count)
        in->next_fd = in->fds.count = 0;
    return fd;
}

/* Half as much again as waits is left spare, so that moving the bytes costs O(1) for each. */
static bool make_room(framer *frames, size_t count)
{
    size_t waiting = framer_waiting(frames);
    size_t capacity = frames->capacity ? frames->capacity : LEAST_CAPACITY;
    while (capacity < waiting + count + waiting / 2)
        capacity *= 2;
    uint8_t *bytes =
        capacity == frames->capacity ? frames->bytes : realloc(frames->bytes, capacity);
    if (!bytes)
        return false;
    memmove(bytes, bytes + frames->start, waiting);
    frames->bytes = bytes;
    frames->capacity = capacity;
    frames->start = 0;
    frames->end = waiting;
    return true;
}

static bool reserve(framer *frames, size_t count)
{
    if (frames->start == frames->end)
        frames->start = frames->end = 0;
    return LIKELY(frames->capacity - frames->end >= count) || make_room(frames, count);
}

/* ---- Outgoing ---- */

uint8_t *framer_add(framer *out, size_t length)
{
    frame_prefix prefix = (frame_prefix)length;
    if (!reserve(out, sizeof prefix + length))
        return NULL;
    uint8_t *at = out->bytes + out->end;
    memcpy(at, &prefix, sizeof prefix);
    out->end += sizeof prefix + length;
    return at + sizeof prefix;
}

covey_status framer_add_message(framer *out, const ProtobufCMessage *message, const int *fds,
                                size_t fd_count)
{
    size_t fds_before = out->fds.count;
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < fd_count && status == COVEY_OK; i++)
        status = ARRAY_ADD(&out->fds, (framed_fd){fds[i], framer_mark(out) + i});
    uint8_t *body =
        status == COVEY_OK ? framer_add(out, protobuf_c_message_get_packed_size(message)) : NULL;
    if (!body) {
        out->fds.count = fds_before;
        return fail_no_memory();
    }
    protobuf_c_message_pack(message, body);
    return COVEY_OK;
}

void framer_consume(framer *out, size_t count)
{
    out->start += count;
    out->consumed += count;
    if (out->start == out->end && out->capacity > KEPT_CAPACITY) {
        free(out->bytes);
        out->bytes = NULL;
        out->start = out->end = out->capacity = 0;
    }
}

/* One descriptor to a write, so that a receiver that runs out of them knows which it has lost. */
int framer_send(framer *out, conn_stream *stream)
{
    while (framer_waiting(out)) {
        const framed_fd *fds = out->fds.items;
        size_t next = out->next_fd;
        bool with_fd = next < out->fds.count && fds[next].position == out->consumed;
        uint64_t until =
            next + with_fd < out->fds.count ? fds[next + with_fd].position : framer_mark(out);
        struct iovec part = {out->bytes + out->start, until - out->consumed};
        ssize_t sent = conn_stream_write(stream, &part, 1, with_fd ? fds[next].fd : STREAM_NO_FD);
        if (sent < 0)
            return (int)-sent;
        if (with_fd)
            close(framer_next_fd(out));
        framer_consume(out, (size_t)sent);
    }
    return 0;
}

/* ---- Incoming ---- */

int framer_receive(framer *in, conn_stream *stream, size_t most, struct iovec *direct)
{
    if (!reserve(in, most))
        return ENOMEM;
    struct iovec parts[] = {direct ? *direct : (struct iovec){0}, {in->bytes + in->end, most}};
    int fd;
    ssize_t got = conn_stream_read(stream, direct ? parts : parts + 1, direct ? 2 : 1, &fd);
    if (got < 0)
        return (int)-got;
    size_t diverted = (size_t)got < parts[0].iov_len ? (size_t)got : parts[0].iov_len;
    if (direct)
        *direct = (struct iovec){(char *)direct->iov_base + diverted, direct->iov_len - diverted};
    in->end += (size_t)got - diverted;
    if (fd == STREAM_NO_FD || ARRAY_ADD(&in->fds, (framed_fd){.fd = fd}) == COVEY_OK)
        return 0;
    if (fd >= 0)
        close(fd);
    return ENOMEM;
}

size_t framer_missing(const framer *in)
{
    size_t whole = sizeof(frame_prefix) + framer_next_length(in);
    return whole > framer_waiting(in) ? whole - framer_waiting(in) : 0;
}

covey_status framer_next(framer *in, size_t longest, const uint8_t **body, size_t *length)
{
    size_t claimed = framer_next_length(in);
    if (claimed > longest)
        return fail(COVEY_CORRUPT, "a message claims to be %zu bytes long", claimed);
    if (framer_waiting(in) < sizeof(frame_prefix) + claimed)
        return COVEY_PENDING;
    *length = claimed;
    *body = framer_take(in, sizeof(frame_prefix) + claimed) + sizeof(frame_prefix);
    return COVEY_OK;
}

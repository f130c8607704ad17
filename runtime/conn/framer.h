/*
 * The framing of every connection: each frame is its length in four little-endian bytes, and then
 * its body. Over a Unix socket a frame may bring descriptors.
 *
 * A framer buffers one direction of a stream. It has no lock of its own.
 */
#pragma once

#include "base/array.h"
#include "conn/stream.h"

#include <protobuf-c/protobuf-c.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are sent as they are in memory");

typedef uint32_t frame_prefix;

typedef struct {
    int fd;
    uint64_t position; /* outgoing: of the byte that it travels with, counted as `consumed` is */
} framed_fd;

/* All zero is empty. */
typedef struct {
    uint8_t *bytes;
    size_t start, end, capacity; /* the bytes that wait are from `start` to `end` */
    uint64_t consumed;           /* outgoing: all the bytes that have reached the kernel */
    ARRAY(framed_fd) fds;
    size_t next_fd;
} framer;

/* Closes the descriptors that wait, and leaves it empty. */
void framer_clear(framer *frames);

static inline size_t framer_waiting(const framer *frames)
{
    return frames->end - frames->start;
}

/* ---- Outgoing ---- */

/* Adds a frame, and returns its body for the caller to fill; NULL if memory has run out. */
uint8_t *framer_add(framer *out, size_t length);

/* Takes over the descriptors on success. The message must have at least a byte for each. */
covey_status framer_add_message(framer *out, const ProtobufCMessage *message, const int *fds,
                                size_t fd_count);

/* All the frames added so far have reached the kernel once `consumed` is at least this. */
static inline uint64_t framer_mark(const framer *out)
{
    return out->consumed + framer_waiting(out);
}

/* Sends what the stream takes. Returns 0 when all has gone, or errno. */
int framer_send(framer *out, conn_stream *stream);

/* For a caller that has itself written the first `count` waiting bytes, together with others. */
void framer_consume(framer *out, size_t count);

/* ---- Incoming ---- */

/*
 * Reads once, and buffers at most `most` bytes. Returns 0, errno or STREAM_ENDED.
 *
 * `direct`, unless NULL, is filled first and advanced past what it got. It takes the rest of a body
 * whose start was removed with framer_take(), so that a large body is not copied.
 */
int framer_receive(framer *in, conn_stream *stream, size_t most, struct iovec *direct);

/* The length of the next frame's body; 0 until its prefix has come. */
static inline size_t framer_next_length(const framer *in)
{
    frame_prefix prefix = 0;
    if (framer_waiting(in) >= sizeof prefix)
        memcpy(&prefix, in->bytes + in->start, sizeof prefix);
    return prefix;
}

/* The start of that body, if at least `count` bytes of it have come; otherwise NULL. */
static inline const uint8_t *framer_peek(const framer *in, size_t count)
{
    size_t prefix = sizeof(frame_prefix);
    return framer_waiting(in) >= prefix + count ? in->bytes + in->start + prefix : NULL;
}

/* How many more bytes the next frame needs, as far as is known. */
size_t framer_missing(const framer *in);

/* Takes the next frame, valid until the next read. COVEY_PENDING if it has not all come. */
covey_status framer_next(framer *in, size_t longest, const uint8_t **body, size_t *length);

/* Takes `count` waiting bytes as they are, whole frames or not; valid until the next read. */
static inline const uint8_t *framer_take(framer *in, size_t count)
{
    in->start += count;
    return in->bytes + in->start - count;
}

static inline size_t framer_fd_count(const framer *in)
{
    return in->fds.count - in->next_fd;
}

/* The next of those descriptors, which the caller closes; -1 if this process had no room for it. */
int framer_next_fd(framer *in);

/*
 * A reliable, ordered stream of bytes to another process: a TCP or a Unix socket. It never blocks.
 *
 * Bytes move only through these functions, and readiness comes only through their callbacks, so the
 * layers above do not depend on what carries them. One thread may read while another writes.
 */
#pragma once

#include "base/loop.h"

#include <errno.h>
#include <sys/uio.h>

#define STREAM_ENDED ESHUTDOWN /* in place of an errno: the other end has closed in good order */
#define STREAM_ALTERED EBADMSG /* likewise: encrypted bytes were not as they had been sent */
#define STREAM_NO_FD (-2)

typedef void stream_fn(void *arg);

typedef struct conn_stream {
    const struct stream_carrier *carrier; /* NULL while bytes go through the socket as they are */
    void *carrier_state;
    int fd;                    /* for socket options and for poll(), not for moving bytes */
    bool is_unix;              /* and so can carry descriptors */
    _Atomic bool reads_memory; /* its input now comes through a ring: see ring_stream.h */
    _Atomic int64_t last_read; /* when bytes last came */
    struct event *readable, *writable;
    struct event *held; /* a timer that stands in for `readable` while the carrier holds input */
    stream_fn *on_readable, *on_writable;
    void *arg;
} conn_stream;

/* Another way to move a stream's bytes. Each function stands in for conn_stream_NAME(). */
typedef struct stream_carrier {
    ssize_t (*write)(conn_stream *stream, struct iovec *parts, size_t count);
    ssize_t (*read)(conn_stream *stream, struct iovec *parts, size_t count);
    bool (*has_input)(const conn_stream *stream);
    bool (*holds_input)(const conn_stream *stream); /* that the socket does not show; or NULL */
    void (*close)(conn_stream *stream); /* frees `carrier_state`, before the socket is closed */

    /* These may be NULL. The second comes before `on_readable`, when the socket has input. */
    bool (*await_room)(conn_stream *stream);
    void (*socket_ready)(conn_stream *stream);
} stream_carrier;

/* Takes over a socket, even on failure. */
covey_status conn_stream_create(int fd, conn_stream **stream);

/* If the stream is watched, on its loop. Accepts NULL. */
void conn_stream_close(conn_stream *stream);

/* Frees the stream and returns its socket, for a child process or a backend with its own I/O. */
int conn_stream_detach(conn_stream *stream);

/*
 * Calls `on_readable` on the loop for as long as there is input, or the stream has ended. Calling
 * this again, with the same loop, replaces the callbacks.
 */
covey_status conn_stream_watch(conn_stream *stream, event_loop *loop, stream_fn *on_readable,
                               stream_fn *on_writable, void *arg);

/* On the loop: no more callbacks of either kind. */
void conn_stream_unwatch(conn_stream *stream);

/* On the loop: no more calls of `on_readable`. */
void conn_stream_stop_reading(conn_stream *stream);

/*
 * Calls `on_writable` once, when there is room. False if memory has run out. Any thread, but only
 * the loop after ring_stream_enable().
 */
bool conn_stream_await_room(conn_stream *stream);

/* For a thread that may block: waits for POLLIN or POLLOUT. False at the instant `until`. */
bool conn_stream_wait(conn_stream *stream, short direction, int64_t until);

/*
 * Both return how many bytes moved, which is never 0, or a negated errno: -EAGAIN if none can yet.
 * What a write did not count must be what the next one starts with, though from any buffer.
 *
 * A write sends a copy of `fd`, unless it is STREAM_NO_FD, with the first byte. A read sets `*fd`
 * to the descriptor that came, to STREAM_NO_FD, or to -1 if this process had no room for it. With
 * NULL for `fd` it discards any.
 */
ssize_t conn_stream_write(conn_stream *stream, struct iovec *parts, size_t count, int fd);
ssize_t conn_stream_read(conn_stream *stream, struct iovec *parts, size_t count, int *fd);

/* Any thread: whether bytes have arrived that have not been read. */
bool conn_stream_has_input(const conn_stream *stream);

/* Whether a read would give what the socket does not show, for a caller that polls `fd` itself. */
bool conn_stream_holds_input(const conn_stream *stream);

/* Ends one direction or both: SHUT_RD, SHUT_WR or SHUT_RDWR. Any thread. */
void conn_stream_shutdown(conn_stream *stream, int how);

/* Makes the close a reset. After a plain close the kernel goes on sending what it has taken. */
void conn_stream_discard_output(conn_stream *stream);

/* Writes give -EAGAIN while the kernel holds this many bytes that it has not begun to send. */
void conn_stream_limit_unsent(conn_stream *stream, int bytes);

/* Fails the stream once bytes that it has sent have gone unacknowledged for this long. */
void conn_stream_limit_silence(conn_stream *stream, covey_duration limit);

/* An error of a read or a write, in words. */
const char *conn_stream_error_text(int error);

/* For carriers: as conn_stream_NAME(), on the socket itself. */
ssize_t conn_socket_write(conn_stream *stream, struct iovec *parts, size_t count, int fd);
ssize_t conn_socket_read(conn_stream *stream, struct iovec *parts, size_t count, int *fd);
bool conn_socket_has_input(const conn_stream *stream);
bool conn_socket_await_room(conn_stream *stream);

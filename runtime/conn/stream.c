#include "conn/stream.h"

#include "base/clock.h"
#include "base/status.h"

#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} one_descriptor;

static void option_set(conn_stream *stream, int level, int name, int value)
{
    (void)setsockopt(stream->fd, level, name, &value, sizeof value);
}

covey_status conn_stream_create(int fd, conn_stream **stream)
{
    conn_stream *made = malloc(sizeof *made);
    if (!made) {
        close(fd);
        return fail_no_memory();
    }
    int domain = 0;
    (void)getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    *made = (conn_stream){.fd = fd, .is_unix = domain == AF_UNIX};
    if (!made->is_unix)
        option_set(made, IPPROTO_TCP, TCP_NODELAY, 1);
    *stream = made;
    return COVEY_OK;
}

int conn_stream_detach(conn_stream *stream)
{
    int fd = stream->fd;
    conn_stream_unwatch(stream);
    if (stream->carrier)
        stream->carrier->close(stream);
    free(stream);
    return fd;
}

void conn_stream_close(conn_stream *stream)
{
    if (stream)
        close(conn_stream_detach(stream));
}

/* ---- Readiness ---- */

static void on_event(evutil_socket_t fd, short what, void *arg)
{
    (void)fd;
    conn_stream *stream = arg;
    if (what & EV_READ && stream->carrier && stream->carrier->socket_ready)
        stream->carrier->socket_ready(stream);
    (what & EV_READ ? stream->on_readable : stream->on_writable)(stream->arg);
}

bool conn_stream_holds_input(const conn_stream *stream)
{
    return stream->carrier && stream->carrier->holds_input && stream->carrier->holds_input(stream);
}

static void on_held(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    conn_stream *stream = arg;
    if (conn_stream_holds_input(stream) && event_pending(stream->readable, EV_READ, NULL))
        stream->on_readable(stream->arg);
}

/* By a timer, since an event that is made active runs before the loop looks at other sockets. */
static void held_input_announce(conn_stream *stream)
{
    if (stream->held && conn_stream_holds_input(stream) &&
        event_add(stream->held, &(struct timeval){0}) != 0)
        event_active(stream->held, EV_TIMEOUT, 0);
}

covey_status conn_stream_watch(conn_stream *stream, event_loop *loop, stream_fn *on_readable,
                               stream_fn *on_writable, void *arg)
{
    stream->on_readable = on_readable;
    stream->on_writable = on_writable;
    stream->arg = arg;
    held_input_announce(stream);
    if (stream->readable)
        return COVEY_OK;
    struct event_base *base = loop_base(loop);
    stream->readable = event_new(base, stream->fd, EV_READ | EV_PERSIST, on_event, stream);
    stream->writable = event_new(base, stream->fd, EV_WRITE, on_event, stream);
    bool may_hold = stream->carrier && stream->carrier->holds_input;
    stream->held = may_hold ? evtimer_new(base, on_held, stream) : NULL;
    if (stream->readable && stream->writable && (stream->held || !may_hold) &&
        event_add(stream->readable, NULL) == 0) {
        held_input_announce(stream);
        return COVEY_OK;
    }
    conn_stream_unwatch(stream);
    return fail_no_memory();
}

void conn_stream_unwatch(conn_stream *stream)
{
    if (stream->readable)
        event_free(stream->readable);
    if (stream->writable)
        event_free(stream->writable);
    if (stream->held)
        event_free(stream->held);
    stream->readable = stream->writable = stream->held = NULL;
}

void conn_stream_stop_reading(conn_stream *stream)
{
    (void)event_del(stream->readable);
}

bool conn_socket_await_room(conn_stream *stream)
{
    return event_add(stream->writable, NULL) == 0;
}

bool conn_stream_await_room(conn_stream *stream)
{
    return stream->carrier && stream->carrier->await_room ? stream->carrier->await_room(stream)
                                                          : conn_socket_await_room(stream);
}

bool conn_stream_wait(conn_stream *stream, short direction, int64_t until)
{
    if (direction == POLLIN && conn_stream_holds_input(stream))
        return true;
    return poll(&(struct pollfd){stream->fd, direction, 0}, 1, poll_timeout(until)) != 0;
}

bool conn_socket_has_input(const conn_stream *stream)
{
    int waiting = 0;
    return ioctl(stream->fd, FIONREAD, &waiting) == 0 && waiting;
}

bool conn_stream_has_input(const conn_stream *stream)
{
    return stream->carrier ? stream->carrier->has_input(stream) : conn_socket_has_input(stream);
}

/* ---- Moving bytes: by send() and recv() where they will do, since those are faster ---- */

static ssize_t result_of(ssize_t count)
{
    return count > 0 ? count : !count ? -STREAM_ENDED : errno == EINTR ? -EAGAIN : -errno;
}

ssize_t conn_socket_write(conn_stream *stream, struct iovec *parts, size_t count, int fd)
{
    int flags = MSG_NOSIGNAL | MSG_DONTWAIT;
    if (count == 1 && fd == STREAM_NO_FD)
        return result_of(send(stream->fd, parts->iov_base, parts->iov_len, flags));
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    one_descriptor control = {.bytes = {0}};
    if (fd != STREAM_NO_FD) {
        control.header.cmsg_len = CMSG_LEN(sizeof fd);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    return result_of(sendmsg(stream->fd, &message, flags));
}

ssize_t conn_stream_write(conn_stream *stream, struct iovec *parts, size_t count, int fd)
{
    return stream->carrier ? stream->carrier->write(stream, parts, count)
                           : conn_socket_write(stream, parts, count, fd);
}

static int descriptor_in(struct msghdr *message)
{
    int fd = message->msg_flags & MSG_CTRUNC ? -1 : STREAM_NO_FD;
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof fd))
        memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
}

ssize_t conn_socket_read(conn_stream *stream, struct iovec *parts, size_t count, int *fd)
{
    bool takes_fd = fd && stream->is_unix;
    one_descriptor control;
    struct msghdr message = {.msg_iov = parts,
                             .msg_iovlen = count,
                             .msg_control = takes_fd ? &control : NULL,
                             .msg_controllen = takes_fd ? CMSG_LEN(sizeof(int)) : 0};
    ssize_t got = result_of(count == 1 && !takes_fd
                                ? recv(stream->fd, parts->iov_base, parts->iov_len, MSG_DONTWAIT)
                                : recvmsg(stream->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
    if (fd)
        *fd = takes_fd && got > 0 ? descriptor_in(&message) : STREAM_NO_FD;
    return got;
}

ssize_t conn_stream_read(conn_stream *stream, struct iovec *parts, size_t count, int *fd)
{
    if (fd)
        *fd = STREAM_NO_FD;
    ssize_t got = stream->carrier ? stream->carrier->read(stream, parts, count)
                                  : conn_socket_read(stream, parts, count, fd);
    held_input_announce(stream);
    /* The precise clock would take longer than a read from memory does. */
    clockid_t clock = stream->reads_memory ? CLOCK_MONOTONIC_COARSE : CLOCK_MONOTONIC;
    if (got > 0)
        atomic_store_explicit(&stream->last_read, clock_read(clock), memory_order_relaxed);
    return got;
}

const char *conn_stream_error_text(int error)
{
    if (error == STREAM_ALTERED)
        return "what it sent was damaged or altered on its way";
    return error == STREAM_ENDED || error == ECONNRESET ? "it closed the connection"
                                                        : strerror(error);
}

/* ---- Options ---- */

void conn_stream_shutdown(conn_stream *stream, int how)
{
    (void)shutdown(stream->fd, how);
}

void conn_stream_discard_output(conn_stream *stream)
{
    struct linger at_once = {.l_onoff = 1};
    (void)setsockopt(stream->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

void conn_stream_limit_unsent(conn_stream *stream, int bytes)
{
    option_set(stream, IPPROTO_TCP, TCP_NOTSENT_LOWAT, bytes);
}

void conn_stream_limit_silence(conn_stream *stream, covey_duration limit)
{
    option_set(stream, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)(limit / COVEY_MILLISECONDS(1)));
}

/*
 * A dialer sends its hello and nothing more until it is answered. If both ends dial, the connection
 * from the lower id wins: the other is parked unanswered, and serves only if the first fails. A
 * connection from a peer that still seems connected is parked likewise.
 */
#include "rdma/peer/dial.h"

#include "base/clock.h"
#include "base/decode.h"

#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define MOST_HELLO_BYTES 4096
#define PARKED_RETRY COVEY_MILLISECONDS(10)

struct pending_conn {
    covey_transport *transport;
    list_node node;
    peer *dialer; /* NULL for a connection that was accepted */
    net_dial *dial;
    bool local; /* the dial is to the Unix socket */
    int socket;
    struct event *readable;
    loop_timer timer;
    int64_t until;
    frame_queue in;
    arena memory;
    Wire__TransportHello *hello;
};

static socklen_t local_address(covey_peer id, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length =
        snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "covey-%016" PRIx64, id);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

void socket_limit_silence(const covey_transport *transport, int socket)
{
    unsigned patience = (unsigned)(3 * transport->lease / COVEY_MILLISECONDS(1));
    (void)setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &patience, sizeof patience);
}

covey_status hello_send(const covey_transport *transport, int socket, covey_peer to,
                        uint64_t data_socket, bool probe)
{
    char hostname[72] = "";
    (void)gethostname(hostname, sizeof hostname - 1);
    Wire__TransportHello hello = WIRE__TRANSPORT_HELLO__INIT;
    hello.from = transport->id;
    hello.to = to;
    hello.machine = (char *)transport->peers->machine;
    hello.hostname = hostname;
    hello.pid = getpid();
    hello.notifications = transport->note_window;
    hello.data_socket = data_socket;
    hello.probe = probe;
    frame_queue out = {0};
    int error =
        frames_add(&out, &hello.base, NULL, 0) == COVEY_OK ? frames_send(&out, socket) : ENOMEM;
    frames_clear(&out);
    return error ? fail(COVEY_PEER_LOST, "%s", strerrordesc_np(error)) : COVEY_OK;
}

static int socket_take(pending_conn *conn)
{
    if (conn->readable)
        event_free(conn->readable);
    conn->readable = NULL;
    int socket = conn->socket;
    conn->socket = -1;
    return socket;
}

void pending_conn_cancel(pending_conn *conn)
{
    if (!conn)
        return;
    if (conn->dialer)
        conn->dialer->dial = NULL;
    dial_cancel(conn->dial);
    int socket = socket_take(conn);
    if (socket >= 0)
        close(socket);
    (void)loop_timer_stop(conn->transport->loop, &conn->timer);
    list_remove(&conn->node);
    frames_clear(&conn->in);
    arena_clear(&conn->memory);
    free(conn);
}

/* ---- The end that accepts. These hold the lock. ---- */

static void adopt(pending_conn *conn, peer *remote)
{
    pending_conn_cancel(remote->dial);
    covey_status status = hello_send(remote->transport, conn->socket, remote->pair.peer, 0, false);
    if (status == COVEY_OK)
        peer_establish(remote, socket_take(conn), conn->hello, false);
    else
        peer_lose(remote, status);
    pending_conn_cancel(conn);
}

static void admit(pending_conn *conn)
{
    covey_transport *transport = conn->transport;
    covey_peer id = conn->hello->from;
    /* The accepting end of a connection to oneself stays out of the table. */
    peer *remote = id == transport->id ? NULL : map_get(&transport->peers->by_id, id);
    if (remote && (remote->state == PEER_UP || transport->id < id)) {
        loop_timer_start(transport->loop, &conn->timer, clock_after(PARKED_RETRY));
        return;
    }
    if (!remote && peer_create(transport, id, &remote) != COVEY_OK) {
        pending_conn_cancel(conn);
    } else if (id != transport->id && map_put(&transport->peers->by_id, id, remote) != COVEY_OK) {
        peer_lose(remote, COVEY_NO_MEMORY);
        pending_conn_cancel(conn);
    } else {
        adopt(conn, remote);
    }
}

/* ---- Either end. These take the lock. ---- */

static void pending_conn_fail(pending_conn *conn, covey_status status)
{
    covey_transport *transport = conn->transport;
    peer *remote = conn->dialer;
    pending_conn_cancel(conn);
    if (!remote)
        return;
    transport_lock(transport);
    pending_conn *parked = NULL;
    LIST_FOR_EACH (node, &transport->peers->pending_conns) {
        pending_conn *other = CONTAINER_OF(node, pending_conn, node);
        if (!other->dialer && other->hello && other->hello->from == remote->pair.peer)
            parked = other;
    }
    if (status == COVEY_DENIED)
        (void)covey_fail(status,
                         "%s; give both the same secret, or pass covey_transport_bind()'s "
                         "bytes to covey_transport_connect(); a job's transport needs the job's "
                         "COVEY_SECRET_FILE",
                         covey_error());
    if (parked && remote->state == PEER_DIALING)
        adopt(parked, remote);
    else
        peer_lose(remote, status);
    transport_unlock(transport);
}

static void hello_answered(pending_conn *conn)
{
    covey_transport *transport = conn->transport;
    peer *remote = conn->dialer;
    if (conn->hello->from != remote->pair.peer) {
        pending_conn_fail(conn,
                          fail(COVEY_PEER_LOST, "another transport has its address now, so it "
                                                "has ended and its handles are stale"));
        return;
    }
    transport_lock(transport);
    if (remote->state == PEER_DIALING)
        peer_establish(remote, socket_take(conn), conn->hello, true);
    pending_conn_cancel(conn);
    transport_unlock(transport);
}

static void hello_received(pending_conn *conn)
{
    covey_transport *transport = conn->transport;
    const Wire__TransportHello *hello = conn->hello;
    if (hello->to != transport->id) {
        (void)hello_send(transport, conn->socket, hello->from, 0, false);
        pending_conn_cancel(conn);
    } else if (hello->data_socket) {
        data_socket_arrived(transport, hello->data_socket, socket_take(conn));
        pending_conn_cancel(conn);
    } else if (hello->probe) {
        transport_lock(transport);
        peer *remote = map_get(&transport->peers->by_id, hello->from);
        if (remote)
            remote->silent_ticks = 0;
        pending_conn_cancel(conn);
        transport_unlock(transport);
    } else {
        transport_lock(transport);
        admit(conn);
        transport_unlock(transport);
    }
}

/* Reads no further than the hello, since what follows belongs to whoever takes the socket. */
static covey_status hello_read(pending_conn *conn)
{
    for (size_t missing; (missing = frames_missing(&conn->in));) {
        if (missing > MOST_HELLO_BYTES)
            return fail(COVEY_CORRUPT, "its hello is too long");
        int error = frames_receive(&conn->in, conn->socket, missing);
        if (error == EAGAIN || error == EINTR)
            return COVEY_PENDING;
        if (error)
            return fail(COVEY_PEER_LOST, "%s", strerrordesc_np(error));
    }
    const uint8_t *body;
    size_t length;
    COVEY_TRY(frames_next(&conn->in, &body, &length));
    return decode_message(&wire__transport_hello__descriptor, body, length, &conn->memory,
                          &conn->hello);
}

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    pending_conn *conn = arg;
    /* All that a parked connection can say is that it has ended. */
    covey_status status = conn->hello ? COVEY_PEER_LOST : hello_read(conn);
    if (status == COVEY_OK)
        (conn->dialer ? hello_answered : hello_received)(conn);
    else if (status != COVEY_PENDING)
        pending_conn_fail(conn, status);
}

static void on_timer(loop_timer *timer)
{
    pending_conn *conn = CONTAINER_OF(timer, pending_conn, timer);
    if (conn->hello && clock_now() < conn->until)
        hello_received(conn);
    else
        pending_conn_fail(conn, fail(COVEY_PEER_LOST, "no answer in time"));
}

static covey_status hello_await(pending_conn *conn)
{
    event_loop *loop = conn->transport->loop;
    conn->readable =
        event_new(loop_base(loop), conn->socket, EV_READ | EV_PERSIST, on_readable, conn);
    if (!conn->readable || event_add(conn->readable, NULL) != 0)
        return fail_no_memory();
    conn->until = clock_after(2 * conn->transport->lease);
    loop_timer_start(loop, &conn->timer, conn->until);
    return COVEY_OK;
}

static pending_conn *pending_conn_create(covey_transport *transport, int socket)
{
    pending_conn *conn = malloc(sizeof *conn);
    if (!conn)
        return NULL;
    *conn = (pending_conn){.transport = transport, .socket = socket, .timer.fire = on_timer};
    list_append(&transport->peers->pending_conns, &conn->node);
    return conn;
}

/* ---- The end that dials ---- */

covey_status dial_again(const peer *remote, connected_fn *connected, void *arg, net_dial **dial)
{
    assert_on_loop(remote->transport->loop);
    covey_transport *transport = remote->transport;
    connect_options options = {transport->loop, &remote->secret, PURPOSE_TRANSPORT, connected, arg};
    return dial_start(&options, dial_target_tcp(&remote->address), clock_after(transport->lease),
                      dial);
}

static void on_dialed(void *arg, conn_stream *connected, covey_status status)
{
    int socket = connected ? conn_stream_detach(connected) : -1;
    pending_conn *conn = arg;
    peer *remote = conn->dialer;
    conn->dial = NULL;
    conn->socket = socket;
    /* Over TCP a neighbour would count as another host, for as long as the connection lasts. */
    if (status != COVEY_OK && status != COVEY_NO_MEMORY && conn->local) {
        conn->local = false;
        status = dial_again(remote, on_dialed, conn, &conn->dial);
    } else if (status == COVEY_OK) {
        status = hello_send(conn->transport, socket, remote->pair.peer, 0, false);
        if (status == COVEY_OK)
            status = hello_await(conn);
    }
    if (status != COVEY_OK)
        pending_conn_fail(conn, status);
}

static void dial_local(pending_conn *conn)
{
    covey_transport *transport = conn->transport;
    peer *remote = conn->dialer;
    dial_target target;
    target.length = local_address(remote->pair.peer, (struct sockaddr_un *)&target.address);
    connect_options options = {transport->loop, &remote->secret, PURPOSE_TRANSPORT_LOCAL, on_dialed,
                               conn};
    conn->local = true;
    covey_status status = dial_start(&options, target, clock_after(transport->lease), &conn->dial);
    if (status != COVEY_OK)
        on_dialed(conn, NULL, status);
}

static void dial_on_loop(loop_task *task)
{
    peer *remote = CONTAINER_OF(task, peer, task);
    covey_transport *transport = remote->transport;
    transport_lock(transport);
    pending_conn *conn = remote->state == PEER_DIALING ? pending_conn_create(transport, -1) : NULL;
    if (conn) {
        conn->dialer = remote;
        remote->dial = conn;
    } else if (remote->state == PEER_DIALING) {
        peer_lose(remote, fail_no_memory());
    }
    peer_unhold(remote);
    transport_unlock(transport);
    if (conn)
        dial_local(conn);
}

void dial_post(peer *remote)
{
    peer_hold(remote);
    remote->task.run = dial_on_loop;
    loop_post(remote->transport->loop, &remote->task);
}

/* ---- Listening ---- */

static void on_accepted(void *arg, conn_stream *connected, covey_status status)
{
    int socket = connected ? conn_stream_detach(connected) : -1;
    (void)status;
    pending_conn *conn = pending_conn_create(arg, socket);
    if (!conn)
        close(socket);
    else if (hello_await(conn) != COVEY_OK)
        pending_conn_cancel(conn);
}

covey_status listeners_start(covey_transport *transport, net_address *address)
{
    connect_options options = {transport->loop, &transport->peers->secret, PURPOSE_TRANSPORT,
                               on_accepted, transport};
    int fd;
    COVEY_TRY(listen_socket_open(address, &fd));
    COVEY_TRY(listener_start(&options, fd, &transport->peers->listener));

    struct sockaddr_un local;
    socklen_t length = local_address(transport->id, &local);
    fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&local, length) != 0 || listen(fd, SOMAXCONN) != 0) {
        int error = errno;
        if (fd >= 0)
            close(fd);
        return fail_errno(error, "cannot listen on a Unix socket");
    }
    options.purpose = PURPOSE_TRANSPORT_LOCAL;
    return listener_start(&options, fd, &transport->peers->local_listener);
}

void listeners_stop(covey_transport *transport)
{
    listener_close(transport->peers->listener);
    listener_close(transport->peers->local_listener);
    LIST_FOR_EACH (node, &transport->peers->pending_conns) {
        pending_conn_cancel(CONTAINER_OF(node, pending_conn, node));
    }
}

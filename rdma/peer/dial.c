#include "rdma/peer/dial.h"

#include "base/clock.h"
#include "conn/local_socket.h"

#include <unistd.h>

typedef struct {
    Wire__TransportHello message;
    char hostname[72];
    own_identity identity;
} own_transport_hello;

static Wire__TransportHello *hello_make(const covey_transport *transport, covey_peer to,
                                        own_transport_hello *own)
{
    *own = (own_transport_hello){.message = WIRE__TRANSPORT_HELLO__INIT};
    (void)gethostname(own->hostname, sizeof own->hostname - 1);
    Wire__TransportHello *hello = &own->message;
    hello->from = transport->id;
    hello->to = to;
    hello->machine = transport->peers->machine;
    hello->hostname = own->hostname;
    hello->pid = getpid();
    hello->notifications = transport->note_window;
    hello->identity = liveness_identify(transport->lease, &own->identity);
    return hello;
}

static dial_target local_target(covey_peer id)
{
    return dial_target_local("covey", id);
}

/* ---- The end that accepts ---- */

static covey_status answer(covey_transport *transport, pending_conn *pending, covey_peer to)
{
    own_transport_hello own;
    return pending_send(pending, &hello_make(transport, to, &own)->base);
}

/* Under the lock: makes an accepted connection the peer's, in place of any that this end dials. */
static void adopt(peer *remote, pending_conn *pending, const Wire__TransportHello *hello)
{
    pending_close(remote->dial);
    remote->dial = NULL;
    covey_status status = answer(remote->transport, pending, remote->pair.peer);
    if (status == COVEY_OK)
        peer_establish(remote, pending_take_stream(pending), hello, false);
    else
        peer_lose(remote, status);
    pending_close(pending);
}

/* Under the lock. */
static void admit(covey_transport *transport, pending_conn *pending,
                  const Wire__TransportHello *hello)
{
    covey_peer id = hello->from;
    /* The accepting end of a connection to oneself stays out of the table. */
    peer *remote = id == transport->id ? NULL : map_get(&transport->peers->by_id, id);
    if (remote && remote->state == PEER_UP) {
        pending_park(pending, id); /* until the old connection has been read to its end */
    } else if (remote) {
        if (!pending_break_tie(pending, transport->id, id))
            adopt(remote, pending, hello);
    } else if (peer_create(transport, id, &remote) != COVEY_OK) {
        pending_close(pending);
    } else if (id != transport->id && map_put(&transport->peers->by_id, id, remote) != COVEY_OK) {
        peer_lose(remote, COVEY_NO_MEMORY);
        pending_close(pending);
    } else {
        adopt(remote, pending, hello);
    }
}

static void on_hello(void *arg, pending_conn *pending, const void *message)
{
    covey_transport *transport = arg;
    const Wire__TransportHello *hello = message;
    if (hello->to != transport->id) {
        (void)answer(transport, pending, hello->from); /* which shows who has this address now */
        pending_close(pending);
    } else if (hello->data_socket) {
        data_socket_arrived(transport, hello->data_socket, pending_take_stream(pending));
        pending_close(pending);
    } else if (hello->probe) {
        transport_lock(transport);
        peer *remote = map_get(&transport->peers->by_id, hello->from);
        if (remote)
            liveness_prove(&remote->watch);
        transport_unlock(transport);
        pending_close(pending);
    } else {
        transport_lock(transport);
        admit(transport, pending, hello);
        transport_unlock(transport);
    }
}

covey_status listeners_start(covey_transport *transport, net_address *address)
{
    static const pending_events events = {.heard = on_hello};
    peer_table *peers = transport->peers;
    peers->pending = (pending_set){.loop = transport->loop,
                                   .hello_type = &wire__transport_hello__descriptor,
                                   .patience = 2 * transport->lease, /* outlasts a crossing dial */
                                   .events = &events,
                                   .arg = transport};
    list_init(&peers->pending.accepted);
    connect_options options = {transport->loop, &peers->secret, PURPOSE_TRANSPORT, pending_accept,
                               .arg = &peers->pending};
    int fd;
    COVEY_TRY(listen_socket_open(address, &fd));
    COVEY_TRY(listener_start(&options, fd, &peers->listener));

    dial_target local = local_target(transport->id);
    COVEY_TRY(local_socket_listen(&local, &fd));
    options.purpose = PURPOSE_TRANSPORT_LOCAL;
    return listener_start(&options, fd, &peers->local_listener);
}

void listeners_stop(covey_transport *transport)
{
    listener_close(transport->peers->listener);
    listener_close(transport->peers->local_listener);
    pending_close_accepted(&transport->peers->pending);
}

/* ---- The end that dials ---- */

static void on_dial_failed(void *arg, covey_status status, bool connected)
{
    (void)connected;
    peer *remote = arg;
    covey_transport *transport = remote->transport;
    remote->dial = NULL;
    if (status == COVEY_DENIED)
        (void)covey_fail(status,
                         "%s; give both the same secret, or pass covey_transport_bind()'s "
                         "bytes to covey_transport_connect(); a job's transport needs the job's "
                         "COVEY_SECRET_FILE",
                         covey_error());
    const void *hello;
    pending_conn *parked =
        pending_find_parked(&transport->peers->pending, remote->pair.peer, &hello);
    transport_lock(transport);
    if (parked && remote->state == PEER_DIALING)
        adopt(remote, parked, hello);
    else
        peer_lose(remote, status);
    transport_unlock(transport);
}

static void on_answer(void *arg, pending_conn *pending, const void *message)
{
    peer *remote = arg;
    covey_transport *transport = remote->transport;
    const Wire__TransportHello *hello = message;
    if (hello->from != remote->pair.peer) {
        pending_close(pending);
        on_dial_failed(
            remote,
            fail(
                COVEY_PEER_LOST,
                "another transport has its address now, so it has ended and its handles are stale"),
            true);
        return;
    }
    remote->dial = NULL;
    transport_lock(transport);
    if (remote->state == PEER_DIALING)
        peer_establish(remote, pending_take_stream(pending), hello, true);
    transport_unlock(transport);
    pending_close(pending);
}

static covey_status dial_by(peer *remote, bool tcp)
{
    static const pending_events events = {on_answer, on_dial_failed};
    covey_transport *transport = remote->transport;
    own_transport_hello own;
    pending_dial_options options = {.target = tcp ? dial_target_tcp(&remote->address)
                                                  : local_target(remote->pair.peer),
                                    .secret = &remote->secret,
                                    .purpose = tcp ? PURPOSE_TRANSPORT : PURPOSE_TRANSPORT_LOCAL,
                                    .until = clock_after(transport->lease),
                                    .hello = &hello_make(transport, remote->pair.peer, &own)->base,
                                    .events = &events,
                                    .arg = remote};
    return pending_dial(&transport->peers->pending, &options, &remote->dial);
}

/*
 * Over TCP a neighbour would count as another host for as long as the connection lasts. So TCP is
 * tried only if the kernel says at once that there is no such Unix socket. If that socket is slow,
 * or this process is short of something, the dial fails, and the next one starts afresh.
 */
static void dial_begin(peer *remote)
{
    covey_status status = dial_by(remote, false);
    if (status == COVEY_PEER_LOST)
        status = dial_by(remote, true);
    if (status != COVEY_OK)
        on_dial_failed(remote, status, false);
}

static void dial_on_loop(loop_task *task)
{
    peer *remote = CONTAINER_OF(task, peer, task);
    covey_transport *transport = remote->transport;
    transport_lock(transport);
    bool wanted = remote->state == PEER_DIALING;
    peer_unhold(remote);
    transport_unlock(transport);
    if (wanted) /* `remote` is still there, since only a later task of this loop frees it */
        dial_begin(remote);
}

void dial_post(peer *remote)
{
    peer_hold(remote);
    remote->task.run = dial_on_loop;
    loop_post(remote->transport->loop, &remote->task);
}

covey_status dial_again(const peer *remote, connected_fn *connected, void *arg, net_dial **dial)
{
    covey_transport *transport = remote->transport;
    connect_options options = {transport->loop, &remote->secret, PURPOSE_TRANSPORT, connected,
                               .arg = arg};
    return dial_start(&options, dial_target_tcp(&remote->address), clock_after(transport->lease),
                      dial);
}

covey_status dial_introduce(const peer *remote, conn_stream *stream, uint64_t token)
{
    own_transport_hello own;
    Wire__TransportHello *hello = hello_make(remote->transport, remote->pair.peer, &own);
    hello->data_socket = token;
    hello->probe = !token;
    return packet_send(stream, &hello->base, 0);
}

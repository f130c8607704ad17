#include "net/connection.h"

#include "base/log.h"
#include "base/random.h"
#include "conn/local_socket.h"
#include "net/greeting.h"
#include "net/remote.h"

#include <string.h>
#include <unistd.h>

static void on_start(loop_task *task)
{
    net_peer *other = CONTAINER_OF(task, net_peer, connection.start);
    if (!other->lost && !other->connection.was_linked)
        greeting_begin(other);
    net_peer_release(other);
}

void connection_start(net_peer *other)
{
    const network *net = other->net;
    const covey_ref *ref = &other->root;
    other->connection.address = ref_address(ref);
    other->connection.is_child = ref->port == (net->address.port | PORT_OF_AGENT) &&
                                 memcmp(ref->host, net->address.host, sizeof ref->host) == 0;
    list_init(&other->connection.waiting);
    other->connection.start.run = on_start;
    loop_post(net->loop, &net_peer_retain(other)->connection.start);
}

/* ---- The established link ---- */

static void link_end(net_peer *other, const char *cause, bool silent)
{
    network *net = other->net;
    char address[ADDRESS_TEXT_BYTES];
    if (other->connection.owner) {
        net_peer_unlink(other);
        net->events.child_unlinked(other, silent);
    } else {
        (void)fail(COVEY_PEER_LOST, "lost the process at %s (%s): %s",
                   address_format(&other->connection.address, address),
                   other->connection.liveness.host_name, cause);
        net_peer_lose(other, covey_error());
    }
}

static void on_broken(void *arg, const char *cause)
{
    link_end(arg, cause, false);
}

static void on_drained(void *arg)
{
    answers_drained(arg);
}

static void on_frame(void *arg, const frame *content)
{
    net_peer *from = arg;
    network *net = from->net;
    if (content->header.kind == FRAME_CAST || content->header.kind == FRAME_REPORT)
        net->events.received(net->events.arg, from, content);
    else
        remote_received(from, content);
}

static bool on_beat(liveness_watch *watch)
{
    net_peer *other = CONTAINER_OF(watch, net_peer, connection.liveness);
    net_peer_send(other, &(frame){.header.kind = FRAME_HEARTBEAT}, ORDER_NONE, false);
    return true;
}

static void on_silent(liveness_watch *watch)
{
    /* What the kernel still holds might otherwise arrive after what is sent again another way. */
    conn_stream_discard_output(watch->options.stream);
    link_end(CONTAINER_OF(watch, net_peer, connection.liveness), covey_error(), true);
}

bool net_peer_nearly_expired(const net_peer *other)
{
    return other->connection.link && liveness_nearly_expired(&other->connection.liveness);
}

covey_status net_peer_link(net_peer *other, conn_stream *stream, const Wire__Identity *identity)
{
    static const link_events link_handlers = {on_frame, on_broken, on_drained};
    static const liveness_events liveness_handlers = {.beat = on_beat, .silent = on_silent};
    network *net = other->net;
    const net_address *address = &other->connection.address;
    net_link *link;
    COVEY_TRY(link_open(net->loop, stream, &link_handlers, other, &link));
    net_peer_unlink(other);
    other->connection.was_linked = true;
    lock_take(&other->lock);
    other->connection.link = link;
    net_peer_flush_locked(other);
    lock_drop(&other->lock);
    liveness_start(&other->connection.liveness,
                   &(liveness_options){
                       .loop = net->loop,
                       .events = &liveness_handlers,
                       .stream = stream,
                       .identity = identity,
                       .lease = net->runtime->lease,
                       .same_host = stream->is_unix ||
                                    !memcmp(address->host, net->address.host, sizeof address->host),
                       .address = address,
                       .secret = &net->secret,
                       .purpose = PURPOSE_ACTORS});
    return COVEY_OK;
}

void net_drain(network *net, uint64_t process)
{
    lock_take(&net->lock);
    net_peer *other = net_peer_retain(map_get(&net->peers, process));
    lock_drop(&net->lock);
    while (other && other->connection.link && link_read_waiting(other->connection.link)) {
    }
    net_peer_release(other);
}

void net_peer_unlink(net_peer *other)
{
    lock_take(&other->lock);
    net_link *link = other->connection.link;
    other->connection.link = NULL;
    lock_drop(&other->lock);
    liveness_stop(&other->connection.liveness);
    link_close(link);
    greeting_end(other);
}

/* ---- Listening ---- */

/* Under the network's lock. Without this socket, the neighbours come by TCP. */
static void local_listen(network *net)
{
    dial_target name = dial_target_local(LOCAL_SOCKET_KIND, net->runtime->self.process);
    connect_options options = {net->loop,
                               &net->secret,
                               PURPOSE_ACTORS_LOCAL,
                               pending_accept,
                               .arg = &net->connections.pending,
                               .pass = &net->connections.pass};
    int fd;
    if (random_bytes(&net->connections.pass, sizeof net->connections.pass) != COVEY_OK ||
        local_socket_listen(&name, &fd) != COVEY_OK ||
        listener_start(&options, fd, &net->connections.local_listener) != COVEY_OK)
        log_write(COVEY_LOG_INFO, "%s; links within this host will use TCP", covey_error());
}

covey_status network_listen(network *net, net_address *address)
{
    int fd;
    COVEY_TRY(listen_socket_open(address, &fd));
    connect_options options = {net->loop, &net->secret, PURPOSE_ACTORS, pending_accept,
                               .arg = &net->connections.pending};
    size_t most = sizeof net->connections.listeners / sizeof *net->connections.listeners;
    covey_status status;
    lock_take(&net->lock);
    if (net->closed || net->connections.listener_count == most) {
        close(fd);
        status = fail(COVEY_LIMIT, "a process listens on %zu addresses at most", most);
    } else {
        if (!net->address.port) /* before the first connection can ask for it */
            net->address.port = address->port;
        if (!net->runtime->self.port)
            net->runtime->self.port = address->port;
        status = listener_start(&options, fd,
                                &net->connections.listeners[net->connections.listener_count]);
        if (status == COVEY_OK && !net->connections.listener_count++ && !net->connections.tcp_only)
            local_listen(net);
    }
    lock_drop(&net->lock);
    return status;
}

void connections_close(network *net)
{
    for (size_t i = 0; i < net->connections.listener_count; i++)
        listener_close(net->connections.listeners[i]);
    listener_close(net->connections.local_listener);
    greetings_close(net);
}

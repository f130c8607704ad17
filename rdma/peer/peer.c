#include "rdma/peer/peer.h"

#include "base/log.h"
#include "base/text.h"
#include "rdma/engine/backend_support.h"
#include "rdma/engine/parcel.h"
#include "rdma/engine/transport_op.h"
#include "rdma/peer/dial.h"
#include "rdma/peer/heartbeat.h"
#include "rdma/peer/peer_record.h"

#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const peer_events *events_of(const peer *remote)
{
    return remote->transport->peers->events;
}

/* ---- Sending ---- */

static void flush_step(step *work)
{
    peer *remote = CONTAINER_OF(work, peer, flush);
    if (peer_is_lost(remote))
        step_schedule(remote->transport, &remote->dependency.step);
    if (!remote->writable || remote->blocked || remote->broken)
        return;
    int error = frames_send(&remote->out, remote->socket);
    if (error == EAGAIN || error == EINTR) {
        remote->blocked = true;
        error = event_add(remote->writable, NULL) == 0 ? 0 : ENOMEM;
    }
    if (error == ETOOMANYREFS) { /* on whatever sockets, so only a tick tries again */
        if (!remote->warned_of_crowd)
            log_write(COVEY_LOG_WARNING,
                      "messages to %s wait, since this user has too many descriptors on their way: "
                      "raise `ulimit -n`",
                      remote->name);
        remote->warned_of_crowd = true;
        error = 0;
    }
    remote->broken = error != 0;
    events_of(remote)->flushed(remote);
    /* A closed socket is left to the reader, which may have messages to take from it first. */
    if (error && error != EPIPE && error != ECONNRESET)
        peer_lose(remote, (fail_errno(error, "cannot send to it"), COVEY_PEER_LOST));
}

static void on_writable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    peer *remote = arg;
    transport_lock(remote->transport);
    remote->blocked = false;
    step_schedule(remote->transport, &remote->flush);
    transport_unlock(remote->transport);
}

void peer_send(peer *remote, wire_message *message, covey_parcel *parcel)
{
    assert_locked(&remote->transport->lock);
    if (remote->broken)
        return;
    size_t fd_count = parcel && remote->pair.same_host ? parcel->fd_count : 0;
    uint8_t *padding = fd_count ? calloc(fd_count, 1) : NULL;
    message->descriptors = (ProtobufCBinaryData){fd_count, padding};
    covey_status status =
        fd_count && !padding
            ? fail_no_memory()
            : frames_add(&remote->out, &message->base, fd_count ? parcel->fds : NULL, fd_count);
    free(padding);
    if (status != COVEY_OK) {
        peer_stop_sending(remote);
        peer_lose(remote, status);
        return;
    }
    if (fd_count)
        parcel->fd_count = 0;
    step_schedule(remote->transport, &remote->flush);
}

/* ---- The end of a connection ---- */

static void free_on_loop(loop_task *task)
{
    peer *remote = CONTAINER_OF(task, peer, task);
    covey_transport *transport = remote->transport;
    pending_conn_cancel(remote->dial);
    dial_cancel(remote->probe);
    transport_lock(transport);
    struct event *events[] = {remote->readable, remote->writable, remote->exited};
    for (size_t i = 0; i < sizeof events / sizeof events[0]; i++)
        if (events[i])
            event_free(events[i]);
    if (remote->socket >= 0)
        close(remote->socket);
    if (remote->pidfd >= 0)
        close(remote->pidfd);
    liveness_page_unmap(remote->liveness);
    frames_clear(&remote->in);
    frames_clear(&remote->out);
    kept_clear(&remote->dependency.closed);
    step_cancel(&remote->flush);
    step_cancel(&remote->dependency.step);
    (void)map_remove(&transport->peers->by_serial, remote->serial);
    free(remote);
    transport_unlock(transport);
}

static void close_on_cleanup(work_item *work)
{
    peer *remote = CONTAINER_OF(work, peer, teardown);
    events_of(remote)->closed(remote);
    remote->task.run = free_on_loop;
    loop_post(remote->transport->loop, &remote->task);
}

/* A slow peer is still owed `drained`. */
static bool has_unsent(const peer *remote)
{
    return remote->writable && !remote->broken && !frames_empty(&remote->out);
}

/*
 * Between hosts, a closed socket answers the peer's next message with a reset, and then does not
 * send again what the network has lost. So a transport that is being destroyed stays until the
 * peer's `drained` shows that the acknowledgements of its notifications have arrived.
 */
static bool has_acks_in_flight(const peer *remote)
{
    return remote->transport->closing && remote->has_notified && !remote->pair.same_host &&
           !remote->fenced && !remote->discarding_input && !remote->broken;
}

void peer_stop_sending(peer *remote)
{
    remote->broken = true;
    step_schedule(remote->transport, &remote->dependency.step);
}

static void peer_step(step *work)
{
    peer *remote = CONTAINER_OF(work, peer, dependency.step);
    if (remote->state == PEER_DRAINING && dependency_released(&remote->dependency) &&
        !remote->import_count) {
        remote->state = PEER_DRAINED;
        peer_send(remote, WIRE_MESSAGE(DRAINED, drained, true), NULL);
    }
    if (remote->state == PEER_DRAINED && remote->broken && remote->socket >= 0)
        (void)shutdown(remote->socket, SHUT_WR); /* says the same, with no memory */
    if (remote->state == PEER_DRAINED && !remote->holds && !has_unsent(remote) &&
        !has_acks_in_flight(remote)) {
        remote->state = PEER_FREEING;
        work_post(&remote->transport->cleanup, &remote->teardown, close_on_cleanup);
    }
}

void peer_unhold(peer *remote)
{
    if (--remote->holds == 0 && peer_is_lost(remote))
        step_schedule(remote->transport, &remote->dependency.step);
}

/* Runs after the loss, and again if the peer turns out fenced only later. */
static void cut_on_setup(work_item *work)
{
    peer *remote = CONTAINER_OF(work, peer, teardown);
    covey_transport *transport = remote->transport;
    transport_lock(transport);
    for (bool fenced = false, again = true; again; again = fenced != remote->fenced) {
        fenced = remote->fenced;
        events_of(remote)->cut(remote);
    }
    if (remote->state == PEER_CUTTING)
        remote->state = PEER_DRAINING;
    remote->teardown.run = NULL;
    peer_unhold(remote);
    step_schedule(transport, &remote->dependency.step);
    transport_unlock(transport);
}

static void cut_post(peer *remote)
{
    if (remote->teardown.run)
        return;
    peer_hold(remote);
    work_post(&remote->transport->setup, &remote->teardown, cut_on_setup);
}

void peer_mark_fenced(peer *remote)
{
    if (remote->fenced)
        return;
    remote->fenced = true;
    if (peer_is_lost(remote))
        cut_post(remote);
}

void peer_lose(peer *remote, covey_status status)
{
    assert_locked(&remote->transport->lock);
    if (peer_is_lost(remote))
        return;
    covey_transport *transport = remote->transport;
    kept_error cause = {0}, *closed = &remote->dependency.closed;
    kept_catch(&cause, status);
    kept_set(closed, status, "%s %s: %s", remote->state == PEER_UP ? "lost" : "cannot reach",
             remote->name, kept_text(&cause));
    log_write(COVEY_LOG_DEBUG, "%s", kept_text(closed));
    remote->state = PEER_CUTTING;
    peer_send(remote, WIRE_MESSAGE(LEAVE, leave, (char *)kept_text(&cause)), NULL);
    kept_clear(&cause);
    dependency_changed(transport, &remote->dependency);
    /* Before `peer_lost` below: this queues notifications that may be all that a wait lacks. */
    events_of(remote)->lost(remote);
    if (map_get(&transport->peers->by_id, remote->pair.peer) == remote) {
        (void)map_remove(&transport->peers->by_id, remote->pair.peer);
        peer_record_lost(transport, remote);
        LIST_FOR_EACH (node, &transport->operations) {
            transport_op *op = CONTAINER_OF(node, transport_op, node);
            if (transport_op_kind_of(op)->peer_lost)
                transport_op_kind_of(op)->peer_lost(op, remote->pair.peer, closed);
        }
    }
    cut_post(remote);
}

/* ---- The start of one ---- */

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    (void)peer_receive(arg);
}

static covey_status liveness_page_send(peer *remote)
{
    liveness_holder *holder = &remote->transport->peers->liveness;
    covey_parcel parcel = {0};
    COVEY_TRY(liveness_holder_start(holder));
    covey_status status = covey_parcel_add_fd(&parcel, holder->fd);
    int pidfd = status == COVEY_OK ? (int)syscall(SYS_pidfd_open, getpid(), 0) : -1;
    if (pidfd >= 0) {
        status = covey_parcel_add_fd(&parcel, pidfd);
        close(pidfd);
    }
    if (status == COVEY_OK)
        peer_send(remote, WIRE_MESSAGE(LIVENESS, liveness, true), &parcel);
    parcel_clear(&parcel);
    return status;
}

static covey_status events_start(peer *remote)
{
    struct event_base *base = loop_base(remote->transport->loop);
    remote->readable = event_new(base, remote->socket, EV_READ | EV_PERSIST, on_readable, remote);
    remote->writable = event_new(base, remote->socket, EV_WRITE, on_writable, remote);
    if (!remote->readable || !remote->writable || event_add(remote->readable, NULL) != 0)
        return fail_no_memory();
    return COVEY_OK;
}

static bool socket_is_unix(int socket)
{
    int domain = 0;
    socklen_t length = sizeof domain;
    return getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &length) == 0 && domain == AF_UNIX;
}

void peer_establish(peer *remote, int socket, const Wire__TransportHello *hello, bool dialed)
{
    assert_on_loop(remote->transport->loop);
    covey_transport *transport = remote->transport;
    covey_pair *pair = &remote->pair;
    pair->first = dialed;
    pair->same_host =
        socket_is_unix(socket) && strcmp(hello->machine, transport->peers->machine) == 0;
    pair->pid = pair->same_host ? hello->pid : 0;
    pair->same_process = pair->pid == getpid();
    char host[72];
    (void)snprintf(remote->name, sizeof remote->name, "peer %016" PRIx64 " (pid %" PRId32 " on %s)",
                   pair->peer, hello->pid,
                   text_printable(hello->hostname, strlen(hello->hostname), host, sizeof host));
    socket_limit_silence(transport, socket);
    remote->socket = socket;
    events_of(remote)->established(remote, hello);
    remote->state = PEER_UP;
    covey_status status = events_start(remote);
    if (status == COVEY_OK && pair->same_host)
        status = liveness_page_send(remote);
    if (status != COVEY_OK) {
        peer_lose(remote, status);
        return;
    }
    step_schedule(transport, &remote->flush);
    dependency_changed(transport, &remote->dependency);
    peer_record_connected(transport, pair->peer);
    heartbeat_start(transport);
}

covey_status peer_create(covey_transport *transport, covey_peer id, peer **made)
{
    COVEY_TRY(transport_check_open(transport));
    COVEY_TRY(work_ensure(&transport->setup));
    COVEY_TRY(work_ensure(&transport->cleanup));
    peer *remote = calloc(1, transport->peers->events->peer_bytes);
    if (!remote)
        return fail_no_memory();
    *remote = (peer){.pair = {.size = sizeof remote->pair, .self = transport->id, .peer = id},
                     .transport = transport,
                     .serial = ++transport->serial,
                     .socket = -1,
                     .pidfd = -1};
    dependency_init(&remote->dependency, peer_step);
    step_init(&remote->flush, flush_step);
    events_of(remote)->created(remote);
    (void)snprintf(remote->name, sizeof remote->name, "peer %016" PRIx64, id);
    covey_status status = map_put(&transport->peers->by_serial, remote->serial, remote);
    if (status != COVEY_OK) {
        free(remote);
        return status;
    }
    *made = remote;
    return COVEY_OK;
}

covey_status peer_get(covey_transport *transport, covey_peer id, const net_address *address,
                      peer **found)
{
    assert_locked(&transport->lock);
    peer *remote = map_get(&transport->peers->by_id, id);
    if (!remote) {
        COVEY_TRY(peer_create(transport, id, &remote));
        remote->address = *address;
        remote->secret = *peer_record_secret(transport, id);
        covey_status status = map_put(&transport->peers->by_id, id, remote);
        if (status != COVEY_OK) {
            peer_lose(remote, status);
            return status;
        }
        dial_post(remote);
    }
    *found = remote;
    return COVEY_OK;
}

uint64_t pair_guard_address(const covey_pair *pair)
{
    const liveness_page *page = peer_of_pair(pair)->liveness;
    return page ? page->guard : 0;
}

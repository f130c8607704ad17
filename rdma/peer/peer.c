#include "rdma/peer/peer.h"

#include "base/log.h"
#include "base/old_libc.h"
#include "base/text.h"
#include "rdma/engine/backend_support.h"
#include "rdma/engine/transport.h"
#include "rdma/engine/transport_op.h"
#include "rdma/peer/dial.h"
#include "rdma/peer/peer_record.h"

#include <event2/event.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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
    if (!remote->stream || remote->blocked || remote->broken)
        return;
    int error = framer_send(&remote->out, remote->stream);
    if (error == EAGAIN) {
        remote->blocked = true;
        error = conn_stream_await_room(remote->stream) ? 0 : ENOMEM;
    }
    /* The limit is on all of this user's sockets, so no event tells of room: on_beat() retries. */
    if (error == ETOOMANYREFS) {
        if (!remote->warned_of_descriptors)
            log_write(COVEY_LOG_WARNING,
                      "messages to %s wait, since this user has too many descriptors on their way: "
                      "raise `ulimit -n`",
                      remote->name);
        remote->warned_of_descriptors = true;
        error = 0;
    }
    remote->broken = error != 0;
    events_of(remote)->flushed(remote);
    /* A closed socket is left to the reader, which may have messages to take from it first. */
    if (error && error != EPIPE && error != ECONNRESET)
        peer_lose(remote, (fail_errno(error, "cannot send to it"), COVEY_PEER_LOST));
}

static void on_writable(void *arg)
{
    peer *remote = arg;
    transport_lock(remote->transport);
    remote->blocked = false;
    step_schedule(remote->transport, &remote->flush);
    transport_unlock(remote->transport);
}

/* Also for a peer that is lost, which is still sent `leave` and `drained`. */
static void message_queue(peer *remote, wire_message *message, covey_parcel *parcel)
{
    assert_locked(&remote->transport->lock);
    if (remote->broken)
        return;
    size_t fd_count = parcel && remote->pair.same_host ? parcel->fd_count : 0;
    uint8_t *padding = fd_count ? calloc(fd_count, 1) : NULL;
    message->descriptors = (ProtobufCBinaryData){fd_count, padding};
    covey_status status = fd_count && !padding
                              ? fail_no_memory()
                              : framer_add_message(&remote->out, &message->base,
                                                   fd_count ? parcel->fds : NULL, fd_count);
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

void peer_send(peer *remote, wire_message *message, covey_parcel *parcel)
{
    if (!peer_is_lost(remote))
        message_queue(remote, message, parcel);
}

/* ---- The end of a connection ---- */

static void free_on_loop(loop_task *task)
{
    peer *remote = CONTAINER_OF(task, peer, task);
    covey_transport *transport = remote->transport;
    pending_close(remote->dial);
    liveness_stop(&remote->watch);
    transport_lock(transport);
    conn_stream_close(remote->stream);
    if (remote->exited)
        event_free(remote->exited);
    if (remote->pidfd >= 0)
        close(remote->pidfd);
    liveness_page_unmap(remote->liveness);
    framer_clear(&remote->in);
    framer_clear(&remote->out);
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

/* A peer that reads slowly must still get `drained`, or it would keep its exports for good. */
static bool has_unsent(const peer *remote)
{
    return remote->stream && !remote->broken && framer_waiting(&remote->out);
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
        message_queue(remote, WIRE_MESSAGE(DRAINED, drained, true), NULL);
    }
    if (remote->state == PEER_DRAINED && remote->broken && remote->stream)
        conn_stream_shutdown(remote->stream, SHUT_WR); /* in place of `drained` */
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
    liveness_withdraw(&remote->watch);
    message_queue(remote, WIRE_MESSAGE(LEAVE, leave, (char *)kept_text(&cause)), NULL);
    kept_clear(&cause);
    dependency_changed(transport, &remote->dependency);
    /* This queues the notifications that have arrived. It comes before `peer_lost` below, which
     * would otherwise fail a wait that those complete. */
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

static void on_readable(void *arg)
{
    (void)peer_receive(arg);
}

static covey_status liveness_page_send(peer *remote)
{
    liveness_holder *holder = &remote->transport->peers->liveness;
    covey_parcel parcel = {0};
    COVEY_TRY(liveness_holder_start(holder));
    covey_status status = covey_parcel_add_fd(&parcel, holder->fd);
    int pidfd = status == COVEY_OK ? process_fd_open(getpid()) : -1;
    if (pidfd >= 0) {
        status = covey_parcel_add_fd(&parcel, pidfd);
        close(pidfd);
    }
    if (status == COVEY_OK)
        peer_send(remote, WIRE_MESSAGE(LIVENESS, liveness, true), &parcel);
    parcel_clear(&parcel);
    return status;
}

/*
 * The kernel reports the death of a peer on this host, so that one is asked for heartbeats only
 * while an operation here is waiting. Between hosts both ends send them unasked.
 */
static bool on_beat(liveness_watch *watch)
{
    peer *remote = CONTAINER_OF(watch, peer, watch);
    covey_transport *transport = remote->transport;
    transport_lock(transport);
    bool expecting = !remote->pair.same_host || !list_empty(&transport->operations);
    if (framer_waiting(&remote->out))
        step_schedule(transport, &remote->flush);
    if (remote->state == PEER_UP && !remote->pair.same_host)
        peer_send(remote, WIRE_MESSAGE(HEARTBEAT, heartbeat, true), NULL);
    else if (remote->state == PEER_UP && expecting)
        peer_send(remote, WIRE_MESSAGE(PING, ping, true), NULL);
    transport_unlock(transport);
    return expecting;
}

static void on_silent(liveness_watch *watch)
{
    peer *remote = CONTAINER_OF(watch, peer, watch);
    transport_lock(remote->transport);
    peer_lose(remote, COVEY_PEER_LOST);
    transport_unlock(remote->transport);
}

/* Only the end that dialed knows where to probe, so its probe must count at the other end too. */
static void on_probed(liveness_watch *watch, conn_stream *probe)
{
    (void)dial_introduce(CONTAINER_OF(watch, peer, watch), probe, 0);
}

static void watch_start(peer *remote, const Wire__TransportHello *hello)
{
    static const liveness_events events = {on_beat, on_silent, on_probed};
    liveness_start(&remote->watch,
                   &(liveness_options){.loop = remote->transport->loop,
                                       .events = &events,
                                       .stream = remote->stream,
                                       .identity = hello->identity,
                                       .lease = remote->transport->lease,
                                       .same_host = remote->pair.same_host,
                                       .address = &remote->address,
                                       .secret = remote->pair.first ? &remote->secret : NULL,
                                       .purpose = PURPOSE_TRANSPORT});
}

void peer_establish(peer *remote, conn_stream *stream, const Wire__TransportHello *hello,
                    bool dialed)
{
    assert_on_loop(remote->transport->loop);
    covey_transport *transport = remote->transport;
    covey_pair *pair = &remote->pair;
    pair->first = dialed;
    pair->same_host = stream->is_unix && strcmp(hello->machine, transport->peers->machine) == 0;
    pair->pid = pair->same_host ? hello->pid : 0;
    pair->same_process = pair->pid == getpid();
    char host[72];
    (void)snprintf(remote->name, sizeof remote->name, "peer %016" PRIx64 " (pid %" PRId32 " on %s)",
                   pair->peer, hello->pid,
                   text_printable(hello->hostname, strlen(hello->hostname), host, sizeof host));
    /* For after the loss, when the watch has ended and `drained` may still be owed. */
    conn_stream_limit_silence(stream, STREAM_LEASES * transport->lease);
    remote->stream = stream;
    events_of(remote)->established(remote, hello);
    remote->state = PEER_UP;
    covey_status status =
        conn_stream_watch(stream, transport->loop, on_readable, on_writable, remote);
    if (status == COVEY_OK && pair->same_host)
        status = liveness_page_send(remote);
    if (status != COVEY_OK) {
        peer_lose(remote, status);
        return;
    }
    step_schedule(transport, &remote->flush);
    dependency_changed(transport, &remote->dependency);
    peer_record_connected(transport, pair->peer);
    watch_start(remote, hello);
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

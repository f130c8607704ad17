/* Reads a peer's control messages, and hands each to its handler on the right thread. */
#include "base/decode.h"
#include "base/pool.h"
#include "rdma/engine/transport.h"
#include "rdma/peer/peer.h"

#include <event2/event.h>
#include <stdlib.h>
#include <string.h>

#define READ_BYTES 16384
#define LONGEST_MESSAGE ((size_t)32 << 20)

typedef struct {
    inbound in;
    message_handler handler;
    work_item work;
    arena memory;
    _Alignas(16) char first[320];
} queued_message;

static void on_ping(inbound *in)
{
    peer_send(in->from, WIRE_MESSAGE(HEARTBEAT, heartbeat, true), NULL);
}

static void on_leave(inbound *in)
{
    peer_lose(in->from, fail(COVEY_PEER_LOST, "it closed the connection: %s", in->message->leave));
}

static void on_drained(inbound *in)
{
    peer_mark_fenced(in->from);
}

static void on_exited(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    peer *remote = arg;
    while (peer_receive(remote))
        continue;
    transport_lock(remote->transport);
    if (remote->state != PEER_FREEING) {
        peer_lose(remote, fail(COVEY_PEER_LOST, "its process has exited"));
        peer_mark_fenced(remote);
        peer_stop_sending(remote);
    }
    transport_unlock(remote->transport);
}

static covey_status liveness_page_take(peer *remote, covey_parcel *parcel)
{
    if (remote->liveness || !parcel->fd_count)
        return fail(COVEY_CORRUPT, "it sent a bad liveness page");
    COVEY_TRY(liveness_page_map(parcel->fds[0], &remote->liveness));
    if (parcel->fd_count < 2 || parcel->fds[1] < 0)
        return COVEY_OK;
    remote->pidfd = parcel->fds[1];
    ((int *)parcel->fds)[1] = -1;
    remote->exited =
        event_new(loop_base(remote->transport->loop), remote->pidfd, EV_READ, on_exited, remote);
    return remote->exited && event_add(remote->exited, NULL) == 0 ? COVEY_OK : fail_no_memory();
}

static void on_liveness_page(inbound *in)
{
    covey_status status = liveness_page_take(in->from, &in->parcel);
    if (status != COVEY_OK)
        peer_lose(in->from, status);
}

static message_handler handler_for(const peer *remote, const wire_message *message)
{
    switch (message->body_case) {
    case WIRE__TRANSPORT_MESSAGE__BODY_PING:
        return (message_handler){.handle = on_ping};
    case WIRE__TRANSPORT_MESSAGE__BODY_LIVENESS:
        return (message_handler){.handle = on_liveness_page};
    case WIRE__TRANSPORT_MESSAGE__BODY_LEAVE:
        return (message_handler){.handle = on_leave};
    case WIRE__TRANSPORT_MESSAGE__BODY_DRAINED:
        return (message_handler){.handle = on_drained, .after_loss = true};
    default:
        return remote->transport->peers->events->handler_for(message);
    }
}

static void queued_message_free(queued_message *queued)
{
    parcel_clear(&queued->in.parcel);
    arena_clear(&queued->memory);
    pool_free(queued, sizeof *queued);
}

static void queued_message_handle(queued_message *queued)
{
    if (!peer_is_lost(queued->in.from) || queued->handler.after_loss)
        queued->handler.handle(&queued->in);
    queued_message_free(queued);
}

static void handle_on_setup(work_item *work)
{
    queued_message *queued = CONTAINER_OF(work, queued_message, work);
    peer *remote = queued->in.from;
    covey_transport *transport = remote->transport;
    transport_lock(transport);
    queued_message_handle(queued);
    peer_unhold(remote);
    transport_unlock(transport);
}

static covey_status queued_message_fill(queued_message *queued, const uint8_t *body, size_t length)
{
    inbound *in = &queued->in;
    COVEY_TRY(decode_message(&wire__transport_message__descriptor, body, length, &queued->memory,
                             &in->message));
    size_t count = in->message->descriptors.len;
    if (!count)
        return COVEY_OK;
    if (count > framer_fd_count(&in->from->in))
        return fail(COVEY_CORRUPT, "it announced descriptors that it did not send");
    int *fds = malloc(count * sizeof *fds);
    if (!fds)
        return fail_no_memory();
    for (size_t i = 0; i < count; i++)
        fds[i] = framer_next_fd(&in->from->in);
    in->parcel = (covey_parcel){.fds = fds, .fd_count = count};
    return COVEY_OK;
}

static covey_status dispatch(peer *remote, const uint8_t *bytes, size_t length)
{
    queued_message *queued = pool_alloc(sizeof *queued);
    if (!queued)
        return fail_no_memory();
    queued->in = (inbound){.from = remote};
    queued->memory = ARENA_ON(queued->first);
    covey_status status = queued_message_fill(queued, bytes, length);
    queued->handler =
        status == COVEY_OK ? handler_for(remote, queued->in.message) : (message_handler){0};
    if (!queued->handler.handle) {
        queued_message_free(queued);
    } else if (queued->handler.on_setup) {
        peer_hold(remote);
        work_post(&remote->transport->setup, &queued->work, handle_on_setup);
    } else {
        queued_message_handle(queued);
    }
    return status;
}

static covey_status dispatch_all(peer *remote)
{
    for (;;) {
        const uint8_t *body;
        size_t length;
        covey_status status = framer_next(&remote->in, LONGEST_MESSAGE, &body, &length);
        if (status != COVEY_OK)
            return status == COVEY_PENDING ? COVEY_OK : status;
        COVEY_TRY(dispatch(remote, body, length));
    }
}

/*
 * Whether a closed connection shows that the peer is fenced. A living transport closes its socket
 * only once it has drained. But a dying process may close it while its GPU is still writing, so
 * then on_exited() decides, if there is a pidfd.
 */
static bool close_is_final(const peer *remote)
{
    return remote->pair.same_host && (remote->pidfd < 0 || !liveness_page_died(remote->liveness));
}

/* As framer_receive(), but it keeps nothing, and so needs no memory. */
static int input_discard(conn_stream *stream)
{
    char bytes[READ_BYTES];
    ssize_t count = conn_stream_read(stream, &(struct iovec){bytes, sizeof bytes}, 1, NULL);
    return count > 0 ? 0 : (int)-count;
}

bool peer_receive(peer *remote)
{
    assert_on_loop(remote->transport->loop);
    int error = remote->discarding_input
                    ? input_discard(remote->stream)
                    : framer_receive(&remote->in, remote->stream, READ_BYTES, NULL);
    if (error == EAGAIN)
        return false;
    bool ended = error == STREAM_ENDED || error == ECONNRESET;
    transport_lock(remote->transport);
    bool over = remote->state == PEER_FREEING;
    if (!over && (error || (!remote->discarding_input && dispatch_all(remote) != COVEY_OK))) {
        over = error && (error != ENOMEM || remote->discarding_input);
        remote->discarding_input = true;
        step_schedule(remote->transport, &remote->dependency.step);
        if (error)
            (void)covey_fail(COVEY_PEER_LOST, "%s",
                             ended ? "the connection ended; its process may have died"
                                   : conn_stream_error_text(error));
        peer_lose(remote, fail(COVEY_PEER_LOST, "%s", covey_error()));
        if (ended && close_is_final(remote))
            peer_mark_fenced(remote);
    }
    if (over)
        conn_stream_stop_reading(remote->stream);
    transport_unlock(remote->transport);
    return !over;
}

/* Extra connections for a backend. The end that dialed the pair dials them: it has the secret. */
#include "rdma/engine/builtin.h"
#include "rdma/peer/dial.h"

#include <stdlib.h>
#include <unistd.h>

struct pair_stream {
    peer *remote;
    uint64_t token;
    stream_ready_fn *ready;
    void *arg;
    net_dial *dial;
    kept_error refusal;
};

void stream_arrived(covey_transport *transport, uint64_t token, int socket)
{
    pair_stream *stream = map_remove(&transport->streams, token);
    socket_limit_silence(transport, socket);
    if (stream)
        stream->ready(stream->arg, socket);
    else
        close(socket);
}

static void on_dialed(void *arg, int socket, covey_status status)
{
    pair_stream *stream = arg;
    peer *remote = stream->remote;
    stream->dial = NULL;
    if (status == COVEY_OK)
        socket_limit_silence(remote->transport, socket);
    if (status == COVEY_OK && hello_send(remote->transport, socket, remote->pair.peer,
                                         stream->token, false) != COVEY_OK) {
        close(socket);
        socket = -1;
    }
    stream->ready(stream->arg, socket);
}

static void open_on_loop(void *arg)
{
    pair_stream *stream = arg;
    peer *remote = stream->remote;
    kept_catch(&stream->refusal, remote->pair.first
                                     ? dial_again(remote, on_dialed, stream, &stream->dial)
                                     : map_put(&remote->transport->streams, stream->token, stream));
}

covey_status stream_open(const covey_pair *pair, uint64_t token, stream_ready_fn *ready, void *arg,
                         pair_stream **stream)
{
    pair_stream *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (pair_stream){.remote = peer_of_pair(pair), .token = token, .ready = ready, .arg = arg};
    loop_call(made->remote->transport->loop, open_on_loop, made);
    covey_status status = kept_hand_over(&made->refusal);
    if (status == COVEY_OK)
        *stream = made;
    else
        free(made);
    return status;
}

static void close_on_loop(void *arg)
{
    pair_stream *stream = arg;
    dial_cancel(stream->dial);
    if (!stream->remote->pair.first)
        (void)map_remove(&stream->remote->transport->streams, stream->token);
}

void stream_close(pair_stream *stream)
{
    if (stream)
        loop_call(stream->remote->transport->loop, close_on_loop, stream);
    free(stream);
}

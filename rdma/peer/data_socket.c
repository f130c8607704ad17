/* Extra connections for a backend. The end that dialed the pair dials them: it has the secret. */
#include "conn/tls.h"
#include "rdma/engine/backend_support.h"
#include "rdma/peer/dial.h"

#include <stdlib.h>

struct data_socket {
    peer *remote;
    uint64_t token;
    data_socket_ready_fn *ready;
    void *arg;
    net_dial *dial;
    kept_error refusal;
};

/* A data socket has no heartbeats, so the kernel must notice a path that drops it alone. */
static void hand_over(data_socket *request, conn_stream *stream)
{
    conn_stream_limit_silence(stream, STREAM_LEASES * request->remote->transport->lease);
    conn_stream_unwatch(stream);
    request->ready(request->arg, stream);
}

void data_socket_arrived(covey_transport *transport, uint64_t token, conn_stream *stream)
{
    assert_on_loop(transport->loop);
    data_socket *request = map_remove(&transport->peers->data_sockets, token);
    if (request)
        hand_over(request, stream);
    else
        conn_stream_close(stream);
}

static void on_dialed(void *arg, conn_stream *stream, covey_status status)
{
    data_socket *request = arg;
    request->dial = NULL;
    if (status == COVEY_OK && dial_introduce(request->remote, stream, request->token) == COVEY_OK) {
        tls_keep_buffers(stream, request->remote->transport->loop);
        hand_over(request, stream);
    } else {
        conn_stream_close(stream);
        request->ready(request->arg, NULL);
    }
}

static void open_on_loop(void *arg)
{
    data_socket *request = arg;
    peer *remote = request->remote;
    kept_catch(&request->refusal,
               remote->pair.first
                   ? dial_again(remote, on_dialed, request, &request->dial)
                   : map_put(&remote->transport->peers->data_sockets, request->token, request));
}

covey_status data_socket_open(const covey_pair *pair, uint64_t token, data_socket_ready_fn *ready,
                              void *arg, data_socket **request)
{
    data_socket *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (data_socket){.remote = peer_of_pair(pair), .token = token, .ready = ready, .arg = arg};
    loop_call(made->remote->transport->loop, open_on_loop, made);
    covey_status status = kept_hand_over(&made->refusal);
    if (status == COVEY_OK)
        *request = made;
    else
        free(made);
    return status;
}

static void close_on_loop(void *arg)
{
    data_socket *request = arg;
    dial_cancel(request->dial);
    if (!request->remote->pair.first)
        (void)map_remove(&request->remote->transport->peers->data_sockets, request->token);
}

void data_socket_close(data_socket *request)
{
    if (request)
        loop_call(request->remote->transport->loop, close_on_loop, request);
    free(request);
}

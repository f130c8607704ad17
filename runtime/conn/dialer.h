/*
 * Authenticated connections: listeners and dials that yield a stream only after the handshake, so
 * that nothing above parses a byte from anyone who lacks the secret. The stream is encrypted if
 * encryption.h says so. Callbacks run on the loop.
 */
#pragma once

#include "conn/address.h"
#include "conn/handshake.h"
#include "conn/ports.h"
#include "conn/stream.h"

typedef struct net_listener net_listener;
typedef struct net_dial net_dial;

/* Takes over `stream`, unwatched; or it is NULL and covey_error() says why the dial failed. */
typedef void connected_fn(void *arg, conn_stream *stream, covey_status status);

typedef struct {
    struct sockaddr_storage address; /* TCP or Unix */
    socklen_t length;
} dial_target;

dial_target dial_target_tcp(const net_address *address);

typedef struct {
    event_loop *loop;
    const shared_secret *secret; /* copied */
    port_purpose purpose;
    connected_fn *connected;
    void *arg;
    bool always_encrypts;   /* whatever COVEY_ENCRYPTION says, at this end or the other */
    const local_pass *pass; /* or NULL; not copied. Only for PURPOSE_ACTORS_LOCAL */
} connect_options;

/* Serves a listening socket, TCP or Unix, and takes it over even on failure. Any thread. */
covey_status listener_start(const connect_options *options, int fd, net_listener **listener);

/* On the loop, or after it has stopped. Accepts NULL. */
void listener_close(net_listener *listener);

/*
 * On the loop: connects, giving up at the instant `until`. If this succeeds, the callback runs
 * once, later, unless the dial is cancelled; `dial` is valid until then. It fails with
 * COVEY_PEER_LOST only if the kernel says at once that the target cannot be reached.
 */
covey_status dial_start(const connect_options *options, dial_target target, int64_t until,
                        net_dial **dial);

/* On the loop, or after it has stopped. Accepts NULL. */
void dial_cancel(net_dial *dial);

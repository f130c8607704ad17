/* A transport's connections up to their hello: listening, dialing, and whom a hello is for. */
#pragma once

#include "rdma/peer/peer.h"

/* Without the lock. */
covey_status listeners_start(covey_transport *transport, net_address *address);

/* Without the lock, after the loop has stopped. */
void listeners_stop(covey_transport *transport);

/* Dials a new peer: its Unix socket if it has one here, and otherwise its TCP port. */
void dial_post(peer *remote);

/* On the loop: another connection to the TCP port of a peer that this end dialed. */
covey_status dial_again(const peer *remote, connected_fn *connected, void *arg, net_dial **dial);

/* On the loop: says that such a connection is the data socket `token`, or with 0 a probe. */
covey_status dial_introduce(const peer *remote, conn_stream *stream, uint64_t token);

/* On the loop, without the lock. Takes over a connection that names a data socket. */
void data_socket_arrived(covey_transport *transport, uint64_t token, conn_stream *stream);

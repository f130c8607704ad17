/* Connections up to their hello: listening, dialing, and choosing one when both ends dial. */
#pragma once

#include "rdma/peer/peer.h"

typedef struct pending_conn pending_conn;

/* Without the lock. */
covey_status listeners_start(covey_transport *transport, net_address *address);

/* Without the lock, after the loop has stopped. */
void listeners_stop(covey_transport *transport);

/* Dials a new peer: its Unix socket if it has one here, and otherwise its TCP port. */
void dial_post(peer *remote);

/* On the loop. Accepts NULL. */
void pending_conn_cancel(pending_conn *conn);

/* On the loop: another connection to the TCP port of a peer that this end dialed. */
covey_status dial_again(const peer *remote, connected_fn *connected, void *arg, net_dial **dial);

/* Probes keep a peer alive, so a path that drops only one connection needs a limit of its own. */
void socket_limit_silence(const covey_transport *transport, int socket);

/* Sends the hello of a control connection, or of a data socket or a probe. Needs no lock. */
covey_status hello_send(const covey_transport *transport, int socket, covey_peer to,
                        uint64_t data_socket, bool probe);

/* On the loop, without the lock. Takes over a connection that names a data socket. */
void data_socket_arrived(covey_transport *transport, uint64_t token, int socket);

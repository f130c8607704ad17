/* A peer's link coming and going, and the network's listeners. */
#pragma once

#include "net/peer.h"

/* Listens on `address`, which gets the port. The first is the one that references name. */
covey_status network_listen(network *net, net_address *address);

/* Under the network's lock: has the loop dial a new peer, or wait for it if it is a child. */
void connection_start(net_peer *other);

/* On the loop, as are the rest. Closes the listeners, and the connections that have no peer. */
void connections_close(network *net);

/* Takes over `stream`, whose hello has come, as the peer's link, and sends what waited for it. */
covey_status net_peer_link(net_peer *other, conn_stream *stream, const Wire__Identity *identity);

/* Whether the peer was lately silent, or this process stalled, for most of a lease. */
bool net_peer_nearly_expired(const net_peer *other);

/* Takes in what has arrived on the link to that process, if there is one. */
void net_drain(network *net, uint64_t process);

/* Closes the link, and any attempt at one. */
void net_peer_unlink(net_peer *other);

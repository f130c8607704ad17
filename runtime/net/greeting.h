/* How two processes come to share one link, and how each notices that the other has gone. */
#pragma once

#include "net/peer.h"

/* On the loop: dials a new peer, or waits for it if it is a child. */
void greeting_begin(net_peer *other);

/* The listeners' callback; `arg` is the network. */
connected_fn greeting_accept;

/* Ends `call` with the covey.Ref of whoever listens at `address`, trying until it ends. */
covey_status greeting_inquire(network *net, const net_address *address, covey_token *call);

/* On the loop: closes the links that belong to no peer. */
void greetings_close(network *net);

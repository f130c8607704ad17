/* The hellos by which two processes come to share one link. */
#pragma once

#include "net/peer.h"

void greetings_init(network *net, uint64_t process_id);

/* On the loop: dials a new peer, or waits for it if it is a child. */
void greeting_begin(net_peer *other);

/* Ends `call` with the covey.Ref of whoever listens at `address`, trying until it ends. */
covey_status greeting_inquire(network *net, const net_address *address, covey_token *call);

/* On the loop: ends the inquiries, and closes the connections that belong to no peer. */
void greetings_close(network *net);

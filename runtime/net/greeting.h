/* The hellos by which two processes come to share one link. */
#pragma once

#include "net/peer.h"
#include "wire/job.pb-c.h"

#define LOCAL_SOCKET_KIND "covey-actors"

void greetings_init(network *net);

/* On the loop: dials a peer, in its turn; or waits for it if it is a child. */
void greeting_begin(net_peer *other);

/* On the loop: undoes greeting_begin(), wherever it has got to. */
void greeting_end(net_peer *other);

/* Ends `call` with the covey.Ref of whoever listens at `address`, trying until it ends. */
covey_status greeting_inquire(network *net, const net_address *address, covey_token *call);

/* On the loop: ends the inquiries, and closes the connections that belong to no peer. */
void greetings_close(network *net);

/* ---- For locator.c ---- */

typedef struct {
    Wire__Hello message;
    Covey__Ref root;
    own_identity identity;
} own_hello;

Wire__Hello *hello_make(const network *net, Wire__Hello__Kind kind, own_hello *hello);

/* As pending_dial(). The handshake may take a lease. */
covey_status hello_dial(network *net, dial_target target, const Wire__Hello *hello,
                        const pending_events *events, void *arg, pending_conn **pending);

/* When to ask again. Each pause is twice the last, up to a limit. */
int64_t hello_pause_next(covey_duration *pause);

/*
 * Connections that have yet to exchange their hellos: one packet from the dialer, which says who it
 * is and whom it wants, and one in answer. The dialer sends nothing more until it is answered.
 *
 * If two ends dial each other at once, the connection that the lower id dialed stays. The other is
 * *parked*: it is left unanswered, and its hello is offered again until its dialer closes it. So it
 * can still serve if the first one fails.
 *
 * All of this runs on the loop.
 */
#pragma once

#include "conn/dialer.h"
#include "conn/packet.h"

typedef struct pending_conn pending_conn;

typedef struct {
    /* Must take, close, park or send on the connection. `hello` lasts as long as `pending`. */
    void (*heard)(void *arg, pending_conn *pending, const void *hello);

    /* It has been closed, after the handshake or not, and covey_error() says why. May be NULL. */
    void (*failed)(void *arg, covey_status status, bool connected);
} pending_events;

/* The pending connections of one listening end. Fill it in, and list_init() `accepted`. */
typedef struct {
    event_loop *loop;
    const ProtobufCMessageDescriptor *hello_type;
    covey_duration patience;      /* for a hello or its answer */
    const pending_events *events; /* for accepted connections, with `arg` */
    void *arg;
    list_node accepted;
} pending_set;

/* A listener's callback; `arg` is the set. */
connected_fn pending_accept;

typedef struct {
    dial_target target;
    const shared_secret *secret;
    const local_pass *pass; /* as in connect_options */
    port_purpose purpose;
    int64_t until; /* for the handshake */
    const ProtobufCMessage *hello;
    const pending_events *events;
    void *arg;
} pending_dial_options;

/* Dials, and sends the hello. If this succeeds, one of the events follows, later. */
covey_status pending_dial(pending_set *set, const pending_dial_options *options,
                          pending_conn **pending);

/* Sends a hello or an answer, and waits for the other end's next. */
covey_status pending_send(pending_conn *pending, const ProtobufCMessage *hello);

/* For a hello from an end that this one has dialed too: parks it if ours stays, and says so. */
bool pending_break_tie(pending_conn *pending, uint64_t own_id, uint64_t dialer_id);
void pending_park(pending_conn *pending, uint64_t dialer_id);

/* A connection from that end that is parked, and its hello; or NULL. */
pending_conn *pending_find_parked(pending_set *set, uint64_t dialer_id, const void **hello);

/* Hands the stream over, to be watched or closed at once. `pending` must still be closed. */
conn_stream *pending_take_stream(pending_conn *pending);

/* No event follows. Accepts NULL. */
void pending_close(pending_conn *pending);

/* Those that were dialed are left to whoever dialed them. */
void pending_close_accepted(pending_set *set);

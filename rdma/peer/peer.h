/*
 * One connection to another transport, from its dial until nothing depends on it.
 *
 * A peer that is lost leaves the transport's table at once, so new work dials afresh. It then
 * closes its lanes, waits for its paths, releases what it imported and says `drained`. What it was
 * lent on a backend that cannot be cut stays lent until it says the same, or its process has gone.
 */
#pragma once

#include "rdma/engine/dependency.h"
#include "rdma/peer/frames.h"
#include "wire/transport.pb-c.h"

typedef Wire__TransportMessage wire_message;

/* A pointer to a message whose body is `field`, as in WIRE_MESSAGE(PING, ping, true). */
#define WIRE_MESSAGE(NAME, field, value)                                                           \
    (&(wire_message){.base = PROTOBUF_C_MESSAGE_INIT(&wire__transport_message__descriptor),        \
                     .body_case = WIRE__TRANSPORT_MESSAGE__BODY_##NAME,                            \
                     .field = (value)})

typedef enum {
    PEER_DIALING,
    PEER_UP,
    PEER_CUTTING,  /* lost; the setup thread has yet to close its lanes */
    PEER_DRAINING, /* paths and imports are left */
    PEER_DRAINED,  /* exports, holds or unsent messages are left */
    PEER_FREEING,
} peer_state;

#define PEER_NAME_BYTES 160

struct peer {
    covey_pair pair;
    covey_transport *transport;
    uint64_t serial;
    peer_state state;
    dependency dependency;
    size_t holds; /* jobs and transfers that point here */
    char name[PEER_NAME_BYTES];

    net_address address; /* with `secret`, known at the end that dialed */
    shared_secret secret;
    struct pending_conn *dial; /* on the loop only, as are `probe`, `in` and the events' lives */
    net_dial *probe;
    loop_task task;
    work_item teardown;

    int socket, pidfd;
    struct event *readable, *writable, *exited;
    frame_queue in, out;
    step flush;
    bool warned_of_crowd;
    bool blocked, broken;  /* the socket is full, or takes no more */
    bool discarding_input; /* it has missed a message, and reads on only to see the peer close */
    unsigned silent_ticks;
    const liveness_page *liveness;
    bool fenced; /* it has drained, or exited */

    struct peer_link *links[MOST_BACKENDS];
    id_map remote_buffers, remote_grants;
    size_t import_count; /* remote buffers and remote grants, with those being released */
    id_map exports;
    id_map requests;
    struct staging *staging;
    covey_buffer *remote_staging; /* the staging buffer that the peer uses here */

    /* Notifications to it. */
    uint32_t credit; /* how many it has room for */
    uint64_t notes_sent, notes_acked;
    list_node notifiers; /* peer transfers in line for credit */
    list_node unacked;   /* peer transfers whose notification has been sent, in that order */

    /* Notifications from it. */
    uint32_t unclaimed, credit_owed;
    uint64_t notes_received;
    list_node arrived; /* notes that no acknowledgement covers yet */
    list_node acking;  /* those whose acknowledgement is in `out`, which it ends at `ack_end` */
    uint64_t ack_end;
    step acks;
};

/* From the pair that a backend was given. */
peer *peer_of_pair(const covey_pair *pair);

static inline bool peer_is_lost(const peer *remote)
{
    return remote->state > PEER_UP;
}

/* False as soon as a peer on this host has died, which may be before its connection says so. */
static inline bool peer_seems_alive(const peer *remote)
{
    return !remote->liveness || liveness_page_alive(remote->liveness);
}

/* The connection to `id`, dialed at `address` if there is none. */
covey_status peer_get(covey_transport *transport, covey_peer id, const net_address *address,
                      peer **found);

/* A peer in PEER_DIALING, not yet in the table of peers. */
covey_status peer_create(covey_transport *transport, covey_peer id, peer **made);

/* On the loop. Takes over `socket`, whose hello has come. */
void peer_establish(peer *remote, int socket, const Wire__TransportHello *hello, bool dialed);

/* Gives the connection up, with `status` and this thread's message. Does nothing a second time. */
void peer_lose(peer *remote, covey_status status);

/* Gives up what is still queued for it. */
void peer_stop_sending(peer *remote);

/* The peer can no longer touch this process's memory. */
void peer_mark_fenced(peer *remote);

static inline void peer_hold(peer *remote)
{
    remote->holds++;
}

void peer_unhold(peer *remote);

/* Queues a message, or loses the peer. Takes over the descriptors of `parcel`, if there is one. */
void peer_send(peer *remote, wire_message *message, covey_parcel *parcel);

/* A message that has come. */
typedef struct {
    peer *from;
    const wire_message *message;
    covey_parcel parcel; /* its descriptors */
} inbound;

/* Handlers hold the lock. Those on the setup thread may drop it meanwhile. */
typedef void inbound_fn(inbound *in);

/* On the loop, without the lock: reads the socket once. False if there was nothing to read. */
bool peer_receive(peer *remote);

/*
 * One connection to another transport, from its dial until nothing depends on it.
 *
 * A peer that is lost leaves the transport's table at once, so new work dials afresh. This end then
 * closes the lanes, waits for the transfers that use them, releases the buffers that it imported,
 * and sends `drained`. A backend without lanes cannot stop the peer from reaching this end's
 * memory, so those exports stay until the peer is *fenced*: it has sent `drained` too, or exited.
 */
#pragma once

#include "conn/liveness.h"
#include "conn/pending.h"
#include "rdma/engine/dependency.h"
#include "rdma/peer/liveness_page.h"
#include "wire/transport.pb-c.h"

typedef struct peer peer;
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
#define MACHINE_TEXT_BYTES 96

struct peer {
    covey_pair pair;
    covey_transport *transport;
    uint64_t serial;
    peer_state state;
    dependency dependency;
    size_t holds; /* work items, transfers and exports that point here; delays PEER_FREEING */
    size_t import_count;       /* its buffers and grants that are held here; delays PEER_DRAINED */
    bool has_notified;         /* it has sent a notification, and so expects acknowledgements */
    uint32_t fallbacks_logged; /* a bit for each backend whose passing over has been logged */
    _Atomic uint32_t awaited_lanes; /* of all its links; see lane_await_peer() */
    char name[PEER_NAME_BYTES];

    net_address address; /* with `secret`, known at the end that dialed */
    shared_secret secret;
    pending_conn *dial; /* on the loop only, as are `in` and `exited` */
    loop_task task;
    work_item teardown;

    conn_stream *stream; /* NULL until it is established */
    framer in, out;
    int pidfd;
    struct event *exited;
    step flush;
    bool warned_of_descriptors;
    bool blocked, broken;  /* the socket is full, or takes no more */
    bool discarding_input; /* a message was unusable; reading goes on only to see the close */
    liveness_watch watch;
    const liveness_page *liveness;
    bool fenced; /* it has drained, or exited */

    /* The state of the layers above, which `peer_events.created` sets. */
    struct peer_link **links;       /* link/link.h; one place for each backend */
    struct peer_memory *memory;     /* memory/import.h */
    struct peer_requests *requests; /* transfer/request.h */
    struct peer_notes *notes;       /* transfer/notify.h */
    struct staging *staging;        /* transfer/staging.c; NULL until it is needed */
};

/* A copy of `peer.pair` for a backend, from which peer_of_pair() finds the peer again. */
typedef struct {
    covey_pair pair;
    peer *remote;
} peer_view;

static inline peer *peer_of_pair(const covey_pair *pair)
{
    return CONTAINER_OF(pair, const peer_view, pair)->remote;
}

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

/* On the loop. Takes over `stream`, whose hello has come. */
void peer_establish(peer *remote, conn_stream *stream, const Wire__TransportHello *hello,
                    bool dialed);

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

/*
 * Queues a message, or loses the peer if it cannot. Does nothing for a peer that is lost already.
 * The descriptors that it queues are taken out of `parcel`, which may be NULL.
 */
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

typedef struct {
    inbound_fn *handle;
    bool on_setup;   /* it runs on the setup thread, in order of arrival; otherwise on the loop */
    bool after_loss; /* it runs even if the peer has been lost */
} message_handler;

/* What a connection tells the layers above. rdma/transport.c fills this in. */
typedef struct {
    size_t peer_bytes; /* of a peer, with the state of those layers behind it */
    void (*created)(peer *remote);
    void (*established)(peer *remote, const Wire__TransportHello *hello);
    void (*flushed)(peer *remote); /* `out.consumed` has grown, or `broken` has been set */
    void (*lost)(peer *remote);

    /* On the setup thread, after `lost`, and again if it is fenced later. May drop the lock. */
    void (*cut)(peer *remote);

    /* On the cleanup thread, without the lock, once nothing uses the peer. */
    void (*closed)(peer *remote);

    /* For a message that is not about the connection itself. `handle` is NULL to ignore it. */
    message_handler (*handler_for)(const wire_message *message);
} peer_events;

/* The transport's state for this layer. */
typedef struct peer_table {
    const peer_events *events;
    shared_secret secret;
    bool secret_given;
    bool of_job;
    char machine[MACHINE_TEXT_BYTES];

    net_listener *listener, *local_listener;
    liveness_holder liveness;

    id_map by_id;     /* the connection that new work uses */
    id_map by_serial; /* those, and the ones that have been lost but not yet freed */
    id_map records;   /* by id: how to dial, and whether the last connection was lost */
    list_node lost_records;
    size_t lost_record_count;
    pending_set pending; /* on the loop only */
    id_map data_sockets; /* on the loop only; by token */
} peer_table;

void peers_init(peer_table *peers, const peer_events *events);

/* Without the lock, once the loop exists: takes the secret, and starts listening. */
covey_status peers_start(covey_transport *transport, const covey_transport_options *options);

/* Frees the table, after the transport's loop and threads have stopped. */
void peers_clear(covey_transport *transport);

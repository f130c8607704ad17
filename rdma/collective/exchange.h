/*
 * The messages between a group's members. They go in *rounds*, numbered from 1: in each round every
 * member sends one message, which may be empty, to every other.
 *
 * A message lands in the receiver's *inbox*, which has EXCHANGE_SLOTS slots for each sender, used
 * in turn. A sender that can map that inbox stores into it. Any other fills a slot of its own
 * *outbox*, and writes that with a notification. Either way the slot's head is set last.
 *
 * Nothing is acknowledged. A member sends round r only when it has consumed round r - LEAD. It thus
 * has every peer's message of that round, which the peer sent only after consuming round
 * r - 2 * LEAD: the last that used the same slot.
 *
 * Every group has new inboxes and a new tag, so nothing of an old group can reach it.
 *
 * One thread at a time calls these, except for exchange_ring().
 */
#pragma once

#include "base/thread.h"

#include <covey/transport.h>

#define EXCHANGE_LEAD 2
#define EXCHANGE_SLOTS (2 * EXCHANGE_LEAD)

/* What a message says of the collective that it is for. All but `version` must agree. */
typedef struct {
    uint8_t kind, dtype, reduction, on_gpu;
    uint32_t root;
    uint64_t bytes;
    uint64_t version;
} round_header;

/* What the other members need to know of one. */
typedef struct {
    covey_handle inboxes[2]; /* in host memory, and on its GPU if it has one */
    uint64_t tag;
    uint32_t mesh_rank;
} exchange_address;

/* An inbox and an outbox on one device. */
typedef struct {
    covey_buffer *inbox, *outbox;
    char *in, *out;
    uint64_t slot_bytes; /* the most that a message holds */
    uint64_t stride;     /* from one slot to the next */
} exchange_window;

typedef struct {
    exchange_address address;
    struct remote_pin *pin;
    char *mapped; /* its host inbox, or NULL */
    covey_future *writes[EXCHANGE_SLOTS];
} exchange_peer;

typedef struct {
    /* Set these, and zero the rest. */
    covey_transport *transport;
    covey_device device;
    const char *backend;
    uint64_t tag;
    uint32_t places; /* the most members that there may be, the same on all */
    /* A write to that member has failed, as covey_error() says. It may have left rightly. */
    void (*unreachable)(void *arg, uint32_t mesh_rank);
    void *arg;

    exchange_window windows[2]; /* by `on_gpu` */
    covey_subscription *subscription;
    uint32_t rank, ranks;
    exchange_peer *peers; /* by rank, with a gap for this member */
    uint32_t writes;      /* how many of theirs are not NULL */
    bool all_mapped;
    covey_duration spin;

    small_lock lock;  /* guards these two, for other threads */
    char *open_inbox; /* the host's, until it is dropped */
    uint32_t wakers;  /* of writes, yet to run */
} exchange;

covey_status exchange_open(exchange *self, exchange_address *own);

/* Maps the inboxes that can be. Blocks. */
covey_status exchange_connect(exchange *self, uint32_t rank, uint32_t ranks,
                              const exchange_address *addresses);

/* Lets go of the peers' inboxes, which their own exchange_close() waits for. */
void exchange_disconnect(exchange *self);

/* After exchange_disconnect(), also if exchange_open() failed. Blocks, for a lease at most. */
void exchange_close(exchange *self);

/* ---- Sending ---- */

/* Whether the writes of the last round that used these slots have ended. */
bool exchange_can_send(exchange *self, uint64_t round);
bool exchange_is_flushed(exchange *self);

/* Where to put the message for `peer`. */
char *exchange_message_to(const exchange *self, bool on_gpu, uint32_t peer, uint64_t round);

/* Sends `span` of that message. */
covey_status exchange_send(exchange *self, uint32_t rank, uint64_t round,
                           const round_header *header, covey_span span);

/* ---- Receiving ---- */

/* The first member whose message has not come; `ranks` if all have. */
uint32_t exchange_missing(const exchange *self, uint64_t round);

const round_header *exchange_header_from(const exchange *self, uint32_t peer, uint64_t round);

/* The messages of one round lie exchange_stride() apart. */
const char *exchange_message_from(const exchange *self, bool on_gpu, uint32_t peer, uint64_t round);

static inline uint64_t exchange_stride(const exchange *self, bool on_gpu)
{
    return self->windows[on_gpu].stride * EXCHANGE_SLOTS;
}

/* ---- Waiting: read the rings, look for work, and then wait with that count ---- */

uint32_t exchange_rings(const exchange *self);

/* Ends a wait. Any thread, at any time. */
void exchange_ring(exchange *self);

/* Both end at a ring, or once `round` is whole unless that is 0. The first only polls briefly. */
bool exchange_poll(const exchange *self, uint32_t rings, uint64_t round);
void exchange_wait(exchange *self, uint32_t rings, uint64_t round, int64_t until);

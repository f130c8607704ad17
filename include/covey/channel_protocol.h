/*
 * What a channel's host and device ends share: the cursor and credit arithmetic, and the memory
 * that both read. It is installed for covey/device.cuh. Its names are not for programs to use. Its
 * layouts never change, since kernels are compiled against them.
 *
 * A *cursor* counts the stream's bytes from 0 and never wraps. Byte `n` lies at `n` modulo the
 * ring's size, and the slots take turns among the lanes. Both counters hold cursors:
 *
 *   ready[lane] = n   every byte of that lane below n is in the ring
 *   credit = n        every byte below n has been copied out of it
 *
 * Writes land in any order, so a counter is written only once what it speaks of has landed, and
 * never while an earlier write of the same counter is in flight.
 */
#ifndef COVEY_CHANNEL_PROTOCOL_H
#define COVEY_CHANNEL_PROTOCOL_H

#include <covey/channel.h>

#ifdef __CUDACC__
#define COVEY_SHARED_FN static inline __host__ __device__
#else
#define COVEY_SHARED_FN static inline
#endif

/* ---- Arithmetic ---- */

typedef struct covey_ring {
    uint64_t bytes;
    uint64_t signal_bytes; /* divides a slot, so a piece never crosses slots or the ring's end */
    uint32_t slot_log2;
    uint32_t lanes;
} covey_ring;

COVEY_SHARED_FN uint64_t covey_ring_offset(const covey_ring *ring, uint64_t cursor)
{
    return cursor & (ring->bytes - 1);
}

COVEY_SHARED_FN uint32_t covey_ring_lane(const covey_ring *ring, uint64_t cursor)
{
    return (uint32_t)(cursor >> ring->slot_log2) & (ring->lanes - 1);
}

/* The size of the piece at `cursor`: at most `wanted`, and ending at `limit` at the latest. */
COVEY_SHARED_FN uint64_t covey_ring_piece(const covey_ring *ring, uint64_t cursor, uint64_t limit,
                                          uint64_t wanted)
{
    uint64_t bytes = ring->signal_bytes - (cursor & (ring->signal_bytes - 1));
    if (limit <= cursor)
        return 0;
    if (bytes > limit - cursor)
        bytes = limit - cursor;
    return bytes < wanted ? bytes : wanted;
}

/* Credit also frees send staging: the peer cannot have read a piece whose write has not ended. */
COVEY_SHARED_FN uint64_t covey_ring_writable(const covey_ring *ring, uint64_t sent, uint64_t credit,
                                             uint64_t wanted)
{
    return covey_ring_piece(ring, sent, credit + ring->bytes, wanted);
}

/* `ready` is the counter of the lane that `received` is in. */
COVEY_SHARED_FN uint64_t covey_ring_readable(const covey_ring *ring, uint64_t received,
                                             uint64_t ready, uint64_t wanted)
{
    return covey_ring_piece(ring, received, ready, wanted);
}

/* Whether the piece that ended at `received` emptied a slot. Credit goes back by whole slots. */
COVEY_SHARED_FN bool covey_ring_owes_credit(const covey_ring *ring, uint64_t received)
{
    return received >> ring->slot_log2 << ring->slot_log2 == received;
}

/* ---- The board: each end's words, in host memory ---- */

#define COVEY_CHANNEL_MAX_LANES 16

/* The most writes that an end has posted and not yet retired. */
#define COVEY_CHANNEL_WRITES 64

/* The counters that the peer writes. Their places are part of the wire format. */
enum {
    COVEY_COUNTER_READY = 0, /* one for each lane */
    COVEY_COUNTER_SIGNAL = COVEY_CHANNEL_MAX_LANES,
    COVEY_COUNTER_CREDIT,
    COVEY_COUNTER_ENDED, /* COVEY_STOPPED after the last byte, or why the peer gave up */
    COVEY_COUNTER_CLAIM, /* names the end that has connected to this one */
    COVEY_COUNTER_TOTAL
};

/* A word with a cache line to itself. */
typedef struct covey_word {
    uint64_t value;
    uint64_t padding[7];
} covey_word;

/* What a request may write from, after the lent sources. */
enum {
    COVEY_SOURCE_STAGING = COVEY_CHANNEL_MAX_SOURCES,
    COVEY_SOURCE_BOARD,
    COVEY_SOURCE_TOTAL
};

/* A put this small travels in its request, which spares the proxy a copy from the GPU. */
#define COVEY_SMALL_PUT_BYTES 64

/* A kernel's request to the proxy: write these bytes, then raise `counter` to `value`. */
typedef struct covey_request {
    uint64_t number; /* 1 + the writes posted before it; stored last */
    uint64_t source; /* an index into the lent sources, or a COVEY_SOURCE_* */
    uint64_t source_offset;
    uint64_t target_offset; /* in the window for the signal, otherwise in the ring */
    uint64_t bytes;
    uint64_t counter;
    uint64_t value;
    uint64_t padding;
    char small_put[COVEY_SMALL_PUT_BYTES];
} covey_request;

typedef struct covey_board {
    covey_word counters[COVEY_COUNTER_TOTAL];
    covey_word aborted;    /* a status: why this end gave up; even what has arrived is void */
    covey_word lost;       /* a status: the peer is out of reach */
    covey_word retired;    /* this many writes have all succeeded */
    covey_word credit_due; /* a kernel's credit, for the proxy to return */
    covey_request requests[COVEY_CHANNEL_WRITES];
} covey_board;

/* Why nothing more can go to the peer or come from it, from three words of the board; or OK. */
COVEY_SHARED_FN covey_status covey_board_verdict(uint64_t aborted, uint64_t ended, uint64_t lost)
{
    if (aborted || (ended && ended != COVEY_STOPPED))
        return COVEY_CANCELLED;
    return (covey_status)(ended ? ended : lost);
}

/* ---- An end that is lent to kernels ---- */

typedef struct covey_cursors {
    uint64_t sent;
    uint64_t received;
    uint64_t signalled; /* the latest put's signal */
    uint64_t posted;    /* writes handed to the transport or the proxy */
} covey_cursors;

/* An end has one operation of each role open at most. */
enum {
    COVEY_ROLE_SEND,
    COVEY_ROLE_DRAIN,
    COVEY_ROLE_RECEIVE,
    COVEY_ROLE_SIGNAL,
    COVEY_ROLE_TOTAL
};

typedef struct covey_source {
    const char *data;
    uint64_t bytes;
} covey_source;

/* Every pointer is a device address. Fields are only ever added, at the end. */
struct covey_device_channel {
    size_t size;
    covey_ring ring;
    covey_cursors cursors;
    uint32_t open[COVEY_ROLE_TOTAL];
    covey_duration default_timeout;
    covey_board *board;
    covey_board *peer_board; /* NULL: everything goes through the proxy */
    const char *incoming;    /* this end's ring */
    char *outgoing;          /* the peer's ring, or send staging for the proxy */
    char *peer_window;
    uint64_t peer_window_bytes;
    uint64_t source_count;
    covey_source sources[COVEY_CHANNEL_MAX_SOURCES];
};

#endif

/*
 * A channel end's writes to its peer: data, then the counters that announce it. The host's calls
 * and the proxy both post here, and the rest is driven by the transport's futures, with nobody
 * polling.
 *
 * A counter is due a write's value once that write and all earlier ones for the same counter have
 * succeeded. Each counter has at most one write in flight, which carries the latest value due.
 * Writes start in the order posted, up to `most_in_flight` bytes at a time.
 * After a failure only COVEY_COUNTER_ENDED is written. No future is started, cancelled or watched
 * under `lock`, since any of these may run a watcher.
 */
#pragma once

#include "base/future.h"
#include "rdma/channel/backoff.h"

#include <covey/channel_protocol.h>

#define OUTLET_CAUSE_BYTES 512

/* The board's words are plain integers because kernels share them. */
static inline uint64_t word_load(const covey_word *word)
{
    return __atomic_load_n(&word->value, __ATOMIC_ACQUIRE);
}

static inline void word_store(covey_word *word, uint64_t value)
{
    __atomic_store_n(&word->value, value, __ATOMIC_RELEASE);
}

typedef struct channel_outlet channel_outlet;

/* A future that the outlet waits for. It holds a reference to the outlet until `ended` has run. */
typedef struct outlet_flight {
    future_watcher watcher;
    list_node node;
    channel_outlet *outlet;
    covey_future *future;
    bool doomed; /* it has been cancelled */
    void (*ended)(struct outlet_flight *flight, covey_future *future);
} outlet_flight;

typedef struct {
    outlet_flight flight;
    list_node node; /* among its counter's writes */
    covey_view source;
    uint64_t offset;
    uint32_t counter;
    uint64_t value;
    bool landed;
} outlet_write;

typedef struct {
    outlet_flight flight;
    list_node writes; /* those that `due` does not cover yet, oldest first */
    uint64_t due, started;
    bool busy;
} outlet_counter;

/* What the board's buffer holds. */
typedef struct {
    covey_board board;
    uint64_t outbox[COVEY_COUNTER_TOTAL]; /* the sources of counter writes */
} outlet_memory;

typedef enum {
    OUTLET_NEW,     /* the peer's board is not ours to write */
    OUTLET_OPEN,    /* the peer is watched, and told of a failure */
    OUTLET_CLOSING, /* COVEY_STOPPED goes out after all else */
    OUTLET_DONE,    /* nothing more is written, and no failure counts */
} outlet_state;

struct channel_outlet {
    covey_transport *transport;
    covey_buffer *buffer;
    covey_board *board;
    covey_handle peer_board, peer_ring, peer_window;
    uint64_t most_in_flight; /* bytes; further writes wait here, and start as others end */
    doorbell bell;
    _Atomic uint32_t references;
    void (*destroy)(channel_outlet *outlet);

    small_lock lock;
    outlet_state state;
    bool peer_gone;
    covey_status outcome;     /* of a close; set on the way to OUTLET_DONE */
    uint64_t posted, started; /* writes */
    uint64_t bytes_in_flight;
    uint32_t writes_open;
    list_node flights;
    outlet_flight watch;
    loop_timer close_timer; /* holds a reference while it runs */
    outlet_write writes[COVEY_CHANNEL_WRITES];
    outlet_counter counters[COVEY_COUNTER_TOTAL];
    char abort_cause[OUTLET_CAUSE_BYTES], loss_cause[OUTLET_CAUSE_BYTES];
};

/* `outlet` is all zero. It starts with one reference, and `destroy` drops `buffer` after the last.
 */
covey_status outlet_init(channel_outlet *outlet, covey_transport *transport,
                         void (*destroy)(channel_outlet *outlet));
void outlet_release(channel_outlet *outlet);

/* False if the last reference has gone. */
bool outlet_try_retain(channel_outlet *outlet);

/* Takes over `future`, which a failure of the outlet cancels, and runs `flight->ended` at its end.
 */
void outlet_track(channel_outlet *outlet, outlet_flight *flight, covey_future *future);

/* Once the peer's handles are set and its board is claimed. */
void outlet_open(channel_outlet *outlet);

/* Sends what is left and then COVEY_STOPPED. `outcome` is set before the last reference goes. */
void outlet_close(channel_outlet *outlet, covey_duration timeout);

/* How many writes have been posted; and whether the one poster may post another. */
uint64_t outlet_posted(channel_outlet *outlet);
bool outlet_has_room(channel_outlet *outlet);

/* Writes `source`, which may be empty, then raises `counter`. The signal's go to the window. */
void outlet_post(channel_outlet *outlet, covey_view source, uint64_t offset, uint32_t counter,
                 uint64_t value);

/* Raises a counter that announces no data. */
void outlet_raise(channel_outlet *outlet, uint32_t counter, uint64_t value);

/* Whether a write may still read its source; and whether all is written, counters too. */
bool outlet_reads_sources(channel_outlet *outlet);
bool outlet_is_quiet(channel_outlet *outlet);

/* These two take this thread's message as the cause. The first says that this end gives up. */
void outlet_abort(channel_outlet *outlet, covey_status status);
void outlet_lose(channel_outlet *outlet, covey_status status);

/* Acts on an abort that a kernel has put on the board. False if there is none of any kind. */
bool outlet_notice_abort(channel_outlet *outlet);

/* Aborts, and does not wait even for the peer to hear of it. */
void outlet_abandon(channel_outlet *outlet, covey_status status);

/* COVEY_OK while the peer can be written to. It sets no message: outlet_explain() does. */
covey_status outlet_verdict(const channel_outlet *outlet);
covey_status outlet_explain(channel_outlet *outlet, covey_status verdict);

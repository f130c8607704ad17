/*
 * A channel end's writes to its peer: data, then the counters that announce it. The counters lie on
 * the peer's *board* (covey/channel_protocol.h). The host's calls and the proxy both post here, and
 * the rest is driven by the transport's futures.
 *
 * A counter is due a write's value once that write and all earlier ones for the same counter have
 * succeeded. Each counter has at most one write in flight, which carries the latest value due.
 * Writes start in the order posted, up to `most_in_flight` bytes at a time. After a failure only
 * COVEY_COUNTER_ENDED is written. No future is started, cancelled or watched under `lock`, since
 * any of these may run a watcher.
 */
#pragma once

#include "base/future.h"
#include "rdma/channel/backoff.h"

#include <covey/channel_protocol.h>

#define SENDER_CAUSE_BYTES 512

/* The board's words are plain integers because kernels share them. */
static inline uint64_t word_load(const covey_word *word)
{
    return __atomic_load_n(&word->value, __ATOMIC_ACQUIRE);
}

static inline void word_store(covey_word *word, uint64_t value)
{
    __atomic_store_n(&word->value, value, __ATOMIC_RELEASE);
}

typedef struct channel_sender channel_sender;

/* A future that the sender waits for. It holds a reference to the sender until `ended` has run. */
typedef struct tracked_future {
    future_watcher watcher;
    list_node node;
    channel_sender *sender;
    covey_future *future;
    bool cancelled;
    void (*ended)(struct tracked_future *tracked, covey_future *future);
} tracked_future;

typedef struct {
    tracked_future tracked;
    list_node node; /* among its counter's writes */
    covey_view source;
    uint64_t offset;
    uint32_t counter;
    uint64_t value;
    bool complete;
} sender_write;

typedef struct {
    tracked_future tracked;
    list_node writes; /* those that `due` does not cover yet, oldest first */
    uint64_t due, started;
    bool busy;
} sender_counter;

/* What the board's buffer holds. */
typedef struct {
    covey_board board;
    uint64_t outbox[COVEY_COUNTER_TOTAL]; /* the sources of counter writes */
} sender_memory;

typedef enum {
    SENDER_NEW,     /* the peer's board is not ours to write */
    SENDER_OPEN,    /* the peer is watched, and told of a failure */
    SENDER_CLOSING, /* COVEY_STOPPED goes out after all else */
    SENDER_DONE,    /* nothing more is written, and no failure counts */
} sender_state;

struct channel_sender {
    covey_transport *transport;
    covey_buffer *buffer;
    covey_board *board;
    covey_handle peer_board, peer_ring, peer_window;
    uint64_t most_in_flight; /* bytes; further writes wait here, and start as others end */
    doorbell bell;
    _Atomic uint32_t references;
    void (*destroy)(channel_sender *sender);

    small_lock lock;
    sender_state state;
    bool peer_gone;
    covey_status outcome;     /* of a close; set on the way to SENDER_DONE */
    uint64_t posted, started; /* writes */
    uint64_t bytes_in_flight;
    uint32_t writes_open;
    list_node futures;
    tracked_future watch;
    loop_timer close_timer; /* holds a reference while it runs */
    sender_write writes[COVEY_CHANNEL_WRITES];
    sender_counter counters[COVEY_COUNTER_TOTAL];
    char abort_cause[SENDER_CAUSE_BYTES], loss_cause[SENDER_CAUSE_BYTES];
};

/* `sender` is all zero. It starts with one reference, and `destroy` drops `buffer` after the last.
 */
covey_status sender_init(channel_sender *sender, covey_transport *transport,
                         void (*destroy)(channel_sender *sender));
void sender_release(channel_sender *sender);

/* False if the last reference has gone. */
bool sender_try_retain(channel_sender *sender);

/* Takes over `future`, which a failure of the sender cancels, and runs `tracked->ended` at its end.
 */
void sender_track(channel_sender *sender, tracked_future *tracked, covey_future *future);

/* Once the peer's handles are set and its board is claimed. */
void sender_open(channel_sender *sender);

/* Sends what is left and then COVEY_STOPPED. `outcome` is set before the last reference goes. */
void sender_close(channel_sender *sender, covey_duration timeout);

/* How many writes have been posted; and whether the one poster may post another. */
uint64_t sender_posted(channel_sender *sender);
bool sender_has_room(channel_sender *sender);

/* Writes `source`, which may be empty, then raises `counter`. The signal's go to the window. */
void sender_post(channel_sender *sender, covey_view source, uint64_t offset, uint32_t counter,
                 uint64_t value);

/* Raises a counter that announces no data. */
void sender_raise(channel_sender *sender, uint32_t counter, uint64_t value);

/* Takes the completions that a NIC has for its writes, which saves waiting for an interrupt. */
void sender_poll(channel_sender *sender);

/* Whether a write may still read its source; and whether all is written, counters too. */
bool sender_reads_sources(channel_sender *sender);
bool sender_is_quiet(channel_sender *sender);

/* This end gives up, or has lost its peer. Both keep covey_error() as the cause. */
void sender_abort(channel_sender *sender, covey_status status);
void sender_lose(channel_sender *sender, covey_status status);

/* Acts on an abort that a kernel has put on the board. False if there is none of any kind. */
bool sender_notice_abort(channel_sender *sender);

/* Aborts, and does not wait even for the peer to hear of it. */
void sender_abandon(channel_sender *sender, covey_status status);

/* COVEY_OK while the peer can be written to. It sets no message: sender_explain() does. */
covey_status sender_verdict(const channel_sender *sender);
covey_status sender_explain(channel_sender *sender, covey_status verdict);

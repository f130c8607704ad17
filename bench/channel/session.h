/* A channel to a host end in another process, which does as it is told and checks what it gets. */
#pragma once

#include "bench/bench.h"

#include <covey/channel.h>

typedef struct {
    bench_peer peer;
    covey_transport *transport;
    covey_channel *channel;
    covey_buffer *memory; /* also the end's window */
    covey_handle peer_memory;
    uint64_t bytes, signal;
} channel_session;

/* Each end gets `bytes` of memory, a multiple of 8. `backend` may be NULL. */
covey_status channel_session_open(const char *backend, uint64_t bytes, channel_session *session);

/* Ends the session, open or half open. Returns `status` with its message, or else its own. */
covey_status channel_session_close(channel_session *session, covey_status status);

/* Word `i` of the memory becomes `i + seed`. */
void channel_session_fill(channel_session *session, uint64_t seed);

/* The peer checks that its memory is filled like that. */
covey_status channel_session_check(channel_session *session, uint64_t seed);

/* The peer receives its memory's size, and sends one byte back. */
covey_status channel_session_expect_stream(channel_session *session);

/* The peer answers each of the next `count` signals, after checking that its first word is equal.
 */
covey_status channel_session_expect_puts(channel_session *session, uint64_t count);

/*
 * The proof of the shared secret that opens every connection; no I/O here.
 *
 * Each side sends a preamble: "COVY", the preamble's version, the port's purpose, its release of
 * Covey and a fresh nonce. The dialer then sends an HMAC of its role and both preambles, and the
 * listener answers with its own only if that was right. Nothing else is read until then, and a
 * recording is useless against a new nonce.
 *
 * Different releases refuse each other, so all that follows the preamble may change. Its length,
 * and the release's place in it, must not: two releases could then not name each other.
 */
#pragma once

#include <covey/status.h>

#define SECRET_BYTES 32
#define HANDSHAKE_PREAMBLE_BYTES 40
#define HANDSHAKE_PROOF_BYTES 32

typedef struct {
    uint8_t bytes[SECRET_BYTES];
} shared_secret;

covey_status secret_generate(shared_secret *secret);

/* The hash of a file's content, less a byte-order mark and all blanks and line ends. */
covey_status secret_load(const char *path, shared_secret *secret);

/* What a port is for. A connection for one purpose is refused by a port for another. */
typedef enum {
    PURPOSE_ACTORS = 1,
    PURPOSE_TRANSPORT = 2,
    PURPOSE_TRANSPORT_DATA = 3,
    PURPOSE_TRANSPORT_LOCAL = 4,
    PURPOSE_AGENT = 5,
    PURPOSE_TRACE = 6,
} port_purpose;

typedef struct {
    shared_secret secret;
    bool dialer;
    uint8_t out[HANDSHAKE_PREAMBLE_BYTES + HANDSHAKE_PROOF_BYTES];
    uint8_t in[HANDSHAKE_PREAMBLE_BYTES + HANDSHAKE_PROOF_BYTES];
    size_t ready;    /* how much of `out` may be sent */
    size_t received; /* how much of `in` has come; the proof is good once it is full */
} handshake;

covey_status handshake_begin(handshake *state, const shared_secret *secret, port_purpose purpose,
                             bool dialer);

/* Takes in `count` more bytes that the caller has put at `in + received`. */
covey_status handshake_advance(handshake *state, size_t count);

/*
 * What opens every connection, until TLS takes over or the secret is proved; no I/O here.
 *
 * Each side sends a preamble, in clear: "COVY", the preamble's version, the port's purpose, its
 * terms for encryption, its release of Covey and a fresh nonce. What follows is keyed by an HMAC of
 * both preambles, so a recording is useless, and an altered preamble is an error, not a downgrade.
 *
 * If the terms call for encryption, that HMAC is the pre-shared key of TLS (tls.h). Otherwise the
 * dialer sends one as its proof, and the listener answers with its own only if that was right. A
 * TLS handshake would do for those too, but it takes hundreds of times as long.
 *
 * Even an HMAC needs OpenSSL, and to load and start that would double the cost of starting a proc.
 * So an agent gives its procs a *pass*: two random words, which stand for the two proofs. It counts
 * only on that agent's Unix socket, and between processes of one user. Nobody else can listen under
 * that name until the agent has gone, and then the pass opens nothing.
 *
 * Different releases refuse each other, so all that follows the preamble may change. Its length,
 * and the release's place in it, must not: two releases could then not name each other.
 */
#pragma once

#include "conn/encryption.h"

#define SECRET_BYTES 32
#define HANDSHAKE_PREAMBLE_BYTES 40
#define HANDSHAKE_PROOF_BYTES 32

typedef struct {
    uint8_t bytes[SECRET_BYTES];
} shared_secret;

covey_status secret_generate(shared_secret *secret);

/* Whether it came from secret_generate(), in this process or another, and not from a file. */
bool secret_is_random(const shared_secret *secret);

/*
 * The hash of a file's content, less a byte-order mark and all blanks and line ends. Refuses a file
 * that every user may read.
 */
covey_status secret_load(const char *path, shared_secret *secret);

typedef struct {
    uint8_t dialer[HANDSHAKE_PROOF_BYTES], listener[HANDSHAKE_PROOF_BYTES];
} local_pass;

/* What a port is for. A connection for one purpose is refused by a port for another. */
typedef enum {
    PURPOSE_ACTORS = 1,
    PURPOSE_TRANSPORT = 2,
    PURPOSE_TRANSPORT_LOCAL = 4,
    PURPOSE_AGENT = 5,
    PURPOSE_TRACE = 6,
    PURPOSE_ACTORS_LOCAL = 7,
    PURPOSE_WITNESS = 8,
} port_purpose;

typedef struct {
    shared_secret secret;
    const local_pass *pass;
    bool dialer;
    uint8_t out[HANDSHAKE_PREAMBLE_BYTES + HANDSHAKE_PROOF_BYTES];
    uint8_t in[HANDSHAKE_PREAMBLE_BYTES + HANDSHAKE_PROOF_BYTES];
    size_t ready;    /* how much of `out` may be sent */
    size_t received; /* how much of `in` has come; the proof is good once it is full */
    bool encrypts;   /* set with `key` once the preamble has come: TLS follows, and no proof */
    shared_secret key;
} handshake;

covey_status handshake_begin(handshake *state, const shared_secret *secret, port_purpose purpose,
                             bool dialer);

/* Before anything is sent. Without this, the side asks for no encryption, and accepts it. */
void handshake_set_terms(handshake *state, encryption_terms terms);

/*
 * Before anything is sent, on a Unix socket whose other end is this user's. A dialer then shows
 * `pass` in place of a proof, and a listener takes either. `pass` must outlive the handshake.
 */
void handshake_set_pass(handshake *state, const local_pass *pass);

/* How many bytes to read next, so as to take none of what follows; 0 once it is over. */
size_t handshake_missing(const handshake *state);

/* Takes in `count` more bytes that the caller has put at `in + received`. */
covey_status handshake_advance(handshake *state, size_t count);

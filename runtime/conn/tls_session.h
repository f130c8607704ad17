/*
 * OpenSSL's end of a TLS connection, set up in the one way that Covey speaks: TLS 1.3 with an
 * external pre-shared key, X25519 and AES-128-GCM. There are no certificates, tickets or early
 * data. No I/O here: the session reads and writes its records in memory.
 *
 * Call these after libssl_load(), between crypto_enter() and crypto_leave().
 */
#pragma once

#include "conn/handshake.h"

#include <openssl/types.h>

/* TLS records. Those from `start` to `end` wait; all zero is empty. */
typedef struct {
    uint8_t *bytes;
    size_t start, end, capacity;
} tls_records;

/* Makes room for `count` more bytes. False if memory has run out. */
bool tls_records_reserve(tls_records *records, size_t count);

/* Frees the memory, and leaves it empty. */
void tls_records_clear(tls_records *records);

/* What a session works with. It must outlive the session. */
typedef struct {
    shared_secret key;
    tls_records *in;
    tls_records *out; /* while this is NULL, what the session writes is dropped */
} tls_session_io;

/* Free it with SSL_free(). It keeps its buffers until SSL_free_buffers(). */
covey_status tls_session_create(OSSL_LIB_CTX *library, tls_session_io *io, bool dialer,
                                SSL **session);

/* Takes the handshake as far as `in` allows. COVEY_PENDING until the other end proves the key. */
covey_status tls_session_shake(SSL *session);

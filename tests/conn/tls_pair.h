/* Two streams in this process, on the ends of a socket pair. */
#pragma once

#include "conn/handshake.h"
#include "conn/stream.h"
#include "tests/support/support.h"

typedef struct {
    conn_stream *dialer, *listener;
} tls_pair;

extern const shared_secret tls_test_key;

/* With no carrier yet. */
tls_pair tls_pair_bare(void);

/* After the handshake. */
tls_pair tls_pair_open(void);

void tls_pair_close(const tls_pair *pair);

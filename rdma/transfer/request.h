/*
 * Asking a buffer's owner for work that only it can do: some atomics, GPU flushes, and its end of
 * staging. serve.c is the owner's side.
 */
#pragma once

#include "rdma/peer/peer.h"

typedef Wire__TransportRequest wire_request;

#define REQUEST_KIND(name) WIRE__TRANSPORT_REQUEST__KIND__##name
/* A piece on the wire: id, generation, offset, bytes, rows and stride. */
#define REQUEST_PIECE_WORDS 6

/* A peer's state for requests. */
typedef struct peer_requests {
    id_map pending;               /* ours that it has not answered, by number */
    covey_buffer *remote_staging; /* the staging buffer that its requests use here */
} peer_requests;

typedef struct peer_request {
    uint64_t number; /* 0 unless it awaits its reply */
    /* Runs once, unless withdrawn. It may only record the answer and schedule a step. */
    void (*answered)(struct peer_request *request, const kept_error *fault, uint64_t value);
} peer_request;

/* The owner serves it after the messages that went before. On failure, `answered` does not run. */
covey_status request_send(peer *owner, peer_request *request, wire_request *what);
void request_withdraw(peer *owner, peer_request *request);

/* Answers every pending request with the peer's loss. */
void requests_fail(peer *owner);

inbound_fn request_on_reply;

/* ---- serve.c ---- */

/* Whether it asks for an atomic or a GPU's flush. Those cannot block, so the loop serves them. */
bool request_is_brief(const wire_message *message);

/* Does an atomic on host memory. Needs no lock. */
uint64_t atomic_apply(void *word, covey_atomic_kind kind, uint64_t operand, uint64_t expected);

inbound_fn request_on_request;

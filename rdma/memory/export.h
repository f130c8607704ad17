/*
 * The owner's side: buffers and grants are *lendable*, and a *loan* records that one peer has one.
 *
 * Closing a lendable recalls its loans. Each ends when the peer returns it, when the peer's lanes
 * are cut (if every backend that it has keys for has lanes), or when the peer is harmless. Loans
 * end only on the setup thread, behind any lane that the peer closed before it answered.
 */
#pragma once

#include "rdma/memory/import.h"

typedef struct lendable lendable;

struct lendable {
    covey_transport *transport;
    covey_handle handle;
    anchor anchor;
    list_node loans;
    size_t busy;    /* jobs that use its memory */
    bool abandoned; /* a stalled peer may still touch it, and the transport cannot wait */
    struct closing *closing;
    void (*finish)(lendable *item); /* nothing uses it any more; calls lendable_finished() */
};

/* Enters it under a new number: a buffer's id, or a grant's generation. */
covey_status lendable_add(lendable *item, covey_transport *transport, bool is_grant);

/* The open buffer or grant that a peer names. */
covey_status lendable_find(const peer *asker, uint64_t id, uint64_t generation, lendable **found);

void lendable_unbusy(lendable *item);

/* Starts closing. Does nothing a second time. */
void lendable_close(lendable *item);

/* Without the lock: closes it, with a future that fails if a loan outlasts `timeout`. */
covey_future *lendable_close_within(lendable *item, covey_duration timeout);

/* Ends that future. The caller may then free the item. */
void lendable_finished(lendable *item);

void lendables_close(covey_transport *transport);

/* On the setup thread: ends those loans of a lost peer, whose lanes are cut, that can be ended. */
void loans_reclaim(peer *borrower);

/* Gives up waiting for a lost peer. */
void loans_abandon(peer *borrower);

inbound_fn loan_on_attach, loan_on_declined, loan_on_ask_permit, loan_on_returned;

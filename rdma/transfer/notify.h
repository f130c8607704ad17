/*
 * A notification travels on the control connection, as a *note*, after its data has landed. The
 * target acknowledges notes by count, and a write succeeds when its own has been acknowledged.
 *
 * A program may exit as soon as it sees a notification, and the write must still succeed. So a note
 * reaches its tag's queue only once the kernel has taken the acknowledgement, or the connection is
 * broken.
 *
 * A sender spends a credit on each note, which bounds the target's memory. The credit comes back
 * when the note is claimed, is discarded or becomes a leftover (see tags.h).
 */
#pragma once

#include "rdma/peer/peer.h"

/* A peer's state for notifications. */
typedef struct peer_notes {
    peer *remote;

    /* To it. */
    uint32_t credit; /* how many it has room for */
    uint64_t sent, acked;
    list_node notifiers; /* peer transfers in line for credit */
    list_node unacked;   /* peer transfers whose notification has been sent, in that order */

    /* From it. */
    uint32_t unclaimed, credit_owed;
    uint64_t received;
    list_node arrived; /* notes that no acknowledgement covers yet */
    list_node acking;  /* notes whose acknowledgement is still in `remote->out` */
    uint64_t ack_end;  /* the value of `out.consumed` once that acknowledgement has left */
    step acks;         /* acknowledges, returns credit, and queues what has been acknowledged */
} peer_notes;

void notes_init(peer_notes *notes, peer *remote);

/* Queues the notifications that a lost peer had sent, and fails those that wait to go to it. */
void notes_peer_lost(peer *remote);

/* Wakes the peer transfer that is first in line for `target`'s credit, if there is one. */
void first_notifier_wake(peer *target);

/* Spends a credit. Returns the count that `target->notes->acked` reaches when it has arrived. */
uint64_t note_send(peer *target, const covey_notification *notification);

/* Gives one credit back to the connection with this serial, if it is still there. */
void credit_return(covey_transport *transport, uint64_t connection);

/* A peer that has no credit left here, or NULL. */
const peer *sender_without_credit(const covey_transport *transport);

inbound_fn notify_on_note, notify_on_ack;

/*
 * Notifications travel on the control connection, after their data has landed. The target
 * acknowledges them by count, and a write succeeds when its own has been acknowledged.
 *
 * A program may exit as soon as it sees a notification. So a notification reaches its tag's queue
 * only once the kernel has taken the acknowledgement, or the connection can carry none.
 *
 * A sender spends a credit on each notification, which comes back when that leaves the queue or
 * becomes a leftover (see tags.h).
 */
#pragma once

#include "rdma/peer/peer.h"

/* Spends a credit. Returns the count that `target->notes_acked` reaches when it has arrived. */
uint64_t note_send(peer *target, const covey_notification *notification);

/* Gives one credit back to the connection with this serial, if it is still there. */
void credit_return(covey_transport *transport, uint64_t connection);

/* A connection's step: acknowledges, returns credit, and queues what has been acknowledged. */
void acks_step(step *work);

/* For a connection that is being lost: queues the notifications that it still holds. */
void acks_abandon(peer *sender);

/* A peer that has no credit left here, or NULL. */
const peer *sender_without_credit(const covey_transport *transport);

inbound_fn notify_on_note, notify_on_ack;

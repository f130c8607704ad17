/*
 * Notifications travel on the control connection, after their data has landed. A sender spends a
 * credit on each, which comes back when the notification is claimed.
 */
#pragma once

#include "rdma/core/peer.h"

/* Spends a credit. */
void note_send(peer *target, const covey_notification *notification);

/* Frees what is unclaimed, and the subscriptions. */
void notes_clear(covey_transport *transport);

inbound_fn notify_on_note, notify_on_credit;

/* What a transport remembers of others between connections, and the futures that wait on them. */
#pragma once

#include "rdma/peer/peer.h"

/* The secret that `id`'s bind bytes gave, or else this transport's own. */
const shared_secret *peer_record_secret(const covey_transport *transport, covey_peer id);

/* Why the last connection to `id` ended; NULL if there is one now, or never was. */
const kept_error *peer_record_loss(const covey_transport *transport, covey_peer id);

void peer_record_connected(covey_transport *transport, covey_peer id);
void peer_record_lost(covey_transport *transport, const peer *lost);
void peer_records_clear(covey_transport *transport);

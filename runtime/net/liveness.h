/* A peer's established link: its frames, its heartbeats and its lease. */
#pragma once

#include "net/peer.h"

/* On the loop: makes `stream` the peer's link, with what its hello said. Takes the stream over. */
covey_status liveness_begin(net_peer *other, conn_stream *stream, uint64_t process_id,
                            covey_duration its_lease);

/* On the loop: whether it was lately silent, or this process stopped, for most of a lease. */
bool liveness_was_faint(const net_peer *other);

/* A peer's established link: its frames, its heartbeats and its lease. */
#pragma once

#include "net/peer.h"

/* On the loop: makes `link` the peer's. The peer takes us for dead after `its_lease` of silence. */
void liveness_begin(net_peer *other, net_link *link, covey_duration its_lease);

/* On the loop: whether it was lately silent, or this process stopped, for most of a lease. */
bool liveness_was_faint(const net_peer *other);

/* Requests and replies between processes. */
#pragma once

#include "net/peer.h"

/* The runtime's way to other processes. */
service_fn remote_send;

/* On the loop: a frame has come; a frame will never leave; the peer is lost. */
void remote_received(net_peer *from, const frame *content);
void remote_unsent(net_peer *to, const frame *content);
void remote_lost(net_peer *gone);

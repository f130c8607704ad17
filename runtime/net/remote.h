/* Requests and replies between processes, with their back-pressure. */
#pragma once

#include "net/peer.h"

/* The runtime's way to other processes. */
service_fn remote_send;

/*
 * A future that ends once what was sent directly to each process that `wanted` picks has arrived;
 * NULL if it all has. Without `wanted`: everything, of any kind, to every linked process.
 */
covey_future *remote_sync(network *net, bool (*wanted)(const void *arg, uint64_t process),
                          const void *arg);

/* On the loop: a frame has come; a frame will never leave; the peer is lost. */
void remote_received(net_peer *from, const frame *content);
void remote_unsent(net_peer *to, const frame *content, const char *cause);
void remote_lost(net_peer *gone, const char *cause);

/*
 * One TCP connection that carries batches both ways, straight between registered memory and the
 * socket unless it is encrypted (bounce.h). Each end answers the other's requests in order, and
 * always reads.
 */
#pragma once

#include "base/map.h"
#include "rdma/backends/tcp/poller.h"
#include "rdma/engine/backend_support.h"

#define TCP_BATCH_PIECES 512

typedef struct {
    const covey_pair *pair;
    struct tcp_state *state;
    small_lock lock;
    id_map exports; /* from a key to its covey_region */
    uint64_t last_key;
} tcp_link;

typedef struct tcp_lane tcp_lane;

covey_status tcp_lane_create(tcp_link *link, uint32_t index, poller *thread, tcp_lane **made);

/* Asks for the connection; batches queue until it is there. */
covey_status tcp_lane_connect(tcp_lane *lane, uint64_t token);
void tcp_lane_close(void *opened);

covey_status tcp_lane_submit(tcp_lane *lane, covey_batch *batch, bool writes);

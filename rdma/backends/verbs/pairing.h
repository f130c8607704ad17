/* Which NICs of two hosts are joined by lanes, and how lanes address each other. Pure functions. */
#pragma once

#include "rdma/backends/verbs/nic.h"

#include <covey/backend.h>

/* COVEY_VERBS_PAIRS. Two ends use the lesser of theirs. The numbers are on the wire. */
typedef enum {
    PAIRING_RAILS,
    PAIRING_SUBNET,
    PAIRING_ALL,
} pairing_mode;

#define MOST_QUEUE_PAIRS (COVEY_BACKEND_COSTED_LANES / (NIC_MAX * NIC_MAX))

typedef struct {
    nic_port ports[NIC_MAX];
    size_t count;
    pairing_mode mode;
    uint32_t queue_pairs; /* between two NICs, up to MOST_QUEUE_PAIRS */
} host_ports;

/* A rail joins a NIC with its counterpart, which even a fabric of separate rails can carry. */
typedef struct {
    uint8_t ours, theirs;
    bool rail;
} nic_pair;

typedef struct {
    nic_pair pairs[NIC_MAX * NIC_MAX]; /* the rails come first */
    size_t count;
} pairing;

/* The two ends, of which one is `first`, get the same list, mirrored. It may be empty. */
pairing pairing_plan(const host_ports *ours, const host_ports *theirs, bool first);

/* Stands for the distance of a NIC that cannot reach the memory. */
#define DISTANCE_UNREACHABLE UINT32_MAX

/* For memory with these distances from each end's NICs; COVEY_LANE_UNUSABLE if it is out of reach.
 */
uint32_t pairing_cost(nic_pair pair, const uint32_t *ours, const uint32_t *theirs);

/* Fills the addresses, LID and GRH of `path`, which agree with those that the other end gets. */
covey_status pairing_address(const nic_port *ours, const nic_port *theirs, bool first,
                             struct ibv_ah_attr *path);

/*
 * A lane is one reliable queue pair between a NIC of ours and a NIC of the peer's.
 *
 * - It posts no receives, so there is no receiver-not-ready state: notifications are the core's.
 * - A fault only marks it broken and tells the core. Its batches end in lane_close(), after the
 *   queue pair is gone, so a failed batch's memory is certainly no longer touched.
 * - Destroying a queue waits until its events are acknowledged. The event thread acknowledges only
 *   when it has finished with the lane, and that is what keeps the lane alive for it.
 */
#pragma once

#include "base/list.h"
#include "rdma/backends/verbs/wire.h"

#include <stdatomic.h>

#define LANE_WHY_BYTES 512

/*
 * A probe writes and then reads a whole packet of the largest MTU, since a switch may drop only
 * those, and only one way.
 */
#define PROBE_BYTES 4096

/* The most rows that one work request gathers. It is mlx5's limit. */
#define MOST_GATHERED 30

typedef enum {
    QUEUE_CLOSED,
    QUEUE_OPEN,
    QUEUE_READY,
    QUEUE_BROKEN,
} queue_pair_state;

/* What the lanes of one NIC share. */
typedef struct {
    nic *card;
    struct ibv_comp_channel *channel;
    pthread_mutex_t lock; /* taken before a lane's */
    list_node lanes;      /* those that are not closed */
} lane_group;

typedef struct lane {
    /* Fixed for the life of the link. */
    const covey_pair *pair;
    uint32_t index;
    nic_pair nics;
    lane_group *group;
    list_node in_group;
    struct lane *made_before; /* in the same link */

    pthread_mutex_t lock; /* guards the rest */
    queue_pair_state state;
    lane_offer offer;
    char peer_name[NIC_NAME_BYTES];
    uint64_t peer_probe_address;
    uint32_t peer_probe_key;
    bool unordered; /* ECE lets a read pass writes, so a flush waits until they have completed */
    struct ibv_cq *completions;
    struct ibv_qp *queue;
    struct ibv_mr *replies; /* PROBE_BYTES, then a word a slot for atomics' and flushes' results */
    uint32_t depth, inline_bytes, message_bytes, gathered;

    /* Work requests are numbered from 1. A slot is free once a later request has completed. */
    uint64_t posted, signalled, completed;
    list_node waiting;   /* batches that have a request to post, in order */
    list_node in_flight; /* those that wait for a completion, in the order posted */
    _Atomic bool busy;   /* whether either has any; read without the lock, as a hint */

    covey_status verdict; /* for the batch that broke the lane */
    char why[LANE_WHY_BYTES];
} lane;

/* ---- lane.c: setting up and tearing down ---- */

void lane_init(lane *self, const covey_pair *pair, uint32_t index, nic_pair nics,
               lane_group *group);
void lane_destroy(lane *self);

covey_status lane_open(lane *self, covey_parcel *offer);
covey_status lane_connect(lane *self, const covey_parcel *offer);
void lane_close(lane *self);

/* With the lock held. Keeps only the first cause; if this was it, call lane_report() unlocked. */
bool lane_mark_broken(lane *self, covey_status verdict, const char *what);
void lane_report(lane *self);

/* Both of those, for a fault that is no batch's. */
void lane_fault(lane *self, const char *what);

/* ---- queue.c: posting and completing ---- */

typedef enum {
    LANE_WRITE,
    LANE_READ,
    LANE_ATOMIC,
    LANE_PROBE,
} lane_operation;

/* Returns COVEY_PENDING if the batch's `done` will run. */
covey_status lane_submit(lane *self, lane_operation operation, covey_batch *batch);

/* Takes completions, posts what was waiting for their slots, and adds whole batches to `ended`. */
void lane_progress(lane *self, list_node *ended);

/* Runs the callbacks of batches that succeeded. With no lock held; the lane may be gone. */
void batches_succeed(list_node *ended);

/* The same for those of a closed lane. The first gets `verdict`, and the others COVEY_IO. */
void batches_fail(list_node *ended, covey_status verdict, const char *why);

/*
 * Which of a link's lanes carries a batch.
 *
 * The backend gives each lane a cost for the two buffers, and lanes of equal cost form a *tier*.
 * Batches are spread over the cheapest tier that has a lane up. Lanes are opened only as the choice
 * comes to their tier, so those that nothing needs cost nothing.
 *
 * On a fabric, a lane may join two NICs that cannot reach each other, and a NIC takes two seconds
 * to say so. So where lanes are probed, a new tier gets only a short *head start* before the next
 * one is opened too, and a lane that has failed is retried in the background while a dearer one
 * works.
 */
#pragma once

#include "rdma/link/link.h"

/* A healthy lane connects and answers its probe within a few milliseconds. */
#define LANE_HEAD_START COVEY_MILLISECONDS(100)

/* Long enough for a NIC to send a lost probe again, more than once. */
#define LANE_PATIENCE COVEY_SECONDS(1)

typedef struct {
    uint32_t cost, index;
} ranked_lane;

/* The lanes that a path may take. */
typedef struct {
    ranked_lane *ranked; /* cheapest first; NULL if it is all the link's lanes, in one tier */
    uint32_t count;
    int64_t made_at;

    /*
     * How long silent lanes are waited for when no lane is up, whether before the first batch or
     * after a failure. The transfer then goes on with wider registrations, or by another backend.
     * COVEY_FOREVER if it has no other way to go, in which case each lane is tried several times.
     */
    covey_duration patience;
} lane_set;

/* Replaces `lanes` by those that reach the buffers of every piece. Fails if there is none. */
covey_status lanes_rank(const peer_link *link, const covey_piece *pieces, size_t count,
                        covey_duration patience, lane_set *lanes);

/*
 * Picks the least loaded lane that has under `depth` batches, and opens lanes as needed. Returns
 * COVEY_PENDING if none has room or is up yet, or while link_awaits_peer(); link_changed() then
 * follows. Fails with COVEY_IO if no lane is worth waiting for.
 */
covey_status lane_choose(peer_link *link, const lane_set *lanes, uint32_t depth, int *index);

/*
 * Needs no lock. Reserves a place on the lane that lane_choose() would pick, if the link is `fast`
 * and that choice is plain.
 */
bool lane_take_fast(peer_link *link, const lane_set *lanes, uint32_t depth, int *index);

/*
 * One backend between two transports: the greetings, and the lanes with their epochs.
 *
 * A lane's epoch rises only after this end has closed or opened it, and the peer is told in the
 * same breath. So once `peer_epoch` has passed a batch's epoch, nothing of that batch can land.
 */
#pragma once

#include "rdma/link/backends.h"
#include "rdma/peer/peer.h"

typedef enum {
    LANE_CLOSED,
    LANE_WANTED, /* closed, and the setup thread is to open it */
    LANE_OPENING,
    LANE_UP,
    LANE_BROKEN, /* the setup thread is to close it */
} link_lane_state;

typedef struct {
    link_lane_state state;
    void *object;
    bool opened, connected; /* lane_open and lane_connect have succeeded */
    bool deliberate;        /* it was last closed to abort, to cut, or for a bad batch */
    uint64_t epoch, peer_epoch;
    uint64_t awaited_epoch; /* until `peer_epoch` reaches it, a write that was given up may land */
    uint32_t batches, submitting;
    uint64_t bytes;  /* in flight */
    unsigned faults; /* since a batch last got through */
    int64_t retry_at;
} link_lane;

/* The lanes that a path may take and those that it prefers, a bit for each. */
typedef struct {
    uint64_t usable, best;
} lane_set;

typedef enum {
    LINK_GREETING,
    LINK_OPEN,
    LINK_REFUSED,
} link_state;

typedef struct peer_link {
    peer_view view; /* `view.pair` is what the backend is given */
    peer *remote;
    int backend;
    const covey_backend *table;
    link_state state;
    kept_error refusal;
    bool greeted, opened;
    void *object;
    covey_link_limits limits;
    link_lane *lanes;
    bool worked;                       /* a lane has been up */
    kept_error last_fault, peer_fault; /* of any lane; the second as the other end saw it */
    work_item update;
    bool update_due;

    step pump;
    list_node small, bulk; /* peer transfers with batches to cut */
    list_node failed;      /* batches that wait for their lane's close, or to go again */
    list_node wanted;      /* keys that are yet to be asked for */
    unsigned asked;
    uint64_t bytes_written, bytes_read, lanes_opened;
} peer_link;

static inline bool link_has_lanes(const peer_link *link)
{
    return link->table->lane_open != NULL;
}

/* The link, which starts greeting if it is new. */
covey_status link_get(peer *remote, int backend, peer_link **found);

/* COVEY_OK once batches can go, COVEY_PENDING until then, or why they never will. */
covey_status link_ready(peer_link *link, lane_set lanes);

/* The link of the backend that a peer names, or NULL. */
peer_link *link_named(peer *remote, const char *name);

/* Wakes what waits for the link or for one of its lanes. */
void link_changed(peer_link *link);

/* Has the setup thread greet the peer, if it has not, and call lanes_update(). */
void link_post_update(peer_link *link);

/* Without the lock. */
void links_free(peer *remote);

/* ---- lane.c ---- */

/*
 * The least loaded usable lane that is up and has under `depth` batches, among the best that are
 * healthy. Opens lanes as needed. COVEY_PENDING if none has room yet, or while a write that was
 * given up could still land on top of a new one. Fails if all keep failing.
 */
covey_status lane_choose(peer_link *link, lane_set lanes, uint32_t depth, int *index);

/* Has the lane closed, for a fault or (NULL) deliberately. */
void lane_break(peer_link *link, int index, const char *fault);

/* The lane's latest close was not its own fault, so it counts against neither it nor its batches.
 */
void lane_clear_faults(link_lane *lane);

/* On the setup thread, and they drop the lock meanwhile. Close every lane that is open. */
void link_cut(peer_link *link);
void links_cut(peer *remote);

/* Likewise. Closes the lanes that are broken, and opens those that are wanted. */
void lanes_update(peer_link *link);

inbound_fn link_on_greeting, link_on_lane;

/* Fails with `what`, and the latest faults that the two ends saw. */
covey_status lanes_fail(const peer_link *link, const char *what);

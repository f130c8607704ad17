/*
 * A route is a leg made ready to move: a connection, a backend, and the keys of both ends.
 *
 * It uses an anchor for everything that it points to. When one closes the route is *broken*: its
 * riders abort, and it lets go of the anchors only after the last has left. That is what makes a
 * drop final.
 */
#pragma once

#include "rdma/transfer/plan.h"
#include "rdma/transfer/request.h"

/* What travels a route or waits for it. Its step runs when the route is ready or broken. */
typedef struct {
    list_node node;
    step step;
} rider;

typedef enum {
    ROUTE_CHOOSING,
    ROUTE_PREPARING,
    ROUTE_READY,
    ROUTE_DISCARDING,
} route_state;

typedef struct {
    anchor_use buffer, grant;
    plan_remote named;
} route_remote;

typedef struct route {
    peer *remote;
    anchor_use connection;
    const covey_plan *plan; /* this and `leg` are valid while it is kept or has riders */
    plan_leg *leg;
    bool kept; /* the leg points here */
    int required;
    route_state state;
    kept_error broken;
    list_node riders;
    step step;
    work_item work;

    uint32_t tried; /* a bit for each backend passed over */
    int trying;
    size_t settled;       /* how many grants, or ends, need no further look */
    covey_status refusal; /* the last backend's */
    char *reasons;
    request asked;  /* whether a buffer that needed a grant has been shared since */
    size_t checked; /* how many remotes have passed attachments_check() */

    /* Once it is ready. A staged route has no link; its pieces name buffers and route_remotes. */
    peer_link *link;
    lane_set lanes;
    covey_batch all;
    bool writes, is_prepared;
    void *prepared;
    char *path; /* NULL for plain "direct" */

    size_t local_count, remote_count;
    anchor_use *locals;
    route_remote remotes[];
} route;

/* Puts `boarding` on the leg's route, which is made if need be, and schedules its step. */
covey_status route_board(const covey_plan *plan, const plan_peer *owner, plan_leg *leg,
                         int required, rider *boarding, route **boarded);
void route_leave(route *way, rider *leaving);

/* The leg gives up its route, if it has one. */
void route_forget(plan_leg *leg);

static inline attachment *route_attachment(const route *way, size_t index)
{
    return CONTAINER_OF(way->remotes[index].buffer.anchor, attachment, base.anchor);
}

/* NULL if that remote is a whole buffer. */
static inline permit *route_permit(const route *way, size_t index)
{
    anchor *grant = way->remotes[index].grant.anchor;
    return grant ? CONTAINER_OF(grant, permit, base.anchor) : NULL;
}

/*
 * A path is a segment made ready to move: a connection, a backend, and the keys of both ends.
 *
 * It uses a dependency for everything that it points to. When one closes the path is *broken*: its
 * users abort, and it lets go of the dependencies only after the last has left. That is what makes
 * a drop final.
 */
#pragma once

#include "rdma/transfer/plan.h"
#include "rdma/transfer/request.h"

/* What travels a path or waits for it. Its step runs when the path is ready or broken. */
typedef struct {
    list_node node;
    step step;
} path_user;

typedef enum {
    PATH_CHOOSING,
    PATH_PREPARING,
    PATH_READY,
    PATH_DISCARDING,
} path_state;

typedef struct {
    dependency_use buffer, grant;
    plan_remote named;
} path_remote;

typedef struct transfer_path {
    peer *remote;
    dependency_use connection;
    const covey_plan *plan; /* this and `segment` are valid while it is kept or has users */
    plan_segment *segment;
    bool cached; /* the segment points here */
    int required;
    path_state state;
    kept_error broken;
    list_node users;
    step step;
    work_item work;

    uint32_t tried; /* a bit for each backend passed over */
    int trying;
    size_t settled;       /* how many grants, or ends, need no further look */
    covey_status refusal; /* the last backend's */
    char *reasons;
    peer_request asked; /* whether a buffer that needed a grant has been shared since */
    size_t checked;     /* how many remotes have passed remote_buffers_check() */

    /* Once it is ready. A staged path has no link; its pieces name buffers and path_remotes. */
    peer_link *link;
    lane_set lanes;
    covey_batch all;
    bool writes, is_prepared;
    void *prepared;
    char *description; /* NULL for plain "direct" */

    size_t local_count, remote_count;
    dependency_use *locals;
    path_remote remotes[];
} transfer_path;

/* Puts `boarding` on the segment's path, which is made if need be, and schedules its step. */
covey_status path_add_user(const covey_plan *plan, const plan_peer *owner, plan_segment *segment,
                           int required, path_user *joining, transfer_path **joined);
void path_remove_user(transfer_path *path, path_user *leaving);

/* The segment gives up its path, if it has one. */
void path_forget(plan_segment *segment);

static inline remote_buffer *path_remote_buffer(const transfer_path *path, size_t index)
{
    return CONTAINER_OF(path->remotes[index].buffer.dependency, remote_buffer, base.dependency);
}

/* NULL if that remote is a whole buffer. */
static inline remote_grant *path_remote_grant(const transfer_path *path, size_t index)
{
    dependency *grant = path->remotes[index].grant.dependency;
    return grant ? CONTAINER_OF(grant, remote_grant, base.dependency) : NULL;
}

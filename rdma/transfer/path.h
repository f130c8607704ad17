/*
 * A path is what a plan's segment needs in order to move: a connection, a backend, and the
 * registrations and keys of the buffers at both ends. Backends are tried in order of rank.
 *
 * A path uses the `dependency` of everything that it points to. When one closes, the path is
 * *broken*. Its users then abort, and it lets go of its dependencies only after the last user has
 * left. So once a drop has ended, no transfer can touch the buffer.
 *
 * A path *expires* when its lanes give out, or a while after it passed over a backend for a cause
 * that may pass. Its users go on, but the next transfer chooses anew.
 */
#pragma once

#include "base/clock.h"
#include "rdma/link/choice.h"
#include "rdma/transfer/plan.h"
#include "rdma/transfer/request.h"

/* For covey_transfer_path(). The transfers that a path has served share it, and may outlive it. */
typedef struct {
    _Atomic size_t references;
    char text[];
} path_description;

/* These need no lock, and accept NULL. */
path_description *description_retain(path_description *description);
void description_release(path_description *description);

/* A peer_transfer, a pin or a shortcut. Its step runs when the path becomes ready or broken. */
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
    const covey_plan *plan; /* this and `segment` are valid while it is cached or has users */
    plan_segment *segment;
    bool cached;  /* `segment->path` points here, for later runs */
    int required; /* the backend that the user named, or NO_BACKEND */
    path_state state;
    kept_error broken;
    list_node users;
    step step;
    work_item work;

    uint32_t tried; /* a bit for each backend passed over */
    int trying;
    registration_reach reach;   /* that the buffers need for `trying` */
    size_t settled;             /* how many grants, and later buffers for `trying`, are ready */
    covey_status refusal;       /* the last backend's */
    char *reasons;              /* why each backend in `tried` was passed over */
    kept_error fallback;        /* the same for the first with COVEY_BACKEND_WARN_FALLBACK, */
    int fallback_from;          /* which is this one */
    _Atomic int64_t expires_at; /* or 0 */
    peer_request request;       /* asks whether a `grants_only` buffer has been shared since */
    size_t checked;             /* how many remotes have passed remote_buffers_check() */

    /*
     * Set once it is ready. A staged path has no link, and in its pieces `region` is a covey_buffer
     * and `remote` a path_remote.
     */
    peer_link *link;
    lane_set lanes;
    covey_batch all; /* every piece of the segment */
    bool writes, flushes, is_prepared;
    void *prepared;
    path_description *description; /* NULL for plain "direct" */

    size_t local_count, remote_count;
    dependency_use *locals;
    path_remote remotes[];
} transfer_path;

/* Adds `joining` to the segment's path, which is created if need be, and schedules its step. */
covey_status path_add_user(const covey_plan *plan, const plan_peer *owner, plan_segment *segment,
                           int required, path_user *joining, transfer_path **joined);

/* The same for a path that is ready already, even if it has since broken or expired. */
void path_share(transfer_path *path, path_user *joining);
void path_remove_user(transfer_path *path, path_user *leaving);

/* Takes the segment's path, if any, out of its cache. It is freed when its last user leaves. */
void path_forget(plan_segment *segment);

/* Needs no lock. */
static inline bool path_has_expired(const transfer_path *path)
{
    int64_t expires_at = atomic_load_explicit(&path->expires_at, memory_order_relaxed);
    return expires_at && expires_at <= clock_now();
}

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

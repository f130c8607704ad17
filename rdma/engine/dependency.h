/*
 * Something that must not go away while a path uses it: a local buffer, a peer's buffer or grant,
 * or a connection. To close it, set `closed` and call dependency_changed(). Its users then let go
 * in their own time, and its `step` is scheduled when the last one has.
 */
#pragma once

#include "rdma/engine/transport.h"

typedef struct {
    list_node uses;
    kept_error closed;
    step step;
} dependency;

typedef struct {
    list_node node;
    dependency *dependency; /* NULL if unused */
    step *user;
    kept_error *broken;
} dependency_use;

static inline void dependency_init(dependency *made, void (*run)(step *work))
{
    list_init(&made->uses);
    step_init(&made->step, run);
}

static inline bool dependency_closed(const dependency *of)
{
    return of->closed.status != COVEY_OK;
}

/* Closed, and no user is left. */
static inline bool dependency_released(const dependency *of)
{
    return dependency_closed(of) && list_empty(&of->uses);
}

/* Schedules every user. If it is closed, also tells them why, and schedules its own step. */
void dependency_changed(covey_transport *transport, dependency *changed);

/* Fails if `used` is closed. Each change schedules `user`, and a close also sets `broken`. */
covey_status dependency_use_take(dependency_use *use, dependency *used, step *user,
                                 kept_error *broken);

/* Accepts a use that was never taken. */
void dependency_use_drop(covey_transport *transport, dependency_use *use);

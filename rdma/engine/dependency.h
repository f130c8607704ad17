/*
 * Something that paths depend on: a local buffer, a peer's buffer or grant, or a connection.
 * Closing it breaks those paths, and its owner's step runs when the last has let go.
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

/* Closed, and used by no path. */
static inline bool dependency_released(const dependency *of)
{
    return dependency_closed(of) && list_empty(&of->uses);
}

/* Follows any change, and the setting of `closed`. */
void dependency_changed(covey_transport *transport, dependency *changed);

/* Fails if `used` is closed. `user` is scheduled after each change, with `broken` set by a close.
 */
covey_status dependency_use_take(dependency_use *use, dependency *used, step *user,
                                 kept_error *broken);

/* Accepts a use that was never taken. */
void dependency_use_drop(covey_transport *transport, dependency_use *use);

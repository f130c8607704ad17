/*
 * Something that routes depend on: a local buffer, a peer's buffer or grant, or a connection.
 * Closing it breaks those routes, and its owner's step runs when the last has let go.
 */
#pragma once

#include "rdma/engine/transport.h"

typedef struct {
    list_node uses;
    kept_error closed;
    step step;
} anchor;

typedef struct {
    list_node node;
    anchor *anchor; /* NULL if unused */
    struct route *route;
} anchor_use;

static inline void anchor_init(anchor *made, void (*run)(step *work))
{
    list_init(&made->uses);
    step_init(&made->step, run);
}

static inline bool anchor_closed(const anchor *of)
{
    return of->closed.status != COVEY_OK;
}

/* Closed, and used by no route. */
static inline bool anchor_free(const anchor *of)
{
    return anchor_closed(of) && list_empty(&of->uses);
}

/* Follows any change, and the setting of `closed`. */
void anchor_changed(covey_transport *transport, anchor *changed);

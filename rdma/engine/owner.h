/*
 * Resources that belong to whoever made them, and are dropped if that fails. In a job an owner is
 * an actor, which this layer knows only through the function given to transport_track_owners().
 *
 * The program may still hold a pointer to what a failure dropped, for example because a cleanup
 * handed the drop to another thread. So the resource's struct, though nothing that it stood for, is
 * kept until the program drops it too, or the transport ends.
 *
 * Call all of these without the transport's lock.
 */
#pragma once

#include "base/clofork.h"
#include "base/list.h"

#include <covey/transport.h>

typedef struct resource resource;
typedef struct resource_owner resource_owner;

typedef struct {
    /* Runs at most once. Returns NULL if there is nothing to wait for. */
    covey_future *(*drop)(resource *item, covey_duration timeout);

    /* Frees the struct, when its last reference has gone. */
    void (*destroy)(resource *item);
} resource_kind;

struct resource {
    const resource_kind *kind;
    covey_transport *transport;
    unsigned fork_generation;
    _Atomic size_t references;     /* to the struct only, so they may outlast the drop */
    resource_owner *_Atomic owner; /* this and the rest change under the transport's lock */
    bool dropped;                  /* by its owner's failure */
    list_node node;
};

/* ---- For those who make resources ---- */

/* The owner of what this thread makes now, or NULL. It can fail, so call it before making any. */
covey_status owner_for_new(covey_transport *transport, resource_owner **owner);

/* With one reference, and no owner yet. */
static inline resource resource_make(const resource_kind *kind, covey_transport *transport)
{
    return (resource){.kind = kind,
                      .transport = transport,
                      .fork_generation = fork_generation(),
                      .references = 1};
}

/* Call last, since the owner's failure may drop the resource at once. Accepts a NULL owner. */
void resource_own(resource *item, resource_owner *owner);
/* Also with the lock. To take a reference, increment `references`. */
void resource_release(resource *item);

/* Whether this thread is running the resource's owner. */
bool resource_owner_is_running(const resource *item);

/* From now on no failure drops it. */
void resource_disown(resource *item);

/* For the public drop function. Calls `kind->drop`, unless the owner's failure already has. */
covey_future *resource_drop(resource *item, covey_duration timeout);

/* ---- For those who run owners ---- */

/* Gives the owner that this thread is running, or NULL. Unless `create`, only one that exists. */
typedef covey_status owner_find_fn(void *arg, bool create, resource_owner **owner);

/* Before the transport's first use, and before its destruction, once every owner has ended. */
void transport_track_owners(covey_transport *transport, owner_find_fn *find, void *arg);
void transport_forget_owners(covey_transport *transport);

covey_status owner_create(covey_transport *transport, resource_owner **made);

/* A clean end, which leaves the resources to the program. */
void owner_stop(resource_owner *owner);

/*
 * A failure, which drops them. The future ends when every drop of the owner's resources has, also
 * those that the program began, or after two leases.
 */
covey_future *owner_fail(resource_owner *owner);

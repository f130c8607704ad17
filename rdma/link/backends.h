/* The backends that a transport has. */
#pragma once

#include "rdma/engine/transport.h"

#define MOST_BACKENDS 8
#define NO_BACKEND (-1)

/* How long a backend is passed over for a cause that may pass, such as a shortage of memory. */
#define REFUSAL_LIFE COVEY_SECONDS(2)

struct peer_link;

typedef struct {
    covey_backend table;
    covey_future *done; /* the result of every transfer that ends within its call */
    bool opened;        /* this and the rest belong to the setup thread */
    kept_error refusal;
    covey_parcel greeting;
    void *state;
} backend_slot;

/* The transport's state for this layer. */
typedef struct backend_registry {
    backend_slot slots[MOST_BACKENDS];
    _Atomic int count; /* its store publishes the new slot's `table` to readers without the lock */
    void (*link_pump)(step *work); /* what each link's `pump` runs; see transfer/batch.h */
    void (*link_recall)(struct peer_link *link); /* adopts its fast transfers; see shortcut.h */
} backend_registry;

/* Without the lock: adds those of COVEY_BACKEND_LIBRARIES. */
covey_status backends_load(covey_transport *transport);

/* After the transport's threads have stopped. */
void backends_stop(covey_transport *transport);

/* The backend's number, or NO_BACKEND. Needs no lock. */
int backend_find(const covey_transport *transport, const char *name);

/* The same for a user's name, with an error. NULL and "" mean `only_backend`, or NO_BACKEND. */
covey_status backend_require(const covey_transport *transport, const char *name, int *backend);

/* Whether COVEY_ENCRYPTION rules it out. */
bool backend_is_barred(const covey_backend *table);

/* On the setup thread, without the lock. Opens it the first time. */
covey_status backend_open(backend_slot *slot);

static inline const covey_backend *backend_table(const covey_transport *transport, int backend)
{
    return &transport->backends->slots[backend].table;
}

/* The name of the backend whose `done` this is, or NULL. */
const char *backend_of_done(const covey_future *future);

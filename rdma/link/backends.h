/* The backends that a transport has. */
#pragma once

#include "rdma/engine/transport.h"

/* Without the lock: the built-in ones, and those of COVEY_BACKEND_LIBRARIES. */
covey_status backends_start(covey_transport *transport);
void backends_stop(covey_transport *transport);

/* The backend's number, or NO_BACKEND. Needs no lock. */
int backend_find(const covey_transport *transport, const char *name);

/* The same for a name that a user gave, with an error; NULL and "" give the transport's choice. */
covey_status backend_require(const covey_transport *transport, const char *name, int *backend);

/* On the setup thread, without the lock. Opens it the first time. */
covey_status backend_open(backend_slot *slot);

static inline const covey_backend *backend_table(const covey_transport *transport, int backend)
{
    return &transport->backends[backend].table;
}

/* The name of the backend whose `done` this is, or NULL. */
const char *backend_of_done(const covey_future *future);

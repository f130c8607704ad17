/* The job's hosts, in the controller: who they are, and the lease that keeps their agents alive. */
#pragma once

#include "actors/job/state.h"

/* Adds agents to the job's hosts. With `leased`, they end when this process does. */
covey_status hosts_add(job *within, const covey_ref *agents, uint32_t count, bool leased);

service_fn hosts_serve_offer;

/* In an agent: the call stays open, and its cancellation ends the agent. */
service_fn hosts_serve_lease;

void hosts_close(job *within);

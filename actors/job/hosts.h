/* The job's hosts, in the controller: who they are, and the lease that keeps their agents alive. */
#pragma once

#include "actors/shape/local_job.h"

typedef struct host_leases {
    pthread_mutex_t lock; /* held while `job->hosts` is replaced, and guards `calls` */
    id_map calls;         /* futures, by their first host */
    list_node waiters;    /* of covey_hosts_wait(); under the job's lock */
} host_leases;

/* Adds agents to the job's hosts. With `leased`, they end when this process does. */
covey_status hosts_add(local_job *job, const covey_ref *agents, uint32_t count, bool leased);

service_fn hosts_serve_offer;

/* In an agent: the call stays open, and its cancellation ends the agent. */
service_fn hosts_serve_lease;

void hosts_close(local_job *job);

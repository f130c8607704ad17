/* The job's hosts, in the controller: who they are, and the lease that keeps their agents alive. */
#pragma once

#include "actors/shape/local_job.h"

typedef struct host_leases {
    pthread_mutex_t lock; /* held while `job->hosts` is replaced, and guards `calls` */
    id_map calls;         /* futures, by their first host */
    list_node waiters;    /* of covey_hosts_wait(); under the job's lock */
    _Atomic bool waits_ended;

    /* In an agent. */
    bool is_agent;
    covey_ref controller; /* under the job's lock; all zero until the lease has come */
} host_leases;

/* Adds agents to the job's hosts. With `leased`, they end when this process does. */
covey_status hosts_add(local_job *job, const covey_ref *agents, uint32_t count, bool leased);

/* What a host that joins asks of the controller: the job's settings, and then to be added. */
service_fn hosts_serve_settings;
service_fn hosts_serve_offer;

/* Ends every covey_hosts_wait() with COVEY_STOPPED, later ones too. */
void hosts_end_waits(local_job *job);

/* That agent is about to end, so its host counts as lost. Returns whether no host is left. */
bool hosts_note_leaving(local_job *job, uint64_t agent);

/* In an agent: the root of the process that holds its lease. */
covey_ref hosts_controller(local_job *job);

/* In an agent: the call stays open, and its cancellation ends the agent. */
service_fn hosts_serve_lease;

void hosts_close(local_job *job);

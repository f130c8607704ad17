/*
 * One process's part in its job. It lives as long as the runtime's memory.
 *
 * Locks nest: `supervising`, then the network's, then `lock`, under which nothing else is taken.
 */
#pragma once

#include "net/connection.h"

#define PROCS_PER_HOST 4096

typedef struct job {
    covey_runtime *runtime;
    network *net;
    event_loop *loop;
    net_address bind;
    bool has_random_secret;
    struct agent *agent; /* if this process starts procs */
    struct inspector *inspector;

    /* In a proc. */
    uint64_t own_agent;
    pid_t agent_pid;
    uint64_t procs;
    uint32_t rank;

    small_lock lock;
    bool closed;
    struct members *hosts;
    list_node host_waiters;
    id_map leases;      /* futures, by their first host; under `supervising` */
    id_map members;     /* by id, so that all handles of a mesh share its state */
    list_node unsent;   /* casts from here that have not left yet, in order */
    list_node unqueued; /* casts from here that have not arrived everywhere, in order */
    list_node open;     /* mesh calls from here */
    list_node names, lookups;

    pthread_mutex_t supervising;
    list_node supervisors;
    _Atomic uint32_t proc_meshes;

    pthread_mutex_t transport_lock;
    covey_transport *transport;
    bool transport_closed;

    /* The loop's; see relay.c, stops.h and recall.h. */
    list_node relays, kept_stops, idle_origins, ended_residents;
    id_map relays_by_id, kept_stops_by_key, origins, residents, dead_agents;
    size_t ended_resident_count, inquiries;
    uint64_t last_relay, last_sequence;
    bool resigned; /* an agent that is out of the job, and relays nothing while it ends */
} job;

/* Fails if the runtime has not joined a job. */
covey_status job_of(covey_runtime *runtime, job **joined);

/* The process id of a proc. */
static inline uint64_t proc_id(uint64_t procs, uint32_t rank, uint32_t incarnation)
{
    return procs + ((uint64_t)incarnation << 20) + rank;
}

/* The rank of a process in a proc mesh; false if it is almost surely in none of its incarnations.
 */
static inline bool proc_rank(uint64_t procs, uint64_t process, uint32_t *rank)
{
    *rank = (uint32_t)((process - procs) & 0xfffff);
    return (process - procs) >> 40 == 0;
}

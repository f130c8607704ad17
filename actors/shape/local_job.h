/*
 * One process's part in a job: who the process is, and which meshes it knows.
 * It lives as long as the runtime's memory.
 *
 * Locks nest in this order: the supervisors' or the leases', the network's, and `lock` or a
 * mesh's.
 */
#pragma once

#include "net/connection.h"

#define PROCS_PER_HOST 4096

typedef struct local_job {
    covey_runtime *runtime;
    network *net;
    event_loop *loop;
    net_address bind;

    /* In a proc. */
    uint64_t own_agent;
    pid_t agent_pid;
    uint64_t procs;
    uint32_t rank;
    _Atomic uint64_t *progress;  /* see progress_attach(); may be NULL */
    _Atomic bool dies_by_signal; /* it alone got `stop_signal`, which must look like a death */

    _Atomic int stop_signal; /* not 0 once this process is ending early: what its procs get */

    small_lock lock;
    _Atomic bool closed;
    struct member_group *hosts;
    id_map lost_hosts; /* by agent; see spares.h */
    id_map members;    /* by id, so that all handles of a mesh share its state */
    id_map kept;       /* those of them that members_keep() holds */

    /* Each part's own state, whose type only that part's header defines. */
    struct host_agent *agent; /* NULL unless this process starts procs */
    struct program_table *programs;
    struct relay_tables *relays;
    struct supervisor_list *supervisors;
    struct inspector *inspector;
    struct host_leases *leases;
    struct name_service *names;
} local_job;

/* Fails if the runtime has not joined a job. */
static inline covey_status job_of(covey_runtime *runtime, local_job **job)
{
    *job = runtime->job;
    return *job && (*job)->net
               ? COVEY_OK
               : fail(COVEY_INVALID, "the runtime has not joined a job: call covey_runtime_join()");
}

/* The process id of a proc. */
static inline uint64_t proc_id(uint64_t procs, uint32_t rank, uint32_t incarnation)
{
    return procs + ((uint64_t)incarnation << 20) + rank;
}

/* The inverse of proc_id(). Mesh ids are random, so another process passes once in 2^24. */
static inline bool proc_rank(uint64_t procs, uint64_t process, uint32_t *rank)
{
    *rank = (uint32_t)((process - procs) & 0xfffff);
    return (process - procs) >> 40 == 0;
}

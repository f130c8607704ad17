/* What a mesh is a view of: a job's hosts, the procs of one spawn, or the actors of one. */
#pragma once

#include "actors/shape/local_job.h"
#include "actors/shape/view.h"

#define MOST_RESPAWNS 1000000

typedef enum {
    MEMBERS_HOSTS,
    MEMBERS_PROCS,
    MEMBERS_ACTORS,
} members_kind;

typedef enum {
    RANK_RUNNING,
    RANK_ENDED,
    RANK_DIED, /* with its proc */
} rank_life;

typedef struct {
    _Atomic uint32_t incarnation, proc_incarnation;
    uint32_t calls;            /* from this process; under the job's lock */
    _Atomic uint32_t answered; /* of those; only the loop writes it */
    _Atomic uint8_t life;      /* known only in the owner's process */
    size_t lagging[2]; /* bytes of slow casts that it has yet to queue; under the job's lock */
    bool told;         /* of a proc: its death has been reported; under the supervisors' lock */
    _Atomic int64_t unwell_until; /* covey_mesh_choose() avoids it until then */
} rank_state;

typedef struct member_group {
    size_t references; /* under the job's lock */
    local_job *job;
    members_kind kind;
    uint64_t id; /* of hosts, the cast tree's id; of procs, see proc_id(); of actors, the key */
    uint32_t count;
    char *name;

    /* Rank r is on rank r / per_place of `placed_on`, a view of `base`. */
    struct member_group *base;
    view placed_on;
    uint32_t per_place;
    rank_state *ranks;
    _Atomic uint32_t respawns, last_chosen;
    struct supervisor *supervisor; /* in the owner's process; under the supervisors' lock */

    /* Of hosts. */
    covey_ref *agents;
    uint32_t fan_out;

    /* Back-pressure on casts from this process; under the job's lock. */
    size_t unqueued[2]; /* of small and of large casts that are not known to be slow */
    size_t slow_casts;
    id_map full; /* by proc rank */
    list_node rooms;

    id_map holds; /* of procs, by rank: the oldest cast that waits for it (cast/order.c) */
} member_group;

/* Hosts: those of `earlier` (may be NULL), whose id and fan-out it keeps, and `count` more. */
covey_status members_of_hosts(local_job *job, const member_group *earlier, const covey_ref *agents,
                              uint32_t count, member_group **hosts);

/* Procs or actors with this id: those that the process knows already, or new ones. */
covey_status members_on(member_group *base, const view *placed_on, uint32_t per_place, uint64_t id,
                        const char *name, member_group **group);

/* A reference to the job's hosts; NULL if it has none, as in an agent. */
member_group *job_hosts(local_job *job);

member_group *members_retain(member_group *group);
void members_release(member_group *group);

/* The rank in `base` that this rank is on. */
static inline uint32_t members_place(const member_group *group, uint32_t rank)
{
    return view_resolve(&group->placed_on, rank / group->per_place);
}

covey_ref members_ref(const member_group *group, uint32_t rank);

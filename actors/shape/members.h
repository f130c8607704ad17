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
    _Atomic uint32_t moved_to; /* 0, or one more than the host that it is now on */
    uint32_t calls;            /* from this process; under members_lock() */
    _Atomic uint32_t answered; /* of those; only the loop writes it */
    _Atomic uint8_t life;      /* known only in the owner's process */
    size_t lagging[2]; /* bytes of slow casts that it has yet to queue; under members_lock() */
    bool told;         /* of a proc: its death has been reported; under the supervisors' lock */
    _Atomic int64_t unwell_until; /* covey_mesh_choose() avoids it until then */
} rank_state;

typedef struct member_group {
    _Atomic size_t references; /* the last goes under the job's lock */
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
    _Atomic uint32_t respawns, moves, last_chosen;
    _Atomic bool travelled;        /* in a message, so other processes may have handles */
    struct supervisor *supervisor; /* in the owner's process; under the supervisors' lock */

    /* Of hosts. */
    covey_ref *agents;
    uint32_t fan_out;
    struct member_group *_Atomic newer; /* the same hosts, and some that have joined since */

    /* Back-pressure on casts from this process; under members_lock(). */
    size_t unqueued[2]; /* of small and of large casts that are not known to be slow */
    size_t slow_casts;
    id_map full; /* by proc rank */
    list_node rooms;

    id_map delayed; /* of procs, by rank: the oldest cast that waits for it (cast/order.c) */

    /* Of hosts and procs. Actors use their procs', since casts to those must keep their order. */
    small_lock lock;
    list_node unsent_casts;  /* issued here, and yet to leave, in order */
    barrier_group *barriers; /* NULL for hosts */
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

/* Keeps what is known of the group while it has no handle. The second is for a closed job. */
covey_status members_keep(member_group *group);
void members_release_kept(local_job *job);

/* The group whose lock, and line of casts, this one uses. */
static inline member_group *members_domain(member_group *group)
{
    return group->kind == MEMBERS_ACTORS ? group->base : group;
}

static inline small_lock *members_lock(member_group *group)
{
    return &members_domain(group)->lock;
}

/* The rank in `base` that this rank is on. */
static inline uint32_t members_place(const member_group *group, uint32_t rank)
{
    return view_resolve(&group->placed_on, rank / group->per_place);
}

/* `newer` has the hosts of `hosts` first. It is kept if it has more than any that is known. */
void hosts_note_newer(member_group *hosts, member_group *newer);

/* The hosts under any group, with all that are known to have joined. Lent with the group. */
member_group *members_hosts(const member_group *group);

/* Which of those a rank is on. */
uint32_t members_host(const member_group *group, uint32_t rank);

/* Takes news of a rank from another process, unless that is out of range or no newer. */
void members_note_respawn(member_group *group, uint32_t rank, uint32_t incarnation,
                          uint32_t proc_incarnation, uint32_t moved_to);

covey_ref members_ref(const member_group *group, uint32_t rank);

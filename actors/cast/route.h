/*
 * Some ranks of a mesh, and how to reach them. Hosts form a fixed tree under whoever sends: the
 * first `fan_out` are on top, and host h relays to the next `fan_out` from (h + 1) * fan_out. So
 * whatever the slice, casts from one process reach a given proc by one path, and stay in order.
 */
#pragma once

#include "actors/cast/tree.h"
#include "actors/shape/members.h"

/* It does not change once it is built. */
typedef struct cast_route {
    _Atomic size_t references;
    member_group *group;
    member_group *procs; /* NULL for hosts */
    uint64_t hosts;      /* the id of the host mesh underneath */
    uint32_t count;
    uint32_t *ranks;      /* in `group`, for each result index */
    uint32_t *proc_ranks; /* rising */
    uint32_t *rank_hosts;
    uint32_t moves;           /* the group's, when it was built */
    struct cast_route *older; /* for a handle, which keeps those that moves have outdated */
    cast_tree *tree;          /* the top node stands for the sender */
} cast_route;

covey_status route_to_view(member_group *group, const view *shape, cast_route **made);
covey_status route_to_rank(member_group *group, uint32_t rank, cast_route **made);

/* For the spawn that takes a rank to another host. */
covey_status route_to_rank_on(member_group *group, uint32_t rank, uint32_t host, cast_route **made);

/* The tree for `count` rising result indices of the route; NULL is all of them. */
covey_status route_build_tree(const cast_route *route, const uint32_t *indices, uint32_t count,
                              cast_tree **made);

cast_route *route_retain(cast_route *route);
void route_release(cast_route *route);

/* The result index of a proc rank, if the route has it. */
bool route_find(const cast_route *route, uint32_t proc, uint32_t *index);

/* The same for a process. `scope` is the route, so that this can be a net_barrier's `find`. */
bool route_find_process(const void *scope, uint64_t process, uint32_t *index);

/* Moving the ranks of a lost host to a spare one. All under the supervisors' lock. */
#pragma once

#include "actors/mesh/mesh.h"
#include "wire/job.pb-c.h"

/*
 * The host for a proc's next incarnation: the one that it is on, unless that is lost. A *spare* is
 * a live host on which no mesh of this process has a running proc. `owned` is every such mesh.
 */
covey_status move_choose_host(const member_group *procs, uint32_t rank, const list_node *owned,
                              uint32_t *host);

/* A rank of `moved` is on another host: tells the procs that may have a handle of it. */
void move_announce(const covey_mesh *moved, const list_node *owned);

/* Puts the same news in a spawn, for a proc that has started since. It points into `memory`. */
covey_status moves_describe(const list_node *owned, arena *memory, Wire__SpawnActors *spawn);

/* What `owned` lists. */
typedef struct {
    list_node node;
    covey_mesh *mesh;
} owned_mesh;

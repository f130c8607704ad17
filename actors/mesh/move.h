/* Moving the ranks of a lost host to a spare one. All under the supervisors' lock. */
#pragma once

#include "actors/mesh/mesh.h"
#include "wire/job.pb-c.h"

/*
 * The host for a proc's next incarnation: the one that it is on, unless that is lost. A *spare* is
 * a live host on which no mesh that this process owns has a running proc.
 */
covey_status move_choose_host(const member_group *procs, uint32_t rank, uint32_t *host);

/* A rank of `moved` is on another host: tells the procs that may have a handle of it. */
void move_announce(const covey_mesh *moved);

/* Puts the same news in a spawn, for a proc that has started since. It points into `memory`. */
covey_status moves_describe(const local_job *job, arena *memory, Wire__SpawnActors *spawn);

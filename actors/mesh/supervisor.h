/* The owner's side of a mesh of procs or actors: starts the ranks, and learns how each ends. */
#pragma once

#include "actors/mesh/mesh.h"

typedef struct {
    list_node node;
    covey_mesh *mesh;
} owned_mesh;

/* The meshes that this process owns. */
typedef struct supervisor_list {
    pthread_mutex_t lock;         /* guards every supervisor, since a restart may involve two */
    list_node all;                /* of owned_mesh */
    list_node meetings;           /* of their ranks' groups; see meeting.h */
    _Atomic uint32_t proc_meshes; /* spawned so far: it numbers the labels on their output */
} supervisor_list;

typedef struct {
    uint32_t restarts;
    covey_duration backoff;
    covey_duration window; /* within which restarts count; 0 for ever */
    bool report;
    uint32_t group; /* one bit for each dimension along which ranks restart together */
} restart_policy;

/*
 * Starts the ranks of a new mesh as `recipe` (a wire.StartProcs or a wire.SpawnActors) says. The
 * handle becomes its owner's; on failure it is freed.
 */
covey_status supervisor_start(covey_mesh *mesh, const ProtobufCMessage *recipe,
                              const restart_policy *policy);

/* The ranks on this route have been asked to end, and so are not to be restarted. */
void supervisor_expect_end(const cast_route *route);

/* Ends every mesh of this process as if its owner had been killed. */
void supervisors_terminate(local_job *job);

/* The spawn's handle is released: forget the mesh once its ranks have ended. */
void supervisor_let_go(member_group *group);

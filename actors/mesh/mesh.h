/* A handle: a view of some members, and the actor that it belongs to. */
#pragma once

#include "actors/cast/route.h"

#include <covey/mesh.h>

struct covey_mesh {
    _Atomic size_t references;
    member_group *group;
    view shape;
    uint64_t owner, sender;        /* the owning actor's slot id, and its own id */
    owned_resource owned_resource; /* if it is freed with that actor */
    bool borrowed;                 /* from covey_hosts(), so covey_mesh_release() ignores it */
    cast_route *_Atomic route;
    struct mesh_encoding *_Atomic encodings;
};

/* Fails if an output argument is NULL. */
covey_status output_check(const void *pointer, const char *what);

/* A handle for the same actor as `like`. */
covey_status mesh_create(const covey_mesh *like, member_group *group, const view *shape,
                         covey_mesh **mesh);

/* Makes the handle end with its actor. On failure it is freed. */
covey_status mesh_give_to_owner(covey_mesh *mesh);

covey_mesh *mesh_retain(covey_mesh *mesh);
void mesh_drop(covey_mesh *mesh);

/* Fails, naming `doing`, unless the mesh's kind has its bit in `kinds`. */
covey_status mesh_check(const covey_mesh *mesh, unsigned kinds, const char *doing);
covey_status mesh_check_rank(const covey_mesh *mesh, size_t rank);

/* The route to the mesh's ranks, built on first use. Valid for as long as the handle lives. */
covey_status mesh_route(const covey_mesh *shared, cast_route **route);

void mesh_encodings_free(covey_mesh *mesh);

/* In a proc: starts the actor that a wire.SpawnActors asks for. The call ends as the actor does. */
service_fn rank_spawn;

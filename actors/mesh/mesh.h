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
    bool borrowed;                 /* lent by its actor, so covey_mesh_release() ignores it */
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

/* The route to the mesh's ranks, where they are now. Valid for as long as the handle lives. */
covey_status mesh_route(const covey_mesh *shared, cast_route **route);

/* covey_mesh_to_message(), with the bytes in `memory` instead of in the handle until its end. */
covey_status mesh_to_message_in(const covey_mesh *mesh, arena *memory, Covey__Mesh *message);

void mesh_encodings_free(covey_mesh *mesh);

/*
 * Takes a mesh some of whose ranks have moved. Every handle of it in this process follows them,
 * even one that is yet to be made from an older message. The service takes a covey.Mesh.
 */
covey_status mesh_note_moved(covey_runtime *runtime, const Covey__Mesh *message);
service_fn mesh_serve_moved;

/* In a proc: starts the actor that a wire.SpawnActors asks for. The call ends as the actor does. */
service_fn rank_spawn;

/*
 * A proc's mesh actors, by key. A mesh's owner must name them before they exist, so it cannot use
 * their slots' ids.
 *
 * A key is MESH_ACTOR_BIT, random bits that identify the mesh, and in the low bits an incarnation
 * counted from 1. Incarnation 0 means whichever is the latest. Mail that overtakes the spawn waits
 * in a reserved slot. A key stays known after its actor has ended, so that later mail fails at
 * once, until ENDINGS_KEPT others have ended too.
 */
#pragma once

#include "actor/life.h"
#include "base/bounded_table.h"
#include "base/shard.h"

#define MESH_ACTOR_INCARNATIONS ((uint64_t)1 << 20)

/* How many ended actors a proc remembers, and how many ended procs an agent does. */
#define ENDINGS_KEPT 1024

typedef struct {
    sharded_lock lock;    /* each message to a mesh actor reads the table */
    bounded_table actors; /* by key */
    id_map latest;        /* by incarnation 0's key: the last incarnation that was claimed */
    bool closed;
} mesh_actor_table;

/* The slot for `key`, reserved now if it is new. */
covey_status mesh_actor_resolve(covey_runtime *runtime, uint64_t key, uint64_t *id);

typedef struct {
    covey_ctx *actor;          /* reserved: the caller starts or abandons it */
    covey_future *life;        /* borrowed; it ends when the actor fails or ends */
    covey_future *predecessor; /* a reference, or NULL; it ends when the one before has gone */
} claimed_actor;

/* Makes `key` the latest incarnation, and kills the one before. */
covey_status mesh_actor_claim(covey_runtime *runtime, uint64_t key, claimed_actor *claim);

/* A future that ends when the actor fails or ends; NULL if `id` is no claimed key. */
covey_future *mesh_actor_life(covey_runtime *runtime, uint64_t id);

/* Abandons the slots that still wait for a spawn, and takes no more keys. */
void mesh_actor_table_close(covey_runtime *runtime);

/* Once every actor has ended and the loop has stopped. */
void mesh_actor_table_free(covey_runtime *runtime);

/*
 * What a process recalls from one cast to the next, and for how long. All on the loop.
 */
#pragma once

#include "actors/cast/tables.h"

/* A cast is sent again within three leases for each relay above, and no tree is 21 deep. */
#define ORIGIN_LEASES 64
#define SPAWNS_KEPT ((size_t)16 * ENDINGS_KEPT)

/* The casts of one process over one tree. */
typedef struct {
    list_node idle;
    uint64_t key, last_sequence;
    int64_t idle_since;
    id_map open; /* relays, by sequence */
} cast_origin;

/*
 * Finds it or makes it; NULL if there is no memory. Beyond ENDINGS_KEPT, those are forgotten that
 * have had no cast open for ORIGIN_LEASES.
 */
cast_origin *origin_get(job_state *job, uint64_t key);

covey_status origin_open(cast_origin *origin, uint64_t sequence, void *relay);
void origin_close(job_state *job, cast_origin *origin, uint64_t sequence);

/*
 * An agent's note of the process that a mesh's rank was last spawned in. A new proc knows nothing
 * of its predecessor's actors, and would hold their mail for a spawn that never comes.
 */
typedef struct spawn_record spawn_record;

/* NULL if there is no memory. */
spawn_record *spawn_record_open(job_state *job, uint64_t key, uint64_t process);

/* That spawn has ended. The last RESIDENTS_KEPT to end are recalled. Accepts NULL. */
void spawn_record_close(job_state *job, spawn_record *actor);

/* Whether it is known to have been in another process than this one. */
bool spawn_was_elsewhere(job_state *job, uint64_t key, uint64_t process);

void history_free(job_state *job);

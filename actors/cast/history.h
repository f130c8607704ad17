/* What a process remembers from one cast to the next, and for how long. All on the loop. */
#pragma once

#include "actors/cast/tables.h"

/* The casts of one sender over one mesh of hosts. They arrive in sequence, except for repeats. */
typedef struct {
    bounded_entry entry; /* retired while no cast is open */
    uint64_t last_sequence;
    int64_t idle_since;
    id_map open; /* relays, by sequence */
} cast_origin;

/* Finds it or makes it; NULL if there is no memory. May forget others that are long idle. */
cast_origin *origin_get(job_state *job, uint64_t key);

covey_status origin_open(job_state *job, cast_origin *origin, uint64_t sequence, void *relay);
void origin_close(job_state *job, cast_origin *origin, uint64_t sequence);

/*
 * An agent's note of the process that a mesh's rank was last spawned in. A new proc knows nothing
 * of its predecessor's actors, and would keep their messages for a spawn that never comes.
 */
typedef struct spawn_record spawn_record;

/* NULL if there is no memory. */
spawn_record *spawn_record_open(job_state *job, uint64_t key, uint64_t process);

/* That actor has ended. The last SPAWNS_KEPT to end are remembered. Accepts NULL. */
void spawn_record_close(job_state *job, spawn_record *record);

/* Whether the actor is known to have been in another process than this one. */
bool spawn_was_elsewhere(job_state *job, uint64_t key, uint64_t process);

void history_free(job_state *job);

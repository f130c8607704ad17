/*
 * Pausing a process whose replies pile up on their way to it (net/answers.h). While it is paused,
 * an actor that comes to one of its calls *stashes* that call, and the process's later mail, and
 * goes on with everyone else's. Stashed mail keeps its order, and still counts against the mailbox.
 */
#pragma once

#include "actor/actor.h"
#include "base/future.h"
#include "base/map.h"

typedef struct {
    _Atomic size_t count; /* 0 spares the lock */
    small_lock lock;
    id_map by_process; /* one of its pauses, which form a ring */
} pause_table;

/*
 * Pauses `process` until pause_end(), which takes the future back. It may be paused several times
 * at once. NULL if memory has run out. Any thread, as are the next two.
 */
covey_future *pause_begin(covey_runtime *runtime, uint64_t process);

/* Under no lock. */
void pause_end(covey_runtime *runtime, covey_future *pause);

/* A reference to a future that ends with one of the process's pauses; NULL if it is not paused. */
covey_future *pause_find(covey_runtime *runtime, uint64_t process);

/* For the runner: takes the envelope over, if it must wait. */
bool actor_stash(covey_ctx *actor, encoded_envelope *mail);

/* For the runner: puts all that is stashed back in front of the rest. */
void actor_unstash_all(covey_ctx *actor);

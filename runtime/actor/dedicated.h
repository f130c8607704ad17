/* Actors with a thread of their own. */
#pragma once

#include "actor/actor.h"

/* Gives a reserved actor its thread, which sleeps until the actor is first scheduled. */
covey_status dedicated_start(covey_ctx *actor, const char *name);

/* Whether this is the thread of one of the runtime's actors. */
bool dedicated_is_current(const covey_runtime *runtime);

/* Joins the threads whose actors have ended; with `all`, waits for the rest too. */
void dedicated_reap(covey_runtime *runtime, bool all);

/* Under the lock of any actor that has just been killed: wakes its handler, if that is waiting. */
void dedicated_note_kill(covey_ctx *actor);

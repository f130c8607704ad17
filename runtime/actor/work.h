/*
 * Deferred handlers. A work keeps a charge in its actor's gate, so the actor cannot clean up or
 * retire before it, and starts as a hold. Sharing and finishing are urgent tasks, so that only the
 * runner changes the actor.
 */
#pragma once

#include "actor/actor.h"

#define WORK_NAME_BYTES 64

/* The `running` of a handler that has deferred; its work has the span in a trace. */
extern const char work_begun[];

/* For the runner of an actor that has its `extra`. */
void works_interrupt(covey_ctx *actor);

/* Under the actor's lock: the oldest work's name and start. False if there is none. */
bool works_describe(covey_ctx *actor, char name[WORK_NAME_BYTES], int64_t *since);

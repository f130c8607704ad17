/* Actors that run on the program's own threads. */
#pragma once

#include "actor/actor.h"

/* Passes the actor to its type's `schedule`. */
extern executor program_executor;

/* actor_running(), or else the actor that this thread gave to covey_act_for(). */
covey_ctx *actor_acting(void);

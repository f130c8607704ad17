/* An actor's beginning and end, and what it owns in between. */
#pragma once

#include "actor/actor.h"

/* A slot that takes mail but does not run. It must be started or abandoned. */
covey_status actor_reserve(covey_runtime *runtime, covey_ctx **reserved);

typedef struct {
    covey_ctx *owner; /* NULL for the root and for ports */
    const covey_actor_type *type;
    envelope *init; /* taken over, even on failure */
    const void *state;
    uint64_t mailbox_bytes;
} actor_recipe;

/* Starts a reserved actor. On failure it is abandoned. */
covey_status actor_start(covey_ctx *actor, const actor_recipe *recipe);

/* Ends a reserved actor as failed, with covey_error() as the cause. Returns `status`. */
covey_status actor_abandon(covey_ctx *actor, covey_status status);

static inline void actor_set_type(covey_ctx *actor, const covey_actor_type *type)
{
    lock_take(&actor->lock);
    actor->type = type;
    lock_drop(&actor->lock);
}

covey_status actor_type_check(const covey_actor_type *type);

/* The actor in slot `id`, locked; NULL if it has gone. */
covey_ctx *actor_lock(covey_runtime *runtime, uint64_t id);

/* Under the lock. NULL if memory has run out. */
actor_extra *actor_extra_make(covey_ctx *actor);

/* Asks the actor in slot `id` to stop, or kills it. False if it has gone. */
bool actor_halt(covey_runtime *runtime, uint64_t id, bool kill);

/* For the runner: covey_exit(), also between handlers. */
void actor_exit(covey_ctx *actor, covey_status status);

/* A kill cancels what a handler waits for. Passing that on is no failure of the handler's. */
static inline bool status_is_of_kill(const covey_ctx *actor, covey_status status)
{
    return status == COVEY_CANCELLED && actor->killed;
}

/*
 * For the runner: the actor ends as failed, with this thread's message for `status` as the cause.
 * The root has no owner to tell, so its own failure hook runs instead, and it lives on.
 */
void actor_fail(covey_ctx *actor, covey_status status);

/* For the runner of an actor whose gate is closed: takes the next steps. True once it has gone. */
bool actor_wind_down(covey_ctx *actor);

/* Other threads act as the root even after its end, so it keeps its resources until this. */
void root_dispose(covey_ctx *root);

/* For the runner: why the actor takes no more mail. */
void actor_explain_end(covey_ctx *actor, char text[ERROR_MESSAGE_BYTES]);

/* Gives `item` to the actor in slot `id`. Fails if that has ended, or for a child, is ending. */
covey_status actor_own(covey_runtime *runtime, uint64_t id, owned_resource *item);

/* False if the owner's end has already taken the item to release it. */
bool actor_disown(owned_resource *item);

/* Under the lock: the first resource with that release function, or NULL. */
owned_resource *actor_owned_resource(covey_ctx *actor, void (*release)(owned_resource *));

/* Takes each resource from the actor, and calls its `release` without the lock. */
void owned_resources_release(covey_ctx *actor);

/*
 * From an owned_resource's `release`: the actor keeps its state, and its monitors and its
 * replacement wait, until actor_resume_end(). That may come from any thread.
 */
void actor_delay_end(covey_ctx *actor);
void actor_resume_end(covey_ctx *actor);

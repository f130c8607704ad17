/* Running an actor: taking its mail, and finding and calling its handlers. */
#pragma once

#include "actor/actor.h"

typedef enum {
    RUN_IDLE,
    RUN_AGAIN, /* its turn is over, and it is still the caller's to run */
    RUN_RETIRED,
} run_result;

run_result actor_run(covey_ctx *actor);

/* The actor whose handler, continuation, hook or cleanup this thread is in, or NULL. */
covey_ctx *actor_running(void);

/*
 * Whether that is `actor`. If not, the "handler only" `function` is refused: this sets
 * covey_error() and logs it, for callers that have no status to return.
 */
bool actor_check_running(const covey_ctx *actor, const char *function);

/* The handler for a type of message, or NULL. */
const covey_handler *handler_find(const covey_actor_type *type, const char *message_type);

/* Whether the type has a handler that takes a covey.Undelivered. */
bool handles_bounces(const covey_actor_type *type);

/* Runs the handler for a flat or encoded envelope, and settles its call. Does not free it. */
void actor_dispatch(covey_ctx *actor, envelope *mail);

/*
 * After the function `name` has failed, or has left the current mail's call open: ends that call,
 * or fails the actor if there is none.
 */
void actor_conclude(covey_ctx *actor, const char *name, covey_status status);

/* Around user code other than a handler, so that it shows as running. */
int64_t actor_enter(covey_ctx *actor, const char *name);
void actor_leave(covey_ctx *actor, int64_t began);

/* Keeps the actor's mail back for a continuation. Fails outside its handler, or if it holds. */
covey_status actor_hold(covey_ctx *ctx);

/* For the runner: ends one hold. After the last, the mail that they kept back is next. */
void actor_release_hold(covey_ctx *actor);

/* Fails the envelope's call, or sends its message back, and frees it. */
void envelope_return(covey_ctx *actor, envelope *mail, const char *reason);

/* Gives covey_error() a cause, if the function `name` returned a failure without one. */
void actor_explain_status(const covey_ctx *actor, const char *name, covey_status status);

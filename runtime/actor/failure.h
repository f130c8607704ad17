/* Reporting a failure to the actor's owner, and on to that owner's. */
#pragma once

#include "actor/actor.h"

static inline covey_failure failure_of(const covey_ctx *actor, covey_status status,
                                       const char *cause)
{
    return (covey_failure){
        .actor = covey_self(actor), .name = actor->type->name, .status = status, .cause = cause};
}

/*
 * Posts a copy of `failure` to the hook of the actor in slot `owner`. `release`, if not NULL, then
 * gets the failure's mesh, whether or not the hook ran.
 */
void failure_post(covey_runtime *runtime, uint64_t owner, const covey_failure *failure,
                  void (*release)(covey_mesh *));

/* Sets covey_error() to "NAME failed: CAUSE", and returns the failure's status. */
covey_status failure_describe(const covey_failure *failure);

/* For a failure that the root does not handle: ends covey_main(), or else is logged. */
void failure_unhandled(covey_runtime *runtime, const covey_failure *failure);

/* Whether the status only says that another actor has ended, which is expected while all stop. */
static inline bool failure_is_of_stopping(covey_status status, bool proc_died)
{
    return status == COVEY_NOT_DELIVERED || status == COVEY_STOPPED ||
           (status == COVEY_PEER_LOST && !proc_died);
}

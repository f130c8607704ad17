/* A failure's way to its owner, and on upwards. */
#pragma once

#include "actor/actor.h"

static inline covey_failure failure_of(const covey_ctx *actor, covey_status status,
                                       const char *cause)
{
    return (covey_failure){
        .actor = covey_self(actor), .name = actor->type->name, .status = status, .cause = cause};
}

/*
 * Copies `failure` to the hook of the actor in slot `owner`. If that is not NULL, `release` then
 * gets the failure's mesh, whether or not the hook ran.
 */
void failure_post(covey_runtime *runtime, uint64_t owner, const covey_failure *failure,
                  void (*release)(covey_mesh *));

/* Sets covey_error() to the whole story, and returns the failure's status. */
covey_status failure_describe(const covey_failure *failure);

/* For one that can climb no further: ends covey_main(), or else is logged. */
void failure_unhandled(covey_runtime *runtime, const covey_failure *failure);

/* What actors get from finding each other gone, which is no fault while they all stop. */
static inline bool failure_is_of_stopping(covey_status status, bool proc_died)
{
    return status == COVEY_NOT_DELIVERED || status == COVEY_STOPPED ||
           (status == COVEY_PEER_LOST && !proc_died);
}

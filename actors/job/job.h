/* What the `covey` command needs of a job: to be its agent, and to hand a controller its hosts. */
#pragma once

#include "actors/agent/output.h"
#include "actors/shape/bootstrap.h"
#include "conn/address.h"
#include "conn/handshake.h"

#include <covey/job.h>

typedef struct {
    shared_secret secret;
    net_address bind;      /* also the procs', each with a port of its own */
    net_address advertise; /* its port is ignored */
    job_output_fn *output; /* NULL for job_output_labelled() */
    void *output_arg;
} agent_options;

/*
 * Makes a fresh runtime one host's agent for one job; covey_self() of its root is what the
 * controller's bootstrap lists. covey_runtime_ended() ends when the controller has let go or is
 * lost, and destroying the runtime kills the procs that are left and drains their output.
 */
covey_status job_join_as_agent(covey_runtime *runtime, const agent_options *options);

/* Makes a runtime a peer that dials into a job, as `covey ps` does, with no agent or hosts. */
covey_status job_join_as_visitor(covey_runtime *runtime, const shared_secret *secret);

/* Asks that controller for the settings that its hosts share. The reply is a Wire__Settings. */
covey_future *job_ask_settings(covey_ctx *ctx, covey_ref controller);

/* Offers `agent` to the controller whose root is `controller`, as one more host. */
covey_future *job_offer_host(covey_ctx *ctx, covey_ref controller, covey_ref agent);

/* The agents of one job, as `covey run` starts them, relays their output and ends them. */
#pragma once

#include "conn/handshake.h"
#include "launcher/support/options.h"
#include "launcher/support/output.h"
#include "launcher/support/session.h"

#include <covey/actor.h>

typedef struct fleet fleet;

typedef struct {
    const launch_options *options;
    event_loop *loop; /* one of the launcher's own: the fleet blocks it to write output */
    const shared_secret *secret;
    output_sink *output;
    char **env; /* NAME=VALUE, for the agents and their procs */
    size_t env_count;
} fleet_context;

/* Starts the agents, which end with the loop's thread. What the context names is borrowed. */
covey_status fleet_start(const fleet_context *context, fleet **started);

/* Lent. Ends when every agent is ready, or fails, naming a host. */
covey_future *fleet_ready(fleet *self);

typedef struct {
    covey_ref root;
    net_address reached_from; /* this host's address, as that agent sees it */
    uint16_t spare_port;
    const char *name;
    uint32_t gpus, cpus; /* that its procs may use */
} fleet_agent;

/* Once it is ready. */
size_t fleet_size(const fleet *self);
fleet_agent fleet_agent_at(const fleet *self, size_t index);

/*
 * Tells the agents to end, once, without waiting for the loop. The future, lent, ends when they
 * have or when they are given up on.
 */
covey_future *fleet_finish(fleet *self);

/* After the loop has stopped. Starters that are left end with the thread. Accepts NULL. */
void fleet_destroy(fleet *self);

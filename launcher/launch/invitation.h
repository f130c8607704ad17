/* What a launcher tells all of its agents before they have sessions, and its half of their keys. */
#pragma once

#include "launcher/support/options.h"
#include "launcher/support/session.h"

#include <limits.h>

#define EARLY_SETTINGS 4

/* `start` points into it, so it must not move. */
typedef struct {
    Wire__AgentStart start;
    const shared_secret *known; /* the job's secret if the agents have it already, or NULL */

    key_pair keys;
    char *settings[EARLY_SETTINGS];
    char secret_file[PATH_MAX];
} agent_invitation;

/* Borrows the options and the secret. Clear it even after a failure. */
covey_status invitation_make(const launch_options *options, const shared_secret *secret,
                             agent_invitation *invitation);

/* The key of the session with the agent that announced `agent`. */
covey_status invitation_session_key(const agent_invitation *invitation, const public_key *agent,
                                    shared_secret *key);

/* Accepts one that is all zero. */
void invitation_clear(agent_invitation *invitation);

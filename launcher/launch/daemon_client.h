/*
 * Has a running `covey agent` start one agent. It dials until the daemon answers, since daemons and
 * their names may come up after the launcher, as they do under Kubernetes. All of it is on the
 * loop.
 */
#pragma once

#include "launcher/support/hostlist.h"
#include "launcher/support/session.h"

typedef struct daemon_client {
    /* Set these, and zero the rest. What they name is borrowed. */
    event_loop *loop;
    const shared_secret *secret;
    const listed_host *listed;
    const Wire__AgentStart *start;
    bool has_remote_peers; /* other hosts must reach the agent */
    void (*take)(struct daemon_client *self, const char *line); /* of the agent's output */
    void (*ended)(struct daemon_client *self, const char *why);

    char obstacle[200]; /* why the last dial failed */
    loop_timer redial;
    net_dial *dial;
    packet_reader answers;
} daemon_client;

void daemon_client_start(daemon_client *self);

/* The daemon then ends the agent. Accepts one that is all zero. */
void daemon_client_close(daemon_client *self);

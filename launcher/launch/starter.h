/* The processes through which agents are started: ssh, srun, mpirun, or the agent itself. */
#pragma once

#include "launcher/support/options.h"
#include "launcher/support/session.h"

#include <sys/types.h>

typedef struct {
    const char *program; /* static, for messages */
    pid_t pid;           /* 0 once it has been reaped */
    int input;           /* its agents end when this is closed; -1 then */
    int output, errors;  /* for the caller to take over */
} starter;

/*
 * Starts what `setup->origin` names: for one host, or with srun and mpirun for all that the options
 * ask for. It ends with the calling thread.
 */
covey_status starter_spawn(const launch_options *options, const listed_host *host,
                           const Wire__AgentSetup *setup, starter *started);

void starter_close_input(starter *self);

/* Whether it has just been found to have ended. */
bool starter_reap(starter *self, int *wait_status);

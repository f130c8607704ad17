/*
 * The processes through which agents are started: ssh, srun, mpirun, or the agent itself. All of it
 * is on the loop. What a starter writes to stderr is printed, after its host's name.
 */
#pragma once

#include "launcher/support/child.h"
#include "launcher/support/options.h"
#include "launcher/support/session.h"

typedef struct starter {
    /* Set these, and zero the rest. What they name is borrowed. */
    event_loop *loop;
    const launch_options *options;
    const listed_host
        *host; /* NULL for srun and mpirun, which start all that the options ask for */
    void (*take)(struct starter *self, const char *line); /* of its standard output */

    const char *program; /* static, for messages */
    pid_t pid;           /* leads its process group; 0 unless it runs */
    int input;           /* while it runs: it ends, with its agents, when this is closed; or -1 */
    reader output, errors;
    char hang_up[200];  /* what ssh said of a connection that was closed on it */
    bool has_explained; /* ssh has said something else, too */
    bool was_dropped;   /* an ssh server closed it before the login, as a busy one does */
    bool dismissed;     /* it has been told to end, so its complaints are of no interest */
} starter;

/*
 * Starts what `start->origin` names, and may be called again once that has been reaped. One with a
 * `host` is killed when the loop's thread ends.
 */
covey_status starter_spawn(starter *self, const Wire__AgentStart *start);

#define STARTER_ENDING_BYTES 320

/* True once, when it has ended. Its output has then been taken, and `ending` says how. */
bool starter_reap(starter *self, char ending[STARTER_ENDING_BYTES]);

/* For a job that is over. Each call with `overdue` uses more force. */
void starter_end(starter *self, bool overdue);

/* Accepts one that is all zero. */
void starter_close(starter *self);

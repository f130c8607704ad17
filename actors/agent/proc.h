/* The agent's record of each proc, for proc.c and agent.c alone. All of it is used on the loop. */
#pragma once

#include "actor/call.h"
#include "actors/agent/agent.h"
#include "actors/agent/own_output.h"
#include "conn/witness.h"

typedef enum {
    PROC_WAITING, /* for its delay, or for the proc that it replaces to end */
    PROC_STARTING,
    PROC_RUNNING,
    PROC_ENDED,
} proc_state;

typedef struct proc {
    bounded_entry listed; /* in the agent's table, as is `node` */
    list_node node;
    host_agent *agent;
    fork_order order; /* its recipe is in `memory`, until the end */
    arena memory;
    uint32_t incarnation;
    net_peer *peer;
    proc_state state;
    end_reason reason;
    int stop_signal; /* with END_TERMINATE */
    bool delayed;
    bool outlived;            /* by others of its group, who are given time to save */
    bool signalled_alone;     /* it has had a stop signal that we have not sent to its group */
    struct proc *predecessor; /* the incarnation that it waits for */
    struct proc *successor;   /* the one that waits for it */
    list_node waiters;

    struct event *exited;
    output_stream *out, *err;
    loop_timer delay;    /* the back-off before a restart */
    loop_timer overdue;  /* kills it when a stop takes too long */
    loop_timer unlinked; /* gives up its peer, if it closes its link but does not exit */
    loop_timer poll;     /* looks for its group's end, or for its own without a pidfd */

    proc_ending ending;
    char tail[STDERR_TAIL_BYTES];
} proc;

/* A call that ends with the proc. */
typedef struct {
    list_node node;
    covey_token *call;
    operation operation;
    future_watcher watcher;
    proc *subject;
} proc_waiter;

struct host_agent {
    local_job *job;
    work_queue forker;
    output_writer output;
    own_output own_output;
    covey_duration stop_timeout;
    bounded_table ranks;    /* the latest proc of each rank */
    list_node procs;        /* those that have not ended */
    _Atomic uint32_t alive; /* their count: the futex that agent_halt() sleeps on */
    bool halting, suspended;
    _Atomic bool preempted;
    witness_port *witness;
    net_address witness_address;

    descendant_tags tags; /* the forker's */
    work_item sweep;
    small_lock sweep_lock;
    id_map unswept; /* the tags of ended procs */
};

/* The latest proc of that rank, or NULL. `agent` may be NULL. */
proc *proc_find(host_agent *agent, uint64_t procs, uint32_t rank);

covey_ref proc_root(local_job *job, uint64_t process);

/* The request has a wire.StartProcs. It is refused unless it is newer than the rank's last proc. */
covey_status proc_add(host_agent *agent, uint64_t procs, uint32_t rank, const request *req,
                      proc **added);

/* Takes a `proc *`, or NULL. */
void proc_free(void *record);

/* Ends a call that waited for the proc's end. */
void proc_answer(const proc *ended, covey_token *call, operation what);

/* Cuts short the back-off before its start. */
void proc_hasten(proc *waiting);

/*
 * A Covey program is asked to stop by a message. A proc that has never linked, and for which no
 * mail waits, may be any command (`covey exec`), so it gets SIGTERM instead.
 */
void proc_stop(proc *subject);

/* Tells it to save and end within COVEY_STOP_TIMEOUT. May free the proc. */
void proc_terminate(proc *subject, end_reason reason, int signal);

/* Acts on `reason`, unless it is already ending for one as strong. */
void proc_halt(proc *subject, end_reason reason);

/* Its owner or the job has gone. It is killed, unless a scheduler has left it time to save. */
void proc_abandon(proc *subject, end_reason reason);

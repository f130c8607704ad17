/* One proc, as its agent sees it: started, watched, stopped and reaped. All on the loop. */
#pragma once

#include "actors/agent/agent.h"
#include "actors/agent/process.h"
#include "base/bounded_table.h"
#include "base/future.h"

typedef enum {
    PROC_WAITING, /* for its delay, or for the proc that it replaces to end */
    PROC_STARTING,
    PROC_RUNNING,
    PROC_ENDED,
} proc_state;

/* Why it is ending, from the weakest reason to the strongest. */
typedef enum {
    END_UNASKED,
    END_STOP,
    END_TERMINATE, /* a stop, for a command that is not a Covey program */
    END_OVERDUE,
    END_SILENT,
    END_AGENT, /* the agent itself is ending */
    END_REPLACED,
    END_KILL,
} end_reason;

typedef struct proc {
    bounded_entry listed; /* in the agent's table, as is `node` */
    list_node node;
    struct proc_services *services;
    fork_order order; /* its recipe is in `memory`, until the end */
    arena memory;
    uint32_t incarnation;
    net_peer *peer;
    proc_state state;
    end_reason reason;
    bool delayed;
    struct proc *predecessor,
        *successor; /* the incarnations that it waits for, and that wait for it */
    list_node waiters;

    struct event *exited;
    output_stream *out, *err;
    loop_timer delay;    /* the back-off before a restart */
    loop_timer overdue;  /* kills it when a stop takes too long */
    loop_timer unlinked; /* gives up its peer, if it closes its link but does not exit */
    loop_timer poll;     /* looks for its exit, where there is no pidfd */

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

/* What an agent's procs share. */
typedef struct proc_services {
    job_state *job;
    work_queue forker;
    output_writer output;
    covey_duration stop_timeout;
    void (*on_end)(proc *ended); /* may free it */
} proc_services;

/* The root actor of a proc on this host. */
covey_ref proc_root(job_state *job, uint64_t process);

/* `content` is a wire.StartProcs. It is refused unless it is newer than `before`, if there is one.
 */
covey_status proc_create(proc_services *services, uint64_t procs, uint32_t rank,
                         const message_view *content, const proc *before, proc **created);

/* Kills `before`, if not NULL, and starts the process once that has ended and the delay is over. */
void proc_begin(proc *made, proc *before);

/* Cuts the delay short. */
void proc_hasten(proc *waiting);

/* Asks it to stop, and kills it after COVEY_STOP_TIMEOUT. */
void proc_stop(proc *subject);

/* Acts on `reason`, unless it is already ending for one as strong. */
void proc_halt(proc *subject, end_reason reason);

/* Ends `call` when the proc ends. Takes over `waiter`, so that this cannot fail. */
void proc_await(proc *subject, proc_waiter *waiter, covey_token *call, operation what);

/* The same for a proc that has ended. */
void proc_answer(const proc *ended, covey_token *call, operation what);

/* Before proc_begin(), or after the end. Accepts NULL. */
void proc_free(void *record);

/*
 * A proc's process. It starts with its environment, its placement and its bootstrap, and neither it
 * nor its own children can outlive this one.
 */
#pragma once

#include "actors/agent/descendants.h"
#include "actors/shape/local_job.h"
#include "base/kept_error.h"
#include "base/work_queue.h"
#include "wire/job.pb-c.h"

typedef struct {
    pid_t pid;
    int pidfd; /* -1 where the kernel has none */
    int out, err;
    int guard[2];
    int progress; /* see progress_attach() */
    int program;  /* -1, or what its program was run through, which a script goes on reading */
    uint64_t tag;

    /* Once it is reaped. */
    bool dumped_core;
    uint64_t untaken_from; /* it took no cast from a relay with this id or more; 0 if not known */
} child_process;

/* The loop must not touch an order from when it posts `work` until `done` runs. */
typedef struct {
    work_item work;
    local_job *job;
    uint64_t procs;
    uint32_t rank;
    char label[24];
    const Wire__StartProcs *recipe;
    covey_ref spawner;
    net_address witness;
    descendant_tags *tags;
    loop_task done;

    kept_error outcome;
    child_process child; /* if that is a success */
} fork_order;

/*
 * For a work queue with one thread that lasts as long as the procs do: the kernel sends the
 * parent-death signal when the thread that forked ends, not only when its process does.
 */
void fork_order_run(work_item *work);

/* Signals the child's whole process group. Only until it is reaped. */
void process_signal(const child_process *child, int signal);

/*
 * Whether a stop signal has ended the child while others of its group live. A shell script dies so,
 * at once, around a program that is still saving.
 */
bool process_has_survivors(const child_process *child);

/*
 * If the child has ended: kills what is left of its group, reaps it, closes `pidfd` and the guard,
 * and gives its exit code or its signal.
 */
bool process_reap(child_process *child, int *exit_code, int *signal);

/*
 * In a proc: the word, shared with its agent, that it keeps above the relay id of every cast that
 * it has taken. When the proc dies, the agent can tell from it which casts no handler has seen.
 * NULL if it cannot be had.
 */
_Atomic uint64_t *progress_attach(pid_t agent, int agents_fd);
void progress_detach(_Atomic uint64_t *word);

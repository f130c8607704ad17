/*
 * A proc's process. It starts with its environment, its placement and its bootstrap, and neither it
 * nor its own children can outlive this one.
 */
#pragma once

#include "actors/shape/local_job.h"
#include "base/kept_error.h"
#include "base/work_queue.h"
#include "wire/job.pb-c.h"

typedef struct {
    pid_t pid;
    int pidfd; /* -1 where the kernel has none */
    int out, err;
    int guard[2];
} child_process;

/* The loop must not touch an order from when it posts `work` until `done` runs. */
typedef struct {
    work_item work;
    local_job *job;
    uint64_t procs;
    uint32_t rank;
    char label[24];
    const Wire__StartProcs *recipe;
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
 * If the child has ended: kills what is left of its group, reaps it, closes `pidfd` and the guard,
 * and gives its exit code or its signal.
 */
bool process_reap(child_process *child, int *exit_code, int *signal);

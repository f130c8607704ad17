/* Starts a proc's process, with its environment, its placement and its bootstrap. */
#pragma once

#include "actors/agent/process.h"
#include "actors/shape/job_state.h"
#include "base/kept_error.h"
#include "base/work_queue.h"
#include "wire/job.pb-c.h"

/* The loop must not touch an order from when it posts `work` until `done` runs. */
typedef struct {
    work_item work;
    job_state *job;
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

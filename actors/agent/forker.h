/*
 * The thread that starts an agent's procs. It must last as long as they do, because the
 * parent-death signal follows the thread that forked.
 */
#pragma once

#include "actors/agent/process.h"
#include "actors/shape/job_state.h"

typedef struct forker forker;

/* It is the thread's from forker_submit() until `done` runs. */
typedef struct {
    list_node node;
    uint64_t procs;
    uint32_t rank;
    char label[24];
    const Wire__StartProcs *recipe;
    loop_task done;

    covey_future *outcome; /* ended; for `done` to release */
    child_process child;   /* if that is a success */
} fork_order;

covey_status forker_create(job_state *job, forker **made);

void forker_submit(forker *self, fork_order *order);

/* Accepts NULL. */
void forker_destroy(forker *self);

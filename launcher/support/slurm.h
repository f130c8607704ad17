/*
 * Where in a Slurm job this command was started.
 *
 * `srun covey exec` starts the command once for each task, and they must form one job. Task 0
 * launches it, in a second step over the same nodes. The others *stand by* until it has ended,
 * since `srun --wait` ends a step soon after its first task exits. They need no network for that:
 * each node's agent holds a local socket, whose name comes from the step.
 */
#pragma once

#include <covey/status.h>

#define STEP_NAME_BYTES 64

typedef struct {
    bool spans; /* several nodes or tasks were asked for, and nothing else has taken them up */

    /* In a step of several tasks; otherwise NULL, "" and false. */
    const char *step_nodes; /* as Slurm lists them */
    char step_name[STEP_NAME_BYTES];
    bool stands_by;
} slurm_place;

slurm_place slurm_place_find(void);

/* Keeps this node's tasks of the step waiting until this process ends. */
void step_hold(const char *step_name);

/* Returns when the node's agent has ended, or none has come within COVEY_START_TIMEOUT. */
covey_status step_stand_by(const char *step_name);

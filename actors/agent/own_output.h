/* Where procs' output goes when no launcher takes it: to this process's own streams. */
#pragma once

#include "actors/agent/output.h"

#include <covey/job.h>

typedef struct {
    covey_runtime *runtime;
    struct host_agent *agent;
} own_output;

/*
 * console_write(), with an own_output as `arg`. The first error is printed. If the reader
 * has gone, as in `| head`, that is also a failure of the runtime's root.
 */
job_output_fn job_output_labelled;

/* Whether job_output_labelled() has lost any output in this process. */
bool job_output_was_lost(void);

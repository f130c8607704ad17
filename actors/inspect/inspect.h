/* What a process tells of itself: snapshots for `covey ps`, its job's record, and a trace. */
#pragma once

#include "actors/inspect/record.h"
#include "actors/inspect/recorder.h"
#include "actors/shape/local_job.h"
#include "wire/inspect.pb-c.h"

#include <covey/transport.h>

/* All zero, as in a visitor, tells nothing. The recorder is freed with the runtime's memory. */
typedef struct inspector {
    Wire__Snapshot__Role role;
    char host[256];
    int64_t created;
    covey_transport *_Atomic transport; /* set before its first transfer */
    job_record *_Atomic record;         /* a controller's, once it listens */
    recorder *recorder;                 /* NULL unless it traces */
} inspector;

/*
 * Before the job listens: answers OPERATION_INSPECT from now on, and traces if COVEY_TRACE_TO is
 * set. `label` is a proc's, as on its output, and otherwise "".
 */
covey_status inspector_start(local_job *job, Wire__Snapshot__Role role, const char *label);

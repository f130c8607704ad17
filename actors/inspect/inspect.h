/* What a process tells of itself: snapshots for `covey ps`, its job's record, and a trace. */
#pragma once

#include "actors/shape/job_state.h"
#include "wire/inspect.pb-c.h"

#include <covey/transport.h>

typedef struct inspector inspector;

/*
 * Before the job listens: gives it its inspector, which answers OPERATION_INSPECT on the loop, and
 * traces if COVEY_TRACE_TO is set. `label` is a proc's, as on its output, and otherwise "".
 */
covey_status inspector_create(job_state *job, Wire__Snapshot__Role role, const char *label);

/* Once a controller listens: lets `covey ps` find it. */
void inspector_publish(inspector *self);

/* The rest accept NULL. Adds the process's transport, before its first transfer. Any thread. */
void inspector_watch_transport(inspector *self, covey_transport *transport);

/* Removes the job's record. Any thread; also for a process that is about to exit abruptly. */
void inspector_withdraw(inspector *self);

/* Once the network has closed and the transport has gone: also sends the rest of the trace. */
void inspector_finish(inspector *self);

/* With the runtime's memory. */
void inspector_free(inspector *self);

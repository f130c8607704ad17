/* Records a process's handlers, calls and transfers, and sends them to COVEY_TRACE_TO. */
#pragma once

#include "conn/handshake.h"

#include <covey/job.h>

#define RECORDER_NAME_BYTES 320

typedef struct recorder recorder;

/* Connects in the background. If that fails there is a warning, and the job goes on untraced. */
covey_status recorder_start(covey_runtime *runtime, const char *name, const shared_secret *secret,
                            recorder **started);

/* Any thread. This and the rest accept NULL. */
void recorder_watch_transport(recorder *self, covey_transport *transport);

/* Sends what has been recorded. Later spans go nowhere. */
void recorder_finish(recorder *self);

/* After the finish, once nothing can record any more. */
void recorder_free(recorder *self);

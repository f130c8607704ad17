/* Collects the spans of a job's processes into a file in the Trace Event format. */
#pragma once

#include "base/loop.h"
#include "conn/address.h"
#include "conn/handshake.h"

typedef struct timeline timeline;

/* `path` is borrowed. */
covey_status timeline_create(const char *path, timeline **created);

/* Listens at a port of that host, and puts it in COVEY_TRACE_TO. */
covey_status timeline_listen(timeline *self, event_loop *loop, const shared_secret *secret,
                             net_address bind, net_address advertise);

/* After the loop has stopped: completes the file, and frees the timeline. Accepts NULL. */
covey_status timeline_finish(timeline *self);

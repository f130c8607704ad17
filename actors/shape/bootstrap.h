/* What a new process is told of its job: the secret, its own id, and its agent or its hosts. */
#pragma once

#include "base/decode.h"
#include "wire/job.pb-c.h"

/*
 * A descriptor that holds the bootstrap; it is close-on-exec. A process that inherits it, with its
 * number in COVEY_TICKET_FD, joins as the bootstrap says.
 */
covey_status bootstrap_write(const Wire__Bootstrap *bootstrap, int *fd);

/* Takes the bootstrap that this process was started with; NULL if it has none, or it is another's.
 */
covey_status bootstrap_take(arena *memory, const Wire__Bootstrap **bootstrap);

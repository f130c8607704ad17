/*
 * One GPU's access to the memory of another, in one process.
 *
 * The access belongs to the process, and the program may change it: it can disable peer access, and
 * a VMM chunk that it maps anew starts with none. A kernel that lacks access kills its context, so
 * what was granted is not remembered; ask before each copy. Covey never takes access away, because
 * the program may have come to rely on it.
 */
#pragma once

#include <covey/layout.h>
#include <covey/status.h>
#include <stdbool.h>

/*
 * Lets the kernels and plain copies of `device` reach a range of GPU memory, and says whether they
 * now do. It may wait for running kernels if it has to grant the access.
 */
bool peer_reach(covey_device device, const void *data, uint64_t bytes);

/* Queues a copy between two GPUs that need not reach each other. Call it in the stream's scope. */
covey_status peer_copy(void *to, covey_device to_device, const void *from, covey_device from_device,
                       uint64_t bytes, void *stream);

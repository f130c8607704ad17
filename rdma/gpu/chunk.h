/* Cuts a copy into chunks. The GPU cannot cancel one, so each is over in milliseconds. */
#pragma once

#include "rdma/gpu/slot.h"

bool chunk_remains(const gpu_job *job);

/*
 * Launches the job's next chunk on the slot's stream, in the device's context. Even after a failure
 * the stream may have work.
 */
covey_status chunk_launch(gpu_job *job, gpu_slot *slot);

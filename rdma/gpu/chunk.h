/* Cuts a copy into chunks. The GPU cannot cancel one, so each is over in milliseconds. */
#pragma once

#include "rdma/gpu/slot.h"

bool chunk_remains(const gpu_task *task);

/*
 * Launches the task's next chunk on the slot's stream, in the device's context. Even after a
 * failure the stream may have work.
 */
covey_status chunk_launch(gpu_task *task, gpu_slot *slot);

/* Running sweeps and patches on a GPU. These block, and follow no stream of the program's. */
#pragma once

#include "rdma/gpu/walk.h"

typedef struct gpu_sweep gpu_sweep;

/*
 * `job` is all in host memory, and outlives the result. Its log and records are pinned, and its
 * `digests` follow its `log_used`. Every run fills all of those in.
 */
covey_status gpu_sweep_create(covey_device device, const sweep_job *job, size_t walk_count,
                              gpu_sweep **made);
covey_status gpu_sweep_run(gpu_sweep *pass);

/* Accepts NULL. */
void gpu_sweep_destroy(gpu_sweep *pass);

/* The chunks, with their walks and changes, are in any host memory. */
covey_status gpu_patch_apply(covey_device device, const patch_chunk *chunks, size_t count);

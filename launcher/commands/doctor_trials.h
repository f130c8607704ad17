/* Fills the matrices of `covey doctor` by moving bytes. Pairs stay untried if time runs out. */
#pragma once

#include "launcher/commands/doctor_matrix.h"

#include <covey/covey.h>

/* Of a trial that wrote `bytes`, in bytes a second. */
double probed_rate(const Wire__Probed *reply, uint64_t bytes);

/* A NULL `reply` is a trial that has failed, as covey_error() says. The caller frees `detail`. */
pair_result pair_result_of(const Wire__Probed *reply, uint64_t bytes);

/* Starts probes that each see one port, so that a trial can use no other pair. */
covey_status nic_trials_run(covey_ctx *ctx, uint64_t bytes, matrix_set *set);

/* `probes` has two on each host, which see all its GPUs and NICs, as a job's procs do. */
covey_status gpu_trials_run(covey_ctx *ctx, const covey_mesh *probes, uint64_t bytes,
                            matrix_set *set);

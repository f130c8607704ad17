#pragma once

#include <covey/weights.h>

/* Fails unless the other processes of `ctx`'s job can reach the set. */
covey_status check_job_tensors(covey_ctx *ctx, const covey_tensors *tensors);

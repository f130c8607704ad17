/* The steps of one job. They never wait for the GPU, and one thread at a time takes them. */
#pragma once

#include "rdma/gpu/memory.h"

void job_begin(gpu_job *job);

/* Begins a GPU_WAIT job. Returns as gpu_queue_after() does. */
covey_status job_begin_wait(gpu_job *job, const gpu_order *order);

/* Takes in what the GPU has finished, and gives it one more chunk. Each says whether it did. */
bool job_collect(gpu_job *job);
bool job_launch(gpu_job *job);

bool job_is_over(const gpu_job *job);

/* How a job that is over went, with covey_error() set. Frees what the job holds. */
covey_status job_finish(gpu_job *job);

/* When to look at the GPU again, if nothing has happened since the instant `since`. 0: at once. */
int64_t job_next_look(int64_t since, bool copying);

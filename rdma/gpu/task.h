/* The steps of one task. They never wait for the GPU, and one thread at a time takes them. */
#pragma once

#include "rdma/gpu/memory.h"

void task_begin(gpu_task *task);

/* Begins a GPU_WAIT task. Returns as gpu_queue_after() does. */
covey_status task_begin_wait(gpu_task *task, const gpu_order *order);

/* Takes in what the GPU has finished, and gives it one more chunk. Each says whether it did. */
bool task_collect(gpu_task *task);
bool task_launch(gpu_task *task);

bool task_is_over(const gpu_task *task);

/* When to look at the GPU again, if nothing has happened since the instant `since`. 0: at once. */
int64_t task_next_look(int64_t since, bool copying);

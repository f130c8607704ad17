/* Running a reduction, with the results of rdma/gpu/reduce_element.h. */
#pragma once

#include "rdma/gpu/reduce_element.h"

bool dtype_is_reducible(covey_dtype dtype);

void reduce_on_host(const reduce_job *job);

/* Blocks, and follows no stream of the program's. */
covey_status reduce_on_gpu(covey_device device, const reduce_job *job);

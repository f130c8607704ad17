/* What the driver knows about an address. */
#pragma once

#include <covey/cuda.h>

/* As covey_cuda_pointer_describe(), but all memory is pageable until somebody starts the driver. */
covey_status pointer_look(const void *data, covey_cuda_pointer_info *info);

/* As covey_cuda_pointer_describe(), but anything other than GPU memory is an error. */
covey_status pointer_on_gpu(const void *data, covey_cuda_pointer_info *info);

/* covey_cuda_host_register(), for code that gives kernels the host's own addresses. */
covey_status pointer_pin(covey_device device, void *data, uint64_t bytes);

/* Copies a size-prefixed result to the caller's struct, which may be older or newer than ours. */
covey_status info_give(const void *ours, size_t size, void *theirs);

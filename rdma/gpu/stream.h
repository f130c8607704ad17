/* What stream.c offers beside covey/cuda.h. */
#pragma once

#include <covey/layout.h>

/* covey_cuda_fill() for GPU memory that no work of the program's can be using: it follows none. */
covey_status fill_now(covey_device device, void *to, uint8_t value, uint64_t bytes);

/* Reductions as a plain loop would do them, with none of the library's code. */
#pragma once

#include <covey/group.h>

/* `inputs` has one element of each rank, as its bits, and so is the result. */
uint64_t plain_reduce(covey_dtype dtype, covey_reduction reduction, const uint64_t *inputs,
                      size_t ranks);

/* Converting runs of elements on the CPU, with the results of rdma/gpu/cast_element.h. */
#pragma once

#include <covey/layout.h>

bool dtype_is_castable(covey_dtype dtype);

/* The types are castable and differ. The runs are contiguous, at any alignment. */
void elements_cast(covey_dtype to_dtype, uint8_t *to, covey_dtype from_dtype, const uint8_t *from,
                   size_t count);

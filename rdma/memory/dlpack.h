/* DLPack tensors as buffers. */
#pragma once

#include <covey/transport.h>

/* What covey_tensor_register() would register: `bytes` at `data`, with that layout. */
covey_status tensor_describe(const struct DLManagedTensor *managed, covey_layout *layout,
                             void **data, uint64_t *bytes);

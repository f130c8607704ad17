/* Host memory that holds patches (rdma/tensors/patch.h), for peers to read. */
#pragma once

#include "wire/weights.pb-c.h"

#include <covey/transport.h>

/* Makes `*buffer`, which may be NULL, at least `bytes` long. Its contents may be lost. */
covey_status patch_buffer_reserve(covey_transport *transport, uint64_t bytes,
                                  covey_buffer **buffer);
void patch_buffer_free(covey_buffer **buffer);

/* A patch inside a buffer. */
typedef struct {
    uint64_t base; /* the version that it applies to; 0 if there is no patch */
    uint64_t offset, bytes;
} patch_span;

typedef struct {
    Wire__Patch patch;
    Covey__Handle handle;
} patch_message;

/* Fills in `message` and points into it; NULL if there is no patch. */
Wire__Patch *patch_describe(const covey_buffer *buffer, patch_span span, patch_message *message);

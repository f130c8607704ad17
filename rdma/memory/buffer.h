/* Local buffers and their grants. */
#pragma once

#include "rdma/memory/export.h"

/* The buffer's registration with one backend. */
typedef struct {
    registration_reach reach, wanted;
    void *object;
    passing_refusal refusal; /* to go beyond `reach` */
} buffer_region;

struct covey_buffer {
    exportable base;
    covey_region memory;
    bool allocated;
    _Atomic bool disowned; /* by covey_buffer_disown(): its grants have no owner */
    bool grants_only;      /* under the lock */
    bool read_only;        /* its first or last page is not writable */
    uint64_t gpu_memory;   /* gpu_memory_id() when it was registered; 0 for other memory */
    covey_release_fn *release;
    void *release_arg;
    struct DLManagedTensor *tensor;
    void (*tensor_delete)(struct DLManagedTensor *tensor);
    buffer_region regions[MOST_BACKENDS];
    work_item opening, freeing;
    int opening_backend; /* the one that `opening` is posted for, or NO_BACKEND */
};

struct covey_grant {
    exportable base;
    covey_peer peer;
    span_set spans;
};

/* Without the lock. covey_buffer_register(), for a tensor if `tensor` is not NULL. */
covey_status buffer_register(covey_transport *transport, void *data, uint64_t bytes,
                             const covey_buffer_options *options, struct DLManagedTensor *tensor,
                             void (*tensor_delete)(struct DLManagedTensor *tensor),
                             covey_buffer **buffer);

/* What peers may do with the buffer's own handle. It changes at most once, from 0. */
static inline covey_access buffer_own_access(const covey_buffer *buffer)
{
    return buffer->grants_only ? 0 : buffer->base.handle.access;
}

/* COVEY_OK if the backend has registered it that far, or the refusal; else starts that: PENDING. */
covey_status region_ready(covey_buffer *buffer, int backend, registration_reach reach);

/* Clears cached errors, so that region_ready() tries those backends again. */
void regions_forget_refusals(covey_buffer *buffer);

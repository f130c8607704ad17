/* Local buffers and their grants. */
#pragma once

#include "rdma/memory/export.h"

typedef enum {
    REGION_UNTRIED,
    REGION_WANTED,
    REGION_TRIED,
} region_state;

/* The buffer's registration with one backend. */
typedef struct {
    region_state state;
    void *object;
    kept_error refusal;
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
    bool opening_due;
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

/* COVEY_OK if the backend has registered it, or the refusal; else starts that: COVEY_PENDING. */
covey_status region_ready(covey_buffer *buffer, int backend);

/*
 * Registers the buffer with the backend now, even after a refusal. On the setup thread. It drops
 * the lock, so the caller needs a hold on the buffer or an export of it.
 */
covey_status region_open_now(covey_buffer *buffer, int backend);

/* Clears cached errors, so that region_ready() tries those backends again. */
void regions_forget_refusals(covey_buffer *buffer);

/* Another process that owns buffers and does with them what the test asks. */
#pragma once

#include "tests/cuda/gpu.h"

#include <covey/transport.h>

#define PATIENCE COVEY_SECONDS(60)

/* Makes a transport that uses only `backend` (NULL: any), and connects it to the other end's. */
covey_transport *transport_meet(test_child *other, const char *backend);

typedef struct {
    test_memory memory; /* with no data if Covey allocated it */
    covey_buffer *buffer;
    uint8_t *data;
} test_buffer;

/* Zeroed. The test's own memory is registered from `offset` bytes into its allocation. */
test_buffer buffer_make(covey_transport *transport, memory_kind kind, covey_device device,
                        uint64_t offset, uint64_t bytes);
void buffer_free(test_buffer buffer);
covey_buffer *buffer_over(covey_transport *transport, void *data, uint64_t bytes);
covey_view view_of(covey_buffer *buffer, uint64_t offset, uint64_t bytes);

typedef struct {
    test_child child;
    covey_transport *transport; /* the test's own */
} test_owner;

/* `buffer` means something only in the owner. */
typedef struct {
    test_buffer buffer;
    covey_handle handle;
} owned_buffer;

test_owner owner_start(const char *backend);
void owner_finish(test_owner *owner);

/* Runs `function` in the owner, on a copy of `arg` that then comes back. */
typedef void owner_fn(covey_transport *transport, void *arg);
void owner_run(test_owner *owner, owner_fn *function, void *arg, size_t size);

/* As the functions of the same names, in the owner. */
owned_buffer owner_make(test_owner *owner, memory_kind kind, covey_device device, uint64_t offset,
                        uint64_t bytes);
void owner_free(test_owner *owner, owned_buffer owned);
void owner_assert_holds(test_owner *owner, const void *data, const uint8_t *expected,
                        uint64_t bytes);

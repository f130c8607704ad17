/*
 * Two or more processes with transports, for tests that must hold on every backend.
 *
 * TEST_BACKEND names the backend (default shm). TEST_LOCAL and TEST_REMOTE say what memory this
 * process and its far ends use: `host` (the default), `caller` (from malloc) or `gpu`.
 * TEST_LARGE is the size of a large transfer in MiB.
 */
#pragma once

#include "rdma/transfer/pin.h"
#include "rdma/transfer/snapshot.h"
#include "tests/support/support.h"

#include <covey/plan.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define PATIENCE COVEY_SECONDS(60)

typedef enum {
    MEMORY_HOST,
    MEMORY_CALLER,
    MEMORY_GPU,
} memory_kind;

/* One process's transport, and the kind of memory that its buffers are. */
typedef struct {
    covey_transport *transport;
    memory_kind memory;
} side;

const char *rig_backend(void);
memory_kind rig_memory(bool remote);
uint64_t rig_large(void);

/* Whether the owner can cut a silent peer off, rather than wait for it. */
bool rig_can_cut(void);

/* Whether transfers go through staging buffers. */
bool rig_is_staged(void);

/* Every side of a test has the same secret. Skips the test if the device is missing. */
side side_open(bool remote);
side side_open_with(bool remote, const char *backend);

/* Filled with the pattern of `seed`. */
covey_buffer *side_buffer(const side *owner, uint64_t bytes, covey_access access, uint8_t seed);

/* The pattern has no short period, so bytes at a wrong offset do not match. Seed 0 is zeros. */
void pattern_make(uint8_t *bytes, uint64_t count, uint8_t seed, uint64_t first);
void buffer_fill(covey_buffer *buffer, uint64_t offset, uint64_t bytes, uint8_t seed);
void buffer_store(covey_buffer *buffer, uint64_t offset, const void *bytes, uint64_t count);

/* A copy of the range, which the caller frees. */
uint8_t *buffer_load(covey_buffer *buffer, uint64_t offset, uint64_t bytes);

/* Whether the range holds the pattern of `seed` from its byte `first` on. */
bool buffer_holds(covey_buffer *buffer, uint64_t offset, uint64_t bytes, uint8_t seed,
                  uint64_t first);

covey_view view_of(covey_buffer *buffer, uint64_t offset, uint64_t bytes);
link_report link_to(covey_transport *transport, covey_peer peer);

/* Whether a transfer of this transport is in `state` now. */
bool transfer_is(covey_transport *transport, const char *state);

/* ---- A far end: another process, which does as it is told ---- */

typedef struct {
    test_child child;
    covey_peer id;
} far_end;

typedef void far_fn(side *there, test_child *parent, const void *arg);

far_end far_start(void);
far_end far_start_with(const char *backend);

/* Destroys its transport, and expects it to exit cleanly. */
void far_finish(far_end *other);

/* Starts `function` there with a copy of `arg`. It may talk over the child's socket. */
void far_run(far_end *other, far_fn *function, const void *arg, size_t size);

/* There: the buffer that far_buffer() made with this handle. */
covey_buffer *far_find(const covey_handle *handle);

covey_handle far_buffer(far_end *other, uint64_t bytes, covey_access access, uint8_t seed);
bool far_holds(far_end *other, const covey_handle *handle, uint64_t offset, uint64_t bytes,
               uint8_t seed, uint64_t first);

/* The whole buffer, which the caller frees. */
uint8_t *far_load(far_end *other, const covey_handle *handle);
covey_status far_drop(far_end *other, const covey_handle *handle);
covey_handle far_grant(far_end *other, const covey_handle *handle, covey_peer peer,
                       covey_span first, covey_span second, covey_access access);
covey_status far_revoke(far_end *other, const covey_handle *grant);

/* Writes the pattern of `seed` into `target` from there, with a notification unless `tag` is 0. */
covey_status far_write(far_end *other, const covey_handle *target, uint64_t offset, uint64_t bytes,
                       uint8_t seed, uint64_t tag);

/* ---- The usual fixture ---- */

extern side here;
extern far_end far;

void pair_start(void);
void pair_finish(void);

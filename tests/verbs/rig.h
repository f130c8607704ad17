/*
 * What the tests that need a device share. The linker's --wrap lets them watch calls, and stand in
 * for the two things that no test host has: a NIC with small limits, and a GPU beside a NIC.
 */
#pragma once

#include "tests/support/support.h"

#include <covey/backend.h>
#include <stdatomic.h>

#define MIB (UINT64_C(1) << 20)

/* These skip the test without a device, or outside scripts/with-softroce. */
void need_device(void);
void need_guest(void);

/* Runs a command that changes the guest's network. */
void network(const char *command);

/* The bytes that have reached the switch from rxe0. */
uint64_t bytes_to_rxe1(void);

/* What the kernel charges against this process's memlock limit. */
uint64_t pinned_bytes(void);

/* Page-aligned and zeroed; it lasts as long as the process. */
uint8_t *pages(uint64_t bytes);

/* Bytes that depend on `seed` and on their position. */
void pattern_fill(uint8_t *data, uint64_t bytes, uint64_t seed);
bool pattern_holds(const uint8_t *data, uint64_t bytes, uint64_t seed);

extern struct rig {
    _Atomic unsigned queues_made, lanes_failed, gpu_flushes;
    _Atomic unsigned registrations[2]; /* with each device, of more than a lane's own few pages */

    /* rxe0 is on NUMA node 0 and rxe1 on node 1. All memory is on `node` - 1; 0 says on none. */
    int node;

    /* While these are set, connecting a queue pair blocks; and so does registering this memory. */
    _Atomic bool connects_held;
    const void *_Atomic registration_held;
    _Atomic bool events_held; /* the event thread blocks, so only polling ends a batch */
    _Atomic unsigned calls_held;

    _Atomic bool short_of_memory; /* no NIC registers anything */
    bool rxe1_short_of_keys;      /* that one does not, and says ENOMEM too */
    bool rxe1_is_odd;             /* it claims to carry no message, as Azure's MANA does */

    uint64_t max_mr_size; /* if not 0, what every NIC claims */

    /* Memory that starts at refused[i] cannot be registered with device rxe<i>. */
    const void *refused[2];

    /* Memory that starts here is registered so that the NIC refuses peers' writes to it. */
    const void *unwritable;

    /* Host memory that passes for one allocation of GPU 0, and the ways to it that work. */
    uint8_t *gpu;
    uint64_t gpu_bytes;
    uint64_t gpu_chunk; /* if not 0, it is VMM memory, in chunks of this size */
    bool dmabuf, peermem, gpu_needs_flush;
} rig;

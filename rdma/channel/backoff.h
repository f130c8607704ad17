/*
 * Waiting for a word that a peer or a kernel writes, which wakes nobody: a short spin, then naps of
 * an eighth of the time waited so far, and of a millisecond at most.
 */
#pragma once

#include "base/thread.h"

/*
 * How many times COVEY_SPIN a wait for something small spins. It must outlast the other side's
 * shortest nap, timer slack included, or two ends that have once napped keep missing each other.
 */
#define SPINS_FOR_AN_ANSWER 4

/* Lets this process's own events end a nap. All zero is ready. */
typedef struct {
    _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
} doorbell;

void doorbell_ring(doorbell *bell);

/* For one thread at a time. Zero it and set `bell` and `spin`. */
typedef struct {
    doorbell *bell;
    covey_duration spin;
    int64_t since; /* 0 between waits */
    int64_t spin_until;
    uint32_t rings;        /* as they were before the caller's latest look */
    uint16_t skip, missed; /* waits left without a spin, and how many a failed spin costs */
} backoff;

/* Call it after each look that found nothing. Returns by `until`, or at once to look again. */
void backoff_pause(backoff *waiting, int64_t until);

/* Call it after a look that found something. */
void backoff_reset(backoff *waiting);

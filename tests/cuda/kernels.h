/* The one argument of each of the tests' own kernels. */
#pragma once

#include <stdint.h>

/* test_fill: after `delay` nanoseconds, and once `*gate` (if any) is not 0, sets every byte. */
typedef struct {
    uint8_t *data;
    uint64_t bytes;
    uint64_t delay;
    const volatile uint32_t *gate;
    uint8_t value;
} fill_job;

/* test_checksum: adds each byte, times its position from 1, to `*sum`. */
typedef struct {
    const uint8_t *data;
    uint64_t bytes;
    unsigned long long *sum;
} checksum_job;

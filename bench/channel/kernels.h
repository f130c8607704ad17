/* What the channel benchmarks' kernels are given, and what they give back. */
#pragma once

#include <covey/channel.h>

typedef struct {
    covey_device_channel *channel;
    uint64_t *words; /* a lent source */
    uint64_t count;  /* of puts, or of words to send */
    uint64_t first;  /* the first signal, or the first word */
    bool registered;

    covey_status status;
    uint64_t nanoseconds;
} channel_job;

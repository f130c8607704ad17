/* Monotonic time in nanoseconds. COVEY_FOREVER is the instant that never comes. */
#pragma once

#include <covey/status.h>
#include <limits.h>
#include <time.h>

static inline int64_t clock_read(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * COVEY_SECONDS(1) + now.tv_nsec;
}

static inline int64_t clock_now(void)
{
    return clock_read(CLOCK_MONOTONIC);
}

static inline int64_t clock_add(int64_t instant, covey_duration timeout)
{
    int64_t when;
    return __builtin_add_overflow(instant, timeout, &when) ? COVEY_FOREVER : when;
}

static inline int64_t clock_after(covey_duration timeout)
{
    return timeout == COVEY_FOREVER ? COVEY_FOREVER : clock_add(clock_now(), timeout);
}

static inline struct timespec clock_timespec(int64_t when)
{
    return (struct timespec){when / COVEY_SECONDS(1), when % COVEY_SECONDS(1)};
}

static inline double clock_seconds(covey_duration duration)
{
    return (double)duration / 1e9;
}

/* The time left until an instant, as poll() takes it. */
static inline int poll_timeout(int64_t until)
{
    if (until == COVEY_FOREVER)
        return -1;
    int64_t left = (until - clock_now() + COVEY_MILLISECONDS(1) - 1) / COVEY_MILLISECONDS(1);
    return left < 0 ? 0 : left > INT_MAX ? INT_MAX : (int)left;
}

/* Failing with a cause, for the library's own code. */
#pragma once

#include <covey/status.h>

#define ERROR_MESSAGE_BYTES 4096

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ALWAYS_INLINE inline __attribute__((always_inline))

/* Returns its status where analysers can see it, which keeps them off impossible paths. */
#define fail(status, ...) ((void)covey_fail((status), __VA_ARGS__), (covey_status)(status))

/* Fails with "<text>: <errno in words>", and the remedy where the error has one. */
#define fail_errno(error, ...) status_never_ok(status_from_errno((error), __VA_ARGS__))
#define fail_no_memory() fail(COVEY_NO_MEMORY, "out of memory")

covey_status status_from_errno(int error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

static inline covey_status status_never_ok(covey_status status)
{
    return status == COVEY_OK ? COVEY_FAILED : status;
}

/* The status that this thread's message was set for. */
extern _Thread_local covey_status error_status;

/* Forgets this thread's message, so that a bare status is not explained by an older failure. */
static inline void error_clear(void)
{
    error_status = COVEY_OK;
}

/* This thread's message if it was set for `status`; otherwise the status in words. */
const char *error_for(covey_status status);

/* Copies a caller's size-prefixed struct, which may be NULL, older or newer, into ours. */
covey_status options_copy(const void *given, size_t size, void *options);

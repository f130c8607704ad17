/* Where the library's own warnings and notes go. */
#ifndef COVEY_LOG_H
#define COVEY_LOG_H

#include <covey/status.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t covey_log_level;

enum {
    COVEY_LOG_ERROR = 0,
    COVEY_LOG_WARNING = 1,
    COVEY_LOG_INFO = 2,
    COVEY_LOG_DEBUG = 3,
};

/** Receives one message, lent for the call. Runs on any thread; must not block or call Covey. */
typedef void covey_log_fn(void *arg, covey_log_level level, const char *message);

/**
 * Sends the process's log to `callback`, or back to stderr if it is NULL. COVEY_LOG sets the level.
 * While stderr is full, lines that Covey's own threads would wait for are dropped and counted.
 * On return the old callback is no longer running. Any thread.
 */
COVEY_API void covey_log_set(covey_log_fn *callback, void *arg);

#ifdef __cplusplus
}
#endif
#endif

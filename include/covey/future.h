/*
 * The one future type, for calls, spawns, transfers and drops.
 *
 * A function that returns a future never returns NULL: if the work cannot start, the future has
 * already failed. The caller owns it and must release it. A future ends exactly once, whether or
 * not anybody waits. Every function here may be called from any thread unless it says otherwise.
 */
#ifndef COVEY_FUTURE_H
#define COVEY_FUTURE_H

#include <covey/status.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct covey_future covey_future;

/**
 * Blocks until the future ends and returns its status, with covey_error() set on failure. A pool
 * worker may not block: there an unfinished future gives COVEY_INVALID; use covey_then().
 *
 * In a dedicated handler, once covey_cancelled() is true, this cancels the future. It still returns
 * only when that has ended, so a transfer has let go of its memory. A drop, revoke, close, stop or
 * kill is left to finish, and so is whatever a cleanup waits for.
 */
COVEY_API covey_status covey_wait(covey_future *future);

/**
 * As covey_wait(), but returns COVEY_PENDING after `at_most`; the work goes on. 0 only looks. It
 * never cancels the future, so with COVEY_FOREVER it suits work that must outlast a cancelled call.
 */
COVEY_API covey_status covey_wait_for(covey_future *future, covey_duration at_most);

/** covey_wait() and covey_future_release() in one. */
COVEY_API covey_status covey_finish(covey_future *future);

/**
 * How many results the future has: one for each rank of a mesh call, peer of a plan or member of a
 * join, and otherwise 1, as also for one of those that was refused whole.
 */
COVEY_API size_t covey_future_count(const covey_future *future);

/** One result's status, with covey_error() set on failure; COVEY_PENDING until it is known. */
COVEY_API covey_status covey_future_result(covey_future *future, size_t index);

/** Asks the work to end early. The future still ends once, with COVEY_CANCELLED if this won. */
COVEY_API void covey_future_cancel(covey_future *future);

/** Takes another reference, which needs its own release. Returns `future`. */
COVEY_API covey_future *covey_future_retain(covey_future *future);

/** Gives up a reference without blocking. The work is not cancelled. Accepts NULL. */
COVEY_API void covey_future_release(covey_future *future);

/**
 * A future that ends when all of `futures` have, and fails as the first of them to fail did.
 * Cancelling it cancels them. The caller keeps its own references.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_future_join(covey_future *const *futures,
                                                         size_t count);

/**
 * Makes a mesh's future or a join end at its first failed result, with that failure: the rest is
 * cancelled, and results that have come stay readable. A join passes this on to its members, and
 * still waits for those that it cancels, so their memory is free when it ends. Any other future is
 * left as it is, a plan's run included. Returns `future`, and takes no reference.
 */
COVEY_API covey_future *covey_future_fail_fast(covey_future *future);

/** Runs on the thread that ends the future. It must be brief, and must not wait on a future. */
typedef void covey_waker_fn(void *arg);

/**
 * Calls `waker` exactly once when the future has ended (at once if it has), even if the future is
 * released first. On failure it is never called.
 */
COVEY_API covey_status covey_future_watch(covey_future *future, covey_waker_fn *waker, void *arg);

/** A new descriptor that becomes readable when the future ends. The caller closes it. */
COVEY_API covey_status covey_future_fd(covey_future *future, int *fd);

static inline void covey_future_cleanup(covey_future **future)
{
    covey_future_release(*future);
}

/** Releases a `covey_future *` variable when it goes out of scope. */
#define COVEY_AUTO __attribute__((cleanup(covey_future_cleanup)))

#ifdef __cplusplus
}
#endif
#endif

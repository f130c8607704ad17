/* The producer's side of a future. An operation embeds one and describes itself with a kind. */
#pragma once

#include "base/loop.h"

#include <covey/future.h>

struct reply_slot;

typedef struct future_kind {
    /* Frees the operation when the last reference has gone. */
    void (*destroy)(covey_future *future);

    /* The rest may be NULL. Starts an early end; may race with the real one, and may repeat. */
    void (*cancel)(covey_future *future);

    /* For future_interrupt(), where that is not simply `cancel`. */
    void (*interrupt)(covey_future *future);

    /* For covey_future_fail_fast(); may repeat, and may race with the end. */
    void (*fail_fast)(covey_future *future);

    /* Lets a thread about to sleep on the future do the work, or poll for it, up to `until`. */
    void (*assist)(covey_future *future, int64_t until);

    /* For several results: how many, and one's status with covey_error() set. */
    size_t (*count)(const covey_future *future);
    covey_status (*result)(covey_future *future, size_t index);
    /* For calls, both or neither: a result's reply (see actor/call.h), and covey_future_rank(). */
    covey_status (*reply)(covey_future *future, size_t index, struct reply_slot **reply);
    size_t (*rank)(const covey_future *future);

    /* The operation keeps the loop's memory in some other way, so the future need not. */
    bool borrows_loop;
} future_kind;

/* Fires once, on the thread that ends the future and outside its lock. */
typedef struct future_watcher {
    struct future_watcher *next;
    void (*fire)(struct future_watcher *watcher, covey_future *future);
} future_watcher;

struct covey_future {
    const future_kind *kind;
    _Atomic covey_status status; /* COVEY_PENDING until the end; its store publishes the rest */
    _Atomic uint32_t references;
    small_lock lock;
    bool immortal;
    bool uninterruptible; /* only its real end says that memory is free, as with a stop's */
    char *message;
    future_watcher *watchers;
    struct future_sleeper *sleepers;
    event_loop *loop;
};

/*
 * Starts with two references: the caller's and the operation's own, which it releases after
 * future_end(). A thread that waits runs `loop` meanwhile, if it is not NULL.
 */
void future_init(covey_future *future, const future_kind *kind, event_loop *loop);

/* A static future that has already ended, and is never destroyed. */
#define FUTURE_IMMORTAL(kind_, status_)                                                            \
    {                                                                                              \
        .kind = (kind_), .status = (status_), .immortal = true                                     \
    }

/* A bare future, with the same two references; NULL if memory has run out. */
covey_future *future_create(event_loop *loop);

/* Ends the future and copies `message` (NULL: the status's name). False if it had ended. */
bool future_end(covey_future *future, covey_status status, const char *message);

/* Ends it with `status` and this thread's message, and releases the operation's reference. */
void future_settle(covey_future *future, covey_status status);

/* A future that has ended with `status` and this thread's message. Never NULL. */
covey_future *future_ended(covey_status status);

/* COVEY_PENDING, or how it ended. Unlike covey_wait_for(), it leaves covey_error() alone. */
static inline covey_status future_status(const covey_future *future)
{
    return atomic_load_explicit(&future->status, memory_order_acquire);
}

/* Of a future that has ended. Valid for as long as the future lives. */
const char *future_message(const covey_future *future);

/* Fires the watcher at once if the future has ended. */
void future_watch(covey_future *future, future_watcher *watcher);

/* Cancels it for a waiter that has lost interest, rather than on the program's own word. */
void future_interrupt(covey_future *future);

#define WAIT_ALARMS 2

/*
 * If set, it names the futures whose end interrupts this thread's covey_wait(), and returns how
 * many. The wait then interrupts its own future, and goes on until that has ended.
 */
extern _Thread_local size_t (*thread_wait_alarms)(covey_future *alarms[WAIT_ALARMS]);

/* Waits for the end, even on a pool worker. Not on the loop. */
void future_sleep(covey_future *future);

/* As covey_future_join(), but takes over the caller's references to the futures. */
covey_future *join_and_release(covey_future *const *futures, size_t count);

/* Member `index` of a join, borrowed; NULL if `future` is no join or has no such member. */
covey_future *join_member(const covey_future *future, size_t index);

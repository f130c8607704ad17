/*
 * An event loop that is run by whichever thread would otherwise sleep.
 *
 * One thread at a time is the *owner*: it runs libevent, the timers and the posted tasks. "On the
 * loop" means being the owner. A thread that waits in loop_wait() becomes the owner if it can, so
 * it reads the event that it waits for itself. The loop's *fallback thread* takes over when there
 * has been no owner for a millisecond or two. Code on the loop must not block, run user code, call
 * CUDA or copy in bulk.
 */
#pragma once

#include "base/heap.h"
#include "base/list.h"
#include "base/thread.h"

struct event_base;

typedef struct event_loop event_loop;

covey_status loop_create(const char *name, event_loop **loop);

/* Ends the fallback thread, and lets nobody own the loop again. Not on the loop. */
void loop_stop(event_loop *loop);

/* After the stop: runs the tasks that are left, on this thread. */
void loop_drain(event_loop *loop);

/* A reference keeps the memory, and so the libevent base, valid. The creator holds the first. */
event_loop *loop_retain(event_loop *loop);
void loop_release(event_loop *loop);

/* Its events may be added and activated from any thread. Its own timeouts are coarse (4 ms). */
struct event_base *loop_base(event_loop *loop);

/* Whether this thread is the owner. */
bool loop_is_current(const event_loop *loop);

bool loop_has_stopped(const event_loop *loop);

/*
 * Whether this process is a forked child of the one that made the loop; false for NULL. It then has
 * none of the threads, and shares the epoll set and timers with its parent. So whatever frees or
 * awaits an object of that loop must return at once.
 */
bool loop_is_inherited(const event_loop *loop);

/* After loop_stop() nothing else runs, so the thread that tears down may touch the loop's state. */
#define assert_on_loop(loop) assert(loop_is_current(loop) || loop_has_stopped(loop))

/* Work for the loop, run once for each post, in order. It may be posted again once it starts. */
typedef struct loop_task {
    struct loop_task *next;
    void (*run)(struct loop_task *task);
} loop_task;

void loop_post(event_loop *loop, loop_task *task);

/* Runs `run` on the loop and waits for it; directly if this thread is on it, or it has stopped. */
void loop_call(event_loop *loop, void (*run)(void *arg), void *arg);

/*
 * On the loop: names the reader of the socket that had data last. A spinning owner calls it
 * directly between polls, which gets the next message one system call sooner. NULL says that the
 * last data came through shared memory.
 */
void loop_favour(event_loop *loop, loop_task *reader);

/* On the loop: undoes loop_favour(), before `reader` is freed. */
void loop_disfavour(event_loop *loop, const loop_task *reader);

/*
 * A word that another process changes. The loop polls it, with no system call, until it is about to
 * sleep or the word has been still for a while. Then it sets `*wants_bell` and stops. The other
 * process, finding that set after a change, clears it and *rings a bell*: it writes to a socket,
 * whose reader starts the poll again. Zero this, and set the first five fields.
 */
typedef struct loop_poll {
    const _Atomic uint64_t *word;
    uint64_t seen; /* `changed` is called for as long as the word differs from this */
    _Atomic uint32_t *wants_bell;
    const uint8_t *expected; /* what `changed` will read, to be fetched meanwhile; or NULL */
    void (*changed)(struct loop_poll *poll);

    list_node node; /* `next` is NULL while it is stopped */
    bool active;
} loop_poll;

/* On the loop. Either may be repeated. */
void loop_poll_start(event_loop *loop, loop_poll *poll);
void loop_poll_stop(event_loop *loop, loop_poll *poll);

/* A precise one-shot timer. Zero it and set `fire`, which runs on the loop. */
typedef struct loop_timer {
    heap_node node;
    void (*fire)(struct loop_timer *timer);
    _Atomic unsigned shard_plus_one; /* of the thread that first started it; see shard.h */
} loop_timer;

/* Starts the timer, or moves it if it is running, to the instant `when`. Any thread. */
void loop_timer_start(event_loop *loop, loop_timer *timer, int64_t when);

/* True if the timer was running and now will not fire; false if it is idle, or firing. */
bool loop_timer_stop(event_loop *loop, loop_timer *timer);

/* One thread's sleep. Zero it, set `loop` (or leave it NULL), and give it to the waker. */
typedef struct loop_waiter {
    _Atomic uint32_t state;
    event_loop *loop;
    bool urgent;   /* waits for one reply, rather than for any work */
    bool is_owner; /* it has been handed the loop */
    int64_t since;
    list_node standby;
} loop_waiter;

/* Sleeps, running the loop if it can, until loop_wake() (true) or the instant `until`. */
bool loop_wait(loop_waiter *waiter, int64_t until);

/* If the loop has no owner, has the fallback thread take it now. Not on the loop. */
void loop_summon_fallback(event_loop *loop);

/* Ends the current or next loop_wait(). The waiter must outlive this call. Any thread. */
void loop_wake(loop_waiter *waiter);

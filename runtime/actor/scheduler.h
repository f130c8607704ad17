/* The work-stealing pool on which handlers run. */
#pragma once

#include "actor/slots.h"
#include "base/loop.h"

typedef struct scheduler scheduler;

typedef struct {
    small_lock lock;
    _Atomic size_t count;
    list_node ready; /* woken actors: first in, first out */
    list_node fresh; /* new ones: newest first, which keeps a tree of spawns narrow */
} run_queue;

typedef struct {
    _Alignas(64) covey_ctx *_Atomic next; /* runs next here, unless it is rescued */
    _Atomic uint32_t picks;
    bool searching; /* in loop_wait(), where it may be the one that delivers a message */
    scheduler *pool;
    covey_runtime *runtime;
    slot_cache slots;

    _Alignas(64) run_queue queue;
    loop_waiter waiter;
    list_node idle; /* under the pool's lock; empty while it works */
    _Atomic uint32_t picks_seen;
    pthread_t thread;
} worker;

struct scheduler {
    event_loop *loop;
    worker *workers;
    unsigned capacity;
    _Atomic unsigned started;
    _Atomic unsigned spare;  /* idle, or not yet started */
    worker *_Atomic watcher; /* the idle worker that looks for actors stuck behind long handlers */
    _Atomic bool stopping;

    _Alignas(64) small_lock lock;
    list_node idle; /* the most recent last */
    _Atomic int64_t last_rescue;

    _Alignas(64) run_queue shared; /* for threads outside the pool */

    sigset_t signal_mask; /* the program's, for every thread that runs handlers */
};

extern _Thread_local worker *current_worker;

covey_status scheduler_start(scheduler *pool, event_loop *loop, unsigned capacity);

/* Once no actor is left. */
void scheduler_stop(scheduler *pool);

void scheduler_wake_any(covey_ctx *actor);

/* Hands over an actor that the caller has just made scheduled. The usual case is here. */
static inline void scheduler_wake(covey_ctx *actor)
{
    worker *self = current_worker;
    if (LIKELY(self && self->runtime == actor->runtime && !actor->executor && !self->searching &&
               !atomic_load_explicit(&self->next, memory_order_relaxed) &&
               atomic_load_explicit(&self->pool->watcher, memory_order_relaxed)))
        atomic_store_explicit(&self->next, actor, memory_order_release); /* to next_take() */
    else
        scheduler_wake_any(actor);
}

/* The same for an actor's first run. */
void scheduler_admit(covey_ctx *actor);

/* If `actor` is to run next on this worker, lets any worker have it. */
void scheduler_share(covey_ctx *actor);

/* Whether anything waits for the calling thread, if it is a worker. */
bool scheduler_has_work(void);

static inline worker *scheduler_worker(const scheduler *pool)
{
    worker *self = current_worker;
    return self && self->pool == pool ? self : NULL;
}

/* The calling worker's cache of free slots; NULL on any other thread. */
static inline slot_cache *scheduler_slot_cache(const scheduler *pool)
{
    worker *self = scheduler_worker(pool);
    return self ? &self->slots : NULL;
}

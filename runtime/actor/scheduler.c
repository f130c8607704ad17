/*
 * No wake is lost: queue_push() raises a queue's `count` and then reads `spare`, and worker_rest()
 * raises `spare` and then reads every `count`. So one of the two sees the other.
 *
 * An actor that a handler wakes goes in its worker's `next` slot, where no other worker looks for
 * work. A long handler would hold it up. So while any worker is busy, one idle worker is the
 * *watcher*: it wakes each tick, and *rescues* such an actor from a worker that has not picked
 * another since the last tick. Busy workers do the same between actors.
 */
#include "actor/scheduler.h"

#include "actor/dispatch.h"
#include "actor/runtime.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/signal_stack.h"

#include <string.h>

#define WATCH_TICK COVEY_MILLISECONDS(1)
#define FAIR_EVERY 64     /* picks between looks at the queues, which `next` would starve */
#define OLDEST_EVERY 1024 /* picks between runs of the oldest new actor */
#define MOST_STOLEN 32

_Thread_local worker *current_worker;

static void queue_init(run_queue *queue)
{
    list_init(&queue->ready);
    list_init(&queue->fresh);
}

static covey_ctx *actor_of(list_node *node)
{
    return node ? CONTAINER_OF(node, covey_ctx, queued) : NULL;
}

static covey_ctx *queue_pop(run_queue *queue, bool oldest_fresh)
{
    if (!atomic_load_explicit(&queue->count, memory_order_relaxed))
        return NULL;
    lock_take(&queue->lock);
    list_node *node = oldest_fresh ? list_shift(&queue->fresh) : NULL;
    if (!node)
        node = list_shift(&queue->ready);
    if (!node && !list_empty(&queue->fresh)) {
        node = queue->fresh.previous;
        list_remove(node);
    }
    if (node)
        atomic_store_explicit(&queue->count, queue->count - 1, memory_order_relaxed);
    lock_drop(&queue->lock);
    return actor_of(node);
}

static void *worker_run(void *arg);

static covey_status worker_start(scheduler *pool)
{
    assert_locked(&pool->lock);
    worker *made = &pool->workers[pool->started];
    COVEY_TRY(thread_start("covey-worker", worker_run, made, &made->thread));
    pool->started++;
    pool->spare--;
    return COVEY_OK;
}

static void idle_leave(scheduler *pool, worker *sleeper)
{
    assert_locked(&pool->lock);
    list_remove(&sleeper->idle);
    pool->spare--;
}

/* Puts one more worker to work, other than the watcher if it can. */
static void pool_rouse(scheduler *pool)
{
    worker *sleeper = NULL;
    lock_take(&pool->lock);
    if (!list_empty(&pool->idle)) {
        sleeper = CONTAINER_OF(pool->idle.previous, worker, idle);
        if (sleeper == pool->watcher)
            sleeper = CONTAINER_OF(pool->idle.next, worker, idle);
        idle_leave(pool, sleeper);
    } else if (pool->spare && !pool->stopping && worker_start(pool) != COVEY_OK) {
        log_write(COVEY_LOG_WARNING, "%s; going on with %u workers", covey_error(), pool->started);
        pool->spare = 0;
    }
    lock_drop(&pool->lock);
    if (sleeper)
        loop_wake(&sleeper->waiter);
}

static void queue_push(scheduler *pool, run_queue *queue, covey_ctx *actor, bool fresh)
{
    lock_take(&queue->lock);
    list_append(fresh ? &queue->fresh : &queue->ready, &actor->queued);
    atomic_fetch_add(&queue->count, 1);
    lock_drop(&queue->lock);
    if (atomic_load(&pool->spare))
        pool_rouse(pool);
}

static covey_ctx *next_take(worker *from)
{
    if (!atomic_load_explicit(&from->next, memory_order_relaxed))
        return NULL;
    return atomic_exchange_explicit(&from->next, NULL, memory_order_acquire);
}

void scheduler_wake_any(covey_ctx *actor)
{
    if (UNLIKELY(actor->executor)) {
        actor->executor->schedule(actor->executor, actor);
        return;
    }
    scheduler *pool = &actor->runtime->pool;
    worker *self = scheduler_worker(pool);
    if (UNLIKELY(!self)) {
        queue_push(pool, &pool->shared, actor, false);
        return;
    }
    covey_ctx *displaced = next_take(self);
    atomic_store_explicit(&self->next, actor, memory_order_release); /* to next_take() */
    if (UNLIKELY(self->searching)) {
        self->searching = false;
        loop_wake(&self->waiter);
        lock_take(&pool->lock);
        if (!list_empty(&self->idle))
            idle_leave(pool, self);
        lock_drop(&pool->lock);
    } else if (displaced) {
        queue_push(pool, &self->queue, displaced, false);
    } else if (UNLIKELY(!atomic_load_explicit(&pool->watcher, memory_order_relaxed)) &&
               atomic_load_explicit(&pool->spare, memory_order_relaxed)) {
        pool_rouse(pool);
    }
}

void scheduler_admit(covey_ctx *actor)
{
    worker *self = scheduler_worker(&actor->runtime->pool);
    if (self && !actor->executor && !self->searching)
        queue_push(self->pool, &self->queue, actor, true);
    else
        scheduler_wake(actor);
}

void scheduler_share(covey_ctx *actor)
{
    worker *self = current_worker;
    if (atomic_load_explicit(&self->next, memory_order_relaxed) == actor &&
        !loop_is_current(self->pool->loop) && next_take(self))
        queue_push(self->pool, &self->queue, actor, false);
}

bool scheduler_has_work(void)
{
    worker *self = current_worker;
    return self && (self->next || self->queue.count || self->pool->shared.count);
}

/*
 * Takes the oldest new actor, which likely has the most to spawn, or else half of the woken ones.
 */
static covey_ctx *steal_from(worker *self, run_queue *victim)
{
    if (!atomic_load_explicit(&victim->count, memory_order_relaxed))
        return NULL;
    list_node stolen;
    list_init(&stolen);
    size_t extra = 0;
    lock_take(&victim->lock);
    list_node *first = list_shift(&victim->fresh);
    if (!first && (first = list_shift(&victim->ready))) {
        for (; extra < MOST_STOLEN && 2 * (extra + 1) < victim->count; extra++)
            list_append(&stolen, list_shift(&victim->ready));
    }
    atomic_store_explicit(&victim->count, victim->count - extra - !!first, memory_order_relaxed);
    lock_drop(&victim->lock);
    if (extra) {
        lock_take(&self->queue.lock);
        list_splice(&self->queue.ready, &stolen);
        atomic_fetch_add(&self->queue.count, extra);
        lock_drop(&self->queue.lock);
        if (atomic_load(&self->pool->spare))
            pool_rouse(self->pool);
    }
    return actor_of(first);
}

/* At most once a tick: takes `next` from a worker that has picked nothing since the last tick. */
static covey_ctx *rescue(scheduler *pool)
{
    int64_t now = clock_now(),
            last = atomic_load_explicit(&pool->last_rescue, memory_order_relaxed);
    if (now - last < WATCH_TICK || !atomic_compare_exchange_strong(&pool->last_rescue, &last, now))
        return NULL;
    covey_ctx *stuck = NULL;
    for (unsigned i = 0; i < pool->started; i++) {
        worker *other = &pool->workers[i];
        uint32_t picks = atomic_load_explicit(&other->picks, memory_order_relaxed);
        if (atomic_exchange(&other->picks_seen, picks) == picks && !stuck)
            stuck = next_take(other);
    }
    return stuck;
}

static covey_ctx *pick(worker *self)
{
    scheduler *pool = self->pool;
    uint32_t picks = atomic_load_explicit(&self->picks, memory_order_relaxed) + 1;
    atomic_store_explicit(&self->picks, picks, memory_order_relaxed);
    covey_ctx *actor = NULL;
    if (UNLIKELY(picks % FAIR_EVERY == 1))
        actor = rescue(pool);
    else if (UNLIKELY(picks % (FAIR_EVERY / 2) == 0))
        actor =
            queue_pop(picks % FAIR_EVERY ? &pool->shared : &self->queue, picks % OLDEST_EVERY == 0);
    if (LIKELY(!actor) && LIKELY(actor = next_take(self)))
        return actor;
    if (!actor)
        actor = queue_pop(&self->queue, false);
    if (!actor)
        actor = steal_from(self, &pool->shared);
    unsigned count = pool->started;
    for (unsigned i = 0; !actor && i < count; i++)
        actor = steal_from(self, &pool->workers[(picks + i) % count].queue);
    return actor;
}

static bool pool_has_queued(scheduler *pool)
{
    for (unsigned i = 0; i < pool->started; i++) {
        if (atomic_load(&pool->workers[i].queue.count))
            return true;
    }
    return atomic_load(&pool->shared.count);
}

static bool others_are_busy(scheduler *pool)
{
    assert_locked(&pool->lock);
    return pool->spare < pool->capacity;
}

/* Sleeps until there may be work. Returns an actor if it rescued one. */
static covey_ctx *worker_rest(worker *self)
{
    scheduler *pool = self->pool;
    covey_ctx *rescued = NULL;
    lock_take(&pool->lock);
    list_append(&pool->idle, &self->idle);
    pool->spare++;
    for (bool woken = false; !woken && !rescued && !list_empty(&self->idle) && !pool->stopping;) {
        bool watches = others_are_busy(pool) && (!pool->watcher || pool->watcher == self);
        if (watches || pool->watcher == self)
            pool->watcher = watches ? self : NULL;
        lock_drop(&pool->lock);
        self->searching = true;
        woken = pool_has_queued(pool) ||
                loop_wait(&self->waiter, watches ? clock_after(WATCH_TICK) : COVEY_FOREVER);
        self->searching = false;
        if (watches)
            rescued = rescue(pool);
        lock_take(&pool->lock);
    }
    if (!list_empty(&self->idle))
        idle_leave(pool, self);
    bool relieved = pool->watcher == self && pool->spare && pool->spare + 1 < pool->capacity;
    if (pool->watcher == self)
        pool->watcher = NULL;
    lock_drop(&pool->lock);
    if (relieved)
        pool_rouse(pool);
    return rescued;
}

static void *worker_run(void *arg)
{
    WITH_SIGNAL_STACK(); /* so that a handler's stack overflow can be reported */
    worker *self = current_worker = arg;
    scheduler *pool = self->pool;
    thread_must_not_block = true;
    thread_mask_adopt(&pool->signal_mask);
    for (;;) {
        covey_ctx *actor = pick(self);
        if (UNLIKELY(!actor)) {
            if (pool->stopping)
                return NULL;
            actor = worker_rest(self);
        }
        while (actor && UNLIKELY(actor_run(actor) == RUN_AGAIN)) {
            covey_ctx *stuck = rescue(pool);
            if (!stuck && !scheduler_has_work())
                continue;
            queue_push(pool, &self->queue, actor, false);
            actor = stuck ? stuck : queue_pop(&pool->shared, false);
        }
    }
}

covey_status scheduler_start(scheduler *pool, event_loop *loop, unsigned capacity)
{
    pool->workers = aligned_alloc(_Alignof(worker), capacity * sizeof(worker));
    if (!pool->workers)
        return fail_no_memory();
    memset(pool->workers, 0, capacity * sizeof(worker));
    pool->loop = loop;
    thread_mask_save(&pool->signal_mask);
    pool->spare = pool->capacity = capacity;
    list_init(&pool->idle);
    queue_init(&pool->shared);
    for (unsigned i = 0; i < capacity; i++) {
        worker *each = &pool->workers[i];
        each->pool = pool;
        each->runtime = CONTAINER_OF(pool, covey_runtime, pool);
        each->waiter.loop = loop;
        list_init(&each->idle);
        queue_init(&each->queue);
    }
    lock_take(&pool->lock);
    covey_status status = worker_start(pool);
    lock_drop(&pool->lock);
    return status;
}

void scheduler_stop(scheduler *pool)
{
    lock_take(&pool->lock);
    pool->stopping = true;
    lock_drop(&pool->lock);
    for (unsigned i = 0; i < pool->started; i++)
        loop_wake(&pool->workers[i].waiter);
    for (unsigned i = 0; i < pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
}

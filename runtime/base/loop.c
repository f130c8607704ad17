/* The loop's tasks and timers, and its own life. */
#include "base/clock.h"
#include "base/clofork.h"
#include "base/loop_owner.h"
#include "base/status.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/thread.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

struct event_base *loop_base(event_loop *loop)
{
    return loop->base;
}

bool loop_has_stopped(const event_loop *loop)
{
    return atomic_load(&loop->stopped);
}

bool loop_is_inherited(const event_loop *loop)
{
    return loop && loop->generation != fork_generation();
}

static void on_poke(evutil_socket_t fd, short what, void *arg)
{
    (void)what, (void)arg;
    eventfd_t count;
    (void)eventfd_read(fd, &count);
}

/* ---- Tasks and timers ---- */

void loop_post(event_loop *loop, loop_task *task)
{
    task->next = atomic_load_explicit(&loop->tasks, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(&loop->tasks, &task->next, task)) {
    }
    if (!loop_is_current(loop))
        loop_poke_if_blocked(loop);
}

bool loop_tasks_run_once(event_loop *loop)
{
    if (!atomic_load_explicit(&loop->tasks, memory_order_relaxed))
        return false;
    loop_task *newest = atomic_exchange_explicit(&loop->tasks, NULL, memory_order_acquire);
    loop_task *oldest = NULL;
    for (loop_task *next; newest; newest = next) {
        next = newest->next;
        newest->next = oldest;
        oldest = newest;
    }
    for (loop_task *next; oldest; oldest = next) {
        next = oldest->next;
        oldest->run(oldest);
    }
    return true;
}

typedef struct {
    loop_task task;
    void (*run)(void *arg);
    void *arg;
    small_lock lock; /* held across the wake, so that the caller's stack outlives it */
    loop_waiter waiter;
} blocking_call;

static void blocking_call_run(loop_task *task)
{
    blocking_call *call = CONTAINER_OF(task, blocking_call, task);
    call->run(call->arg);
    lock_take(&call->lock);
    loop_wake(&call->waiter);
    lock_drop(&call->lock);
}

void loop_call(event_loop *loop, void (*run)(void *arg), void *arg)
{
    if (loop_is_current(loop) || loop_has_stopped(loop)) {
        run(arg);
        return;
    }
    blocking_call call = {.task.run = blocking_call_run, .run = run, .arg = arg};
    call.waiter = (loop_waiter){.loop = loop, .urgent = true};
    loop_post(loop, &call.task);
    (void)loop_wait(&call.waiter, COVEY_FOREVER);
    lock_take(&call.lock);
    lock_drop(&call.lock);
}

void timerfd_set(int fd, int64_t when)
{
    struct itimerspec once = {.it_value = clock_timespec(when > 0 ? when : 1)};
    (void)timerfd_settime(fd, TFD_TIMER_ABSTIME, &once, NULL);
}

static void timers_arm(event_loop *loop, int64_t when)
{
    if (when >= loop->armed_for)
        return;
    lock_take(&loop->lock);
    if (when < loop->armed_for) {
        loop->armed_for = when;
        timerfd_set(loop->timer_fd, when);
    }
    lock_drop(&loop->lock);
}

void loop_timer_start(event_loop *loop, loop_timer *timer, int64_t when)
{
    unsigned none = 0;
    if (!timer->shard_plus_one)
        (void)atomic_compare_exchange_strong(&timer->shard_plus_one, &none, thread_shard() + 1);
    timer_shard *shard = &loop->timers[timer->shard_plus_one - 1];
    lock_take(&shard->lock);
    (void)heap_remove(&shard->top, &timer->node);
    timer->node.key = when;
    heap_add(&shard->top, &timer->node);
    lock_drop(&shard->lock);
    timers_arm(loop, when);
}

bool loop_timer_stop(event_loop *loop, loop_timer *timer)
{
    if (!timer->shard_plus_one)
        return false;
    timer_shard *shard = &loop->timers[timer->shard_plus_one - 1];
    lock_take(&shard->lock);
    bool stopped = heap_remove(&shard->top, &timer->node);
    lock_drop(&shard->lock);
    return stopped;
}

/* The shard with the first timer, when that is due, and when the first of any other shard is. */
typedef struct {
    timer_shard *shard;
    int64_t when, others;
} first_timer;

static first_timer timers_scan(event_loop *loop)
{
    first_timer first = {NULL, COVEY_FOREVER, COVEY_FOREVER};
    for (timer_shard *shard = loop->timers; shard < loop->timers + shards_used(); shard++) {
        lock_take(&shard->lock);
        int64_t when = shard->top ? shard->top->key : COVEY_FOREVER;
        lock_drop(&shard->lock);
        if (when < first.when)
            first = (first_timer){shard, when, first.when};
        else if (when < first.others)
            first.others = when;
    }
    return first;
}

static void timers_fire(timer_shard *shard, int64_t until)
{
    lock_take(&shard->lock);
    while (shard->top && shard->top->key <= until) {
        loop_timer *timer = CONTAINER_OF(shard->top, loop_timer, node);
        (void)heap_remove(&shard->top, &timer->node);
        lock_drop(&shard->lock);
        timer->fire(timer);
        lock_take(&shard->lock);
    }
    lock_drop(&shard->lock);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    event_loop *loop = arg;
    on_poke(fd, what, NULL);
    int64_t now = clock_now();
    for (first_timer first; (first = timers_scan(loop)).shard && first.when <= now;)
        timers_fire(first.shard, first.others < now ? first.others : now);
    /*
     * loop_timer_start() adds its timer and then reads `armed_for`; this does the reverse. So if
     * the scan misses a new timer, its thread sees the reset and arms the timerfd itself.
     */
    lock_take(&loop->lock);
    loop->armed_for = COVEY_FOREVER;
    lock_drop(&loop->lock);
    timers_arm(loop, timers_scan(loop).when);
}

/* ---- The loop's own life ---- */

static void libevent_init(void)
{
    (void)evthread_use_pthreads();
}

/* libevent exits the process if it cannot make its signal pipe, so see first that it can. */
static covey_status descriptors_probe(int source)
{
    int spare[4];
    size_t count = 0;
    while (count < 4 && (spare[count] = fcntl(source, F_DUPFD_CLOEXEC, 0)) >= 0)
        count++;
    covey_status status = count < 4 ? fail_errno(errno, "cannot make an event loop") : COVEY_OK;
    while (count)
        close(spare[--count]);
    return status;
}

/*
 * libevent goes on without a lock that it has no memory for, and only errno shows that. An
 * allocation that succeeds may set it too, hence the second try.
 */
static struct event_base *base_make(void)
{
    for (int tries = 0; tries < 2; tries++) {
        errno = 0;
        struct event_base *base = event_base_new();
        if (!base || errno != ENOMEM)
            return base;
        event_base_free(base);
    }
    return NULL;
}

static covey_status loop_open(event_loop *loop)
{
    loop->poke_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    loop->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    loop->alarm_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    if (loop->poke_fd < 0 || loop->timer_fd < 0 || loop->alarm_fd < 0)
        return fail_errno(errno, "cannot make an event loop");
    COVEY_TRY(descriptors_probe(loop->poke_fd));
    loop->base = base_make();
    if (!loop->base)
        return fail_no_memory();
    loop->poke_event = event_new(loop->base, loop->poke_fd, EV_READ | EV_PERSIST, on_poke, loop);
    loop->timer_event = event_new(loop->base, loop->timer_fd, EV_READ | EV_PERSIST, on_timer, loop);
    if (!loop->poke_event || !loop->timer_event || event_add(loop->poke_event, NULL) != 0 ||
        event_add(loop->timer_event, NULL) != 0)
        return fail_no_memory();
    return COVEY_OK;
}

covey_status loop_create(const char *name, event_loop **loop)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, libevent_init);
    event_loop *made = sharded_calloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    made->armed_for = COVEY_FOREVER;
    made->references = 1;
    made->generation = fork_generation();
    covey_status status = loop_open(made);
    if (status == COVEY_OK)
        status = loop_fallback_start(made, name);
    if (status != COVEY_OK) {
        loop_release(made);
        return status;
    }
    *loop = made;
    return COVEY_OK;
}

event_loop *loop_retain(event_loop *loop)
{
    if (loop)
        atomic_fetch_add_explicit(&loop->references, 1, memory_order_relaxed);
    return loop;
}

void loop_release(event_loop *loop)
{
    if (!loop || atomic_fetch_sub_explicit(&loop->references, 1, memory_order_acq_rel) != 1)
        return;
    if (loop->poke_event)
        event_free(loop->poke_event);
    if (loop->timer_event)
        event_free(loop->timer_event);
    if (loop->base)
        event_base_free(loop->base);
    if (loop->poke_fd >= 0)
        close(loop->poke_fd);
    if (loop->timer_fd >= 0)
        close(loop->timer_fd);
    if (loop->alarm_fd >= 0)
        close(loop->alarm_fd);
    free(loop);
}

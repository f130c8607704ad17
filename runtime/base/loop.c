/* The loop's tasks and timers, which change only under its lock, and its own life. */
#include "base/clock.h"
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

static void on_poke(evutil_socket_t fd, short what, void *arg)
{
    (void)what, (void)arg;
    eventfd_t count;
    (void)eventfd_read(fd, &count);
}

/* ---- Tasks and timers ---- */

void loop_post(event_loop *loop, loop_task *task)
{
    task->next = NULL;
    lock_take(&loop->lock);
    *loop->tasks_end = task;
    loop->tasks_end = &task->next;
    atomic_store(&loop->has_tasks, true);
    lock_drop(&loop->lock);
    if (!loop_is_current(loop))
        loop_poke_if_blocked(loop);
}

bool loop_tasks_run_once(event_loop *loop)
{
    if (!atomic_load_explicit(&loop->has_tasks, memory_order_relaxed))
        return false;
    lock_take(&loop->lock);
    loop_task *task = loop->tasks;
    loop->tasks = NULL;
    loop->tasks_end = &loop->tasks;
    atomic_store_explicit(&loop->has_tasks, false, memory_order_relaxed);
    lock_drop(&loop->lock);
    for (loop_task *next; task; task = next) {
        next = task->next;
        task->run(task);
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

static void timers_arm(event_loop *loop)
{
    assert_locked(&loop->lock);
    if (!loop->timers || loop->timers->key >= loop->armed_for)
        return;
    loop->armed_for = loop->timers->key;
    timerfd_set(loop->timer_fd, loop->armed_for);
}

void loop_timer_start(event_loop *loop, loop_timer *timer, int64_t when)
{
    lock_take(&loop->lock);
    (void)heap_remove(&loop->timers, &timer->node);
    timer->node.key = when;
    heap_add(&loop->timers, &timer->node);
    timers_arm(loop);
    lock_drop(&loop->lock);
}

bool loop_timer_stop(event_loop *loop, loop_timer *timer)
{
    lock_take(&loop->lock);
    bool stopped = heap_remove(&loop->timers, &timer->node);
    lock_drop(&loop->lock);
    return stopped;
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    event_loop *loop = arg;
    on_poke(fd, what, NULL);
    int64_t now = clock_now();
    lock_take(&loop->lock);
    while (loop->timers && loop->timers->key <= now) {
        loop_timer *timer = CONTAINER_OF(loop->timers, loop_timer, node);
        (void)heap_remove(&loop->timers, &timer->node);
        lock_drop(&loop->lock);
        timer->fire(timer);
        lock_take(&loop->lock);
    }
    loop->armed_for = COVEY_FOREVER;
    timers_arm(loop);
    lock_drop(&loop->lock);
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
    event_loop *made = calloc(1, sizeof *made);
    if (!made)
        return fail_no_memory();
    made->tasks_end = &made->tasks;
    made->armed_for = COVEY_FOREVER;
    made->references = 1;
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

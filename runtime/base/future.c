#include "base/future.h"

#include "base/clock.h"
#include "base/pool.h"
#include "base/status.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* An `assist` does not hear alarms, so a thread that has some looks at them this often. */
#define ASSIST_SLICE COVEY_MILLISECONDS(10)

/* A thread in covey_wait(). It is woken under the future's lock, and takes that lock to leave. */
typedef struct future_sleeper {
    struct future_sleeper *next;
    loop_waiter *waiter;
} future_sleeper;

_Thread_local size_t (*thread_wait_alarms)(covey_future *alarms[WAIT_ALARMS]);

static void bare_destroy(covey_future *future)
{
    pool_free(future, sizeof *future);
}

static const future_kind bare_kind = {.destroy = bare_destroy};

void future_init(covey_future *future, const future_kind *kind, event_loop *loop)
{
    *future = (covey_future){.kind = kind,
                             .status = COVEY_PENDING,
                             .references = 2,
                             .loop = kind->borrows_loop ? loop : loop_retain(loop)};
}

covey_future *future_create(event_loop *loop)
{
    covey_future *future = pool_alloc(sizeof *future);
    if (future)
        future_init(future, &bare_kind, loop);
    return future;
}

bool future_end(covey_future *future, covey_status status, const char *message)
{
    if (status == COVEY_PENDING) /* a handler may pass on any status, and this one means "open" */
        status = COVEY_FAILED;
    lock_take(&future->lock);
    if (future_status(future) != COVEY_PENDING) {
        lock_drop(&future->lock);
        return false;
    }
    if (status != COVEY_OK && message)
        future->message = strdup(message);
    atomic_store_explicit(&future->status, status, memory_order_release);
    for (future_sleeper *sleeper = future->sleepers; sleeper; sleeper = sleeper->next)
        loop_wake(sleeper->waiter);
    future_watcher *newest = future->watchers, *oldest = NULL;
    future->watchers = NULL;
    lock_drop(&future->lock);

    for (future_watcher *next; newest; newest = next) {
        next = newest->next;
        newest->next = oldest;
        oldest = newest;
    }
    for (future_watcher *next; oldest; oldest = next) {
        next = oldest->next;
        oldest->fire(oldest, future);
    }
    return true;
}

void future_settle(covey_future *future, covey_status status)
{
    (void)future_end(future, status, status == COVEY_OK ? NULL : error_for(status));
    covey_future_release(future);
}

covey_future *future_ended(covey_status status)
{
    static covey_future succeeded = FUTURE_IMMORTAL(&bare_kind, COVEY_OK);
    static covey_future no_memory = FUTURE_IMMORTAL(&bare_kind, COVEY_NO_MEMORY);
    if (status == COVEY_OK)
        return &succeeded;
    covey_future *future = future_create(NULL);
    if (!future)
        return &no_memory;
    atomic_init(&future->references, 1);
    (void)future_end(future, status, error_for(status));
    return future;
}

const char *future_message(const covey_future *future)
{
    return future->message ? future->message : covey_status_name(future_status(future));
}

static covey_status outcome(const covey_future *future)
{
    covey_status status = future_status(future);
    if (status == COVEY_OK)
        return COVEY_OK;
    if (status == COVEY_PENDING)
        return fail(status, "the future has not ended yet");
    return fail(status, "%s", future_message(future));
}

/* False if the future has ended. */
static bool sleeper_add(covey_future *future, future_sleeper *sleeper, loop_waiter *waiter)
{
    lock_take(&future->lock);
    bool pending = future_status(future) == COVEY_PENDING;
    if (pending) {
        *sleeper = (future_sleeper){future->sleepers, waiter};
        future->sleepers = sleeper;
    }
    lock_drop(&future->lock);
    return pending;
}

static void sleeper_remove(covey_future *future, future_sleeper *sleeper)
{
    lock_take(&future->lock);
    future_sleeper **link = &future->sleepers;
    while (*link != sleeper)
        link = &(*link)->next;
    *link = sleeper->next;
    lock_drop(&future->lock);
}

static bool any_has_ended(covey_future *const *futures, size_t count)
{
    while (count && future_status(futures[count - 1]) == COVEY_PENDING)
        count--;
    return count;
}

/* Assists the first future. The rest are alarms, and any end stops it within ASSIST_SLICE. */
static void first_assist(covey_future *const *futures, size_t count, int64_t until)
{
    int64_t slice_end;
    do {
        slice_end = count > 1 ? clock_after(ASSIST_SLICE) : until;
        futures[0]->kind->assist(futures[0], slice_end);
    } while (count > 1 && !any_has_ended(futures, count) && clock_now() >= slice_end);
}

/* Until any of them has ended. The first is the one that is waited for, and the rest are alarms. */
static void sleep_on(covey_future *const *futures, size_t count, int64_t until)
{
    if (futures[0]->kind->assist)
        first_assist(futures, count, until);
    loop_waiter waiter = {.loop = futures[0]->loop, .urgent = true};
    future_sleeper sleepers[1 + WAIT_ALARMS];
    size_t added = 0;
    while (added < count && sleeper_add(futures[added], &sleepers[added], &waiter))
        added++;
    if (added == count)
        (void)loop_wait(&waiter, until);
    while (added--)
        sleeper_remove(futures[added], &sleepers[added]);
}

void future_sleep(covey_future *future)
{
    while (future_status(future) == COVEY_PENDING)
        sleep_on(&future, 1, COVEY_FOREVER);
}

static covey_status wait_check(const covey_future *future)
{
    if (loop_is_inherited(future->loop))
        return fail(COVEY_STALE, "this future belongs to the process before a fork");
    if (thread_must_not_block)
        return fail(COVEY_INVALID,
                    "a pool worker or a callback may not wait on a future: use "
                    "covey_continue() or covey_then(), or give the actor a dedicated thread");
    return COVEY_OK;
}

covey_status covey_wait_for(covey_future *future, covey_duration at_most)
{
    if (!future)
        return fail(COVEY_INVALID, "the future is NULL");
    if (future_status(future) != COVEY_PENDING || at_most <= 0)
        return outcome(future);
    COVEY_TRY(wait_check(future));
    sleep_on(&future, 1, clock_after(at_most));
    return outcome(future);
}

covey_status covey_wait(covey_future *future)
{
    if (thread_wait_alarms && future && future_status(future) == COVEY_PENDING) {
        COVEY_TRY(wait_check(future));
        covey_future *futures[1 + WAIT_ALARMS] = {future};
        size_t count = 1 + thread_wait_alarms(futures + 1);
        sleep_on(futures, count, COVEY_FOREVER);
        for (size_t i = 1; i < count; i++) {
            if (future_status(futures[i]) != COVEY_PENDING)
                future_interrupt(future);
        }
    }
    return covey_wait_for(future, COVEY_FOREVER);
}

covey_status covey_finish(covey_future *future)
{
    covey_status status = covey_wait(future);
    covey_future_release(future);
    return status;
}

size_t covey_future_count(const covey_future *future)
{
    return future->kind->count ? future->kind->count(future) : 1;
}

covey_status covey_future_result(covey_future *future, size_t index)
{
    /* Work that could not start has one cause, which stands for each of its results. */
    bool never_started = future->kind == &bare_kind && future_status(future) != COVEY_OK;
    if (index >= covey_future_count(future) && !never_started)
        return fail(COVEY_OUT_OF_BOUNDS, "there is no result %zu: the future has %zu", index,
                    covey_future_count(future));
    return future->kind->result ? future->kind->result(future, index) : outcome(future);
}

void covey_future_cancel(covey_future *future)
{
    if (future && future_status(future) == COVEY_PENDING && future->kind->cancel)
        future->kind->cancel(future);
}

void future_interrupt(covey_future *future)
{
    if (!future || future_status(future) != COVEY_PENDING || future->uninterruptible)
        return;
    if (future->kind->interrupt)
        future->kind->interrupt(future);
    else
        covey_future_cancel(future);
}

covey_future *covey_future_fail_fast(covey_future *future)
{
    if (!future)
        return future_ended(fail(COVEY_INVALID, "the future is NULL"));
    if (future_status(future) == COVEY_PENDING && future->kind->fail_fast)
        future->kind->fail_fast(future);
    return future;
}

covey_future *covey_future_retain(covey_future *future)
{
    if (future && !future->immortal)
        atomic_fetch_add_explicit(&future->references, 1, memory_order_relaxed);
    return future;
}

void covey_future_release(covey_future *future)
{
    if (!future || future->immortal ||
        atomic_fetch_sub_explicit(&future->references, 1, memory_order_acq_rel) != 1)
        return;
    event_loop *loop = future->kind->borrows_loop ? NULL : future->loop;
    free(future->message);
    future->kind->destroy(future);
    loop_release(loop);
}

void future_watch(covey_future *future, future_watcher *watcher)
{
    bool pending = future_status(future) == COVEY_PENDING;
    if (pending) {
        lock_take(&future->lock);
        pending = future_status(future) == COVEY_PENDING;
        if (pending) {
            watcher->next = future->watchers;
            future->watchers = watcher;
        }
        lock_drop(&future->lock);
    }
    if (!pending)
        watcher->fire(watcher, future);
}

typedef struct {
    future_watcher watcher;
    covey_waker_fn *waker;
    void *arg;
    int fd; /* our own duplicate, since the caller may close theirs first */
} outside_watcher;

static void outside_fire(future_watcher *watcher, covey_future *future)
{
    (void)future;
    outside_watcher *outside = CONTAINER_OF(watcher, outside_watcher, watcher);
    if (outside->waker) {
        outside->waker(outside->arg);
    } else {
        (void)eventfd_write(outside->fd, 1);
        close(outside->fd);
    }
    pool_free(outside, sizeof *outside);
}

static covey_status outside_watch(covey_future *future, covey_waker_fn *waker, void *arg, int fd)
{
    outside_watcher *outside = pool_alloc(sizeof *outside);
    if (!outside)
        return fail_no_memory();
    *outside =
        (outside_watcher){.watcher.fire = outside_fire, .waker = waker, .arg = arg, .fd = fd};
    future_watch(future, &outside->watcher);
    return COVEY_OK;
}

covey_status covey_future_watch(covey_future *future, covey_waker_fn *waker, void *arg)
{
    if (!waker)
        return fail(COVEY_INVALID, "the waker is NULL");
    return outside_watch(future, waker, arg, -1);
}

covey_status covey_future_fd(covey_future *future, int *fd)
{
    int theirs = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (theirs < 0)
        return fail_errno(errno, "cannot make a descriptor for the future");
    int ours = fcntl(theirs, F_DUPFD_CLOEXEC, 0);
    covey_status status = ours < 0 ? fail_errno(errno, "cannot make a descriptor for the future")
                                   : outside_watch(future, NULL, NULL, ours);
    if (status != COVEY_OK) {
        close(theirs);
        if (ours >= 0)
            close(ours);
        return status;
    }
    *fd = theirs;
    return COVEY_OK;
}

/*
 * Which thread owns the loop, and how the others wait.
 *
 * `owner`, `next_owner` and `standby` change only under `lock`. Ownership passes directly to a
 * thread that asked for it, so the thread that gives it up cannot take it straight back. Whenever
 * there is no owner, the fallback thread is awake or its alarm is set.
 */
#include "base/loop_owner.h"
#include "base/clock.h"
#include "base/settings.h"

#include <event2/event.h>
#include <sys/eventfd.h>

#define FALLBACK_TICK COVEY_MILLISECONDS(1) /* how long the loop may go without an owner */
#define MOST_SKIPPED_SPINS 256              /* waits without a spin, after spins that did not pay */
#define TASK_ROUNDS 8
#define FAVOURED_READS 7                /* direct reads of the favourite for each poll */
#define LONG_SPIN COVEY_MILLISECONDS(1) /* the slowest reply worth spinning for */
#define LONG_SPIN_CPUS 8                /* with fewer, a long spin takes a CPU that others need */

enum {
    WAITER_AWAKE,
    WAITER_PARKED,  /* on its futex */
    WAITER_POLLING, /* blocked in libevent */
    WAITER_WOKEN,
    WAITER_WOKEN_BY_LOOP,
};

static _Thread_local struct {
    event_loop *current;
    uint16_t skip, backoff;    /* waits left without a spin, and how many a failed spin costs */
    covey_duration reply_time; /* of the last urgent wait */
    bool fed_by_loop;          /* the last wake came from another thread on the loop */
} self;

bool loop_is_current(const event_loop *loop)
{
    return self.current == loop;
}

static void poke(event_loop *loop)
{
    (void)eventfd_write(loop->poke_fd, 1);
}

void loop_poke_if_blocked(event_loop *loop)
{
    if (atomic_load(&loop->blocked) && atomic_exchange(&loop->blocked, false))
        poke(loop);
}

/* Also runs the tasks that tasks post, but only for some rounds: the sockets need their turn. */
static void tasks_run(event_loop *loop)
{
    for (int round = 0; round < TASK_ROUNDS && loop_tasks_run_once(loop); round++) {
    }
}

void loop_drain(event_loop *loop)
{
    assert(loop_has_stopped(loop));
    event_loop *outer = self.current;
    self.current = loop;
    while (loop_tasks_run_once(loop)) {
    }
    self.current = outer;
}

/* ---- Waiting ---- */

void loop_favour(event_loop *loop, loop_task *reader)
{
    assert_on_loop(loop);
    loop->favourite = reader;
}

void loop_disfavour(event_loop *loop, const loop_task *reader)
{
    assert_on_loop(loop);
    if (loop->favourite == reader)
        loop->favourite = NULL;
}

static bool is_woken(loop_waiter *waiter)
{
    return atomic_load_explicit(&waiter->state, memory_order_relaxed) >= WAITER_WOKEN;
}

static bool state_move(loop_waiter *waiter, uint32_t from, uint32_t to)
{
    return atomic_compare_exchange_strong(&waiter->state, &from, to);
}

void loop_wake(loop_waiter *waiter)
{
    event_loop *loop = waiter->loop;
    bool on_loop = loop && loop_is_current(loop);
    uint32_t was = atomic_exchange(&waiter->state, on_loop ? WAITER_WOKEN_BY_LOOP : WAITER_WOKEN);
    if (was == WAITER_PARKED)
        futex_wake(&waiter->state, 1);
    else if (was == WAITER_POLLING && loop && !on_loop)
        poke(loop);
}

/* When this wait's spin ends. A spin that failed is followed by 1, 2, 4 ... waits without one. */
static int64_t spin_begin(covey_duration spin, int64_t now)
{
    if (!self.skip)
        return now + spin;
    self.skip--;
    return 0;
}

static void spin_end(bool paid)
{
    if (paid) {
        self.backoff = 0;
        return;
    }
    if (self.backoff < MOST_SKIPPED_SPINS)
        self.backoff = self.backoff ? self.backoff * 2 : 1;
    self.skip = self.backoff;
}

static void on_wait_timer(loop_timer *timer)
{
    (void)timer; /* firing is enough: it ends the owner's sleep in libevent */
}

/* One pass over the events, sleeping for them if `may_sleep`. */
static void turn(event_loop *loop, loop_waiter *waiter, bool may_sleep)
{
    bool sleeps = may_sleep && state_move(waiter, WAITER_AWAKE, WAITER_POLLING);
    if (sleeps)
        atomic_store(&loop->blocked, true);
    bool has_work = atomic_load(&loop->has_tasks) || atomic_load(&loop->yield);
    (void)event_base_loop(loop->base, EVLOOP_ONCE | (sleeps && !has_work ? 0 : EVLOOP_NONBLOCK));
    if (sleeps) {
        atomic_store(&loop->blocked, false);
        (void)state_move(waiter, WAITER_POLLING, WAITER_AWAKE);
    }
    tasks_run(loop);
}

/* Runs the loop until the waiter is woken, the time is up or another thread asks to own it. */
static void drive(event_loop *loop, loop_waiter *waiter, int64_t spin_until, int64_t until)
{
    event_loop *outer = self.current;
    bool must_not_block = thread_must_not_block;
    self.current = loop;
    thread_must_not_block = true;
    tasks_run(loop);
    /*
     * A stream of waits that end at once would keep the fallback thread out, and the sockets
     * unread.
     */
    if (waiter->since - loop->turned_at > FALLBACK_TICK) {
        loop->turned_at = waiter->since;
        turn(loop, waiter, false);
    }
    bool timed = false;
    while (!is_woken(waiter) && !atomic_load_explicit(&loop->yield, memory_order_relaxed)) {
        int64_t now = clock_now();
        if (now >= until)
            break;
        if (spin_until && now >= spin_until) {
            spin_end(false);
            spin_until = 0;
        }
        if (!spin_until && !timed && until != COVEY_FOREVER) {
            loop_timer_start(loop, &loop->wait_timer, until);
            timed = true;
        }
        if (spin_until && loop->favourite && ++loop->looks % (FAVOURED_READS + 1)) {
            loop->favourite->run(loop->favourite);
            tasks_run(loop);
        } else {
            loop->turned_at = now;
            turn(loop, waiter, !spin_until);
        }
    }
    if (spin_until && is_woken(waiter))
        spin_end(true);
    if (timed)
        (void)loop_timer_stop(loop, &loop->wait_timer);
    self.current = outer;
    thread_must_not_block = must_not_block;
}

/*
 * Hands the loop to `next_owner`, or else to an urgent waiter that began waiting lately. One that
 * has waited for long would take the loop from the busy thread at every message.
 *
 * If nobody takes it, the fallback thread's alarm is put off, at most once a tick. If that thread
 * woke each tick to check, it would preempt the busy thread for as long as several round trips
 * take.
 */
static void ownership_give_up(event_loop *loop)
{
    assert_locked(&loop->lock);
    int64_t now = clock_now();
    loop_waiter *next = loop->next_owner;
    if (!next && !list_empty(&loop->standby)) {
        loop_waiter *newest = CONTAINER_OF(loop->standby.previous, loop_waiter, standby);
        next = now - newest->since < FALLBACK_TICK ? newest : NULL;
    }
    loop->owner = next;
    loop->next_owner = NULL;
    atomic_store_explicit(&loop->yield, false, memory_order_relaxed);
    if (next) {
        next->is_owner = true;
        if (state_move(next, WAITER_PARKED, WAITER_AWAKE))
            futex_wake(&next->state, 1);
    } else if (loop->alarm_at < now + FALLBACK_TICK) {
        loop->alarm_at = now + 2 * FALLBACK_TICK;
        timerfd_set(loop->alarm_fd, loop->alarm_at);
    }
}

/* Asks the owner to hand the loop to `next_owner`. */
static void ownership_request(event_loop *loop, loop_waiter *next_owner)
{
    assert_locked(&loop->lock);
    loop->next_owner = next_owner;
    atomic_store(&loop->yield, true);
    loop_poke_if_blocked(loop);
}

static void park(loop_waiter *waiter, int64_t spin_until, int64_t until)
{
    if (spin_until) {
        while (!is_woken(waiter) && clock_now() < (spin_until < until ? spin_until : until))
            cpu_relax();
        spin_end(is_woken(waiter));
    } else {
        futex_wait(&waiter->state, WAITER_PARKED, until);
        (void)state_move(waiter, WAITER_PARKED, WAITER_AWAKE);
    }
}

/* One attempt: runs the loop if this thread can own it, and otherwise spins or sleeps. */
static void wait_once(event_loop *loop, loop_waiter *waiter, int64_t spin_until, int64_t until)
{
    lock_take(&loop->lock);
    if (!loop->owner && !loop->stopped) {
        loop->owner = waiter;
        waiter->is_owner = true;
    } else {
        /* The thread that the events are for should be the one that reads them. */
        bool claims = (self.fed_by_loop || loop->owner == &loop->fallback_waiter) &&
                      !loop->next_owner && !loop->stopped;
        self.fed_by_loop = false;
        if (claims)
            ownership_request(loop, waiter);
        if (waiter->urgent)
            list_append(&loop->standby, &waiter->standby);
        if (claims || !spin_until)
            (void)state_move(waiter, WAITER_AWAKE, WAITER_PARKED);
        lock_drop(&loop->lock);
        park(waiter, claims ? 0 : spin_until, until);
        lock_take(&loop->lock);
        if (waiter->urgent)
            list_remove(&waiter->standby);
        if (loop->next_owner == waiter)
            loop->next_owner = NULL;
        spin_until = claims && spin_until ? clock_now() + loop->spin : 0;
    }
    if (waiter->is_owner) {
        lock_drop(&loop->lock);
        drive(loop, waiter, spin_until, until);
        lock_take(&loop->lock);
        waiter->is_owner = false;
        ownership_give_up(loop);
    } else {
        self.fed_by_loop = atomic_load(&waiter->state) == WAITER_WOKEN_BY_LOOP;
    }
    lock_drop(&loop->lock);
}

/* Waking an idle CPU costs up to 100 us, so spin through a reply as quick as the last one. */
static int64_t spin_deadline(const loop_waiter *waiter, int64_t now)
{
    const event_loop *loop = waiter->loop;
    if (loop && loop->spin && loop->has_spare_cpus && waiter->urgent &&
        self.reply_time > loop->spin && self.reply_time < LONG_SPIN)
        return now + self.reply_time + loop->spin;
    return spin_begin(loop ? loop->spin : 20000, now);
}

bool loop_wait(loop_waiter *waiter, int64_t until)
{
    event_loop *loop = waiter->loop;
    int64_t now = waiter->since = clock_now();
    int64_t spin_until = is_woken(waiter) ? 0 : spin_deadline(waiter, now);
    while (!is_woken(waiter)) {
        if (loop)
            wait_once(loop, waiter, spin_until, until);
        else if (spin_until || state_move(waiter, WAITER_AWAKE, WAITER_PARKED))
            park(waiter, spin_until, until);
        spin_until = 0;
        if (until != COVEY_FOREVER && !is_woken(waiter) && clock_now() >= until)
            return false;
    }
    if (waiter->urgent && loop && loop->has_spare_cpus)
        self.reply_time = clock_now() - now;
    (void)atomic_exchange(&waiter->state, WAITER_AWAKE); /* acquires from loop_wake() */
    return true;
}

/* ---- The fallback thread ---- */

static void *fallback_run(void *arg)
{
    event_loop *loop = arg;
    lock_take(&loop->lock);
    while (!loop->stopped) {
        bool takes = !loop->owner; /* also at once, if `next_owner` has stopped waiting */
        if (takes)
            loop->owner = &loop->fallback_waiter;
        lock_drop(&loop->lock);
        if (takes)
            drive(loop, &loop->fallback_waiter, 0, COVEY_FOREVER);
        else
            (void)eventfd_read(loop->alarm_fd, &(eventfd_t){0});
        lock_take(&loop->lock);
        if (takes)
            ownership_give_up(loop);
    }
    lock_drop(&loop->lock);
    return NULL;
}

covey_status loop_fallback_start(event_loop *loop, const char *name)
{
    list_init(&loop->standby);
    loop->wait_timer.fire = on_wait_timer;
    loop->fallback_waiter.loop = loop;
    loop->spin = setting_number(SETTING_SPIN);
    loop->has_spare_cpus = thread_cpu_count() >= LONG_SPIN_CPUS;
    return thread_start(name, fallback_run, loop, &loop->fallback_thread);
}

void loop_stop(event_loop *loop)
{
    assert(!loop_is_current(loop));
    loop_waiter last = {.state = WAITER_PARKED};
    lock_take(&loop->lock);
    bool stopped_before = atomic_exchange(&loop->stopped, true);
    if (!stopped_before && loop->owner) {
        ownership_request(loop, &last);
        while (!last.is_owner) {
            lock_drop(&loop->lock);
            futex_wait(&last.state, WAITER_PARKED, COVEY_FOREVER);
            lock_take(&loop->lock);
        }
    }
    loop->owner = &loop->fallback_waiter;
    lock_drop(&loop->lock);
    if (stopped_before)
        return;
    timerfd_set(loop->alarm_fd, 0);
    pthread_join(loop->fallback_thread, NULL);
}

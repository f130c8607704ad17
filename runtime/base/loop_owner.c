/*
 * Which thread owns the loop, and how the others wait.
 *
 * A thread takes a free loop, and frees it again, by one compare-and-swap on `ownership` each. A
 * thread that spins beside the owner only reads that word. `lock` is for the threads that sleep
 * beside the owner: each sets OWNERSHIP_WANTED under it, which makes the owner's swap fail, so that
 * the owner too takes the lock, and finds them in `next_owner` or `standby`. Ownership then passes
 * directly, so the thread that gives it up cannot take it straight back.
 *
 * The fallback thread is always awake, or has its alarm set, or has set OWNERSHIP_WANTED, which
 * makes the owner set the alarm. So a loop that nobody owns is soon taken.
 */
#include "base/loop_owner.h"
#include "base/clock.h"
#include "base/settings.h"

#include <event2/event.h>
#include <sched.h>
#include <sys/eventfd.h>

#define FALLBACK_TICK COVEY_MILLISECONDS(1) /* how long the loop may go without an owner */
#define MOST_SKIPPED_SPINS 256              /* waits without a spin, after spins that did not pay */
#define LOOPLESS_SPIN 20000                 /* nanoseconds, for a waiter that has no loop */
#define TASK_ROUNDS 8
#define FAVOURED_READS 7                /* direct reads of the favourite for each poll */
#define LONG_SPIN COVEY_MILLISECONDS(2) /* the slowest reply worth spinning for */
#define LONG_SPIN_CPUS 8                /* with fewer, a long spin takes a CPU that others need */

/* A spin is *quiet* while it looks only at memory, and makes no system call. Times are in ns. */
#define GLANCES 16           /* looks at memory for each look at the clock */
#define QUIET 2000           /* at the start of a wait, and between passes over the sockets */
#define LONGEST_QUIET 100000 /* for which the sockets are left, however short the waits are */

#define LONE_YIELD 1500      /* a sched_yield() that takes longer has let other threads run */
#define LONGEST_YIELD 500000 /* a longer one has lost the CPU to a thread that computes */
#define YIELD_PENALTY 100    /* then there is no yield for this many times as long, */
#define LONGEST_PENALTY COVEY_SECONDS(1)

enum {
    OWNED = 1,
    OWNED_BY_FALLBACK = 2,
    OWNERSHIP_WANTED = 4,
};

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
    int64_t yields_from;       /* no yield before this instant */
    bool is_crowded;           /* the last yield let another thread run */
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

/* Firing is enough: it ends the owner's sleep in libevent. */
static void on_wait_timer(loop_timer *timer)
{
    CONTAINER_OF(timer, event_loop, wait_timer)->wait_timer_at = COVEY_FOREVER;
}

/* The timer is left running after a wait, so a series of waits takes the timers' lock only once. */
static void wait_timer_start(event_loop *loop, int64_t until)
{
    if (until >= loop->wait_timer_at)
        return;
    loop->wait_timer_at = until;
    loop_timer_start(loop, &loop->wait_timer, until);
}

/* Does the work that takes no system call to find. False if no polled word had changed. */
static bool memory_look(event_loop *loop)
{
    bool found = loop_polls_run(loop);
    tasks_run(loop);
    return found;
}

/* One pass over the events, sleeping for them if `may_sleep`. */
static void turn(event_loop *loop, loop_waiter *waiter, int64_t now, bool may_sleep)
{
    loop->turned_at = now;
    if (!may_sleep && now - loop->polls_pruned_at > FALLBACK_TICK) {
        loop->polls_pruned_at = now;
        (void)loop_polls_rest(loop, false);
    }
    bool sleeps = may_sleep && loop_polls_rest(loop, true) &&
                  state_move(waiter, WAITER_AWAKE, WAITER_POLLING);
    if (sleeps)
        atomic_store(&loop->blocked, true);
    bool has_work = atomic_load(&loop->tasks) || atomic_load(&loop->yield);
    (void)event_base_loop(loop->base, EVLOOP_ONCE | (sleeps && !has_work ? 0 : EVLOOP_NONBLOCK));
    if (sleeps) {
        atomic_store(&loop->blocked, false);
        (void)state_move(waiter, WAITER_POLLING, WAITER_AWAKE);
    }
    (void)memory_look(loop);
}

/*
 * With more processes than CPUs, the one that this spin waits for may need this very CPU. Yielding
 * lets it run, for a third of the cost of sleeping and being woken by a bell. But a thread that
 * computes keeps the CPU for a whole time slice, so after meeting one this stops for a while.
 * Returns how much of the time was others', and so does not count against the spin.
 */
static covey_duration cpu_yield(int64_t now)
{
    (void)sched_yield();
    covey_duration away = clock_now() - now, penalty = YIELD_PENALTY * away;
    if (away >= LONGEST_YIELD)
        self.yields_from = now + (penalty < LONGEST_PENALTY ? penalty : LONGEST_PENALTY);
    self.is_crowded = away > LONE_YIELD && away < LONGEST_YIELD;
    return self.is_crowded ? away - LONE_YIELD : 0;
}

/* One wait's spin. */
typedef struct {
    int64_t until; /* 0 once it is over */
    int64_t quiet_until;
} spin_state;

/* Looks once for work, in the cheapest way that leaves no source of it waiting for long. */
static void spin_step(event_loop *loop, loop_waiter *waiter, spin_state *spin, int64_t now)
{
    bool is_quiet = now < spin->quiet_until;
    if (loop->favourite && ++loop->looks % (FAVOURED_READS + 1)) {
        loop->favourite->run(loop->favourite);
        (void)memory_look(loop);
    } else if (loop->favourite || now - loop->turned_at > LONGEST_QUIET ||
               (!is_quiet && list_empty(&loop->polls))) {
        turn(loop, waiter, now, false);
    } else if (is_quiet) {
        for (int i = 0; i < GLANCES && !memory_look(loop) && !is_woken(waiter); i++)
            cpu_relax();
    } else if (!memory_look(loop)) {
        if (now >= self.yields_from)
            spin->until += cpu_yield(now);
        if (self.is_crowded) {
            (void)memory_look(loop);
        } else {
            turn(loop, waiter, now, false);
            spin->quiet_until = now + QUIET;
        }
    }
}

static bool must_leave(event_loop *loop, loop_waiter *waiter)
{
    return is_woken(waiter) || atomic_load_explicit(&loop->yield, memory_order_relaxed);
}

/*
 * Runs the loop until the waiter is woken, the time is up or another thread asks to own it.
 * Returns the last time that it read, which saves the caller a look at the clock.
 */
static int64_t drive(event_loop *loop, loop_waiter *waiter, int64_t now, int64_t spin_until,
                     int64_t until)
{
    event_loop *outer = self.current;
    bool must_not_block = thread_must_not_block;
    self.current = loop;
    thread_must_not_block = true;
    atomic_store_explicit(&loop->owned_since, now, memory_order_relaxed);
    tasks_run(loop);
    /* Waits that end at once would keep the fallback thread out, and the sockets unread. */
    if (now - loop->turned_at > (spin_until || is_woken(waiter) ? LONGEST_QUIET : FALLBACK_TICK))
        turn(loop, waiter, now, false);
    spin_state spin = {spin_until, self.is_crowded ? 0 : now + QUIET};
    while (!must_leave(loop, waiter) && now < until) {
        if (spin.until && now >= spin.until) {
            spin_end(false);
            spin.until = 0;
        }
        if (spin.until) {
            spin_step(loop, waiter, &spin, now);
        } else {
            wait_timer_start(loop, until);
            turn(loop, waiter, now, true);
        }
        if (!spin.until || !is_woken(waiter))
            now = clock_now();
    }
    if (spin.until && is_woken(waiter))
        spin_end(true);
    self.current = outer;
    thread_must_not_block = must_not_block;
    return now;
}

/* ---- Owning ---- */

static bool ownership_try(event_loop *loop)
{
    uint32_t was = atomic_load_explicit(&loop->ownership, memory_order_relaxed);
    return !was && atomic_compare_exchange_strong(&loop->ownership, &was, OWNED);
}

/* Takes the loop if it is free. Otherwise its owner will come to ownership_hand_over(). */
static bool ownership_take_or_want(event_loop *loop, uint32_t as)
{
    assert_locked(&loop->lock);
    uint32_t was = 0;
    while (
        !atomic_compare_exchange_weak(&loop->ownership, &was, was ? was | OWNERSHIP_WANTED : as)) {
    }
    return !was;
}

/*
 * The owner puts off the fallback thread's alarm, at most once a tick. If that thread woke each
 * tick to check, it would preempt the busy thread for as long as several round trips take.
 */
static void alarm_put_off(event_loop *loop, int64_t now)
{
    if (loop->alarm_at >= now + FALLBACK_TICK)
        return;
    loop->alarm_at = now + 2 * FALLBACK_TICK;
    timerfd_set(loop->alarm_fd, loop->alarm_at);
}

/*
 * Hands the loop to `next_owner`, or else to an urgent waiter that began waiting lately. One that
 * has waited for long would take the loop from the busy thread at every message.
 */
static void ownership_hand_over(event_loop *loop)
{
    assert_locked(&loop->lock);
    int64_t now = clock_now();
    loop_waiter *next = loop->next_owner;
    if (!next && !list_empty(&loop->standby)) {
        loop_waiter *newest = CONTAINER_OF(loop->standby.previous, loop_waiter, standby);
        next = now - newest->since < FALLBACK_TICK ? newest : NULL;
    }
    loop->next_owner = NULL;
    atomic_store_explicit(&loop->yield, false, memory_order_relaxed);
    if (!next)
        alarm_put_off(loop, now);
    atomic_store(&loop->ownership, next ? OWNED | OWNERSHIP_WANTED : 0);
    if (next) {
        next->is_owner = true;
        if (state_move(next, WAITER_PARKED, WAITER_AWAKE))
            futex_wake(&next->state, 1);
    }
}

static void ownership_give_up(event_loop *loop, int64_t lately)
{
    uint32_t was = atomic_load_explicit(&loop->ownership, memory_order_relaxed);
    if (was == OWNED) {
        alarm_put_off(loop, lately);
        if (atomic_compare_exchange_strong(&loop->ownership, &was, 0))
            return;
    }
    lock_take(&loop->lock);
    ownership_hand_over(loop);
    lock_drop(&loop->lock);
}

/* After ownership_take_or_want() has failed: asks the owner to hand the loop over now. */
static void ownership_request(event_loop *loop, loop_waiter *next_owner)
{
    assert_locked(&loop->lock);
    loop->next_owner = next_owner;
    atomic_store(&loop->yield, true);
    loop_poke_if_blocked(loop);
}

/*
 * The thread that the events are for should be the one that reads them. But callers that spin side
 * by side would only take the loop from each other, so they leave it to an owner that is as new.
 */
static bool ownership_is_worth_asking(event_loop *loop, const loop_waiter *waiter, bool spins)
{
    if (atomic_load_explicit(&loop->ownership, memory_order_relaxed) & OWNED_BY_FALLBACK)
        return true;
    if (!self.fed_by_loop || !waiter->urgent || !spins)
        return self.fed_by_loop;
    return waiter->since - atomic_load_explicit(&loop->owned_since, memory_order_relaxed) >
           loop->spin;
}

/* ---- Waiting without the loop. Both say whether this thread has become the owner. ---- */

static bool spin_beside(loop_waiter *waiter, int64_t until)
{
    do {
        for (int i = 0; i < GLANCES && !is_woken(waiter); i++)
            cpu_relax();
        if (waiter->loop && waiter->urgent && !is_woken(waiter) && ownership_try(waiter->loop))
            return true;
    } while (!is_woken(waiter) && clock_now() < until);
    spin_end(is_woken(waiter));
    return false;
}

static void park(loop_waiter *waiter, int64_t until)
{
    futex_wait(&waiter->state, WAITER_PARKED, until);
    (void)state_move(waiter, WAITER_PARKED, WAITER_AWAKE);
}

static bool sleep_beside(event_loop *loop, loop_waiter *waiter, bool asks, int64_t until)
{
    if (!asks &&
        !waiter->urgent) { /* it would not be handed the loop, so the owner need not know */
        if (state_move(waiter, WAITER_AWAKE, WAITER_PARKED))
            park(waiter, until);
        return false;
    }
    lock_take(&loop->lock);
    waiter->is_owner = ownership_take_or_want(loop, OWNED);
    if (!waiter->is_owner) {
        if (asks && !loop->next_owner && !loop->stopped)
            ownership_request(loop, waiter);
        if (waiter->urgent)
            list_append(&loop->standby, &waiter->standby);
        (void)state_move(waiter, WAITER_AWAKE, WAITER_PARKED);
        lock_drop(&loop->lock);
        park(waiter, until);
        lock_take(&loop->lock);
        if (waiter->urgent)
            list_remove(&waiter->standby);
        if (loop->next_owner == waiter)
            loop->next_owner = NULL;
    }
    lock_drop(&loop->lock);
    return waiter->is_owner;
}

/* One attempt: runs the loop if this thread can own it, and otherwise spins or sleeps. */
static void wait_once(event_loop *loop, loop_waiter *waiter, int64_t now, int64_t spin_until,
                      int64_t until)
{
    if (!ownership_try(loop)) {
        bool asks = ownership_is_worth_asking(loop, waiter, spin_until);
        bool spins = spin_until && !asks;
        bool owns = spins ? spin_beside(waiter, spin_until < until ? spin_until : until)
                          : sleep_beside(loop, waiter, asks, until);
        self.fed_by_loop = !owns && atomic_load(&waiter->state) == WAITER_WOKEN_BY_LOOP;
        if (!owns)
            return;
        now = clock_now();
        if (spin_until && !spins)
            spin_until = now + loop->spin;
    }
    ownership_give_up(loop, drive(loop, waiter, now, spin_until, until));
}

/* Waking an idle CPU costs up to 100 us, so spin through a reply as quick as the last one. */
static int64_t spin_deadline(const loop_waiter *waiter, int64_t now)
{
    const event_loop *loop = waiter->loop;
    if (loop && loop->spin && loop->has_spare_cpus && waiter->urgent &&
        self.reply_time > loop->spin && self.reply_time < LONG_SPIN)
        return now + self.reply_time + loop->spin;
    return spin_begin(loop ? loop->spin : LOOPLESS_SPIN, now);
}

bool loop_wait(loop_waiter *waiter, int64_t until)
{
    event_loop *loop = waiter->loop;
    int64_t now = waiter->since = clock_now();
    int64_t spin_until = is_woken(waiter) ? 0 : spin_deadline(waiter, now);
    while (!is_woken(waiter)) {
        if (loop)
            wait_once(loop, waiter, now, spin_until, until);
        else if (spin_until)
            (void)spin_beside(waiter, spin_until < until ? spin_until : until);
        else if (state_move(waiter, WAITER_AWAKE, WAITER_PARKED))
            park(waiter, until);
        spin_until = 0;
        if (!is_woken(waiter) && (now = clock_now()) >= until)
            return false;
    }
    if (waiter->urgent && loop && loop->has_spare_cpus)
        self.reply_time = clock_now() - waiter->since;
    (void)atomic_exchange(&waiter->state, WAITER_AWAKE); /* acquires from loop_wake() */
    return true;
}

/* ---- The fallback thread ---- */

static void *fallback_run(void *arg)
{
    event_loop *loop = arg;
    lock_take(&loop->lock);
    while (!loop->stopped) {
        /* Also at once after a hand-over, if `next_owner` had stopped waiting. */
        bool takes = ownership_take_or_want(loop, OWNED | OWNED_BY_FALLBACK);
        lock_drop(&loop->lock);
        if (takes)
            (void)drive(loop, &loop->fallback_waiter, clock_now(), 0, COVEY_FOREVER);
        else
            (void)eventfd_read(loop->alarm_fd, &(eventfd_t){0});
        lock_take(&loop->lock);
        if (takes)
            ownership_hand_over(loop);
    }
    lock_drop(&loop->lock);
    return NULL;
}

void loop_summon_fallback(event_loop *loop)
{
    if (!ownership_try(loop))
        return;
    loop->alarm_at = 0; /* so that the next owner sets the alarm again */
    timerfd_set(loop->alarm_fd, 0);
    uint32_t owned = OWNED;
    if (!atomic_compare_exchange_strong(&loop->ownership, &owned, 0))
        ownership_give_up(loop, clock_now());
}

covey_status loop_fallback_start(event_loop *loop, const char *name)
{
    list_init(&loop->standby);
    list_init(&loop->polls);
    loop->wait_timer_at = COVEY_FOREVER;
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
    if (!stopped_before && !ownership_take_or_want(loop, OWNED)) {
        ownership_request(loop, &last);
        while (!last.is_owner) {
            lock_drop(&loop->lock);
            futex_wait(&last.state, WAITER_PARKED, COVEY_FOREVER);
            lock_take(&loop->lock);
        }
    }
    lock_drop(&loop->lock);
    if (stopped_before)
        return;
    timerfd_set(loop->alarm_fd, 0);
    pthread_join(loop->fallback_thread, NULL);
}

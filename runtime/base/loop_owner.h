/* The loop's fields. loop.c keeps its tasks and timers, and loop_owner.c decides who runs them. */
#pragma once

#include "base/loop.h"
#include "base/shard.h"

typedef struct {
    _Alignas(CACHE_LINE) small_lock lock;
    heap_node *top;
} timer_shard;

/* Grouped by who writes them, since a write takes the cache line from every other thread. */
struct event_loop {
    _Alignas(CACHE_LINE) _Atomic uint32_t ownership; /* OWNED and its flags, or 0 */
    _Atomic int64_t owned_since;

    /* The owner's. */
    _Alignas(CACHE_LINE) loop_task *favourite;
    unsigned looks;    /* counts polls while spinning */
    int64_t turned_at; /* when libevent was last run */
    list_node polls, *next_poll;
    int64_t polls_pruned_at;
    int64_t alarm_at;
    int64_t wait_timer_at;

    /* What other threads tell the owner. */
    _Alignas(CACHE_LINE) loop_task *_Atomic tasks; /* newest first */
    _Atomic bool yield;                            /* `next_owner` is set */
    _Atomic bool blocked; /* the owner is, or is about to be, asleep in libevent */

    _Alignas(CACHE_LINE) small_lock lock;
    loop_waiter *next_owner;
    list_node standby; /* urgent waiters that sleep without being the owner, oldest first */
    loop_timer wait_timer;
    loop_waiter fallback_waiter;

    _Alignas(CACHE_LINE) _Atomic size_t references;

    _Alignas(CACHE_LINE) _Atomic bool stopped;
    unsigned generation; /* fork_generation() when it was made */
    covey_duration spin;
    bool has_spare_cpus;
    pthread_t fallback_thread;
    struct event_base *base;
    int alarm_fd; /* a timerfd that the fallback thread sleeps on */
    int poke_fd, timer_fd;
    struct event *poke_event, *timer_event;

    /* Under `lock`. The timerfd is left armed when a timer stops, which saves a system call. */
    _Alignas(CACHE_LINE) _Atomic int64_t armed_for;
    timer_shard timers[SHARDS];
};

/* ---- loop.c ---- */

/* False if there were none. */
bool loop_tasks_run_once(event_loop *loop);

/* Makes a timerfd fire once, at the instant `when`. */
void timerfd_set(int fd, int64_t when);

/* ---- loop_memory.c ---- */

/* Looks once at each polled word. False if none had changed. */
bool loop_polls_run(event_loop *loop);

/*
 * Asks for bells in place of polling the words that have been still since the last call, or all.
 * True if nothing is polled any more, so that the owner may sleep.
 */
bool loop_polls_rest(event_loop *loop, bool active_too);

/* ---- loop_owner.c ---- */

/*
 * Call after setting `tasks` or `yield`. The owner sets `blocked` and then reads those, so
 * either it sees the change or this sees `blocked` and wakes it.
 */
void loop_poke_if_blocked(event_loop *loop);

covey_status loop_fallback_start(event_loop *loop, const char *name);

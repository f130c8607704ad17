/* The loop's fields. loop.c keeps its tasks and timers, and loop_owner.c decides who runs them. */
#pragma once

#include "base/loop.h"

struct event_loop {
    small_lock lock;
    loop_waiter *owner;
    loop_waiter *next_owner;
    list_node standby;    /* urgent waiters that are not the owner, oldest first */
    _Atomic bool yield;   /* `next_owner` is set */
    _Atomic bool blocked; /* the owner is, or is about to be, asleep in libevent */
    _Atomic bool has_tasks;
    _Atomic bool stopped;
    int64_t alarm_at;
    int alarm_fd; /* a timerfd that the fallback thread sleeps on */
    loop_waiter fallback_waiter;
    pthread_t fallback_thread;

    loop_task *tasks, **tasks_end;
    heap_node *timers;
    int64_t armed_for; /* the timerfd is left armed when a timer stops, which saves a system call */
    loop_timer wait_timer;
    loop_task *favourite; /* the owner's, as are the next two */
    unsigned looks;       /* counts polls while spinning */
    int64_t turned_at;    /* when libevent was last run */

    _Atomic size_t references;
    covey_duration spin;
    bool has_spare_cpus;
    struct event_base *base;
    int poke_fd, timer_fd;
    struct event *poke_event, *timer_event;
};

/* ---- loop.c ---- */

/* False if there were none. */
bool loop_tasks_run_once(event_loop *loop);

/* Makes a timerfd fire once, at the instant `when`. */
void timerfd_set(int fd, int64_t when);

/* ---- loop_owner.c ---- */

/*
 * Call after setting `has_tasks` or `yield`. The owner sets `blocked` and then reads those, so
 * either it sees the change or this sees `blocked` and wakes it.
 */
void loop_poke_if_blocked(event_loop *loop);

covey_status loop_fallback_start(event_loop *loop, const char *name);

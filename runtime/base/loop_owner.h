/* What loop.c, which has the tasks and timers, shares with loop_owner.c, which runs them. */
#pragma once

#include "base/loop.h"

struct event_loop {
    small_lock lock;
    loop_waiter *owner;
    loop_waiter *next_owner;
    list_node standby;    /* urgent waiters without the token, oldest first */
    _Atomic bool yield;   /* there is an heir */
    _Atomic bool blocked; /* the holder is, or is about to be, asleep in libevent */
    _Atomic bool has_tasks;
    _Atomic bool stopped;
    int64_t alarm_at;
    int alarm_fd; /* the keeper sleeps on it */
    loop_waiter fallback_waiter;
    pthread_t fallback_thread;

    loop_task *tasks, **tasks_end;
    heap_node *timers;
    int64_t armed_for; /* the timerfd is left armed when a timer stops, which saves a system call */
    loop_timer wait_timer;
    loop_task *favourite; /* the holder's, as are the next two */
    unsigned looks;
    int64_t turned_at;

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

/* Follows a store that the holder reads after it sets `blocked`: one of the two sees the other. */
void loop_poke_if_blocked(event_loop *loop);

/* Once the events are in place. */
covey_status loop_fallback_start(event_loop *loop, const char *name);

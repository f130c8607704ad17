/*
 * How workers go to sleep and are woken: runtime/actor/scheduler.c, over the loop of
 * runtime/base/loop_owner.c. Each inline has the name of the function that it follows, and each
 * `atomic` is one atomic instruction, or a section under a lock whose inside nobody else can act on.
 *
 * Two workers and the fallback thread share a loop. Another thread makes an actor runnable, directly, by a
 * task or through a socket. Its handler may wake a second actor, or need the loop, and then blocks
 * until that has happened. All work must be done, by one owner of the loop at a time. The
 * watcher's tick comes only when it has something to do, so that it hides no lost wake. Spinning,
 * and the standby list, only choose among steps that are here. Each -DWITHOUT_* removes one rule,
 * and must make the check fail.
 */
#define FALLBACK 2
#define NOBODY 3
#define OTHER (1 - me)

#define AWAKE 0
#define PARKED 1
#define POLLING 2
#define WOKEN 3

/* The pool. One count stands for all its queues. */
byte count, spare = 1, watcher = NOBODY;
bool idle[2] = { 0, 1 };
bool next[2], searching[3];

/* The loop. */
byte state[3], owner = NOBODY, next_owner = NOBODY;
bool is_owner[3], wanted, yield, blocked, has_tasks, poked, readable;
bool alarm; /* the fallback thread's; it is set, and rings at any time */

/* Stores that their threads have made, and that nobody else sees yet. */
bool count_buffered, blocked_buffered;

byte runs, wanted_runs;
bool task_wakes;

active proctype store_buffers()
{
end:
    do
    :: atomic { count_buffered -> count_buffered = false; count++ }
    :: atomic { blocked_buffered -> blocked_buffered = false; blocked = true }
    od
}

/* ---- Waking ---- */

inline loop_poke_if_blocked()
{
    atomic { poked = poked || blocked; blocked = false }
}

inline loop_wake(who)
{
    atomic {
#ifndef WITHOUT_POKE
        poked = poked || (state[who] == POLLING && me != who);
#endif
        state[who] = WOKEN
    }
}

inline loop_post()
{
    has_tasks = true;
    loop_poke_if_blocked()
}

inline idle_leave(who)
{
    if :: idle[who] -> idle[who] = false; spare-- :: else fi
}

inline pool_rouse()
{
    atomic {
        if
        :: idle[0] && (watcher != 0 || !idle[1]) -> sleeper = 1; idle_leave(0)
        :: idle[1] && (watcher != 1 || !idle[0]) -> sleeper = 2; idle_leave(1)
        :: else
        fi
    }
    if :: sleeper -> atomic { loop_wake(sleeper - 1); sleeper = 0 } :: else fi
}

inline queue_push()
{
#ifdef WITHOUT_QUEUE_FENCE
    atomic { !count_buffered -> count_buffered = true }
#else
    count++;
#endif
    if :: spare -> pool_rouse() :: else fi
}

/* `next` is empty, or another actor would have been woken before. */
inline scheduler_wake()
{
    if
    :: me >= FALLBACK -> queue_push()
    :: else ->
        next[me] = true;
        if
        :: searching[me] ->
            atomic {
                searching[me] = false;
#ifndef WITHOUT_SELF_WAKE
                state[me] = WOKEN
#endif
            }
            atomic { idle_leave(me) }
#ifndef WITHOUT_WATCHER_CALL
        :: !searching[me] && watcher == NOBODY -> if :: spare -> pool_rouse() :: else fi
#endif
        :: else
        fi
    fi
}

/* ---- Owning the loop ---- */

#define TICK (watches && (next[OTHER] || spare == 2))

inline tasks_run()
{
    if
    :: atomic { has_tasks -> has_tasks = false }
        if :: atomic { task_wakes -> task_wakes = false }; scheduler_wake() :: else fi
    :: else
    fi
}

/* With the test of drive() that leads to it. */
inline turn()
{
    atomic { state[me] == AWAKE && !yield && !late -> state[me] = POLLING }
#ifdef WITHOUT_BLOCKED_FENCE
    blocked_buffered = true;
#else
    blocked = true;
#endif
    if
    :: !has_tasks && !yield ->
end_polling:
        if :: poked || readable :: atomic { TICK -> late = true } fi
    :: else
    fi;
    if
    :: atomic { readable -> readable = false; poked = false }; scheduler_wake()
    :: atomic { !readable -> poked = false }
    fi;
    atomic {
        !blocked_buffered ->
        blocked = false;
        state[me] = (state[me] == POLLING -> AWAKE : state[me])
    }
    tasks_run()
}

inline drive()
{
    assert(owner == me);
    tasks_run();
    do
    :: turn()
    :: state[me] == WOKEN || yield || late -> break
    od
}

inline ownership_hand_over()
{
    assert(owner == me);
    owner = next_owner;
    wanted = owner != NOBODY;
    next_owner = NOBODY;
    yield = false;
    if
    :: owner != NOBODY ->
        is_owner[owner] = true;
        state[owner] = (state[owner] == PARKED -> AWAKE : state[owner])
#ifndef WITHOUT_ALARM
    :: owner == NOBODY -> alarm = true
#endif
    :: else
    fi
}

/* The alarm that it may put off first could ring before it lets go, so none is set here. */
inline ownership_give_up()
{
    if :: !wanted -> owner = NOBODY :: else -> ownership_hand_over() fi
}

/* Whether the last wake came from the loop is left to chance. */
inline wait_once()
{
    atomic {
        state[me] != WOKEN && !late ->
        if
        :: owner == NOBODY -> owner = me; is_owner[me] = true
        :: else ->
            if
            :: next_owner == NOBODY -> next_owner = me; wanted = true; yield = true; loop_poke_if_blocked() /* ownership_request() */
            :: next_owner != NOBODY || owner != FALLBACK
            fi;
            state[me] = (state[me] == AWAKE -> PARKED : state[me])
        fi
    }
end_parked:
    if
    :: state[me] != PARKED
    :: atomic { state[me] == PARKED && TICK -> state[me] = AWAKE; late = true }
    fi;
    if
    :: is_owner[me] -> drive(); atomic { is_owner[me] = false; ownership_give_up() }
    :: atomic { !is_owner[me] -> next_owner = (next_owner == me -> NOBODY : next_owner) }
    fi
}

inline loop_wait()
{
    do
    :: atomic { state[me] == WOKEN -> state[me] = AWAKE; woken = true; break }
    :: state[me] != WOKEN && late -> break
    :: wait_once()
    od
}

active proctype fallback_run()
{
    byte me = FALLBACK, sleeper;
    bool watches, late;
    do
    :: atomic { owner == NOBODY -> owner = FALLBACK }
       drive();
       atomic { ownership_hand_over() }
    :: atomic { /* ownership_take_or_want() */
           owner != NOBODY ->
#ifndef WITHOUT_WANTED
           wanted = true
#else
           skip
#endif
       }
end:   atomic { alarm -> alarm = false }
    od
}

/* ---- Workers ---- */

inline worker_rest()
{
    atomic { idle[me] = true; spare++ }
    do
    :: atomic {
        !woken && !has_actor && idle[me] ->
        watches = spare < 2 && (watcher == NOBODY || watcher == me);
        watcher = (watches -> me : (watcher == me -> NOBODY : watcher));
        searching[me] = true
    }
       if
#ifndef WITHOUT_LAST_LOOK
       :: count -> woken = true /* pool_has_queued() */
       :: else -> loop_wait()
#else
       :: loop_wait()
#endif
       fi;
       atomic { /* with rescue() */
           searching[me] = false;
           has_actor = watches && late && next[OTHER];
           next[OTHER] = next[OTHER] && !has_actor;
           watches = false;
           late = false
       }
    :: atomic {
        woken || has_actor || !idle[me] ->
        idle_leave(me);
        watcher = (watcher == me -> NOBODY : watcher);
        woken = false;
        break
    }
    od
}

inline actor_run()
{
    atomic { has_actor = false; runs++; first = runs == 1 }
    if
    :: first -> wanted_runs++; scheduler_wake(); runs == 2
    :: first -> loop_post(); !has_tasks
    :: skip
    fi;
    first = false
}

active [2] proctype worker_run()
{
    byte me = _pid - 2, sleeper; /* two processes come before these */
    bool watches, late, woken, has_actor, first;
end: /* the second is spare, and not started until it is roused */
    atomic { me == 0 || state[me] == WOKEN -> state[me] = AWAKE }
    do
    :: if /* pick() */
       :: atomic { next[me] -> next[me] = false; has_actor = true }
       :: atomic { !next[me] && count -> count--; has_actor = true }
       :: else -> worker_rest()
       fi;
       if :: has_actor -> actor_run() :: else fi
    od
}

active proctype outsider()
{
    byte me = NOBODY, sleeper;
    wanted_runs = 1;
    if
    :: queue_push()
    :: task_wakes = true; loop_post()
    :: readable = true
    :: pool_rouse(); queue_push() /* for earlier work, which has gone */
    fi;
    atomic { timeout -> assert(runs == wanted_runs && !has_tasks) }
}

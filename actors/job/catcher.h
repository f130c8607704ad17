/*
 * The process's signal handler, and the thread that hears of what it has caught. The handler only
 * writes to a pipe, and the thread never runs the program's code. signals.h says what a job does.
 */
#pragma once

#include "actors/shape/local_job.h"

/* Within this, a signal is the same one again, by another way: Slurm's, and then the launcher's. */
#define REPEAT_TIME COVEY_SECONDS(1)

typedef struct {
    enum {
        EVENT_SIGNAL,
        EVENT_HOOK_DONE,
        EVENT_DEADLINE,
        EVENT_QUIT, /* for the thread itself */
    } kind;
    int signal;
    bool certain; /* from this process or its agent, so it is meant for this process alone */
} signal_event;

/* Runs on the catcher's thread, and may block. */
typedef void signal_event_fn(local_job *job, signal_event event);

/*
 * SIGTERM, SIGINT, SIGHUP or SIGPIPE. After one of the first three, a Ctrl-C ends the process in
 * the handler, and so does a SIGTERM or SIGINT that comes more than REPEAT_TIME later.
 */
bool signal_is_stop(int signal);

/* Whether the program handles it itself. */
bool signal_has_own_handler(int signal);

/* pthread_sigmask() for one signal. Safe in a handler, as is the next. */
void signal_mask(int how, int signal);

/* Ends this process as the signal's default action would. */
_Noreturn void signal_die(int signal);

/*
 * Catches those stop signals and warnings that still have their default action, and in a controller
 * SIGTSTP and SIGPIPE too. One job of a process can do that at a time; a second call for it does
 * nothing.
 */
covey_status catcher_start(local_job *job, bool is_controller, signal_event_fn *take);

/* Both return false, and do nothing, unless this job has the catcher. */
bool catcher_stop(local_job *job);
bool catcher_post(local_job *job, signal_event event);

/* ---- On the catcher's thread ---- */

/* When EVENT_DEADLINE is to come, once. */
void catcher_set_deadline(int64_t when);

/*
 * The second stops the process as Ctrl-Z does, and returns when it is continued. A SIGCONT between
 * the two cancels that, so the process cannot stop after it has been told to go on.
 */
void catcher_suspend_begin(void);
void catcher_suspend_finish(void);

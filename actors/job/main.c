/*
 * covey_main(), the one place where the library owns the process.
 *
 * The job may be ended by the controller's return, by an unhandled failure or by a signal. Only the
 * first cause is printed. A separate thread, the *ender*, then ends the job, since the controller's
 * thread may be blocked anywhere. Actors and procs get COVEY_STOP_TIMEOUT to save.
 */
#include "actor/dedicated.h"
#include "actors/agent/agent.h"
#include "actors/agent/own_output.h"
#include "actors/inspect/inspect.h"
#include "actors/job/catcher.h"
#include "actors/job/crash.h"
#include "actors/job/signals.h"
#include "base/clock.h"
#include "base/limits.h"
#include "base/process_exit.h"
#include "base/settings.h"
#include "base/text.h"

#include <errno.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define OUTPUT_GRACE COVEY_MILLISECONDS(500) /* for a stalled reader */
#define READER_GRACE COVEY_SECONDS(5)        /* for one that has taken nothing */
#define NOTICE_AFTER COVEY_SECONDS(3)        /* also what agents get to report a late rank */
#define REAP_GRACE COVEY_SECONDS(10)         /* a killed proc with a GPU exits slowly */

static struct {
    covey_runtime *runtime;
    sem_t told;
    _Atomic int exit_status; /* set once: by the first cause, or to -1 by a clean end */
    char cause[ERROR_MESSAGE_BYTES];
    pthread_t ender;
    _Atomic bool has_ender;
} program;

/* A reader that has stopped reading must not keep the job alive. */
static bool has_room(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1,
                OUTPUT_GRACE / COVEY_MILLISECONDS(1)) != 0;
}

/* Returns false if stderr is full, unless it `waits`. */
static bool cause_print(const char *cause, bool waits)
{
    char text[2 * ERROR_MESSAGE_BYTES];
    if (!waits && !has_room(STDERR_FILENO))
        return false;
    console_break();
    (void)fprintf(stderr, "%s: %s\n", program_invocation_short_name,
                  text_printable(cause, strlen(cause), text, sizeof text));
    return true;
}

/* After a failure a slow reader still gets everything. After a signal, a stuck one is given up. */
static void output_conclude(host_agent *agent, bool cause_printed)
{
    bool signalled = program.exit_status > 128;
    if (agent && agent_drain(agent, signalled ? READER_GRACE : COVEY_FOREVER))
        (void)cause_print("the rest of the ranks' output is lost, since nothing reads it", false);
    if (!cause_printed)
        (void)cause_print(program.cause, !signalled);
}

/* Returns whether this cause is the first. */
static bool cause_tell(int exit_status, const char *cause)
{
    int none = 0;
    if (!atomic_compare_exchange_strong(&program.exit_status, &none, exit_status))
        return false;
    (void)memccpy(program.cause, cause, 0, sizeof program.cause - 1);
    sem_post(&program.told);
    return true;
}

static _Noreturn void process_end(void)
{
    if (program.runtime->job)
        job_record_remove(atomic_exchange(&program.runtime->job->inspector->record, NULL));
    if (has_room(STDOUT_FILENO) && ftrylockfile(stdout) == 0)
        (void)fflush(stdout);
    process_exit_now(program.exit_status);
}

/* Returns whether everything has ended in time. */
static bool ranks_await(covey_runtime *runtime)
{
    covey_duration limit = setting_number(SETTING_STOP_TIMEOUT);
    if (covey_wait_for(runtime->ended, NOTICE_AFTER + (limit <= NOTICE_AFTER ? limit : 0)) !=
        COVEY_PENDING)
        return true;
    if (limit <= NOTICE_AFTER)
        return false;
    char notice[160];
    (void)snprintf(notice, sizeof notice,
                   "waiting up to %.3g s (COVEY_STOP_TIMEOUT) for the job to stop; Ctrl-C or "
                   "another SIGTERM kills it",
                   clock_seconds(limit));
    (void)cause_print(notice, false);
    return covey_wait_for(runtime->ended, limit) != COVEY_PENDING;
}

static void *ender_run(void *arg)
{
    (void)arg;
    while (sem_wait(&program.told) != 0) {
    }
    if (program.exit_status < 0)
        return NULL;
    covey_runtime *runtime = program.runtime;
    host_agent *agent = runtime->job->agent;
    if (agent) /* print a proc's last output before the failure that it caused */
        agent_flush(agent, clock_after(OUTPUT_GRACE));
    bool printed = cause_print(program.cause, false);
    job_terminate(runtime->job);
    if (ranks_await(runtime))
        dedicated_reap(runtime, true);
    if (agent)
        agent_halt(agent, clock_after(REAP_GRACE));
    output_conclude(agent, printed);
    process_end();
}

static void on_unhandled(void)
{
    local_job *job = program.runtime->job;
    int signal = job && program.has_ender ? job->stop_signal : 0;
    if (cause_tell(signal ? 128 + signal : 1, covey_error()) && !program.has_ender) {
        (void)cause_print(program.cause, false);
        process_end();
    }
}

static covey_status controller_run(int argc, char **argv, covey_drive_fn *drive)
{
    covey_runtime *runtime = program.runtime;
    COVEY_TRY(thread_start("covey-ender", ender_run, NULL, &program.ender));
    program.has_ender = true;
    COVEY_TRY(signals_catch(runtime->job));
    error_clear();
    covey_status status = drive(runtime->root, argc, argv);
    signals_note_return();
    (void)fflush(stdout);
    if (status != COVEY_OK && status != error_status)
        (void)fail(status,
                   "the controller returned %d (%s) with no message: covey_fail() gives one",
                   status, covey_status_name(status));
    if (status == COVEY_OK) { /* a failure while stopping still counts */
        (void)actor_halt(runtime, ROOT_ACTOR, false);
        (void)covey_wait(runtime->ended);
    }
    (void)cause_tell(status == COVEY_OK ? -1 : 1, error_for(status));
    pthread_join(program.ender, NULL);
    return COVEY_OK;
}

int covey_main(int argc, char **argv, covey_drive_fn *drive, const covey_actor_type *const *types)
{
    raise_descriptor_limit(); /* an agent holds six for each proc */
    crash_reports_start();
    program.exit_status = 0;
    program.has_ender = false;
    program.runtime = NULL;
    sem_init(&program.told, 0, 0);
    bool is_proc = false;
    covey_status status = covey_runtime_create(COVEY_OPTIONS(covey_runtime_options, .types = types),
                                               &program.runtime);
    if (status == COVEY_OK) {
        program.runtime->unhandled = on_unhandled;
        /* A proc's stdout is a pipe, which is read by the line. */
        if (setting_number(SETTING_TICKET_FD) >= 0)
            (void)setvbuf(stdout, NULL, _IOLBF, 0);
        status = covey_runtime_join(program.runtime, NULL, &is_proc);
    }
    if (status == COVEY_OK && is_proc)
        (void)covey_wait(program.runtime->ended); /* a stop or a kill; neither is a failure */
    else if (status == COVEY_OK)
        status = drive ? controller_run(argc, argv, drive)
                       : fail(COVEY_INVALID, "this program only serves as a job's proc");
    if (status != COVEY_OK && cause_tell(1, error_for(status)))
        (void)cause_print(program.cause, false);
    const local_job *job = program.runtime ? program.runtime->job : NULL;
    int fatal_signal = job && job->dies_by_signal ? job->stop_signal : 0;
    covey_runtime_destroy(program.runtime);
    if (fatal_signal) {
        (void)fflush(NULL);
        signal_die(fatal_signal);
    }
    return status == COVEY_OK && !job_output_was_lost() ? 0 : 1;
}

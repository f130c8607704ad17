/*
 * covey_main(), the one place where the library owns the process.
 *
 * The job may be ended by the controller's return, by an unhandled failure or by a signal. Only the
 * first cause is printed. A separate thread, the *ender*, then ends the job, since the controller's
 * thread may be blocked anywhere.
 */
#include "actor/dedicated.h"
#include "actors/agent/agent.h"
#include "actors/inspect/inspect.h"
#include "base/clock.h"
#include "base/limits.h"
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
#define CLEANUP_GRACE COVEY_SECONDS(2)       /* for actors' cleanup functions */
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

static void cause_print(const char *cause)
{
    char text[2 * ERROR_MESSAGE_BYTES];
    if (!has_room(STDERR_FILENO))
        return;
    (void)fprintf(stderr, "%s: %s\n", program_invocation_short_name,
                  text_printable(cause, strlen(cause), text, sizeof text));
}

/* Safe in a signal handler. Returns whether this cause is the first. */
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
    _exit(program.exit_status);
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
    cause_print(program.cause);
    (void)actor_halt(runtime, ROOT_ACTOR, true);
    if (covey_wait_for(runtime->ended, CLEANUP_GRACE) != COVEY_PENDING)
        dedicated_reap(runtime, true);
    if (agent) {
        agent_halt(agent, clock_after(REAP_GRACE));
        agent_flush(agent, clock_after(CLEANUP_GRACE));
    }
    process_end();
}

static void on_unhandled(void)
{
    if (cause_tell(1, covey_error()) && !program.has_ender) {
        cause_print(program.cause);
        process_end();
    }
}

static void on_signal(int signal)
{
    int saved_errno = errno;
    if (!cause_tell(128 + signal, signal == SIGINT ? "interrupted" : "terminated") &&
        program.exit_status != 128 + SIGINT && program.exit_status != 128 + SIGTERM)
        _exit(128 + signal);
    errno = saved_errno;
}

static void signal_catch(int signal)
{
    /* No SA_RESTART: ThreadSanitizer runs a handler only once the interrupted wait has returned. */
    struct sigaction action = {.sa_handler = on_signal}, before;
    if (sigaction(signal, NULL, &before) == 0 && before.sa_handler == SIG_DFL)
        (void)sigaction(signal, &action, NULL);
}

static covey_status controller_run(int argc, char **argv, covey_drive_fn *drive)
{
    covey_runtime *runtime = program.runtime;
    COVEY_TRY(thread_start("covey-ender", ender_run, NULL, &program.ender));
    program.has_ender = true;
    signal_catch(SIGINT);
    signal_catch(SIGTERM);
    error_clear();
    covey_status status = drive(runtime->root, argc, argv);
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
        cause_print(program.cause);
    covey_runtime_destroy(program.runtime);
    return status == COVEY_OK ? 0 : 1;
}

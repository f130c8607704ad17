/* `covey stop`. A job ends with its controller, so a signal to that is all it takes. */
#include "base/clock.h"
#include "base/status.h"
#include "launcher/inspect/survey.h"
#include "launcher/support/cli.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

static const char help[] =
    "Usage: covey stop [OPTION...] [JOB]\n"
    "\n"
    "Sends a job's controller SIGTERM, and waits for it to end. JOB is its pid or name, and may\n"
    "be left out if you have only one job on this machine.\n"
    "\n"
    "  --kill               send SIGKILL; the job's other processes still end\n"
    "  --timeout DURATION   how long to wait (default 60s)\n";

static covey_status stop(const char *wanted, int signal, covey_duration timeout)
{
    running_job job;
    COVEY_TRY(job_find(wanted, &job));
    if (!job.pid)
        return fail(COVEY_DENIED, "%s runs in another container; stop it from there", job.program);
    if (kill(job.pid, signal) != 0 && errno != ESRCH)
        return fail_errno(errno, "cannot signal process %d", job.pid);
    kill(job.pid, SIGCONT);
    for (int64_t until = clock_after(timeout); job_is_running(&job); usleep(10000)) {
        if (clock_now() > until)
            return fail(COVEY_DEADLINE, "job %d is still running; `covey ps` shows why%s", job.pid,
                        signal == SIGKILL ? "" : ", and `covey stop --kill` ends it");
    }
    return COVEY_OK;
}

typedef struct {
    int signal;
    covey_duration timeout;
} stop_options;

static covey_status take_option(void *arg, int option, const char *value)
{
    stop_options *options = arg;
    if (option == 't')
        return duration_parse("--timeout", value, &options->timeout);
    options->signal = SIGKILL;
    return COVEY_OK;
}

int stop_main(int argc, char **argv)
{
    static const struct option table[] = {
        {"kill", no_argument, NULL, 'k'}, {"timeout", required_argument, NULL, 't'}, {0}};
    stop_options options = {SIGTERM, COVEY_SECONDS(60)};
    int result =
        command_parse(&(command_syntax){{help}, NULL, table, take_option, &options, 1}, argc, argv);
    if (result != KEEP_GOING)
        return result;
    return exit_status_of(stop(argv[optind], options.signal, options.timeout));
}

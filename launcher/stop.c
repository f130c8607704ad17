/* `covey stop`. A job ends with its controller, so a signal to that is all it takes. */
#include "base/clock.h"
#include "base/status.h"
#include "launcher/cli.h"
#include "launcher/survey.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static const char help[] =
    "Usage: covey stop [OPTION...] [JOB]\n"
    "\n"
    "Sends a job's controller SIGTERM, and waits for it to end. JOB is its pid or name, and may "
    "be\n"
    "left out if you have only one job on this machine.\n"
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

int stop_main(int argc, char **argv)
{
    static const struct option table[] = {{"kill", no_argument, NULL, 'k'},
                                          {"timeout", required_argument, NULL, 't'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    int signal = SIGTERM;
    covey_duration timeout = COVEY_SECONDS(60);
    for (int option; (option = getopt_long(argc, argv, ":h", table, NULL)) != -1;) {
        if (option == 'h') {
            fputs(help, stdout);
            return EXIT_SUCCESS;
        }
        if (option == 'k')
            signal = SIGKILL;
        else if (option != 't')
            return option_error(option, argv);
        else if (duration_parse("--timeout", optarg, &timeout) != COVEY_OK)
            return usage_error(argv[0], "%s", covey_error());
    }
    if (optind + 1 < argc)
        return usage_error(argv[0], "unexpected argument '%s'", argv[optind + 1]);
    return exit_status_of(stop(argv[optind], signal, timeout));
}

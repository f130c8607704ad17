/* `covey ps`. */
#include "base/status.h"
#include "launcher/inspect/view.h"
#include "launcher/support/cli.h"

#include <stdlib.h>

static const char help[] =
    "Usage: covey ps [OPTION...] [JOB]\n"
    "\n"
    "Shows the hosts, procs and actors of your jobs whose controllers run on this machine: what\n"
    "runs and for how long, who waits for whom, and transfers. JOB is a controller's pid or name.\n"
    "MAILBOX is the bytes that an actor's unfinished mail takes, not a count of messages.\n"
    "\n"
    "  -a, --all            leave out no idle actor, call or transfer\n"
    "  --json               print one JSON object a job, each on a line\n"
    "  --prometheus         print counters in Prometheus's text format\n"
    "  --timeout DURATION   how long a process may take to answer (default 2s)\n";

typedef struct {
    int format; /* its option, or 0 for the tree */
    bool all;
    covey_duration timeout;
} ps_options;

static covey_status print_surveys(const ps_options *options, const survey *surveys, size_t count)
{
    if (options->format == 'p') {
        surveys_print_prometheus(surveys, count);
        return COVEY_OK;
    }
    if (!count && !options->format)
        complain("you have no job whose controller runs on this machine");
    for (size_t i = 0; i < count; i++) {
        if (options->format == 'j') {
            json_t *object = survey_json(&surveys[i]);
            bool whole = json_dumpf(object, stdout, JSON_REAL_PRECISION(12)) == 0;
            json_decref(object);
            if (!whole && !ferror(stdout))
                return fail_no_memory();
        } else {
            tree_print(stdout, &surveys[i],
                       &(tree_options){.terminal = stdout, .all = options->all});
        }
        if (options->format == 'j' || i + 1 < count)
            putchar('\n');
    }
    return COVEY_OK;
}

static covey_status show(const ps_options *options, const char *wanted)
{
    running_job *jobs;
    size_t count;
    COVEY_TRY(jobs_find(wanted, &jobs, &count));
    survey *surveys = calloc(count + 1, sizeof *surveys);
    covey_status status = surveys ? COVEY_OK : fail_no_memory();
    for (size_t i = 0; i < count && status == COVEY_OK; i++) {
        covey_runtime *visitor;
        if ((status = visitor_create(&jobs[i], &visitor)) != COVEY_OK)
            break;
        status = survey_take(visitor, &jobs[i], options->timeout, &surveys[i]);
        covey_runtime_destroy(visitor);
    }
    if (status == COVEY_OK)
        status = print_surveys(options, surveys, count);
    for (size_t i = 0; surveys && i < count; i++)
        survey_clear(&surveys[i]);
    free(surveys);
    free(jobs);
    return status;
}

static covey_status take_option(void *arg, int option, const char *value)
{
    ps_options *options = arg;
    if (option == 't')
        return duration_parse("--timeout", value, &options->timeout);
    if (option == 'a')
        options->all = true;
    else if (options->format && options->format != option)
        return fail(COVEY_INVALID, "give only one of --json and --prometheus");
    else
        options->format = option;
    return COVEY_OK;
}

int ps_main(int argc, char **argv)
{
    static const struct option table[] = {
        {"all", no_argument, NULL, 'a'},
        {"json", no_argument, NULL, 'j'},
        {"prometheus", no_argument, NULL, 'p'},
        {"timeout", required_argument, NULL, 't'},
        {0},
    };
    ps_options options = {.timeout = COVEY_SECONDS(2)};
    int result =
        command_parse(&(command_syntax){{help}, "a", table, take_option, &options, 1}, argc, argv);
    return result == KEEP_GOING ? exit_status_of(show(&options, argv[optind])) : result;
}

/* --tee, --redirects, --log-dir and --local-ranks-filter, with torchrun's layout of files. */
#include "launcher/commands/exec.h"

#include "base/status.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Each attempt is a proc mesh of its own, so the agents' label is "RANK" or "ATTEMPT.RANK". */
static void route_choose(const output_router *router, int stream, output_route *route)
{
    const exec_logs *logs = (const exec_logs *)router;
    const torchrun_flags *flags = logs->flags;
    if (!logs->ready)
        return;
    const char *dot = strchr(route->label, '.');
    unsigned long attempt = dot ? strtoul(route->label, NULL, 10) : 0;
    uint32_t rank = (uint32_t)strtoul(dot ? dot + 1 : route->label, NULL, 10);
    uint32_t local_rank = rank % logs->plan->per_host;
    snprintf(route->label, sizeof route->label, "%u",
             logs->plan->node * logs->plan->per_host + rank);

    unsigned bit = stream == STDERR_FILENO ? 2 : 1;
    bool teed = streams_of(flags->tee, local_rank) & bit;
    if (teed || (streams_of(flags->redirects, local_rank) & bit)) {
        route->shown = teed;
        if (*logs->directory)
            snprintf(route->file, sizeof route->file, "%s/attempt_%lu/%u/%s.log", logs->directory,
                     attempt, rank, stream == STDERR_FILENO ? "stderr" : "stdout");
    }
    route->shown &= !flags->shown_ranks || ranks_include(flags->shown_ranks, local_rank);
}

void exec_logs_init(exec_logs *logs, const torchrun_flags *flags, const exec_plan *plan)
{
    *logs = (exec_logs){.router.choose = route_choose, .flags = flags, .plan = plan};
}

covey_status exec_logs_open(exec_logs *logs, bool has_output_directory)
{
    const torchrun_flags *flags = logs->flags;
    const char *parent = flags->log_directory, *temporary = getenv("TMPDIR");
    if (parent ? strcmp(parent, "/dev/null") == 0
               : has_output_directory || !(flags->tee || flags->redirects))
        return COVEY_OK;
    if (!parent)
        parent = temporary && *temporary ? temporary : "/tmp";
    COVEY_TRY(directory_make(parent));
    snprintf(logs->directory, sizeof logs->directory, "%s/%s%.64s_XXXXXX", parent,
             flags->log_directory ? "" : "covey_", logs->plan->run_id);
    for (char *at = logs->directory + strlen(parent) + 1; (at = strchr(at, '/'));)
        *at = '-';
    if (!mkdtemp(logs->directory))
        return fail_errno(errno, "cannot make a directory in %s", parent);
    if (!flags->log_directory)
        complain("the ranks' logs go to %s", logs->directory);
    return COVEY_OK;
}

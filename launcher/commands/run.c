/* `covey run`. */
#include "launcher/launch/launch.h"
#include "launcher/support/child.h"
#include "launcher/support/cli.h"

#include "base/status.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

static const char help[] =
    "Usage: covey run [OPTION...] PROGRAM [ARGUMENT...]\n"
    "\n"
    "Starts an agent on each host, and runs PROGRAM here as their controller. The program and the\n"
    "working directory must be at the same path on every host. Exits with the program's status.\n";

/* A program that is started alone is its own agent. */
static int become_program(const launch_options *options, char **command)
{
    if (options->secret_file && setenv("COVEY_SECRET_FILE", options->secret_file, true) != 0)
        return exit_status_of(fail_no_memory());
    execvp(command[0], command);
    return cannot_run_status(fail_to_run(command[0], errno));
}

int run_main(int argc, char **argv)
{
    launch_options options;
    int result = launch_options_parse(&(launch_syntax){.help = help, .runs_ranks = true}, argc,
                                      argv, &options);
    if (result != KEEP_GOING)
        return result;
    if (optind == argc)
        result = usage_error(argv[0], "name the program to run");
    else if (launch_options_placed(&options).source == HOSTS_HERE && !options.output_directory &&
             !options.trace_file)
        result = become_program(&options, argv + optind);
    else
        result = launch(&options, argv + optind);
    launch_options_clear(&options);
    return result;
}

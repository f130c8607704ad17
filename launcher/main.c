/* The `covey` command. */
#include "launcher/support/cli.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} subcommand;

static const subcommand commands[] = {
    {"run", run_main, "run a Covey program on this machine, or across hosts"},
    {"exec", exec_main, "run any command on every rank, with torchrun's variables"},
    {"agent", daemon_main, "serve this host to jobs that come later"},
    {"ps", ps_main, "show a running job's hosts, procs and actors"},
    {"top", top_main, "watch them live"},
    {"stop", stop_main, "stop a running job"},
    {"doctor", doctor_main, "check NICs, GPUs and the paths between hosts"},
    {"bench", bench_hosts_main, "measure this machine, or the path between two hosts"},
    {"settings", settings_main, "list the COVEY_* variables and the limits"},
    {0},
};

static const subcommand internal_commands[] = {
    {"agent", job_agent_main, NULL},
    {"exec", exec_controller_main, NULL},
    {"doctor", doctor_controller_main, NULL},
    {"srun", srun_main, NULL},
    {"probe", probe_main, NULL},
    {0},
};

static void print_help(FILE *stream)
{
    fputs("Usage: covey COMMAND [OPTION...]\n\n", stream);
    for (const subcommand *command = commands; command->name; command++)
        fprintf(stream, "  %-10s%s\n", command->name, command->summary);
    fputs("\nSee 'covey COMMAND --help', or 'man covey'. --version prints the version.\n", stream);
}

static int dispatch(const subcommand *command, int argc, char **argv)
{
    while (command->name && strcmp(command->name, argv[0]) != 0)
        command++;
    if (!command->name)
        return usage_error("", "unknown %s '%s'", *argv[0] == '-' ? "option" : "command", argv[0]);
    return command->run(argc, argv);
}

int main(int argc, char **argv)
{
    /* Otherwise a socket could take a closed stream's number, and get its output. */
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) != fd)
            return EXIT_FAILURE;
    }
    (void)own_path(); /* now, since the kernel no longer gives it once an upgrade replaces us */
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (argc > 2 && strcmp(argv[1], "internal") == 0)
        return dispatch(internal_commands, argc - 2, argv + 2);
    if (argc > 2 && strcmp(argv[1], "help") == 0)
        return dispatch(commands, 2, (char *[]){argv[2], "--help", NULL});
    if (strcmp(argv[1], "--version") == 0)
        printf("covey %s\n", covey_version());
    else if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
             strcmp(argv[1], "help") == 0)
        print_help(stdout);
    else
        return dispatch(commands, argc - 1, argv + 1);
    return exit_status_of(COVEY_OK);
}

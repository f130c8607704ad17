/* The options of every subcommand that starts a job. */
#pragma once

#include "launcher/support/cli.h"
#include "launcher/support/hostlist.h"
#include "launcher/support/slurm.h"

struct fleet;

typedef enum {
    HOSTS_HERE,
    HOSTS_BY_SSH,
    HOSTS_BY_SLURM,
    HOSTS_BY_MPI,
    HOSTS_BY_DAEMONS,
} host_source;

typedef struct {
    host_source source;
    host_list hosts;
    slurm_place slurm;           /* all zero unless launch_options_placed() chose Slurm */
    const char *starter_options; /* for srun or mpirun, as shell text; may be NULL */
    uint32_t nodes;              /* 0 leaves it to srun or mpirun */
    const char *secret_file, *output_directory, *trace_file;
    const struct output_router *router; /* may be NULL */
    ARRAY(char *) shared; /* the names of the variables that --env has put in our environment */
    bool this_host_only;  /* with no host option, stay here even inside a Slurm allocation */

    /* Runs once the agents are ready, before the controller starts. May be NULL. */
    covey_status (*hosts_ready)(void *arg, const struct fleet *agents);
    void *hosts_ready_arg;
} launch_options;

enum {
    OPTION_OWN = 512 /* a subcommand numbers its own options from here */
};

typedef struct {
    const char *help;
    bool runs_ranks;          /* takes --output and --trace */
    const struct option *own; /* ends in zeroes; may be NULL */
    const char *letters;      /* of its own short options, as for getopt(); may be NULL */
    covey_status (*take)(void *arg, int option, const char *value);
    void *arg;
} launch_syntax;

/* As command_parse(). After KEEP_GOING, the caller clears `options`. */
int launch_options_parse(const launch_syntax *syntax, int argc, char **argv,
                         launch_options *options);

/*
 * The same options, which still own everything, as they apply where the command runs: inside a
 * Slurm allocation of several nodes, no host option means --slurm.
 */
launch_options launch_options_placed(const launch_options *options);

void launch_options_clear(launch_options *options);

/* Whether an argument is one of the options that choose hosts. */
bool is_host_option(const char *argument);

/*
 * The parts of `covey exec`. exec_flags.c reads torchrun's flags, exec.c decides what they mean for
 * the hosts at hand and launches the job, exec_logs.c routes its output, and exec_controller.c is
 * the job's controller, which starts and restarts the ranks.
 */
#pragma once

#include "launcher/support/options.h"
#include "launcher/support/output.h"

/* ---- torchrun's flags ---- */

/* Which streams of which local ranks: see streams_of(). */
typedef const char *stream_choice;

typedef enum {
    PROCS_GIVEN,
    PROCS_PER_GPU,
    PROCS_PER_CPU,
    PROCS_AUTO, /* one for each GPU, or for each CPU if there is none */
} procs_rule;

/* What was not given is zero or NULL. The text is borrowed from argv and the environment. */
typedef struct {
    bool any_given; /* other than --master-port: the command line was written for torchrun */
    uint32_t least_nodes, most_nodes;
    procs_rule procs_rule;
    uint32_t procs;
    bool standalone, has_node_rank;
    uint32_t node_rank, max_restarts;
    const char *backend, *run_id, *role, *local_address;
    char master_address[256], endpoint_host[256];
    uint32_t master_port, endpoint_port;
    bool module, no_python, run_path, virtual_local_rank;
    const char *log_directory, *shown_ranks;
    stream_choice redirects, tee;
    uint32_t shutdown_seconds;
    bool has_shutdown_seconds;
} torchrun_flags;

#define TORCHRUN_LETTERS "mr:t:"
#define MOST_TORCHRUN_FLAGS 32

/* The flags as they were written, which is how command_parse() hands them over. */
typedef struct {
    const char *values[MOST_TORCHRUN_FLAGS];
    char underscored[MOST_TORCHRUN_FLAGS][32];
} torchrun_words;

/* Appends both spellings of each flag to a table of options, which then points into `words`. */
void torchrun_options_list(torchrun_words *words, struct option *end);

/* Takes one of those options, or of TORCHRUN_LETTERS. */
void torchrun_option_take(torchrun_words *words, int option, const char *value);

/* Checks the words, and the PET_* variables of the flags that are not among them. */
covey_status torchrun_flags_read(const torchrun_words *words, torchrun_flags *flags);

/* A sum of 1 for stdout and 2 for stderr. `choice` is such as "3" or "0:1,1:2", or NULL. */
unsigned streams_of(stream_choice choice, uint32_t local_rank);

/* Whether a list such as "0,2" has the rank. */
bool ranks_include(const char *list, uint32_t local_rank);

/* ---- From the launcher to the controller ---- */

typedef struct {
    const char *shape;            /* of one host's ranks */
    uint32_t per_host;            /* how many that is */
    uint32_t least, most;         /* how many of the job's hosts get ranks; the rest are spares */
    uint32_t node, nodes;         /* for one node's share of a larger job; otherwise both are 0 */
    uint32_t gpus, cpus;          /* as in covey_procs_options */
    int numa, virtual_local_rank; /* booleans, in the type that Jansson stores */
    uint32_t max_restarts;
    const char *role, *run_id;
    const char *master_address; /* "" for that of rank 0's host */
    json_t *master_ports;       /* one for each host, in case it gets rank 0 */
} exec_plan;

/* The plan as one argument of `covey internal exec PLAN COMMAND...`. The caller frees it. */
covey_status exec_plan_write(const exec_plan *plan, char **text);

/* ---- Output ---- */

typedef struct {
    output_router router;
    const torchrun_flags *flags;
    const exec_plan *plan;
    char directory[PATH_MAX - 64]; /* this run's, or empty if nothing is written to one */
    _Atomic bool ready; /* its store hands `directory` and the plan to the thread that routes */
} exec_logs;

/* Borrows `flags` and `plan`. The router is ready for use after exec_logs_open(). */
void exec_logs_init(exec_logs *logs, const torchrun_flags *flags, const exec_plan *plan);
covey_status exec_logs_open(exec_logs *logs, bool has_output_directory);

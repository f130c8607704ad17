/* `covey exec`: runs a script or any command on every rank, as torchrun would. */
#include "launcher/commands/exec.h"

#include "actors/shape/local_job.h"
#include "actors/shape/view.h"
#include "base/random.h"
#include "base/status.h"
#include "launcher/launch/fleet.h"
#include "launcher/launch/launch.h"
#include "launcher/support/child.h"
#include "launcher/support/slurm.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* torchrun's defaults, for nodes that have no other way to agree. */
#define STATIC_PORT 29500
#define C10D_PORT 29400

static const char help[] =
    "Usage: covey exec [OPTION...] SCRIPT.py [ARGUMENT...]\n"
    "       covey exec [OPTION...] -m MODULE [ARGUMENT...]\n"
    "       covey exec [OPTION...] [--] COMMAND [ARGUMENT...]\n"
    "\n"
    "Runs it on every rank, with torchrun's variables: RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR\n"
    "and the rest. The first rank to fail ends the others, and gives the exit status.\n"
    "\n"
    "  --nproc-per-node N   the ranks of each host: a number, gpu, cpu or auto (default: one)\n"
    "  --mesh SHAPE         the same as a shape, such as gpus=8\n"
    "  --nnodes N|MIN:MAX   how many of the hosts get ranks; the rest are spares (default: all)\n"
    "  --standalone         use only this machine, even inside a Slurm allocation\n"
    "  --max-restarts N     start all ranks again after a failure, up to N times\n"
    "  --gpus-per-rank N    let each rank see only N GPUs, its own (default: all)\n"
    "  --cpus-per-rank N    run each rank on N CPUs, its own (default: all)\n"
    "  --numa               spread the ranks over NUMA nodes, each bound to its own\n"
    "  --master-port PORT   MASTER_PORT (default: a free one of rank 0's host)\n"
    "  --node-rank R        with --nnodes and --master-addr: run only this machine's share\n"
    "  --no-python          run the command itself, whatever its name\n"
    "  -t, --tee STREAMS    also write stdout (1), stderr (2) or both (3) to files\n"
    "  -r, --redirects STREAMS  write them only to files\n"
    "  --log-dir DIRECTORY  where those files go (default: a temporary directory)\n"
    "  --local-ranks-filter LIST  show the output of only these ranks of each host\n"
    "\n"
    "torchrun's other flags, their spellings with underscores and PET_* variables work too, or\n"
    "are refused with what to use instead.\n";

enum {
    OPTION_MESH = OPTION_OWN,
    OPTION_GPUS,
    OPTION_CPUS,
    OPTION_NUMA,
};

static const struct option own_options[] = {
    {"mesh", required_argument, NULL, OPTION_MESH},
    {"gpus-per-rank", required_argument, NULL, OPTION_GPUS},
    {"cpus-per-rank", required_argument, NULL, OPTION_CPUS},
    {"numa", no_argument, NULL, OPTION_NUMA},
    {0},
};

/* The controller's command is `covey internal exec PLAN`, and then the ranks' own. */
#define PLAN_WORD 3

typedef struct {
    launch_options options;
    torchrun_words words;
    torchrun_flags flags;
    exec_plan plan;
    exec_logs logs;
    uint32_t master_port; /* 0 for a free one */
    char **command;
    char shape[32], run_id[24], output_directory[PATH_MAX];
} exec_job;

static covey_status shape_take(exec_plan *plan, const char *shape)
{
    view hosts, ranks;
    COVEY_TRY(view_make(NULL, "hosts=1", &hosts));
    covey_status status = view_make(&hosts, shape, &ranks);
    if (status != COVEY_OK)
        return fail(status, "--mesh takes a shape, such as gpus=8: %s", covey_error());
    plan->shape = shape;
    plan->per_host = view_size(&ranks);
    return COVEY_OK;
}

static covey_status option_take(void *arg, int option, const char *value)
{
    exec_job *job = arg;
    switch (option) {
    case OPTION_MESH:
        return shape_take(&job->plan, value);
    case OPTION_GPUS:
        return count_parse("--gpus-per-rank", value, UINT16_MAX, &job->plan.gpus);
    case OPTION_CPUS:
        return count_parse("--cpus-per-rank", value, UINT16_MAX, &job->plan.cpus);
    case OPTION_NUMA:
        job->plan.numa = true;
        return COVEY_OK;
    default:
        torchrun_option_take(&job->words, option, value);
        return COVEY_OK;
    }
}

/* ---- Before any host is started, or waited for in a queue ---- */

/*
 * Whether this command can launch for every node that the flags speak of, through Slurm. It cannot
 * where a batch script starts each node's command in a step of its own.
 */
static bool allocation_serves(const torchrun_flags *flags)
{
    slurm_place place = slurm_place_find();
    return place.spans && (place.step_nodes || flags->node_rank == 0);
}

static bool is_static(const torchrun_flags *flags)
{
    return !flags->backend || strcmp(flags->backend, "static") == 0;
}

/* This command is one of several, one on each node, that know nothing of each other. */
static covey_status share_plan(exec_job *job)
{
    static const char one_launcher[] =
        "run one `covey exec` for all nodes, with --hosts, --agents or in a Slurm allocation";
    const torchrun_flags *flags = &job->flags;
    const char *master = *flags->endpoint_host ? flags->endpoint_host : flags->master_address;
    if (!flags->has_node_rank || !*master)
        return fail(COVEY_INVALID,
                    "--nnodes asks for several nodes, but nothing says which: %s; or one on each "
                    "node, with its --node-rank and the first node's --master-addr",
                    one_launcher);
    if (flags->least_nodes != flags->most_nodes || flags->max_restarts ||
        !(is_static(flags) || strcmp(flags->backend, "c10d") == 0))
        return fail(COVEY_INVALID,
                    "%s needs the nodes to agree, which they cannot by --node-rank: %s",
                    flags->least_nodes != flags->most_nodes ? "--nnodes MIN:MAX"
                    : flags->max_restarts                   ? "--max-restarts"
                                                            : "this --rdzv-backend",
                    one_launcher);
    job->options.this_host_only = true;
    job->plan.node = flags->node_rank;
    job->plan.nodes = flags->most_nodes;
    job->plan.least = job->plan.most = 1;
    job->plan.master_address = master;
    job->plan.run_id = flags->run_id ? flags->run_id : "none";
    job->master_port = flags->endpoint_port ? flags->endpoint_port
                       : flags->master_port ? flags->master_port
                       : is_static(flags)   ? STATIC_PORT
                                            : C10D_PORT;
    if (job->options.output_directory) { /* the nodes may share it, and each is a run of its own */
        snprintf(job->output_directory, sizeof job->output_directory, "%s/node-%u",
                 job->options.output_directory, flags->node_rank);
        job->options.output_directory = job->output_directory;
    }
    return COVEY_OK;
}

static covey_status nodes_plan(exec_job *job)
{
    const torchrun_flags *flags = &job->flags;
    launch_options *options = &job->options;
    bool has_hosts = options->source != HOSTS_HERE;
    job->plan.least = flags->least_nodes;
    job->plan.most = flags->most_nodes;
    job->master_port = flags->master_port;
    if (flags->standalone) {
        if (has_hosts || flags->least_nodes > 1)
            return fail(COVEY_INVALID,
                        "--standalone is for this machine alone: leave it out, or %s",
                        has_hosts ? "the hosts" : "--nnodes");
        options->this_host_only = true;
        return COVEY_OK;
    }
    if (flags->has_node_rank && flags->most_nodes && flags->node_rank >= flags->most_nodes)
        return fail(COVEY_INVALID, "--node-rank counts from 0, so it must be less than --nnodes");
    if (flags->node_rank && (has_hosts || !flags->most_nodes))
        return fail(COVEY_INVALID, "--node-rank %u %s", flags->node_rank,
                    has_hosts ? "would start a second job on these hosts: run one `covey exec`"
                              : "needs --nnodes");
    bool expects_others =
        flags->least_nodes > 1 ||
        (flags->most_nodes > 1 && (*flags->endpoint_host || *flags->master_address));
    if (!has_hosts && expects_others && !allocation_serves(flags))
        return share_plan(job);

    /* Under srun, torchrun would make each task a job of its own. */
    options->this_host_only = flags->most_nodes == 1 && slurm_place_find().step_nodes;
    if (options->source == HOSTS_BY_SLURM && !getenv("SLURM_JOB_ID") && !options->nodes &&
        !options->hosts.listed.count)
        options->nodes = flags->most_nodes;
    if (flags->run_id)
        job->plan.run_id = flags->run_id;
    if (is_static(flags) && flags->endpoint_port)
        job->master_port = flags->endpoint_port;
    return COVEY_OK;
}

static covey_status stop_timeout_set(const torchrun_flags *flags)
{
    const char *inherited = getenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
    uint32_t seconds = flags->shutdown_seconds;
    if (!flags->has_shutdown_seconds) {
        if (!inherited || getenv("COVEY_STOP_TIMEOUT"))
            return COVEY_OK;
        if (strcmp(inherited, "0") != 0)
            COVEY_TRY(count_parse("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", inherited, 86400, &seconds));
    }
    char text[16] = "1ms";
    if (seconds)
        snprintf(text, sizeof text, "%us", seconds);
    return setenv("COVEY_STOP_TIMEOUT", text, true) == 0 ? COVEY_OK : fail_no_memory();
}

/*
 * torchrun gives its operand to Python, but `covey exec` also runs any command. So without any of
 * torchrun's flags, a script that can run by itself does.
 */
static bool needs_python(const torchrun_flags *flags, const char *operand)
{
    if (flags->module || flags->run_path || flags->no_python)
        return flags->module || flags->run_path;
    bool is_script = fnmatch("*.py", operand, 0) == 0 || fnmatch("*.py[cz]", operand, 0) == 0;
    bool runs_itself = program_check(operand) == COVEY_OK, is_here = access(operand, F_OK) == 0;
    if (is_script)
        return !runs_itself || (is_here && (flags->any_given || getenv("PYTHON_EXEC")));
    return flags->any_given && is_here && !runs_itself;
}

static covey_status command_make(exec_job *job, int count, char **operands)
{
    if (!count)
        return fail(COVEY_INVALID, "name the script or the command to run");
    char **word = job->command = calloc((size_t)count + PLAN_WORD + 5, sizeof *word);
    if (!word)
        return fail_no_memory();
    *word++ = (char *)own_path();
    *word++ = "internal";
    *word++ = "exec";
    word++;
    if (needs_python(&job->flags, operands[0])) {
        char *python = getenv("PYTHON_EXEC");
        *word++ = python && *python                      ? python
                  : program_check("python3") == COVEY_OK ? "python3"
                                                         : "python";
        *word++ = "-u";
        if (job->flags.module && !job->flags.run_path)
            *word++ = "-m";
    }
    for (int i = 0; i < count; i++) {
        if (job->flags.any_given && strstr(operands[i], "${local_rank}"))
            return fail(COVEY_INVALID, "${local_rank} is not replaced in arguments: have the "
                                       "program read the variable LOCAL_RANK");
        *word++ = operands[i];
    }
    return COVEY_OK;
}

static covey_status job_plan(exec_job *job, int count, char **operands)
{
    const torchrun_flags *flags = &job->flags;
    exec_plan *plan = &job->plan;
    COVEY_TRY(torchrun_flags_read(&job->words, &job->flags));
    COVEY_TRY(stop_timeout_set(flags));
    if (plan->shape && (flags->procs_rule || (flags->procs && flags->procs != plan->per_host)))
        return fail(COVEY_INVALID, "--mesh and --nproc-per-node (or PET_NPROC_PER_NODE) both say "
                                   "how many ranks a host has: give one");
    uint64_t random;
    COVEY_TRY(random_id(&random));
    snprintf(job->run_id, sizeof job->run_id, "%016" PRIx64, random);
    plan->run_id = job->run_id;
    plan->role = flags->role ? flags->role : "default";
    plan->master_address = "";
    plan->max_restarts = flags->max_restarts;
    plan->virtual_local_rank = flags->virtual_local_rank;
    plan->gpus = plan->gpus ? plan->gpus : flags->virtual_local_rank;
    COVEY_TRY(nodes_plan(job));
    return command_make(job, count, operands);
}

/* ---- Once the hosts are known ---- */

/* The hosts are asked, since this machine may be a login node with other hardware. */
static covey_status procs_count(procs_rule rule, const fleet *agents, uint32_t *procs)
{
    bool by_gpu = rule == PROCS_PER_GPU;
    for (size_t i = 0; i < fleet_size(agents); i++)
        by_gpu |= rule == PROCS_AUTO && fleet_agent_at(agents, i).gpus;
    for (size_t i = 0; i < fleet_size(agents); i++) {
        fleet_agent host = fleet_agent_at(agents, i);
        uint32_t count = by_gpu ? host.gpus : host.cpus;
        if (!count)
            return fail(COVEY_UNAVAILABLE,
                        "--nproc-per-node finds no NVIDIA GPU on %s: give a number, or cpu",
                        host.name);
        if (i && count != *procs)
            return fail(COVEY_UNAVAILABLE,
                        "--nproc-per-node finds %u %s on %s and %u on %s, but every host gets as "
                        "many ranks: give a number",
                        *procs, by_gpu ? "GPUs" : "CPUs", fleet_agent_at(agents, 0).name, count,
                        host.name);
        *procs = count;
    }
    return COVEY_OK;
}

/* With several hosts the address is always that of rank 0's, which a restart may change. */
static const char *lone_master_address(const exec_job *job)
{
    const torchrun_flags *flags = &job->flags;
    if (flags->standalone || !is_static(flags) || !job->master_port)
        return flags->local_address ? flags->local_address : "";
    return *flags->endpoint_host ? flags->endpoint_host : flags->master_address;
}

static covey_status plan_finish(void *arg, const fleet *agents)
{
    exec_job *job = arg;
    exec_plan *plan = &job->plan;
    uint32_t hosts = (uint32_t)fleet_size(agents), procs = job->flags.procs ? job->flags.procs : 1;
    if (hosts < plan->least)
        return fail(COVEY_INVALID, "--nnodes asks for %u hosts, but the job has %u: %s",
                    plan->least, hosts, "lower it, or give the job more");
    plan->least = plan->least ? plan->least : hosts;
    plan->most = plan->most && plan->most < hosts ? plan->most : hosts;
    if (job->flags.procs_rule)
        COVEY_TRY(procs_count(job->flags.procs_rule, agents, &procs));
    snprintf(job->shape, sizeof job->shape, "ranks=%u", procs);
    if (!plan->shape)
        COVEY_TRY(shape_take(plan, job->shape));
    if (hosts == 1 && !plan->nodes && job->options.source == HOSTS_HERE)
        plan->master_address = lone_master_address(job);
    plan->master_ports = json_array();
    for (uint32_t i = 0; i < hosts; i++) {
        uint32_t port = job->master_port ? job->master_port : fleet_agent_at(agents, i).spare_port;
        if (json_array_append_new(plan->master_ports, json_integer(port)) != 0)
            return fail_no_memory();
    }
    COVEY_TRY(exec_logs_open(&job->logs, job->options.output_directory));
    job->logs.ready = true;
    return exec_plan_write(plan, &job->command[PLAN_WORD]);
}

int exec_main(int argc, char **argv)
{
    exec_job job = {0};
    struct option table[MOST_OPTIONS] = {0};
    torchrun_options_list(&job.words, options_append(table, own_options));
    launch_syntax syntax = {.help = help,
                            .runs_ranks = true,
                            .own = table,
                            .letters = TORCHRUN_LETTERS,
                            .take = option_take,
                            .arg = &job};
    int result = launch_options_parse(&syntax, argc, argv, &job.options);
    if (result != KEEP_GOING)
        return result;
    exec_logs_init(&job.logs, &job.flags, &job.plan);
    job.options.router = &job.logs.router;
    job.options.hosts_ready = plan_finish;
    job.options.hosts_ready_arg = &job;
    result = job_plan(&job, argc - optind, argv + optind) == COVEY_OK
                 ? launch(&job.options, job.command)
                 : usage_error(argv[0], "%s", covey_error());
    if (job.command)
        free(job.command[PLAN_WORD]);
    free(job.command);
    json_decref(job.plan.master_ports);
    launch_options_clear(&job.options);
    return result;
}

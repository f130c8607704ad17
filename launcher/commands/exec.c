/* `covey exec`: runs any command on every rank, with the variables that torchrun would give it. */
#include "actors/shape/view.h"
#include "base/future.h"
#include "base/status.h"
#include "conn/address.h"
#include "launcher/launch/launch.h"
#include "launcher/support/cli.h"

#include <arpa/inet.h>
#include <covey/covey.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char help[] =
    "Usage: covey exec [OPTION...] [--] COMMAND [ARGUMENT...]\n"
    "\n"
    "Runs COMMAND on every rank, with torchrun's variables: RANK, WORLD_SIZE, LOCAL_RANK,\n"
    "MASTER_ADDR and the rest. The first rank to fail ends the others, and gives the exit status.\n"
    "\n"
    "  --mesh SHAPE         the ranks of each host, such as gpus=8 (default: one)\n"
    "  --gpus-per-rank N    let each rank see only N GPUs, its own (default: all)\n"
    "  --cpus-per-rank N    run each rank on N CPUs, its own (default: all)\n"
    "  --numa               spread the ranks over NUMA nodes, each bound to its own\n"
    "  --master-port PORT   MASTER_PORT (default: a free one of the first host)\n";

enum {
    OPTION_MESH = OPTION_OWN,
    OPTION_GPUS,
    OPTION_CPUS,
    OPTION_NUMA,
    OPTION_MASTER_PORT,
};

typedef struct {
    const char *shape;
    covey_procs_options procs;
    uint32_t master_port;
} exec_options;

/* Before any host is started, or waited for in a queue. */
static covey_status shape_check(const char *shape)
{
    view hosts, ranks;
    COVEY_TRY(view_make(NULL, "hosts=1", &hosts));
    covey_status status = view_make(&hosts, shape, &ranks);
    return status == COVEY_OK
               ? COVEY_OK
               : fail(status, "--mesh takes a shape, such as gpus=8: %s", covey_error());
}

static covey_status take_option(void *arg, int option, const char *value)
{
    exec_options *options = arg;
    switch (option) {
    case OPTION_MESH:
        options->shape = value;
        return shape_check(value);
    case OPTION_GPUS:
        return count_parse("--gpus-per-rank", value, UINT16_MAX, &options->procs.gpus);
    case OPTION_CPUS:
        return count_parse("--cpus-per-rank", value, UINT16_MAX, &options->procs.cpus);
    case OPTION_NUMA:
        options->procs.numa = true;
        return COVEY_OK;
    default:
        return count_parse("--master-port", value, UINT16_MAX, &options->master_port);
    }
}

static const struct option own_options[] = {
    {"mesh", required_argument, NULL, OPTION_MESH},
    {"gpus-per-rank", required_argument, NULL, OPTION_GPUS},
    {"cpus-per-rank", required_argument, NULL, OPTION_CPUS},
    {"numa", no_argument, NULL, OPTION_NUMA},
    {"master-port", required_argument, NULL, OPTION_MASTER_PORT},
    {0},
};

int exec_main(int argc, char **argv)
{
    exec_options own = {.shape = "ranks=1"};
    launch_options options;
    int result = launch_options_parse(&(launch_syntax){help, true, own_options, take_option, &own},
                                      argc, argv, &options);
    if (result != KEEP_GOING)
        return result;
    char numbers[4][16];
    uint32_t values[] = {own.procs.gpus, own.procs.cpus, own.procs.numa, own.master_port};
    for (size_t i = 0; i < 4; i++)
        snprintf(numbers[i], sizeof numbers[i], "%u", values[i]);
    const char *words[] = {"internal", "exec",     own.shape,  numbers[0],
                           numbers[1], numbers[2], numbers[3], NULL};
    options.wants_master_port = true;
    result = optind == argc ? usage_error(argv[0], "name the command to run")
                            : launch_self(&options, words, argv + optind);
    launch_options_clear(&options);
    return result;
}

/* ---- The controller: `covey internal exec SHAPE GPUS CPUS NUMA PORT COMMAND...` ---- */

enum {
    ARGUMENT_SHAPE = 1,
    ARGUMENT_GPUS,
    ARGUMENT_CPUS,
    ARGUMENT_NUMA,
    ARGUMENT_PORT,
    ARGUMENT_COMMAND,
};

#define MOST_VARIABLES 16

typedef struct {
    char text[MOST_VARIABLES][96];
    const char *list[MOST_VARIABLES + 1];
    size_t count;
} variables;

#define VARIABLE_ADD(set, ...)                                                                     \
    (snprintf((set)->text[(set)->count], sizeof *(set)->text, __VA_ARGS__),                        \
     (set)->list[(set)->count] = (set)->text[(set)->count], (set)->count++)

/* Covey itself gives each proc the variables that differ by rank. */
static void torchrun_variables(covey_ctx *ctx, char **argv, size_t per_host, variables *set)
{
    size_t hosts = covey_mesh_size(covey_hosts(ctx));
    covey_ref first = covey_mesh_ref(covey_hosts(ctx), 0);
    struct in6_addr master;
    memcpy(&master, first.host, sizeof master);
    bool ipv4 = IN6_IS_ADDR_V4MAPPED(&master);
    char address[INET6_ADDRSTRLEN];
    inet_ntop(ipv4 ? AF_INET : AF_INET6, first.host + (ipv4 ? 12 : 0), address, sizeof address);

    VARIABLE_ADD(set, "MASTER_ADDR=%s", address);
    VARIABLE_ADD(set, "MASTER_PORT=%s",
                 strcmp(argv[ARGUMENT_PORT], "0") != 0 ? argv[ARGUMENT_PORT]
                                                       : getenv("MASTER_PORT"));
    VARIABLE_ADD(set, "GROUP_WORLD_SIZE=%zu", hosts);
    VARIABLE_ADD(set, "ROLE_WORLD_SIZE=%zu", hosts * per_host);
    VARIABLE_ADD(set, "ROLE_NAME=default");
    VARIABLE_ADD(set, "TORCHELASTIC_RESTART_COUNT=0");
    VARIABLE_ADD(set, "TORCHELASTIC_MAX_RESTARTS=0");
    VARIABLE_ADD(set, "TORCHELASTIC_USE_AGENT_STORE=False");
    VARIABLE_ADD(set, "TORCHELASTIC_RUN_ID=%016" PRIx64, covey_self(ctx).process);
    const char *unbuffered = getenv("PYTHONUNBUFFERED"), *threads = getenv("OMP_NUM_THREADS");
    VARIABLE_ADD(set, "PYTHONUNBUFFERED=%s", unbuffered ? unbuffered : "1");
    if (threads || (per_host > 1 && strcmp(argv[ARGUMENT_CPUS], "0") == 0))
        VARIABLE_ADD(set, "OMP_NUM_THREADS=%s", threads ? threads : "1");
}

/* covey_main() gives its drive no argument of ours. */
static struct {
    covey_future *reported;
    _Atomic int result;
} outcome;

static covey_status on_failure(covey_ctx *ctx, void *state, const covey_failure *failure)
{
    (void)ctx, (void)state;
    int none = EXIT_SUCCESS;
    int result = failure->signal      ? EXIT_SIGNALLED + failure->signal
                 : failure->exit_code ? failure->exit_code
                                      : EXIT_FAILURE;
    if (!atomic_compare_exchange_strong(&outcome.result, &none, result))
        return COVEY_OK;
    complain("rank %zu failed: %s", failure->rank, failure->cause);
    if (failure->mesh)
        covey_future_release(covey_mesh_kill(failure->mesh));
    future_end(outcome.reported, COVEY_OK, NULL);
    return COVEY_OK;
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc;
    variables set = {0};
    view per_host;
    COVEY_TRY(view_make(NULL, argv[ARGUMENT_SHAPE], &per_host));
    torchrun_variables(ctx, argv, view_size(&per_host), &set);
    COVEY_TRY(covey_supervise(ctx, on_failure, NULL));
    covey_procs *ranks;
    COVEY_TRY(covey_procs_spawn(
        covey_hosts(ctx), argv[ARGUMENT_SHAPE],
        COVEY_OPTIONS(covey_procs_options, .command = (const char *const *)argv + ARGUMENT_COMMAND,
                      .env = set.list, .gpus = (uint32_t)strtoul(argv[ARGUMENT_GPUS], NULL, 10),
                      .cpus = (uint32_t)strtoul(argv[ARGUMENT_CPUS], NULL, 10),
                      .numa = strcmp(argv[ARGUMENT_NUMA], "0") != 0),
        &ranks));

    /* The monitor may hear of a failure before the hook does. */
    if (covey_finish(covey_mesh_monitor(ranks)) != COVEY_OK)
        return covey_wait(outcome.reported);
    return COVEY_OK;
}

int exec_controller_main(int argc, char **argv)
{
    if (argc <= ARGUMENT_COMMAND || !getenv("MASTER_PORT"))
        return usage_error("exec", "this is for `covey exec` to start");
    if (!(outcome.reported = future_create(NULL)))
        return exit_status_of(fail_no_memory());
    int result = covey_main(argc, argv, drive, COVEY_TYPES());
    return outcome.result != EXIT_SUCCESS ? outcome.result : result;
}

/*
 * `covey internal exec PLAN COMMAND...`: the controller of a `covey exec`. Each *attempt* is a new
 * proc mesh on hosts that are alive then, and begins once every rank of the last one has ended.
 */
#include "launcher/commands/exec.h"

#include "actors/mesh/spawn.h"
#include "base/future.h"
#include "base/status.h"

#include <arpa/inet.h>
#include <covey/covey.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/*
 * A scheduler signals all of a job's processes at once, so a rank may end before the controller
 * hears of it. The pause before a restart gives that news the time to come.
 */
#define RESTART_PAUSE COVEY_SECONDS(1)

#define MOST_VARIABLES 24

/* ---- The plan as JSON ---- */

#define PLAN_FORMAT "{ss si si si si si si si sb sb si ss ss ss so}"
#define PLAN_FIELDS(FIELD)                                                                         \
    "shape", FIELD(shape), "per_host", FIELD(per_host), "least", FIELD(least), "most",             \
        FIELD(most), "node", FIELD(node), "nodes", FIELD(nodes), "gpus", FIELD(gpus), "cpus",      \
        FIELD(cpus), "numa", FIELD(numa), "virtual_local_rank", FIELD(virtual_local_rank),         \
        "max_restarts", FIELD(max_restarts), "role", FIELD(role), "run_id", FIELD(run_id),         \
        "master_address", FIELD(master_address), "master_ports", FIELD(master_ports)

covey_status exec_plan_write(const exec_plan *plan, char **text)
{
#define VALUE(name) plan->name
    json_incref(plan->master_ports);
    json_t *object = json_pack(PLAN_FORMAT, PLAN_FIELDS(VALUE));
    if (!object)
        return fail(COVEY_INVALID, "--role, --rdzv-id and addresses must be UTF-8 text");
    *text = json_dumps(object, JSON_COMPACT);
    json_decref(object);
    return *text ? COVEY_OK : fail_no_memory();
}

/* The plan then points into `object`. */
static bool plan_read(json_t *object, exec_plan *plan)
{
#define PLACE(name) &plan->name
    return object && json_unpack(object, PLAN_FORMAT, PLAN_FIELDS(PLACE)) == 0;
}

/* ---- What the ranks are told ---- */

typedef struct {
    char *list[MOST_VARIABLES + 1];
    size_t count;
    bool incomplete;
} variables;

__attribute__((format(printf, 2, 3))) static void variable_add(variables *set, const char *format,
                                                               ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&set->list[set->count], format, arguments) < 0)
        set->incomplete = true;
    else
        set->count++;
    set->list[set->count] = NULL;
    va_end(arguments);
}

static void variable_default(variables *set, const char *name, const char *otherwise)
{
    const char *given = getenv(name);
    if (given || otherwise)
        variable_add(set, "%s=%s", name, given ? given : otherwise);
}

static void master_variables(covey_ctx *ctx, const exec_plan *plan, covey_ref first, variables *set)
{
    struct in6_addr master;
    memcpy(&master, first.host, sizeof master);
    bool ipv4 = IN6_IS_ADDR_V4MAPPED(&master);
    char address[INET6_ADDRSTRLEN];
    inet_ntop(ipv4 ? AF_INET : AF_INET6, first.host + (ipv4 ? 12 : 0), address, sizeof address);
    variable_add(set, "MASTER_ADDR=%s", *plan->master_address ? plan->master_address : address);

    size_t host = json_array_size(plan->master_ports) - 1;
    while (host && covey_mesh_ref(covey_hosts(ctx), host).process != first.process)
        host--;
    variable_add(set, "MASTER_PORT=%d",
                 (int)json_integer_value(json_array_get(plan->master_ports, host)));
}

/* The agents add those that differ by rank. */
static void job_variables(const exec_plan *plan, uint32_t nodes, uint32_t attempt, variables *set)
{
    variable_add(set, "GROUP_WORLD_SIZE=%u", nodes);
    variable_add(set, "ROLE_WORLD_SIZE=%u", nodes * plan->per_host);
    variable_add(set, "ROLE_NAME=%s", plan->role);
    variable_add(set, "TORCHELASTIC_RESTART_COUNT=%u", attempt);
    variable_add(set, "TORCHELASTIC_MAX_RESTARTS=%u", plan->max_restarts);
    variable_add(set, "TORCHELASTIC_RUN_ID=%s", plan->run_id);
    variable_add(set, "TORCHELASTIC_USE_AGENT_STORE=False"); /* so rank 0 serves the store */
    variable_add(set, "TORCHELASTIC_ERROR_FILE=");           /* so tracebacks go to stderr */
    variable_add(set, "TORCHELASTIC_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGUSR1,SIGUSR2");
    variable_default(set, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    variable_default(set, "PYTHONUNBUFFERED", "1");
    variable_default(set, "PYTHONFAULTHANDLER", "1");
    variable_default(set, "OMP_NUM_THREADS", plan->per_host > 1 && !plan->cpus ? "1" : NULL);
}

/* ---- Attempts ---- */

/* covey_main() gives its drive no argument of ours. */
static struct {
    exec_plan plan;
    pthread_mutex_t lock; /* the failure hook runs on another thread */
    uint32_t attempt;
    covey_procs *ranks;     /* this attempt's; NULL once one of them has failed */
    covey_future *reported; /* ends when that failure has been printed */
    int result;
} job = {.lock = PTHREAD_MUTEX_INITIALIZER};

static covey_status on_failure(covey_ctx *ctx, void *state, const covey_failure *failure)
{
    (void)ctx, (void)state;
    pthread_mutex_lock(&job.lock);
    if (job.ranks && failure->mesh == job.ranks) {
        job.result = failure->signal          ? EXIT_SIGNALLED + failure->signal
                     : failure->exit_code > 0 ? failure->exit_code
                                              : EXIT_FAILURE;
        covey_future_release(covey_mesh_terminate(job.ranks));
        job.ranks = NULL;
        complain("rank %zu failed: %s", (size_t)job.plan.node * job.plan.per_host + failure->rank,
                 failure->cause);
        future_end(job.reported, COVEY_OK, NULL);
    }
    pthread_mutex_unlock(&job.lock);
    return COVEY_OK;
}

/* The first hosts that are alive, as many as the plan wants. */
static covey_status hosts_choose(covey_ctx *ctx, covey_mesh **chosen)
{
    covey_mesh *live;
    COVEY_TRY(covey_hosts_live(ctx, &live));
    size_t count = covey_mesh_size(live);
    char selection[32];
    snprintf(selection, sizeof selection, "hosts=0:%zu",
             count < job.plan.most ? count : job.plan.most);
    covey_status status =
        count < job.plan.least
            ? fail(COVEY_UNAVAILABLE,
                   "cannot start the ranks: they need %u hosts, and %zu of the job's are left; to "
                   "have spares, give it more hosts than --nnodes, or give --nnodes MIN:MAX",
                   job.plan.least, count)
            : covey_mesh_slice(live, selection, chosen);
    covey_mesh_release(live);
    return status;
}

static covey_status ranks_spawn(covey_ctx *ctx, const covey_mesh *hosts, char **command,
                                covey_procs **ranks)
{
    const exec_plan *plan = &job.plan;
    Wire__RankNumbers numbers = WIRE__RANK_NUMBERS__INIT;
    numbers.first_host = plan->node;
    numbers.hosts = plan->nodes ? plan->nodes : (uint32_t)covey_mesh_size(hosts);
    numbers.virtual_local_rank = plan->virtual_local_rank;
    variables set = {0};
    master_variables(ctx, plan, covey_mesh_ref(hosts, 0), &set);
    job_variables(plan, numbers.hosts, job.attempt, &set);
    covey_procs_options options = {.size = sizeof options,
                                   .command = (const char *const *)command,
                                   .env = (const char *const *)set.list,
                                   .gpus = plan->gpus,
                                   .cpus = plan->cpus,
                                   .numa = plan->numa};
    covey_status status = set.incomplete
                              ? fail_no_memory()
                              : procs_spawn_numbered(hosts, plan->shape, &options, &numbers, ranks);
    while (set.count)
        free(set.list[--set.count]);
    return status;
}

/* Returns when all of its ranks have ended. `failed` tells whether one of them failed. */
static covey_status attempt_run(covey_ctx *ctx, char **command, bool *failed)
{
    covey_mesh *hosts;
    covey_procs *ranks = NULL;
    COVEY_TRY(hosts_choose(ctx, &hosts));
    pthread_mutex_lock(&job.lock);
    covey_future_release(job.reported);
    job.reported = future_create(NULL);
    covey_future_release(job.reported); /* the operation's reference: it may never end */
    covey_status status =
        job.reported ? ranks_spawn(ctx, hosts, command, &ranks) : fail_no_memory();
    job.ranks = ranks;
    pthread_mutex_unlock(&job.lock);
    covey_mesh_release(hosts);
    COVEY_TRY(status);

    /* The monitor may hear of a failure before the hook does. */
    *failed = covey_finish(covey_mesh_monitor(ranks)) != COVEY_OK;
    if (*failed)
        COVEY_TRY(covey_wait(job.reported));
    covey_mesh_release(ranks);
    return COVEY_OK;
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc;
    COVEY_TRY(covey_supervise(ctx, on_failure, NULL));
    for (bool failed;; job.attempt++) {
        COVEY_TRY(attempt_run(ctx, argv + 2, &failed));
        if (!failed)
            job.result = EXIT_SUCCESS;
        if (!failed || job.attempt == job.plan.max_restarts)
            return COVEY_OK;
        COVEY_TRY(covey_finish(covey_timer(ctx, NULL, RESTART_PAUSE, 0)));
        complain("starting all ranks again: restart %u of %u", job.attempt + 1,
                 job.plan.max_restarts);
    }
}

int exec_controller_main(int argc, char **argv)
{
    json_t *object = argc > 2 ? json_loads(argv[1], 0, NULL) : NULL;
    int result = plan_read(object, &job.plan)
                     ? covey_main(argc, argv, drive, COVEY_TYPES())
                     : usage_error("exec", "this is for `covey exec` to start");
    json_decref(object);
    return job.result != EXIT_SUCCESS ? job.result : result;
}

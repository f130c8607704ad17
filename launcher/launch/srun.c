/*
 * `covey internal srun START COUNT NODES OPTIONS`: inside an allocation, starts one agent on each
 * node, with all that the job holds there. COUNT and NODES narrow the choice, unless they are 0 and
 * empty. It is a process of its own so that salloc can run it.
 *
 * `srun --whole` gives a step every CPU, but only the GPUs of one of the job's tasks. So the step
 * asks for them by number. That is one number for all of its nodes, and one component of a
 * heterogeneous job, so some allocations take several steps.
 */
#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"
#include "launcher/launch/allocation.h"
#include "launcher/launch/script.h"
#include "launcher/support/child.h"
#include "launcher/support/cli.h"
#include "launcher/support/hostlist.h"

#include <fnmatch.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

/* For srun to act on a SIGTERM. It would wait half a minute for a node that is cut off. */
#define SRUN_GRACE COVEY_SECONDS(1)

typedef struct {
    const allocated_node *model; /* its first node */
    size_t count;
    pid_t pid;
} job_step;

typedef struct {
    arena memory;
    Wire__AgentStart *start;
    const char *options;
    bool sets_gres;   /* false if the user's options do */
    bool is_narrowed; /* only some of the nodes were named */
    allocation held, chosen;
    ARRAY(job_step) steps;
    ARRAY(char *) settings;
} step_plan;

/* ---- The variables that srun takes as options ---- */

/* These describe the job's own tasks, or an outer step. They would shrink ours, or stop it. */
static const char forgotten[] =
    "SLURM_@(NTASKS*|NPROCS*|NNODES*|JOB_NUM_NODES*|*_PER_TASK*|*_PER_GPU*|GPUS*|GRES*|MEM_PER_*|"
    "*_BIND*|HINT|DIST*|EXACT|EXCLUSIVE|STD*MODE|LABELIO)";
static const char forgotten_too[] = "@(SRUN_@(CPUS_PER_TASK|INPUT|OUTPUT|ERROR)|SLURMD_TRES_*)";

/* Programs size themselves by these, so the agents put them back. */
static const char restored[] =
    "SLURM_@(CPUS_PER_@(TASK|GPU)|GPUS?(_PER_@(TASK|NODE))|MEM_PER_@(CPU|GPU|NODE))";

static covey_status environment_clean(step_plan *plan)
{
    Wire__AgentStart *start = plan->start;
    for (size_t i = 0; i < start->n_settings; i++)
        COVEY_TRY(ARRAY_ADD(&plan->settings, start->settings[i]));
    char **kept = environ;
    for (char **entry = environ; *entry; entry++) {
        char name[128];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (fnmatch(restored, name, FNM_EXTMATCH) == 0 && !getenv("SLURM_HET_SIZE"))
            COVEY_TRY(ARRAY_ADD(&plan->settings, *entry));
        if (fnmatch(forgotten, name, FNM_EXTMATCH) && fnmatch(forgotten_too, name, FNM_EXTMATCH))
            *kept++ = *entry;
    }
    *kept = NULL;
    start->settings = plan->settings.items;
    start->n_settings = plan->settings.count;
    return COVEY_OK;
}

/* ---- Which nodes, in which steps ---- */

static covey_status listed_choose(step_plan *plan, const host_list *wanted)
{
    for (size_t i = 0; i < plan->held.count; i++) {
        if (!wanted->listed.count || host_list_has(wanted, plan->held.items[i].name))
            COVEY_TRY(ARRAY_ADD(&plan->chosen, plan->held.items[i]));
    }
    for (size_t i = 0; plan->chosen.count < wanted->listed.count; i++) {
        const char *name = wanted->listed.items[i].name;
        bool held = false;
        for (size_t j = 0; j < plan->chosen.count; j++)
            held |= strcasecmp(plan->chosen.items[j].name, name) == 0;
        if (!held)
            return fail(COVEY_INVALID, "%s is not a node of this allocation", name);
    }
    return COVEY_OK;
}

static covey_status nodes_choose(step_plan *plan, size_t count, const char *names)
{
    host_list wanted = {0};
    covey_status status = host_list_add(&wanted, names);
    if (status == COVEY_OK)
        status = listed_choose(plan, &wanted);
    host_list_clear(&wanted);
    COVEY_TRY(status);
    plan->is_narrowed = plan->chosen.count < plan->held.count;
    if (count > plan->chosen.count)
        return fail(COVEY_INVALID, "--nodes asks for %zu nodes, but there are %zu to choose from",
                    count, plan->chosen.count);
    const char *granted = getenv("SLURM_JOB_NUM_NODES");
    if (!count && !*names && granted && strtoul(granted, NULL, 10) > plan->held.count)
        complain("the allocation has only %zu of its %s nodes left", plan->held.count, granted);
    if (count)
        plan->chosen.count = count;
    return COVEY_OK;
}

/*
 * Where a component's nodes hold unequal GPUs, as `--gpus=5` gives, Slurm refuses a number for each
 * node, and shares out a total wrongly. It does take a total for a step of one node.
 */
static void uneven_mark(step_plan *plan)
{
    for (allocated_node *node = plan->held.items; node < plan->held.items + plan->held.count;
         node++) {
        for (size_t i = 0; plan->sets_gres && !node->is_uneven && i < plan->held.count; i++) {
            const allocated_node *other = &plan->held.items[i];
            node->is_uneven =
                other->component == node->component &&
                (other->gpus != node->gpus || strcmp(other->other_gres, node->other_gres) != 0);
        }
    }
}

static bool share_a_step(const allocated_node *one, const allocated_node *other)
{
    return one == other || (one->component == other->component && !one->is_uneven);
}

static covey_status steps_make(step_plan *plan)
{
    for (size_t i = 0; i < plan->chosen.count; i++) {
        const allocated_node *node = &plan->chosen.items[i];
        size_t at = 0;
        while (at < plan->steps.count && !share_a_step(plan->steps.items[at].model, node))
            at++;
        if (at == plan->steps.count)
            COVEY_TRY(ARRAY_ADD(&plan->steps, (job_step){.model = node}));
        plan->steps.items[at].count++;
    }
    return COVEY_OK;
}

static void put_gres(shell_script *script, const allocated_node *node)
{
    char gpus[32] = "", gres[sizeof node->other_gres + 64];
    if (node->gpus && node->is_uneven)
        fprintf(script->file, " --gpus=%lu", node->gpus);
    else if (node->gpus)
        snprintf(gpus, sizeof gpus, "gpu:%lu%s", node->gpus, *node->other_gres ? "," : "");
    snprintf(gres, sizeof gres, "--gres=%s%s", gpus, node->other_gres);
    if (*gpus || (node->is_uneven && *node->other_gres))
        script_word(script, gres);
    else if (node->is_uneven && !node->gpus)
        script_word(script, "--gres=none");
}

static covey_status step_spawn(step_plan *plan, job_step *step)
{
    shell_script script;
    COVEY_TRY(script_open(&script));
    fprintf(script.file, "exec %s --nodes=%zu", setting_text(SETTING_SRUN), step->count);
    if (step->model->component != NOT_HETEROGENEOUS)
        fprintf(script.file, " --het-group=%d", step->model->component);
    const char *before = " --nodelist=";
    bool lists_nodes = step->model->is_uneven || plan->is_narrowed;
    for (size_t i = 0; lists_nodes && i < plan->chosen.count; i++) {
        if (share_a_step(step->model, &plan->chosen.items[i])) {
            fprintf(script.file, "%s%s", before, plan->chosen.items[i].name);
            before = ",";
        }
    }
    if (plan->sets_gres) {
        put_gres(&script, step->model);
        plan->start->gpus = (uint32_t)step->model->gpus;
    }
    fprintf(script.file, " %s", plan->options);
    COVEY_TRY(script_close(&script, script_task(&script, plan->start)));
    child_options child = {.argv = (char *[]){"/bin/sh", "-c", script.text, NULL},
                           .death_signal = SIGKILL};
    covey_status status = child_spawn(&child, &step->pid);
    free(script.text);
    return status;
}

static covey_status steps_start(step_plan *plan, char **argv)
{
    COVEY_TRY(agent_start_decode(argv[1], &plan->memory, &plan->start));
    plan->options = argv[4];
    plan->sets_gres = fnmatch("?(* )@(--gres[= ]|--gpus|-G)*", plan->options, FNM_EXTMATCH) != 0;
    COVEY_TRY(allocation_query(&plan->held));
    uneven_mark(plan);
    COVEY_TRY(nodes_choose(plan, strtoul(argv[2], NULL, 10), argv[3]));
    COVEY_TRY(steps_make(plan));
    COVEY_TRY(environment_clean(plan));

    /* A lone step counts its own tasks, since the user's options may change their number. */
    plan->start->count = plan->steps.count > 1 ? (uint32_t)plan->chosen.count : 0;
    for (size_t i = 0; i < plan->steps.count; i++) {
        COVEY_TRY(step_spawn(plan, &plan->steps.items[i]));
        plan->start->first_index += (uint32_t)plan->steps.items[i].count;
    }
    return COVEY_OK;
}

/* ---- Waiting ---- */

/* The launcher heeds this line only until the job has begun. Returns whether any step is left. */
static bool steps_reap(step_plan *plan)
{
    bool left = false;
    for (job_step *step = plan->steps.items; step < plan->steps.items + plan->steps.count; step++) {
        int wait_status;
        char ending[ENDING_BYTES];
        if (step->pid && waitpid(step->pid, &wait_status, WNOHANG) == step->pid) {
            step->pid = 0;
            dprintf(STDOUT_FILENO, FAILURE_ANNOUNCEMENT "%s srun %s\n", step->model->name,
                    ending_text(wait_status, ending));
        }
        left |= step->pid != 0;
    }
    return left;
}

static void steps_await(step_plan *plan, int signals)
{
    int64_t until = COVEY_FOREVER;
    while (steps_reap(plan) && poll(&(struct pollfd){signals, POLLIN, 0}, 1, poll_timeout(until))) {
        struct signalfd_siginfo got;
        if (read(signals, &got, sizeof got) != sizeof got || got.ssi_signo == SIGCHLD ||
            got.ssi_signo == SIGPIPE || until != COVEY_FOREVER)
            continue;
        until = clock_after(SRUN_GRACE);
        for (size_t i = 0; i < plan->steps.count; i++) {
            if (plan->steps.items[i].pid)
                kill(plan->steps.items[i].pid, SIGTERM);
        }
    }
}

int srun_main(int argc, char **argv)
{
    if (argc != 5)
        return usage_error("run", "this is for `covey run` to start");
    step_plan plan = {0};
    int signals;
    covey_status status = signals_capture((int[]){SIGCHLD, SIGPIPE, 0}, &signals);
    /* On SIGTERM, salloc gives the nodes back and exits without passing it on. */
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (status == COVEY_OK)
        status = steps_start(&plan, argv);
    if (status == COVEY_OK)
        steps_await(&plan, signals);
    free(plan.held.items);
    free(plan.chosen.items);
    free(plan.steps.items);
    free(plan.settings.items);
    arena_clear(&plan.memory);
    return exit_status_of(status);
}

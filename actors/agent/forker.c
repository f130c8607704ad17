#include "actors/agent/forker.h"

#include "actors/shape/bootstrap.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static covey_status bootstrap_make(job_state *job, fork_order *order, int *fd)
{
    Covey__Ref agent_root;
    covey_ref_to_message(job->runtime->self, &agent_root);
    Wire__Bootstrap bootstrap = WIRE__BOOTSTRAP__INIT;
    bootstrap.secret = (ProtobufCBinaryData){SECRET_BYTES, job->net->secret.bytes};
    bootstrap.process = proc_id(order->procs, order->rank, order->recipe->incarnation);
    bootstrap.bind_host = (ProtobufCBinaryData){16, job->bind.host};
    bootstrap.advertise_host = (ProtobufCBinaryData){16, job->net->address.host};
    bootstrap.agent = &agent_root;
    bootstrap.agent_pid = (uint32_t)getpid();
    bootstrap.procs = order->procs;
    bootstrap.rank = order->rank;
    bootstrap.label = order->label;
    return bootstrap_write(&bootstrap, fd);
}

static covey_status command_start(fork_order *order, proc_placement *placement, int bootstrap)
{
    const Wire__StartProcs *recipe = order->recipe;
    const struct {
        const char *name;
        uint32_t value;
    } numbers[] = {
        {"RANK", order->rank},
        {"ROLE_RANK", order->rank},
        {"WORLD_SIZE", recipe->count},
        {"LOCAL_RANK", order->rank % recipe->per_host},
        {"LOCAL_WORLD_SIZE", recipe->per_host},
        {"GROUP_RANK", order->rank / recipe->per_host},
    };
    enum {
        NUMBERS = sizeof numbers / sizeof *numbers
    };
    char texts[NUMBERS][48], bootstrap_text[48];
    char **env = calloc(NUMBERS + recipe->n_env + 3, sizeof *env);
    char **command = calloc(recipe->n_command + 1, sizeof *command);
    covey_status status = env && command ? COVEY_OK : fail_no_memory();
    if (env && command) {
        size_t count = 0;
        for (; count < NUMBERS; count++) {
            (void)snprintf(texts[count], sizeof *texts, "%s=%u", numbers[count].name,
                           numbers[count].value);
            env[count] = texts[count];
        }
        for (size_t i = 0; i < recipe->n_env; i++)
            env[count++] = recipe->env[i];
        if (*placement->gpu_env)
            env[count++] = placement->gpu_env;
        (void)snprintf(bootstrap_text, sizeof bootstrap_text, "COVEY_TICKET_FD=%d", bootstrap);
        env[count] = bootstrap_text;
        memcpy(command, recipe->command, recipe->n_command * sizeof *command);
        status =
            process_start(&(process_recipe){command, recipe->directory, env, bootstrap, placement},
                          &order->child);
    }
    free(env);
    free(command);
    return status;
}

static covey_status order_start(fork_order *order)
{
    proc_placement placement;
    int bootstrap;
    COVEY_TRY(placement_plan(order->recipe, order->rank % order->recipe->per_host, &placement));
    COVEY_TRY(bootstrap_make(order->job, order, &bootstrap));
    covey_status status = command_start(order, &placement, bootstrap);
    close(bootstrap);
    return status;
}

void fork_order_run(work_item *work)
{
    fork_order *order = CONTAINER_OF(work, fork_order, work);
    kept_catch(&order->outcome, order_start(order));
    loop_post(order->job->loop, &order->done);
}

#include "actors/agent/forker.h"

#include "actors/shape/bootstrap.h"
#include "base/future.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct forker {
    job_state *job;
    pthread_t thread;
    loop_waiter waiter;
    small_lock lock;
    list_node orders;
    bool closing;
};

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

static covey_status child_launch(fork_order *order, proc_placement *placement, int bootstrap)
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

static covey_status order_run(job_state *job, fork_order *order)
{
    proc_placement placement;
    int bootstrap;
    COVEY_TRY(placement_plan(order->recipe, order->rank % order->recipe->per_host, &placement));
    COVEY_TRY(bootstrap_make(job, order, &bootstrap));
    covey_status status = child_launch(order, &placement, bootstrap);
    close(bootstrap);
    return status;
}

static void *forker_run(void *arg)
{
    forker *self = arg;
    for (;;) {
        lock_take(&self->lock);
        fork_order *order = (fork_order *)list_shift(&self->orders);
        bool closing = self->closing;
        lock_drop(&self->lock);
        if (order) {
            order->outcome = future_ended(order_run(self->job, order));
            loop_post(self->job->loop, &order->done);
        } else if (closing) {
            return NULL;
        } else {
            (void)loop_wait(&self->waiter, COVEY_FOREVER);
        }
    }
}

covey_status forker_create(job_state *job, forker **made)
{
    forker *self = malloc(sizeof *self);
    if (!self)
        return fail_no_memory();
    *self = (forker){.job = job};
    list_init(&self->orders);
    covey_status status = thread_start("covey-agent", forker_run, self, &self->thread);
    if (status == COVEY_OK)
        *made = self;
    else
        free(self);
    return status;
}

void forker_submit(forker *self, fork_order *order)
{
    lock_take(&self->lock);
    list_append(&self->orders, &order->node);
    lock_drop(&self->lock);
    loop_wake(&self->waiter);
}

void forker_destroy(forker *self)
{
    if (!self)
        return;
    lock_take(&self->lock);
    self->closing = true;
    lock_drop(&self->lock);
    loop_wake(&self->waiter);
    pthread_join(self->thread, NULL);
    free(self);
}

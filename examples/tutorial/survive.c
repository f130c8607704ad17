/* The tutorial's second program: a rank's process dies, and the mesh goes on with a new one. */
#include "tutorial.pb-c.h"

#include <covey/covey.h>
#include <signal.h>
#include <stdio.h>

typedef struct {
    uint32_t steps;
} Trainer;

static covey_status on_step(covey_ctx *ctx, Trainer *self, const Step *step)
{
    if (step->crash && covey_rank(ctx) == 1)
        raise(SIGKILL);
    Progress progress = PROGRESS__INIT;
    progress.steps = ++self->steps;
    return covey_reply(ctx, &progress.base);
}

COVEY_ACTOR(trainer, Trainer, COVEY_ON(Step, step, on_step));

static void take_step(covey_ctx *ctx, covey_mesh *trainers, bool crash)
{
    Step step = STEP__INIT;
    step.crash = crash;
    COVEY_AUTO covey_future *call = covey_mesh_call(ctx, trainers, &step.base, COVEY_SECONDS(60));
    printf("%s:", covey_status_name(covey_wait(call)));
    for (size_t rank = 0; rank < covey_mesh_size(trainers); rank++) {
        const Progress *progress = COVEY_REPLY(call, rank, Progress, progress);
        if (progress)
            printf(" %u", progress->steps);
        else
            printf(" -");
    }
    printf("\n");
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    covey_procs *procs;
    covey_mesh *trainers;
    const covey_mesh_options *policy = COVEY_OPTIONS(covey_mesh_options, .restarts = 3);
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "workers=3", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &trainer, policy, &trainers));

    take_step(ctx, trainers, false);
    take_step(ctx, trainers, true);
    take_step(ctx, trainers, false);
    return COVEY_OK;
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&trainer));
}

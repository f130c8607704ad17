/* Eight trainer procs take one step, and the controller prints each one's loss. */
#include "train.pb-c.h"

#include <covey/covey.h>
#include <stdio.h>

typedef struct {
    double loss;
} Trainer;

static double train(uint32_t step, size_t rank)
{
    return 1.0 / (double)(1 + step + rank);
}

static covey_status on_step(covey_ctx *ctx, Trainer *self, const Step *step)
{
    Loss loss = LOSS__INIT;
    loss.value = self->loss = train(step->number, covey_rank(ctx));
    return covey_reply(ctx, &loss.base);
}

COVEY_ACTOR(trainer, Trainer, COVEY_ON(Step, step, on_step));

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    covey_procs *procs;
    covey_mesh *trainers;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "gpus=8", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &trainer, NULL, &trainers));

    Step step = STEP__INIT;
    COVEY_AUTO covey_future *losses = covey_mesh_call(ctx, trainers, &step.base, COVEY_SECONDS(30));
    COVEY_TRY(covey_wait(losses)); /* fails if any rank failed; each rank keeps its own result */
    for (size_t rank = 0; rank < covey_mesh_size(trainers); rank++)
        printf("%zu: %f\n", rank, COVEY_REPLY(losses, rank, Loss, loss)->value);
    return COVEY_OK;
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&trainer));
}

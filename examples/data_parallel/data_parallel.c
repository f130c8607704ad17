/*
 * A data-parallel trainer that survives a death. A small network learns what lies inside a circle.
 * `data_parallel 700` kills a rank in step 700, and ends with the same weights as without.
 */
#include "train.pb-c.h"

#include <covey/covey.h>
#include <covey/group.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    HIDDEN = 32,
    WEIGHTS = 4 * HIDDEN, /* each hidden unit has two inputs, a bias and an output */
    BATCH = 64,
};

typedef struct {
    covey_group *group;
    uint64_t step;
    float weights[WEIGHTS];
} Trainer;

static float uniform(unsigned *seed)
{
    return 2.0F * (float)rand_r(seed) / (float)RAND_MAX - 1;
}

/* Adds the gradient of the loss at a random point. Returns whether the answer was right. */
static bool example_learn(const float *weights, unsigned *seed, float *gradient)
{
    float x = uniform(seed), y = uniform(seed), hidden[HIDDEN], logit = 0;
    bool inside = x * x + y * y < 0.6F;
    for (size_t i = 0; i < HIDDEN; i++) {
        const float *unit = weights + 4 * i;
        hidden[i] = tanhf(unit[0] * x + unit[1] * y + unit[2]);
        logit += unit[3] * hidden[i];
    }
    float error = (1 / (1 + expf(-logit)) - (float)inside) / BATCH;
    for (size_t i = 0; i < HIDDEN; i++) {
        float back = error * weights[4 * i + 3] * (1 - hidden[i] * hidden[i]);
        const float slopes[] = {back * x, back * y, back, error * hidden[i]};
        for (size_t j = 0; j < 4; j++)
            gradient[4 * i + j] += slopes[j];
    }
    return (logit > 0) == inside;
}

/* After a failure the controller calls this again, on the survivors and on the replacement. */
static covey_status on_train(covey_ctx *ctx, Trainer *self, const Train *train)
{
    unsigned seed = 1;
    for (size_t i = 0; self->step == 0 && i < WEIGHTS; i++)
        self->weights[i] = uniform(&seed);
    covey_future_release(covey_group_close(self->group));
    COVEY_TRY(covey_finish(covey_group_join(ctx, NULL, &self->group)));
    covey_extent state = {self->weights, sizeof self->weights};
    COVEY_TRY(covey_finish(covey_group_catch_up(self->group, &self->step, &state, 1, NULL)));

    for (; self->step < train->steps; self->step++) {
        float gradient[WEIGHTS] = {0};
        seed = (unsigned)(self->step * covey_rank_count(ctx) + covey_rank(ctx));
        for (size_t i = 0; i < BATCH; i++)
            (void)example_learn(self->weights, &seed, gradient);
        if (self->step + 1 == train->crash_at && covey_rank(ctx) == 1 && !covey_restart_count(ctx))
            (void)raise(SIGKILL);
        COVEY_TRY(covey_finish(covey_group_all_reduce(self->group, gradient, gradient, WEIGHTS,
                                                      COVEY_F32, COVEY_MEAN, NULL)));
        for (size_t i = 0; i < WEIGHTS; i++)
            self->weights[i] -= 0.5F * gradient[i];
    }

    Trained trained = TRAINED__INIT;
    for (size_t i = 0; i < 1000; i++)
        trained.accuracy += (float)example_learn(self->weights, &seed, (float[WEIGHTS]){0}) / 1000;
    for (size_t i = 0; i < sizeof self->weights; i++)
        trained.hash = trained.hash * 31 + ((const uint8_t *)self->weights)[i];
    return covey_reply(ctx, &trained.base);
}

static void on_end(covey_ctx *ctx, Trainer *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_group_close(self->group));
}

COVEY_ACTOR(trainer, Trainer, COVEY_ON(Train, train, on_train), COVEY_CLEANUP(on_end),
            COVEY_DEDICATED);

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    covey_procs *procs;
    covey_mesh *trainers;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "procs=2", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &trainer, COVEY_OPTIONS(covey_mesh_options, .restarts = 3),
                               &trainers));
    Train train = TRAIN__INIT;
    train.steps = 1500;
    train.crash_at = argc > 1 ? strtoull(argv[1], NULL, 10) : 0;
    for (int tries = 1;; tries++) {
        COVEY_AUTO covey_future *call =
            covey_future_fail_fast(covey_mesh_call(ctx, trainers, &train.base, COVEY_FOREVER));
        covey_status status = covey_wait(call);
        if ((status == COVEY_PEER_LOST || status == COVEY_NOT_DELIVERED) && tries < 20)
            continue;
        COVEY_TRY(status);
        const Trained *trained = COVEY_REPLY(call, 0, Trained, trained);
        printf("accuracy %.3f, weights %08x\n", trained->accuracy, trained->hash);
        return COVEY_OK;
    }
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&trainer));
}

/*
 * recovery HOSTS STEPS: a trainer that outlives dead ranks, lost hosts and pre-emption. It trains
 * on the job's first HOSTS hosts, and the rest are spares. Checkpoints go in the working directory.
 */
#include "recovery.pb-c.h"

#include <covey/covey.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SAVE_EVERY 20

/* Under another name first, so that a kill leaves the old file or the new, never half of one. */
static covey_status number_save(const char *path, uint64_t number)
{
    char draft[80];
    (void)snprintf(draft, sizeof draft, "%s.draft", path);
    FILE *file = fopen(draft, "we");
    bool written = file && fwrite(&number, sizeof number, 1, file) == 1;
    if ((file && fclose(file) != 0) || !written || rename(draft, path) != 0)
        return covey_fail(COVEY_IO, "cannot write %s", path);
    return COVEY_OK;
}

static covey_status number_load(const char *path, uint64_t *number)
{
    FILE *file = fopen(path, "re");
    bool whole = file && fread(number, sizeof *number, 1, file) == 1;
    if (file)
        (void)fclose(file);
    return whole ? COVEY_OK : covey_fail(COVEY_IO, "cannot read %s", path);
}

/* ---- The ranks ---- */

typedef struct {
    uint64_t weight;
    bool loaded; /* a rank that has been restarted starts with nothing */
} Trainer;

static const char *shard_path(covey_ctx *ctx, uint32_t step, char path[64])
{
    (void)snprintf(path, 64, "step-%u.rank-%zu", step, covey_rank(ctx));
    return path;
}

static covey_status on_load(covey_ctx *ctx, Trainer *self, const Load *load)
{
    char path[64];
    self->weight = covey_rank(ctx);
    if (load->step)
        COVEY_TRY(number_load(shard_path(ctx, load->step, path), &self->weight));
    self->loaded = true;
    return covey_reply(ctx, NULL);
}

static covey_status on_save(covey_ctx *ctx, Trainer *self, const Save *save)
{
    char path[64];
    if (!self->loaded)
        return covey_fail(COVEY_STALE, "restart %u has no state yet", covey_restart_count(ctx));
    COVEY_TRY(number_save(shard_path(ctx, save->step, path), self->weight));
    return covey_reply(ctx, NULL);
}

static covey_status on_step(covey_ctx *ctx, Trainer *self, const Step *step)
{
    if (!self->loaded)
        return covey_fail(COVEY_STALE, "restart %u has no state yet", covey_restart_count(ctx));
    usleep(10000);
    Weight weight = WEIGHT__INIT;
    weight.value = self->weight = self->weight * 31 + step->number;
    return covey_reply(ctx, &weight.base);
}

COVEY_ACTOR(trainer, Trainer, COVEY_DEDICATED, COVEY_ON(Load, load, on_load),
            COVEY_ON(Save, save, on_save), COVEY_ON(Step, step, on_step));

/* ---- The controller ---- */

static atomic_bool warned, preempted;

static covey_status on_signal(covey_ctx *root, void *arg, int signal)
{
    (void)root, (void)arg;
    if (signal == SIGUSR1 || signal == SIGUSR2) {
        warned = true;
        return COVEY_OK;
    }
    preempted = true;
    return COVEY_PENDING; /* the loop below saves, and returns */
}

static covey_status checkpoint(covey_ctx *ctx, covey_mesh *trainers, uint32_t step)
{
    Save save = SAVE__INIT;
    save.step = step;
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, trainers, &save.base, 0)));
    COVEY_TRY(number_save("latest", step));
    printf("saved step %u\n", step);
    return fflush(stdout) == 0 ? COVEY_OK : COVEY_IO;
}

/* From the latest checkpoint, until the last step or the first failure. */
static covey_status train(covey_ctx *ctx, covey_mesh *trainers, uint32_t steps)
{
    uint64_t latest = 0, sum = 0;
    if (access("latest", F_OK) == 0)
        COVEY_TRY(number_load("latest", &latest));
    Load load = LOAD__INIT;
    load.step = (uint32_t)latest;
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, trainers, &load.base, 0)));
    Step step = STEP__INIT;
    for (step.number = load.step + 1; step.number <= steps; step.number++) {
        COVEY_AUTO covey_future *weights = covey_mesh_call(ctx, trainers, &step.base, 0);
        COVEY_TRY(covey_wait(weights));
        for (size_t rank = 0; step.number == steps && rank < covey_mesh_size(trainers); rank++)
            sum += COVEY_REPLY(weights, rank, Weight, weight)->value;
        bool stops = preempted, saves = atomic_exchange(&warned, false) || stops;
        if (step.number < steps && (saves || step.number % SAVE_EVERY == 0))
            COVEY_TRY(checkpoint(ctx, trainers, step.number));
        if (step.number < steps && stops) {
            printf("pre-empted after step %u\n", step.number);
            return COVEY_OK;
        }
    }
    printf("the weights add up to %" PRIu64 "\n", sum);
    return COVEY_OK;
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    if (argc != 3)
        return covey_fail(COVEY_INVALID, "usage: recovery HOSTS STEPS");
    char first_hosts[32];
    (void)snprintf(first_hosts, sizeof first_hosts, "hosts=0:%s", argv[1]);
    covey_mesh *hosts, *trainers;
    covey_procs *procs;
    COVEY_TRY(covey_catch_signals(ctx, on_signal, NULL));
    COVEY_TRY(covey_mesh_slice(covey_hosts(ctx), first_hosts, &hosts));
    covey_status status = covey_procs_spawn(hosts, "gpus=2", NULL, &procs);
    covey_mesh_release(hosts);
    COVEY_TRY(status);
    COVEY_TRY(covey_mesh_spawn(
        procs, &trainer,
        COVEY_OPTIONS(covey_mesh_options, .restarts = 3, .restart_window = COVEY_SECONDS(3600)),
        &trainers));

    /* A rank that cannot be restarted ends the job by itself, so this does not go on for ever. */
    while ((status = train(ctx, trainers, (uint32_t)strtoul(argv[2], NULL, 10))) ==
               COVEY_PEER_LOST ||
           status == COVEY_STALE)
        printf("back to the latest checkpoint: %s\n", covey_error());
    return status;
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&trainer));
}

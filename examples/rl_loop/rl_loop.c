/*
 * A reinforcement-learning loop. Trainers hold the weights by rows. Two groups of tensor-parallel
 * generators hold them fused and by columns, and keep serving while new versions arrive. Their
 * samples go to a replay buffer. Half-way, a generator is killed, and its replacement catches up.
 */
#include "rl.pb-c.h"

#include <covey/covey.h>
#include <covey/weights.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>

enum {
    WIDTH = 256,
    TENSORS = 3,
    TP = 2,
    GENERATORS = 2 * TP,
    STEPS = 6
};

static const char *const names[TENSORS] = {"q", "k", "v"};

static covey_block whole_tensor(size_t index)
{
    return (covey_block){.name = names[index], .layout = {COVEY_F32, 2, {WIDTH, WIDTH}}};
}

/* What training makes of a weight, so that a generator can tell if it ever serves a mix. */
static float weight(uint64_t version, size_t tensor, int64_t row, int64_t column)
{
    return (float)(((version * TENSORS + tensor) * WIDTH + (uint64_t)row) * WIDTH +
                   (uint64_t)column);
}

/* ---- Trainers ---- */

typedef struct {
    covey_tensors *rows;
    covey_weights *weights;
} Trainer;

static covey_status start_trainer(covey_ctx *ctx, Trainer *self, const Setup *setup)
{
    covey_transport *transport;
    covey_block blocks[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        blocks[i] = whole_tensor(i);
        COVEY_TRY(covey_block_shard(&blocks[i], 0, covey_rank(ctx), covey_rank_count(ctx)));
    }
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_tensors_create(transport, blocks, TENSORS, NULL, &self->rows));
    return covey_weights_publisher(ctx, covey_ref_from_message(setup->hub), self->rows, NULL,
                                   &self->weights);
}

static covey_status on_learn(covey_ctx *ctx, Trainer *self, const Learn *learn)
{
    covey_weights_withdraw(self->weights);
    for (size_t i = 0; i < TENSORS; i++) {
        const covey_block *block = covey_tensors_block(self->rows, i);
        float(*values)[WIDTH] = block->data;
        for (int64_t row = 0; row < block->layout.shape[0]; row++)
            for (int64_t column = 0; column < WIDTH; column++)
                values[row][column] = weight(learn->version, i, block->start[0] + row, column);
    }
    covey_token_forward(covey_keep(ctx),
                        covey_weights_publish(self->weights, learn->version,
                                              COVEY_OPTIONS(covey_sync_options, .keep = true)));
    return COVEY_OK;
}

static void end_trainer(covey_ctx *ctx, Trainer *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_weights_close(self->weights));
    covey_tensors_release(self->rows);
}

COVEY_ACTOR(trainer, Trainer, COVEY_INIT(Setup, setup, start_trainer),
            COVEY_ON(Learn, learn, on_learn), COVEY_CLEANUP(end_trainer));

/* ---- Generators ---- */

typedef struct {
    covey_ref replay;
    covey_buffer *fused[2]; /* the copy that serves, and the one that fills */
    covey_tensors *copies[2];
    covey_weights *weights;
} Generator;

/* This rank's columns of q, k and v, side by side in one matrix. */
static covey_status make_copy(covey_ctx *ctx, size_t tp, covey_buffer **fused, covey_tensors **copy)
{
    covey_transport *transport;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(
        covey_buffer_alloc(transport, sizeof(float[WIDTH][TENSORS * WIDTH / TP]), NULL, fused));
    covey_block blocks[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        blocks[i] = whole_tensor(i);
        COVEY_TRY(covey_block_shard(&blocks[i], 1, tp, TP));
        blocks[i].buffer = *fused;
        blocks[i].data = (float *)covey_buffer_data(*fused) + i * WIDTH / TP;
        blocks[i].layout.strides[0] = TENSORS * WIDTH / TP;
        blocks[i].layout.strides[1] = 1;
    }
    return covey_tensors_create(transport, blocks, TENSORS, NULL, copy);
}

static covey_status generate(const covey_tensors *model, uint64_t version, double *reward)
{
    for (size_t i = 0; i < TENSORS; i++) {
        const covey_block *block = covey_tensors_block(model, i);
        const float(*values)[TENSORS * WIDTH / TP] = block->data;
        for (int64_t row = 0; row < WIDTH; row++)
            for (int64_t column = 0; column < WIDTH / TP; column++)
                if (values[row][column] != weight(version, i, row, block->start[1] + column))
                    return covey_fail(COVEY_CORRUPT, "version %" PRIu64 " is not whole", version);
    }
    *reward = 1 - 1 / (double)(version + 1);
    return COVEY_OK;
}

static covey_status serve(covey_ctx *ctx, void *state, covey_future *update, void *arg)
{
    (void)arg;
    Generator *self = state;
    COVEY_TRY(covey_wait(update));
    Sample sample = SAMPLE__INIT;
    sample.rank = (uint32_t)covey_rank(ctx);
    const covey_tensors *model = covey_weights_current(self->weights, &sample.version);
    COVEY_TRY(generate(model, sample.version, &sample.reward));
    covey_status status = covey_send(ctx, self->replay, &sample.base);
    Tick tick = TICK__INIT;
    covey_future_release(covey_timer(ctx, &tick.base, COVEY_MILLISECONDS(5), 0));
    return status == COVEY_FULL ? COVEY_OK : status;
}

static covey_status on_tick(covey_ctx *ctx, Generator *self, const Tick *tick)
{
    (void)tick;
    return covey_then(ctx, covey_weights_update(self->weights, 0, NULL), serve, NULL, NULL);
}

static covey_status start_generator(covey_ctx *ctx, Generator *self, const Setup *setup)
{
    size_t tp = covey_rank(ctx) % TP;
    char group[32];
    (void)snprintf(group, sizeof group, "replica %zu", covey_rank(ctx) / TP);
    for (size_t i = 0; i < 2; i++)
        COVEY_TRY(make_copy(ctx, tp, &self->fused[i], &self->copies[i]));
    self->replay = covey_ref_from_message(setup->replay);
    COVEY_TRY(
        covey_weights_subscriber(ctx, covey_ref_from_message(setup->hub), self->copies[0],
                                 COVEY_OPTIONS(covey_subscriber_options, .group = group, .rank = tp,
                                               .ranks = TP, .spare = self->copies[1]),
                                 &self->weights));
    return on_tick(ctx, self, NULL);
}

static covey_status on_crash(covey_ctx *ctx, Generator *self, const Crash *crash)
{
    (void)ctx, (void)self, (void)crash;
    (void)raise(SIGKILL);
    return COVEY_OK;
}

static void end_generator(covey_ctx *ctx, Generator *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_weights_close(self->weights));
    for (size_t i = 0; i < 2; i++) {
        covey_tensors_release(self->copies[i]);
        covey_future_release(covey_buffer_drop(self->fused[i], 0));
    }
}

COVEY_ACTOR(generator, Generator, COVEY_INIT(Setup, setup, start_generator),
            COVEY_ON(Tick, tick, on_tick), COVEY_ON(Crash, crash, on_crash),
            COVEY_CLEANUP(end_generator));

/* ---- The replay buffer ---- */

typedef struct {
    uint64_t versions[GENERATORS]; /* of each rank's latest sample */
    uint64_t samples, wanted;
    double reward;
    covey_token *draw;
} Replay;

static covey_status answer_draw(Replay *self)
{
    for (size_t rank = 0; rank < GENERATORS; rank++)
        if (!self->draw || self->versions[rank] < self->wanted)
            return COVEY_OK;
    Batch batch = BATCH__INIT;
    batch.samples = self->samples;
    batch.mean_reward = self->reward / (double)self->samples;
    covey_token *draw = self->draw;
    *self = (Replay){0};
    return covey_token_reply(draw, &batch.base);
}

static covey_status on_sample(covey_ctx *ctx, Replay *self, const Sample *sample)
{
    (void)ctx;
    self->versions[sample->rank % GENERATORS] = sample->version;
    self->samples++;
    self->reward += sample->reward;
    return answer_draw(self);
}

static covey_status on_draw(covey_ctx *ctx, Replay *self, const Draw *draw)
{
    covey_token_drop(self->draw);
    self->draw = covey_keep(ctx);
    self->wanted = draw->version;
    return answer_draw(self);
}

static void end_replay(covey_ctx *ctx, Replay *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_token_drop(self->draw);
}

COVEY_ACTOR(replay, Replay, COVEY_ON(Sample, sample, on_sample), COVEY_ON(Draw, draw, on_draw),
            COVEY_CLEANUP(end_replay));

/* ---- The controller ---- */

static covey_status run_step(covey_ctx *ctx, covey_mesh *trainers, covey_ref buffer, uint64_t step)
{
    Learn learn = LEARN__INIT;
    Draw draw = DRAW__INIT;
    learn.version = draw.version = step;
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, trainers, &learn.base, COVEY_SECONDS(60))));
    COVEY_AUTO covey_future *drawn = covey_call(ctx, buffer, &draw.base, COVEY_SECONDS(60));
    COVEY_TRY(covey_wait(drawn));
    const Batch *batch = COVEY_REPLY(drawn, 0, Batch, batch);
    printf("version %" PRIu64 " is served by every generator: %" PRIu64 " samples, reward %.2f\n",
           step, batch->samples, batch->mean_reward);
    return COVEY_OK;
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    if (argc > 1)
        return covey_fail(COVEY_INVALID, "unexpected argument \"%s\"\nusage: rl_loop", argv[1]);
    covey_ref hub, buffer;
    COVEY_TRY(covey_weights_hub_spawn(ctx, &hub));
    COVEY_TRY(covey_spawn(ctx, &replay, NULL, &buffer));
    Covey__Ref refs[2];
    Setup setup = SETUP__INIT;
    covey_ref_to_message(hub, setup.hub = &refs[0]);
    covey_ref_to_message(buffer, setup.replay = &refs[1]);

    covey_procs *procs;
    covey_mesh *trainers, *generators;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "trainers=3", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &trainer,
                               COVEY_OPTIONS(covey_mesh_options, .init = &setup.base), &trainers));
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "replicas=2,tp=2", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(
        procs, &generator, COVEY_OPTIONS(covey_mesh_options, .init = &setup.base, .restarts = 1),
        &generators));
    for (uint64_t step = 1; step <= STEPS; step++) {
        COVEY_TRY(run_step(ctx, trainers, buffer, step));
        Crash crash = CRASH__INIT;
        if (step == STEPS / 2 && covey_finish(covey_mesh_call_one(ctx, generators, 1, &crash.base,
                                                                  COVEY_SECONDS(60))) != COVEY_OK)
            printf("generator 1 was killed, and is being replaced\n");
    }
    return covey_finish(covey_mesh_stop(generators));
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&trainer, &generator));
}

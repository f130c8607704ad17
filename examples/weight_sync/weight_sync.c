/* Trainers that each own a share of a model keep generators' whole copies of it up to date. */
#include "sync.pb-c.h"

#include <covey/covey.h>
#include <covey/cuda.h>
#include <covey/weights.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    covey_tensors *tensors;
    covey_weights *weights;
} Rank;

/* ---- The model ---- */

/* A trainer takes its share of every tensor's rows. What cannot be cut goes to one of them. */
static covey_status take_share(void *ctx, size_t index, covey_block *block)
{
    if (block->layout.dims && covey_dtype_bits(block->layout.dtype) >= 8)
        return covey_block_shard(block, 0, covey_rank(ctx), covey_rank_count(ctx));
    return index % covey_rank_count(ctx) == covey_rank(ctx) ? COVEY_OK : COVEY_NOT_FOUND;
}

static covey_status open_model(covey_ctx *ctx, const Setup *setup, bool share, Rank *self)
{
    covey_transport *transport;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    int32_t gpus = 1;
    if (setup->cuda)
        COVEY_TRY(covey_cuda_device_count(&gpus));
    covey_device device =
        setup->cuda ? COVEY_GPU((int32_t)covey_rank(ctx) % (gpus ? gpus : 1)) : COVEY_HOST;
    if (*setup->path)
        return covey_tensors_load(transport, setup->path,
                                  COVEY_OPTIONS(covey_load_options, .device = device,
                                                .select = share ? take_share : NULL,
                                                .select_arg = ctx, .shapes_only = !share),
                                  &self->tensors);

    enum {
        LAYERS = 4,
        PARTS = 6,
        COUNT = LAYERS * PARTS + 1,
        WIDTH = 384
    };
    static const char *const parts[PARTS] = {"norm1", "qkv", "out", "norm2", "up", "down"};
    static const int64_t shapes[PARTS][2] = {{WIDTH}, {3 * WIDTH, WIDTH}, {WIDTH, WIDTH},
                                             {WIDTH}, {4 * WIDTH, WIDTH}, {WIDTH, 4 * WIDTH}};
    char names[COUNT][32];
    covey_block blocks[COUNT] = {{.name = "embedding", .layout = {COVEY_F32, 2, {4096, WIDTH}}}};
    for (int i = 1; i < COUNT; i++) {
        const int64_t *shape = shapes[i % PARTS];
        (void)snprintf(names[i], sizeof names[i], "layers.%d.%s", (i - 1) / PARTS,
                       parts[i % PARTS]);
        blocks[i] = (covey_block){.name = names[i],
                                  .layout = {COVEY_F32, shape[1] ? 2 : 1, {shape[0], shape[1]}}};
    }
    for (size_t i = 0; share && i < COUNT; i++)
        COVEY_TRY(take_share(ctx, i, &blocks[i]));
    return covey_tensors_create(transport, blocks, COUNT,
                                COVEY_OPTIONS(covey_tensors_options, .device = device),
                                &self->tensors);
}

/*
 * Stands in for an optimiser: each step changes the low byte of every element, on the host or a
 * GPU. Negative `steps` undo as many exactly.
 */
static covey_status change_block(covey_tensors *tensors, size_t index, int64_t steps)
{
    const covey_layout *layout = &covey_tensors_block(tensors, index)->layout;
    uint64_t bytes, width = (covey_dtype_bits(layout->dtype) + 7) / 8;
    COVEY_TRY(covey_layout_bytes(layout, &bytes));
    uint8_t *values = malloc(bytes + 1);
    if (!values)
        return covey_fail(COVEY_NO_MEMORY, "out of memory");
    covey_status status = covey_tensors_get(tensors, index, values, bytes);
    for (uint64_t i = 0; status == COVEY_OK && i < bytes; i += width)
        values[i] = layout->dtype == COVEY_BOOL
                        ? values[i] ^ (steps % 2 != 0)
                        : values[i] + (uint64_t)steps * (1 + (i + index) % 251);
    if (status == COVEY_OK)
        status = covey_tensors_put(tensors, index, values, bytes);
    free(values);
    return status;
}

static covey_status change_model(covey_tensors *tensors, int64_t steps)
{
    for (size_t i = 0; i < covey_tensors_count(tensors); i++)
        COVEY_TRY(change_block(tensors, i, steps));
    return COVEY_OK;
}

static void close_rank(covey_ctx *ctx, Rank *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_weights_close(self->weights));
    covey_tensors_release(self->tensors);
}

/* ---- Trainers ---- */

static covey_status start_trainer(covey_ctx *ctx, Rank *self, const Setup *setup)
{
    COVEY_TRY(open_model(ctx, setup, true, self));
    /* A checkpoint is wound back first, so that the last step arrives at its own values. */
    COVEY_TRY(change_model(self->tensors, *setup->path ? 1 - setup->steps : 1));
    return covey_weights_publisher(ctx, covey_ref_from_message(setup->hub), self->tensors, NULL,
                                   &self->weights);
}

static covey_status on_train(covey_ctx *ctx, Rank *self, const Train *train)
{
    if (train->step > 1)
        COVEY_TRY(change_model(self->tensors, 1));
    Report report = REPORT__INIT;
    COVEY_TRY(covey_tensors_hash(self->tensors, &report.hash));
    return covey_reply(ctx, &report.base);
}

static covey_status on_publish(covey_ctx *ctx, Rank *self, const Sync *sync)
{
    COVEY_TRY(covey_finish(
        covey_weights_publish(self->weights, sync->step,
                              COVEY_OPTIONS(covey_sync_options, .subscribers = sync->generators))));
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(trainer, Rank, COVEY_INIT(Setup, setup, start_trainer),
            COVEY_ON(Train, train, on_train), COVEY_ON(Sync, sync, on_publish),
            COVEY_CLEANUP(close_rank), COVEY_DEDICATED);

/* ---- Generators ---- */

static covey_status start_generator(covey_ctx *ctx, Rank *self, const Setup *setup)
{
    COVEY_TRY(open_model(ctx, setup, false, self));
    return covey_weights_subscriber(
        ctx, covey_ref_from_message(setup->hub), self->tensors,
        COVEY_OPTIONS(covey_subscriber_options, .backend = setup->backend), &self->weights);
}

static covey_status on_update(covey_ctx *ctx, Rank *self, const Sync *sync)
{
    COVEY_TRY(covey_finish(covey_weights_update(self->weights, sync->step, NULL)));
    return covey_reply(ctx, NULL);
}

static covey_status on_check(covey_ctx *ctx, Rank *self, const Check *check)
{
    (void)check;
    covey_weights_report last = {.size = sizeof last};
    COVEY_TRY(covey_weights_last(self->weights, &last));
    Report report = REPORT__INIT;
    report.bytes = last.bytes;
    report.backend = (char *)last.backend;
    COVEY_TRY(covey_tensors_hash(self->tensors, &report.hash));
    return covey_reply(ctx, &report.base);
}

static covey_status on_save(covey_ctx *ctx, Rank *self, const Save *save)
{
    COVEY_TRY(covey_tensors_save(self->tensors, save->path));
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(generator, Rank, COVEY_INIT(Setup, setup, start_generator),
            COVEY_ON(Sync, sync, on_update), COVEY_ON(Check, check, on_check),
            COVEY_ON(Save, save, on_save), COVEY_CLEANUP(close_rank), COVEY_DEDICATED);

/* ---- The controller ---- */

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static covey_status run_step(covey_ctx *ctx, covey_mesh *trainers, covey_mesh *generators,
                             uint64_t step)
{
    Train train = TRAIN__INIT;
    Sync sync = SYNC__INIT;
    Check check = CHECK__INIT;
    train.step = sync.step = step;
    sync.generators = covey_mesh_size(generators);
    COVEY_AUTO covey_future *sent = covey_mesh_call(ctx, trainers, &train.base, COVEY_FOREVER);
    COVEY_TRY(covey_wait(sent));

    double start = seconds();
    COVEY_AUTO covey_future *published = covey_mesh_call(ctx, trainers, &sync.base, COVEY_FOREVER);
    COVEY_AUTO covey_future *updated = covey_mesh_call(ctx, generators, &sync.base, COVEY_FOREVER);
    /* One failure ends the publish, and the others would then wait for the next. */
    for (size_t left = sync.generators; left; left--)
        COVEY_TRY(covey_finish(covey_mesh_next(updated)));
    COVEY_TRY(covey_wait(published));
    double time = seconds() - start;

    COVEY_AUTO covey_future *held = covey_mesh_call(ctx, generators, &check.base, COVEY_FOREVER);
    COVEY_TRY(covey_wait(held));
    uint64_t hash = 0, bytes = 0;
    for (size_t rank = 0; rank < covey_mesh_size(trainers); rank++)
        hash += COVEY_REPLY(sent, rank, Report, report)->hash;
    char backends[128] = "";
    for (size_t rank = 0; rank < covey_mesh_size(generators); rank++) {
        const Report *report = COVEY_REPLY(held, rank, Report, report);
        if (report->hash != hash)
            return covey_fail(COVEY_CORRUPT, "generator %zu does not hold what was sent", rank);
        bytes += report->bytes;
        size_t length = strlen(backends);
        if (!strstr(backends, report->backend))
            (void)snprintf(backends + length, sizeof backends - length, "%s%s", length ? "+" : "",
                           report->backend);
    }
    printf("step %" PRIu64 ": %s, %" PRIu64 " bytes in %.2f ms, %.2f GB/s, hash %016" PRIx64
           " at every generator\n",
           step, *backends ? backends : "no backend", bytes, time * 1e3, (double)bytes / time / 1e9,
           hash);
    return fflush(stdout) == 0 ? COVEY_OK : covey_fail(COVEY_IO, "cannot write the output");
}

typedef struct {
    Setup setup;
    Save save;
    long trainers, generators, steps;
    bool help;
} Flags;

static const char usage[] =
    "usage: weight_sync [--in CHECKPOINT] [--out FILE] [--trainers N] [--generators M]\n"
    "                   [--steps K] [--device cpu|cuda] [--backend NAME]";

static covey_status parse_count(const char *flag, long most, long *count)
{
    char *end;
    *count = strtol(optarg, &end, 10);
    if (*end || *count < 1 || *count > most)
        return covey_fail(COVEY_INVALID, "--%s takes a number from 1 to %ld, not \"%s\"", flag,
                          most, optarg);
    return COVEY_OK;
}

static covey_status parse_flags(int argc, char **argv, Flags *flags)
{
    static const struct option known[] = {
        {"in", 1, NULL, 'i'},         {"out", 1, NULL, 'o'},   {"trainers", 1, NULL, 't'},
        {"generators", 1, NULL, 'g'}, {"steps", 1, NULL, 's'}, {"device", 1, NULL, 'd'},
        {"backend", 1, NULL, 'b'},    {"help", 0, NULL, 'h'},  {0}};
    for (int flag, index = 0; (flag = getopt_long(argc, argv, ":h", known, &index)) != -1;) {
        if (flag == '?')
            return covey_fail(COVEY_INVALID, "unknown flag %s\n%s", argv[optind - 1], usage);
        if (flag == 'h')
            flags->help = true;
        else if (flag == ':' || !*optarg)
            return covey_fail(COVEY_INVALID, "%s%s needs a value\n%s", flag == ':' ? "" : "--",
                              flag == ':' ? argv[optind - 1] : known[index].name, usage);
        else if (flag == 'i')
            flags->setup.path = optarg;
        else if (flag == 'o')
            flags->save.path = optarg;
        else if (flag == 'b')
            flags->setup.backend = optarg;
        else if (flag == 't')
            COVEY_TRY(parse_count("trainers", 1024, &flags->trainers));
        else if (flag == 'g')
            COVEY_TRY(parse_count("generators", 1024, &flags->generators));
        else if (flag == 's')
            COVEY_TRY(parse_count("steps", 1000000000, &flags->steps));
        else if (!(flags->setup.cuda = strcmp(optarg, "cuda") == 0) && strcmp(optarg, "cpu") != 0)
            return covey_fail(COVEY_INVALID, "--device is cpu or cuda, not \"%s\"", optarg);
    }
    if (optind < argc)
        return covey_fail(COVEY_INVALID, "unexpected argument \"%s\"\n%s", argv[optind], usage);
    return COVEY_OK;
}

static covey_status spawn(covey_ctx *ctx, const covey_actor_type *type, long count,
                          const Setup *setup, covey_mesh **mesh)
{
    /* A proc's stderr is a pipe, so it cannot see that its output ends on a terminal. */
    const char *const progress[] = {"COVEY_PROGRESS=on", NULL};
    bool watched = isatty(STDERR_FILENO) && !getenv("COVEY_PROGRESS");
    char shape[64];
    (void)snprintf(shape, sizeof shape, "%ss=%ld", type->name, count);
    covey_procs *procs;
    COVEY_TRY(covey_procs_spawn(
        covey_hosts(ctx), shape,
        COVEY_OPTIONS(covey_procs_options, .env = watched ? progress : NULL), &procs));
    return covey_mesh_spawn(procs, type, COVEY_OPTIONS(covey_mesh_options, .init = &setup->base),
                            mesh);
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    Flags flags = {SETUP__INIT, SAVE__INIT, .trainers = 2, .generators = 2, .steps = 3};
    COVEY_TRY(parse_flags(argc, argv, &flags));
    if (flags.help) {
        puts(usage);
        return COVEY_OK;
    }
    flags.setup.steps = flags.steps;
    covey_ref hub;
    Covey__Ref hub_message;
    COVEY_TRY(covey_weights_hub_spawn(ctx, &hub));
    covey_ref_to_message(hub, flags.setup.hub = &hub_message);

    covey_mesh *trainers, *generators;
    COVEY_TRY(spawn(ctx, &trainer, flags.trainers, &flags.setup, &trainers));
    COVEY_TRY(spawn(ctx, &generator, flags.generators, &flags.setup, &generators));
    for (long step = 1; step <= flags.steps; step++)
        COVEY_TRY(run_step(ctx, trainers, generators, (uint64_t)step));
    if (!*flags.save.path)
        return COVEY_OK;
    return covey_finish(covey_mesh_call_one(ctx, generators, covey_mesh_size(generators) - 1,
                                            &flags.save.base, COVEY_FOREVER));
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&trainer, &generator));
}

/* Sets of tensors, checkpoints, buffer actors and weight sync. */
#include "tests/exhaust/scenario.h"

#include <covey/weights.h>
#include <string.h>
#include <unistd.h>

#define ROWS 4
#define COLUMNS 8

static covey_ctx *root;
static covey_transport *transport;

static void set_release(void *tensors)
{
    covey_tensors_release(tensors);
}

/* Two matrices, whose values follow from `seed`; 0 leaves them zero. */
static covey_status set_make(uint32_t seed, covey_tensors **tensors)
{
    const covey_block blocks[] = {{.name = "up", .layout = {COVEY_U32, 2, {ROWS, COLUMNS}}},
                                  {.name = "down", .layout = {COVEY_U32, 2, {ROWS, COLUMNS}}}};
    const char *const metadata[] = {"format", "a name too long for a parser's first buffer", NULL};
    STEP(covey_tensors_create(transport, blocks, 2,
                              COVEY_OPTIONS(covey_tensors_options, .metadata = metadata), tensors));
    holding(set_release, *tensors);
    for (uint32_t block = 0; block < 2; block++) {
        uint32_t values[ROWS * COLUMNS];
        for (uint32_t i = 0; i < ROWS * COLUMNS; i++)
            values[i] = seed * (2 * i + block + 1);
        STEP(covey_tensors_put(*tensors, block, values, sizeof values));
    }
    return COVEY_OK;
}

static covey_status sets_compare(const covey_tensors *first, const covey_tensors *second)
{
    uint64_t hashes[2];
    STEP(covey_tensors_hash(first, &hashes[0]));
    STEP(covey_tensors_hash(second, &hashes[1]));
    EXPECT(hashes[0] == hashes[1]);
    return COVEY_OK;
}

static covey_status hoarder_make(covey_ctx *ctx, char *self, const Covey__Values *values)
{
    (void)self, (void)values;
    covey_transport *own;
    covey_buffer *buffer;
    covey_grant *grant;
    covey_tensors *tensors;
    covey_block block = {.name = "up", .layout = {COVEY_U32, 1, {ROWS}}};
    COVEY_TRY(covey_transport_of(ctx, &own));
    COVEY_TRY(covey_buffer_alloc(own, ROWS, NULL, &buffer));
    COVEY_TRY(covey_grant_create(buffer, 1, &(covey_span){0, ROWS}, 1, 0, &grant));
    COVEY_TRY(covey_tensors_create(own, &block, 1, NULL, &tensors));
    return covey_reply(ctx, NULL);
}

/* It gives up nothing, and fails rather than stop, which would leave its set to the program. */
static covey_status hoarder_fail(covey_ctx *ctx, char *self, const Covey__Values *values)
{
    (void)covey_exit(ctx, covey_fail(COVEY_FAILED, "a bug"));
    return hoarder_make(ctx, self, values);
}

COVEY_ACTOR(hoarder, char, COVEY_ON(Covey__Values, covey__values, hoarder_fail));

static covey_status hoards(void)
{
    covey_ref actor;
    COVEY_TRY(runtime_make_joined(&root));
    STEP(covey_spawn(root, &hoarder, NULL, &actor));
    STEP(covey_finish(covey_call(root, actor, VALUE(0), PATIENCE)));
    STEP(covey_finish(covey_kill(root, actor)));
    return COVEY_OK;
}

static covey_status transport_prepare(void)
{
    return transport_make(NULL, &transport);
}

static covey_status checkpoints(void)
{
    covey_tensors *saved, *loaded;
    const char *path = scratch_path("model.safetensors");
    COVEY_TRY(set_make(3, &saved));
    STEP(covey_tensors_save(saved, path)); /* any file that a failure leaves is a finding */
    covey_status status = covey_tensors_load(transport, path, NULL, &loaded);
    EXPECT(unlink(path) == 0);
    EXPECT(status != COVEY_CORRUPT); /* a user would delete a good file */
    STEP(status);
    COVEY_TRY(sets_compare(saved, holding(set_release, loaded)));
    for (size_t i = 0; i < 2; i++)
        EXPECT(strcmp(covey_tensors_metadata(saved)[i], covey_tensors_metadata(loaded)[i]) == 0);
    STEP(covey_finish(covey_tensors_drop(taking(loaded), PATIENCE)));
    return COVEY_OK;
}

static void file_remove(void *name)
{
    EXPECT(unlink(scratch_path(name)) == 0);
}

/* Each of two ranks saves half of the rows, and they load as one. */
static covey_status shards_save(const covey_tensors *whole)
{
    for (size_t rank = 0; rank < 2; rank++) {
        covey_tensors *shard;
        covey_block halves[2];
        for (size_t i = 0; i < 2; i++) {
            const covey_block *block = covey_tensors_block(whole, i);
            halves[i] = (covey_block){.name = block->name,
                                      .layout = {COVEY_U32, 2, {ROWS / 2, COLUMNS}},
                                      .data = (uint32_t *)block->data + rank * ROWS / 2 * COLUMNS,
                                      .whole = {ROWS, COLUMNS},
                                      .start = {(int64_t)rank * ROWS / 2}};
        }
        STEP(covey_tensors_create(transport, halves, 2, NULL, &shard));
        STEP(covey_tensors_save_shard(holding(set_release, shard), scratch_path(""), rank, 2, 7));
        holding(file_remove,
                rank ? "rank-00001-of-00002.safetensors" : "rank-00000-of-00002.safetensors");
    }
    return COVEY_OK;
}

static covey_status shards(void)
{
    covey_tensors *saved, *loaded;
    COVEY_TRY(set_make(3, &saved));
    COVEY_TRY(shards_save(saved));
    covey_status status = covey_tensors_load(transport, scratch_path(""), NULL, &loaded);
    EXPECT(status != COVEY_CORRUPT && status != COVEY_NOT_FOUND);
    STEP(status);
    return sets_compare(saved, holding(set_release, loaded));
}

static covey_status root_make(void)
{
    return runtime_make_joined(&root);
}

static covey_status buffer_actors(void)
{
    covey_tensors *sets[2];
    covey_ref actors[2];
    STEP(covey_transport_of(root, &transport));
    for (uint32_t i = 0; i < 2; i++) {
        COVEY_TRY(set_make(i, &sets[i]));
        STEP(covey_buffer_actor_spawn(root, sets[i], &actors[i]));
    }
    Covey__Ref target;
    Covey__Transfer transfer = COVEY__TRANSFER__INIT;
    Covey__WriteTo request = COVEY__WRITE_TO__INIT;
    covey_ref_to_message(actors[0], transfer.actor = &target);
    request.target = &transfer;
    STEP(covey_finish(covey_call(root, actors[1], &request.base, PATIENCE)));
    COVEY_TRY(sets_compare(sets[0], sets[1]));
    covey_tensors_release(taking(sets[0]));
    STEP(covey_finish(covey_call(root, actors[0], &(Covey__Drop)COVEY__DROP__INIT.base, PATIENCE)));
    return COVEY_OK;
}

static covey_status weights_prepare(void)
{
    COVEY_TRY(root_make());
    return covey_transport_of(root, &transport);
}

static void weights_close(void *weights)
{
    (void)covey_finish(covey_weights_close(weights));
}

static covey_status weights(void)
{
    covey_ref hub;
    covey_tensors *trained, *served;
    covey_weights *publisher, *subscriber;
    const covey_sync_options *options =
        COVEY_OPTIONS(covey_sync_options, .timeout = PATIENCE, .keep = true);
    COVEY_TRY(set_make(5, &trained));
    COVEY_TRY(set_make(0, &served));
    STEP(covey_weights_hub_spawn(root, &hub));
    STEP(covey_weights_publisher(root, hub, trained, NULL, &publisher));
    STEP(covey_finish(covey_weights_publish(holding(weights_close, publisher), 1, options)));
    STEP(covey_weights_subscriber(root, hub, served, NULL, &subscriber));
    STEP(
        covey_finish(covey_weights_update(holding(weights_close, subscriber), 1,
                                          COVEY_OPTIONS(covey_sync_options, .timeout = PATIENCE))));
    EXPECT(covey_weights_current(subscriber, NULL) == served);
    COVEY_TRY(sets_compare(trained, served));
    STEP(covey_finish(covey_weights_catalog(root, hub, NULL, PATIENCE)));
    return COVEY_OK;
}

static covey_status floats_make(covey_dtype dtype, covey_tensors **tensors)
{
    const covey_block block = {.name = "w", .layout = {dtype, 1, {1024}}};
    STEP(covey_tensors_create(transport, &block, 1, NULL, tensors));
    holding(set_release, *tensors);
    return COVEY_OK;
}

/* Either would wait for the other's deadline if that had failed. */
static covey_status both_wait(covey_future *publish, covey_future *update)
{
    for (;;) {
        covey_status published = covey_wait_for(publish, COVEY_MILLISECONDS(1));
        if (published != COVEY_PENDING && published != COVEY_OK)
            return published;
        covey_status updated = covey_wait_for(update, COVEY_MILLISECONDS(1));
        if (updated != COVEY_PENDING && (updated != COVEY_OK || published == COVEY_OK))
            return updated;
    }
}

/* Two versions of f32 weights go to another dtype, each by a plan that is made before it. */
static covey_status converted_sync(covey_dtype dtype, covey_delta delta)
{
    covey_ref hub;
    covey_tensors *trained, *served;
    covey_weights *publisher, *subscriber;
    const covey_sync_options *options = COVEY_OPTIONS(covey_sync_options, .timeout = PATIENCE);
    COVEY_TRY(floats_make(COVEY_F32, &trained));
    COVEY_TRY(floats_make(dtype, &served));
    STEP(covey_weights_hub_spawn(root, &hub));
    STEP(covey_weights_publisher(root, hub, trained, NULL, &publisher));
    holding(weights_close, publisher);
    STEP(covey_weights_subscriber(
        root, hub, served, COVEY_OPTIONS(covey_subscriber_options, .delta = delta), &subscriber));
    holding(weights_close, subscriber);
    for (uint64_t version = 1; version <= 2; version++) {
        ((float *)covey_tensors_block(trained, 0)->data)[version] = 2.0F;
        COVEY_AUTO covey_future *update = covey_weights_update(subscriber, version, options);
        COVEY_AUTO covey_future *publish = covey_weights_publish(
            publisher, version,
            COVEY_OPTIONS(covey_sync_options, .timeout = PATIENCE, .subscribers = 1));
        STEP(both_wait(publish, update));
        STEP(covey_finish(covey_weights_verify(subscriber, options)));
    }
    const void *values = covey_tensors_block(served, 0)->data;
    EXPECT(dtype == COVEY_F64 ? ((const double *)values)[2] == 2.0
                              : ((const uint16_t *)values)[2] == 0x4000);
    return COVEY_OK;
}

static covey_status mapped_cast(void)
{
    return converted_sync(COVEY_BF16, COVEY_DELTA_AUTO);
}

static covey_status narrowed_delta(void)
{
    return converted_sync(COVEY_BF16, COVEY_DELTA_ALWAYS);
}

static covey_status widened_delta(void)
{
    return converted_sync(COVEY_F64, COVEY_DELTA_ALWAYS);
}

/* Both ends move to other memory, and then the trainer goes back to an earlier version. */
static covey_status rollback(void)
{
    covey_ref hub;
    covey_tensors *trained[2], *served[2];
    covey_weights *publisher, *subscriber;
    const covey_sync_options *options =
        COVEY_OPTIONS(covey_sync_options, .timeout = PATIENCE, .keep = true);
    const covey_sync_options *patient = COVEY_OPTIONS(covey_sync_options, .timeout = PATIENCE);
    for (uint32_t i = 0; i < 2; i++) {
        COVEY_TRY(set_make(5 + i, &trained[i]));
        COVEY_TRY(set_make(0, &served[i]));
    }
    STEP(covey_weights_hub_spawn(root, &hub));
    STEP(covey_weights_publisher(root, hub, trained[0], NULL, &publisher));
    STEP(covey_finish(covey_weights_publish(holding(weights_close, publisher), 9, options)));
    STEP(covey_weights_subscriber(root, hub, served[0], NULL, &subscriber));
    STEP(covey_finish(covey_weights_update(holding(weights_close, subscriber), 9, patient)));
    STEP(covey_finish(covey_weights_replace(publisher, trained[1], NULL)));
    STEP(covey_finish(covey_weights_replace(subscriber, served[1], NULL)));
    COVEY_AUTO covey_future *update = covey_weights_update(subscriber, 4, patient);
    COVEY_AUTO covey_future *publish = covey_weights_roll_back(publisher, 4, patient);
    STEP(both_wait(publish, update));
    return sets_compare(trained[1], served[1]);
}

const scenario tensor_scenarios[] = {
    {"checkpoints", {"program"}, .prepare = transport_prepare, .attempt = checkpoints},
    {"shards", {"program"}, .prepare = transport_prepare, .attempt = shards},
    {"buffer-actors", {"program"}, .prepare = root_make, .attempt = buffer_actors},
    {"weights", {"program"}, .prepare = weights_prepare, .attempt = weights},
    {"mapped-cast", {"program"}, .prepare = weights_prepare, .attempt = mapped_cast},
    {"narrowed-delta", {"program"}, .prepare = weights_prepare, .attempt = narrowed_delta},
    {"widened-delta", {"program"}, .prepare = weights_prepare, .attempt = widened_delta},
    {"rollback", {"program"}, .prepare = weights_prepare, .attempt = rollback},
    {"owners", {"program"}, .attempt = hoards},
    {0},
};

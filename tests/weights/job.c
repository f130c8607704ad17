/*
 * Whole jobs for the tests to run:
 *
 *     weights-job buffers CHECKPOINT                   through two meshes of buffer actors
 *     weights-job reshard CHECKPOINT PREFIX cpu|cuda   8 row shards to 4 ranks, saved as PREFIX0...
 *     weights-job relay CHECKPOINT                     from the first host to one generator on each
 * other
 */
#include "job.pb-c.h"

#include <covey/covey.h>
#include <covey/weights.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE COVEY_SECONDS(200)

/* ---- Buffer actors ---- */

static covey_status spawn_buffers(covey_ctx *ctx, const char *shape, const Covey__LoadTensors *load,
                                  covey_mesh **mesh)
{
    covey_procs *procs;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), shape, NULL, &procs));
    return covey_mesh_spawn(procs, covey_buffer_actor_type(),
                            COVEY_OPTIONS(covey_mesh_options, .init = &load->base), mesh);
}

static covey_status hash_at(covey_ctx *ctx, const char *path, covey_ref holder, uint64_t *hash)
{
    covey_transport *transport;
    covey_tensors *copy;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_tensors_load(
        transport, path, COVEY_OPTIONS(covey_load_options, .shapes_only = holder.actor), &copy));
    covey_ref reader;
    Covey__Ref ref;
    Covey__Transfer source = COVEY__TRANSFER__INIT;
    Covey__ReadFrom read = COVEY__READ_FROM__INIT;
    covey_ref_to_message(holder, source.actor = &ref);
    read.source = &source;
    covey_status status = covey_buffer_actor_spawn(ctx, copy, &reader);
    if (status == COVEY_OK && holder.actor)
        status = covey_finish(covey_call(ctx, reader, &read.base, PATIENCE));
    if (status == COVEY_OK)
        status = covey_tensors_hash(copy, hash);
    covey_tensors_release(copy);
    return status;
}

/* Ranks have neighbouring process ids, and the plan for one must not be taken for another's. */
static covey_status fill_from_neighbour(covey_ctx *ctx, covey_mesh *mesh, size_t rank)
{
    Covey__Ref ref;
    Covey__Transfer other = COVEY__TRANSFER__INIT;
    Covey__WriteTo write = COVEY__WRITE_TO__INIT;
    Covey__ReadFrom read = COVEY__READ_FROM__INIT;
    write.target = read.source = &other;
    covey_ref_to_message(covey_mesh_ref(mesh, rank - 2), other.actor = &ref);
    COVEY_TRY(covey_finish(covey_call(ctx, covey_mesh_ref(mesh, rank), &write.base, PATIENCE)));
    covey_ref_to_message(covey_mesh_ref(mesh, rank - 1), &ref);
    return covey_finish(covey_call(ctx, covey_mesh_ref(mesh, rank), &read.base, PATIENCE));
}

static covey_status run_buffers(covey_ctx *ctx, char *path)
{
    Covey__LoadTensors share = COVEY__LOAD_TENSORS__INIT, empty = COVEY__LOAD_TENSORS__INIT;
    share.path = empty.path = path;
    share.shared_out = empty.shapes_only = true;
    covey_mesh *trainers, *generators;
    COVEY_TRY(spawn_buffers(ctx, "trainers=3", &share, &trainers));
    COVEY_TRY(spawn_buffers(ctx, "generators=3", &empty, &generators));
    Covey__Describe describe = COVEY__DESCRIBE__INIT;
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, generators, &describe.base, PATIENCE)));
    uint64_t expected, held;
    COVEY_TRY(hash_at(ctx, path, (covey_ref){0}, &expected));
    for (size_t rank = 0; rank < covey_mesh_size(generators); rank++) {
        Covey__Ref ref;
        Covey__Transfer target = COVEY__TRANSFER__INIT;
        Covey__WriteTo write = COVEY__WRITE_TO__INIT;
        covey_ref_to_message(covey_mesh_ref(generators, rank), target.actor = &ref);
        write.target = &target;
        COVEY_TRY(rank < 2 ? covey_finish(covey_mesh_call(ctx, trainers, &write.base, PATIENCE))
                           : fill_from_neighbour(ctx, generators, rank));
        COVEY_TRY(hash_at(ctx, path, covey_mesh_ref(generators, rank), &held));
        if (held != expected)
            return covey_fail(COVEY_CORRUPT, "generator %zu differs from the file", rank);
    }
    puts("every generator equals the file");
    return COVEY_OK;
}

/* ---- Weight sync ---- */

typedef struct {
    covey_tensors *tensors;
    covey_weights *weights;
    bool generator;
} Rank;

static covey_status take_rows(void *ctx, size_t index, covey_block *block)
{
    (void)index;
    return block->layout.dims ? covey_block_shard(block, 0, covey_rank(ctx), covey_rank_count(ctx))
                              : COVEY_OK;
}

/* Matrices are cut by rows and by columns in turn, and every rank has the vectors. */
static covey_status take_tensor_parallel(void *ctx, size_t index, covey_block *block)
{
    if (block->layout.dims < 2)
        return COVEY_OK;
    return covey_block_shard(block, index % 2 ? block->layout.dims - 1 : 0, covey_rank(ctx),
                             covey_rank_count(ctx));
}

static covey_status on_start(covey_ctx *ctx, Rank *self, const Setup *setup)
{
    covey_transport *transport;
    covey_ref hub = covey_ref_from_message(setup->hub);
    covey_select_fn *wanted = setup->tensor_parallel ? take_tensor_parallel : NULL;
    self->generator = setup->generator;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_tensors_load(transport, setup->path,
                                 COVEY_OPTIONS(covey_load_options, .device = setup->device,
                                               .select = self->generator ? wanted : take_rows,
                                               .select_arg = ctx, .shapes_only = self->generator),
                                 &self->tensors));
    if (!self->generator)
        return covey_weights_publisher(ctx, hub, self->tensors, NULL, &self->weights);
    return covey_weights_subscriber(
        ctx, hub, self->tensors,
        COVEY_OPTIONS(covey_subscriber_options, .group = wanted ? "model" : NULL), &self->weights);
}

static uint64_t host_sent(void)
{
    FILE *table = fopen("/proc/net/dev", "re");
    uint64_t sent = 0;
    for (char line[512], *field; table && fgets(line, sizeof line, table);) {
        if (!(field = strchr(line, ':')) || strstr(line, " lo:"))
            continue;
        for (int received_columns = 8; received_columns--;)
            (void)strtoull(field + 1, &field, 10);
        sent += strtoull(field, NULL, 10);
    }
    if (table)
        (void)fclose(table);
    return sent;
}

static covey_status on_sync(covey_ctx *ctx, Rank *self, const Sync *sync)
{
    const covey_sync_options *options =
        COVEY_OPTIONS(covey_sync_options, .subscribers = sync->generators);
    Synced synced = SYNCED__INIT;
    if (sync->version)
        COVEY_TRY(covey_finish(self->generator
                                   ? covey_weights_update(self->weights, sync->version, NULL)
                                   : covey_weights_publish(self->weights, sync->version, options)));
    synced.host_sent = host_sent();
    synced.bytes = covey_tensors_bytes(self->tensors);
    COVEY_TRY(covey_tensors_hash(self->tensors, &synced.hash));
    return covey_reply(ctx, &synced.base);
}

static covey_status on_save(covey_ctx *ctx, Rank *self, const Save *save)
{
    char path[4096];
    (void)snprintf(path, sizeof path, "%s%zu", save->prefix, covey_rank(ctx));
    COVEY_TRY(covey_tensors_save(self->tensors, path));
    return covey_reply(ctx, NULL);
}

static void on_end(covey_ctx *ctx, Rank *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_weights_close(self->weights));
    covey_tensors_release(self->tensors);
}

COVEY_ACTOR(rank_actor, Rank, COVEY_INIT(Setup, setup, on_start), COVEY_ON(Sync, sync, on_sync),
            COVEY_ON(Save, save, on_save), COVEY_CLEANUP(on_end), COVEY_DEDICATED);

static covey_status spawn_ranks(covey_ctx *ctx, const char *where, const char *shape,
                                const Setup *setup, covey_mesh **mesh)
{
    covey_mesh *hosts;
    covey_procs *procs;
    COVEY_TRY(covey_mesh_slice(covey_hosts(ctx), where, &hosts));
    covey_status status = covey_procs_spawn(hosts, shape, NULL, &procs);
    covey_mesh_release(hosts);
    COVEY_TRY(status);
    return covey_mesh_spawn(procs, &rank_actor,
                            COVEY_OPTIONS(covey_mesh_options, .init = &setup->base), mesh);
}

static covey_status run_reshard(covey_ctx *ctx, Setup *setup, char *prefix)
{
    covey_mesh *trainers, *generators;
    COVEY_TRY(spawn_ranks(ctx, "", "trainers=8", setup, &trainers));
    setup->generator = setup->tensor_parallel = true;
    COVEY_TRY(spawn_ranks(ctx, "", "tp=4", setup, &generators));
    Sync sync = SYNC__INIT;
    sync.version = 1;
    sync.generators = 4;
    COVEY_AUTO covey_future *published = covey_mesh_call(ctx, trainers, &sync.base, PATIENCE);
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, generators, &sync.base, PATIENCE)));
    COVEY_TRY(covey_wait(published));
    Save save = SAVE__INIT;
    save.prefix = prefix;
    return covey_finish(covey_mesh_call(ctx, generators, &save.base, PATIENCE));
}

static covey_status run_relay(covey_ctx *ctx, Setup *setup)
{
    covey_mesh *trainers, *generators;
    COVEY_TRY(spawn_ranks(ctx, "hosts=0:1", "trainers=2", setup, &trainers));
    setup->generator = true;
    COVEY_TRY(spawn_ranks(ctx, "hosts=1:", "generators=1", setup, &generators));
    Sync sync = SYNC__INIT;
    sync.generators = covey_mesh_size(generators);
    COVEY_AUTO covey_future *start = covey_mesh_call(ctx, trainers, &sync.base, PATIENCE);
    COVEY_TRY(covey_wait(start));
    uint64_t before = COVEY_REPLY(start, 0, Synced, synced)->host_sent;
    for (sync.version = 1; sync.version <= 2; sync.version++) {
        COVEY_AUTO covey_future *sent = covey_mesh_call(ctx, trainers, &sync.base, PATIENCE);
        COVEY_AUTO covey_future *held = covey_mesh_call(ctx, generators, &sync.base, PATIENCE);
        COVEY_TRY(covey_wait(sent));
        COVEY_TRY(covey_wait(held));
        const Synced *first = COVEY_REPLY(sent, 0, Synced, synced);
        const Synced *second = COVEY_REPLY(sent, 1, Synced, synced);
        for (size_t rank = 0; rank < sync.generators; rank++)
            if (COVEY_REPLY(held, rank, Synced, synced)->hash != first->hash + second->hash)
                return covey_fail(COVEY_CORRUPT, "generator %zu differs from the trainers", rank);
        printf("version %" PRIu64 " to %" PRIu64
               " generators: the trainers' host sent %.3f models\n",
               sync.version, sync.generators,
               (double)(first->host_sent - before) / (double)(first->bytes + second->bytes));
        before = first->host_sent;
    }
    return COVEY_OK;
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    if (argc == 3 && strcmp(argv[1], "buffers") == 0)
        return run_buffers(ctx, argv[2]);
    covey_ref hub;
    Covey__Ref hub_message;
    Setup setup = SETUP__INIT;
    COVEY_TRY(covey_weights_hub_spawn(ctx, &hub));
    covey_ref_to_message(hub, setup.hub = &hub_message);
    setup.path = argc > 2 ? argv[2] : "";
    if (argc == 3 && strcmp(argv[1], "relay") == 0)
        return run_relay(ctx, &setup);
    if (argc != 5 || strcmp(argv[1], "reshard") != 0)
        return covey_fail(COVEY_INVALID, "the usage is at the top of tests/weights/job.c");
    setup.device = strcmp(argv[4], "cuda") == 0 ? COVEY_GPU(0) : COVEY_HOST;
    return run_reshard(ctx, &setup, argv[3]);
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&rank_actor, covey_buffer_actor_type()));
}

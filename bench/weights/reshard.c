/*
 * Weight sync between two processes, from 8 row shards to 4 tensor-parallel ranks that cut every
 * second matrix by columns. It is timed from the first update to the end of the last, beside one
 * contiguous write of as many bytes.
 */
#include "base/future.h"
#include "base/status.h"
#include "bench/bench.h"

#include <covey/covey.h>
#include <covey/cuda.h>
#include <covey/weights.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    TRAINERS = 8,
    GENERATORS = 4,
    WIDTH = 4096,
    TENSORS_MOST = 128
};

/* What the generators' process tells the trainers'. */
typedef struct {
    char secret_file[64];
    covey_ref hub;
    covey_handle target;
    covey_device device;
    size_t tensors;
    int64_t rows;
    char backend[8];
} setup;

typedef struct {
    setup plan;
    covey_runtime *runtime;
    covey_ctx *ctx;
    covey_transport *transport;
    covey_buffer *contiguous;
    covey_tensors *sets[TRAINERS];
    covey_weights *ends[TRAINERS];
} side;

static uint64_t model_bytes(const setup *plan)
{
    return plan->tensors * (uint64_t)plan->rows * WIDTH * 2;
}

static covey_status side_start(side *self)
{
    bool is_proc;
    COVEY_TRY(covey_runtime_create(NULL, &self->runtime));
    COVEY_TRY(covey_runtime_join(
        self->runtime, COVEY_OPTIONS(covey_join_options, .secret_file = self->plan.secret_file),
        &is_proc));
    self->ctx = covey_runtime_root(self->runtime);
    COVEY_TRY(covey_transport_of(self->ctx, &self->transport));
    return covey_buffer_alloc(self->transport, model_bytes(&self->plan),
                              COVEY_OPTIONS(covey_buffer_options, .device = self->plan.device),
                              &self->contiguous);
}

static void side_stop(side *self)
{
    for (size_t rank = 0; rank < TRAINERS; rank++) {
        covey_future_release(covey_weights_close(self->ends[rank]));
        covey_tensors_release(self->sets[rank]);
    }
    covey_future_release(covey_buffer_drop(self->contiguous, 0));
    covey_runtime_destroy(self->runtime);
}

static covey_status make_shard(side *self, size_t rank, size_t ranks)
{
    char names[TENSORS_MOST][32];
    covey_block blocks[TENSORS_MOST];
    for (size_t i = 0; i < self->plan.tensors; i++) {
        (void)snprintf(names[i], sizeof names[i], "layers.%zu.weight", i);
        blocks[i] =
            (covey_block){.name = names[i], .layout = {COVEY_BF16, 2, {self->plan.rows, WIDTH}}};
        COVEY_TRY(covey_block_shard(&blocks[i], ranks == GENERATORS && i % 2, rank, ranks));
    }
    return covey_tensors_create(self->transport, blocks, self->plan.tensors,
                                COVEY_OPTIONS(covey_tensors_options, .device = self->plan.device),
                                &self->sets[rank]);
}

static covey_status side_hash(const side *self, uint64_t *sum)
{
    *sum = 0;
    for (size_t rank = 0; rank < TRAINERS && self->sets[rank]; rank++) {
        uint64_t hash;
        COVEY_TRY(covey_tensors_hash(self->sets[rank], &hash));
        *sum += hash;
    }
    return COVEY_OK;
}

static covey_status finish_all(covey_future **futures, size_t count)
{
    return covey_finish(join_and_release(futures, count));
}

/* ---- Trainers ---- */

static covey_status fill_shard(const side *self, size_t rank)
{
    uint64_t bytes = covey_tensors_bytes(self->sets[rank]) / self->plan.tensors;
    uint64_t *values = malloc(bytes);
    covey_status status = values ? COVEY_OK : fail_no_memory();
    for (size_t i = 0; i < self->plan.tensors && status == COVEY_OK; i++) {
        for (uint64_t word = 0; word < bytes / sizeof *values; word++)
            values[word] = ((word * TENSORS_MOST + i) * TRAINERS + rank) * 0x9e3779b97f4a7c15;
        status = covey_tensors_put(self->sets[rank], i, values, bytes);
    }
    free(values);
    return status;
}

/* For each version that it is sent: the contiguous write's speed, and then the publish. */
static covey_status train(side *self, bench_peer *parent)
{
    COVEY_TRY(bench_receive(parent, &self->plan, sizeof self->plan));
    COVEY_TRY(side_start(self));
    for (size_t rank = 0; rank < TRAINERS; rank++) {
        COVEY_TRY(make_shard(self, rank, TRAINERS));
        COVEY_TRY(fill_shard(self, rank));
        COVEY_TRY(covey_weights_publisher(
            self->ctx, self->plan.hub, self->sets[rank],
            COVEY_OPTIONS(covey_publisher_options, .rank = rank, .ranks = TRAINERS),
            &self->ends[rank]));
    }
    uint64_t hash, version;
    COVEY_TRY(side_hash(self, &hash));
    COVEY_TRY(bench_send(parent, &hash, sizeof hash));
    while (bench_receive(parent, &version, sizeof version) == COVEY_OK) {
        int64_t start = clock_now();
        COVEY_TRY(covey_finish(
            covey_write(covey_buffer_view(self->contiguous), &self->plan.target, 0,
                        COVEY_OPTIONS(covey_transfer_options, .backend = self->plan.backend))));
        double speed = bench_gbps(model_bytes(&self->plan), start);
        covey_future *published[TRAINERS];
        for (size_t rank = 0; rank < TRAINERS; rank++)
            published[rank] =
                covey_weights_publish(self->ends[rank], version,
                                      COVEY_OPTIONS(covey_sync_options, .subscribers = GENERATORS));
        covey_status sent = bench_send(parent, &speed, sizeof speed);
        COVEY_TRY(finish_all(published, TRAINERS));
        COVEY_TRY(sent);
        COVEY_TRY(bench_send(parent, &version, sizeof version));
    }
    return COVEY_OK;
}

BENCH_PEER(reshard_trainers)
{
    side self = {0};
    covey_status status = train(&self, parent);
    side_stop(&self);
    return status;
}

/* ---- Generators ---- */

typedef struct {
    const char *backend, *speed, *contiguous, *ratio;
    covey_device device;
    size_t tensors;
} way;

typedef struct {
    const way *how;
    side generators;
    bench_peer trainers;
    uint64_t version, hash;
} pairing;

static covey_status pairing_start(bench *run, pairing *pair, int secret)
{
    side *self = &pair->generators;
    self->plan = (setup){.device = pair->how->device,
                         .tensors = pair->how->tensors,
                         .rows = (int64_t)bench_scale(run, WIDTH)};
    (void)snprintf(self->plan.backend, sizeof self->plan.backend, "%s", pair->how->backend);
    (void)snprintf(self->plan.secret_file, sizeof self->plan.secret_file, "/proc/%d/fd/%d",
                   getpid(), secret);
    COVEY_TRY(side_start(self));
    COVEY_TRY(covey_weights_hub_spawn(self->ctx, &self->plan.hub));
    self->plan.target = *covey_buffer_handle(self->contiguous);
    COVEY_TRY(bench_peer_start("reshard_trainers", &pair->trainers));
    COVEY_TRY(bench_send(&pair->trainers, &self->plan, sizeof self->plan));
    for (size_t rank = 0; rank < GENERATORS; rank++) {
        COVEY_TRY(make_shard(self, rank, GENERATORS));
        COVEY_TRY(covey_weights_subscriber(self->ctx, self->plan.hub, self->sets[rank],
                                           COVEY_OPTIONS(covey_subscriber_options, .group = "model",
                                                         .rank = rank, .ranks = GENERATORS,
                                                         .backend = pair->how->backend),
                                           &self->ends[rank]));
    }
    return bench_receive(&pair->trainers, &pair->hash, sizeof pair->hash);
}

static covey_status pairing_measure(bench *run, pairing *pair, double *ratio)
{
    double contiguous;
    pair->version++;
    COVEY_TRY(bench_send(&pair->trainers, &pair->version, sizeof pair->version));
    COVEY_TRY(bench_receive(&pair->trainers, &contiguous, sizeof contiguous));
    int64_t start = clock_now();
    covey_future *updates[GENERATORS];
    for (size_t rank = 0; rank < GENERATORS; rank++)
        updates[rank] = covey_weights_update(pair->generators.ends[rank], pair->version, NULL);
    COVEY_TRY(finish_all(updates, GENERATORS));
    double speed = bench_gbps(model_bytes(&pair->generators.plan), start);
    bench_record_extra(run, pair->how->speed, speed, "GB/s");
    bench_record_extra(run, pair->how->contiguous, contiguous, "GB/s");
    bench_record_extra(run, pair->how->ratio, *ratio = speed / contiguous, "ratio");
    return bench_receive(&pair->trainers, &pair->version, sizeof pair->version);
}

static covey_status measure(bench *run, pairing *pairs, size_t count, int secret)
{
    for (size_t i = 0; i < count; i++)
        COVEY_TRY(pairing_start(run, &pairs[i], secret));
    while (bench_next(run)) {
        double least = 0, ratio;
        for (size_t i = 0; i < count; i++) {
            COVEY_TRY(pairing_measure(run, &pairs[i], &ratio));
            least = !i || ratio < least ? ratio : least;
        }
        bench_record(run, least);
    }
    for (size_t i = 0; i < count; i++) {
        uint64_t hash;
        COVEY_TRY(side_hash(&pairs[i].generators, &hash));
        if (hash != pairs[i].hash)
            return fail(COVEY_CORRUPT, "on %s, the generators do not hold the trainers' weights",
                        pairs[i].how->backend);
        COVEY_TRY(bench_peer_finish(&pairs[i].trainers));
    }
    return COVEY_OK;
}

/* A file that only has a name in /proc. */
static covey_status make_secret(int *secret)
{
    char text[64];
    if (getrandom(text, sizeof text, 0) != sizeof text)
        return fail_errno(errno, "cannot make a secret");
    for (size_t i = 0; i < sizeof text; i++)
        text[i] = "0123456789abcdef"[text[i] & 15];
    *secret = memfd_create("secret", MFD_CLOEXEC);
    if (*secret < 0 || fchmod(*secret, 0600) != 0 ||
        write(*secret, text, sizeof text) != sizeof text)
        return fail_errno(errno, "cannot make a secret file");
    return COVEY_OK;
}

BENCH_WORKLOAD(reshard, "ratio",
               "Resharding 8 ranks to 4 against a contiguous write; the worst backend")
{
#define WAY(name, device, tensors)                                                                 \
    {                                                                                              \
        name, name, name "_contiguous", name "_ratio", device, tensors                             \
    }
    static const way ways[] = {WAY("shm", COVEY_HOST, 8), WAY("tcp", COVEY_HOST, 8),
                               WAY("cuda", COVEY_GPU(0), TENSORS_MOST)};
#undef WAY
    static pairing pairs[] = {{.how = &ways[0]}, {.how = &ways[1]}, {.how = &ways[2]}};
    int32_t gpus = 0;
    size_t count = covey_cuda_device_count(&gpus) == COVEY_OK && gpus ? 3 : 2;
    int secret = -1;
    covey_status status = make_secret(&secret);
    if (status == COVEY_OK)
        status = measure(run, pairs, count, secret);
    for (size_t i = 0; i < count; i++)
        side_stop(&pairs[i].generators);
    if (secret >= 0)
        close(secret);
    return status;
}

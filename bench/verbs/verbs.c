/* Large writes between two processes through this host's NICs, from host and from GPU memory. */
#include "base/status.h"
#include "bench/bench.h"
#include "rdma/backends/verbs/diagnose.h"
#include "rdma/backends/verbs/nic.h"

#include <covey/cuda.h>
#include <covey/transport.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WRITE_BYTES (UINT64_C(256) << 20)

typedef struct {
    covey_device device;
    uint64_t bytes;
    uint8_t address[COVEY_BIND_BYTES];
    size_t address_bytes;
} setup;

typedef struct {
    covey_transport *transport;
    covey_buffer *buffer;
    uint64_t *words; /* host memory of the buffer's size */
    size_t count;
} side;

static covey_status side_open(side *self, covey_device device, uint64_t bytes)
{
    self->count = bytes / sizeof *self->words;
    self->words = malloc(bytes);
    if (!self->words)
        return fail_no_memory();
    COVEY_TRY(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .backend = "verbs"),
                                     &self->transport));
    return covey_buffer_alloc(self->transport, bytes,
                              COVEY_OPTIONS(covey_buffer_options, .device = device), &self->buffer);
}

static void side_close(side *self)
{
    covey_transport_destroy(self->transport);
    free(self->words);
}

static uint64_t word_at(size_t index, uint64_t seed)
{
    return (index + (seed << 40)) * UINT64_C(0x9e3779b97f4a7c15);
}

static covey_status side_fill(side *self, uint64_t seed)
{
    for (size_t i = 0; i < self->count; i++)
        self->words[i] = word_at(i, seed);
    return covey_cuda_copy(covey_buffer_data(self->buffer), self->words,
                           self->count * sizeof *self->words);
}

static covey_status side_check(side *self, uint64_t seed)
{
    COVEY_TRY(covey_cuda_copy(self->words, covey_buffer_data(self->buffer),
                              self->count * sizeof *self->words));
    for (size_t i = 0; i < self->count; i++) {
        if (self->words[i] != word_at(i, seed))
            return fail(COVEY_FAILED, "the word at byte %zu is wrong", i * sizeof *self->words);
    }
    return COVEY_OK;
}

/* Checks the buffer against each seed that it is sent. */
static covey_status target_serve(bench_peer *parent, side *self)
{
    setup given;
    COVEY_TRY(bench_receive(parent, &given, sizeof given));
    COVEY_TRY(side_open(self, given.device, given.bytes));
    COVEY_TRY(covey_finish(
        covey_transport_connect(self->transport, given.address, given.address_bytes, 0, NULL)));
    COVEY_TRY(bench_send(parent, covey_buffer_handle(self->buffer), sizeof(covey_handle)));
    for (uint64_t seed; bench_receive(parent, &seed, sizeof seed) == COVEY_OK;) {
        COVEY_TRY(side_check(self, seed));
        COVEY_TRY(bench_send(parent, &seed, sizeof seed));
    }
    return COVEY_OK;
}

BENCH_PEER(verbs_target)
{
    side self = {0};
    covey_status status = target_serve(parent, &self);
    side_close(&self);
    return status;
}

/* Reads the target back, which also shows the way that the bytes take. */
static covey_status read_back(side *self, const covey_handle *target, uint64_t seed)
{
    COVEY_TRY(side_fill(self, 0));
    COVEY_AUTO covey_future *read = covey_read(covey_buffer_view(self->buffer), target, 0, NULL);
    COVEY_TRY(covey_wait(read));
    COVEY_TRY(side_check(self, seed));
    const char *path = covey_transfer_path(read, 0);
    if (strncmp(path, "direct", strlen("direct")) != 0)
        return fail(COVEY_FAILED, "the bytes are right, but not by GPUDirect RDMA: %s", path);
    return COVEY_OK;
}

static covey_status measure(bench *run, side *self, bench_peer *peer, covey_device device)
{
    setup given = {.device = device, .bytes = bench_scale(run, WRITE_BYTES)};
    covey_handle target;
    COVEY_TRY(side_open(self, device, given.bytes));
    COVEY_TRY(covey_transport_bind(self->transport, given.address, &given.address_bytes));
    COVEY_TRY(bench_send(peer, &given, sizeof given));
    COVEY_TRY(bench_receive(peer, &target, sizeof target));
    uint64_t seed = 0;
    while (bench_next(run)) {
        COVEY_TRY(side_fill(self, ++seed));
        int64_t start = clock_now();
        COVEY_TRY(covey_finish(covey_write(covey_buffer_view(self->buffer), &target, 0, NULL)));
        bench_record(run, bench_gbps(given.bytes, start));
        COVEY_TRY(bench_send(peer, &seed, sizeof seed));
        COVEY_TRY(bench_receive(peer, &seed, sizeof seed));
    }
    return device == COVEY_HOST ? COVEY_OK : read_back(self, &target, seed);
}

static covey_status need_active_port(void)
{
    nic_set nics;
    nic_port ports[NIC_MAX];
    COVEY_TRY(nic_set_open(&nics, NULL, NULL));
    covey_status status = nic_set_describe(&nics, ports);
    nic_set_close(&nics);
    return status;
}

static covey_status write_between_processes(bench *run, covey_device device)
{
    bench_peer peer;
    side self = {0};
    COVEY_TRY(bench_peer_start("verbs_target", &peer));
    covey_status status = measure(run, &self, &peer, device);
    char why[ERROR_MESSAGE_BYTES];
    (void)snprintf(why, sizeof why, "%s", covey_error());
    side_close(&self);
    covey_status peer_status = bench_peer_finish(&peer);
    return status == COVEY_OK ? peer_status : fail(COVEY_FAILED, "%s", why);
}

BENCH_WORKLOAD(write_verbs, "GB/s", "256 MiB on `verbs`, between two processes of this host")
{
    COVEY_TRY(need_active_port());
    return write_between_processes(run, COVEY_HOST);
}

BENCH_EXTRA_WORKLOAD(gpu_verbs, "GB/s", "Proves GPUDirect RDMA: 256 MiB from GPU to GPU by NIC")
{
    int32_t gpus;
    char path[1024];
    COVEY_TRY(need_active_port());
    COVEY_TRY(covey_cuda_device_count(&gpus));
    if (verbs_probe_gpu(COVEY_GPU(0), path, sizeof path) == COVEY_OK)
        (void)fprintf(stderr, "gpu_verbs: NICs reach GPU 0 by %s\n", path);
    else
        (void)fprintf(stderr, "gpu_verbs: GPU 0 is staged: %s\n", covey_error());
    return write_between_processes(run, COVEY_GPU(0));
}

/* GPU transfers between two processes, each beside the raw driver calls that it is held against. */
#include "bench/bench.h"

#include "base/status.h"
#include "bench/gpu/pattern.h"

#include <covey/cuda.h>
#include <covey/plan.h>

#define GPU COVEY_GPU(0)
#define GIB ((uint64_t)1 << 30)

enum {
    COPIES = 8,
    PAGE_BYTES = 4096,
    PAGES = 4096,
    PAGE_RUNS = 100,
    SOURCE_SEED = 1,
    RAW_SEED = 2,
};

typedef struct {
    covey_device device;
    uint64_t bytes;
} target_order;

typedef struct {
    size_t length;
    uint8_t address[COVEY_BIND_BYTES];
    covey_handle handle;
    covey_cuda_ipc_handle ipc;
} target_offer;

/* The target's bytes from `offset` must be the source's from `from`. */
typedef struct {
    uint64_t offset, from, bytes;
} target_check;

static covey_status target_serve(bench_peer *parent, covey_transport *transport)
{
    target_order order;
    target_offer offer = {0};
    covey_buffer *buffer;
    COVEY_TRY(bench_receive(parent, &order, sizeof order));
    COVEY_TRY(covey_buffer_alloc(transport, order.bytes,
                                 COVEY_OPTIONS(covey_buffer_options, .device = order.device),
                                 &buffer));
    char *data = covey_buffer_data(buffer);
    COVEY_TRY(covey_transport_bind(transport, offer.address, &offer.length));
    offer.handle = *covey_buffer_handle(buffer);
    if (order.device != COVEY_HOST)
        COVEY_TRY(covey_cuda_ipc_export(data, &offer.ipc));
    COVEY_TRY(bench_send(parent, &offer, sizeof offer));
    for (target_check check; bench_receive(parent, &check, sizeof check) == COVEY_OK;)
        COVEY_TRY(pattern_check(data + check.offset, check.bytes, SOURCE_SEED, check.from));
    return COVEY_OK;
}

BENCH_PEER(gpu_target)
{
    covey_transport *transport;
    COVEY_TRY(covey_transport_create(NULL, &transport));
    covey_status status = target_serve(parent, transport);
    covey_transport_destroy(transport);
    return status;
}

typedef struct {
    bench *run;
    uint64_t bytes;
    bench_peer peer;
    target_offer target;
    covey_transport *transport;
    covey_view source;
    void *stream;
    char *raw_source; /* with other values, so that the check proves Covey's copy */
    char *raw_target;
} session;

static covey_status session_open(session *self, covey_device device)
{
    target_order order = {device, self->bytes};
    COVEY_TRY(bench_send(&self->peer, &order, sizeof order));
    covey_buffer *source;
    COVEY_TRY(covey_transport_create(NULL, &self->transport));
    COVEY_TRY(covey_buffer_alloc(self->transport, self->bytes,
                                 COVEY_OPTIONS(covey_buffer_options, .device = GPU), &source));
    self->source = covey_buffer_view(source);
    COVEY_TRY(pattern_fill(covey_buffer_data(source), self->bytes, SOURCE_SEED));
    COVEY_TRY(covey_cuda_stream_create(GPU, &self->stream));
    COVEY_TRY(covey_cuda_alloc(GPU, self->bytes, (void **)&self->raw_source));
    COVEY_TRY(pattern_fill(self->raw_source, self->bytes, RAW_SEED));

    COVEY_TRY(bench_receive(&self->peer, &self->target, sizeof self->target));
    COVEY_TRY(covey_finish(covey_transport_connect(self->transport, self->target.address,
                                                   self->target.length, 0, NULL)));
    if (device == COVEY_HOST)
        return covey_cuda_host_alloc(GPU, self->bytes, (void **)&self->raw_target);
    return covey_cuda_ipc_open(GPU, &self->target.ipc, (void **)&self->raw_target);
}

/* Measures against a peer with 1 GiB on `device`. The GPU's memory goes with the process. */
static covey_status session_run(bench *run, covey_device device,
                                covey_status (*measure)(session *self))
{
    int32_t count;
    COVEY_TRY(covey_cuda_device_count(&count));
    session self = {.run = run, .bytes = bench_scale(run, GIB)};
    COVEY_TRY(bench_peer_start("gpu_target", &self.peer));
    covey_status status = session_open(&self, device);
    if (status == COVEY_OK)
        status = measure(&self);
    if (status == COVEY_OK && device != COVEY_HOST)
        status = covey_cuda_ipc_close(GPU, self.raw_target);
    covey_transport_destroy(self.transport);
    COVEY_TRY(status);
    return bench_peer_finish(&self.peer);
}

static covey_status raw_gbps(const session *self, void *to, const void *from, double *gbps)
{
    int64_t start = clock_now();
    for (int i = 0; i < COPIES; i++) {
        COVEY_TRY(covey_cuda_stream_copy(GPU, self->stream, to, from, self->bytes));
        COVEY_TRY(covey_cuda_stream_wait(GPU, self->stream));
    }
    *gbps = bench_gbps(COPIES * self->bytes, start);
    return COVEY_OK;
}

static covey_status covey_gbps(const session *self, __typeof__(covey_write) *transfer, double *gbps)
{
    int64_t start = clock_now();
    for (int i = 0; i < COPIES; i++)
        COVEY_TRY(covey_finish(transfer(self->source, &self->target.handle, 0, NULL)));
    *gbps = bench_gbps(COPIES * self->bytes, start);
    return COVEY_OK;
}

static covey_status time_writes(session *self)
{
    double raw, ours;
    COVEY_TRY(raw_gbps(self, self->raw_target, self->raw_source, &raw));
    COVEY_TRY(covey_gbps(self, covey_write, &ours));
    bench_record(self->run, ours);
    bench_record_extra(self->run, "floor", raw, "GB/s");
    return COVEY_OK;
}

static covey_status check_whole(session *self)
{
    return bench_send(&self->peer, &(target_check){.bytes = self->bytes}, sizeof(target_check));
}

static covey_status measure_write(session *self)
{
    while (bench_next(self->run))
        COVEY_TRY(time_writes(self));
    return check_whole(self);
}

BENCH_WORKLOAD(gpu_write, "GB/s", "1 GiB, GPU to GPU, beside a raw IPC copy")
{
    return session_run(run, GPU, measure_write);
}

static covey_status measure_host(session *self)
{
    void *data = covey_buffer_data(self->source.buffer);
    while (bench_next(self->run)) {
        double raw, ours;
        COVEY_TRY(time_writes(self));
        COVEY_TRY(raw_gbps(self, data, self->raw_target, &raw));
        COVEY_TRY(covey_gbps(self, covey_read, &ours));
        bench_record_extra(self->run, "read", ours, "GB/s");
        bench_record_extra(self->run, "read_floor", raw, "GB/s");
    }
    COVEY_TRY(pattern_check(data, self->bytes, SOURCE_SEED, 0));
    return check_whole(self);
}

BENCH_WORKLOAD(gpu_host, "GB/s",
               "1 GiB, GPU to a peer's host memory and back, beside pinned copies")
{
    return session_run(run, COVEY_HOST, measure_host);
}

/* ---- Pages ---- */

typedef struct {
    size_t count;
    uint64_t random;
    uint32_t local[PAGES], remote[PAGES];
} page_choice;

/* An odd step visits every page of a pool whose size is a power of two, so none comes twice. */
static void choose_pages(page_choice *choice, uint64_t pool, uint32_t *pages)
{
    choice->random = choice->random * 6364136223846793005 + 1442695040888963407;
    uint64_t first = choice->random >> 40, step = choice->random >> 16 | 1;
    for (size_t i = 0; i < choice->count; i++)
        pages[i] = (uint32_t)((first + i * step) % pool);
}

static covey_status time_copy_loop(const session *self, const page_choice *choice)
{
    int64_t start = clock_now();
    for (size_t i = 0; i < choice->count; i++)
        COVEY_TRY(covey_cuda_stream_copy(
            GPU, self->stream, self->raw_target + (uint64_t)choice->remote[i] * PAGE_BYTES,
            self->raw_source + (uint64_t)choice->local[i] * PAGE_BYTES, PAGE_BYTES));
    COVEY_TRY(covey_cuda_stream_wait(GPU, self->stream));
    bench_record_extra(self->run, "copy_loop", bench_ns_each(1000, start), "us");
    return COVEY_OK;
}

static covey_status time_pages(const session *self, covey_plan *plan, page_choice *choice)
{
    covey_duration total = 0;
    for (int i = 0; i < PAGE_RUNS; i++) {
        choose_pages(choice, self->bytes / PAGE_BYTES, choice->local);
        choose_pages(choice, self->bytes / PAGE_BYTES, choice->remote);
        int64_t start = clock_now();
        COVEY_TRY(covey_finish(
            covey_plan_run_pages(plan, choice->local, choice->remote, choice->count, NULL)));
        covey_duration time = clock_now() - start;
        bench_latency(self->run, time);
        total += time;
    }
    bench_record(self->run, (double)total / PAGE_RUNS / 1000);
    return COVEY_OK;
}

static covey_status measure_pages(session *self)
{
    static page_choice choice;
    choice.count = bench_scale(self->run, PAGES);
    covey_pages pages = {
        .local = self->source, .remote = &self->target.handle, .page_bytes = PAGE_BYTES};
    covey_plan *plan;
    COVEY_TRY(covey_plan_create_paged(self->transport, COVEY_WRITE, &pages, 1, &plan));
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && bench_next(self->run)) {
        status = time_copy_loop(self, &choice);
        if (status == COVEY_OK)
            status = time_pages(self, plan, &choice);
    }
    covey_plan_destroy(plan);
    for (size_t i = 0; status == COVEY_OK && i < choice.count; i++) {
        target_check check = {(uint64_t)choice.remote[i] * PAGE_BYTES,
                              (uint64_t)choice.local[i] * PAGE_BYTES, PAGE_BYTES};
        status = bench_send(&self->peer, &check, sizeof check);
    }
    return status;
}

BENCH_WORKLOAD(gpu_pages, "us", "4,096 GPU pages of 4 KiB, new ones each run, beside a copy loop")
{
    return session_run(run, GPU, measure_pages);
}

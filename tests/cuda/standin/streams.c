/* Streams, events and the work in them. */
#include "standin.h"

#include "base/clock.h"
#include "rdma/gpu/reduce_element.h"
#include "rdma/tensors/patch_chunk.h"
#include "rdma/tensors/sweep_host.h"
#include "tests/cuda/kernels.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STREAM_COUNT 256

/* Stands for the work that a stream had been given at some time. */
struct CUevent_st {
    CUstream stream;
    uint64_t count;
};

typedef struct work {
    struct work *next;
    bool (*run)(struct work *self); /* false if it cannot end yet */
    int64_t launched;
    size_t warps;
    union {
        struct {
            void *to;
            const void *from;
            size_t bytes;
        } copy;
        struct {
            const kernel_segment *list;
            unsigned count, tiles;
        } segments;
        struct {
            const patch_chunk *list;
            unsigned count;
        } chunks;
        sweep_job sweep;
        reduce_job reduce;
        struct CUevent_st event;
        kernel_atomic atomic;
        fill_job fill;
        checksum_job checksum;
    };
} work;

struct CUstream_st {
    bool in_use;
    int gpu;
    work *first, *last;
    uint64_t given, done;
};

struct CUfunc_st {
    const char *name;
    bool (*run)(work *self);
    size_t argument_bytes;
};

/* The first are the GPUs' default streams. */
static struct CUstream_st streams[STREAM_COUNT];
static size_t stream_count = GPU_COUNT;
static int running_gpu; /* whose work advance() is running */

static CUstream resolve(CUstream stream)
{
    if ((uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD)
        return stream;
    streams[current_gpu()].gpu = current_gpu();
    return &streams[current_gpu()];
}

static CUresult give(CUstream stream, work next)
{
    work *fresh = malloc(sizeof *fresh);
    REQUIRE(fresh, OUT_OF_MEMORY);
    *fresh = next;
    fresh->launched = clock_now();
    stream = resolve(stream);
    *(stream->first ? &stream->last->next : &stream->first) = fresh;
    stream->last = fresh;
    stream->given++;
    return CUDA_SUCCESS;
}

/* Runs one piece of work in each stream. */
static bool advance(void)
{
    bool moved = false;
    for (CUstream stream = streams; stream < streams + stream_count; stream++) {
        work *first = stream->first;
        running_gpu = stream->gpu;
        if (!first || !first->run(first))
            continue;
        stream->first = first->next;
        stream->done++;
        free(first);
        moved = true;
    }
    return moved;
}

static bool has_happened(struct CUevent_st event)
{
    return !event.stream || event.stream->done >= event.count;
}

static struct CUevent_st event_now(CUstream stream)
{
    stream = resolve(stream);
    return (struct CUevent_st){stream, stream->given};
}

static CUresult query(struct CUevent_st event)
{
    if (has_happened(event))
        return CUDA_SUCCESS;
    advance();
    return CUDA_ERROR_NOT_READY;
}

static CUresult wait_for(struct CUevent_st event)
{
    while (!has_happened(event)) {
        if (advance())
            continue;
        standin_unlock(NULL);
        usleep(100);
        standin_lock();
    }
    return CUDA_SUCCESS;
}

void finish_all_work(void)
{
    for (size_t i = 0; i < stream_count; i++)
        wait_for(event_now(&streams[i]));
}

CUresult cuCtxSynchronize(void)
{
    IN_CONTEXT;
    finish_all_work();
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority)
{
    IN_CONTEXT;
    CUstream stream = &streams[GPU_COUNT];
    while (stream < streams + stream_count && (stream->in_use || stream->first))
        stream++;
    REQUIRE(stream < streams + STREAM_COUNT, OUT_OF_MEMORY);
    stream_count += stream == streams + stream_count;
    stream->in_use = true;
    stream->gpu = current_gpu();
    *phStream = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream)
{
    LOCKED;
    hStream->in_use = false;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *pctx)
{
    IN_CONTEXT;
    *pctx = context_of(resolve(hStream)->gpu);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
    *captureStatus = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    static _Thread_local CUstreamCaptureMode current;
    CUstreamCaptureMode previous = current;
    current = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream hStream)
{
    IN_CONTEXT;
    return query(event_now(hStream));
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    IN_CONTEXT;
    return wait_for(event_now(hStream));
}

static bool run_wait(work *self)
{
    return has_happened(self->event);
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags)
{
    IN_CONTEXT;
    return give(hStream, (work){.run = run_wait, .event = *hEvent});
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    IN_CONTEXT;
    *phEvent = calloc(1, sizeof **phEvent);
    REQUIRE(*phEvent, OUT_OF_MEMORY);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
    free(hEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    IN_CONTEXT;
    *hEvent = event_now(hStream);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent)
{
    LOCKED;
    return query(*hEvent);
}

CUresult cuEventSynchronize(CUevent hEvent)
{
    LOCKED;
    return wait_for(*hEvent);
}

/* ---- Copies and kernels ---- */

uint64_t standin_work_count(void)
{
    LOCKED;
    uint64_t count = 0;
    for (size_t i = 0; i < stream_count; i++)
        count += streams[i].given;
    return count;
}

/* Where the CPU finds a range that a kernel touches. */
static void *reach(const void *address, size_t bytes)
{
    if (!may_touch(running_gpu, address, bytes, true)) {
        fprintf(stderr, "a kernel on GPU %d has no access to %p\n", running_gpu, address);
        abort();
    }
    return bytes_behind(address);
}

static bool run_copy(work *self)
{
    memmove(bytes_behind(self->copy.to), bytes_behind(self->copy.from), self->copy.bytes);
    return true;
}

static CUresult give_copy(CUstream stream, void *to, int to_gpu, const void *from, int from_gpu,
                          size_t bytes)
{
    REQUIRE(may_touch(to_gpu, to, bytes, false) && may_touch(from_gpu, from, bytes, false),
            INVALID_VALUE);
    return give(stream, (work){.run = run_copy, .copy = {to, from, bytes}});
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream)
{
    IN_CONTEXT;
    return give_copy(hStream, as_pointer(dst), current_gpu(), as_pointer(src), current_gpu(),
                     ByteCount);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                           CUcontext srcContext, size_t ByteCount, CUstream hStream)
{
    IN_CONTEXT;
    void *to = as_pointer(dstDevice), *from = as_pointer(srcDevice);
    REQUIRE(dstContext && srcContext, INVALID_CONTEXT);
    REQUIRE(is_on_gpu(to) && is_on_gpu(from), INVALID_VALUE);
    return give_copy(hStream, to, gpu_of(dstContext), from, gpu_of(srcContext), ByteCount);
}

static bool run_fill(work *self)
{
    const fill_job *job = &self->fill;
    if (clock_now() - self->launched < (int64_t)job->delay ||
        (job->gate && !__atomic_load_n((uint32_t *)reach((void *)job->gate, 4), __ATOMIC_ACQUIRE)))
        return false;
    memset(reach(job->data, job->bytes), job->value, job->bytes);
    return true;
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream)
{
    IN_CONTEXT;
    fill_job job = {.data = as_pointer(dstDevice), .bytes = N, .value = uc};
    return give(hStream, (work){.run = run_fill, .fill = job});
}

static bool run_checksum(work *self)
{
    const uint8_t *data = reach(self->checksum.data, self->checksum.bytes);
    uint64_t sum = 0;
    for (uint64_t i = 0; i < self->checksum.bytes; i++)
        sum += data[i] * (i + 1);
    *(uint64_t *)reach(self->checksum.sum, sizeof sum) += sum;
    return true;
}

static bool run_atomic(work *self)
{
    const kernel_atomic *job = &self->atomic;
    uint64_t *word = reach(job->word, sizeof *word), previous = job->expected;
    if (job->swap)
        __atomic_compare_exchange_n(word, &previous, job->operand, false, __ATOMIC_SEQ_CST,
                                    __ATOMIC_SEQ_CST);
    else
        previous = __atomic_fetch_add(word, job->operand, __ATOMIC_SEQ_CST);
    *(uint64_t *)reach(job->previous, sizeof previous) = previous;
    return true;
}

static bool run_segments(work *self)
{
    const kernel_segment *segment = reach(self->segments.list, sizeof *segment);
    uint64_t tiles = 0;
    for (unsigned i = 0; i < self->segments.count; i++, segment++) {
        if (segment->first_tile != tiles || !segment->rows || !segment->bytes)
            abort();
        tiles += kernel_tiles(segment->bytes, segment->rows);
        for (uint32_t row = 0; row < segment->rows; row++) {
            kernel_page page = {row, row};
            if (segment->pages)
                page = *(kernel_page *)reach(segment->pages + row, sizeof page);
            memmove(reach(segment->to + page.to * segment->to_stride, segment->bytes),
                    reach(segment->from + page.from * segment->from_stride, segment->bytes),
                    segment->bytes);
        }
    }
    if (tiles != self->segments.tiles || tiles > self->warps)
        abort();
    return true;
}

/* Sweeps and patches are imitated by the library's loops for the host. */
static box_walk walk_reach(const box_walk *on_gpu)
{
    box_walk walk = *(const box_walk *)reach(on_gpu, sizeof walk);
    walk.from = reach(walk.from, 1);
    walk.to = walk.to ? reach(walk.to, 1) : NULL;
    return walk;
}

static bool run_sweep(work *self)
{
    sweep_job job = self->sweep;
    job.owners = reach(job.owners, job.chunk_count * sizeof *job.owners);
    size_t walk_count = job.owners[job.chunk_count - 1] + 1;
    box_walk *walks = calloc(walk_count, sizeof *walks);
    if (!walks || self->warps != (size_t)job.chunk_count * CHUNK_THREADS / KERNEL_WARP)
        abort();
    for (size_t i = 0; i < walk_count; i++)
        walks[i] = walk_reach(&job.walks[i]);
    job.walks = walks;
    job.log_used = reach(job.log_used, sizeof *job.log_used);
    job.digests = reach(job.digests, walk_count * sizeof *job.digests);
    if (job.log) {
        job.records = reach(job.records, job.chunk_count * sizeof *job.records);
        job.log = reach(job.log, job.log_bytes);
    }
    chunks_sweep(&job, 0, job.chunk_count, false);
    free(walks);
    return true;
}

static bool run_patch(work *self)
{
    if (self->chunks.count > self->warps)
        abort();
    for (unsigned i = 0; i < self->chunks.count; i++) {
        patch_chunk chunk = *(const patch_chunk *)reach(&self->chunks.list[i], sizeof chunk);
        box_walk walk = walk_reach(chunk.walk);
        if ((uintptr_t)chunk.changes % LOG_ALIGNMENT)
            abort();
        chunk.walk = &walk;
        chunk.changes = reach(chunk.changes, log_room(chunk.length));
        chunk_apply(&chunk);
    }
    return true;
}

static bool run_reduce(work *self)
{
    reduce_job job = self->reduce;
    job.to = reach(job.to, 1);
    job.own = reach(job.own, 1);
    job.others = reach(job.others, (job.ranks - 1) * job.stride + 1);
    for (uint64_t at = 0; at < job.count; at++)
        reduce_element(&job, at);
    return true;
}

static CUresult error_named_by(const char *variable)
{
    return (CUresult)strtol(getenv(variable) ?: "0", NULL, 10);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    IN_CONTEXT;
    REQUIRE(image, INVALID_VALUE);
    finish_all_work();
    CUresult result = error_named_by("STANDIN_LOAD_ERROR");
    if (result == CUDA_SUCCESS)
        *module = (CUmodule)image;
    return result;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    static struct CUfunc_st kernels[] = {
        {"covey_copy", run_segments, sizeof(void *)},
        {"covey_sweep", run_sweep, sizeof(sweep_job)},
        {"covey_record", run_sweep, sizeof(sweep_job)},
        {"covey_patch", run_patch, sizeof(void *)},
        {"covey_reduce", run_reduce, sizeof(reduce_job)},
        {"covey_atomic", run_atomic, sizeof(kernel_atomic)},
        {"test_fill", run_fill, sizeof(fill_job)},
        {"test_checksum", run_checksum, sizeof(checksum_job)},
    };
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++) {
        if (strcmp(kernels[i].name, name) == 0) {
            *hfunc = &kernels[i];
            return error_named_by("STANDIN_LAZY_LOAD_ERROR");
        }
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *pi, CUfunction_attribute attrib, CUfunction hfunc)
{
    *pi = KERNEL_THREADS;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra)
{
    IN_CONTEXT;
    REQUIRE(f, INVALID_HANDLE);
    REQUIRE(gridDimX && blockDimX, INVALID_VALUE);
    work kernel = {.run = f->run, .warps = (size_t)gridDimX * blockDimX / KERNEL_WARP};
    memcpy(&kernel.segments, kernelParams[0], f->argument_bytes);
    if (f->run == run_segments) {
        kernel.segments.count = *(unsigned *)kernelParams[1];
        kernel.segments.tiles = *(unsigned *)kernelParams[2];
    }
    if (f->run == run_patch)
        kernel.chunks.count = *(unsigned *)kernelParams[1];
    return give(hStream, kernel);
}

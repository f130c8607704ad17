#include "rdma/gpu/job.h"

#include "base/clock.h"
#include "base/thread.h"
#include "rdma/gpu/chunk.h"
#include "rdma/gpu/driver.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A job takes a second slot, to keep the GPU busy between chunks, only if this many stay idle. */
#define SPARE_SLOTS 2

#define COPY_SPIN COVEY_MILLISECONDS(2)
#define WAIT_SPIN (COVEY_MILLISECONDS(1) / 10)
#define LONGEST_NAP (COVEY_MILLISECONDS(1) / 2)

void job_begin(gpu_job *job)
{
    memset(&job->progress, 0, sizeof job->progress);
}

/* Keeps the first failure, whose message is this thread's. */
static void job_note(gpu_job *job, covey_status status)
{
    if (status == COVEY_OK || job->progress.status != COVEY_OK)
        return;
    job->progress.status = status;
    job->progress.message = strdup(error_for(status));
}

/* ---- Waiting for the program's work ---- */

covey_status job_begin_wait(gpu_job *job, const gpu_order *order)
{
    job_begin(job);
    job->kind = GPU_WAIT;
    COVEY_TRY(order_mark(order, &job->progress.mark));
    return job->progress.mark.event ? COVEY_PENDING : COVEY_OK;
}

static bool collect_mark(gpu_job *job)
{
    gpu_mark *mark = &job->progress.mark;
    covey_status status = job->progress.status == COVEY_OK ? mark_query(mark) : COVEY_OK;
    if (status == COVEY_PENDING)
        return false;
    job_note(job, status);
    mark_clear(mark);
    return true;
}

/* ---- Work of our own ---- */

static bool job_has_pieces(const gpu_job *job)
{
    return job->kind == GPU_COPY || job->kind == GPU_DIGEST;
}

/* A job without pieces counts as one, in `progress.piece`. */
static bool job_remains(const gpu_job *job)
{
    if (job->kind == GPU_WAIT || job->progress.status != COVEY_OK)
        return false;
    return job_has_pieces(job) ? chunk_remains(job) : job->progress.piece == 0;
}

static covey_status slot_launch(gpu_job *job, gpu_slot *slot)
{
    ENTER_DEVICE(job->device);
    if (job_has_pieces(job))
        return chunk_launch(job, slot);
    job->progress.piece = 1;
    kernel_atomic atomic = {job->word, (uint64_t *)slot->table, job->operand, job->expected,
                            job->kind == GPU_COMPARE_SWAP};
    void *arguments[] = {&atomic};
    return DRIVER(cuLaunchKernel, slot->atomic_kernel, 1, 1, 1, 1, 1, 1, 0, slot->stream, arguments,
                  NULL);
}

static covey_status slot_query(const gpu_slot *slot)
{
    ENTER_DEVICE(slot->device);
    int result = driver.cuStreamQuery(slot->stream);
    return result == DRIVER_NOT_READY ? COVEY_PENDING : driver_check(result, "the GPU failed");
}

static bool collect_slot(gpu_job *job, gpu_slot *slot)
{
    covey_status status = slot_query(slot);
    if (status == COVEY_PENDING)
        return false;
    job_note(job, status);
    if (job->progress.status == COVEY_OK) {
        if (job->kind == GPU_DIGEST)
            job->digest += *(uint64_t *)slot->table;
        else if (job->kind != GPU_COPY)
            job->previous = *(uint64_t *)slot->table;
        for (size_t i = 0; i < slot->landing_count; i++)
            memcpy(slot->landings[i].to, slot->landings[i].from, slot->landings[i].bytes);
    }
    slot_give(slot);
    return true;
}

bool job_collect(gpu_job *job)
{
    bool cancelled = atomic_load(&job->progress.cancelled) ||
                     (job->given_up && __atomic_load_n(job->given_up, __ATOMIC_RELAXED));
    /* Work that is all launched cannot be stopped, so it keeps its own result. */
    if (cancelled && (job->kind == GPU_WAIT || job_remains(job)))
        job_note(job, fail(COVEY_CANCELLED, "the GPU work was cancelled"));
    if (job->kind == GPU_WAIT)
        return collect_mark(job);
    bool moved = false;
    for (gpu_slot **slot = job->progress.slots; slot < job->progress.slots + 2; slot++) {
        if (*slot && collect_slot(job, *slot)) {
            *slot = NULL;
            moved = true;
        }
    }
    return moved;
}

bool job_launch(gpu_job *job)
{
    gpu_slot **slots = job->progress.slots;
    if (!job_remains(job) || (slots[0] && slots[1]))
        return false;
    if (job->kind == GPU_FLUSH) {
        job->progress.piece = 1;
        job_note(job, gpu_flush_nic_writes(job->device));
        return true;
    }
    job_note(job, slots_prepare(job->device));
    if (job->progress.status != COVEY_OK)
        return true;
    gpu_slot *slot = slot_take(job->device, slots[0] || slots[1] ? SPARE_SLOTS : 0);
    if (!slot)
        return false;
    slots[slots[0] != NULL] = slot;
    job_note(job, slot_launch(job, slot));
    return true;
}

bool job_is_over(const gpu_job *job)
{
    if (job->kind == GPU_WAIT)
        return !job->progress.mark.event;
    return !job_remains(job) && !job->progress.slots[0] && !job->progress.slots[1];
}

covey_status job_finish(gpu_job *job)
{
    covey_status status = job->progress.status;
    if (status != COVEY_OK)
        (void)covey_fail(status, "%s", job->progress.message ?: covey_status_name(status));
    free(job->progress.message);
    job->progress.message = NULL;
    return status;
}

/* A nap adds at most a sixteenth to a wait. */
int64_t job_next_look(int64_t since, bool copying)
{
    int64_t now = clock_now();
    if (now - since >= (copying ? COPY_SPIN : WAIT_SPIN))
        return now + MIN((now - since) / 16, LONGEST_NAP);
    cpu_relax();
    return 0;
}

covey_status gpu_job_run(gpu_job *job)
{
    job_begin(job);
    for (int64_t since = clock_now(); !job_is_over(job);) {
        bool moved = job_collect(job);
        if (job_launch(job) || moved)
            since = clock_now();
        struct timespec until = clock_timespec(job_next_look(since, true));
        if (until.tv_sec || until.tv_nsec)
            (void)clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
    }
    return job_finish(job);
}

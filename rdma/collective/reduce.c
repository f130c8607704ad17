/*
 * On the host, elements go in groups that stay in the first cache. The loops over a group have a
 * constant length, type and reduction, which lets the compiler vectorise them: once for any CPU,
 * and on x86 once more for AVX2.
 */
#include "rdma/collective/reduce.h"

#include "base/status.h"
#include "rdma/gpu/slot.h"

#include <sys/param.h>

#define GROUP 256

/* Enough to fill any GPU. Each thread then takes several elements. */
#define MOST_BLOCKS 8192

bool dtype_is_reducible(covey_dtype dtype)
{
#define IS_IT(type, name, stored, running) dtype == (type) ||
    return REDUCIBLE_TYPES(IS_IT) false;
}

/* ---- On the host ---- */

#define GROUP_COMBINE(name, reduction)                                                             \
    for (size_t i = 0; i < GROUP; i++)                                                             \
    totals[i] = name##_combine(reduction, totals[i], name##_load(input[i]))

/* NOLINTBEGIN(bugprone-macro-parentheses): `stored` and `running` are types */
#define GROUP_REDUCE(dtype, name, stored, running)                                                 \
    static ALWAYS_INLINE void name##_reduce_group(const reduce_job *job, uint64_t first)           \
    {                                                                                              \
        running totals[GROUP];                                                                     \
        const stored *input = (const stored *)reduce_input(job, 0) + first;                        \
        for (size_t i = 0; i < GROUP; i++)                                                         \
            totals[i] = name##_load(input[i]);                                                     \
        for (uint32_t rank = 1; rank < job->ranks; rank++) {                                       \
            input = (const stored *)reduce_input(job, rank) + first;                               \
            if (job->reduction == REDUCE_MIN)                                                      \
                GROUP_COMBINE(name, REDUCE_MIN);                                                   \
            else if (job->reduction == REDUCE_MAX)                                                 \
                GROUP_COMBINE(name, REDUCE_MAX);                                                   \
            else                                                                                   \
                GROUP_COMBINE(name, REDUCE_SUM);                                                   \
        }                                                                                          \
        running ranks = (running)job->ranks;                                                       \
        if (job->reduction == REDUCE_MEAN)                                                         \
            for (size_t i = 0; i < GROUP; i++)                                                     \
                totals[i] /= ranks;                                                                \
        stored *to = (stored *)job->to + first;                                                    \
        for (size_t i = 0; i < GROUP; i++)                                                         \
            to[i] = name##_store(totals[i]);                                                       \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

REDUCIBLE_TYPES(GROUP_REDUCE)

/* Returns how many elements it has done. */
static ALWAYS_INLINE uint64_t groups_reduce(const reduce_job *job)
{
#define IS_INTEGER(type, name, stored, running) job->dtype == (type) ||
    if (job->reduction == REDUCE_MEAN && (REDUCIBLE_INTEGERS(IS_INTEGER) false))
        return 0;
#define GROUP_CASE(dtype, name, stored, running)                                                   \
    case dtype:                                                                                    \
        name##_reduce_group(job, done);                                                            \
        break;
    uint64_t done = 0;
    for (; done + GROUP <= job->count; done += GROUP) {
        switch (job->dtype) {
            REDUCIBLE_TYPES(GROUP_CASE)
        default:
            break;
        }
    }
    return done;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static uint64_t groups_reduce_avx2(const reduce_job *job)
{
    return groups_reduce(job);
}
#endif

static __attribute__((noinline)) void elements_reduce(const reduce_job *job)
{
    uint64_t done = 0;
#ifdef __x86_64__
    if (job->count >= GROUP && __builtin_cpu_supports("avx2"))
        done = groups_reduce_avx2(job);
    else
#endif
        done = groups_reduce(job);
    for (; done < job->count; done++)
        reduce_element(job, done);
}

/*
 * This may be the program's thread, which may flush subnormals or round otherwise, as PyTorch and
 * -ffast-math can make it. Its rank would then get other bits than the rest. fesetenv() would do,
 * but takes as long as a whole small all-reduce.
 */
#if defined(__x86_64__)
#define USUAL_FLOAT_MODE 0x1f80
#define FLOAT_FLAGS 0x3f /* the exceptions that have happened */
#define FLOAT_MODE_GET(mode) __asm__ volatile("stmxcsr %0" : "=m"(mode) : : "memory")
#define FLOAT_MODE_SET(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory")
typedef uint32_t float_mode;
#elif defined(__aarch64__)
#define USUAL_FLOAT_MODE 0
#define FLOAT_FLAGS 0
#define FLOAT_MODE_GET(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode) : : "memory")
#define FLOAT_MODE_SET(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")
typedef uint64_t float_mode;
#else
#error "say how this processor sets its floating-point mode"
#endif

void reduce_on_host(const reduce_job *job)
{
    float_mode usual = USUAL_FLOAT_MODE, programs;
    FLOAT_MODE_GET(programs);
    bool differs = (programs & ~(float_mode)FLOAT_FLAGS) != usual;
    if (differs)
        FLOAT_MODE_SET(usual);
    elements_reduce(job);
    if (differs)
        FLOAT_MODE_SET(programs);
}

/* ---- On a GPU ---- */

typedef struct {
    gpu_task task;
    reduce_job job;
} reduce_task;

static covey_status reduce_launch(gpu_task *task, gpu_slot *slot)
{
    reduce_job *job = &CONTAINER_OF(task, reduce_task, task)->job;
    void *arguments[] = {job};
    task->progress.piece = 1;
    return slot_run(slot, slot->reduce_kernel,
                    (unsigned)MIN(howmany(job->count, KERNEL_THREADS), MOST_BLOCKS), KERNEL_THREADS,
                    arguments);
}

covey_status reduce_on_gpu(covey_device device, const reduce_job *job)
{
    reduce_task reduce = {
        {.kind = GPU_LAUNCH, .device = device, .count = 1, .launch = reduce_launch}, *job};
    return job->count ? gpu_task_run(&reduce.task) : COVEY_OK;
}

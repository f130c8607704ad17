/*
 * Combines one element of every rank, for the CPU and the GPU alike, so that their results agree.
 * For each type NAME of REDUCIBLE_TYPES there are NAME_load(), NAME_combine() and NAME_store(),
 * which a vectorised loop can call, and NAME_reduce(), which does all three for one element.
 */
#pragma once

#include "rdma/gpu/cast_element.h"

/* The values of covey_reduction. */
enum {
    REDUCE_SUM = 1,
    REDUCE_MIN = 2,
    REDUCE_MAX = 3,
    REDUCE_MEAN = 4,
};

/* `to` may be `own`. Everything is aligned for the type. */
typedef struct {
    char *to;
    const char *own;    /* the input of `rank` */
    const char *others; /* those of the rest, `stride` apart, with a gap for `rank` */
    uint64_t stride, count;
    uint32_t rank, ranks;
    covey_dtype dtype;
    int32_t reduction;
} reduce_job;

KERNEL_INLINE const char *reduce_input(const reduce_job *job, uint32_t rank)
{
    return rank == job->rank ? job->own : job->others + rank * job->stride;
}

/* TYPE(dtype, name, the type in memory, the type of a running result) */
#define REDUCIBLE_FLOATS(TYPE)                                                                     \
    TYPE(COVEY_F16, half, uint16_t, float)                                                         \
    TYPE(COVEY_BF16, bfloat, uint16_t, float)                                                      \
    TYPE(COVEY_F32, single, uint32_t, float)                                                       \
    TYPE(COVEY_F64, double, uint64_t, double)

#define REDUCIBLE_INTEGERS(TYPE)                                                                   \
    TYPE(COVEY_U8, uint8, uint8_t, uint8_t)                                                        \
    TYPE(COVEY_I8, int8, int8_t, int8_t)                                                           \
    TYPE(COVEY_U16, uint16, uint16_t, uint16_t)                                                    \
    TYPE(COVEY_I16, int16, int16_t, int16_t)                                                       \
    TYPE(COVEY_U32, uint32, uint32_t, uint32_t)                                                    \
    TYPE(COVEY_I32, int32, int32_t, int32_t)                                                       \
    TYPE(COVEY_U64, uint64, uint64_t, uint64_t)                                                    \
    TYPE(COVEY_I64, int64, int64_t, int64_t)

#define REDUCIBLE_TYPES(TYPE) REDUCIBLE_FLOATS(TYPE) REDUCIBLE_INTEGERS(TYPE)

/* Processors differ in which NaN a sum gives, so every NaN is stored as the same one. */
#define NARROW_FLOAT(dtype, name, stored)                                                          \
    KERNEL_INLINE float name##_load(stored bits)                                                   \
    {                                                                                              \
        uint32_t wide = f32_widen(dtype, bits);                                                    \
        float value;                                                                               \
        memcpy(&value, &wide, sizeof value);                                                       \
        return value;                                                                              \
    }                                                                                              \
    KERNEL_INLINE stored name##_store(float value)                                                 \
    {                                                                                              \
        uint32_t wide;                                                                             \
        memcpy(&wide, &value, sizeof wide);                                                        \
        wide = bits_choose(value != value, F32_INFINITY | F32_QUIET, wide);                        \
        return (stored)f32_narrow(dtype, dtype, wide);                                             \
    }

NARROW_FLOAT(COVEY_F16, half, uint16_t)
NARROW_FLOAT(COVEY_BF16, bfloat, uint16_t)
NARROW_FLOAT(COVEY_F32, single, uint32_t)

KERNEL_INLINE double double_load(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

KERNEL_INLINE uint64_t double_store(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? (uint64_t)0x7ff8 << 48 : bits;
}

/* A NaN in `total` stays, since it is neither above nor below `next`. */
#define FLOAT_REDUCTION(dtype, name, stored, running)                                              \
    KERNEL_INLINE running name##_combine(int32_t reduction, running total, running next)           \
    {                                                                                              \
        if (reduction == REDUCE_SUM || reduction == REDUCE_MEAN)                                   \
            return total + next;                                                                   \
        bool wins = reduction == REDUCE_MIN ? next < total : next > total;                         \
        return (wins | (next != next)) ? next : total;                                             \
    }                                                                                              \
    KERNEL_INLINE stored name##_reduce(const reduce_job *job, uint64_t at)                         \
    {                                                                                              \
        running total = name##_load(((const stored *)reduce_input(job, 0))[at]);                   \
        for (uint32_t rank = 1; rank < job->ranks; rank++)                                         \
            total = name##_combine(job->reduction, total,                                          \
                                   name##_load(((const stored *)reduce_input(job, rank))[at]));    \
        return name##_store(job->reduction == REDUCE_MEAN ? total / (running)job->ranks : total);  \
    }

/* NAME_combine() does not serve a mean, whose sum must not wrap. */
#define INTEGER_REDUCTION(dtype, name, stored, running)                                            \
    KERNEL_INLINE running name##_load(stored value)                                                \
    {                                                                                              \
        return value;                                                                              \
    }                                                                                              \
    KERNEL_INLINE stored name##_store(running value)                                               \
    {                                                                                              \
        return value;                                                                              \
    }                                                                                              \
    KERNEL_INLINE running name##_combine(int32_t reduction, running total, running next)           \
    {                                                                                              \
        if (reduction == REDUCE_SUM)                                                               \
            return (running)((uint64_t)total + (uint64_t)next);                                    \
        return (reduction == REDUCE_MIN ? next < total : next > total) ? next : total;             \
    }                                                                                              \
    KERNEL_INLINE stored name##_reduce(const reduce_job *job, uint64_t at)                         \
    {                                                                                              \
        running total = ((const stored *)reduce_input(job, 0))[at];                                \
        __int128 sum = total;                                                                      \
        for (uint32_t rank = 1; rank < job->ranks; rank++) {                                       \
            stored next = ((const stored *)reduce_input(job, rank))[at];                           \
            total = name##_combine(job->reduction, total, next);                                   \
            sum += next;                                                                           \
        }                                                                                          \
        return job->reduction == REDUCE_MEAN ? (stored)(sum / job->ranks) : total;                 \
    }

REDUCIBLE_FLOATS(FLOAT_REDUCTION)
REDUCIBLE_INTEGERS(INTEGER_REDUCTION) /* NOLINT(bugprone-signed-char-misuse): these are numbers */

/* Reduces element `at`, and stores it. */
KERNEL_INLINE void reduce_element(const reduce_job *job, uint64_t at)
{
#define REDUCE_CASE(dtype, name, stored, running)                                                  \
    case dtype:                                                                                    \
        ((stored *)job->to)[at] = name##_reduce(job, at);                                          \
        break;
    switch (job->dtype) {
        REDUCIBLE_TYPES(REDUCE_CASE)
    default:
        break;
    }
}

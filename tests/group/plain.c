#include "tests/group/plain.h"

#include <math.h>
#include <string.h>

typedef struct {
    int exponent_bits, fraction_bits;
} float_format;

static float_format format_of(covey_dtype dtype)
{
    return dtype == COVEY_F16    ? (float_format){5, 10}
           : dtype == COVEY_BF16 ? (float_format){8, 7}
           : dtype == COVEY_F32  ? (float_format){8, 23}
                                 : (float_format){11, 52};
}

static double float_decode(float_format format, uint64_t bits)
{
    int top = (1 << format.exponent_bits) - 1, exponent = (int)(bits >> format.fraction_bits) & top;
    uint64_t one = (uint64_t)1 << format.fraction_bits, fraction = bits & (one - 1);
    double magnitude = exponent == top
                           ? (fraction ? NAN : INFINITY)
                           : ldexp((double)(fraction + (exponent ? one : 0)),
                                   (exponent ? exponent : 1) - top / 2 - format.fraction_bits);
    return bits >> (format.exponent_bits + format.fraction_bits) ? -magnitude : magnitude;
}

/* Rounds to the nearest, and of two to the even one. A carry runs on into the exponent. */
static uint64_t float_encode(float_format format, double value)
{
    int top = (1 << format.exponent_bits) - 1;
    uint64_t infinity = (uint64_t)top << format.fraction_bits;
    if (isnan(value))
        return infinity | (uint64_t)1 << (format.fraction_bits - 1);
    uint64_t bits = isinf(value) ? infinity : 0;
    if (isfinite(value) && value != 0) {
        int exponent = ilogb(value) + top / 2 < 1 ? 1 : ilogb(value) + top / 2;
        double units = nearbyint(ldexp(fabs(value), format.fraction_bits + top / 2 - exponent));
        bits = ((uint64_t)(exponent - 1) << format.fraction_bits) + (uint64_t)units;
    }
    uint64_t sign = signbit(value) ? 1 : 0;
    return sign << (format.exponent_bits + format.fraction_bits) |
           (bits < infinity ? bits : infinity);
}

static uint64_t floats_reduce(covey_dtype dtype, covey_reduction reduction, const uint64_t *inputs,
                              size_t ranks)
{
    float_format format = format_of(dtype);
    double total = float_decode(format, inputs[0]);
    for (size_t rank = 1; rank < ranks; rank++) {
        double next = float_decode(format, inputs[rank]);
        if (reduction == COVEY_SUM || reduction == COVEY_MEAN)
            total = dtype == COVEY_F64 ? total + next : (float)total + (float)next;
        else if (isnan(next) || (reduction == COVEY_MIN ? next < total : next > total))
            total = next;
    }
    if (reduction == COVEY_MEAN)
        total = dtype == COVEY_F64 ? total / (double)ranks : (float)total / (float)ranks;
    return float_encode(format, total);
}

static uint64_t integers_reduce(covey_dtype dtype, covey_reduction reduction,
                                const uint64_t *inputs, size_t ranks)
{
    __int128 range = (__int128)1 << covey_dtype_bits(dtype), total = 0;
    for (size_t rank = 0; rank < ranks; rank++) {
        __int128 next = inputs[rank];
        if (covey_dtype_name(dtype)[0] == 'I' && next >= range / 2)
            next -= range;
        if (reduction == COVEY_SUM || reduction == COVEY_MEAN)
            total += next;
        else if (!rank || (reduction == COVEY_MIN ? next < total : next > total))
            total = next;
    }
    return (uint64_t)((reduction == COVEY_MEAN ? total / (__int128)ranks : total) & (range - 1));
}

uint64_t plain_reduce(covey_dtype dtype, covey_reduction reduction, const uint64_t *inputs,
                      size_t ranks)
{
    return strchr(covey_dtype_name(dtype), 'F') ? floats_reduce(dtype, reduction, inputs, ranks)
                                                : integers_reduce(dtype, reduction, inputs, ranks);
}

/*
 * Converts one element between floating types, for the CPU and the GPU alike, so that their digests
 * agree. Values are given as bits, and only integer arithmetic rounds them: a program that flushes
 * subnormals or changes the rounding mode gets the same results.
 *
 * The results are those of Tensor.to() in PyTorch 2.16: the nearest value, and of two the even one.
 * Where PyTorch differs from itself:
 *   - A NaN has the bits that an x86 CPU gives for a long, contiguous tensor. PyTorch's CUDA
 *     kernels, and its loop over the last few elements, make other NaNs.
 *   - What is too large for F8_E4M3 becomes 448. In PyTorch 2.11 it becomes NaN.
 *   - An F64 is rounded once. PyTorch 2.11 rounds it to F32 first, which can make a tie.
 *   - Between 1 and 1.5 times 2^-127, an F8_E8M0 is rounded down. PyTorch 2.11 rounds it up.
 */
#pragma once

#include "rdma/gpu/kernels.h"

#include <covey/layout.h>
#include <string.h>

#define F32_SIGN 0x80000000U
#define F32_INFINITY 0x7f800000U
#define F32_QUIET 0x00400000U
#define F32_FRACTION 0x007fffffU

/* A mask in place of a branch, so that compilers vectorise the loops around these functions. */
KERNEL_INLINE uint32_t bits_choose(bool condition, uint32_t yes, uint32_t no)
{
    uint32_t mask = 0U - (uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

/* The F32 for the magnitude of a narrower type that has so many bits of fraction. It is exact. */
KERNEL_INLINE uint32_t magnitude_widen(uint32_t magnitude, uint32_t fraction_bits, uint32_t bias)
{
    /* A subnormal is an integer times a power of two. */
    float integer = (float)(int32_t)magnitude;
    uint32_t subnormal;
    memcpy(&subnormal, &integer, sizeof subnormal);
    subnormal = bits_choose(magnitude, subnormal - ((bias - 1 + fraction_bits) << 23), 0);
    uint32_t normal = (magnitude << (23 - fraction_bits)) + ((127 - bias) << 23);
    return bits_choose(magnitude >> fraction_bits, normal, subnormal);
}

/* The other way. What is too large comes out above the narrower type's largest magnitude. */
KERNEL_INLINE uint32_t magnitude_narrow(uint32_t magnitude, uint32_t fraction_bits, uint32_t bias)
{
    int32_t below_normal = (int32_t)(128 - bias) - (int32_t)(magnitude >> 23);
    bool is_subnormal = below_normal > 0;
    uint32_t value = bits_choose(is_subnormal, (magnitude & F32_FRACTION) | (F32_FRACTION + 1),
                                 magnitude - ((127 - bias) << 23));
    uint32_t dropped = 23 - fraction_bits + bits_choose(is_subnormal, (uint32_t)below_normal, 0);
    dropped = dropped < 31 ? dropped : 31;
    return (value + (0x7fffffffU >> (32 - dropped)) + (value >> dropped & 1)) >> dropped;
}

KERNEL_INLINE uint32_t f16_widen(uint32_t bits)
{
    uint32_t magnitude = bits & 0x7fff;
    uint32_t special =
        F32_INFINITY | magnitude << 13 | bits_choose(magnitude > 0x7c00, F32_QUIET, 0);
    return (bits & 0x8000) << 16 |
           bits_choose(magnitude >= 0x7c00, special, magnitude_widen(magnitude, 10, 15));
}

/* The types whose names end in FNUZ have no infinity, and their NaN is where -0 would be. */
KERNEL_INLINE uint32_t fnuz_widen(uint32_t bits, uint32_t fraction_bits, uint32_t bias)
{
    uint32_t number = (bits & 0x80) << 24 | magnitude_widen(bits & 0x7f, fraction_bits, bias);
    return bits_choose(bits == 0x80, F32_INFINITY + 1, number);
}

KERNEL_INLINE uint32_t fnuz_narrow(uint32_t f32, uint32_t fraction_bits, uint32_t bias)
{
    uint32_t rounded = magnitude_narrow(f32 & ~F32_SIGN, fraction_bits, bias);
    return bits_choose(rounded > 0x7f, 0x80, bits_choose(rounded, rounded | (f32 >> 24 & 0x80), 0));
}

/*
 * Gives an F32. If that is to be narrowed further, it is rounded "to odd": cut off, with its last
 * bit set if anything was lost. The second rounding then gives what a single one would.
 */
KERNEL_INLINE uint32_t f64_narrow(covey_dtype to, uint64_t bits)
{
    uint32_t sign = (uint32_t)(bits >> 32) & F32_SIGN;
    uint64_t magnitude = bits << 1 >> 1, fraction = bits << 12 >> 12;
    if (magnitude > (uint64_t)0x7ff << 52)
        return sign | F32_INFINITY | F32_QUIET | (uint32_t)(fraction >> 29);
    int below_normal = 1023 - 126 - (int)(magnitude >> 52);
    uint64_t value = below_normal > 0 ? fraction | (uint64_t)1 << 52
                                      : magnitude - ((uint64_t)(1023 - 127) << 52);
    int dropped = below_normal > 34 ? 63 : 29 + (below_normal > 0 ? below_normal : 0);
    uint64_t rounded = (value + (UINT64_MAX >> (65 - dropped)) + (value >> dropped & 1)) >> dropped;
    if (to != COVEY_F32)
        rounded = magnitude ? value >> dropped | (value << (64 - dropped) != 0) : 0;
    return sign | (rounded < F32_INFINITY ? (uint32_t)rounded : F32_INFINITY);
}

KERNEL_INLINE uint64_t f64_widen(uint32_t f32)
{
    uint64_t sign = (uint64_t)(f32 & F32_SIGN) << 32, magnitude = f32 & ~F32_SIGN, subnormal;
    if (magnitude >= F32_INFINITY)
        return sign | (uint64_t)0x7ff << 52 |
               (magnitude | (magnitude > F32_INFINITY ? F32_QUIET : 0)) << 29;
    if (magnitude > F32_FRACTION)
        return sign | ((magnitude << 29) + ((uint64_t)(1023 - 127) << 52));
    double scaled = (double)(int32_t)magnitude * 0x1p-149;
    memcpy(&subnormal, &scaled, sizeof subnormal);
    return sign | subnormal;
}

/* From F32 or a narrower type. */
KERNEL_INLINE uint32_t f32_widen(covey_dtype from, uint32_t bits)
{
    switch (from) {
    case COVEY_BF16:
        return bits << 16;
    case COVEY_F16:
        return f16_widen(bits);
    case COVEY_F8_E5M2:
        return f16_widen(bits << 8);
    case COVEY_F8_E4M3:
        return (bits & 0x80) << 24 |
               bits_choose((bits & 0x7f) == 0x7f, 0x7ff00000, magnitude_widen(bits & 0x7f, 3, 7));
    case COVEY_F8_E4M3FNUZ:
        return fnuz_widen(bits, 3, 8);
    case COVEY_F8_E5M2FNUZ:
        return fnuz_widen(bits, 2, 16);
    case COVEY_F8_E8M0:
        return bits << 23 | bits_choose(bits == 0, 1U << 22, bits == 0xff);
    default:
        return bits;
    }
}

/* To F32 or a narrower type, for a value that was of type `from`. */
KERNEL_INLINE uint32_t f32_narrow(covey_dtype from, covey_dtype to, uint32_t f32)
{
    uint32_t magnitude = f32 & ~F32_SIGN, exponent = magnitude >> 23, rounded;
    bool is_nan = (int32_t)magnitude > (int32_t)F32_INFINITY;
    switch (to) {
    case COVEY_BF16:
        return bits_choose(is_nan, from == COVEY_F32 || from == COVEY_F64 ? 0xffff : 0x7fc0,
                           (f32 + 0x7fff + (f32 >> 16 & 1)) >> 16);
    case COVEY_F16:
        rounded = magnitude_narrow(magnitude, 10, 15);
        return (f32 >> 16 & 0x8000) | bits_choose(is_nan, 0x7e00 | (magnitude >> 13 & 0x3ff),
                                                  rounded < 0x7c00 ? rounded : 0x7c00);
    case COVEY_F8_E5M2:
        rounded = magnitude_narrow(magnitude, 2, 15);
        return (f32 >> 24 & 0x80) | bits_choose(is_nan, 0x7f, rounded < 0x7c ? rounded : 0x7c);
    case COVEY_F8_E4M3:
        rounded = magnitude_narrow(magnitude, 3, 7);
        return (f32 >> 24 & 0x80) | bits_choose(is_nan, 0x7f, rounded < 0x7e ? rounded : 0x7e);
    case COVEY_F8_E4M3FNUZ:
        return fnuz_narrow(f32, 3, 8);
    case COVEY_F8_E5M2FNUZ:
        return fnuz_narrow(f32, 2, 16);
    case COVEY_F8_E8M0: /* only an exponent: 0 stands for 2^-127, and ties round up */
        rounded = bits_choose(exponent, (magnitude + (1U << 22)) >> 23, magnitude >= 3U << 21);
        return rounded < 0xff ? rounded : 0xff;
    default:
        return f32;
    }
}

/* The types differ. */
KERNEL_INLINE uint64_t cast_element(covey_dtype from, covey_dtype to, uint64_t bits)
{
    uint32_t f32 = from == COVEY_F64 ? f64_narrow(to, bits) : f32_widen(from, (uint32_t)bits);
    return to == COVEY_F64 ? f64_widen(f32) : f32_narrow(from, to, f32);
}

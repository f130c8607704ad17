/*
 * Elements go through F32 in groups. The loops over a group have a constant length and constant
 * types, which lets the compiler vectorise them: once for any CPU, and on x86 once more for AVX2.
 */
#include "rdma/tensors/cast.h"

#include "base/status.h"
#include "rdma/gpu/cast_element.h"

#define GROUP 128

/* How far ahead the source is prefetched: a run is usually followed by more of its tensor. */
#define LEAD_BYTES 8192

/* TYPE(dtype, an integer of its size), for the types that are narrower than F32. */
#define NARROW_TYPES(TYPE)                                                                         \
    TYPE(COVEY_F16, uint16_t)                                                                      \
    TYPE(COVEY_BF16, uint16_t)                                                                     \
    TYPE(COVEY_F8_E4M3, uint8_t)                                                                   \
    TYPE(COVEY_F8_E5M2, uint8_t)                                                                   \
    TYPE(COVEY_F8_E8M0, uint8_t)                                                                   \
    TYPE(COVEY_F8_E4M3FNUZ, uint8_t)                                                               \
    TYPE(COVEY_F8_E5M2FNUZ, uint8_t)

/* The size of an element, or 0 if the type is not one of those that convert. */
static size_t castable_bytes(covey_dtype dtype)
{
#define SIZE(type, integer) [type] = sizeof(integer),
    static const uint8_t sizes[] = {[COVEY_F64] = 8, [COVEY_F32] = 4, NARROW_TYPES(SIZE)};
    return (size_t)dtype < sizeof sizes ? sizes[dtype] : 0;
}

bool dtype_is_castable(covey_dtype dtype)
{
    return castable_bytes(dtype);
}

#define GROUP_CONVERT(from_integer, to_integer, expression)                                        \
    for (size_t i = 0; i < GROUP; i++) {                                                           \
        from_integer bits;                                                                         \
        memcpy(&bits, from + i * sizeof bits, sizeof bits);                                        \
        to_integer converted = (to_integer)(expression);                                           \
        memcpy(to + i * sizeof converted, &converted, sizeof converted);                           \
    }

static ALWAYS_INLINE void group_to_f32(covey_dtype to_dtype, uint8_t *restrict to,
                                       covey_dtype from_dtype, const uint8_t *restrict from)
{
#define WIDEN(type, integer)                                                                       \
    case type:                                                                                     \
        GROUP_CONVERT(integer, uint32_t, f32_widen(type, bits))                                    \
        break;
    switch (from_dtype) {
        NARROW_TYPES(WIDEN)
    default:
        GROUP_CONVERT(uint64_t, uint32_t, f64_narrow(to_dtype, bits))
    }
}

static ALWAYS_INLINE void group_from_f32(covey_dtype to_dtype, uint8_t *restrict to,
                                         covey_dtype from_dtype, const uint8_t *restrict from)
{
#define NARROW(type, integer)                                                                      \
    case type:                                                                                     \
        GROUP_CONVERT(uint32_t, integer, f32_narrow(from_dtype, type, bits))                       \
        break;
    switch (to_dtype) {
        NARROW_TYPES(NARROW)
    default:
        GROUP_CONVERT(uint32_t, uint64_t, f64_widen(bits))
    }
}

/* One half of a conversion between the two types. */
typedef void group_cast(covey_dtype to_dtype, uint8_t *restrict to, covey_dtype from_dtype,
                        const uint8_t *restrict from);

typedef struct {
    group_cast *to_f32, *from_f32;
} group_casts;

#ifdef __x86_64__
#include <immintrin.h>

/* Eight F32 as BF16, with their signs extended. The compiler's own version is half as fast. */
__attribute__((target("avx2"))) static inline __m256i bf16_round(const uint8_t *from)
{
    __m256 values = _mm256_loadu_ps((const float *)from);
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    __m256i nans = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    return _mm256_srai_epi32(_mm256_or_si256(rounded, nans), 16);
}

__attribute__((target("avx2,f16c"))) static void group_to_f32_avx2(covey_dtype to_dtype,
                                                                   uint8_t *restrict to,
                                                                   covey_dtype from_dtype,
                                                                   const uint8_t *restrict from)
{
    if (from_dtype != COVEY_F16) {
        group_to_f32(to_dtype, to, from_dtype, from);
        return;
    }
    for (size_t i = 0; i < GROUP; i += 8)
        _mm256_storeu_ps((float *)(to + 4 * i),
                         _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + 2 * i))));
}

__attribute__((target("avx2,f16c"))) static void group_from_f32_avx2(covey_dtype to_dtype,
                                                                     uint8_t *restrict to,
                                                                     covey_dtype from_dtype,
                                                                     const uint8_t *restrict from)
{
    if (to_dtype == COVEY_BF16 && from_dtype == COVEY_F32) {
        for (size_t i = 0; i < GROUP; i += 16) {
            __m256i halves =
                _mm256_packs_epi32(bf16_round(from + 4 * i), bf16_round(from + 4 * i + 32));
            _mm256_storeu_si256((__m256i *)(to + 2 * i), _mm256_permute4x64_epi64(halves, 0xd8));
        }
        return;
    }
    if (to_dtype != COVEY_F16) {
        group_from_f32(to_dtype, to, from_dtype, from);
        return;
    }
    for (size_t i = 0; i < GROUP; i += 8) {
        __m256 values = _mm256_loadu_ps((const float *)(from + 4 * i));
        _mm_storeu_si128((__m128i *)(to + 2 * i),
                         _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
}
#endif

static group_casts casts_for_this_cpu(void)
{
#ifdef __x86_64__
    /* Every CPU with AVX2 has F16C, which older compilers cannot ask for. */
    if (__builtin_cpu_supports("avx2"))
        return (group_casts){group_to_f32_avx2, group_from_f32_avx2};
#endif
    return (group_casts){group_to_f32, group_from_f32};
}

void elements_cast(covey_dtype to_dtype, uint8_t *to, covey_dtype from_dtype, const uint8_t *from,
                   size_t count)
{
    group_casts casts = casts_for_this_cpu();
    size_t to_size = castable_bytes(to_dtype), from_size = castable_bytes(from_dtype);
    _Alignas(64) uint8_t between[GROUP * sizeof(uint32_t)];
    for (; count >= GROUP; count -= GROUP, to += GROUP * to_size, from += GROUP * from_size) {
        for (size_t at = 0; at < GROUP * from_size; at += 64)
            __builtin_prefetch(from + LEAD_BYTES + at);
        if (from_dtype != COVEY_F32)
            casts.to_f32(to_dtype, to_dtype == COVEY_F32 ? to : between, from_dtype, from);
        if (to_dtype != COVEY_F32)
            casts.from_f32(to_dtype, to, from_dtype, from_dtype == COVEY_F32 ? from : between);
    }
    if (!count)
        return;
    uint8_t padded[GROUP * sizeof(uint64_t)], converted[GROUP * sizeof(uint64_t)];
    memcpy(padded, from, count * from_size);
    memset(padded + count * from_size, 0, (GROUP - count) * from_size);
    elements_cast(to_dtype, converted, from_dtype, padded, GROUP);
    memcpy(to, converted, count * to_size);
}

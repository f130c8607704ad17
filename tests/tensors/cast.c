#include "rdma/gpu/cast_element.h"
#include "tests/tensors/sweep_case.h"

#include <math.h>

TestSuite(cast, .init = device_choose);

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static uint32_t narrowed(covey_dtype to, float value)
{
    return (uint32_t)cast_element(COVEY_F32, to, bits_of(value));
}

static uint64_t narrowed_f64(covey_dtype to, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return cast_element(COVEY_F64, to, bits);
}

/* Each value and each tie, by the definition of the type. */
Test(cast, is_exact_when_it_widens_and_rounds_to_the_nearest_even_when_it_narrows)
{
    static const struct {
        covey_dtype dtype;
        int fraction_bits, bias;
        uint32_t largest, minus_zero;
    } types[] = {{COVEY_BF16, 7, 127, 0x7f7f, 0x8000}, {COVEY_F16, 10, 15, 0x7bff, 0x8000},
                 {COVEY_F8_E4M3, 3, 7, 0x7e, 0x80},    {COVEY_F8_E5M2, 2, 15, 0x7b, 0x80},
                 {COVEY_F8_E4M3FNUZ, 3, 8, 0x7f, 0},   {COVEY_F8_E5M2FNUZ, 2, 16, 0x7f, 0}};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        covey_dtype dtype = types[i].dtype;
        uint32_t sign = 1U << (covey_dtype_bits(dtype) - 1), one = 1U << types[i].fraction_bits;
        double below = 0;
        assert_true(narrowed(dtype, 0) == 0 && narrowed(dtype, -0.0F) == types[i].minus_zero);
        for (uint32_t bits = 1; bits <= types[i].largest; bits++) {
            double value = ldexp(bits < one ? 2 * bits : one + bits % one,
                                 (int)(bits / one) - types[i].bias - types[i].fraction_bits);
            float tie = (float)((below + value) / 2);
            assert_true(cast_element(dtype, COVEY_F32, bits) == bits_of((float)value));
            assert_true(cast_element(dtype, COVEY_F32, sign | bits) == bits_of((float)-value));
            assert_true(narrowed(dtype, (float)-value) == (sign | bits));
            assert_true(narrowed(dtype, tie) == bits - bits % 2);
            assert_true(narrowed(dtype, nextafterf(tie, INFINITY)) == bits);
            assert_true(narrowed(dtype, nextafterf(tie, 0)) == bits - 1);
            assert_true(narrowed_f64(dtype, tie) == bits - bits % 2);
            assert_true(narrowed_f64(dtype, nextafter(tie, INFINITY)) == bits);
            assert_true(narrowed_f64(dtype, nextafter(tie, 0)) == bits - 1);
            below = value;
        }
    }
}

Test(cast, between_f64_and_f32_is_the_processors)
{
    test_random random = random_start();
    for (int i = 0; i < 1000000; i++) {
        /* An exponent around F32's range, and a fraction that is often a tie. */
        uint64_t bits = random_next(&random) >> i % 53 << i % 53 & 0x800fffffffffffff;
        bits |= (1023 - 200 + random_below(&random, 340)) << 52;
        double wide;
        memcpy(&wide, &bits, sizeof wide);
        float narrow = (float)wide;
        assert_true(cast_element(COVEY_F64, COVEY_F32, bits) == bits_of(narrow));
        wide = narrow;
        memcpy(&bits, &wide, sizeof bits);
        assert_true(cast_element(COVEY_F32, COVEY_F64, bits_of(narrow)) == bits);
    }
}

/* As PyTorch 2.16 gives them on x86, for a tensor that is full of the value. */
Test(cast, of_nans_infinities_and_overflows_is_pytorchs)
{
    static const struct {
        covey_dtype from;
        uint64_t bits, results[CASTABLE_COUNT]; /* in the order of castable_dtypes */
    } cases[] = {
        {COVEY_F32,
         0x7f800000,
         {0x7f80, 0x7f800000, 0x7c00, 0x7ff0000000000000, 0x7e, 0x7c, 0xff, 0x80, 0x80}},
        {COVEY_F32,
         0xff800000,
         {0xff80, 0xff800000, 0xfc00, 0xfff0000000000000, 0xfe, 0xfc, 0xff, 0x80, 0x80}},
        {COVEY_F32,
         0x7fc00000,
         {0xffff, 0x7fc00000, 0x7e00, 0x7ff8000000000000, 0x7f, 0x7f, 0xff, 0x80, 0x80}},
        {COVEY_F32,
         0xff812345,
         {0xffff, 0xff812345, 0xfe09, 0xfff82468a0000000, 0xff, 0xff, 0xff, 0x80, 0x80}},
        {COVEY_F32,
         0x7f7fffff,
         {0x7f80, 0x7f7fffff, 0x7c00, 0x47efffffe0000000, 0x7e, 0x7c, 0xff, 0x80, 0x80}},
        {COVEY_F32,
         0x43e88000,
         {0x43e8, 0x43e88000, 0x5f44, 0x407d100000000000, 0x7e, 0x5f, 0x88, 0x80, 0x63}},
        {COVEY_F32, 0x600000, {0x60, 0x600000, 0x0, 0x3808000000000000, 0x0, 0x0, 0x1, 0x0, 0x0}},
        {COVEY_F32,
         0x40400000,
         {0x4040, 0x40400000, 0x4200, 0x4008000000000000, 0x44, 0x42, 0x81, 0x4c, 0x46}},
        {COVEY_F64,
         0xfff4000020000001,
         {0xffff, 0xffe00001, 0xff00, 0xfff4000020000001, 0xff, 0xff, 0xff, 0x80, 0x80}},
        {COVEY_F64,
         0x3ff0100000000001,
         {0x3f81, 0x3f808000, 0x3c04, 0x3ff0100000000001, 0x38, 0x3c, 0x7f, 0x40, 0x40}},
        {COVEY_BF16,
         0xff81,
         {0xff81, 0xff810000, 0xfe08, 0xfff8200000000000, 0xff, 0xff, 0xff, 0x80, 0x80}},
        {COVEY_F16,
         0x7d01,
         {0x7fc0, 0x7fe02000, 0x7d01, 0x7ffc040000000000, 0x7f, 0x7f, 0xff, 0x80, 0x80}},
        {COVEY_F8_E4M3,
         0xff,
         {0x7fc0, 0xfff00000, 0xff80, 0xfffe000000000000, 0xff, 0xff, 0xff, 0x80, 0x80}},
        {COVEY_F8_E5M2,
         0x7d,
         {0x7fc0, 0x7fe00000, 0x7f00, 0x7ffc000000000000, 0x7f, 0x7d, 0xff, 0x80, 0x80}},
        {COVEY_F8_E8M0, 0x0, {0x40, 0x400000, 0x0, 0x3800000000000000, 0x0, 0x0, 0x0, 0x0, 0x0}},
        {COVEY_F8_E8M0,
         0xff,
         {0x7fc0, 0x7f800001, 0x7e00, 0x7ff8000020000000, 0x7f, 0x7f, 0xff, 0x80, 0x80}},
        {COVEY_F8_E4M3FNUZ,
         0x80,
         {0x7fc0, 0x7f800001, 0x7e00, 0x7ff8000020000000, 0x7f, 0x7f, 0xff, 0x80, 0x80}},
        {COVEY_F8_E5M2FNUZ,
         0x80,
         {0x7fc0, 0x7f800001, 0x7e00, 0x7ff8000020000000, 0x7f, 0x7f, 0xff, 0x80, 0x80}},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        for (size_t to = 0; to < CASTABLE_COUNT; to++)
            if (castable_dtypes[to] != cases[i].from)
                cr_expect_eq(cast_element(cases[i].from, castable_dtypes[to], cases[i].bits),
                             cases[i].results[to], "case %zu, to %s", i,
                             covey_dtype_name(castable_dtypes[to]));
}

/* Every value of up to 16 bits. Wider types get every top 16 bits, over ties and their neighbours.
 */
static held_block all_values(test_random *random, covey_dtype dtype)
{
    static const uint16_t below[] = {0, 1, 0x0fff, 0x1000, 0x3000, 0x7fff, 0x8000, 0x8001};
    size_t size = covey_dtype_bits(dtype) / 8, count = size <= 2 ? 1U << 8 * size : 8U << 16;
    held_block held = held_flat(random, tested_device, dtype, count);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t bits = size <= 2 ? i : (i / 8 << 16 | below[i % 8]) << (8 * size - 32);
        memcpy(held.expected + i * size, &bits, size);
    }
    held_store(&held);
    return held;
}

Test(cast, by_a_sweep_gives_the_same_bits_for_every_value)
{
    test_random random = random_start();
    for (size_t source = 0; source < CASTABLE_COUNT; source++) {
        held_block from = all_values(&random, castable_dtypes[source]);
        for (size_t target = 0; target < 2 * CASTABLE_COUNT; target++) {
            covey_block block = from.block;
            block.layout.dtype = castable_dtypes[target / 2];
            held_block to = held_make(&random, tested_device, block, target % 2 * 8);
            sweep_item item = item_between(&from, &to);
            uint64_t digest;
            assert_ok(sweep_once(&item, &digest));
            uint64_t expected = item_imitate(&item, &from, &to);
            held_check(&to);
            cr_assert_eq(digest, expected);
            held_free(&to);
        }
        held_free(&from);
    }
}

Test(cast, is_only_between_floating_types_of_whole_bytes)
{
    size_t pairs = 0;
    for (covey_dtype from = 0; covey_dtype_name(from); from++) {
        cr_assert(dtypes_convert(from, from));
        for (covey_dtype to = 0; to < from; to++)
            pairs += dtypes_convert(from, to) + dtypes_convert(to, from);
    }
    cr_assert_eq(pairs, CASTABLE_COUNT * (CASTABLE_COUNT - 1));
}

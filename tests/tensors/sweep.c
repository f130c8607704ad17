#include "rdma/tensors/digest.h"
#include "tests/tensors/sweep_case.h"

#include <covey/cuda.h>
#include <stdlib.h>
#include <string.h>

TestSuite(sweep, .init = device_choose);

static uint64_t digest_of(sweep_item item)
{
    uint64_t digest;
    assert_ok(sweep_once(&item, &digest));
    return digest;
}

static covey_dtype castable_random(test_random *random)
{
    return castable_dtypes[random_below(random, random_below(random, 3) ? 3 : CASTABLE_COUNT)];
}

Test(sweep, converts_stores_and_digests_any_boxes_on_any_devices_run_after_run)
{
    enum {
        ITEMS = 20
    };
    test_random random = random_start();
    for (int round = 0; round < 25; round++) {
        held_block from[ITEMS], to[ITEMS];
        sweep_item items[ITEMS];
        for (size_t i = 0; i < ITEMS; i++) {
            box area;
            covey_device device = i % 7 == 3 ? COVEY_HOST : tested_device;
            covey_block tensor = tensor_random(&random, &area);
            tensor.layout.dtype = castable_random(&random);
            from[i] = held_around(&random, device, tensor, &area, true);
            tensor.layout.dtype = castable_random(&random);
            to[i] = held_around(&random, device, tensor, &area, false);
            items[i] = item_between(&from[i], &to[i]);
            items[i].area = area;
            items[i].to = i % 5 ? items[i].to : NULL;
            items[i].records = items[i].to && round % 2 && i % 2;
        }
        sweep *pass = sweep_of(items, ITEMS);
        for (size_t i = 0; i < ITEMS; i++) {
            random_fill(&random, from[i].expected, from[i].bytes);
            held_store(&from[i]);
        }
        assert_ok(sweep_run(pass, true));
        for (size_t i = 0; i < ITEMS; i++) {
            cr_assert_eq(sweep_digests(pass)[i],
                         item_imitate(&items[i], &from[i], items[i].to ? &to[i] : NULL),
                         "round %d, item %zu", round, i);
            held_check(&from[i]);
            held_check(&to[i]);
            held_free(&from[i]);
            held_free(&to[i]);
        }
        sweep_destroy(pass);
    }
}

Test(sweep, moves_enough_for_threads_and_for_stores_past_the_cache)
{
    test_random random = random_start();
    covey_block rows = {.name = "w", .layout = {COVEY_BF16, 2, {1500, 6000}}}, columns = rows;
    assert_ok(covey_block_shard(&columns, 1, 1, 2));
    held_block from = held_make(&random, tested_device, rows, 0);
    held_block to[] = {held_make(&random, tested_device, rows, 16),
                       held_make(&random, tested_device, columns, 0),
                       held_make(&random, tested_device, columns, 2)};
    sweep_item items[3];
    for (size_t i = 0; i < 3; i++) {
        items[i] = item_between(&from, &to[i]);
        items[i].area = block_box(&to[i].block);
    }
    sweep *pass = sweep_of(items, 3);
    for (size_t i = 0; i < 3; i++) {
        cr_assert_eq(sweep_digests(pass)[i], item_imitate(&items[i], &from, &to[i]));
        held_check(&to[i]);
        held_free(&to[i]);
    }
    sweep_destroy(pass);
    held_free(&from);
}

Test(sweep, takes_no_items_or_tens_of_thousands)
{
    enum {
        ITEMS = 37000
    };
    sweep_destroy(sweep_of(NULL, 0));
    test_random random = random_start();
    held_block from = held_flat(&random, tested_device, COVEY_F32, ITEMS * 3);
    held_block to = held_flat(&random, tested_device, COVEY_BF16, ITEMS * 3);
    sweep_item *items = calloc(ITEMS, sizeof *items);
    for (int64_t i = 0; i < ITEMS; i++) {
        items[i] = item_between(&from, &to);
        items[i].area = (box){{3 * i}, {3}};
    }
    sweep *pass = sweep_of(items, ITEMS);
    for (size_t i = 0; i < ITEMS; i++)
        assert_true(sweep_digests(pass)[i] == item_imitate(&items[i], &from, &to));
    held_check(&to);
    sweep_destroy(pass);
    free(items);
    held_free(&from);
    held_free(&to);
}

Test(sweep, moves_types_smaller_than_a_byte_in_whole_bytes_only)
{
    test_random random = random_start();
    for (covey_dtype dtype = COVEY_F6_E2M3; dtype <= COVEY_F4; dtype++) {
        size_t bits = covey_dtype_bits(dtype);
        covey_block whole = {.name = "w", .layout = {dtype, 2, {900, 80}}}, half = whole;
        assert_ok(covey_block_shard(&half, 1, 1, 2));
        held_block from = held_make(&random, tested_device, whole, 0);
        held_block to = held_make(&random, tested_device, half, 0);
        sweep_item item = item_between(&from, &to);
        item.area = block_box(&to.block);
        uint64_t digest = 0;
        for (size_t row = 0, bytes = 40 * bits / 8; row < 900; row++) {
            memcpy(to.expected + row * bytes, from.expected + (2 * row + 1) * bytes, bytes);
            digest += bytes_digest(to.expected + row * bytes, bytes, (2 * row + 1) * bytes);
        }
        cr_assert_eq(digest_of(item), digest);
        held_check(&to);
        item.area.shape[1]--;
        assert_fails(sweep_once(&item, &digest), COVEY_INVALID, "inside a byte");
        held_free(&from);
        held_free(&to);
    }
}

Test(sweep, follows_the_default_stream_when_asked)
{
    test_random random = random_start();
    held_block from = held_flat(&random, tested_device, COVEY_U8, 1 << 22);
    held_block later = held_flat(&random, tested_device, COVEY_U8, 1 << 22);
    sweep_item item = item_between(&from, NULL);
    sweep *pass = sweep_of(&item, 1);
    if (tested_device == COVEY_HOST)
        memcpy(from.memory, later.memory, from.bytes);
    else
        assert_ok(covey_cuda_stream_copy(tested_device, COVEY_CUDA_STREAM_LEGACY, from.memory,
                                         later.memory, from.bytes));
    assert_ok(sweep_run(pass, true));
    cr_assert_eq(*sweep_digests(pass), bytes_digest(later.expected, 1 << 22, 0));
    sweep_destroy(pass);
    held_free(&from);
    held_free(&later);
}

Test(sweep, refuses_items_that_do_not_fit)
{
    test_random random = random_start();
    held_block floats = held_flat(&random, tested_device, COVEY_F32, 10);
    held_block integers = held_flat(&random, tested_device, COVEY_I32, 10);
    held_block longer = held_flat(&random, tested_device, COVEY_F32, 11);
    sweep *pass;
    assert_ok(sweep_create(&pass));
    sweep_item item = item_between(&floats, &integers);
    assert_fails(sweep_add(pass, &item), COVEY_INVALID, "F32 cannot be converted to I32");
    item.dtype = COVEY_F16;
    assert_fails(sweep_add(pass, &item), COVEY_INVALID, "lacks a target of F16");
    item = item_between(&floats, &longer);
    assert_fails(sweep_add(pass, &item), COVEY_INVALID, "different shapes");
    item = item_between(&floats, NULL);
    static const box outside[] = {{{1}, {10}}, {{-1}, {2}}, {{0}, {0}}, {{INT64_MAX}, {INT64_MAX}}};
    for (size_t i = 0; i < sizeof outside / sizeof *outside; i++) {
        item.area = outside[i];
        assert_fails(sweep_add(pass, &item), COVEY_OUT_OF_BOUNDS, "outside a block");
    }
    item = item_between(&floats, NULL);
    assert_ok(sweep_add(pass, &item));
    assert_ok(sweep_run(pass, false));
    cr_assert_eq(*sweep_digests(pass), item_imitate(&item, &floats, NULL));
    assert_fails(sweep_add(pass, &item), COVEY_INVALID, "once it has run");
    sweep_destroy(pass);
    held_free(&floats);
    held_free(&integers);
    held_free(&longer);
}

TestSuite(digest, .init = device_choose);

Test(digest, of_a_box_is_the_sum_of_its_parts)
{
    test_random random = random_start();
    for (int round = 0; round < 60; round++) {
        box area, parts[2 * COVEY_MAX_DIMS];
        covey_block tensor = tensor_random(&random, &area);
        tensor.layout.dtype = castable_random(&random);
        held_block from = held_around(&random, tested_device, tensor, &area, true);
        sweep_item whole = item_between(&from, NULL), part;
        whole.dtype = castable_random(&random);
        part = whole;
        part.area = area;
        uint64_t sum = digest_of(part);
        for (size_t i = box_remainder(whole.area, &area, tensor.layout.dims, parts); i-- > 0;) {
            part.area = parts[i];
            sum += digest_of(part);
        }
        cr_assert_eq(sum, digest_of(whole), "round %d", round);
        held_free(&from);
    }
}

Test(digest, notices_any_bit_and_the_changes_that_sums_are_prone_to_miss)
{
    static uint64_t values[2048];
    random_fill(&(test_random){1}, values, sizeof values);
    uint64_t digest = bytes_digest(values, sizeof values, 0);
#define ASSERT_NOTICED(what) cr_assert_neq(bytes_digest(values, sizeof values, 0), digest, what, i)
    for (size_t i = 1; i < 2048; i++) {
        uint64_t first = values[0], other = values[i];
        values[i] ^= (uint64_t)1 << i % 64;
        ASSERT_NOTICED("one bit of value %zu");
        values[0] = other, values[i] = first;
        ASSERT_NOTICED("a swap with value %zu");
        values[0] = first ^ (uint64_t)1 << 63, values[i] = other ^ (uint64_t)1 << 63;
        ASSERT_NOTICED("the signs of two values, with %zu");
        values[0] = first, values[i] = other;
    }
    /* Moved among zeros, and with rows swapped, by distances that include whole pages. */
    for (size_t i = 1; i <= 1024; i++) {
        cr_assert_neq(bytes_digest(values, sizeof values, 8 * i), digest, "a shift by %zu", i);
        cr_assert_neq(bytes_digest(values, 8 * i, 8 * i) + bytes_digest(values + i, 8 * i, 0),
                      bytes_digest(values, 16 * i, 0), "rows of %zu", i);
    }
}

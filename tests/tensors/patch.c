#include "rdma/tensors/patch.h"

#include "rdma/tensors/set.h"
#include "tests/tensors/fixture.h"
#include "tests/tensors/sweep_case.h"

#include <stdlib.h>
#include <string.h>

static void start(void)
{
    device_choose();
    transport_start();
}

TestSuite(patch, .init = start, .fini = transport_stop);

typedef struct {
    uint8_t *bytes;
    uint64_t length;
} patch;

/* Of all the items, for a set of one block. */
static patch patch_of(const sweep *pass, size_t items)
{
    cr_assert(patch_recorded(pass));
    uint64_t room = 0;
    for (size_t i = 0; i < items; i++)
        room += patch_section_bound(pass, i);
    patch made = {malloc(room + 1), 0};
    for (size_t i = 0; i < items; i++) {
        uint64_t length = patch_section_write(pass, i, 0, made.bytes + made.length);
        assert_true(patch_section_bound(pass, i) == (length ? length + 4 : 0));
        made.length += length;
    }
    return made;
}

static covey_status apply_to(const held_block *held, const uint8_t *bytes, uint64_t length)
{
    covey_tensors *set = set_of(&held->block, 1);
    covey_status status = patch_apply(set, bytes, length);
    covey_tensors_release(set);
    return status;
}

/* A publisher's values, its copy of the last version, and a subscriber's, all equal at first. */
typedef struct {
    held_block fresh, last, received;
    sweep_item item;
} delta;

static void delta_start(delta *self, const box *area)
{
    self->item = item_between(&self->fresh, &self->last);
    self->item.area = area ? *area : self->item.area;
    self->item.records = true;
    (void)item_imitate(&self->item, &self->fresh, &self->last);
    (void)item_imitate(&self->item, &self->fresh, &self->received);
    held_store(&self->last);
    held_store(&self->received);
}

static void delta_start_flat(delta *self, test_random *random, covey_dtype dtype, size_t count)
{
    *self = (delta){.fresh = held_flat(random, tested_device, dtype, count),
                    held_flat(random, tested_device, dtype, count),
                    held_flat(random, tested_device, dtype, count)};
    delta_start(self, NULL);
}

/* Carries the changes of `fresh.expected` over, by a sweep of `count` items. */
static patch delta_step(delta *self, const sweep_item *items, size_t count)
{
    held_store(&self->fresh);
    sweep *pass = sweep_of(items, count);
    patch made = patch_of(pass, count);
    assert_ok(sweep_run(pass, false));
    cr_assert(patch_recorded(pass) && !patch_section_bound(pass, 0), "nothing changed since");
    sweep_destroy(pass);
    (void)item_imitate(&self->item, &self->fresh, &self->last);
    (void)item_imitate(&self->item, &self->fresh, &self->received);
    held_check(&self->last);
    for (int again = 0; again < 2; again++) {
        assert_ok(apply_to(&self->received, made.bytes, made.length));
        held_check(&self->received);
    }
    return made;
}

static void delta_free(delta *self)
{
    held_free(&self->fresh);
    held_free(&self->last);
    held_free(&self->received);
}

/* Changes about one byte in `rarity`, of only the first few if they are dense: the log is small. */
static void change_bytes(test_random *random, held_block *held, const box *area, uint64_t rarity)
{
    uint64_t size = covey_dtype_bits(held->block.layout.dtype) / 8;
    uint64_t bytes = box_elements(area, held->block.layout.dims) * size;
    for (uint64_t at = random_below(random, rarity); at < bytes && (at < 8000 || rarity > 500);
         at += 1 + random_below(random, 2 * rarity - 1))
        held_element(held, area, at / size, NULL)[at % size] ^= 1 + random_below(random, 255);
}

Test(patch, carries_any_changes_between_any_layouts_and_is_the_same_on_every_device)
{
    static const covey_dtype dtypes[][2] = {{COVEY_BF16, COVEY_BF16}, {COVEY_F32, COVEY_BF16},
                                            {COVEY_U8, COVEY_U8},     {COVEY_I32, COVEY_I32},
                                            {COVEY_C64, COVEY_C64},   {COVEY_BF16, COVEY_F8_E4M3},
                                            {COVEY_F16, COVEY_F32}};
    static const uint64_t rarities[] = {1, 2, 3, 5, 20, 200, 1000, 9000};
    test_random random = random_start();
    for (size_t round = 0; round < 7 * 8 * 4; round++) {
        patch made[2];
        uint64_t seed = random_next(&random);
        for (int mirrored = 0; mirrored < 2; mirrored++) {
            covey_device devices[] = {tested_device, COVEY_HOST};
            test_random same = {seed};
            box area;
            delta self;
            covey_block tensor = tensor_random(&same, &area);
            tensor.layout.dtype = dtypes[round % 7][0];
            self.fresh = held_around(&same, devices[mirrored], tensor, &area, false);
            tensor.layout.dtype = dtypes[round % 7][1];
            self.last = held_around(&same, devices[mirrored], tensor, &area, false);
            self.received = held_around(&same, devices[!mirrored], tensor, &area, false);
            delta_start(&self, &area);
            change_bytes(&same, &self.fresh, &area, rarities[round % 8]);
            made[mirrored] = delta_step(&self, &self.item, 1);
            delta_free(&self);
        }
        cr_assert(made[0].length == made[1].length &&
                      memcmp(made[0].bytes, made[1].bytes, made[0].length) == 0,
                  "round %zu", round);
        free(made[0].bytes);
        free(made[1].bytes);
    }
}

Test(patch, has_the_format_that_its_header_describes)
{
    delta self;
    delta_start_flat(&self, &(test_random){1}, COVEY_BF16, 3 * 8192 + 2);
    uint8_t *values = self.fresh.expected;
    static const size_t changed[] = {2 * 253, 2 * 254 + 1, 2 * 770, 3 * 16384, 3 * 16384 + 3};
    for (size_t i = 0; i < sizeof changed / sizeof *changed; i++)
        values[changed[i]]++;
    patch made = delta_step(&self, &self.item, 1);
    const uint8_t *last = values + 3 * 16384;
    /* clang-format off */
    const uint8_t expected[] = {
        0, COVEY_BF16, 1, 0, 0x82, 0xc0, 0x01,
        1, 10, 253, values[506], 0, values[508], 254, values[509], 255, 1, 7, values[1540],
        3, 4, last[0], last[1], last[2], last[3],
        0};
    /* clang-format on */
    cr_assert_eq(made.length, sizeof expected);
    cr_assert_arr_eq(made.bytes, expected, sizeof expected);
    free(made.bytes);
    delta_free(&self);
}

Test(patch, of_a_training_step_is_small)
{
    enum {
        COUNT = 1 << 21
    };
    test_random random = random_start();
    delta self;
    delta_start_flat(&self, &random, COVEY_BF16, COUNT);
    for (uint64_t in_thousand = 10; in_thousand >= 6; in_thousand -= 4) {
        uint64_t changed = 0;
        for (size_t i = 0; i < COUNT; i++) {
            if (random_below(&random, 1000) < in_thousand) {
                ((uint16_t *)self.fresh.expected)[i] += changed % 2 ? 1 : -1;
                changed++;
            }
        }
        patch made = delta_step(&self, &self.item, 1);
        cr_assert_leq(in_thousand == 10 ? made.length * 10 : made.length * 50,
                      in_thousand == 10 ? changed * 25 : 2 * COUNT);
        free(made.bytes);
    }
    delta_free(&self);
}

Test(patch, may_have_more_sections_chunks_and_bytes_than_a_gpu_takes_at_once)
{
    enum {
        SMALL = 10000,
        BYTES = 24 << 20
    };
    test_random random = random_start();
    delta self;
    delta_start_flat(&self, &random, COVEY_U64, BYTES / 8);
    sweep_item *items = calloc(SMALL + 1, sizeof *items);
    for (int64_t i = 0; i <= SMALL; i++) {
        items[i] = self.item;
        items[i].area = (box){{i}, {i < SMALL ? 1 : BYTES / 8 - SMALL}};
    }
    random_fill(&random, self.fresh.expected, BYTES / 10);
    free(delta_step(&self, items, SMALL + 1).bytes);
    free(items);
    delta_free(&self);
}

Test(patch, of_a_type_smaller_than_a_byte)
{
    test_random random = random_start();
    held_block fresh = held_flat(&random, tested_device, COVEY_F6_E2M3, 40004);
    held_block last = held_flat(&random, tested_device, COVEY_F6_E2M3, 40004);
    memcpy(last.expected, fresh.expected, 30003);
    last.expected[1]++;
    last.expected[30002]++;
    held_store(&last);
    sweep_item item = item_between(&fresh, &last);
    item.records = true;
    sweep *pass = sweep_of(&item, 1);
    patch made = patch_of(pass, 1);
    held_store(&last);
    assert_ok(apply_to(&last, made.bytes, made.length));
    memcpy(last.expected, fresh.expected, 30003);
    held_check(&last);
    free(made.bytes);
    sweep_destroy(pass);
    held_free(&fresh);
    held_free(&last);
}

Test(patch, is_not_recorded_when_too_much_changes_but_the_values_are_stored)
{
    test_random random = random_start();
    delta self;
    delta_start_flat(&self, &random, COVEY_BF16, 1 << 20);
    sweep *pass = sweep_of(&self.item, 1);
    for (size_t changed = 2 << 20; changed >= 1 << 18; changed /= 2) {
        random_fill(&random, self.fresh.expected, changed);
        held_store(&self.fresh);
        assert_ok(sweep_run(pass, false));
        cr_assert_eq(patch_recorded(pass), changed == 1 << 18);
        cr_assert_eq(*sweep_digests(pass), item_imitate(&self.item, &self.fresh, &self.last));
        held_check(&self.last);
    }
    sweep_destroy(pass);
    delta_free(&self);
}

Test(patch, finds_each_block_by_its_position_in_the_sets_order)
{
    test_random random = random_start();
    held_block held[] = {held_flat(&random, tested_device, COVEY_U8, 1),
                         held_flat(&random, COVEY_HOST, COVEY_U8, 1),
                         held_flat(&random, tested_device, COVEY_U8, 1)};
    held[0].block.name = "first";
    held[1].block.name = "second";
    covey_tensors *set = set_of(BLOCKS(held[0].block, held[1].block, held[2].block));
    uint8_t sections[3][9];
    for (uint8_t position = 0; position < 3; position++) {
        memcpy(sections[position], (uint8_t[]){position, COVEY_U8, 1, 0, 1, 1, 1, position, 0}, 9);
        held[set->order[position].block - set->blocks].expected[0] = position;
    }
    assert_ok(patch_apply(set, NULL, 0));
    assert_ok(patch_apply(set, (const uint8_t *)sections, sizeof sections));
    covey_tensors_release(set);
    for (size_t i = 0; i < 3; i++) {
        held_check(&held[i]);
        held_free(&held[i]);
    }
}

Test(patch, that_is_malformed_changes_nothing)
{
#define SOUND 0, COVEY_U8, 1, 2, 7, 1, 2, 3, 42, 0
#define CASE(why, ...)                                                                             \
    {                                                                                              \
        why, sizeof((uint8_t[]){SOUND, __VA_ARGS__}),                                              \
        {                                                                                          \
            SOUND, __VA_ARGS__                                                                     \
        }                                                                                          \
    }
#define HEAD 0, COVEY_U8, 1, 2, 7
    static const struct {
        const char *why;
        size_t length;
        uint8_t bytes[32];
    } cases[] = {
        CASE("for no block", 1),
        CASE("another dtype", 0, COVEY_I8, 1),
        CASE("number of dimensions", 0, COVEY_U8, 2),
        CASE("too large", 0, 255, 255, 255, 255, 255, 255, 255, 255, 255, 1),
        CASE("outside a block", 0, COVEY_U8, 1, 4, 7, 1, 2, 0, 0, 0),
        CASE("is empty", 0, COVEY_U8, 1, 0, 0, 0),
        CASE("no chunks", HEAD, 0),
        CASE("outside the box", HEAD, 2, 2, 0, 0, 0),
        CASE("outside the box", HEAD, 1, 2, 0, 0, 1, 2, 0, 0, 0),
        CASE("do not fit", HEAD, 1, 0, 0),
        CASE("do not fit", HEAD, 1, 3, 0, 0, 0, 0),
        CASE("do not fit", HEAD, 1, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0),
        CASE("do not fit", HEAD, 1, 2, 4, 0, 0),
        CASE("do not fit", HEAD, 1, 2, 254, 0, 0),
        CASE("do not fit", HEAD, 1, 4, 3, 0, 254, 0, 0),
        CASE("do not fit", HEAD, 1, 4, 255, 0, 0, 0, 0),
    };
    held_block held = held_flat(&(test_random){1}, tested_device, COVEY_U8, 10);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_fails(apply_to(&held, cases[i].bytes, cases[i].length), COVEY_CORRUPT, cases[i].why);
    const uint8_t sound[] = {SOUND};
    for (size_t length = 1; length < sizeof sound; length++)
        assert_fails(apply_to(&held, sound, length), COVEY_CORRUPT, "at tensor \"w\"");
    held_check(&held);
    assert_ok(apply_to(&held, sound, sizeof sound));
    held.expected[8] = 42;
    held_check(&held);
    held_free(&held);
}

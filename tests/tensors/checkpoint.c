#include "tests/tensors/fixture.h"
#include "tests/tensors/model.h"

#include <pty.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TENSOR_SUITE(checkpoint);

static void randomise(test_random *random, covey_tensors *tensors)
{
    for (size_t i = 0; i < covey_tensors_count(tensors); i++) {
        const covey_block *block = covey_tensors_block(tensors, i);
        uint64_t bytes;
        assert_ok(covey_layout_bytes(&block->layout, &bytes));
        if (bytes)
            random_fill(random, block->data, bytes);
    }
}

Test(checkpoint, keeps_every_dtype_odd_shapes_names_and_metadata)
{
    covey_block blocks[32] = {{.name = "scalar \"\\\n\x1b", .layout = {COVEY_F32}},
                              {.name = "空 🐦", .layout = {COVEY_I64, 3, {2, 0, 5}}},
                              {.name = "", .layout = {COVEY_U8, 8, {1, 2, 1, 2, 1, 2, 1, 3}}}};
    size_t count = 3;
    for (covey_dtype dtype = 0; covey_dtype_name(dtype); dtype++)
        blocks[count++] =
            (covey_block){.name = covey_dtype_name(dtype), .layout = {dtype, 2, {3, 4}}};
    covey_tensors *saved, *loaded;
    assert_ok(covey_tensors_create(
        transport, blocks, count,
        COVEY_OPTIONS(covey_tensors_options, .metadata = ARGS("format", "pt", "", "é\t")), &saved));
    test_random random = random_start();
    randomise(&random, saved);
    const char *path = test_format("%s/model.safetensors", test_directory());
    assert_ok(covey_tensors_save(saved, path));
    assert_ok(covey_tensors_load(transport, path, NULL, &loaded));

    cr_assert(covey_tensors_count(loaded) == count && hash_of(loaded) == hash_of(saved));
    for (size_t i = 0, index; i < count; i++) {
        assert_ok(covey_tensors_find(loaded, blocks[i].name, &index));
        cr_assert(memcmp(&covey_tensors_block(loaded, index)->layout, &blocks[i].layout,
                         sizeof(covey_layout)) == 0);
    }
    const char *const *metadata = covey_tensors_metadata(loaded);
    cr_assert(!strcmp(metadata[1], "pt") && !strcmp(metadata[3], "é\t") && !metadata[4]);
    covey_tensors_release(saved);
    covey_tensors_release(loaded);
}

Test(checkpoint, may_hold_no_tensor)
{
    const char *path = test_format("%s/none", test_directory());
    covey_tensors *saved = set_of(NULL, 0), *loaded;
    assert_ok(covey_tensors_save(saved, path));
    assert_ok(covey_tensors_load(transport, path, NULL, &loaded));
    const char *const *metadata = covey_tensors_metadata(loaded);
    cr_assert_eq(covey_tensors_count(loaded), 0);
    cr_assert(!strcmp(metadata[0], "format") && !strcmp(metadata[1], "pt") && !metadata[2]);
    covey_tensors_release(saved);
    covey_tensors_release(loaded);
}

/* One file for each tensor, and an index. */
static void save_sharded(const model *whole, const char *directory)
{
    const char *map = "";
    for (size_t i = 0; i < whole->count; i++) {
        covey_block block = whole->tensors[i];
        block.data = whole->values[i];
        covey_tensors *one = set_of(&block, 1);
        assert_ok(covey_tensors_save(one, test_format("%s/%zu.safetensors", directory, i)));
        assert_ok(covey_finish(covey_tensors_drop(one, 0)));
        map = test_format("%s%s\n  \"%s\": \"%zu.safetensors\"", map, i ? "," : "", block.name, i);
    }
    const char *index =
        test_format("{\"metadata\": {\"total_size\": 1}, \"weight_map\": {%s}}\n", map);
    test_write_file(test_format("%s/model.safetensors.index.json", directory), index,
                    strlen(index));
}

Test(checkpoint, fills_any_blocks_from_an_index_of_files)
{
    test_random random = random_start();
    const char *directory = test_directory();
    for (int round = 0; round < 40; round++) {
        model whole = model_create(&random, round == 0);
        model_part parts[MODEL_RANKS];
        save_sharded(&whole, directory);
        model_cut(transport, &random, &whole, MODEL_RANKS, parts);
        for (size_t i = 0; i < MODEL_RANKS; i++) {
            assert_ok(covey_tensors_fill(parts[i].tensors, directory));
            part_check(&whole, &parts[i]);
            part_free(&parts[i]);
        }
        model_free(&whole);
    }
}

static uint64_t bytes_read(void)
{
    return strtoull(test_read_file("/proc/thread-self/io", NULL) + strlen("rchar:"), NULL, 10);
}

static covey_status take_an_eighth(void *dimension, size_t index, covey_block *block)
{
    return index ? COVEY_NOT_FOUND : covey_block_shard(block, *(uint32_t *)dimension, 3, 8);
}

Test(checkpoint, reads_only_the_blocks_that_it_takes)
{
    covey_layout layout = {COVEY_F32, 2, {64, 16384}, {0}};
    covey_tensors *whole =
        set_of(BLOCKS({.name = "a", .layout = layout}, {.name = "b", .layout = layout}));
    const char *path = test_format("%s/model", test_directory());
    assert_ok(covey_tensors_save(whole, path));
    for (uint32_t dimension = 0; dimension < 2; dimension++) {
        covey_tensors *share;
        uint64_t before = bytes_read();
        assert_ok(covey_tensors_load(
            transport, path,
            COVEY_OPTIONS(covey_load_options, .select = take_an_eighth, .select_arg = &dimension),
            &share));
        cr_assert_eq(covey_tensors_bytes(share), covey_tensors_bytes(whole) / 16);
        cr_assert_lt(bytes_read() - before, covey_tensors_bytes(share) * 5 / 4);
        covey_tensors_release(share);
    }
    covey_tensors_release(whole);
}

Test(checkpoint, refuses_a_mismatch_before_it_changes_anything)
{
    uint8_t first = 1, second = 2;
    const char *path = test_format("%s/model", test_directory());
    covey_tensors *saved = set_of(BLOCKS({.name = "a"}, {.name = "b", .layout = {COVEY_I8}}));
    covey_tensors *wrong =
        set_of(BLOCKS({.name = "a", .data = &first}, {.name = "b", .data = &second}));
    covey_tensors *other = set_of(BLOCKS({.name = "c"}));
    assert_ok(covey_tensors_save(saved, path));
    assert_fails(covey_tensors_fill(wrong, path), COVEY_INVALID, "\"b\" is U8 here, but I8");
    assert_fails(covey_tensors_fill(other, path), COVEY_NOT_FOUND, "no tensor \"c\"");
    cr_assert_eq(first, 1);
    covey_tensors_release(saved);
    covey_tensors_release(other);
    assert_ok(covey_finish(covey_tensors_drop(wrong, 0)));
}

Test(checkpoint, rewrites_one_line_of_progress_on_a_terminal)
{
    const char *path = test_format("%s/model", test_directory());
    covey_tensors *tensors = set_of(BLOCKS({.name = "w", .layout = {COVEY_U8, 1, {3000000}}}));
    assert_ok(covey_tensors_save(tensors, path));
    int screen, terminal, usual = dup(STDERR_FILENO);
    assert_true(setenv("COVEY_PROGRESS", "on", 1) == 0);
    assert_true(openpty(&screen, &terminal, NULL, NULL, NULL) == 0);
    assert_true(dup2(terminal, STDERR_FILENO) >= 0 && close(terminal) == 0);
    covey_status status = covey_tensors_fill(tensors, path);
    assert_true(dup2(usual, STDERR_FILENO) >= 0);
    assert_ok(status);
    char shown[512] = "";
    for (ssize_t got = 1, length = 0; got > 0; length += got)
        got = read(screen, shown + length, sizeof shown - 1 - (size_t)length);
    assert_contains(shown, "model:   0% of 3 MB\rloading ");
    assert_contains(shown, "model: 100% of 3 MB\r\n");
    covey_tensors_release(tensors);
}

/* Saving a mesh's blocks, and loading them into the same layout or another. */
#include "rdma/tensors/shard.h"

#include "tests/tensors/fixture.h"
#include "tests/tensors/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TENSOR_SUITE(shard);

static const char *rank_path(const char *directory, size_t rank)
{
    return test_format("%s/%zu.safetensors", directory, rank);
}

static covey_tensors *load(const char *path)
{
    covey_tensors *tensors;
    assert_ok(covey_tensors_load(transport, path, NULL, &tensors));
    return tensors;
}

static void refuse(const char *path, covey_status status, const char *part)
{
    covey_tensors *tensors;
    assert_fails(covey_tensors_load(transport, path, NULL, &tensors), status, part);
    assert_contains(covey_error(), path);
}

Test(shard, restores_into_the_set_that_saved_it)
{
    test_random random = random_start();
    const char *path = rank_path(test_directory(), 0);
    for (int round = 0; round < 20; round++) {
        model whole = model_create(&random, round == 0);
        model_part parts[MODEL_RANKS];
        model_cut(transport, &random, &whole, MODEL_RANKS, parts);
        for (model_part *part = parts; part < parts + MODEL_RANKS; part++) {
            unsigned char *blank = malloc(part->bytes + 1);
            assert_true(blank);
            memcpy(blank, part->memory, part->bytes);
            part_fill(&whole, part);
            assert_ok(covey_tensors_save(part->tensors, path));
            memcpy(part->memory, blank, part->bytes);
            assert_ok(covey_tensors_fill(part->tensors, path));
            part_check(&whole, part);
            covey_tensors *again = load(path);
            cr_assert_eq(hash_of(again), hash_of(part->tensors));
            covey_tensors_release(again);
            part_free(part);
            free(blank);
        }
        model_free(&whole);
    }
}

/* Cuts each tensor into a grid, and deals the cells out, some of them to two ranks. */
static void save_dealt(test_random *random, const model *whole, const char *directory, size_t ranks)
{
    enum {
        CUTS = 3
    };
    const char *path = test_format("%s/whole", directory);
    covey_block blocks[MODEL_RANKS][MODEL_TENSORS * CUTS * CUTS];
    size_t counts[MODEL_RANKS] = {0};
    for (size_t i = 0; i < whole->count; i++) {
        blocks[0][i] = whole->tensors[i];
        blocks[0][i].data = whole->values[i];
    }
    covey_tensors *all = set_of(blocks[0], whole->count);
    assert_ok(covey_tensors_save(all, path));
    assert_ok(covey_finish(covey_tensors_drop(all, 0)));
    for (size_t i = 0; i < whole->count; i++) {
        const covey_layout *layout = &whole->tensors[i].layout;
        size_t cuts = layout->dims && covey_dtype_bits(layout->dtype) >= 8 ? CUTS : 1;
        uint32_t along[2] = {(uint32_t)random_next(random), (uint32_t)random_next(random)};
        for (size_t cell = 0; cell < cuts * cuts; cell++) {
            covey_block block = whole->tensors[i];
            for (size_t k = 0; k < 2 && cuts > 1; k++)
                assert_ok(covey_block_shard(&block, along[k] % layout->dims,
                                            k ? cell / cuts : cell % cuts, cuts));
            size_t owner = random_below(random, ranks), replica = random_below(random, 2 * ranks);
            for (size_t rank = 0; rank < ranks; rank++)
                if (rank == owner || rank == replica)
                    blocks[rank][counts[rank]++] = block;
        }
    }
    for (size_t rank = 0; rank < ranks; rank++) {
        covey_tensors *share = set_of(blocks[rank], counts[rank]);
        assert_ok(covey_tensors_fill(share, path));
        assert_ok(covey_tensors_save_shard(share, directory, rank, ranks, UINT64_MAX));
        covey_tensors_release(share);
    }
}

Test(shard, files_of_a_mesh_fill_any_other_layout)
{
    test_random random = random_start();
    for (int round = 0; round < 30; round++) {
        const char *directory = test_directory();
        model whole = model_create(&random, round == 0);
        model_part parts[MODEL_RANKS];
        save_dealt(&random, &whole, directory, 1 + random_below(&random, MODEL_RANKS));
        model_cut(transport, &random, &whole, MODEL_RANKS, parts);
        for (size_t i = 0; i < MODEL_RANKS; i++) {
            assert_ok(covey_tensors_fill(parts[i].tensors, directory));
            part_check(&whole, &parts[i]);
            part_free(&parts[i]);
        }
        model_free(&whole);
    }
}

/* One rank of a mesh that cuts up the 12 x 12 tensor "w", and replicates the scalar "norm". */
typedef struct {
    size_t rank, ranks;
    uint32_t dimension;
    char value, norm;
    const char *const *metadata;
    uint64_t step; /* 0: saved with covey_tensors_save() */
} rank_save;

static void save_rank(const char *directory, rank_save how)
{
    char values[144];
    memset(values, how.value, sizeof values);
    covey_block blocks[] = {{.name = "norm", .data = &how.norm},
                            {.name = "w", .layout = {COVEY_U8, 2, {12, 12}}}};
    assert_ok(covey_block_shard(&blocks[1], how.dimension, how.rank, how.ranks));
    blocks[1].data = values;
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(transport, blocks, 2,
                                   COVEY_OPTIONS(covey_tensors_options, .metadata = how.metadata),
                                   &tensors));
    assert_ok(how.step ? covey_tensors_save_shard(tensors, directory, how.rank, how.ranks, how.step)
                       : covey_tensors_save(tensors, rank_path(directory, how.rank)));
    assert_ok(covey_finish(covey_tensors_drop(tensors, 0)));
}

#define SAVE_RANK(directory, ...) save_rank(directory, (rank_save){__VA_ARGS__})

static const char *saved_mesh(size_t ranks, uint64_t step)
{
    const char *directory = test_directory();
    for (size_t rank = 0; rank < ranks; rank++)
        SAVE_RANK(directory, rank, ranks, .value = (char)rank, .step = step);
    return directory;
}

Test(shard, files_load_as_whole_tensors_and_without_their_record)
{
    const char *directory = saved_mesh(13, 0); /* the last rank has no row */
    covey_tensors *plain = set_of(BLOCKS({.name = "norm"}, {.name = "x"}));
    assert_ok(covey_tensors_save(plain, rank_path(directory, 13)));
    cr_assert_null(strstr(test_read_file(rank_path(directory, 13), NULL) + 8, "covey"));
    covey_tensors *tensors = load(directory);
    cr_assert_eq(covey_tensors_count(tensors), 3);
    const covey_block *w = covey_tensors_block(tensors, 1);
    cr_assert(w->layout.shape[0] == 12 && w->layout.shape[1] == 12);
    for (int i = 0; i < 144; i++)
        cr_assert_eq(((char *)w->data)[i], i / 12);
    const char *const *metadata = covey_tensors_metadata(tensors);
    cr_assert(!strcmp(metadata[0], "format") && !metadata[2]);

    assert_ok(covey_tensors_put(plain, 0, "n", 1));
    assert_ok(covey_tensors_save(plain, rank_path(directory, 13)));
    refuse(directory, COVEY_CORRUPT, "different values for tensor \"norm\"");
    covey_tensors_release(plain);
    covey_tensors_release(tensors);
}

Test(shard, one_file_is_not_taken_for_the_model)
{
    const char *directory = test_directory(), *path = rank_path(directory, 1);
    SAVE_RANK(directory, 1, 2, .value = 5, .norm = 5);
    covey_tensors *own = load(path);
    const covey_block *w = covey_tensors_block(own, 1);
    cr_assert(w->layout.shape[0] == 6 && w->whole[0] == 12 && w->start[0] == 6);
    covey_tensors *whole =
        set_of(BLOCKS({.name = "norm"}, {.name = "w", .layout = {COVEY_U8, 2, {12, 12}}}));
    assert_fails(covey_tensors_fill(whole, path), COVEY_NOT_FOUND,
                 "lacks 72 elements of tensor \"w\"");
    cr_assert_eq(*(char *)covey_tensors_block(whole, 0)->data, 0);
    refuse(directory, COVEY_NOT_FOUND, "lack 72 elements of tensor \"w\"");
    assert_true(rename(path, test_format("%s/model.safetensors", directory)) == 0);
    refuse(directory, COVEY_NOT_FOUND, "lack 72 elements of tensor \"w\"");
    covey_tensors_release(own);
    covey_tensors_release(whole);
}

Test(shard, files_of_different_saves_are_refused)
{
    static const struct {
        size_t ranks_before;
        rank_save over;
        const char *fault;
    } cases[] = {
        {4, {.ranks = 2}, "1.safetensors the overlapping [3:6, 0:12]"},
        {2, {.ranks = 1}, "the overlapping [6:12, 0:12]"},
        {2, {.ranks = 2, .dimension = 1}, "the overlapping [6:12, 0:12]"},
        {2, {.ranks = 4}, "lack 36 elements"},
        {2, {.ranks = 2, .norm = 1}, "0.safetensors and 1.safetensors have different values"},
        {2, {.ranks = 2, .step = 1}, "records no step"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *directory = saved_mesh(cases[i].ranks_before, 0);
        save_rank(directory, cases[i].over);
        refuse(directory, *cases[i].fault == 'l' ? COVEY_NOT_FOUND : COVEY_CORRUPT, cases[i].fault);
    }
    const char *directory = saved_mesh(2, 0);
    SAVE_RANK(directory, 0, 2, .metadata = ARGS("epoch", "2"));
    refuse(directory, COVEY_CORRUPT, "its metadata \"epoch\" is not that of 0.safetensors");

    directory = saved_mesh(2, 0);
    covey_tensors *other = set_of(BLOCKS({.name = "w", .layout = {COVEY_I8, 2, {12, 12}}}));
    assert_ok(covey_tensors_save(other, rank_path(directory, 2)));
    refuse(directory, COVEY_CORRUPT, "but I8 [12, 12] in 2.safetensors");
    assert_true(rename(rank_path(directory, 2), test_format("%s/model.safetensors", directory)) ==
                0);
    refuse(directory, COVEY_INVALID, "both model.safetensors and the shard 0.safetensors");
    covey_tensors_release(other);
}

Test(shard, a_save_that_not_every_rank_finished_is_refused_by_its_step)
{
    const char *directory = saved_mesh(2, 100);
    SAVE_RANK(directory, 0, 2, .value = 9, .step = 200);
    refuse(directory, COVEY_CORRUPT, "rank-00000-of-00002.safetensors is of step 200 on 2 ranks");
    SAVE_RANK(directory, 1, 2, .value = 9, .step = 200);
    covey_tensors *tensors = load(directory);
    for (int i = 0; i < 144; i++)
        cr_assert_eq(((char *)covey_tensors_block(tensors, 1)->data)[i], 9);
    SAVE_RANK(directory, 0, 1, .step = 200);
    refuse(directory, COVEY_CORRUPT, "on 1 ranks");
    covey_tensors_release(tensors);
}

Test(shard, a_missing_rank_is_noticed_though_it_cuts_no_tensor)
{
    const char *directory = test_format("%s/new", test_directory());
    for (size_t rank = 3; rank-- > 0;) {
        covey_tensors *stage = set_of(BLOCKS({.name = test_format("layer%zu", rank)}));
        assert_status(covey_tensors_save_shard(stage, directory, 3, 3, 0), COVEY_OUT_OF_BOUNDS);
        assert_ok(covey_tensors_save_shard(stage, directory, rank, 3, 0));
        covey_tensors_release(stage);
        if (rank)
            refuse(directory, COVEY_NOT_FOUND, "the shard of rank 0 of 3 is missing");
    }
    covey_tensors *tensors = load(directory);
    cr_assert_eq(covey_tensors_count(tensors), 3);
    covey_tensors_release(tensors);
}

Test(shard, keys_of_further_blocks_avoid_other_tensors_names)
{
    const char *path = rank_path(test_directory(), 0);
    covey_layout one = {COVEY_U8, 1, {1}, {0}};
    covey_tensors *saved = set_of(BLOCKS({.name = "w", .layout = one, .whole = {2}},
                                         {.name = "w", .layout = one, .whole = {2}, .start = {1}},
                                         {.name = "w#1", .layout = one}));
    for (size_t i = 0; i < 3; i++)
        assert_ok(covey_tensors_put(saved, i, &"abc"[i], 1));
    assert_ok(covey_tensors_save(saved, path));
    covey_tensors *loaded = load(path);
    cr_assert(covey_tensors_count(loaded) == 3 && hash_of(loaded) == hash_of(saved));
    covey_tensors_release(saved);
    covey_tensors_release(loaded);
}

static uint64_t bytes_read(void)
{
    return strtoull(test_read_file("/proc/thread-self/io", NULL) + strlen("rchar:"), NULL, 10);
}

Test(shard, a_fill_reads_only_its_own_elements_and_one_replica)
{
    const char *directory = test_directory();
    covey_layout layout = {COVEY_F32, 2, {64, 16384}, {0}};
    for (size_t rank = 0; rank <= 4; rank++) {
        bool loads = rank == 4;
        covey_block blocks[] = {{.name = "cut", .layout = layout},
                                {.name = "all", .layout = layout}};
        assert_ok(covey_block_shard(blocks, loads, rank % 4, 4));
        covey_tensors *tensors = set_of(blocks, 2);
        uint64_t before = bytes_read();
        assert_ok(loads ? covey_tensors_fill(tensors, directory)
                        : covey_tensors_save(tensors, rank_path(directory, rank)));
        cr_assert_lt(bytes_read() - before, covey_tensors_bytes(tensors) * 21 / 20);
        covey_tensors_release(tensors);
    }
}

/* Saved files hold these, and are compared with blocks whose checksum is computed today. */
Test(shard, checksums_are_those_of_earlier_releases)
{
    char text[CHECKSUM_DIGITS + 1];
    running_checksum checksum;
    assert_ok(checksum_start(&checksum));
    checksum_add(&checksum, &(float){1.5F}, sizeof(float));
    checksum_finish(&checksum, text);
    cr_assert_str_eq(text, "a310074f7ac9ed0d034be05dd72a575e");

    static uint8_t bytes[100003];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)(i % 251);
    assert_ok(checksum_start(&checksum));
    checksum_add(&checksum, bytes, 7);
    checksum_add(&checksum, bytes + 7, sizeof bytes - 7);
    checksum_finish(&checksum, text);
    cr_assert_str_eq(text, "48db98878e5b8b0aa98b5962f13f4734");
}

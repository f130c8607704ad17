#include "rdma/tensors/reshard.h"

#include "rdma/tensors/set.h"
#include "tests/tensors/fixture.h"
#include "tests/tensors/model.h"

#include <string.h>

TENSOR_SUITE(reshard);

static covey_status plan_reads(const covey_tensors *target, covey_tensors *const *sources,
                               size_t count, reshard *moves)
{
    const Covey__Tensors *others[MODEL_RANKS];
    for (size_t i = 0; i < count; i++)
        others[i] = &sources[i]->description;
    return reshard_create(target,
                          &(reshard_request){.direction = COVEY_READ,
                                             .others = others,
                                             .other_count = count,
                                             .where = "there",
                                             .all = true},
                          moves);
}

static void reshard_at_random(test_random *random, bool large)
{
    model whole = model_create(random, large);
    size_t from = 1 + random_below(random, MODEL_RANKS), to = 1 + random_below(random, MODEL_RANKS);
    model_part sources[MODEL_RANKS], targets[MODEL_RANKS];
    covey_tensors *sets[MODEL_RANKS];
    model_cut(transport, random, &whole, from, sources);
    model_cut(transport, random, &whole, to, targets);
    for (size_t i = 0; i < from; i++) {
        part_fill(&whole, &sources[i]);
        sets[i] = sources[i].tensors;
    }
    for (size_t i = 0; i < to; i++) {
        reshard moves;
        assert_ok(plan_reads(targets[i].tensors, sets, from, &moves));
        cr_assert_eq(moves.bytes, covey_tensors_bytes(targets[i].tensors), "each byte moves once");
        uint32_t middle = (uint32_t)random_below(random, moves.bucket_count + 1);
        assert_ok(covey_finish(reshard_run(&moves, middle, moves.bucket_count, NULL)));
        assert_ok(covey_finish(reshard_run(&moves, 0, middle, NULL)));
        reshard_clear(&moves);
        part_check(&whole, &targets[i]);
        part_free(&targets[i]);
    }
    for (size_t i = 0; i < from; i++)
        part_free(&sources[i]);
    model_free(&whole);
}

Test(reshard, matches_a_plain_gather_and_slice)
{
    test_random random = random_start();
    for (int round = 0; round < 300; round++)
        reshard_at_random(&random, round % 100 == 0);
}

static void refuse(covey_block wanted, covey_tensors *source, covey_status status, const char *part)
{
    covey_tensors *target = set_of(&wanted, 1);
    reshard moves;
    assert_fails(plan_reads(target, &source, 1, &moves), status, part);
    covey_tensors_release(target);
}

Test(reshard, names_the_tensor_that_does_not_fit)
{
    covey_tensors *source =
        set_of(BLOCKS({.name = "w", .layout = {COVEY_F32, 2, {3, 4}}, .whole = {8, 4}},
                      {"w", {COVEY_F32, 2, {4, 4}, {0}}, {8, 4}, {4, 0}, NULL, NULL},
                      {.name = "nibbles", .layout = {COVEY_F4, 2, {2, 4}}}));
    refuse((covey_block){.name = "w", .layout = {COVEY_F32, 2, {8, 4}}}, source, COVEY_NOT_FOUND,
           "tensor \"w\" has a gap there: none holds [3:4, 0:4]");
    refuse((covey_block){.name = "w", .layout = {COVEY_I32, 2, {8, 4}}}, source, COVEY_INVALID,
           "tensor \"w\" is I32 here, but F32 there");
    refuse((covey_block){.name = "w", .layout = {COVEY_F32, 2, {4, 8}}}, source, COVEY_INVALID,
           "tensor \"w\" has the whole shape [4, 8] here, but [8, 4] there");
    refuse((covey_block){.name = "v", .layout = {COVEY_F32}}, source, COVEY_NOT_FOUND,
           "there is no tensor \"v\" there");
    refuse((covey_block){"nibbles", {COVEY_F4, 2, {2, 2}, {0}}, {2, 4}, {0, 1}, NULL, NULL}, source,
           COVEY_INVALID, "inside a byte");
    covey_tensors_release(source);
}

Test(reshard, spreads_one_large_tensor_over_its_replicas)
{
    enum {
        REPLICAS = 4,
        BYTES = 16 << 20
    };
    covey_block block = {.name = "w", .layout = {COVEY_U8, 2, {1024, BYTES / 1024}}};
    covey_tensors *replicas[REPLICAS], *target = set_of(&block, 1);
    for (int i = 0; i < REPLICAS; i++) {
        replicas[i] = set_of(&block, 1);
        memset(covey_tensors_block(replicas[i], 0)->data, i, BYTES);
    }
    reshard moves;
    assert_ok(plan_reads(target, replicas, REPLICAS, &moves));
    assert_ok(covey_finish(reshard_run(&moves, 0, moves.bucket_count, NULL)));
    reshard_clear(&moves);
    size_t served[REPLICAS] = {0};
    const unsigned char *values = covey_tensors_block(target, 0)->data;
    for (size_t i = 0; i < BYTES; i += 1024)
        served[values[i]] += 1024;
    for (int i = 0; i < REPLICAS; i++) {
        cr_assert_eq(served[i], BYTES / REPLICAS);
        covey_tensors_release(replicas[i]);
    }
    covey_tensors_release(target);
}

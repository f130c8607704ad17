#include "rdma/tensors/digest.h"

#include "rdma/tensors/reshard.h"
#include "rdma/tensors/set.h"
#include "tests/tensors/fixture.h"
#include "tests/tensors/model.h"

#include <stdlib.h>
#include <string.h>

TENSOR_SUITE(digest);

static uint64_t digest_of(const covey_tensors *tensors)
{
    uint64_t digest;
    assert_ok(tensors_digest(tensors, &digest));
    return digest;
}

/* The same blocks and values, packed. */
static covey_tensors *dense_copy(const covey_tensors *tensors, reshard *moves)
{
    covey_block *blocks = calloc(tensors->count + 1, sizeof *blocks);
    for (size_t i = 0; i < tensors->count; i++) {
        blocks[i] = tensors->blocks[i];
        blocks[i].data = blocks[i].buffer = NULL;
        memset(blocks[i].layout.strides, 0, sizeof blocks[i].layout.strides);
    }
    covey_tensors *copy = set_of(blocks, tensors->count);
    free(blocks);
    const Covey__Tensors *other = &tensors->description;
    assert_ok(reshard_create(copy, &(reshard_request){COVEY_READ, &other, 1, "there", .all = true},
                             moves));
    assert_ok(covey_finish(reshard_run(moves, 0, moves->bucket_count, NULL)));
    return copy;
}

Test(digest, is_the_same_at_any_strides_and_bucket_by_bucket)
{
    test_random random = random_start();
    for (int round = 0; round < 100; round++) {
        model whole = model_create(&random, round % 25 == 0);
        model_part part;
        model_cut(transport, &random, &whole, 1, &part);
        part_fill(&whole, &part);
        reshard moves;
        covey_tensors *copy = dense_copy(part.tensors, &moves);
        uint64_t sum = 0;
        for (uint32_t bucket = 0; bucket < moves.bucket_count; bucket++)
            assert_ok(reshard_digest(&moves, copy, bucket, bucket + 1, &sum));
        cr_assert(sum == digest_of(copy) && sum == digest_of(part.tensors));
        reshard_clear(&moves);
        covey_tensors_release(copy);
        part_free(&part);
        model_free(&whole);
    }
}

Test(digest, notices_any_bit_and_the_changes_that_sums_are_prone_to_miss)
{
    static uint64_t values[2048];
    covey_tensors *tensors =
        set_of(BLOCKS({.name = "w", .layout = {COVEY_F64, 1, {2048}}, .data = values}));
    random_fill(&(test_random){1}, values, sizeof values);
    uint64_t digest = digest_of(tensors);
    for (size_t i = 1; i < 2048; i++) {
        uint64_t first = values[0], other = values[i];
        values[i] ^= (uint64_t)1 << i % 64;
        cr_assert_neq(digest_of(tensors), digest, "one bit of value %zu", i);
        values[0] = other, values[i] = first;
        cr_assert_neq(digest_of(tensors), digest, "a swap with value %zu", i);
        values[0] = first ^ (uint64_t)1 << 63, values[i] = other ^ (uint64_t)1 << 63;
        cr_assert_neq(digest_of(tensors), digest, "the signs of two values, with %zu", i);
        values[0] = first, values[i] = other;
    }
    covey_tensors_release(tensors);
}

/* A transport for each test of the file, and small ways to make sets on it. */
#pragma once

#include "tests/support/support.h"

#include <covey/tensors.h>

static covey_transport *transport;

static void transport_start(void)
{
    assert_ok(covey_transport_create(NULL, &transport));
}

static void transport_stop(void)
{
    covey_transport_destroy(transport);
}

#define TENSOR_SUITE(name) TestSuite(name, .init = transport_start, .fini = transport_stop)

/* The arguments of covey_tensors_create() that give the blocks. */
#define BLOCKS(...)                                                                                \
    (const covey_block[]){__VA_ARGS__}, sizeof((covey_block[]){__VA_ARGS__}) / sizeof(covey_block)

static inline covey_tensors *set_of(const covey_block *blocks, size_t count)
{
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(transport, blocks, count, NULL, &tensors));
    return tensors;
}

static inline uint64_t hash_of(const covey_tensors *tensors)
{
    uint64_t hash;
    assert_ok(covey_tensors_hash(tensors, &hash));
    return hash;
}

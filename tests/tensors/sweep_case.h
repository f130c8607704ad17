/*
 * What the tests of sweeps, casts and patches share. They run on the host, or with TEST_MEMORY=gpu
 * on the first GPU.
 */
#pragma once

#include "rdma/tensors/sweep.h"
#include "tests/support/support.h"

extern covey_device tested_device;

/* A suite's `init`: sets `tested_device`, and skips the test if that is missing. */
void device_choose(void);

/* A block in memory of its own, and what that memory should hold. */
typedef struct {
    covey_block block;
    covey_device device;
    uint8_t *memory, *expected; /* the second is on the host */
    size_t bytes, offset;       /* the block starts at `offset` */
} held_block;

/* Gives the block memory, with random bytes in and around its elements. */
held_block held_make(test_random *random, covey_device device, covey_block block, size_t offset);

/* A whole tensor of one dimension. */
held_block held_flat(test_random *random, covey_device device, covey_dtype dtype, size_t count);

/* The box of a random tensor, in `area`; the result is the whole tensor, without a dtype. */
covey_block tensor_random(test_random *random, box *area);

/* A block that contains `area`, with random strides. Only a source may have strides of 0. */
held_block held_around(test_random *random, covey_device device, covey_block tensor,
                       const box *area, bool is_source);

/* Element `index` of the area, in row-major order: in `expected`, and its number in the tensor. */
uint8_t *held_element(const held_block *held, const box *area, uint64_t index, uint64_t *number);

/* Copies `expected` to the memory, and checks that they are equal. */
void held_store(const held_block *held);
void held_check(const held_block *held);
void held_free(held_block *held);

/* From one block to the other, which may be NULL, over all of the first. */
sweep_item item_between(const held_block *from, const held_block *to);

/* Does to `to->expected` what the item should do, an element at a time, and returns the digest. */
uint64_t item_imitate(const sweep_item *item, const held_block *from, const held_block *to);

/* A sweep of these items that has run once. */
sweep *sweep_of(const sweep_item *items, size_t count);

#define CASTABLE_COUNT 9
extern const covey_dtype castable_dtypes[CASTABLE_COUNT];

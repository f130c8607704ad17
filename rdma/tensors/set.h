/* The inside of a set of tensors. Nothing in it changes after creation but who holds it. */
#pragma once

#include "base/decode.h"
#include "rdma/engine/owner.h"
#include "rdma/tensors/geometry.h"

#include <covey/tensors.pb-c.h>

#define TENSORS_MOST ((size_t)1 << 20)

/* A block's place in an order that depends only on names and boxes, so that processes share it. */
typedef struct {
    uint64_t name_hash;
    const covey_block *block;
} block_key;

struct covey_tensors {
    _Atomic size_t references;
    _Atomic size_t retained; /* those of them that covey_tensors_retain() gave */
    resource owned;          /* the first of them; together they hold one `owned.references` */
    covey_transport *transport;
    arena memory; /* holds everything below */
    covey_block *blocks;
    block_key *order; /* blocks of one name are adjacent */
    size_t count;
    uint64_t bytes;
    covey_buffer **buffers; /* those that the set made, which it drops */
    covey_future **drops;   /* room for their futures, so that ending needs no memory */
    size_t buffer_count;
    bool borrows; /* some blocks are in the caller's buffers */
    const char **metadata;
    struct release_count *release;
    Covey__Tensors description;

    /* Equal for sets of the same blocks, whatever their memory and the order they were given in. */
    uint64_t layout_hash;
};

/* Undoes a covey_tensors_retain(), even in a handler of the actor that made the set. */
void tensors_release_retained(covey_tensors *tensors);

uint64_t name_hash(const char *name);

static inline uint64_t hash_mix(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

/* The first position in `order` with that name, or `count`. */
size_t tensors_position(const covey_tensors *tensors, const char *name);

/* The position after the last with the name at `position`. */
size_t tensors_name_end(const covey_tensors *tensors, size_t position);

/* Of a block that is not empty. */
static inline covey_device block_device(const covey_block *block)
{
    return covey_buffer_handle(block->buffer)->device;
}

/* Where a block that is not empty starts in its buffer. */
uint64_t block_offset(const covey_block *block);

/* Zeroed. NULL if memory has run out. */
void *arena_array(arena *memory, size_t count, size_t size);

/* Fills in `description`, in the set's memory. */
covey_status tensors_describe(covey_tensors *tensors);

/* Checks a peer's block. The result has no memory, and points at the message's name. */
covey_status block_from_message(const Covey__Block *message, covey_block *block);

/*
 * A *sweep* is one prepared pass over many boxes of tensors, on the host or on GPUs. It reads each
 * element once, and on the way converts it, digests it, compares it with the old value and stores
 * it.
 *
 * A *digest* is a fast checksum, by which two processes compare values without moving them. It
 * depends on the converted bytes and on their places in the whole tensor, and not on the tensor's
 * name, strides or device. The digests of the parts of a box add up, modulo 2^64, to the box's. A
 * flipped bit always changes it, and other changes go unnoticed about once in 2^32 times. Unlike
 * covey_tensors_hash(), it runs at the speed of memory, and no program stores it.
 *
 * One thread at a time may use a sweep.
 */
#pragma once

#include "rdma/tensors/geometry.h"

typedef struct {
    /* Only `data`, `layout`, `start` and `whole` are read, so a block may be a peer's mapping. */
    const covey_block *from;
    const covey_block *to; /* NULL only takes the digest */
    covey_dtype dtype;     /* what the values are converted to: that of `to`, if there is one */
    covey_device device;   /* of both blocks; other items may be on other devices */
    box area;              /* not empty, inside both blocks, in the whole tensor's coordinates */
    bool records;          /* log the elements of `to` whose bits change, for patch.h */
} sweep_item;

typedef struct sweep sweep;

/* They are equal, or both are floating types between which PyTorch's copy_() converts. */
bool dtypes_convert(covey_dtype from, covey_dtype to);

covey_status sweep_create(sweep **made);

/* Copies what it needs of the item. Items are numbered from 0. Only before the first run. */
covey_status sweep_add(sweep *pass, const sweep_item *item);

/*
 * Blocks until every item is done, and may be called again and again. It follows the work that is
 * in each GPU's default stream if asked to, and otherwise no CUDA stream. Devices take their turns,
 * but the items of one device are done in no particular order.
 */
covey_status sweep_run(sweep *pass, bool after_default_stream);

/* Each item's digest from the latest run; lent. */
const uint64_t *sweep_digests(const sweep *pass);

/* Accepts NULL. If GPU items record, or are thousands, it may wait for running kernels. */
void sweep_destroy(sweep *pass);

/* Makes a sweep of one item, and runs it once, after no CUDA stream. */
covey_status sweep_once(const sweep_item *item, uint64_t *digest);

/*
 * A fast checksum of boxes of tensors, by which two processes compare values without moving them.
 *
 * Each byte adds a term that depends on its value and its *position*: the tensor's name, and the
 * byte's place in the whole tensor (digest_term() in rdma/gpu/kernels.h). So the digests of the
 * parts of a box add up to the box's, whatever their strides and devices. A change goes unnoticed
 * about once in 2^32 times. Unlike covey_tensors_hash(), it runs at the speed of memory, and no
 * program stores it. It follows no CUDA stream.
 */
#pragma once

#include "rdma/gpu/memory.h"
#include "rdma/tensors/geometry.h"

#define DIGEST_PIECES 256

/* All zero is the digest of nothing. */
typedef struct {
    uint64_t sum;

    /* Rows of GPU memory gather here, so that one kernel serves many. */
    covey_device device;
    size_t piece_count;
    gpu_piece pieces[DIGEST_PIECES];
} digester;

/* `area` lies inside the block, which belongs to a set. */
covey_status digest_add(digester *digest, const covey_block *block, const box *area);
covey_status digest_finish(digester *digest, uint64_t *result);

covey_status boxes_digest(const covey_block *block, const box *areas, size_t count,
                          uint64_t *result);
covey_status tensors_digest(const covey_tensors *tensors, uint64_t *result);

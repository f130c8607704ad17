/*
 * Reading publishers whose memory this process can map: shared memory on its host, or memory of its
 * own GPU. One sweep then copies, converts and digests, and the publishers need do nothing.
 */
#pragma once

#include "base/array.h"
#include "base/map.h"
#include "rdma/tensors/reshard.h"
#include "rdma/tensors/sweep.h"
#include "wire/weights.pb-c.h"

#include <covey/actor.h>

/* Set the first three and zero the rest. It must not move while it has pieces. */
typedef struct {
    covey_ctx *ctx; /* gets a WeightsWake when `invalidated` is set */
    const covey_tensors *target;
    const char *backend; /* NULL allows any; afterwards, the one in use */

    sweep *pass;
    ARRAY(uint32_t) positions; /* by item */
    id_map pins;               /* by source and buffer */
    _Atomic bool invalidated;  /* a publisher waits for its memory: clear this soon */
} mapped_read;

/* What tells one GPU from another in every process; 0 for the host. */
covey_status gpu_identity(covey_device device, uint64_t *identity);

/* Fails if that piece of the source cannot be mapped. Blocks. */
covey_status mapped_read_add(mapped_read *read, const Wire__CopyDescription *source,
                             const reshard_piece *piece);

/* Gives each target block's digest, by position. */
covey_status mapped_read_run(mapped_read *read, bool after_default_stream, uint64_t *digests);

void mapped_read_clear(mapped_read *read);

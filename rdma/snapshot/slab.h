/*
 * A slab is one buffer, cut into equal cells, each of which holds one snapshot. Small snapshots
 * share a slab, since a buffer costs a descriptor, and a mapping in each peer.
 */
#pragma once

#include "base/list.h"

#include <covey/transport.h>

typedef struct snapshot_slab {
    list_node node;
    covey_buffer *buffer;
    covey_device device;
    uint64_t cell_bytes, bytes;
    uint64_t all_cells, free_cells; /* a bit for each */
    int64_t idle_since;
} snapshot_slab;

/* A slab whose cells hold `bytes`, all of them free. */
covey_status slab_create(covey_transport *transport, covey_device device, uint64_t bytes,
                         snapshot_slab **made);

/* The future ends when the memory has been freed. */
covey_future *slab_destroy(snapshot_slab *slab);

/* Whether it has a free cell, of the size that `bytes` call for. */
bool slab_suits(const snapshot_slab *slab, covey_device device, uint64_t bytes);

/* Takes a free cell, and gives its offset. */
uint64_t slab_claim(snapshot_slab *slab);
void slab_return(snapshot_slab *slab, uint64_t offset);

static inline bool slab_is_idle(const snapshot_slab *slab)
{
    return slab->free_cells == slab->all_cells;
}

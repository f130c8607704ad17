#include "rdma/snapshot/slab.h"

#include "base/clock.h"
#include "base/status.h"

#include <stdlib.h>

#define LEAST_CELL ((uint64_t)64 << 10)
#define SHARED_BYTES ((uint64_t)4 << 20) /* 64 of the least cells, which is a bit for each */

/* Four sizes for each doubling, so that a snapshot of a similar size can follow in the cell. */
static uint64_t cell_size(uint64_t bytes)
{
    if (bytes <= LEAST_CELL)
        return LEAST_CELL;
    uint64_t grain = (uint64_t)1 << (61 - __builtin_clzll(bytes));
    return (bytes + grain - 1) & ~(grain - 1);
}

covey_status slab_create(covey_transport *transport, covey_device device, uint64_t bytes,
                         snapshot_slab **made)
{
    uint64_t cell = cell_size(bytes), cells = cell < SHARED_BYTES ? SHARED_BYTES / cell : 1;
    snapshot_slab *slab = malloc(sizeof *slab);
    if (!slab)
        return fail_no_memory();
    *slab = (snapshot_slab){.device = device, .cell_bytes = cell, .bytes = cell * cells};
    slab->all_cells = slab->free_cells = UINT64_MAX >> (64 - cells);
    covey_status status = covey_buffer_alloc(
        transport, slab->bytes,
        COVEY_OPTIONS(covey_buffer_options, .device = device, .access = COVEY_READ), &slab->buffer);
    if (status != COVEY_OK) {
        free(slab);
        return status;
    }
    covey_buffer_disown(slab->buffer);
    *made = slab;
    return COVEY_OK;
}

covey_future *slab_destroy(snapshot_slab *slab)
{
    covey_future *dropped = covey_buffer_drop(slab->buffer, 0);
    free(slab);
    return dropped;
}

bool slab_suits(const snapshot_slab *slab, covey_device device, uint64_t bytes)
{
    return slab->free_cells && slab->device == device && slab->cell_bytes == cell_size(bytes);
}

uint64_t slab_claim(snapshot_slab *slab)
{
    unsigned cell = (unsigned)__builtin_ctzll(slab->free_cells);
    slab->free_cells &= ~((uint64_t)1 << cell);
    return cell * slab->cell_bytes;
}

void slab_return(snapshot_slab *slab, uint64_t offset)
{
    slab->free_cells |= (uint64_t)1 << (offset / slab->cell_bytes);
    slab->idle_since = clock_now();
}

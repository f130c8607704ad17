/*
 * A peer's buffers in this process's address space, and the keys that put them there.
 *
 * The driver exports whole allocations, so the buffers in one share a mapping. It closes with the
 * last of them, which is before their drops are acknowledged and so before the owner frees it.
 */
#pragma once

#include "base/map.h"

#include <covey/backend.h>
#include <pthread.h>

/* One peer's mappings. Zero it and set the rest. */
typedef struct {
    bool same_process;
    pthread_mutex_t lock; /* guards `shared` and the mappings' counts */
    id_map shared;
} mapping_table;

typedef struct mapping mapping;

typedef struct {
    mapping *mapping;
    uint64_t offset;
    covey_device home;  /* the GPU that it was mapped for; COVEY_HOST for host memory */
    covey_device owner; /* the GPU that holds it, by our ordinal; COVEY_HOST if we see none */
    char *data;         /* for `home`; host memory is pinned for every GPU */
} mapped_buffer;

covey_status mapping_export(const mapping_table *table, const covey_region *memory,
                            covey_parcel *keys);

covey_status mapping_import(mapping_table *table, const covey_handle *handle,
                            const covey_parcel *keys, mapped_buffer *remote);

/* May wait for running kernels. */
void mapping_release(mapping_table *table, const mapped_buffer *remote);

/*
 * Lets a GPU's kernels reach the buffer, and says whether they do. For memory of this process that
 * takes driver calls every time (see peer.h), so the calls of one batch share a `round`, and only
 * the first asks. `*round` starts as 0.
 */
bool mapping_reach(const mapped_buffer *remote, covey_device device, uint64_t *round);

/* The buffer's address for a GPU that mapping_reach() has let in, and otherwise for its `home`. */
char *mapping_address(const mapped_buffer *remote, covey_device device);

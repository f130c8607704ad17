/* Memory that is registered with this host's NICs, and the keys to a peer's. */
#pragma once

#include "base/map.h"
#include "rdma/backends/verbs/pairing.h"

#include <pthread.h>
#include <stdatomic.h>

/* A registration is cut where a NIC's max_mr_size demands it, in segments that count from a page.
 */
typedef struct {
    uint64_t origin;
    uint64_t segment_bytes;
    size_t segments;
    uint32_t *keys; /* each NIC's, for every segment in turn */
    uint32_t distances[NIC_MAX];
} nic_keys;

/* The key for `address` on one NIC. Lowers `bytes` to what that key covers. */
static inline uint32_t key_find(const nic_keys *table, size_t nic_index, uint64_t address,
                                uint64_t *bytes)
{
    if (table->segments == 1)
        return table->keys[nic_index];
    uint64_t offset = address - table->origin;
    uint64_t left = table->segment_bytes - offset % table->segment_bytes;
    *bytes = *bytes < left ? *bytes : left;
    return table->keys[nic_index * table->segments + offset / table->segment_bytes];
}

typedef struct {
    nic_keys local;
    struct ibv_mr **registered; /* laid out as the keys are */
    _Atomic uint32_t nics;      /* a bit for each NIC that has it; its store publishes those keys */
    pthread_mutex_t lock;       /* held to register it */
    char *data;
    uint64_t bytes;
    covey_device device;
    unsigned access;
    bool writable, by_dmabuf;
    const char *path; /* "dma-buf" or "peermem"; NULL for host memory */
    char reason[256]; /* why not a better path */

    uint64_t allocation; /* the GPU allocation whose buffers share it, if `users` is not 0 */
    size_t users;
} region;

/* The regions of one transport. */
typedef struct {
    const nic_set *nics;
    pthread_mutex_t lock;
    id_map shared; /* by GPU allocation */
} region_set;

/*
 * Registers memory with the NICs nearest to it. For GPU memory, failure is the reason to stage. The
 * region may be larger than `memory`.
 */
covey_status region_open(region_set *set, const covey_region *memory, region **opened);
void region_close(region_set *set, region *self);

/* Registers it with the other NICs too, as far as they take it. */
covey_status region_widen(const region_set *set, region *self);

/* From each NIC; DISTANCE_UNREACHABLE from those that it is not registered with. */
void region_distances(const region *self, uint32_t distances[NIC_MAX]);

/* A peer's buffer. */
typedef struct {
    nic_keys table;
    uint64_t address;
    uint32_t atomic_nics; /* a bit for each of its NICs that may do atomics */
} remote_keys;

/* The NICs through which atomics on this region stay atomic with each other; often none. */
uint32_t region_atomic_nics(const region *self, const nic_set *nics);

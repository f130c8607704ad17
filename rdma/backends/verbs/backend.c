/* The `verbs` backend: InfiniBand and RoCE, through libibverbs. docs/verbs.md describes it. */
#include "base/settings.h"
#include "base/status.h"
#include "rdma/backends/verbs/events.h"
#include "rdma/engine/backend_support.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Sixteen batches of 1 MiB keep a 400 Gb/s NIC busy for 0.3 ms while a thread wakes. */
#define BATCHES_FOR_EACH_NIC 16
#define FEWEST_BATCHES_FOR_EACH_LANE 4
#define BATCH_BYTES (1 << 20)
#define BATCH_ROWS 4096

typedef struct {
    nic_set nics;
    host_ports ports; /* as they were at the start, which is what peers pair with */
    region_set regions;
    event_thread events;
} verbs;

/* Lane i is one of the queue pairs of pairs[i / queue_pairs]. Most are never wanted, or made. */
typedef struct {
    verbs *backend;
    const covey_pair *ends;
    size_t peer_nics, pair_count;
    uint32_t queue_pairs;
    _Atomic(lane *) last_made; /* its store publishes the lane to verbs_poll() */
    nic_pair pairs[];
} verbs_link;

static covey_status verbs_serves(const covey_pair *pair, covey_device local, covey_device remote)
{
    (void)pair, (void)local, (void)remote;
    return nic_driver_check();
}

static void verbs_close(void *backend)
{
    verbs *self = backend;
    events_stop(&self->events);
    map_clear(&self->regions.shared);
    pthread_mutex_destroy(&self->regions.lock);
    nic_set_close(&self->nics);
    free(self);
}

static covey_status verbs_start(verbs *self, covey_parcel *greeting)
{
    const char *pairs = setting_text(SETTING_VERBS_PAIRS);
    COVEY_TRY(nic_set_open(&self->nics, NULL, NULL));
    COVEY_TRY(nic_set_describe(&self->nics, self->ports.ports));
    self->ports.queue_pairs = (uint32_t)setting_number(SETTING_VERBS_QUEUE_PAIRS);
    self->ports.count = self->nics.count;
    self->ports.mode = strcasecmp(pairs, "rails") == 0 ? PAIRING_RAILS
                       : strcasecmp(pairs, "all") == 0 ? PAIRING_ALL
                                                       : PAIRING_SUBNET;
    COVEY_TRY(greeting_write(&self->ports, greeting));
    return events_start(&self->events, &self->nics);
}

static covey_status verbs_open(covey_parcel *greeting, void **backend)
{
    verbs *self = calloc(1, sizeof *self);
    if (!self)
        return fail_no_memory();
    self->events.stop_fd = -1;
    self->regions.nics = &self->nics;
    pthread_mutex_init(&self->regions.lock, NULL);
    covey_status status = verbs_start(self, greeting);
    if (status == COVEY_OK)
        *backend = self;
    else
        verbs_close(self);
    return status;
}

static covey_status verbs_link_open(void *backend, const covey_pair *pair,
                                    const covey_parcel *greeting, covey_link_limits *limits,
                                    void **link)
{
    verbs *owner = backend;
    host_ports peer;
    COVEY_TRY(greeting_read(greeting, &peer));
    pairing plan = pairing_plan(&owner->ports, &peer, pair->first);
    if (!plan.count)
        return fail(COVEY_UNAVAILABLE,
                    "no RDMA port here has an address of the same kind as one of the peer's: "
                    "compare `covey doctor` on the two hosts");
    verbs_link *self = malloc(sizeof *self + plan.count * sizeof *plan.pairs);
    if (!self)
        return fail_no_memory();
    *self = (verbs_link){.backend = owner,
                         .ends = pair,
                         .peer_nics = peer.count,
                         .pair_count = plan.count,
                         .queue_pairs = MIN(owner->ports.queue_pairs, peer.queue_pairs)};
    memcpy(self->pairs, plan.pairs, plan.count * sizeof *plan.pairs);
    limits->lanes = (uint32_t)plan.count * self->queue_pairs;
    limits->depth = MAX(BATCHES_FOR_EACH_NIC / self->queue_pairs, FEWEST_BATCHES_FOR_EACH_LANE);
    limits->batch_bytes = BATCH_BYTES;
    limits->batch_rows = BATCH_ROWS;
    *link = self;
    return COVEY_OK;
}

static void verbs_link_close(void *link)
{
    verbs_link *self = link;
    for (lane *each = self->last_made, *next; each; each = next) {
        next = each->made_before;
        lane_destroy(each);
        free(each);
    }
    free(self);
}

/* Makes it the first time. NULL if memory has run out. */
static lane *lane_find(verbs_link *self, uint32_t index)
{
    lane *found = self->last_made;
    while (found && found->index != index)
        found = found->made_before;
    if (found || !(found = malloc(sizeof *found)))
        return found;
    nic_pair nics = self->pairs[index / self->queue_pairs];
    lane_init(found, self->ends, index, nics, &self->backend->events.groups[nics.ours]);
    found->made_before = self->last_made;
    self->last_made = found;
    return found;
}

static covey_status verbs_lane_open(void *link, uint32_t index, covey_parcel *offer, void **opened)
{
    lane *self = lane_find(link, index);
    if (!self)
        return fail_no_memory();
    COVEY_TRY(lane_open(self, offer));
    *opened = self;
    return COVEY_OK;
}

static covey_status verbs_lane_connect(void *opened, const covey_parcel *offer)
{
    return lane_connect(opened, offer);
}

static void verbs_lane_close(void *opened)
{
    lane_close(opened);
}

static void verbs_lane_costs(void *link, void *local, void *remote, uint32_t *costs)
{
    const verbs_link *self = link;
    const remote_keys *keys = remote;
    uint32_t distances[NIC_MAX] = {0}; /* an atomic has no region, and may go from any NIC */
    if (local)
        region_distances(local, distances);
    uint32_t able = local || !keys->atomic_nics ? UINT32_MAX : keys->atomic_nics;
    for (const nic_pair *pair = self->pairs; pair < self->pairs + self->pair_count; pair++) {
        uint32_t cost = able >> pair->theirs & 1
                            ? pairing_cost(*pair, distances, keys->table.distances)
                            : COVEY_LANE_UNUSABLE;
        for (uint32_t i = 0; i < self->queue_pairs; i++)
            *costs++ = cost;
    }
}

static covey_status verbs_region_open(void *backend, const covey_region *memory, void **opened)
{
    region *made;
    COVEY_TRY(region_open(&((verbs *)backend)->regions, memory, &made));
    *opened = made;
    return COVEY_OK;
}

static covey_status verbs_region_widen(void *backend, void *opened)
{
    return region_widen(&((verbs *)backend)->regions, opened);
}

static void verbs_region_close(void *backend, void *opened)
{
    region_close(&((verbs *)backend)->regions, opened);
}

static const char *verbs_region_path(void *opened)
{
    return ((const region *)opened)->path;
}

static covey_status verbs_keys_export(void *link, const covey_region *memory, void *opened,
                                      covey_parcel *keys, void **exported)
{
    *exported = NULL;
    return keys_write(opened, &((verbs_link *)link)->backend->nics, memory->data, keys);
}

static covey_status verbs_keys_import(void *link, const covey_handle *handle,
                                      const covey_parcel *keys, void **remote)
{
    remote_keys *read;
    COVEY_TRY(keys_read(keys, ((verbs_link *)link)->peer_nics, handle->bytes, &read));
    *remote = read;
    return COVEY_OK;
}

static void verbs_keys_release(void *link, void *remote)
{
    (void)link;
    free(remote);
}

static covey_status verbs_write(void *link, void *opened, covey_batch *batch)
{
    (void)link;
    return lane_submit(opened, LANE_WRITE, batch);
}

static covey_status verbs_read(void *link, void *opened, covey_batch *batch)
{
    (void)link;
    return lane_submit(opened, LANE_READ, batch);
}

static covey_status verbs_atomic(void *link, void *opened, covey_batch *batch)
{
    (void)link;
    if (!((const remote_keys *)batch->pieces->remote)->atomic_nics)
        return fail(COVEY_NOT_IMPLEMENTED, "the owner's NICs leave atomics to its CPU");
    return lane_submit(opened, LANE_ATOMIC, batch);
}

static covey_status verbs_probe(void *link, void *opened, covey_batch *batch)
{
    (void)link;
    return lane_submit(opened, LANE_PROBE, batch);
}

static void verbs_poll(void *link)
{
    verbs_link *self = link;
    list_node ended;
    list_init(&ended);
    for (lane *each = self->last_made; each; each = each->made_before) {
        if (atomic_load_explicit(&each->busy, memory_order_relaxed))
            lane_progress(each, &ended);
    }
    batches_succeed(&ended);
}

const covey_backend verbs_backend = {
    COVEY_BACKEND_HEAD,
    .name = "verbs",
    .rank = 200,
    .flags = COVEY_BACKEND_OWNER_ATOMICS | COVEY_BACKEND_FLUSH_GPU | COVEY_BACKEND_SLOW_SETUP |
             COVEY_BACKEND_WARN_FALLBACK,
    .serves = verbs_serves,
    .open = verbs_open,
    .close = verbs_close,
    .link_open = verbs_link_open,
    .link_close = verbs_link_close,
    .lane_open = verbs_lane_open,
    .lane_connect = verbs_lane_connect,
    .lane_close = verbs_lane_close,
    .region_open = verbs_region_open,
    .region_close = verbs_region_close,
    .keys_export = verbs_keys_export,
    .keys_import = verbs_keys_import,
    .keys_release = verbs_keys_release,
    .write = verbs_write,
    .read = verbs_read,
    .atomic = verbs_atomic,
    .poll = verbs_poll,
    .region_path = verbs_region_path,
    .lane_costs = verbs_lane_costs,
    .probe = verbs_probe,
    .region_widen = verbs_region_widen,
};

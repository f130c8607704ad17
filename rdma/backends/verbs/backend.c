/* The `verbs` backend: InfiniBand and RoCE, through libibverbs. docs/verbs.md describes it. */
#include "base/settings.h"
#include "base/status.h"
#include "rdma/backends/verbs/events.h"
#include "rdma/engine/backend_support.h"

#include <stdlib.h>
#include <string.h>

/* Sixteen batches of 1 MiB keep a 400 Gb/s NIC busy for 0.3 ms while a thread wakes. */
#define BATCHES_IN_FLIGHT 16
#define BATCH_BYTES (1 << 20)
#define BATCH_ROWS 1024

typedef struct {
    nic_set nics;
    host_ports ports; /* as they were at the start, which is what peers pair with */
    region_set regions;
    event_thread events;
} verbs;

typedef struct {
    verbs *backend;
    size_t peer_nics;
    pairing plan;
    lane lanes[];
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
    COVEY_TRY(nic_set_keep_active(&self->nics, self->ports.ports));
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
    verbs_link *self = malloc(sizeof *self + plan.count * sizeof(lane));
    if (!self)
        return fail_no_memory();
    *self = (verbs_link){owner, peer.count, plan};
    for (uint32_t i = 0; i < plan.count; i++)
        lane_init(&self->lanes[i], pair, i, plan.pairs[i],
                  &owner->events.groups[plan.pairs[i].ours]);
    limits->lanes = (uint32_t)plan.count;
    limits->depth = BATCHES_IN_FLIGHT;
    limits->batch_bytes = BATCH_BYTES;
    limits->batch_rows = BATCH_ROWS;
    *link = self;
    return COVEY_OK;
}

static void verbs_link_close(void *link)
{
    verbs_link *self = link;
    for (size_t i = 0; i < self->plan.count; i++)
        lane_destroy(&self->lanes[i]);
    free(self);
}

static covey_status verbs_lane_open(void *link, uint32_t index, covey_parcel *offer, void **opened)
{
    lane *self = &((verbs_link *)link)->lanes[index];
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

/* An atomic has no region. */
static const uint32_t *distances_of(const region *local)
{
    static const uint32_t anywhere[NIC_MAX];
    return local ? local->local.distances : anywhere;
}

static uint64_t verbs_usable_lanes(void *link, void *local, void *remote)
{
    const pairing *plan = &((const verbs_link *)link)->plan;
    const remote_keys *keys = remote;
    uint32_t able = local || !keys->atomic_nics ? UINT32_MAX : keys->atomic_nics;
    uint64_t usable = 0;
    for (size_t i = 0; i < plan->count; i++) {
        nic_pair pair = plan->pairs[i];
        if (distances_of(local)[pair.ours] != DISTANCE_UNREACHABLE &&
            keys->table.distances[pair.theirs] != DISTANCE_UNREACHABLE && able >> pair.theirs & 1)
            usable |= UINT64_C(1) << i;
    }
    return usable;
}

static uint64_t verbs_best_lanes(void *link, void *local, void *remote)
{
    return pairing_nearest(&((const verbs_link *)link)->plan,
                           verbs_usable_lanes(link, local, remote), distances_of(local),
                           ((const remote_keys *)remote)->table.distances);
}

static covey_status verbs_region_open(void *backend, const covey_region *memory, void **opened)
{
    region *made;
    COVEY_TRY(region_open(&((verbs *)backend)->regions, memory, &made));
    *opened = made;
    return COVEY_OK;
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

static void verbs_poll(void *link)
{
    verbs_link *self = link;
    list_node ended;
    list_init(&ended);
    for (size_t i = 0; i < self->plan.count; i++) {
        if (atomic_load_explicit(&self->lanes[i].busy, memory_order_relaxed))
            lane_progress(&self->lanes[i], &ended);
    }
    batches_succeed(&ended);
}

const covey_backend verbs_backend = {
    COVEY_BACKEND_HEAD,
    .name = "verbs",
    .rank = 200,
    .flags = COVEY_BACKEND_OWNER_ATOMICS | COVEY_BACKEND_FLUSH_GPU,
    .serves = verbs_serves,
    .open = verbs_open,
    .close = verbs_close,
    .link_open = verbs_link_open,
    .link_close = verbs_link_close,
    .lane_open = verbs_lane_open,
    .lane_connect = verbs_lane_connect,
    .lane_close = verbs_lane_close,
    .usable_lanes = verbs_usable_lanes,
    .best_lanes = verbs_best_lanes,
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
};

#include "rdma/backends/verbs/region.h"

#include "base/log.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/backends/verbs/libibverbs.h"
#include "rdma/gpu/memory.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Where the pages come from: a dma-buf in which the region starts at `offset`, or addresses. */
typedef struct {
    int fd;
    uint64_t offset;
    unsigned access;
} page_source;

static uint64_t page_bytes(void)
{
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

static void deregister_nic(region *self, size_t nic_index)
{
    struct ibv_mr **registered = self->registered + nic_index * self->local.segments;
    for (size_t i = 0; i < self->local.segments; i++) {
        int error = registered[i] ? libibverbs.ibv_dereg_mr(registered[i]) : 0;
        if (error)
            log_write(COVEY_LOG_ERROR, "a NIC keeps memory pinned (errno %d)", error);
        registered[i] = NULL;
    }
}

static void region_free(region *self, const nic_set *nics)
{
    for (size_t i = 0; self->registered && i < nics->count; i++)
        deregister_nic(self, i);
    pthread_mutex_destroy(&self->lock);
    free(self->registered);
    free(self->local.keys);
    free(self);
}

static region *region_new(const nic_set *nics, const covey_region *memory)
{
    void *data = memory->data;
    uint64_t bytes = memory->bytes, page = page_bytes(), largest = UINT64_MAX;
    for (size_t i = 0; i < nics->count; i++) {
        if (nics->nics[i].active && nics->nics[i].limits.max_mr_size < largest)
            largest = nics->nics[i].limits.max_mr_size;
    }
    region *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    *self = (region){.lock = PTHREAD_MUTEX_INITIALIZER,
                     .data = data,
                     .bytes = bytes,
                     .device = memory->device,
                     .writable = true};
    nic_keys *table = &self->local;
    table->origin = (uintptr_t)data / page * page;
    table->segment_bytes = largest < page ? page : largest / page * page;
    table->segments = ((uintptr_t)data + bytes - 1 - table->origin) / table->segment_bytes + 1;
    /* NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): a set has at least one NIC */
    table->keys = calloc(nics->count * table->segments, sizeof *table->keys);
    self->registered = calloc(nics->count * table->segments, sizeof(struct ibv_mr *));
    if (table->keys && self->registered)
        return self;
    region_free(self, nics);
    return NULL;
}

static struct ibv_mr *register_segment(const region *self, const nic *card, size_t segment,
                                       page_source source)
{
    uint64_t first = (uintptr_t)self->data, page = page_bytes();
    uint64_t start = self->local.origin + segment * self->local.segment_bytes;
    uint64_t bytes = first + self->bytes - start;
    bytes = bytes < self->local.segment_bytes ? bytes : self->local.segment_bytes;
    if (card->limits.atomic_cap == IBV_ATOMIC_NONE)
        source.access &= ~(unsigned)IBV_ACCESS_REMOTE_ATOMIC;
    if (source.fd >= 0)
        return libibverbs.ibv_reg_dmabuf_mr(card->domain, source.offset + start - first,
                                            (bytes + page - 1) / page * page, start, source.fd,
                                            (int)source.access);
    uint64_t skipped = segment ? 0 : first - start;
    return libibverbs.ibv_reg_mr_iova2(card->domain, self->data + (start + skipped - first),
                                       bytes - skipped, start + skipped, source.access);
}

/* Returns an errno. */
static int register_nic(region *self, const nic_set *nics, size_t nic_index, page_source source)
{
    for (size_t segment = 0; segment < self->local.segments; segment++) {
        size_t at = nic_index * self->local.segments + segment;
        self->registered[at] = register_segment(self, &nics->nics[nic_index], segment, source);
        if (!self->registered[at]) {
            int error = errno ? errno : EIO;
            deregister_nic(self, nic_index);
            return error;
        }
        self->local.keys[at] = self->registered[at]->lkey;
    }
    return 0;
}

/*
 * Succeeds if any of the `wanted` NICs takes the memory, since not all can reach a GPU, and one may
 * be out of keys. Reaching the memlock limit fails them all: a part would use it up for nothing.
 */
static covey_status register_with(region *self, const nic_set *nics, uint32_t wanted,
                                  page_source source, int *error)
{
    char what[64];
    (void)snprintf(what, sizeof what, "register %" PRIu64 " bytes", self->bytes);
    covey_status status = COVEY_OK;
    uint32_t taken = 0;
    bool limited = false;
    for (size_t i = 0; i < nics->count && !limited; i++) {
        if (!(wanted >> i & 1))
            continue;
        *error = register_nic(self, nics, i, source);
        taken |= (uint32_t) !*error << i;
        if (*error)
            status = nic_fail_pinning(&nics->nics[i], *error, what);
        limited = status == COVEY_NO_MEMORY && memlock_limit() != UINT64_MAX;
    }
    if (taken && !limited) {
        self->nics |= taken;
        return COVEY_OK;
    }
    for (size_t i = 0; i < nics->count; i++)
        if (taken >> i & 1)
            deregister_nic(self, i);
    return status;
}

static uint32_t nics_within(const region *self, const nic_set *nics, uint32_t distance)
{
    uint32_t within = 0;
    for (size_t i = 0; i < nics->count; i++)
        within |= (uint32_t)(nics->nics[i].active && self->local.distances[i] <= distance) << i;
    return within;
}

/* With COVEY_VERBS_ATOMICS=nic, the one NIC that does them; else none. */
static uint32_t sole_atomic_nic(const nic_set *nics)
{
    if (strcasecmp(setting_text(SETTING_VERBS_ATOMICS), "nic") != 0)
        return 0;
    for (size_t i = 0; i < nics->count; i++)
        if (nics->nics[i].active && nics->nics[i].limits.atomic_cap != IBV_ATOMIC_NONE)
            return 1U << i;
    return 0;
}

/* With the nearest NICs; or with the others, if all of those refuse. */
static covey_status register_near(region *self, const nic_set *nics, page_source source, int *error)
{
    uint32_t least = UINT32_MAX;
    for (size_t i = 0; i < nics->count; i++)
        if (nics->nics[i].active && self->local.distances[i] < least)
            least = self->local.distances[i];
    uint32_t near = nics_within(self, nics, least) | sole_atomic_nic(nics);
    uint32_t others = nics_within(self, nics, UINT32_MAX) & ~near;
    self->access = source.access;
    covey_status status = register_with(self, nics, near, source, error);
    return status == COVEY_OK || !others ? status
                                         : register_with(self, nics, others, source, error);
}

/* Peers may always read: that is how a writer learns that its bytes have landed. */
static unsigned access_for(bool peers_write)
{
    bool relaxed = strcasecmp(setting_text(SETTING_VERBS_RELAXED_ORDERING), "on") == 0;
    return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
           (peers_write ? IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC : 0) |
           (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
}

static void measure_distances(region *self, const nic_set *nics, bus_location memory)
{
    for (size_t i = 0; i < nics->count; i++)
        self->local.distances[i] =
            location_distance("/sys", &memory, &nics->nics[i].location) + nics->nics[i].handicap;
}

static covey_status measure_gpu_distances(region *self, const nic_set *nics)
{
    char address[GPU_PCI_BYTES];
    bool placed = gpu_pci_address(self->device, address) == COVEY_OK;
    measure_distances(self, nics,
                      placed ? location_of_pci("/sys", address) : (bus_location){.node = -1});
    for (size_t i = 0; placed && i < nics->count; i++) {
        bool assigned;
        COVEY_TRY(nic_is_assigned(setting_text(SETTING_VERBS_GPU_NICS), &nics->nics[i], address,
                                  &assigned));
        if (assigned)
            self->local.distances[i] = 0;
    }
    return COVEY_OK;
}

static covey_status register_host(region *self, const nic_set *nics, const covey_region *memory)
{
    int error = 0;
    page_source source = {.fd = -1, .access = access_for(memory->access & COVEY_WRITE)};
    measure_distances(self, nics, location_of_memory(self->data, self->bytes));
    covey_status status = register_near(self, nics, source, &error);
    if (status != COVEY_OK && error == EFAULT && !(memory->access & COVEY_WRITE)) {
        source.access &= ~(unsigned)IBV_ACCESS_LOCAL_WRITE;
        self->writable = false;
        status = register_near(self, nics, source, &error);
    }
    if (status != COVEY_OK && error == EFAULT)
        return fail(COVEY_INVALID,
                    "%s; it must be mapped, and if read-only registered with COVEY_READ alone",
                    covey_error());
    return status;
}

static covey_status register_dmabuf(region *self, const nic_set *nics, covey_device device)
{
    page_source source = {.access = access_for(true)};
    COVEY_TRY(gpu_export_dmabuf(device, self->data, self->bytes, &source.fd, &source.offset));
    covey_status status = register_near(self, nics, source, &(int){0});
    (void)close(source.fd);
    self->by_dmabuf = status == COVEY_OK;
    return status;
}

/* No call says whether dma-buf or peermem works, so each is tried in turn. */
static covey_status register_gpu(region *self, const nic_set *nics, covey_device device)
{
    const char *wanted = setting_text(SETTING_VERBS_GPU_PATH);
    bool any = strcasecmp(wanted, "auto") == 0;
    (void)snprintf(self->reason, sizeof self->reason, "COVEY_VERBS_GPU_PATH is %s", wanted);
    if (strcasecmp(wanted, "staged") == 0)
        return fail(COVEY_DENIED, "%s", self->reason);
    COVEY_TRY(gpu_prepare_for_nic(device, self->data));
    COVEY_TRY(measure_gpu_distances(self, nics));

    /* A shortage is reported as one, so that the buffer is tried again later. */
    covey_status refusal = COVEY_UNAVAILABLE;
    if (any || strcasecmp(wanted, "dmabuf") == 0) {
        covey_status status = register_dmabuf(self, nics, device);
        self->path = status == COVEY_OK ? "dma-buf" : NULL;
        refusal = status == COVEY_NO_MEMORY ? status : refusal;
        (void)snprintf(self->reason, sizeof self->reason, "%s", self->path ? "" : covey_error());
    }
    if (!self->path && !any && strcasecmp(wanted, "peermem") != 0)
        return fail(refusal, "no dma-buf (%s), and COVEY_VERBS_GPU_PATH is %s", self->reason,
                    wanted);
    if (!self->path) {
        page_source source = {.fd = -1, .access = access_for(true)};
        covey_status status = register_near(self, nics, source, &(int){0});
        if (status != COVEY_OK)
            return fail(status == COVEY_NO_MEMORY ? status : refusal,
                        "no dma-buf (%s) and no peermem (%s); for GPUDirect RDMA use NVIDIA's open "
                        "kernel modules on Linux 5.12 or later, or `modprobe nvidia-peermem`",
                        self->reason, covey_error());
        self->path = "peermem";
    }
    log_write(COVEY_LOG_DEBUG, "NICs reach %" PRIu64 " bytes of GPU %d by %s%s%s", self->bytes,
              device - 1, self->path, *self->reason ? ": " : "", self->reason);
    return COVEY_OK;
}

/* Several buffers may share the region, and ask at once. */
static covey_status region_register(region *self, const nic_set *nics, const covey_region *memory)
{
    pthread_mutex_lock(&self->lock);
    covey_status status = self->nics                     ? COVEY_OK
                          : memory->device == COVEY_HOST ? register_host(self, nics, memory)
                                                         : register_gpu(self, nics, memory->device);
    pthread_mutex_unlock(&self->lock);
    return status;
}

/*
 * Frameworks carve thousands of tensors from a few allocations, or chunks of VMM memory, and a
 * registration is slow. NULL if the buffer does not lie within one.
 */
static region *share_allocation(region_set *set, const covey_region *memory)
{
    gpu_allocation allocation;
    if (gpu_allocation_of(memory->device, memory->data, &allocation) != COVEY_OK ||
        (uint64_t)((char *)memory->data - allocation.base) + memory->bytes > allocation.bytes)
        return NULL;
    covey_region whole = *memory;
    whole.data = allocation.base;
    whole.bytes = allocation.bytes;

    pthread_mutex_lock(&set->lock);
    region *self = map_get(&set->shared, allocation.id);
    if (self && (self->data != whole.data || self->bytes != whole.bytes)) {
        self = NULL;
    } else if (!self && (self = region_new(set->nics, &whole)) &&
               map_put(&set->shared, allocation.id, self) != COVEY_OK) {
        region_free(self, set->nics);
        self = NULL;
    }
    if (self) {
        self->allocation = allocation.id;
        self->users++;
    }
    pthread_mutex_unlock(&set->lock);
    return self;
}

covey_status region_open(region_set *set, const covey_region *memory, region **opened)
{
    region *self = memory->device == COVEY_HOST ? NULL : share_allocation(set, memory);
    if (self && region_register(self, set->nics, memory) == COVEY_OK) {
        *opened = self;
        return COVEY_OK;
    }
    /* The GPU's window on the PCI bus may have room for the buffer, and not for its allocation. */
    if (self)
        region_close(set, self);
    if (!(self = region_new(set->nics, memory)))
        return fail_no_memory();
    covey_status status = region_register(self, set->nics, memory);
    if (status == COVEY_OK)
        *opened = self;
    else
        region_free(self, set->nics);
    return status;
}

static covey_status register_rest(region *self, const nic_set *nics)
{
    uint32_t rest = nics_within(self, nics, UINT32_MAX) & ~self->nics;
    page_source source = {.fd = -1, .access = self->access};
    if (!rest)
        return COVEY_OK;
    if (self->by_dmabuf)
        COVEY_TRY(
            gpu_export_dmabuf(self->device, self->data, self->bytes, &source.fd, &source.offset));
    covey_status status = register_with(self, nics, rest, source, &(int){0});
    if (source.fd >= 0)
        (void)close(source.fd);
    return status;
}

covey_status region_widen(const region_set *set, region *self)
{
    pthread_mutex_lock(&self->lock);
    covey_status status = register_rest(self, set->nics);
    pthread_mutex_unlock(&self->lock);
    /* NICs that cannot reach the memory at all leave it as wide as it gets. */
    return status == COVEY_NO_MEMORY ? status : COVEY_OK;
}

void region_distances(const region *self, uint32_t distances[NIC_MAX])
{
    uint32_t nics = self->nics;
    for (size_t i = 0; i < NIC_MAX; i++)
        distances[i] = nics >> i & 1 ? self->local.distances[i] : DISTANCE_UNREACHABLE;
}

void region_close(region_set *set, region *self)
{
    pthread_mutex_lock(&set->lock);
    if (self->users == 1)
        (void)map_remove(&set->shared, self->allocation);
    bool last = !self->users || --self->users == 0;
    pthread_mutex_unlock(&set->lock);
    if (last)
        region_free(self, set->nics);
}

/*
 * Most NICs make an atomic indivisible only against their own atomics, not another NIC's or a
 * CPU's. The NIC for those must not depend on the buffer, because buffers may overlap.
 */
uint32_t region_atomic_nics(const region *self, const nic_set *nics)
{
    uint32_t coherent = 0;
    for (size_t i = 0; i < nics->count; i++)
        coherent |= (uint32_t)(nics->nics[i].limits.atomic_cap == IBV_ATOMIC_GLOB) << i;
    return sole_atomic_nic(nics) ?: self->path ? 0 : coherent;
}

#include "rdma/backends/verbs/diagnose.h"

#include "base/status.h"
#include "rdma/backends/verbs/region.h"
#include "rdma/gpu/memory.h"

#include <covey/cuda.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define TRIAL_BYTES (2 << 20)
#define TEXT_BYTES 1024

typedef struct {
    verbs_finding_fn *report;
    void *arg;
} finding_sink;

static void report_skipped(void *arg, const char *device, const char *why)
{
    const finding_sink *sink = arg;
    sink->report(sink->arg, VERBS_WARNING, device, why);
}

static void report_port(const finding_sink *sink, const nic *card)
{
    nic_port port;
    uint16_t partition;
    if (nic_query(card, &port) != COVEY_OK) {
        sink->report(sink->arg, VERBS_WARNING, card->name, covey_error());
        return;
    }
    if (nic_pkey_index(card, &partition) != COVEY_OK) {
        sink->report(sink->arg, VERBS_FAULT, card->name, covey_error());
        return;
    }
    const gid_address *best = &port.gids.entries[0];
    bool routable = gid_is_routable(best->kind);
    char text[TEXT_BYTES], address[GID_TEXT_BYTES], lid[16] = "", node[32] = "", speed[32] = "";
    if (port.megabits)
        (void)snprintf(speed, sizeof speed, ", %g Gb/s", port.megabits / 1000.0);
    if (best->kind == GID_INFINIBAND)
        (void)snprintf(lid, sizeof lid, ", LID %u", port.lid);
    if (card->location.node >= 0)
        (void)snprintf(node, sizeof node, ", NUMA node %d", card->location.node);
    (void)snprintf(text, sizeof text, "active, GID %u is %s%s, MTU %u%s%s%s", best->index,
                   gid_text(best, address), lid, 128U << port.mtu, speed, node,
                   routable ? ""
                            : "; that crosses no router: give the interface an IP address, and "
                              "unset COVEY_VERBS_GID_INDEX");
    sink->report(sink->arg, routable ? VERBS_GOOD : VERBS_WARNING, card->name, text);
}

static void report_memlock(const finding_sink *sink, const nic_set *nics)
{
    region_set regions = {.nics = nics, .lock = PTHREAD_MUTEX_INITIALIZER};
    covey_region memory = {
        sizeof memory, calloc(1, TRIAL_BYTES), TRIAL_BYTES, COVEY_HOST, COVEY_WRITE, -1};
    region *probe;
    covey_status status = memory.data ? region_open(&regions, &memory, &probe) : fail_no_memory();
    if (status == COVEY_OK)
        region_close(&regions, probe);
    free(memory.data);

    char text[TEXT_BYTES];
    (void)snprintf(text, sizeof text,
                   "%" PRIu64 " KiB, which binds all but root, and counts a buffer once for each "
                   "NIC in use; " MEMLOCK_REMEDY,
                   memlock_limit() / 1024);
    if (status != COVEY_OK)
        sink->report(sink->arg, VERBS_FAULT, "memlock", covey_error());
    else if (memlock_limit() != UINT64_MAX)
        sink->report(sink->arg, VERBS_WARNING, "memlock", text);
    else
        sink->report(sink->arg, VERBS_GOOD, "memlock", "unlimited");
}

static covey_status probe_gpu(const nic_set *nics, covey_device device, char *text, size_t capacity)
{
    region_set regions = {.nics = nics, .lock = PTHREAD_MUTEX_INITIALIZER};
    covey_region memory = {sizeof memory, NULL, TRIAL_BYTES, device, COVEY_WRITE, -1};
    COVEY_TRY(gpu_alloc(device, memory.bytes, &memory.data));
    region *probe;
    covey_status status = region_open(&regions, &memory, &probe);
    if (status == COVEY_OK) {
        uint32_t distances[NIC_MAX];
        region_distances(probe, distances);
        size_t nearest = 0;
        for (size_t i = 1; i < nics->count; i++)
            nearest = distances[i] < distances[nearest] ? i : nearest;
        (void)snprintf(
            text, capacity, "%s; nearest %s, %s%s%s", probe->path, nics->nics[nearest].name,
            distance_text(distances[nearest] ? distances[nearest] - nics->nics[nearest].handicap
                                             : 0),
            *probe->reason ? "; no dma-buf: " : "", probe->reason);
        region_close(&regions, probe);
    }
    map_clear(&regions.shared);
    gpu_free(device, memory.data);
    return status;
}

static void report_gpus(const finding_sink *sink, const nic_set *nics)
{
    int32_t count = 0;
    if (covey_cuda_device_count(&count) != COVEY_OK)
        return;
    for (int32_t ordinal = 0; ordinal < count; ordinal++) {
        char subject[32], text[TEXT_BYTES];
        (void)snprintf(subject, sizeof subject, "GPUDirect, GPU %d", ordinal);
        bool direct = probe_gpu(nics, COVEY_GPU(ordinal), text, sizeof text) == COVEY_OK;
        if (!direct)
            (void)snprintf(text, sizeof text, "staged through host memory: %s", covey_error());
        sink->report(sink->arg, direct ? VERBS_GOOD : VERBS_WARNING, subject, text);
    }
}

bool verbs_diagnose(verbs_finding_fn *report, void *arg)
{
    finding_sink sink = {report, arg};
    nic_set nics;
    nic_port ports[NIC_MAX];
    if (nic_set_open(&nics, report_skipped, &sink) != COVEY_OK) {
        char text[TEXT_BYTES];
        (void)snprintf(text, sizeof text, "%s; transfers between hosts use tcp", covey_error());
        report(arg, VERBS_WARNING, "RDMA", text);
        return false;
    }
    for (size_t i = 0; i < nics.count; i++)
        report_port(&sink, &nics.nics[i]);
    bool usable = nic_set_describe(&nics, ports) == COVEY_OK;
    if (usable) {
        report_memlock(&sink, &nics);
        report_gpus(&sink, &nics);
    } else {
        report(arg, VERBS_FAULT, "RDMA", covey_error());
    }
    nic_set_close(&nics);
    return usable;
}

covey_status verbs_probe_gpu(covey_device device, char *text, size_t capacity)
{
    nic_set nics;
    nic_port ports[NIC_MAX];
    COVEY_TRY(nic_set_open(&nics, NULL, NULL));
    covey_status status = nic_set_describe(&nics, ports);
    if (status == COVEY_OK)
        status = probe_gpu(&nics, device, text, capacity);
    nic_set_close(&nics);
    return status;
}

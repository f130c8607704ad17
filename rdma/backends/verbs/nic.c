#include "rdma/backends/verbs/nic.h"

#include "base/log.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/backends/verbs/libibverbs.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

/* An address handle names its GID in eight bits. */
#define GID_INDEX_LIMIT 256

bool nic_is_wanted(const char *filter, const char *device, unsigned port)
{
    char full[NIC_NAME_BYTES];
    (void)snprintf(full, sizeof full, "%s:%u", device, port);
    filter += strspn(filter, " ");
    bool excluding = *filter == '^' || !*filter;
    for (const char *word = filter; *word;) {
        word += strspn(word, "^, ");
        size_t length = strcspn(word, ", ");
        const char *name = memchr(word, ':', length) ? full : device;
        if (strlen(name) == length && memcmp(name, word, length) == 0)
            return !excluding;
        word += length;
    }
    return excluding;
}

/*
 * Parses a PCI address, or returns false. Addresses are compared as numbers, because sysfs writes
 * the domain with four digits, and nvidia-smi with eight.
 */
static bool pci_number(const char *text, const char **end, uint64_t *number)
{
    *number = 0;
    for (const char *separator = "::.";; separator++) {
        char *after;
        *number = *number << 8 | strtoul(text, &after, 16);
        *end = after;
        if (after == text || !*separator || *after != *separator)
            return after != text && !*separator;
        text = after + 1;
    }
}

covey_status nic_is_assigned(const char *assignments, const nic *self, const char *gpu,
                             bool *assigned)
{
    uint64_t wanted = UINT64_MAX, given;
    const char *at;
    (void)pci_number(gpu, &at, &wanted);
    *assigned = false;
    for (at = assignments; *(at += strspn(at, ", "));) {
        size_t length = pci_number(at, &at, &given) && *at == '=' ? strcspn(++at, ", ") : 0;
        if (!length)
            return fail(COVEY_INVALID,
                        "COVEY_VERBS_GPU_NICS: \"%s\" is not a list such as 0001:00:00.0=mlx5_0",
                        assignments);
        *assigned |= given == wanted && strncmp(self->name, at, length) == 0 &&
                     (self->name[length] == ':' || !self->name[length]);
        at += length;
    }
    return COVEY_OK;
}

uint64_t memlock_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return UINT64_MAX;
    return limit.rlim_cur;
}

covey_status nic_fail_pinning(const nic *self, int error, const char *what)
{
    uint64_t limit = memlock_limit();
    /* The kernel answers EPERM when the limit is zero. */
    if ((error == ENOMEM && limit != UINT64_MAX) || (error == EPERM && limit == 0))
        return fail(COVEY_NO_MEMORY,
                    "%s cannot %s: the memlock limit is %" PRIu64 " KiB, and each NIC's "
                    "registration counts against it; " MEMLOCK_REMEDY,
                    self->name, what, limit / 1024);
    return fail_errno(error, "%s cannot %s", self->name, what);
}

static int fork_error;

/*
 * Before Linux 5.12 a fork can leave a NIC using the child's copy of a page, so that transfers
 * succeed with wrong bytes. ibv_fork_init() prevents that, but only before the process's first
 * registration, which may have been another library's.
 */
static void prepare_for_fork(void)
{
    if (libibverbs.ibv_is_fork_initialized() == IBV_FORK_DISABLED)
        fork_error = libibverbs.ibv_fork_init();
}

static void nic_close(nic *self)
{
    if (self->domain)
        (void)libibverbs.ibv_dealloc_pd(self->domain);
    if (self->context)
        (void)libibverbs.ibv_close_device(self->context);
    *self = (nic){0};
}

static covey_status nic_open(struct ibv_device *device, uint8_t port, nic *self)
{
    *self = (nic){.port = port, .location = location_of_nic("/sys", device->name)};
    (void)snprintf(self->name, sizeof self->name, "%s:%u", device->name, port);
    if (device->transport_type != IBV_TRANSPORT_IB)
        return fail(COVEY_UNAVAILABLE, "it is neither InfiniBand nor RoCE; iWARP and EFA use tcp");
    self->context = libibverbs.ibv_open_device(device);
    if (!self->context)
        return fail_errno(errno, "cannot open /dev/infiniband/%s (a container must be given it)",
                          device->dev_name);
    int error = libibverbs.ibv_query_device(self->context, &self->limits);
    if (error)
        return fail_errno(error, "cannot query it");
    self->domain = libibverbs.ibv_alloc_pd(self->context);
    return self->domain ? COVEY_OK : nic_fail_pinning(self, errno, "make a protection domain");
}

static covey_status add_ports(nic_set *set, struct ibv_device *device, const char *filter)
{
    for (unsigned port = 1, ports = 1; port <= ports; port++) {
        /* Only an open device tells how many ports it has. */
        bool any_wanted = false;
        for (unsigned other = port; other <= UINT8_MAX && !any_wanted; other++)
            any_wanted = nic_is_wanted(filter, device->name, other);
        if (!any_wanted)
            break;
        if (set->count == NIC_MAX)
            return fail(COVEY_LIMIT, "at most %d ports are used; choose with COVEY_VERBS_DEVICES",
                        NIC_MAX);
        nic *next = &set->nics[set->count];
        covey_status status = nic_open(device, (uint8_t)port, next);
        ports = next->limits.phys_port_cnt;
        if (status == COVEY_OK && nic_is_wanted(filter, device->name, port))
            set->count++;
        else
            nic_close(next);
        COVEY_TRY(status);
    }
    return COVEY_OK;
}

/* Peers pair NICs by position. Names follow the order of probing, so the slot counts first. */
static int compare_nics(const void *a, const void *b)
{
    const nic *left = a, *right = b;
    return strcmp(left->location.path, right->location.path) ?: strverscmp(left->name, right->name);
}

covey_status nic_driver_check(void)
{
    if (access("/sys/class/infiniband_verbs", F_OK) == 0)
        return libibverbs_load();
    return fail(COVEY_UNAVAILABLE,
                "this host has no RDMA device (if it has, `modprobe ib_uverbs`)");
}

covey_status nic_set_open(nic_set *set, nic_skipped_fn *skipped, void *arg)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    set->count = 0;
    COVEY_TRY(nic_driver_check());
    int count = 0;
    struct ibv_device **devices = libibverbs.ibv_get_device_list(&count);
    if (!devices || !count) {
        if (devices)
            libibverbs.ibv_free_device_list(devices);
        return fail(COVEY_UNAVAILABLE, "libibverbs finds no RDMA device; if there is one, install "
                                       "ibverbs-providers, and give a container /dev/infiniband");
    }
    pthread_once(&once, prepare_for_fork);
    if (fork_error) {
        libibverbs.ibv_free_device_list(devices);
        return fail(COVEY_UNAVAILABLE,
                    "a fork() would make transfers move wrong bytes, since ibv_fork_init() failed "
                    "with error %d, as it does after another library has registered memory; set "
                    "RDMAV_FORK_SAFE=1, or use Linux 5.12 or later",
                    fork_error);
    }

    const char *filter = setting_text(SETTING_VERBS_DEVICES);
    char why[512];
    (void)snprintf(why, sizeof why, "COVEY_VERBS_DEVICES=%s leaves none; one here is %s", filter,
                   devices[0]->name);
    for (int i = 0; i < count; i++) {
        if (add_ports(set, devices[i], filter) == COVEY_OK)
            continue;
        (void)snprintf(why, sizeof why, "%s: %s", devices[i]->name, covey_error());
        log_write(COVEY_LOG_INFO, "not using %s", why);
        if (skipped)
            skipped(arg, devices[i]->name, covey_error());
    }
    libibverbs.ibv_free_device_list(devices);
    qsort(set->nics, set->count, sizeof *set->nics, compare_nics);
    return set->count ? COVEY_OK : fail(COVEY_UNAVAILABLE, "no RDMA device can be used: %s", why);
}

void nic_set_close(nic_set *set)
{
    while (set->count)
        nic_close(&set->nics[--set->count]);
}

covey_status nic_set_describe(nic_set *set, nic_port ports[NIC_MAX])
{
    uint32_t fastest = 0;
    bool any = false;
    for (size_t i = 0; i < set->count; i++) {
        set->nics[i].active = nic_query(&set->nics[i], &ports[i]) == COVEY_OK;
        any |= set->nics[i].active;
        if (set->nics[i].active)
            fastest = MAX(fastest, ports[i].megabits);
        else
            log_write(COVEY_LOG_INFO, "%s", covey_error());
    }
    for (size_t i = 0; i < set->count; i++)
        set->nics[i].handicap = speed_handicap(ports[i].megabits, fastest);
    return any ? COVEY_OK : fail(COVEY_UNAVAILABLE, "no RDMA port is usable: %s", covey_error());
}

static covey_status read_gids(const nic *self, int length, int forced, gid_list *gids)
{
    /* The kernel gives the filled entries of all the device's ports together. */
    size_t capacity = (size_t)length * self->limits.phys_port_cnt + 1, count = 0;
    struct ibv_gid_entry *table = calloc(capacity, sizeof *table);
    if (!table)
        return fail_no_memory();
    ssize_t filled =
        libibverbs._ibv_query_gid_table(self->context, table, capacity, 0, sizeof *table);
    for (ssize_t i = 0; i < filled; i++) {
        if (table[i].port_num == self->port && table[i].gid_index < GID_INDEX_LIMIT)
            table[count++] = table[i];
    }
    struct ifaddrs *own;
    if (forced < 0 && getifaddrs(&own) == 0) {
        count = gid_keep_own(table, count, own);
        freeifaddrs(own);
    }
    *gids = gid_shortlist(table, count, forced);
    free(table);
    return filled < 0 ? fail_errno((int)-filled, "cannot read the GIDs of %s", self->name)
                      : COVEY_OK;
}

covey_status nic_query(const nic *self, nic_port *port)
{
    *port = (nic_port){0};
    struct ibv_port_attr state = {0};
    /* The function, not the macro of that name. It fills in `state` as far as `flags`. */
    int error = (libibverbs.ibv_query_port)(self->context, self->port,
                                            (struct _compat_ibv_port_attr *)&state);
    if (error)
        return fail_errno(error, "cannot query %s", self->name);
    int forced = (int)setting_number(SETTING_VERBS_GID_INDEX);
    bool ethernet = state.link_layer == IBV_LINK_LAYER_ETHERNET;
    bool up = state.state == IBV_PORT_ACTIVE || state.state == IBV_PORT_ACTIVE_DEFER;
    *port = (nic_port){
        .needs_grh = ethernet || (state.flags & IBV_QPF_GRH_REQUIRED),
        .lid = state.lid,
        .mtu = state.active_mtu,
        .message_bytes = state.max_msg_sz,
        .reads = (uint32_t)self->limits.max_qp_rd_atom,
        .megabits = port_megabits(state.active_speed, state.active_width),
    };
    memcpy(port->name, self->name, sizeof port->name);
    if (!up)
        return fail(COVEY_UNAVAILABLE, "%s is not active: %s", self->name,
                    state.state == IBV_PORT_DOWN || ethernet
                        ? "check its cable, and that its interface is up"
                        : "start a subnet manager, such as opensm");
    /* Such as Azure's front-end NIC, which is there beside the real ones. */
    if (port->message_bytes < sizeof(uint64_t) || !port->reads)
        return fail(COVEY_UNAVAILABLE, "%s does no RDMA reads, so it is left out", self->name);
    COVEY_TRY(read_gids(self, state.gid_tbl_len, forced, &port->gids));
    if (!port->gids.count && forced >= 0)
        return fail(COVEY_UNAVAILABLE, "%s has no GID %d: correct or unset COVEY_VERBS_GID_INDEX",
                    self->name, forced);
    if (!port->gids.count)
        return fail(COVEY_UNAVAILABLE, "%s has no GID: give its interface an IP address",
                    self->name);
    return COVEY_OK;
}

covey_status nic_pkey_index(const nic *self, uint16_t *index)
{
    const char *text = setting_text(SETTING_VERBS_PKEY);
    *index = 0;
    if (!*text)
        return COVEY_OK;
    char *end;
    unsigned long key = strtoul(text, &end, 16);
    if (*end || !(key & 0x7fff) || key > UINT16_MAX)
        return fail(COVEY_INVALID, "COVEY_VERBS_PKEY: \"%s\" is not a key such as 0x8001", text);
    /* The top bit says full membership, which reaches more peers than limited. */
    int found =
        libibverbs.ibv_get_pkey_index(self->context, self->port, htobe16((uint16_t)(key | 0x8000)));
    if (found < 0)
        found = libibverbs.ibv_get_pkey_index(self->context, self->port,
                                              htobe16((uint16_t)(key & 0x7fff)));
    if (found < 0)
        return fail(COVEY_UNAVAILABLE,
                    "%s is not in partition %s: correct COVEY_VERBS_PKEY, or the subnet manager",
                    self->name, text);
    *index = (uint16_t)found;
    return COVEY_OK;
}

/* This host's RDMA ports. Each is a "NIC" here, with its own context and protection domain. */
#pragma once

#include "rdma/backends/verbs/gid.h"
#include "rdma/backends/verbs/topology.h"

#define NIC_MAX 32
#define NIC_NAME_BYTES (IBV_SYSFS_NAME_MAX + 4)

/* What a peer must know to address a port. Subnet managers and DHCP change it: query it afresh. */
typedef struct {
    char name[NIC_NAME_BYTES];
    bool needs_grh;
    uint16_t lid;
    enum ibv_mtu mtu;
    uint32_t message_bytes; /* the longest work request */
    uint32_t reads;         /* reads and atomics that it answers at once */
    uint32_t megabits;      /* a second; 0 if unknown, and for a peer's port */
    gid_list gids;          /* empty if the port cannot be used */
} nic_port;

typedef struct {
    char name[NIC_NAME_BYTES]; /* "mlx5_0:1" */
    uint8_t port;
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_device_attr limits;
    bus_location location;
    bool active;       /* these two are set by nic_set_describe() */
    unsigned handicap; /* added to its distance from any memory, if the host has faster ports */
} nic;

typedef struct {
    nic nics[NIC_MAX];
    size_t count;
} nic_set;

/* Whether a value of COVEY_VERBS_DEVICES lets a port in. */
bool nic_is_wanted(const char *filter, const char *device, unsigned port);

/*
 * Opens every wanted port, active or not. Fails with COVEY_UNAVAILABLE and the remedy if there is
 * none. `skipped`, which may be NULL, is told of each device that cannot be used.
 */
typedef void nic_skipped_fn(void *arg, const char *device, const char *why);
covey_status nic_set_open(nic_set *set, nic_skipped_fn *skipped, void *arg);
void nic_set_close(nic_set *set);

/*
 * Describes every port, and fails if nic_query() refuses them all. One that it refuses keeps its
 * place, so that the others still meet their counterparts at a peer.
 */
covey_status nic_set_describe(nic_set *set, nic_port ports[NIC_MAX]);

/* Whether a value of COVEY_VERBS_GPU_NICS puts the port beside the GPU at a PCI address. */
covey_status nic_is_assigned(const char *assignments, const nic *self, const char *gpu,
                             bool *assigned);

/* Loads libibverbs, or fails at once on a host with no RDMA driver. Opens no device. */
covey_status nic_driver_check(void);

/* Fails, with the remedy, if the port is down, has no address, or has no RDMA reads. */
covey_status nic_query(const nic *self, nic_port *port);

/* The index of COVEY_VERBS_PKEY in the port's table. */
covey_status nic_pkey_index(const nic *self, uint16_t *index);

/* Fails for a verbs call that pins memory, naming the memlock limit if that may be the cause. */
covey_status nic_fail_pinning(const nic *self, int error, const char *what);

/* The locked bytes that this process may have; UINT64_MAX if nothing limits it. */
uint64_t memlock_limit(void);

#define MEMLOCK_REMEDY                                                                             \
    "raise it with `ulimit -l unlimited` (limits.conf: memlock; systemd: LimitMEMLOCK=infinity; "  \
    "Docker: --ulimit memlock=-1; Slurm: PropagateResourceLimitsExcept=MEMLOCK)"

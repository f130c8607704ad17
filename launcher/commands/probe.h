/* The actor with which `doctor` and `bench` examine a host and move bytes between two. */
#pragma once

#include "wire/launch.pb-c.h"

#include <covey/covey.h>

/* Starts probes on the job's hosts, in the shape `per_host`. */
covey_status probes_spawn(covey_ctx *ctx, const char *per_host, covey_mesh **probes);

/* The same on one host, with probes that use only that RDMA port, and soon give up a dead path. */
covey_status probes_spawn_at_port(covey_ctx *ctx, size_t host, const char *port,
                                  const char *per_host, covey_mesh **probes);

typedef struct {
    const char *backend; /* NULL only calls the peer, and "" leaves the choice to the transport */
    covey_device device;
    uint64_t bytes;
    uint32_t repeats;
} probe_plan;

/* Has one rank try the path to another. The reply is a wire.Probed. */
covey_future *probe_path(covey_ctx *ctx, const covey_mesh *probes, size_t from, size_t to,
                         const probe_plan *plan);

typedef struct {
    const covey_mesh *probes;
    size_t rank;
    covey_device device;
} probe_end;

/*
 * Tries a path that may well be dead with `bytes`, if a first byte arrives within `patience`.
 * A NULL `backend` leaves the choice to the transport. The reply is a wire.Probed: see its `loss`.
 */
covey_future *probe_pair(covey_ctx *ctx, probe_end from, probe_end to, const char *backend,
                         uint64_t bytes, covey_duration patience);

/* The reply of each rank is a wire.Findings. */
covey_future *probes_examine(covey_ctx *ctx, const covey_mesh *probes);

/* Ends once every rank has started. */
covey_future *probes_ping(covey_ctx *ctx, const covey_mesh *probes);

/* The actor with which `doctor` and `bench` examine a host and move bytes between two. */
#pragma once

#include "wire/launch.pb-c.h"

#include <covey/covey.h>

/* Starts probes on the job's hosts, in the shape `per_host`. */
covey_status probes_spawn(covey_ctx *ctx, const char *per_host, covey_mesh **probes);

typedef struct {
    const char *backend; /* NULL only calls the peer */
    covey_device device;
    uint64_t bytes;
    uint32_t repeats;
} probe_plan;

/* Has one rank try the path to another. The reply is a wire.Probed. */
covey_future *probe_path(covey_ctx *ctx, const covey_mesh *probes, size_t from, size_t to,
                         const probe_plan *plan);

/* The reply of each rank is a wire.Findings. */
covey_future *probes_examine(covey_ctx *ctx, const covey_mesh *probes);

/* An actor that does as it is told, for tests within a process and across processes. */
#pragma once

#include "probe.pb-c.h"

#include <covey/covey.h>

#define PROBE_SENDERS 8
#define PATIENCE COVEY_SECONDS(60)

/* A Number comes back one higher, and a Text as it went. See probe.proto for the rest. */
extern const covey_actor_type probe, dedicated_probe, stormer;

/* Runs a Storm from a thread that may wait. `expected` has two numbers for each rank. */
covey_status storm_run(covey_ctx *ctx, const covey_mesh *mesh, const Storm *storm,
                       int64_t *expected);

#define NUMBER(n) (&(&(Number){PROTOBUF_C_MESSAGE_INIT(&number__descriptor), (n)})->base)
#define ORDER(...) (&(&(Order){PROTOBUF_C_MESSAGE_INIT(&order__descriptor), __VA_ARGS__})->base)

static inline Covey__Ref *ref_message(covey_ref ref, Covey__Ref *message)
{
    covey_ref_to_message(ref, message);
    return message;
}

#define REF(ref) ref_message((ref), &(Covey__Ref)COVEY__REF__INIT)

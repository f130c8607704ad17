/* Filling a set from the publishers, or bucket by bucket from a subscriber that is itself filling.
 */
#pragma once

#include "base/status.h"
#include "rdma/tensors/reshard.h"
#include "wire/weights.pb-c.h"

#include <covey/weights.h>

/* Two local copies, each filled from the publishers or from either copy of two relays. */
#define PLANS_KEPT 10

typedef struct {
    covey_ref actor;
    uint32_t copy;
    uint64_t generation;
    uint64_t epoch; /* of the latest fetch */
} fetch_source;

/* A plan for one local copy and one list of sources. All zero is unused. */
typedef struct {
    uint32_t copy;
    bool kept; /* it reads a kept offer, and so compares every box */
    fetch_source *sources;
    size_t source_count;
    uint64_t last_used;
    reshard moves;
    uint32_t pace; /* buckets in a step; 0 until it is planned */
} fetch_plan;

/* Whether the order is for the plan's copy, from its sources. */
bool fetch_plan_serves(const fetch_plan *plan, const Wire__FetchWeights *order);

typedef enum {
    FETCH_IDLE,
    FETCH_DESCRIBING, /* there is no plan yet */
    FETCH_ASKING,     /* for more buckets; after the last, whether the epoch still holds */
    FETCH_MOVING,
    FETCH_COMPARING, /* the plan's doubtful boxes with their sources */
} fetch_phase;

typedef struct fetcher fetcher;

/* Set the first five and zero the rest. It lives on one actor, and does one fetch at a time. */
struct fetcher {
    const char *backend;
    bool in_background; /* no update, and so no stream of the program's, comes before a fetch */
    void (*writing)(fetcher *fetch);  /* the copy is about to be written */
    void (*advanced)(fetcher *fetch); /* `done` has grown */
    void (*ended)(fetcher *fetch, covey_status status);

    fetch_phase phase;
    covey_ctx *ctx;
    covey_tensors *target;
    uint64_t epoch, version;
    uint32_t copy;
    bool relayed, aborted;
    bool relayable;     /* others may read the copy, so it comes in steps and gets a digest */
    bool refused;       /* it ended because the layouts do not fit */
    bool relay_changed; /* or because the relay's program had changed the values */
    bool written[2];    /* each copy, by any fetch so far */
    bool compared;
    const doubtful_box *differing; /* the first that differs from its source */
    uint64_t digest;               /* of the first `digested` buckets, if the copy is `relayable` */
    covey_future *step;            /* what the phase waits for */
    int64_t started, step_started;
    uint32_t done, moving_to, available, digested; /* buckets */
    const char *backend_used;
    fetch_plan *plan, plans[PLANS_KEPT];
};

/* `ended` follows exactly once, perhaps before this returns. */
void fetch_start(fetcher *fetch, covey_ctx *ctx, covey_tensors *target,
                 const Wire__FetchWeights *order);

/* Makes the fetch fail soon, with COVEY_CANCELLED. */
void fetch_abort(fetcher *fetch);

/* The copy's set is being replaced. Aborts a fetch into it, and waits until it is not touched. */
void fetch_forget(fetcher *fetch, uint32_t copy);

/* For the actor's cleanup: waits until the copy is not touched, calls nothing, and frees it all. */
void fetch_close(fetcher *fetch);

/*
 * Filling a copy from the publishers, or from a subscriber that may itself be filling.
 *
 * fetch_plan.c works out what to read from where, once for each list of sources. fetch.c then reads
 * each version: a patch if there is one that fits, and otherwise the plan's buckets. It ends by
 * asking the sources whether their epochs still hold, and their answers carry the digests.
 */
#pragma once

#include "actors/weights/copy.h"
#include "actors/weights/mapped_read.h"
#include "actors/weights/match.h"

/* Two local copies, each filled from the publishers or from either copy of two relays. */
#define PLANS_KEPT 10

typedef struct {
    covey_ref actor;
    uint32_t copy;
    uint64_t generation;
    uint64_t epoch;       /* of the latest fetch */
    uint64_t patch_bytes; /* likewise */

    /* A publisher. */
    uint64_t bytes;            /* of a whole read */
    ARRAY(uint32_t) positions; /* of each piece's local block */
    ARRAY(int64_t) pieces;     /* for AddReader, until that is sent */
    uint64_t reader;
} fetch_source;

/* What a plan waits for next. A plan for a relay goes from the first straight to the last. */
typedef enum {
    PLAN_DESCRIBING,
    PLAN_CONVERTING, /* for descriptions of the publishers' shadows */
    PLAN_CONNECTING, /* which shows the backend, and so whether patches are worth having */
    PLAN_ADDING_READER,
    PLAN_READY,
} plan_state;

/* A plan for one local copy and one list of sources. All zero is unused. */
typedef struct {
    uint32_t copy;
    bool from_kept_offer;
    fetch_source *sources;
    size_t source_count;
    uint64_t landing_generation; /* a relay's, when it was described */
    uint64_t last_used;

    plan_state state;
    tensor_match match; /* until it is ready */
    reshard moves;
    bool is_mapped; /* `mapped` moves the bytes, and `moves` has no plan */
    mapped_read mapped;
    bool patches;    /* the publishers make patches for it */
    bool asks_first; /* they have work to do before it can read */
    uint32_t pace;   /* buckets in a step */
} fetch_plan;

typedef enum {
    FETCH_IDLE,
    FETCH_PLANNING,
    FETCH_ASKING, /* for a patch, or for more buckets */
    FETCH_READING_PATCH,
    FETCH_MOVING,
    FETCH_CLOSING,
} fetch_phase;

/* What the hub has ordered. */
typedef struct {
    uint64_t epoch;
    version_id version; /* none: only plan */
    bool relayed, near, in_steps;
    covey_delta delta; /* both ends' wishes together */
} fetch_order;

/* How far one fetch has come. */
typedef struct {
    int64_t started, step_started;
    uint32_t done, moving_to, available; /* buckets */
    uint64_t patch_base;                 /* of the patch that is being read, or has been; or 0 */
    uint64_t patch_bytes;
    bool patch_tried;
    uint64_t bytes;
    const char *backend;
    bool aborted;
    bool refused;       /* it ended because the layouts do not fit */
    bool relay_changed; /* or because the relay's program had changed the values */
} fetch_progress;

typedef struct fetcher fetcher;

/* Set the first six and zero the rest. It lives on one actor, and does one fetch at a time. */
struct fetcher {
    const char *backend;
    covey_delta delta;
    bool in_background; /* no update, and so no stream of the program's, comes before a fetch */
    void (*writing)(fetcher *fetch);  /* the target is about to be written */
    void (*advanced)(fetcher *fetch); /* `progress.done` has grown */
    void (*ended)(fetcher *fetch, covey_status status);

    weights_copy copies[2];
    covey_dtype *narrow;    /* as in tensor_match, if the copies need a landing set; else NULL */
    uint64_t narrow_layout; /* the layout_hash that it is for */
    uint64_t landing_generation; /* how often it has changed */
    uint64_t logged;             /* see match_request */
    bool wants_patches;          /* on the link of its last fetch */
    covey_buffer *incoming;      /* where a patch lands */
    fetch_plan plans[PLANS_KEPT];

    /* The latest fetch. */
    covey_ctx *ctx;
    weights_copy *target;
    fetch_order order;
    fetch_plan *plan;
    fetch_phase phase;
    covey_future *step; /* what the phase waits for */
    fetch_progress progress;
};

/* `ended` follows exactly once, perhaps before this returns. */
void fetch_start(fetcher *fetch, covey_ctx *ctx, covey_tensors *set,
                 const Wire__FetchWeights *order);

/* Makes the fetch fail soon, with COVEY_CANCELLED. */
void fetch_abort(fetcher *fetch);

/* The copy's set is being replaced. Aborts a fetch into it, and waits until it is not touched. */
void fetch_forget(fetcher *fetch, uint32_t copy);

/* For the actor's cleanup: waits until no copy is touched, calls nothing, and frees it all. */
void fetch_close(fetcher *fetch);

/* ---- fetch_plan.c ---- */

/* Whether the order is for the plan's copy, from its sources. */
bool plan_serves(const fetch_plan *plan, const Wire__FetchWeights *order);

/* Sets `fetch->plan` to the plan for this order, or to an empty one. */
covey_status plan_choose(fetcher *fetch, const Wire__FetchWeights *order);

/* Starts what the plan waits for in its present state. */
covey_future *plan_request(fetcher *fetch);

/* Takes that future once it has succeeded, and moves the plan to its next state. */
covey_status plan_advance(fetcher *fetch, covey_future *answers);

/* Keeps only the plan's sources. */
void plan_restart(fetch_plan *plan);
void plan_clear(fetch_plan *plan);

/* Lets go of the mappings that publishers want back. */
void plans_unmap_invalidated(fetcher *fetch);

/* Forgets `narrow`, with the landing sets and every plan but the present one. */
void fetch_drop_landings(fetcher *fetch);

/* Starts something for each source of the plan, and joins the futures. */
typedef covey_future *source_call_fn(fetcher *fetch, size_t source);
covey_future *sources_call(fetcher *fetch, source_call_fn *call);

/* How long a source may take to answer. */
covey_duration source_timeout(const fetcher *fetch);

/* Whether patches are worth having on a link with that backend. */
bool patches_pay(const fetch_order *order, const char *backend);

/*
 * What publishers and subscribers share: a handle for the program, and an actor behind it.
 *
 * Subscribers read, and nobody writes another's memory, so a dead or stalled peer cannot spoil an
 * end. An end alone decides when its own memory changes. Whoever has read it asks afterwards
 * whether the *epoch* that it read under is still good, and throws the bytes away if not. The hub
 * only keeps that from happening often: no mix of versions depends on its view being current.
 *
 * An epoch tells only of Covey's own writes. The program may change a set too, whenever no publish
 * or update is open. So a set that is read at such a time, a relay's or a kept offer's, had a
 * digest taken while it was known to be right, and each read of it is checked against that.
 */
#pragma once

#include "base/future.h"
#include "wire/weights.pb-c.h"

#include <covey/weights.h>

#define RANKS_MOST 65536
#define ALL_BUCKETS UINT32_MAX

/* A publish or an update. */
typedef struct {
    covey_future future;
    covey_weights *end;
    uint64_t id, version;
    uint64_t reached; /* the version that an update gave, once it has succeeded */
    covey_sync_options options;
    int64_t deadline;
    covey_future *gate; /* ends when the GPU work that it follows has */
    _Atomic bool cancelled;

    /* The actor's own. */
    covey_future *timer;
    bool begun; /* past the gate, and so known to the hub */
    bool expired;
} sync_request;

/* Each runs on the actor. */
typedef struct {
    const covey_actor_type *type;
    covey_status (*report)(covey_weights *end, bool joining);

    /* Ends the open request with `status` and covey_error(), as soon as that is safe. */
    void (*abandon)(covey_weights *end, covey_status status);

    /* Returns once that set is not touched any more, and is taken to hold no version. */
    void (*forget)(covey_weights *end, uint32_t copy);

    /* Returns once the sets are not touched any more. */
    void (*stop)(covey_weights *end);
} end_role;

struct covey_weights {
    _Atomic size_t references;
    const end_role *role;
    covey_ref hub;
    uint32_t rank, ranks;
    uint32_t copies; /* 2 with a spare */
    covey_transport *transport;
    covey_future *closed;

    /* Under `lock`. The actor alone writes the first three, and reads them freely. */
    pthread_mutex_t lock;
    covey_ctx *ctx;         /* NULL before the actor starts, and after it ends */
    covey_tensors *sets[2]; /* NULL while the program has taken that memory back */
    bool ended;
    covey_future *replacing; /* ends when the actor has taken `replacements` as its sets */
    covey_tensors *replacements[2];
    sync_request *open;
    uint64_t requests;
    struct gpu_queue *gates;
    bool closing;
    covey_status lost; /* why no request can succeed any more */
    char *lost_cause;
    covey_weights_report last;
    uint64_t offered; /* a publisher's epoch */
    covey_tensors *current;
    uint64_t current_version;

    /* The actor's own. */
    sync_request *request; /* `open`, once the actor has seen it */
    covey_future *hub_monitor;
    bool joined, report_waits;
    uint64_t
        *published; /* for a kept offer, each block's digest when it was published; else NULL */
    uint64_t generation; /* how often a set has been replaced */
};

/* The state of an end's actor. */
typedef struct {
    covey_weights *end;
} end_actor;

/* Takes `end`, which is the start of a zeroed allocation with its role, hub and ranks filled in. */
covey_status end_open(covey_ctx *ctx, covey_weights *end, covey_tensors *tensors,
                      covey_tensors *spare, covey_weights **result);

/* The error for a publisher whose rank another has. */
covey_status fail_rank_taken(uint32_t rank);

/* 0 `ranks` means the actor's place in its mesh. */
covey_status end_place(covey_ctx *ctx, size_t rank, size_t ranks, covey_weights *end);

covey_future *end_submit(covey_weights *end, const end_role *role, uint64_t version,
                         const covey_sync_options *given);

/* With the lock held: has the actor look at the handle. Fails only if memory has run out. */
covey_status end_wake(covey_weights *end);

/* ---- end_memory.c ---- */

/* Whether the two sets, either of which may be NULL, can be an end's copies. */
covey_status end_check_sets(const covey_transport *transport, const covey_tensors *tensors,
                            const covey_tensors *spare);

/* With the lock held: checks that all its memory is there, and gives the GPUs that hold it. */
covey_status end_check_memory(const covey_weights *end, uint64_t *gpus);

/* On the actor: takes the sets of a covey_weights_replace(), if one waits. */
void end_take_replacements(covey_weights *end);

/* On the actor, once it has `ended`. */
void end_release_sets(covey_weights *end);

/* The set of that copy, for a peer that asks; it fails if the memory has gone. */
covey_status end_set(const covey_weights *end, uint32_t copy, const covey_tensors **set);

covey_status end_on_describe(covey_ctx *ctx, end_actor *self, const Wire__DescribeCopy *describe);
covey_status end_on_digest(covey_ctx *ctx, end_actor *self, const Wire__DigestBoxes *request);

/* ---- For the actor ---- */

/* Tells the hub the present state. */
void end_report(covey_weights *end);

/* Ends the open request with `status` and covey_error(). */
void end_finish(covey_weights *end, covey_status status);

/* Whether the verdict is for the open request. Sets covey_error() to its cause. */
bool end_hears(const covey_weights *end, const Wire__WeightsVerdict *verdict);

covey_status end_on_start(covey_ctx *ctx, end_actor *self, const Wire__WeightsWake *wake);
covey_status end_on_wake(covey_ctx *ctx, end_actor *self, const Wire__WeightsWake *wake);
covey_status end_on_dismissal(covey_ctx *ctx, end_actor *self,
                              const Wire__WeightsDismissal *dismissal);
covey_status end_on_undelivered(covey_ctx *ctx, end_actor *self, const Covey__Undelivered *note);
void end_on_cleanup(covey_ctx *ctx, end_actor *self, covey_status status, const char *cause);

#define END_HANDLERS                                                                               \
    COVEY_INIT(Wire__WeightsWake, wire__weights_wake, end_on_start),                               \
        COVEY_ON(Wire__WeightsWake, wire__weights_wake, end_on_wake),                              \
        COVEY_ON(Wire__DescribeCopy, wire__describe_copy, end_on_describe),                        \
        COVEY_ON(Wire__DigestBoxes, wire__digest_boxes, end_on_digest),                            \
        COVEY_ON(Wire__WeightsDismissal, wire__weights_dismissal, end_on_dismissal),               \
        COVEY_ON(Covey__Undelivered, covey__undelivered, end_on_undelivered),                      \
        COVEY_CLEANUP(end_on_cleanup), COVEY_DEDICATED

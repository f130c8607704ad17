/*
 * An endpoint is a publisher or a subscriber: a handle for the program, and an actor behind it.
 *
 * Subscribers read, and nobody writes another's memory, so a dead or stalled peer cannot corrupt an
 * endpoint. Each filling of a set has a number, its *epoch*. After reading, a subscriber asks its
 * source whether that epoch is still current, and discards the bytes if not. The hub only makes
 * that rare: its view may be stale without versions ever being mixed.
 *
 * An epoch covers only Covey's own writes. The program may change a set too, whenever no publish or
 * update is open. So every version comes with digests that were taken of the publishers' values,
 * and what is read at such a time (from a relay, or an offer made with `keep`) is checked by them.
 */
#pragma once

#include "base/future.h"
#include "base/kept_error.h"
#include "wire/weights.pb-c.h"

#include <covey/weights.h>

#define RANKS_MOST 65536
#define ALL_BUCKETS UINT32_MAX

/* Of a model, a group or a backend. */
#define NAME_MOST_BYTES 255

typedef enum {
    REQUEST_PUBLISH,
    REQUEST_ROLL_BACK,
    REQUEST_UPDATE,
    REQUEST_VERIFY,
} request_type;

typedef struct {
    covey_future future;
    request_type type;
    covey_weights *endpoint;
    uint64_t id, version;
    uint64_t reached; /* the version that an update gave, once it has succeeded */
    covey_sync_options options;
    int64_t deadline;
    covey_future *gate; /* ends with the GPU work that the request follows */
    _Atomic bool cancelled;

    /* The actor's own. */
    covey_future *timer;
    bool begun; /* past the gate, and so known to the hub */
    bool expired;
} sync_request;

/* What differs between a publisher and a subscriber. The functions run on the actor. */
typedef struct {
    const covey_actor_type *type;

    /* Does whatever needs no hub. May be NULL. */
    void (*work)(covey_weights *endpoint);

    /* Sends the hub its state, or gives COVEY_PENDING if it is not ready to join. */
    covey_status (*report)(covey_weights *endpoint, Wire__Joining *joining);

    /* Ends the open request with `status` and covey_error(), as soon as that is safe. */
    void (*abandon)(covey_weights *endpoint, covey_status status);

    /* Returns once that set is not touched any more, and is taken to hold no version. */
    void (*forget)(covey_weights *endpoint, uint32_t copy);

    /* Returns once the sets are not touched any more. */
    void (*stop)(covey_weights *endpoint);
} endpoint_role;

typedef enum {
    HUB_ATTACHED,
    HUB_SOUGHT,
    HUB_ABSENT, /* it has no address and did not answer, so the next request tries again */
} hub_state;

/* An endpoint's link with its hub. The actor's own. */
typedef struct {
    hub_state state;
    covey_ref ref;
    covey_future *watch; /* the hub's monitor, or the present step of the search for one */
    uint64_t attachments;
    kept_error loss; /* why it is not attached */
    bool joined, report_waits;
} hub_link;

struct covey_weights {
    _Atomic size_t references;
    const endpoint_role *role;
    covey_ref first_hub;
    char model[NAME_MOST_BYTES + 1], group[NAME_MOST_BYTES + 1];
    char *hub_address, *hub_name; /* both NULL, or where to look for a hub */
    covey_delta delta;
    int64_t opened;
    uint32_t rank, ranks;
    uint32_t copies; /* 2 with a spare */
    covey_transport *transport;
    covey_future *closed;
    unsigned fork_generation;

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
    kept_error lost; /* why no request can succeed any more */
    covey_weights_report last;
    uint64_t offered; /* the epoch that a publisher offers, or 0 */
    covey_tensors *current;
    uint64_t current_version;

    /* The actor's own. */
    sync_request *request; /* `open`, once the actor has seen it */
    hub_link hub;
    uint64_t generation; /* how often a set has been replaced */
};

/* The state of an endpoint's actor. */
typedef struct {
    covey_weights *endpoint;
} endpoint_actor;

/* Checks a name from the options, which may be NULL, and copies it. */
covey_status name_copy(const char *name, const char *of_what, char copy[NAME_MOST_BYTES + 1]);

/* Takes `endpoint`, which is the start of an allocation that is zero but for its first fields. */
covey_status endpoint_open(covey_ctx *ctx, covey_weights *endpoint,
                           const covey_hub_address *reconnect, covey_tensors *tensors,
                           covey_tensors *spare, covey_weights **result);

/* The error for a publisher whose rank another has. */
covey_status fail_rank_taken(uint32_t rank);

/* 0 `ranks` means the actor's place in its mesh. */
covey_status endpoint_place(covey_ctx *ctx, size_t rank, size_t ranks, covey_weights *endpoint);

covey_future *endpoint_submit(covey_weights *endpoint, const endpoint_role *role, request_type type,
                              uint64_t version, const covey_sync_options *given);

/* With the lock held: has the actor look at the handle. Fails only if memory has run out. */
covey_status endpoint_wake(covey_weights *endpoint);

/* Sends the actor a WeightsWake, from any thread, even if its mailbox is full. */
covey_status wake_self(covey_ctx *ctx);

/* ---- endpoint_hub.c: all on the actor ---- */

covey_status endpoint_find_hub(covey_weights *endpoint);
void endpoint_leave_hub(covey_weights *endpoint);

/* Tells the hub the present state. */
void endpoint_report(covey_weights *endpoint);

/* Fails the open request, and all later ones, with `status` and covey_error(). */
void endpoint_lose(covey_weights *endpoint, covey_status status);

/* It is neither closing nor lost. For any thread. */
bool endpoint_is_live(covey_weights *endpoint);

covey_status endpoint_on_probe(covey_ctx *ctx, endpoint_actor *self,
                               const Wire__WeightsProbe *probe);
covey_status endpoint_on_rejoin(covey_ctx *ctx, endpoint_actor *self,
                                const Wire__WeightsRejoin *rejoin);
covey_status endpoint_on_eviction(covey_ctx *ctx, endpoint_actor *self,
                                  const Wire__WeightsEviction *eviction);
covey_status endpoint_on_undelivered(covey_ctx *ctx, endpoint_actor *self,
                                     const Covey__Undelivered *note);

/* ---- endpoint_memory.c ---- */

/* Whether the two sets, either of which may be NULL, can be an endpoint's copies. */
covey_status endpoint_check_sets(const covey_transport *transport, const covey_tensors *tensors,
                                 const covey_tensors *spare);

/* With the lock held: checks that all its memory is there, and gives the GPUs that hold it. */
covey_status endpoint_check_memory(covey_weights *endpoint, uint64_t *gpus);

/* On the actor: takes the sets of a covey_weights_replace(), if one waits. */
void endpoint_take_replacements(covey_weights *endpoint);

/* On the actor, once it has `ended`. */
void endpoint_release_sets(covey_weights *endpoint);

/* The set of that copy, for a peer that asks; it fails if the memory has gone. */
covey_status endpoint_set(const covey_weights *endpoint, uint32_t copy, const covey_tensors **set);

/* Answers a DescribeCopy. */
covey_status reply_description(covey_ctx *ctx, const covey_tensors *set);

/* ---- For the actor ---- */

/* Ends the open request with `status` and covey_error(). */
void endpoint_finish(covey_weights *endpoint, covey_status status);

/* Whether the verdict is for the open request. Sets covey_error() to its cause. */
bool verdict_is_current(const covey_weights *endpoint, const Wire__WeightsVerdict *verdict);

covey_status endpoint_on_start(covey_ctx *ctx, endpoint_actor *self, const Wire__WeightsWake *wake);
covey_status endpoint_on_wake(covey_ctx *ctx, endpoint_actor *self, const Wire__WeightsWake *wake);
void endpoint_on_cleanup(covey_ctx *ctx, endpoint_actor *self, covey_status status,
                         const char *cause);

#define ENDPOINT_HANDLERS                                                                          \
    COVEY_INIT(Wire__WeightsWake, wire__weights_wake, endpoint_on_start),                          \
        COVEY_ON(Wire__WeightsWake, wire__weights_wake, endpoint_on_wake),                         \
        COVEY_ON(Wire__WeightsProbe, wire__weights_probe, endpoint_on_probe),                      \
        COVEY_ON(Wire__WeightsRejoin, wire__weights_rejoin, endpoint_on_rejoin),                   \
        COVEY_ON(Wire__WeightsEviction, wire__weights_eviction, endpoint_on_eviction),             \
        COVEY_ON(Covey__Undelivered, covey__undelivered, endpoint_on_undelivered),                 \
        COVEY_CLEANUP(endpoint_on_cleanup), COVEY_DEDICATED

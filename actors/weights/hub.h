/*
 * The hub's view of one model's endpoints. hub.c keeps it current and runs the publishers' rounds;
 * groups.c decides what each group of subscribers does next.
 */
#pragma once

#include "base/kept_error.h"
#include "base/list.h"
#include "base/map.h"
#include "base/status.h"
#include "wire/weights.pb-c.h"

#include <covey/weights.h>

typedef struct hub_member hub_member;

/* The publishers, or subscribers that switch versions together. */
typedef struct {
    list_node node;
    char *name; /* "" for a lone subscriber */
    hub_member **ranks;
    uint32_t size, present;

    /*
     * A version is *staged* while it is whole in every rank's spare but not yet served. A newer one
     * may overwrite it (`skipped`). If an update then finds nothing new to serve, the next staged
     * version is protected (`keep_staged`), or fast publishers would starve the group.
     */
    bool skipped, keep_staged;
} hub_group;

struct hub_member {
    covey_ref ref;
    uint64_t key;
    covey_future *monitor;
    hub_group *group;
    uint32_t rank;
    uint64_t generation;
    uint64_t request; /* the publish or update that waits for a verdict, or 0 */
    uint64_t wanted;  /* the version that it offers, or the least that it will take */
    bool expired;

    /* A publisher. */
    uint64_t epoch, subscribers;
    bool keep;

    /* A subscriber, as it last said. */
    uint64_t layout_hash, versions[2], epochs[2], served;
    int64_t opened; /* by its process's clock */
    uint32_t copies, serving;
    bool detached; /* it has no memory to fetch into */
    bool serves_latecomers, copies_by_cpu;
    bool in_chains; /* it has been one of several that read from each other */
    uint64_t order;
    bool busy;   /* it has not yet answered `order` */
    bool absent; /* it let a publish time out, and has been silent since */

    /*
     * Its latest fetch. `orphaned`: its relay has given up, so it will fail through no fault of its
     * own. Otherwise its chain of upstreams ends at a whole copy, or at the publishers.
     */
    struct {
        bool running, orphaned, relayable;
        uint64_t version, epoch;
        uint64_t source; /* its upstream's epoch */
        uint32_t copy;
    } fill;
    hub_member *upstream, *reader;
    uint64_t suspect; /* an epoch of its own that a reader failed on, and so a last resort */
    uint64_t changed; /* an epoch of its own whose values its program has changed */
    bool silent;      /* it has not been heard from since that failure, and so relays nothing */

    /* Its fetches of one version that failed. */
    struct {
        uint64_t version;
        uint32_t count;
        bool refused;
        kept_error error;
    } failure;
};

typedef struct {
    covey_ctx *ctx;
    id_map members;
    hub_group publishers;
    list_node groups;
    uint64_t orders;
    uint64_t version; /* of the latest round */
    uint64_t used;    /* the highest version that anybody may hold */
    bool on_offer;    /* every publisher holds `version` still */
    bool in_round;    /* and they wait for their verdict */
} hub;

/*
 * Passes a send's status on. If memory ran out the hub exits, since the message's receiver would
 * otherwise wait until its deadline.
 */
covey_status hub_check_sent(hub *self, covey_status status);

/* Copies covey_error() into `cause`, since a failed send would overwrite it. */
Wire__WeightsVerdict verdict_make(covey_status status, char cause[ERROR_MESSAGE_BYTES]);
/* Ends the member's request. */
void member_verdict(hub *self, hub_member *member, Wire__WeightsVerdict *verdict);

bool member_holds(const hub_member *member, uint64_t version);

/* Why the group cannot get the latest version, in covey_error(); COVEY_OK if it still may. */
covey_status group_failure(const hub *self, const hub_group *group);

void fill_ended(hub *self, hub_member *member, const Wire__SubscriberState *state);

/* Takes it out of its chain, as if its fill had failed. */
void fill_cut(hub_member *member);

/* Gives whatever orders the group is ready for. */
void group_advance(hub *self, hub_group *group);

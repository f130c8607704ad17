/*
 * The hub's view of its models and their endpoints. hub.c keeps it current. Whatever a message
 * changes is *touched*, and the decisions follow once for all the messages that have come:
 * rounds.c runs the publishers' rounds, groups.c decides what each group of subscribers does next,
 * and relays.c from where each subscriber reads.
 */
#pragma once

#include "actors/weights/copy.h"
#include "base/kept_error.h"
#include "base/list.h"
#include "base/map.h"
#include "base/status.h"

#include <string.h>

typedef struct hub_member hub_member;
typedef struct hub_model hub_model;

/* How subscribers stand with the model's latest version. */
typedef struct {
    uint64_t holders, missed, awaited, failed;
} round_tally;

/* The publishers, or subscribers that switch versions together. */
typedef struct {
    hub_model *model;
    list_node node;
    list_node due; /* in the model's `touched` or `starved`, or in neither */
    char *name;    /* "" for a lone subscriber */
    hub_member **ranks;
    uint32_t size, present;
    round_tally tally; /* its part of the model's */

    /*
     * A version is *staged* while it is whole in every rank's spare but not yet served. A newer one
     * may overwrite it (`skipped`). If an update then finds nothing new to serve, the next staged
     * version is protected (`keep_staged`), or fast publishers would starve the group.
     */
    bool skipped, keep_staged;
} hub_group;

/* Visits each rank's member, or NULL for one that is missing. */
#define FOR_EACH_RANK(member, group)                                                               \
    for (hub_member **member##_slot = (group)->ranks, *(member);                                   \
         member##_slot && member##_slot < (group)->ranks + (group)->size &&                        \
         ((member) = *member##_slot, true);                                                        \
         member##_slot++)

/* Among which of a layout's relays a subscriber looks for one, in this order. */
typedef enum {
    POOL_HOST,
    POOL_PATCHING,
    POOL_ANY,
    POOL_KINDS
} pool_kind;

/* The subscribers of a model that want the same blocks. */
typedef struct {
    uint64_t hash;
    list_node members;
    size_t count;
    uint64_t prepared; /* the publishers' `signature`, when one of them was last told to plan */
} hub_layout;

struct hub_member {
    covey_ref ref;
    uint64_t key, attachment;
    int64_t opened;
    covey_future *monitor;
    hub_group *group;
    uint32_t rank;
    uint64_t generation;
    uint64_t request; /* the publish or update that waits for a verdict, or 0 */
    uint64_t wanted;  /* the version that it offers, or the least that it will take */
    bool expired;

    /* A publisher, as in its PublisherState. */
    struct {
        uint64_t epoch, subscribers, rollbacks, first_version, layout_hash, names_hash;
        covey_delta delta;
        bool keep, rolls_back;
        bool resumed; /* it lost the hub during this publish, which is the first of its version */
        bool kept;    /* its publish has succeeded, and the values are still on offer */
    } offer;

    /* A subscriber, as it last said. */
    version_id versions[2], served;
    uint64_t epochs[2];
    uint32_t copies, serving;
    bool detached; /* it has no memory to fetch into */
    bool copies_by_cpu, wants_patches;
    uint64_t order;
    bool busy;         /* it has not yet answered `order` */
    bool absent;       /* it let a publish time out, and has been silent since */
    uint64_t prepared; /* as in hub_layout */

    /*
     * Its latest fetch. `orphaned`: its relay has given up, so it will fail through no fault of its
     * own. Otherwise its line of upstreams, `depth` long, ends at a whole copy or at the
     * publishers.
     */
    struct {
        bool running, orphaned;
        bool patching; /* it will probably have a patch to pass on */
        version_id version;
        uint64_t epoch;
        uint64_t source; /* its upstream's epoch */
        uint32_t copy, depth;
    } fill;

    /* relays.c's. */
    hub_layout *layout;
    list_node in_layout, in_pools[POOL_KINDS];
    hub_member *upstream;
    list_node followers, as_follower;
    size_t follower_count;
    uint64_t last_relay;    /* its key */
    uint64_t suspect_epoch; /* its own, on which a follower failed: a last resort */
    uint64_t changed_epoch; /* an epoch of its own whose values its program has changed */
    bool silent; /* it has not been heard from since that failure, and so relays nothing */

    /* Its fetches of one version that failed. */
    struct {
        version_id version;
        uint32_t count;
        bool refused;
        uint64_t contents; /* the publishers' then */
        kept_error error;
    } failure;
};

typedef struct {
    covey_ctx *ctx;
    id_map members;
    list_node models;
    size_t model_count;
    list_node touched; /* models */
    bool woken;        /* a WeightsWake is on its way */
    uint64_t orders;
} hub_actor;

/* What the publishers have in common. All zero unless every rank is there, with its memory. */
typedef struct {
    uint64_t signature;            /* changes when plans must */
    uint64_t contents;             /* changes when their blocks do */
    const hub_member *on_one_host; /* one of them, if all are on its host */
    covey_delta delta;
} publisher_facts;

struct hub_model {
    hub_actor *hub;
    char *name;
    list_node node, due;
    hub_group publishers;
    list_node groups;
    id_map named_groups, layouts, pools;

    list_node touched; /* groups that may have something to do */
    list_node starved; /* groups that may, once another subscriber can relay */
    bool publishers_touched, all_touched;

    publisher_facts facts;
    version_id version;       /* of the latest round */
    uint64_t era_start;       /* the first version of its era */
    bool rolled_back;         /* to that version, on purpose */
    uint64_t highest_version; /* that anybody may hold */
    bool on_offer;            /* every publisher holds `version` still */
    bool in_round;            /* and they wait for their verdict */
    uint64_t needed;          /* so many holders, in this round */
    bool round_expired;
    round_tally tally;

    struct model_catalog *catalog;
};

/* ---- hub.c ---- */

/*
 * The hub says nothing twice, so an end that missed a message would wait until its deadline. This
 * therefore keeps the message until the end has room, and makes the hub exit if memory runs out.
 */
covey_status hub_send(hub_actor *self, covey_ref to, const ProtobufCMessage *message);

/* Copies covey_error() into `cause`, since a failed send would overwrite it. */
Wire__WeightsVerdict verdict_make(covey_status status, char cause[ERROR_MESSAGE_BYTES]);

/* Ends the member's request. */
void member_verdict(hub_member *member, Wire__WeightsVerdict *verdict);

static inline bool on_one_host(const hub_member *first, const hub_member *second)
{
    return memcmp(first->ref.host, second->ref.host, sizeof first->ref.host) == 0;
}

/* ---- rounds.c ---- */

/* Takes all the decisions that are due. */
void model_advance(hub_model *model);

/* A publisher's values are no longer what it offered. */
void break_offer(const hub_member *publisher, const char *how);

/* Takes the group's part out of the model's tally. */
void tally_remove(hub_group *group);

/* ---- groups.c ---- */

/* None for a copy that is not whole, is about to be written, or has been superseded. */
version_id version_of(const hub_member *member, uint32_t copy);
bool member_holds(const hub_member *member, version_id version);
bool member_fetches(const hub_member *member, version_id version);

/* Its layout did not fit the publishers' present blocks, and no fetch or update is trying again. */
bool member_stays_refused(const hub_member *member);

/* Why the group cannot get the latest version, in covey_error(); COVEY_OK if it still may. */
covey_status group_failure(const hub_group *group);

void fill_ended(hub_member *member, const Wire__SubscriberState *state);

/* Gives whatever orders the group is ready for. True if it waits for a relay to turn up. */
bool group_advance(hub_group *group);

/* ---- relays.c ---- */

/* Lists a subscriber under the blocks that it wants. */
covey_status layout_join(hub_member *member, uint64_t hash);
void layout_leave(hub_member *member);

/* Offers the member to those who look for a relay of the model's latest version, if it is one. */
void pools_add(hub_member *member);
void pools_clear(hub_model *model);

/* The epoch under which the member can pass `version` on, or 0. */
uint64_t relay_epoch(const hub_member *member, version_id version, uint32_t *copy);

/* From whom the member should read `version`; NULL if from the publishers, or from nobody. */
hub_member *relay_choose(hub_member *member, version_id version);

/* The newest version that the member holds, or that another with its layout can pass on. */
version_id newest_nearby(const hub_member *member);

/* It is on the publishers' host, and so reads from them at the speed of its own CPU. */
bool reads_directly(const hub_member *member);

/* Records the fill that the member has been ordered to make. `relay` may be NULL. */
void fill_link(hub_member *member, hub_member *relay);
void fill_unlink(hub_member *member);

/* Takes it out of its tree, as if its fill had failed. */
void fill_cut(hub_member *member);

/* ---- catalog.c ---- */

/* Answers the GetCatalog that is being handled, now or later. */
covey_status catalog_ask(hub_model *model);

/* The publishers have changed. */
void catalog_refresh(hub_model *model);
void catalog_free(hub_model *model);

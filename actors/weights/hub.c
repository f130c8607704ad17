/* The hub's actor: who is there, and what each has last said. */
#include "actors/weights/hub.h"

#include "actors/weights/endpoint.h"
#include "base/clock.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

/* A model stays until its hub ends, so that its versions go on growing after a restart. */
#define MODELS_MOST 4096

/* Any other failure means that the end has gone, which its monitor tells. */
static covey_status on_sent(covey_ctx *ctx, void *state, covey_future *sent, void *arg)
{
    (void)state, (void)arg;
    return covey_wait_for(sent, 0) == COVEY_NO_MEMORY ? covey_exit(ctx, COVEY_NO_MEMORY) : COVEY_OK;
}

covey_status hub_send(hub_actor *self, covey_ref to, const ProtobufCMessage *message)
{
    covey_future *sent = covey_send_when_room(self->ctx, to, message);
    covey_status status = future_status(sent) == COVEY_PENDING
                              ? covey_then(self->ctx, sent, on_sent, NULL, NULL)
                              : covey_finish(sent);
    return status == COVEY_NO_MEMORY ? covey_exit(self->ctx, status) : status;
}

Wire__WeightsVerdict verdict_make(covey_status status, char cause[ERROR_MESSAGE_BYTES])
{
    Wire__WeightsVerdict verdict = WIRE__WEIGHTS_VERDICT__INIT;
    (void)stpcpy(cause, status == COVEY_OK ? "" : covey_error());
    verdict.status = status;
    verdict.cause = cause;
    return verdict;
}

void member_verdict(hub_member *member, Wire__WeightsVerdict *verdict)
{
    hub_actor *self = member->group->model->hub;
    verdict->request = member->request;
    member->request = 0;
    if (hub_send(self, member->ref, &verdict->base) != COVEY_OK)
        member->busy = false; /* the endpoint has gone */
}

/* ---- Models and groups ---- */

static bool is_publishers(const hub_group *group)
{
    return group == &group->model->publishers;
}

/* `relays` says that what its members can pass on may have changed. */
static void group_touch(hub_group *group, bool relays)
{
    hub_model *model = group->model;
    if (is_publishers(group)) {
        model->publishers_touched = true;
    } else {
        list_remove(&group->due);
        list_append(&model->touched, &group->due);
    }
    if (relays)
        list_splice(&model->touched, &model->starved);
    if (list_empty(&model->due))
        list_append(&model->hub->touched, &model->due);
}

static void decide(hub_actor *self)
{
    for (list_node *node; (node = list_shift(&self->touched));)
        model_advance(CONTAINER_OF(node, hub_model, due));
}

/*
 * Ends a handler. The decisions wait behind the mail that has come already, so that a burst of
 * reports costs one pass over what they touched.
 */
static covey_status decide_soon(hub_actor *self)
{
    Wire__WeightsWake wake = WIRE__WEIGHTS_WAKE__INIT;
    if (!self->woken && !list_empty(&self->touched))
        self->woken = covey_send(self->ctx, covey_self(self->ctx), &wake.base) == COVEY_OK;
    if (!self->woken)
        decide(self);
    return COVEY_OK;
}

static covey_status on_wake(covey_ctx *ctx, hub_actor *self, const Wire__WeightsWake *wake)
{
    (void)ctx, (void)wake;
    self->woken = false;
    decide(self);
    return COVEY_OK;
}

static covey_status model_named(hub_actor *self, const char *name, hub_model **found)
{
    LIST_FOR_EACH (node, &self->models) {
        *found = CONTAINER_OF(node, hub_model, node);
        if (strcmp((*found)->name, name) == 0)
            return COVEY_OK;
    }
    if (self->model_count == MODELS_MOST)
        return fail(COVEY_LIMIT, "a hub serves at most %d models", MODELS_MOST);
    hub_model *model = calloc(1, sizeof *model);
    if (!model || !(model->name = strdup(name))) {
        free(model);
        return fail_no_memory();
    }
    model->hub = self;
    model->publishers.model = model;
    list_init(&model->due);
    list_init(&model->groups);
    list_init(&model->touched);
    list_init(&model->starved);
    list_append(&self->models, &model->node);
    self->model_count++;
    *found = model;
    return COVEY_OK;
}

static covey_status group_named(hub_model *model, const char *name, hub_group **found)
{
    if (*name && (*found = map_get(&model->named_groups, name_hash(name))))
        return COVEY_OK;
    hub_group *group = calloc(1, sizeof *group);
    if (!group || !(group->name = strdup(name)) ||
        (*name && map_put(&model->named_groups, name_hash(name), group) != COVEY_OK)) {
        free(group ? group->name : NULL);
        free(group);
        return fail_no_memory();
    }
    group->model = model;
    list_init(&group->due);
    list_append(&model->groups, &group->node);
    *found = group;
    return COVEY_OK;
}

static void group_clear_if_empty(hub_group *group)
{
    if (group->present)
        return;
    free(group->ranks);
    group->ranks = NULL;
    group->size = 0;
    if (is_publishers(group))
        return;
    tally_remove(group);
    if (*group->name)
        (void)map_remove(&group->model->named_groups, name_hash(group->name));
    list_remove(&group->node);
    list_remove(&group->due);
    free(group->name);
    free(group);
}

/* ---- Members ---- */

static uint64_t member_key(covey_ref ref)
{
    return hash_mix(hash_mix(ref.process) ^ ref.actor);
}

/* Leaves its group in place, even if that is now empty. */
static void member_remove(hub_member *member, const char *how)
{
    hub_group *group = member->group;
    group->ranks[member->rank] = NULL;
    group->present--;
    if (is_publishers(group)) {
        group->model->facts = (publisher_facts){0};
        catalog_refresh(group->model);
        break_offer(member, how);
    }
    fill_cut(member);
    layout_leave(member);
    (void)map_remove(&group->model->hub->members, member->key);
    covey_future_cancel(member->monitor);
    covey_future_release(member->monitor);
    kept_clear(&member->failure.error);
    free(member);
}

static void member_leave(hub_member *member, const char *how)
{
    hub_group *group = member->group;
    member_remove(member, how);
    group_touch(group, true);
    group_clear_if_empty(group);
}

static covey_status on_member_gone(covey_ctx *ctx, void *state, covey_future *monitor, void *key)
{
    (void)ctx;
    hub_member *member = map_get(&((hub_actor *)state)->members, (uintptr_t)key);
    if (member && member->monitor == monitor)
        member_leave(member, "ended");
    return decide_soon(state);
}

static void evict(hub_actor *self, covey_ref ref, covey_status status)
{
    char cause[ERROR_MESSAGE_BYTES];
    (void)stpcpy(cause, covey_error());
    Wire__WeightsEviction eviction = WIRE__WEIGHTS_EVICTION__INIT;
    eviction.status = status;
    eviction.cause = cause;
    (void)hub_send(self, ref, &eviction.base);
}

static void invite(hub_actor *self, covey_ref ref)
{
    Wire__WeightsRejoin rejoin = WIRE__WEIGHTS_REJOIN__INIT;
    (void)hub_send(self, ref, &rejoin.base);
}

static covey_status fail_replaced(uint32_t rank)
{
    return fail(COVEY_STALE, "a newer end has taken rank %" PRIu32 " from this one", rank);
}

static covey_status fail_size(uint32_t rank, uint32_t ranks, const hub_group *group)
{
    return fail(COVEY_INVALID,
                "this end is rank %" PRIu32 " of %" PRIu32 ", but the others count %" PRIu32, rank,
                ranks, group->size);
}

/*
 * An end that wants to join, while the hub finds out whether a member that is in its way still
 * lives: a publisher that holds its rank, or any member of a group of another size.
 */
typedef struct {
    covey_ref ref;
    uint32_t rank, ranks;
    uint64_t holder; /* that member's key */
} claimant;

static covey_status on_holder_probed(covey_ctx *ctx, void *state, covey_future *probe, void *arg)
{
    (void)ctx;
    hub_actor *self = state;
    claimant other = *(claimant *)arg;
    free(arg);
    hub_member *holder = map_get(&self->members, other.holder);
    covey_status status = covey_wait_for(probe, 0);
    if (holder && (status == COVEY_OK || status == COVEY_FULL || status == COVEY_NO_MEMORY)) {
        evict(self, other.ref,
              other.ranks == holder->group->size
                  ? fail_rank_taken(holder->rank)
                  : fail_size(other.rank, other.ranks, holder->group));
        return COVEY_OK;
    }
    if (holder) {
        evict(self, holder->ref, fail_replaced(holder->rank));
        member_leave(holder, "ended");
    }
    invite(self, other.ref);
    return decide_soon(self);
}

/*
 * A restarted trainer can be back before the hub has noticed its predecessor's death. So the sender
 * is neither admitted nor refused until the holder has answered a call, or the call has failed.
 */
static covey_status probe_holder(hub_actor *self, const hub_member *holder,
                                 const Wire__Joining *joining)
{
    claimant *other = malloc(sizeof *other);
    if (!other)
        return fail_no_memory();
    *other = (claimant){covey_sender(self->ctx), joining->rank, joining->ranks, holder->key};
    Wire__WeightsProbe probe = WIRE__WEIGHTS_PROBE__INIT;
    covey_status status =
        covey_then(self->ctx, covey_call(self->ctx, holder->ref, &probe.base, COVEY_FOREVER),
                   on_holder_probed, other, COVEY_OPTIONS(covey_then_options, .discard = free));
    if (status != COVEY_OK)
        free(other);
    return status;
}

static covey_status member_create(hub_group *group, const Wire__Joining *joining,
                                  hub_member **added)
{
    hub_actor *self = group->model->hub;
    covey_ref ref = covey_sender(self->ctx);
    hub_member *member = calloc(1, sizeof *member);
    if (!member || map_put(&self->members, member_key(ref), member) != COVEY_OK) {
        free(member);
        return fail_no_memory();
    }
    *member = (hub_member){.ref = ref,
                           .key = member_key(ref),
                           .attachment = joining->attachment,
                           .opened = joining->opened,
                           .group = group,
                           .rank = joining->rank};
    list_init(&member->in_layout);
    list_init(&member->followers);
    for (int kind = 0; kind < POOL_KINDS; kind++)
        list_init(&member->in_pools[kind]);
    group->ranks[member->rank] = member;
    group->present++;
    member->monitor = covey_monitor(self->ctx, ref);
    covey_status status = covey_wait_for(member->monitor, 0) == COVEY_NO_MEMORY
                              ? COVEY_NO_MEMORY
                              : covey_then(self->ctx, covey_future_retain(member->monitor),
                                           on_member_gone, (void *)(uintptr_t)member->key, NULL);
    if (status == COVEY_OK)
        *added = member;
    else
        member_remove(member, "was lost");
    return status;
}

/* Leaves `added` alone if the sender must wait for a verdict on the rank's holder. */
static covey_status member_add(hub_group *group, const Wire__Joining *joining, hub_member **added)
{
    hub_actor *self = group->model->hub;
    uint32_t rank = joining->rank, ranks = joining->ranks;
    if (rank >= ranks || ranks > RANKS_MOST)
        return fail_size(rank, ranks, group);
    if (group->size != ranks)
        FOR_EACH_RANK (member, group)
            if (member)
                return probe_holder(self, member, joining);
    if (!group->ranks && !(group->ranks = calloc(ranks, sizeof *group->ranks)))
        return fail_no_memory();
    group->size = ranks;
    hub_member *holder = group->ranks[rank];
    if (holder && is_publishers(group))
        return probe_holder(self, holder, joining);
    /*
     * One process's ends may join in any order, and so may ends that come back after a loss. Only
     * for those is the clock asked, since the hosts' clocks may differ.
     */
    if (holder && holder->opened > joining->opened &&
        (holder->ref.process == covey_sender(self->ctx).process || joining->attachment > 1))
        return fail_replaced(rank);
    if (holder) {
        evict(self, holder->ref, fail_replaced(rank));
        member_remove(holder, "was replaced");
    }
    return member_create(group, joining, added);
}

static covey_status join(hub_actor *self, const Wire__Joining *joining, bool publishes,
                         hub_member **added)
{
    hub_model *model;
    COVEY_TRY(model_named(self, joining->model, &model));
    hub_group *group = &model->publishers;
    if (!publishes)
        COVEY_TRY(group_named(model, joining->group, &group));
    kept_error error = {0};
    kept_catch(&error, member_add(group, joining, added));
    group_touch(group, true);
    group_clear_if_empty(group);
    return kept_hand_over(&error);
}

/* The member that has sent a state, which it may only now become; or NULL, and it hears why. */
static hub_member *sender_member(hub_actor *self, const Wire__Joining *joining, bool publishes)
{
    covey_ref ref = covey_sender(self->ctx);
    hub_member *member = map_get(&self->members, member_key(ref));
    /* It had lost the hub, and with it any order or verdict that was on its way. */
    if (member && joining && joining->attachment != member->attachment) {
        member_leave(member, "lost the hub");
        member = NULL;
    }
    if (member)
        return is_publishers(member->group) == publishes ? member : NULL;
    covey_status status = joining ? join(self, joining, publishes, &member) : COVEY_OK;
    if (status != COVEY_OK)
        evict(self, ref, status);
    if (!joining)
        invite(self, ref);
    return member;
}

/* ---- Handlers ---- */

static covey_status on_publisher(covey_ctx *ctx, hub_actor *self, const Wire__PublisherState *state)
{
    (void)ctx;
    hub_member *member = sender_member(self, state->joining, true);
    if (!member)
        return decide_soon(self);
    if (state->epoch != member->offer.epoch) {
        member->request =
            0; /* its earlier publish has ended, so break_offer() owes it no verdict */
        if (member->offer.epoch)
            break_offer(member, "gave up");
        member->request = state->open ? state->epoch : 0;
        member->wanted = state->version;
        member->offer.epoch = state->epoch;
        member->offer.kept = state->epoch && !state->open;
        member->offer.subscribers = state->subscribers;
        member->offer.keep = state->keep;
        member->offer.rolls_back = state->rolls_back;
        member->offer.resumed = state->resumed && state->version > state->highest_read;
    }
    hub_model *model = member->group->model;
    model->highest_version = MAX(model->highest_version, state->highest_read);
    member->expired = state->expired;
    member->generation = state->generation;
    member->offer.rollbacks = state->rollbacks;
    member->offer.first_version = state->first_version;
    member->offer.layout_hash = state->layout_hash;
    member->offer.names_hash = state->names_hash;
    member->offer.delta = state->delta;
    group_touch(member->group, false);
    return decide_soon(self);
}

static covey_status on_subscriber(covey_ctx *ctx, hub_actor *self,
                                  const Wire__SubscriberState *state)
{
    (void)ctx;
    hub_member *member = state->n_copies == 1 || state->n_copies == 2
                             ? sender_member(self, state->joining, false)
                             : NULL;
    if (!member || (member->busy && state->order != member->order))
        return decide_soon(self);
    if (layout_join(member, state->layout_hash) != COVEY_OK) {
        evict(self, member->ref, COVEY_NO_MEMORY);
        member_leave(member, "was lost");
        return decide_soon(self);
    }
    bool replaced = state->generation != member->generation;
    bool relays = replaced || member->absent || member->silent;
    member->copies = (uint32_t)state->n_copies;
    for (uint32_t copy = 0; copy < member->copies; copy++) {
        relays |= member->epochs[copy] != state->copies[copy]->epoch;
        member->epochs[copy] = state->copies[copy]->epoch;
        member->versions[copy] =
            (version_id){state->copies[copy]->version, state->copies[copy]->era};
    }
    member->busy = member->absent = member->silent = false;
    member->generation = state->generation;
    member->detached = state->detached;
    member->copies_by_cpu = state->copies_by_cpu;
    member->wants_patches = state->wants_patches;
    member->serving = state->serving;
    member->served = (version_id){state->served, state->served_era};
    member->request = state->update;
    member->wanted = state->at_least;
    member->expired = state->expired;
    if (member->fill.running && !state->filling)
        fill_ended(member, state);
    if (replaced) { /* the new memory may do better */
        member->failure.version.number = member->prepared = 0;
        member->failure.refused = false;
    }
    pools_add(member);
    group_touch(member->group, relays);
    return decide_soon(self);
}

static covey_status on_catalog(covey_ctx *ctx, hub_actor *self, const Wire__GetCatalog *request)
{
    (void)ctx;
    hub_model *model;
    COVEY_TRY(model_named(self, request->model, &model));
    return catalog_ask(model);
}

static covey_status on_probe(covey_ctx *ctx, hub_actor *self, const Wire__WeightsProbe *probe)
{
    (void)self, (void)probe;
    return covey_reply(ctx, NULL);
}

/* The member's monitor tells of the same loss. */
static covey_status on_undelivered(covey_ctx *ctx, hub_actor *self, const Covey__Undelivered *note)
{
    (void)ctx, (void)self, (void)note;
    return COVEY_OK;
}

static covey_status on_start(covey_ctx *ctx, hub_actor *self, const Wire__WeightsWake *wake)
{
    (void)wake;
    self->ctx = ctx;
    /* Orders name copies, which outlive a hub. So its successor must not use the same numbers. */
    self->orders = (uint64_t)clock_read(CLOCK_REALTIME);
    list_init(&self->models);
    list_init(&self->touched);
    return COVEY_OK;
}

static void on_cleanup(covey_ctx *ctx, hub_actor *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    if (!self->ctx)
        return;
    LIST_FOR_EACH (node, &self->models)
        CONTAINER_OF(node, hub_model, node)->in_round = false;
    for (map_entry *entry; (entry = map_next(&self->members, NULL));) {
        hub_group *group = ((hub_member *)entry->value)->group;
        member_remove(entry->value, "ended");
        group_clear_if_empty(group);
    }
    map_clear(&self->members);
    LIST_FOR_EACH (node, &self->models) {
        hub_model *model = CONTAINER_OF(node, hub_model, node);
        catalog_free(model);
        pools_clear(model);
        map_clear(&model->layouts);
        map_clear(&model->named_groups);
        free(model->name);
        free(model);
    }
}

COVEY_ACTOR(weights_hub, hub_actor, COVEY_INIT(Wire__WeightsWake, wire__weights_wake, on_start),
            COVEY_ON(Wire__WeightsWake, wire__weights_wake, on_wake),
            COVEY_ON(Wire__PublisherState, wire__publisher_state, on_publisher),
            COVEY_ON(Wire__SubscriberState, wire__subscriber_state, on_subscriber),
            COVEY_ON(Wire__GetCatalog, wire__get_catalog, on_catalog),
            COVEY_ON(Wire__WeightsProbe, wire__weights_probe, on_probe),
            COVEY_ON(Covey__Undelivered, covey__undelivered, on_undelivered),
            COVEY_CLEANUP(on_cleanup));

covey_status covey_weights_hub_spawn(covey_ctx *ctx, covey_ref *ref)
{
    return covey_spawn(ctx, &weights_hub, NULL, ref);
}

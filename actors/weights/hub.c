/*
 * Who is at the hub, and the publishers' rounds. A round opens when every publisher offers the same
 * version, and ends when no subscriber needs their memory any more.
 */
#include "actors/weights/hub.h"

#include "actors/weights/endpoint.h"
#include "base/log.h"
#include "base/status.h"
#include "rdma/tensors/set.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

covey_status hub_check_sent(hub *self, covey_status status)
{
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

void member_verdict(hub *self, hub_member *member, Wire__WeightsVerdict *verdict)
{
    verdict->request = member->request;
    member->request = 0;
    if (hub_check_sent(self, covey_send(self->ctx, member->ref, &verdict->base)) != COVEY_OK)
        member->busy = false; /* the endpoint has gone, or will time out */
}

/* ---- Rounds ---- */

/* How the subscribers stand with the round's version. */
typedef struct {
    uint64_t holders, missed, awaited;
    const hub_group *failed;
} round_tally;

/* Ends the publishes of `version` with `status` and covey_error(). */
static void publishes_finish(hub *self, uint64_t version, covey_status status, round_tally count)
{
    char cause[ERROR_MESSAGE_BYTES];
    Wire__WeightsVerdict verdict = verdict_make(status, cause);
    verdict.holders = count.holders;
    verdict.missed = count.missed;
    for (uint32_t rank = 0; rank < self->publishers.size; rank++) {
        hub_member *member = self->publishers.ranks[rank];
        if (!member || !member->request || member->wanted != version)
            continue;
        self->on_offer &= status == COVEY_OK && member->keep;
        member_verdict(self, member, &verdict);
    }
    self->in_round = false;
}

/*
 * With `give_up`, marks the subscribers still awaited as absent, so no later round waits for them.
 */
static round_tally take_tally(hub *self, bool give_up)
{
    round_tally count = {0};
    LIST_FOR_EACH (node, &self->groups) {
        const hub_group *group = CONTAINER_OF(node, hub_group, node);
        bool failed = group_failure(self, group) != COVEY_OK;
        bool hopeless = failed || group->present < group->size;
        count.failed = failed ? group : count.failed;
        for (uint32_t rank = 0; rank < group->size && !hopeless; rank++)
            hopeless = group->ranks[rank]->absent;
        for (uint32_t rank = 0; rank < group->size; rank++) {
            hub_member *member = group->ranks[rank];
            if (!member)
                continue;
            bool holds = member_holds(member, self->version);
            count.holders += holds;
            count.missed += !holds;
            count.awaited += !holds && !hopeless;
            member->absent |= give_up && !holds && !hopeless;
        }
    }
    return count;
}

/* A publisher's values are no longer what it offered. */
static void break_offer(hub *self, const hub_member *member, const char *how)
{
    if (self->in_round) {
        round_tally count = take_tally(self, false);
        publishes_finish(self, self->version,
                         fail(COVEY_PEER_LOST,
                              "publisher %" PRIu32
                              " %s before every subscriber had version %" PRIu64,
                              member->rank, how, self->version),
                         count);
    }
    self->on_offer = false;
}

static void open_round(hub *self)
{
    const hub_group *group = &self->publishers;
    uint64_t highest = 0;
    uint32_t lacking = group->size;
    bool expired = false;
    for (uint32_t rank = group->size; rank-- > 0;) {
        const hub_member *member = group->ranks[rank];
        if (member && member->request && member->wanted > highest)
            highest = member->wanted;
    }
    for (uint32_t rank = group->size; rank-- > 0;) {
        const hub_member *member = group->ranks[rank];
        if (member && member->request && member->wanted <= self->used)
            publishes_finish(self, member->wanted,
                             fail(COVEY_INVALID,
                                  "version %" PRIu64 " is not above version %" PRIu64
                                  ", which has been published",
                                  member->wanted, self->used),
                             (round_tally){0});
        if (member && member->request && member->wanted < highest)
            publishes_finish(self, member->wanted,
                             fail(COVEY_INVALID,
                                  "this rank publishes version %" PRIu64
                                  ", but another publishes %" PRIu64,
                                  member->wanted, highest),
                             (round_tally){0});
        lacking = member && member->request ? lacking : rank;
        expired |= member && member->request && member->expired;
    }
    if (group->size && lacking == group->size) {
        self->version = highest;
        self->on_offer = self->in_round = true;
    } else if (expired) {
        publishes_finish(self, highest,
                         fail(COVEY_DEADLINE,
                              "the publish timed out: publisher %" PRIu32 " of %" PRIu32 " %s",
                              lacking, group->size,
                              group->ranks[lacking] ? "has not called for it" : "is missing"),
                         (round_tally){0});
    }
}

static void settle_round(hub *self)
{
    uint64_t needed = 0;
    bool expired = false;
    for (uint32_t rank = 0; rank < self->publishers.size; rank++) {
        const hub_member *member = self->publishers.ranks[rank];
        needed = member->subscribers > needed ? member->subscribers : needed;
        expired |= member->expired;
    }
    round_tally count = take_tally(self, expired);
    bool enough = count.holders >= needed;
    if (!expired && (count.awaited || (!enough && !count.failed)))
        return;
    covey_status status = COVEY_OK;
    if (enough && count.awaited)
        log_write(COVEY_LOG_WARNING,
                  "publishing version %" PRIu64 " timed out, and goes on without %" PRIu64
                  " of its subscribers",
                  self->version, count.awaited);
    if (enough) {
        self->used = self->version;
    } else if (count.failed) {
        status = group_failure(self, count.failed);
        status = fail(status, "a subscriber cannot get version %" PRIu64 ": %s", self->version,
                      covey_error());
    } else {
        status = fail(COVEY_DEADLINE,
                      "the publish timed out: %" PRIu64 " subscribers hold version %" PRIu64
                      ", not %" PRIu64,
                      count.holders, self->version, needed);
    }
    publishes_finish(self, self->version, status, count);
}

static void advance_all(hub *self)
{
    if (!self->in_round)
        open_round(self);
    LIST_FOR_EACH (node, &self->groups)
        group_advance(self, CONTAINER_OF(node, hub_group, node));
    if (self->in_round)
        settle_round(self);
}

/* ---- Members ---- */

static uint64_t member_key(covey_ref ref)
{
    return hash_mix(hash_mix(ref.process) ^ ref.actor);
}

static void group_clear_if_empty(hub *self, hub_group *group)
{
    if (group->present)
        return;
    free(group->ranks);
    group->ranks = NULL;
    group->size = 0;
    if (group == &self->publishers)
        return;
    list_remove(&group->node);
    free(group->name);
    free(group);
}

/* Leaves its group in place, even if that is now empty. */
static void member_remove(hub *self, hub_member *member, const char *how)
{
    member->group->ranks[member->rank] = NULL;
    member->group->present--;
    if (member->group == &self->publishers)
        break_offer(self, member, how);
    fill_cut(member);
    (void)map_remove(&self->members, member->key);
    covey_future_cancel(member->monitor);
    covey_future_release(member->monitor);
    kept_clear(&member->failure.error);
    free(member);
}

static covey_status on_member_gone(covey_ctx *ctx, void *state, covey_future *monitor, void *key)
{
    (void)ctx, (void)monitor;
    hub *self = state;
    hub_member *member = map_get(&self->members, (uintptr_t)key);
    if (!member)
        return COVEY_OK;
    hub_group *group = member->group;
    member_remove(self, member, "ended");
    group_clear_if_empty(self, group);
    advance_all(self);
    return COVEY_OK;
}

static void evict(hub *self, covey_ref ref, covey_status status)
{
    char cause[ERROR_MESSAGE_BYTES];
    (void)stpcpy(cause, covey_error());
    Wire__WeightsEviction eviction = WIRE__WEIGHTS_EVICTION__INIT;
    eviction.status = status;
    eviction.cause = cause;
    (void)hub_check_sent(self, covey_send(self->ctx, ref, &eviction.base));
}

static covey_status fail_replaced(uint32_t rank)
{
    return fail(COVEY_STALE, "a newer end has taken rank %" PRIu32 " from this one", rank);
}

/* A publisher that wants a rank, while the hub finds out whether its holder still lives. */
typedef struct {
    covey_ref ref;
    uint64_t holder; /* its key */
} claimant;

static covey_status on_holder_probed(covey_ctx *ctx, void *state, covey_future *probe, void *arg)
{
    hub *self = state;
    claimant other = *(claimant *)arg;
    free(arg);
    hub_member *holder = map_get(&self->members, other.holder);
    covey_status status = covey_wait_for(probe, 0);
    if (holder && (status == COVEY_OK || status == COVEY_FULL || status == COVEY_NO_MEMORY)) {
        evict(self, other.ref, fail_rank_taken(holder->rank));
        return COVEY_OK;
    }
    if (holder) {
        evict(self, holder->ref, fail_replaced(holder->rank));
        (void)on_member_gone(ctx, self, probe, (void *)(uintptr_t)other.holder);
    }
    Wire__WeightsRejoin rejoin = WIRE__WEIGHTS_REJOIN__INIT;
    (void)hub_check_sent(self, covey_send(ctx, other.ref, &rejoin.base));
    return COVEY_OK;
}

/*
 * A restarted trainer can be back before the hub has noticed its predecessor's death. So the sender
 * is neither admitted nor refused until the holder has answered a call, or the call has failed.
 */
static covey_status probe_holder(hub *self, const hub_member *holder)
{
    claimant *other = malloc(sizeof *other);
    if (!other)
        return fail_no_memory();
    *other = (claimant){covey_sender(self->ctx), holder->key};
    Wire__WeightsProbe probe = WIRE__WEIGHTS_PROBE__INIT;
    covey_status status =
        covey_then(self->ctx, covey_call(self->ctx, holder->ref, &probe.base, COVEY_FOREVER),
                   on_holder_probed, other, COVEY_OPTIONS(covey_then_options, .discard = free));
    if (status != COVEY_OK)
        free(other);
    return status;
}

/* Leaves `added` alone if the sender must wait for a verdict on the rank's holder. */
static covey_status member_add(hub *self, hub_group *group, uint32_t rank, uint32_t ranks,
                               int64_t opened, hub_member **added)
{
    if (map_get(&self->members, member_key(covey_sender(self->ctx))))
        return fail(COVEY_INVALID, "this end has joined already");
    if (rank >= ranks || ranks > RANKS_MOST || (group->size && group->size != ranks))
        return fail(COVEY_INVALID,
                    "this end is rank %" PRIu32 " of %" PRIu32 ", but the others count %" PRIu32,
                    rank, ranks, group->size);
    if (!group->ranks && !(group->ranks = calloc(ranks, sizeof *group->ranks)))
        return fail_no_memory();
    group->size = ranks;
    covey_ref ref = covey_sender(self->ctx);
    hub_member *holder = group->ranks[rank];
    if (holder && group == &self->publishers)
        return probe_holder(self, holder);
    if (holder && holder->ref.process == ref.process && holder->opened > opened)
        return fail_replaced(rank);
    if (holder) {
        evict(self, holder->ref, fail_replaced(rank));
        member_remove(self, holder, "was replaced");
    }
    hub_member *member = calloc(1, sizeof *member);
    if (!member || map_put(&self->members, member_key(ref), member) != COVEY_OK) {
        free(member);
        return fail_no_memory();
    }
    *member = (hub_member){
        .ref = ref, .key = member_key(ref), .group = group, .rank = rank, .opened = opened};
    group->ranks[rank] = member;
    group->present++;
    member->monitor = covey_monitor(self->ctx, ref);
    covey_status status = covey_wait_for(member->monitor, 0) == COVEY_NO_MEMORY
                              ? COVEY_NO_MEMORY
                              : covey_then(self->ctx, covey_future_retain(member->monitor),
                                           on_member_gone, (void *)(uintptr_t)member->key, NULL);
    if (status == COVEY_OK)
        *added = member;
    else
        member_remove(self, member, "was lost");
    return status;
}

static hub_group *group_named(hub *self, const char *name)
{
    LIST_FOR_EACH (node, &self->groups)
        if (*name && strcmp(CONTAINER_OF(node, hub_group, node)->name, name) == 0)
            return CONTAINER_OF(node, hub_group, node);
    hub_group *group = calloc(1, sizeof *group);
    if (!group || !(group->name = strdup(name))) {
        free(group);
        return NULL;
    }
    list_append(&self->groups, &group->node);
    return group;
}

/* The sender as a new member of a group (NULL: the publishers); or NULL, and it hears why. */
static hub_member *join(hub *self, const char *name, uint32_t rank, uint32_t ranks, int64_t opened)
{
    hub_group *group = &self->publishers;
    if (name && !(group = group_named(self, name))) {
        evict(self, covey_sender(self->ctx), fail_no_memory());
        return NULL;
    }
    hub_member *member = NULL;
    covey_status status = member_add(self, group, rank, ranks, opened, &member);
    if (status != COVEY_OK)
        evict(self, covey_sender(self->ctx), status);
    group_clear_if_empty(self, group);
    return member;
}

/* ---- Handlers ---- */

static covey_status on_publisher(covey_ctx *ctx, hub *self, const Wire__PublisherState *state)
{
    hub_member *member = state->joining ? join(self, NULL, state->rank, state->ranks, 0)
                                        : map_get(&self->members, member_key(covey_sender(ctx)));
    if (!member || member->group != &self->publishers)
        return COVEY_OK;
    if (state->epoch != member->epoch) {
        member->request = 0;
        if (member->epoch)
            break_offer(self, member, "gave up");
        member->request = member->epoch = state->epoch;
        member->wanted = state->version;
        member->subscribers = state->subscribers;
        member->keep = state->keep;
    }
    member->expired = state->expired;
    member->generation = state->generation;
    advance_all(self);
    return COVEY_OK;
}

static covey_status on_subscriber(covey_ctx *ctx, hub *self, const Wire__SubscriberState *state)
{
    if (state->n_versions < 1 || state->n_versions > 2 || state->n_epochs != state->n_versions)
        return COVEY_OK;
    hub_member *member = state->joining
                             ? join(self, state->group, state->rank, state->ranks, state->opened)
                             : map_get(&self->members, member_key(covey_sender(ctx)));
    if (!member || member->group == &self->publishers ||
        (member->busy && state->order != member->order))
        return COVEY_OK;
    bool replaced = state->generation != member->generation;
    bool relays_anew =
        memcmp(member->epochs, state->epochs, state->n_epochs * sizeof *member->epochs) != 0;
    bool others_care = state->joining || replaced || relays_anew || member->absent ||
                       member->silent || (member->fill.running && !state->filling);
    member->busy = member->absent = member->silent = false;
    member->generation = state->generation;
    member->detached = state->detached;
    member->serves_latecomers = state->serves_latecomers;
    member->copies_by_cpu = state->copies_by_cpu;
    member->layout_hash = state->layout_hash;
    member->copies = (uint32_t)state->n_versions;
    memcpy(member->versions, state->versions, member->copies * sizeof *member->versions);
    memcpy(member->epochs, state->epochs, member->copies * sizeof *member->epochs);
    member->serving = state->serving;
    member->served = state->served;
    member->request = state->update;
    member->wanted = state->at_least;
    member->expired = state->expired;
    if (member->fill.running && !state->filling)
        fill_ended(self, member, state);
    if (replaced)
        member->failure.version = 0; /* the new memory may do better */
    if (others_care)
        advance_all(self);
    else
        group_advance(self, member->group);
    return COVEY_OK;
}

/* The member's monitor tells of the same loss. */
static covey_status on_undelivered(covey_ctx *ctx, hub *self, const Covey__Undelivered *note)
{
    (void)ctx, (void)self, (void)note;
    return COVEY_OK;
}

static covey_status on_start(covey_ctx *ctx, hub *self, const Wire__WeightsWake *wake)
{
    (void)wake;
    self->ctx = ctx;
    list_init(&self->groups);
    return COVEY_OK;
}

static void on_cleanup(covey_ctx *ctx, hub *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    self->in_round = false;
    for (map_entry *entry; (entry = map_next(&self->members, NULL));) {
        hub_group *group = ((hub_member *)entry->value)->group;
        member_remove(self, entry->value, "ended");
        group_clear_if_empty(self, group);
    }
    map_clear(&self->members);
}

COVEY_ACTOR(weights_hub, hub, COVEY_INIT(Wire__WeightsWake, wire__weights_wake, on_start),
            COVEY_ON(Wire__PublisherState, wire__publisher_state, on_publisher),
            COVEY_ON(Wire__SubscriberState, wire__subscriber_state, on_subscriber),
            COVEY_ON(Covey__Undelivered, covey__undelivered, on_undelivered),
            COVEY_CLEANUP(on_cleanup));

covey_status covey_weights_hub_spawn(covey_ctx *ctx, covey_ref *ref)
{
    return covey_spawn(ctx, &weights_hub, NULL, ref);
}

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

void member_verdict(hub *self, member *end, Wire__WeightsVerdict *verdict)
{
    verdict->request = end->request;
    end->request = 0;
    if (hub_check_sent(self, covey_send(self->ctx, end->ref, &verdict->base)) != COVEY_OK)
        end->busy = false; /* it has gone, or will time out */
}

/* ---- Rounds ---- */

/* How the subscribers stand with the round's version. */
typedef struct {
    uint64_t holders, missed, awaited;
    const group *failed;
} tally;

/* Ends the publishes of `version` with `status` and covey_error(). */
static void end_publishes(hub *self, uint64_t version, covey_status status, tally count)
{
    char cause[ERROR_MESSAGE_BYTES] = "";
    if (status != COVEY_OK)
        (void)stpcpy(cause, covey_error());
    Wire__WeightsVerdict verdict = WIRE__WEIGHTS_VERDICT__INIT;
    verdict.status = status;
    verdict.cause = cause;
    verdict.holders = count.holders;
    verdict.missed = count.missed;
    for (uint32_t rank = 0; rank < self->publishers.size; rank++) {
        member *end = self->publishers.ranks[rank];
        if (!end || !end->request || end->wanted != version)
            continue;
        self->on_offer &= status == COVEY_OK && end->keep;
        member_verdict(self, end, &verdict);
    }
    self->in_round = false;
}

/* With `give_up`, later rounds do not wait for those that this one still awaits. */
static tally take_tally(hub *self, bool give_up)
{
    tally count = {0};
    LIST_FOR_EACH (node, &self->groups) {
        const group *team = CONTAINER_OF(node, group, node);
        bool failed = group_failure(self, team) != COVEY_OK;
        bool hopeless = failed || team->present < team->size;
        count.failed = failed ? team : count.failed;
        for (uint32_t rank = 0; rank < team->size && !hopeless; rank++)
            hopeless = team->ranks[rank]->absent;
        for (uint32_t rank = 0; rank < team->size; rank++) {
            member *end = team->ranks[rank];
            if (!end)
                continue;
            bool holds = member_holds(end, self->version);
            count.holders += holds;
            count.missed += !holds;
            count.awaited += !holds && !hopeless;
            end->absent |= give_up && !holds && !hopeless;
        }
    }
    return count;
}

/* A publisher's values are no longer what it offered. */
static void break_offer(hub *self, const member *end, const char *how)
{
    if (self->in_round) {
        tally count = take_tally(self, false);
        end_publishes(self, self->version,
                      fail(COVEY_PEER_LOST,
                           "publisher %" PRIu32 " %s before every subscriber had version %" PRIu64,
                           end->rank, how, self->version),
                      count);
    }
    self->on_offer = false;
}

static void open_round(hub *self)
{
    const group *team = &self->publishers;
    uint64_t highest = 0;
    uint32_t lacking = team->size;
    bool expired = false;
    for (uint32_t rank = team->size; rank-- > 0;) {
        const member *end = team->ranks[rank];
        if (end && end->request && end->wanted > highest)
            highest = end->wanted;
    }
    for (uint32_t rank = team->size; rank-- > 0;) {
        const member *end = team->ranks[rank];
        if (end && end->request && end->wanted <= self->used)
            end_publishes(self, end->wanted,
                          fail(COVEY_INVALID,
                               "version %" PRIu64 " is not above version %" PRIu64
                               ", which has been published",
                               end->wanted, self->used),
                          (tally){0});
        if (end && end->request && end->wanted < highest)
            end_publishes(self, end->wanted,
                          fail(COVEY_INVALID,
                               "this rank publishes version %" PRIu64
                               ", but another publishes %" PRIu64,
                               end->wanted, highest),
                          (tally){0});
        lacking = end && end->request ? lacking : rank;
        expired |= end && end->request && end->expired;
    }
    if (team->size && lacking == team->size) {
        self->version = highest;
        self->on_offer = self->in_round = true;
    } else if (expired) {
        end_publishes(self, highest,
                      fail(COVEY_DEADLINE,
                           "the publish timed out: publisher %" PRIu32 " of %" PRIu32 " %s",
                           lacking, team->size,
                           team->ranks[lacking] ? "has not called for it" : "is missing"),
                      (tally){0});
    }
}

static void settle_round(hub *self)
{
    uint64_t needed = 0;
    bool expired = false;
    for (uint32_t rank = 0; rank < self->publishers.size; rank++) {
        const member *end = self->publishers.ranks[rank];
        needed = end->subscribers > needed ? end->subscribers : needed;
        expired |= end->expired;
    }
    tally count = take_tally(self, expired);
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
    end_publishes(self, self->version, status, count);
}

static void advance_all(hub *self)
{
    if (!self->in_round)
        open_round(self);
    LIST_FOR_EACH (node, &self->groups)
        group_advance(self, CONTAINER_OF(node, group, node));
    if (self->in_round)
        settle_round(self);
}

/* ---- Members ---- */

static uint64_t member_key(covey_ref ref)
{
    return hash_mix(hash_mix(ref.process) ^ ref.actor);
}

static void group_clear_if_empty(hub *self, group *team)
{
    if (team->present)
        return;
    free(team->ranks);
    team->ranks = NULL;
    team->size = 0;
    if (team == &self->publishers)
        return;
    list_remove(&team->node);
    free(team->name);
    free(team);
}

/* Leaves its group in place, even if that is now empty. */
static void member_remove(hub *self, member *end, const char *how)
{
    end->group->ranks[end->rank] = NULL;
    end->group->present--;
    if (end->group == &self->publishers)
        break_offer(self, end, how);
    fill_cut(end);
    (void)map_remove(&self->members, end->key);
    covey_future_cancel(end->monitor);
    covey_future_release(end->monitor);
    free(end->failure.cause);
    free(end);
}

static covey_status on_member_gone(covey_ctx *ctx, void *state, covey_future *monitor, void *key)
{
    (void)ctx, (void)monitor;
    hub *self = state;
    member *end = map_get(&self->members, (uintptr_t)key);
    if (!end)
        return COVEY_OK;
    group *team = end->group;
    member_remove(self, end, "ended");
    group_clear_if_empty(self, team);
    advance_all(self);
    return COVEY_OK;
}

static void dismiss(hub *self, covey_ref ref, covey_status status)
{
    char cause[ERROR_MESSAGE_BYTES];
    (void)stpcpy(cause, covey_error());
    Wire__WeightsDismissal dismissal = WIRE__WEIGHTS_DISMISSAL__INIT;
    dismissal.status = status;
    dismissal.cause = cause;
    (void)hub_check_sent(self, covey_send(self->ctx, ref, &dismissal.base));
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
    member *holder = map_get(&self->members, other.holder);
    covey_status status = covey_wait_for(probe, 0);
    if (holder && (status == COVEY_OK || status == COVEY_FULL || status == COVEY_NO_MEMORY)) {
        dismiss(self, other.ref, fail_rank_taken(holder->rank));
        return COVEY_OK;
    }
    if (holder) {
        dismiss(self, holder->ref, fail_replaced(holder->rank));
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
static covey_status probe_holder(hub *self, const member *holder)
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
static covey_status member_add(hub *self, group *team, uint32_t rank, uint32_t ranks,
                               int64_t opened, member **added)
{
    if (map_get(&self->members, member_key(covey_sender(self->ctx))))
        return fail(COVEY_INVALID, "this end has joined already");
    if (rank >= ranks || ranks > RANKS_MOST || (team->size && team->size != ranks))
        return fail(COVEY_INVALID,
                    "this end is rank %" PRIu32 " of %" PRIu32 ", but the others count %" PRIu32,
                    rank, ranks, team->size);
    if (!team->ranks && !(team->ranks = calloc(ranks, sizeof *team->ranks)))
        return fail_no_memory();
    team->size = ranks;
    covey_ref ref = covey_sender(self->ctx);
    member *holder = team->ranks[rank];
    if (holder && team == &self->publishers)
        return probe_holder(self, holder);
    if (holder && holder->ref.process == ref.process && holder->opened > opened)
        return fail_replaced(rank);
    if (holder) {
        dismiss(self, holder->ref, fail_replaced(rank));
        member_remove(self, holder, "was replaced");
    }
    member *end = calloc(1, sizeof *end);
    if (!end || map_put(&self->members, member_key(ref), end) != COVEY_OK) {
        free(end);
        return fail_no_memory();
    }
    *end =
        (member){.ref = ref, .key = member_key(ref), .group = team, .rank = rank, .opened = opened};
    team->ranks[rank] = end;
    team->present++;
    end->monitor = covey_monitor(self->ctx, ref);
    covey_status status = covey_wait_for(end->monitor, 0) == COVEY_NO_MEMORY
                              ? COVEY_NO_MEMORY
                              : covey_then(self->ctx, covey_future_retain(end->monitor),
                                           on_member_gone, (void *)(uintptr_t)end->key, NULL);
    if (status == COVEY_OK)
        *added = end;
    else
        member_remove(self, end, "was lost");
    return status;
}

static group *group_named(hub *self, const char *name)
{
    LIST_FOR_EACH (node, &self->groups)
        if (*name && strcmp(CONTAINER_OF(node, group, node)->name, name) == 0)
            return CONTAINER_OF(node, group, node);
    group *team = calloc(1, sizeof *team);
    if (!team || !(team->name = strdup(name))) {
        free(team);
        return NULL;
    }
    list_append(&self->groups, &team->node);
    return team;
}

/* The sender as a new member of a group (NULL: the publishers); or NULL, and it hears why. */
static member *join(hub *self, const char *name, uint32_t rank, uint32_t ranks, int64_t opened)
{
    group *team = &self->publishers;
    if (name && !(team = group_named(self, name))) {
        dismiss(self, covey_sender(self->ctx), fail_no_memory());
        return NULL;
    }
    member *end = NULL;
    covey_status status = member_add(self, team, rank, ranks, opened, &end);
    if (status != COVEY_OK)
        dismiss(self, covey_sender(self->ctx), status);
    group_clear_if_empty(self, team);
    return end;
}

/* ---- Handlers ---- */

static covey_status on_publisher(covey_ctx *ctx, hub *self, const Wire__PublisherState *state)
{
    member *end = state->joining ? join(self, NULL, state->rank, state->ranks, 0)
                                 : map_get(&self->members, member_key(covey_sender(ctx)));
    if (!end || end->group != &self->publishers)
        return COVEY_OK;
    if (state->epoch != end->epoch) {
        end->request = 0;
        if (end->epoch)
            break_offer(self, end, "gave up");
        end->request = end->epoch = state->epoch;
        end->wanted = state->version;
        end->subscribers = state->subscribers;
        end->keep = state->keep;
    }
    end->expired = state->expired;
    end->generation = state->generation;
    advance_all(self);
    return COVEY_OK;
}

static covey_status on_subscriber(covey_ctx *ctx, hub *self, const Wire__SubscriberState *state)
{
    if (state->n_versions < 1 || state->n_versions > 2 || state->n_epochs != state->n_versions)
        return COVEY_OK;
    member *end = state->joining
                      ? join(self, state->group, state->rank, state->ranks, state->opened)
                      : map_get(&self->members, member_key(covey_sender(ctx)));
    if (!end || end->group == &self->publishers || (end->busy && state->order != end->order))
        return COVEY_OK;
    bool replaced = state->generation != end->generation;
    bool relays_anew =
        memcmp(end->epochs, state->epochs, state->n_epochs * sizeof *end->epochs) != 0;
    bool others_care = state->joining || replaced || relays_anew || end->absent || end->silent ||
                       (end->fill.running && !state->filling);
    end->busy = end->absent = end->silent = false;
    end->generation = state->generation;
    end->detached = state->detached;
    end->serves_latecomers = state->serves_latecomers;
    end->copies_by_cpu = state->copies_by_cpu;
    end->layout_hash = state->layout_hash;
    end->copies = (uint32_t)state->n_versions;
    memcpy(end->versions, state->versions, end->copies * sizeof *end->versions);
    memcpy(end->epochs, state->epochs, end->copies * sizeof *end->epochs);
    end->serving = state->serving;
    end->served = state->served;
    end->request = state->update;
    end->wanted = state->at_least;
    end->expired = state->expired;
    if (end->fill.running && !state->filling)
        fill_ended(self, end, state);
    if (replaced)
        end->failure.version = 0; /* the new memory may do better */
    if (others_care)
        advance_all(self);
    else
        group_advance(self, end->group);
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

static void on_end(covey_ctx *ctx, hub *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    self->in_round = false;
    for (map_entry *entry; (entry = map_next(&self->members, NULL));) {
        group *team = ((member *)entry->value)->group;
        member_remove(self, entry->value, "ended");
        group_clear_if_empty(self, team);
    }
    map_clear(&self->members);
}

COVEY_ACTOR(weights_hub, hub, COVEY_INIT(Wire__WeightsWake, wire__weights_wake, on_start),
            COVEY_ON(Wire__PublisherState, wire__publisher_state, on_publisher),
            COVEY_ON(Wire__SubscriberState, wire__subscriber_state, on_subscriber),
            COVEY_ON(Covey__Undelivered, covey__undelivered, on_undelivered),
            COVEY_CLEANUP(on_end));

covey_status covey_weights_hub_spawn(covey_ctx *ctx, covey_ref *ref)
{
    return covey_spawn(ctx, &weights_hub, NULL, ref);
}

/*
 * Which version a group of subscribers moves to, and from where each rank reads it.
 *
 * Subscribers that want the same blocks (equal `layout_hash`) form chains: the first reads from the
 * publishers, and each later one from a member that has no reader yet, whole or still filling. So
 * the publishers send each layout's bytes once, and nobody sends more than one copy at a time. A
 * relay on which a read has failed serves that version again only if nobody else can, and never if
 * its values had changed.
 *
 * Only a copy with a digest is relayed, and on a CPU a digest takes about as long as a copy within
 * one host. So a subscriber takes none while no other has its layout, and one that can copy from
 * the publishers' own host stays out of the chains.
 */
#include "actors/weights/hub.h"
#include "base/log.h"
#include "base/status.h"
#include "rdma/tensors/geometry.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A subscriber gives a version up after so many failed fetches of it. */
#define ATTEMPTS_MOST 8

#define FOR_EACH_RANK(member, group)                                                               \
    for (hub_member **member##_slot = (group)->ranks, *(member);                                   \
         member##_slot < (group)->ranks + (group)->size && ((member) = *member##_slot, true);      \
         member##_slot++)

/* ---- Copies ---- */

/* 0 for a copy that is not whole, or is about to be written. */
static uint64_t version_of(const hub_member *member, uint32_t copy)
{
    return member->fill.running && member->fill.copy == copy ? 0 : member->versions[copy];
}

bool member_holds(const hub_member *member, uint64_t version)
{
    return version && (version_of(member, 0) == version || version_of(member, 1) == version);
}

static bool member_fetches(const hub_member *member, uint64_t version)
{
    return member->fill.running && member->fill.version == version;
}

/* The newest version that every rank holds and none is past, or 0. */
static uint64_t common_version(const hub_group *group)
{
    uint64_t best = 0;
    for (uint32_t copy = 0; copy < 2; copy++) {
        uint64_t version = version_of(group->ranks[0], copy);
        FOR_EACH_RANK(member, group)
        if (!member_holds(member, version) || version < member->served)
            version = 0;
        best = MAX(best, version);
    }
    return best;
}

/* ---- Chains ---- */

static bool on_one_host(const hub_member *first, const hub_member *second)
{
    return memcmp(first->ref.host, second->ref.host, sizeof first->ref.host) == 0;
}

static void unlink_upstream(hub_member *member)
{
    if (member->upstream)
        member->upstream->reader = NULL;
    member->upstream = NULL;
}

static void orphan_readers(hub_member *member)
{
    for (hub_member *reader = member->reader, *next; reader; reader = next) {
        next = reader->reader;
        reader->fill.orphaned = true;
        unlink_upstream(reader);
    }
}

void fill_cut(hub_member *member)
{
    unlink_upstream(member);
    orphan_readers(member);
    member->fill.running = false;
}

/* The epoch under which the member can pass `version` on, or 0. */
static uint64_t relay_epoch(const hub_member *member, uint64_t version, uint32_t *copy)
{
    uint64_t epoch = 0;
    if (member_holds(member, version)) {
        *copy = version_of(member, 0) != version;
        epoch = member->epochs[*copy];
    } else if (member_fetches(member, version) && member->fill.relayable &&
               !member->fill.orphaned) {
        *copy = member->fill.copy;
        epoch = member->fill.epoch;
    }
    return member->silent || member->absent || epoch == member->changed ? 0 : epoch;
}

/* The fault may be the reader's or the link's, so the relay is asked to show that it is alive. */
static void suspect_relay(hub *self, hub_member *relay, uint64_t epoch)
{
    Wire__WeightsWake wake = WIRE__WEIGHTS_WAKE__INIT;
    relay->suspect = epoch;
    relay->silent = true;
    (void)covey_send(self->ctx, relay->ref, &wake.base); /* if lost, its next report will do */
}

void fill_ended(hub *self, hub_member *member, const Wire__SubscriberState *state)
{
    member->fill.running = false;
    if (state->status == COVEY_OK) {
        unlink_upstream(member);
        return;
    }
    /* A fill that was cancelled, or whose relay gave up, says nothing about this subscriber. */
    bool blameless = state->status == COVEY_CANCELLED || member->fill.orphaned;
    if (member->upstream && !blameless && state->relay_changed) {
        member->upstream->changed = member->fill.source;
        blameless = true;
    } else if (member->upstream && !blameless) {
        blameless =
            state->status == COVEY_STALE && member->upstream->suspect != member->fill.source;
        suspect_relay(self, member->upstream, member->fill.source);
    }
    fill_cut(member);
    if (blameless)
        return;
    member->failure.count =
        member->failure.version == member->fill.version ? member->failure.count + 1 : 1;
    member->failure.version = member->fill.version;
    member->failure.refused = state->refused;
    kept_clear(&member->failure.error);
    kept_set(&member->failure.error, state->status, "%s", state->cause);
    if (state->refused || member->failure.count == ATTEMPTS_MOST)
        log_write(COVEY_LOG_WARNING, "a subscriber cannot get version %" PRIu64 ": %s",
                  member->fill.version, state->cause);
}

static bool given_up(const hub_member *member, uint64_t version)
{
    return member->failure.version == version &&
           (member->failure.refused || member->failure.count >= ATTEMPTS_MOST);
}

covey_status group_failure(const hub *self, const hub_group *group)
{
    FOR_EACH_RANK(member, group)
    if (member && given_up(member, self->version))
        return kept_raise(&member->failure.error);
    return COVEY_OK;
}

/* Subscribers that want the same blocks as one member. */
typedef struct {
    hub_member *relay; /* the best one to read the version from */
    uint64_t newest;   /* that any of them can pass on, or that the member holds */
    bool any;
} same_layout;

static same_layout same_layout_find(const hub *self, const hub_member *member, uint64_t version)
{
    same_layout found = {.newest = MAX(version_of(member, 0), version_of(member, 1))};
    int best = -1;
    uint32_t copy;
    MAP_FOR_EACH (entry, &self->members) {
        hub_member *other = entry->value;
        if (other == member || other->group == &self->publishers ||
            other->layout_hash != member->layout_hash)
            continue;
        found.any = true;
        for (uint32_t i = 0; i < 2; i++)
            if (relay_epoch(other, version_of(other, i), &copy))
                found.newest = MAX(found.newest, version_of(other, i));
        uint64_t epoch = version ? relay_epoch(other, version, &copy) : 0;
        bool trusted = epoch != other->suspect;
        if (!epoch || (!trusted && self->on_offer) ||
            (other->reader && other->reader->fill.version == version))
            continue;
        int score = 4 * trusted + 2 * on_one_host(other, member) + member_holds(other, version);
        /* Ties go by key, so that each round forms the chains whose plans are kept. */
        if (score > best || (score == best && other->key < found.relay->key)) {
            best = score;
            found.relay = other;
        }
    }
    return found;
}

/* ---- Fetching ---- */

typedef struct {
    Wire__WeightSource source;
    Covey__Ref ref;
} source_message;

static covey_status send_fetch(hub *self, hub_member *member, hub_member *relay,
                               Wire__FetchWeights *order)
{
    order->n_sources = relay ? 1 : self->publishers.size;
    order->sources = calloc(order->n_sources, sizeof *order->sources);
    source_message *parts = calloc(order->n_sources, sizeof *parts);
    covey_status status = order->sources && parts ? COVEY_OK : fail_no_memory();
    for (size_t i = 0; i < order->n_sources && status == COVEY_OK; i++) {
        const hub_member *from = relay ? relay : self->publishers.ranks[i];
        Wire__WeightSource *source = order->sources[i] = &parts[i].source;
        wire__weight_source__init(source);
        covey_ref_to_message(from->ref, source->actor = &parts[i].ref);
        source->generation = from->generation;
        source->epoch = relay ? relay_epoch(relay, order->version, &source->copy) : from->epoch;
    }
    if (status == COVEY_OK)
        status = covey_send(self->ctx, member->ref, &order->base);
    free(order->sources);
    free(parts);
    return status;
}

static bool reads_directly(const hub *self, const hub_member *member)
{
    if (!self->on_offer || !member->copies_by_cpu || member->serves_latecomers)
        return false;
    for (uint32_t rank = 0; rank < self->publishers.size; rank++)
        if (!on_one_host(self->publishers.ranks[rank], member))
            return false;
    return true;
}

static void order_fetch(hub *self, hub_member *member, uint64_t version)
{
    bool direct = reads_directly(self, member);
    same_layout found = direct ? (same_layout){0} : same_layout_find(self, member, version);
    if (!found.relay && !self->on_offer)
        return;
    Wire__FetchWeights order = WIRE__FETCH_WEIGHTS__INIT;
    order.order = ++self->orders;
    order.version = version;
    order.copy = member->copies == 2 && !member->serving;
    order.relayed = found.relay != NULL;
    member->in_chains |= found.any;
    order.relayable = member->serves_latecomers || (member->in_chains && !direct);
    order.update = member->request;
    order.kept = !found.relay && !self->in_round;
    if (hub_check_sent(self, send_fetch(self, member, found.relay, &order)) != COVEY_OK)
        return;
    self->used = MAX(self->used, version);
    member->group->skipped |= member->copies == 2 && member->versions[order.copy] > member->served;
    member->order = member->fill.epoch = order.order;
    member->busy = member->fill.running = true;
    member->fill.orphaned = false;
    member->fill.relayable = order.relayable;
    member->fill.version = version;
    member->fill.copy = order.copy;
    orphan_readers(member);
    if (found.relay) {
        uint32_t copy;
        member->fill.source = relay_epoch(found.relay, version, &copy);
        orphan_readers(found.relay);
        found.relay->reader = member;
        member->upstream = found.relay;
    }
}

/* The version that the whole group can get now and has not, or 0. */
static uint64_t next_version(const hub *self, const hub_group *group, uint64_t common)
{
    uint64_t version = self->version;
    if (version <= common)
        return 0;
    if (!self->on_offer)
        FOR_EACH_RANK(member, group)
        {
            uint64_t newest = same_layout_find(self, member, 0).newest;
            version = MIN(version, newest);
        }
    FOR_EACH_RANK(member, group)
    if (version <= common || version < member->served || given_up(member, version) ||
        (!self->on_offer && !member_holds(member, version) && !member_fetches(member, version) &&
         !same_layout_find(self, member, version).relay))
        return 0;
    return version;
}

/* ---- Updates ---- */

/* What the ranks have in common just now. */
typedef struct {
    uint64_t common, next, wanted;
    bool all_update, any_expired, any_busy, any_in_place;
    bool tearing; /* a copy that is served is being written */
    bool staged;  /* some rank has yet to switch to `common` */
} group_view;

static group_view view_group(const hub *self, const hub_group *group)
{
    group_view view = {.all_update = group->present == group->size, .wanted = 1};
    if (group->present == group->size) {
        view.common = common_version(group);
        view.next = next_version(self, group, view.common);
    }
    FOR_EACH_RANK(member, group)
    {
        if (!member)
            continue;
        view.all_update &= member->request != 0;
        view.any_expired |= member->request && member->expired;
        view.any_busy |= member->busy;
        view.any_in_place |= member->copies == 1;
        view.tearing |= member->copies == 1 && member->fill.running;
        view.staged |= view.common > member->served;
        view.wanted = MAX(view.wanted, member->wanted);
    }
    return view;
}

static void updates_finish(hub *self, hub_group *group, covey_status status, uint64_t version)
{
    char cause[ERROR_MESSAGE_BYTES];
    Wire__WeightsVerdict verdict = verdict_make(status, cause);
    verdict.version = version;
    FOR_EACH_RANK(member, group)
    {
        if (!member || !member->request)
            continue;
        member->order = verdict.order = ++self->orders;
        member->busy = true;
        member_verdict(self, member, &verdict);
        if (status != COVEY_OK && !self->on_offer)
            member->failure.count = 0; /* it has been told, and may try again */
    }
}

static covey_status explain_wait(const hub *self, const hub_group *group, const group_view *view)
{
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (!group->ranks[rank] || !group->ranks[rank]->request)
            return fail(COVEY_DEADLINE, "the update timed out: rank %" PRIu32 " of group \"%s\" %s",
                        rank, NAME_TEXT(group->name),
                        group->ranks[rank] ? "has not called for it" : "is missing");
    if (self->version < view->wanted)
        return fail(COVEY_DEADLINE,
                    "the update timed out: version %" PRIu64 " is not published yet", view->wanted);
    return fail(COVEY_DEADLINE, "the update timed out: version %" PRIu64 " %s", self->version,
                view->next
                    ? "has not arrived yet"
                    : "is no longer on offer, and no other subscriber can pass it on; "
                      "publish again or with `keep`, or give a subscriber `serve_latecomers`");
}

static bool group_refused(const hub *self, const hub_group *group)
{
    FOR_EACH_RANK(member, group)
    if (given_up(member, self->version) && member->failure.refused)
        return true;
    return false;
}

/* True if it gave a verdict. */
static bool settle_updates(hub *self, hub_group *group, const group_view *view)
{
    bool usable = view->common >= view->wanted && !view->tearing;
    bool worth_waiting = view->any_in_place && view->next && !view->staged && !view->any_expired;
    if (view->all_update && !view->any_busy) {
        if (usable && !worth_waiting && !group_refused(self, group)) {
            group->keep_staged = group->skipped && !view->staged;
            group->skipped &= !view->staged;
            updates_finish(self, group, COVEY_OK, view->common);
            return true;
        }
        covey_status status = view->wanted <= self->version ? group_failure(self, group) : COVEY_OK;
        if (status != COVEY_OK) {
            updates_finish(self, group, status, 0);
            return true;
        }
    }
    if (view->any_expired && !(view->all_update && view->any_busy))
        updates_finish(self, group, explain_wait(self, group, view), 0);
    return view->any_expired;
}

void group_advance(hub *self, hub_group *group)
{
    group_view view = view_group(self, group);
    if (settle_updates(self, group, &view) || !view.next)
        return;
    /* Do not overwrite a spare that holds the version which the group is about to serve. */
    if (view.staged && view.common >= view.wanted && (group->keep_staged || view.all_update))
        return;
    FOR_EACH_RANK(member, group)
    if (!member->busy && !member->detached && !member->fill.running &&
        !member_holds(member, view.next) && (member->copies == 2 || view.all_update))
        order_fetch(self, member, view.next);
}

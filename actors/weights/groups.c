/*
 * Which version a group of subscribers moves to, and from where each rank reads it.
 *
 * Subscribers with one layout_hash form chains: the first reads from the publishers, and each later
 * one from a member that has no reader yet, whole or still filling. So the publishers send each
 * layout's bytes once, and nobody sends more than one copy at a time. A relay on which a read has
 * failed serves that version again only if nobody else can, and never if its values had changed.
 *
 * Only a copy with a digest is relayed, and on a CPU a digest takes about as long as a copy within
 * one host. So a subscriber takes none while it is the only one of its layout_hash, and one that
 * can copy from the publishers' own host stays out of the chains.
 */
#include "actors/weights/hub.h"
#include "base/log.h"
#include "base/status.h"
#include "rdma/tensors/geometry.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define ATTEMPTS_MOST 8

#define FOR_EACH_RANK(end, team)                                                                   \
    for (member **end##_slot = (team)->ranks, *(end);                                              \
         end##_slot < (team)->ranks + (team)->size && ((end) = *end##_slot, true); end##_slot++)

/* ---- Copies ---- */

/* 0 for a copy that is not whole, or is about to be written. */
static uint64_t version_of(const member *end, uint32_t copy)
{
    return end->fill.running && end->fill.copy == copy ? 0 : end->versions[copy];
}

bool member_holds(const member *end, uint64_t version)
{
    return version && (version_of(end, 0) == version || version_of(end, 1) == version);
}

static bool member_fetches(const member *end, uint64_t version)
{
    return end->fill.running && end->fill.version == version;
}

static uint64_t larger(uint64_t first, uint64_t second)
{
    return first > second ? first : second;
}

/* The newest version that every rank holds and none is past, or 0. */
static uint64_t common_version(const group *team)
{
    uint64_t best = 0;
    for (uint32_t copy = 0; copy < 2; copy++) {
        uint64_t version = version_of(team->ranks[0], copy);
        FOR_EACH_RANK(end, team)
        if (!member_holds(end, version) || version < end->served)
            version = 0;
        best = larger(best, version);
    }
    return best;
}

/* ---- Chains ---- */

static bool on_one_host(const member *first, const member *second)
{
    return memcmp(first->ref.host, second->ref.host, sizeof first->ref.host) == 0;
}

static void unlink_upstream(member *end)
{
    if (end->upstream)
        end->upstream->reader = NULL;
    end->upstream = NULL;
}

static void doom_readers(member *end)
{
    for (member *reader = end->reader, *next; reader; reader = next) {
        next = reader->reader;
        reader->fill.doomed = true;
        unlink_upstream(reader);
    }
}

void fill_cut(member *end)
{
    unlink_upstream(end);
    doom_readers(end);
    end->fill.running = false;
}

/* The epoch under which the member can pass `version` on, or 0. */
static uint64_t relay_epoch(const member *end, uint64_t version, uint32_t *copy)
{
    uint64_t epoch = 0;
    if (member_holds(end, version)) {
        *copy = version_of(end, 0) != version;
        epoch = end->epochs[*copy];
    } else if (member_fetches(end, version) && end->fill.relayable && !end->fill.doomed) {
        *copy = end->fill.copy;
        epoch = end->fill.epoch;
    }
    return end->silent || end->absent || epoch == end->changed ? 0 : epoch;
}

/* The fault may be the reader's or the link's, so the relay is asked to show that it is alive. */
static void suspect_relay(hub *self, member *relay, uint64_t epoch)
{
    Wire__WeightsWake wake = WIRE__WEIGHTS_WAKE__INIT;
    relay->suspect = epoch;
    relay->silent = true;
    (void)covey_send(self->ctx, relay->ref, &wake.base); /* or its next update shows it */
}

void fill_ended(hub *self, member *end, const Wire__SubscriberState *state)
{
    end->fill.running = false;
    if (state->status == COVEY_OK) {
        unlink_upstream(end);
        return;
    }
    /* A fill that was called off, or whose relay gave up, says nothing about this subscriber. */
    bool blameless = state->status == COVEY_CANCELLED || end->fill.doomed;
    if (end->upstream && !blameless && state->relay_changed) {
        end->upstream->changed = end->fill.source;
        blameless = true;
    } else if (end->upstream && !blameless) {
        blameless = state->status == COVEY_STALE && end->upstream->suspect != end->fill.source;
        suspect_relay(self, end->upstream, end->fill.source);
    }
    fill_cut(end);
    if (blameless)
        return;
    end->failure.count = end->failure.version == end->fill.version ? end->failure.count + 1 : 1;
    end->failure.version = end->fill.version;
    end->failure.refused = state->refused;
    end->failure.status = state->status;
    free(end->failure.cause);
    end->failure.cause = strdup(state->cause);
    if (state->refused || end->failure.count == ATTEMPTS_MOST)
        log_write(COVEY_LOG_WARNING, "a subscriber cannot get version %" PRIu64 ": %s",
                  end->fill.version, state->cause);
}

static bool given_up(const member *end, uint64_t version)
{
    return end->failure.version == version &&
           (end->failure.refused || end->failure.count >= ATTEMPTS_MOST);
}

covey_status group_failure(const hub *self, const group *team)
{
    FOR_EACH_RANK(end, team)
    if (end && given_up(end, self->version))
        return fail(status_never_ok(end->failure.status), "%s",
                    end->failure.cause ? end->failure.cause : "out of memory");
    return COVEY_OK;
}

/* Subscribers that want the same blocks as one member. */
typedef struct {
    member *relay;   /* the best one to read the version from */
    uint64_t newest; /* that any of them can pass on, or that the member holds */
    bool any;
} kin;

static kin find_kin(const hub *self, const member *end, uint64_t version)
{
    kin found = {.newest = larger(version_of(end, 0), version_of(end, 1))};
    int best = -1;
    uint32_t copy;
    MAP_FOR_EACH (entry, &self->members) {
        member *other = entry->value;
        if (other == end || other->group == &self->publishers ||
            other->layout_hash != end->layout_hash)
            continue;
        found.any = true;
        for (uint32_t i = 0; i < 2; i++)
            if (relay_epoch(other, version_of(other, i), &copy))
                found.newest = larger(found.newest, version_of(other, i));
        uint64_t epoch = version ? relay_epoch(other, version, &copy) : 0;
        bool trusted = epoch != other->suspect;
        if (!epoch || (!trusted && self->on_offer) ||
            (other->reader && other->reader->fill.version == version))
            continue;
        int score = 4 * trusted + 2 * on_one_host(other, end) + member_holds(other, version);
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

static covey_status send_fetch(hub *self, member *end, member *relay, Wire__FetchWeights *order)
{
    order->n_sources = relay ? 1 : self->publishers.size;
    order->sources = calloc(order->n_sources, sizeof *order->sources);
    source_message *parts = calloc(order->n_sources, sizeof *parts);
    covey_status status = order->sources && parts ? COVEY_OK : fail_no_memory();
    for (size_t i = 0; i < order->n_sources && status == COVEY_OK; i++) {
        const member *from = relay ? relay : self->publishers.ranks[i];
        Wire__WeightSource *source = order->sources[i] = &parts[i].source;
        wire__weight_source__init(source);
        covey_ref_to_message(from->ref, source->actor = &parts[i].ref);
        source->generation = from->generation;
        source->epoch = relay ? relay_epoch(relay, order->version, &source->copy) : from->epoch;
    }
    if (status == COVEY_OK)
        status = covey_send(self->ctx, end->ref, &order->base);
    free(order->sources);
    free(parts);
    return status;
}

static bool reads_directly(const hub *self, const member *end)
{
    if (!self->on_offer || !end->copies_by_cpu || end->serves_latecomers)
        return false;
    for (uint32_t rank = 0; rank < self->publishers.size; rank++)
        if (!on_one_host(self->publishers.ranks[rank], end))
            return false;
    return true;
}

static void order_fetch(hub *self, member *end, uint64_t version)
{
    bool direct = reads_directly(self, end);
    kin found = direct ? (kin){0} : find_kin(self, end, version);
    if (!found.relay && !self->on_offer)
        return;
    Wire__FetchWeights order = WIRE__FETCH_WEIGHTS__INIT;
    order.order = ++self->orders;
    order.version = version;
    order.copy = end->copies == 2 && !end->serving;
    order.relayed = found.relay != NULL;
    end->in_chains |= found.any;
    order.relayable = end->serves_latecomers || (end->in_chains && !direct);
    order.update = end->request;
    order.kept = !found.relay && !self->in_round;
    if (hub_check_sent(self, send_fetch(self, end, found.relay, &order)) != COVEY_OK)
        return;
    self->used = larger(self->used, version);
    end->group->skipped |= end->copies == 2 && end->versions[order.copy] > end->served;
    end->order = end->fill.epoch = order.order;
    end->busy = end->fill.running = true;
    end->fill.doomed = false;
    end->fill.relayable = order.relayable;
    end->fill.version = version;
    end->fill.copy = order.copy;
    doom_readers(end);
    if (found.relay) {
        uint32_t copy;
        end->fill.source = relay_epoch(found.relay, version, &copy);
        doom_readers(found.relay);
        found.relay->reader = end;
        end->upstream = found.relay;
    }
}

/* The version that the whole group can get now and has not, or 0. */
static uint64_t next_version(const hub *self, const group *team, uint64_t common)
{
    uint64_t version = self->version;
    if (version <= common)
        return 0;
    if (!self->on_offer)
        FOR_EACH_RANK(end, team)
        {
            uint64_t newest = find_kin(self, end, 0).newest;
            version = newest < version ? newest : version;
        }
    FOR_EACH_RANK(end, team)
    if (version <= common || version < end->served || given_up(end, version) ||
        (!self->on_offer && !member_holds(end, version) && !member_fetches(end, version) &&
         !find_kin(self, end, version).relay))
        return 0;
    return version;
}

/* ---- Updates ---- */

/* What the ranks have in common just now. */
typedef struct {
    uint64_t common, next, wanted;
    bool all_update, any_expired, any_busy, any_in_place;
    bool tearing; /* a copy that is served is being written */
    bool staged;  /* some rank has yet to flip to `common` */
} group_view;

static group_view view_group(const hub *self, const group *team)
{
    group_view view = {.all_update = team->present == team->size, .wanted = 1};
    if (team->present == team->size) {
        view.common = common_version(team);
        view.next = next_version(self, team, view.common);
    }
    FOR_EACH_RANK(end, team)
    {
        if (!end)
            continue;
        view.all_update &= end->request != 0;
        view.any_expired |= end->request && end->expired;
        view.any_busy |= end->busy;
        view.any_in_place |= end->copies == 1;
        view.tearing |= end->copies == 1 && end->fill.running;
        view.staged |= view.common > end->served;
        view.wanted = larger(view.wanted, end->wanted);
    }
    return view;
}

static void end_updates(hub *self, group *team, covey_status status, uint64_t version)
{
    char cause[ERROR_MESSAGE_BYTES] = "";
    if (status != COVEY_OK)
        (void)stpcpy(cause, covey_error());
    Wire__WeightsVerdict verdict = WIRE__WEIGHTS_VERDICT__INIT;
    verdict.version = version;
    verdict.status = status;
    verdict.cause = cause;
    FOR_EACH_RANK(end, team)
    {
        if (!end || !end->request)
            continue;
        end->order = verdict.order = ++self->orders;
        end->busy = true;
        member_verdict(self, end, &verdict);
        if (status != COVEY_OK && !self->on_offer)
            end->failure.count = 0; /* it has been told, and may try again */
    }
}

static covey_status explain_wait(const hub *self, const group *team, const group_view *view)
{
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (!team->ranks[rank] || !team->ranks[rank]->request)
            return fail(COVEY_DEADLINE, "the update timed out: rank %" PRIu32 " of group \"%s\" %s",
                        rank, NAME_TEXT(team->name),
                        team->ranks[rank] ? "has not called for it" : "is missing");
    if (self->version < view->wanted)
        return fail(COVEY_DEADLINE,
                    "the update timed out: version %" PRIu64 " is not published yet", view->wanted);
    return fail(COVEY_DEADLINE, "the update timed out: version %" PRIu64 " %s", self->version,
                view->next
                    ? "has not arrived yet"
                    : "is no longer on offer, and no other subscriber can pass it on; "
                      "publish again or with `keep`, or give a subscriber `serve_latecomers`");
}

static bool group_refused(const hub *self, const group *team)
{
    FOR_EACH_RANK(end, team)
    if (given_up(end, self->version) && end->failure.refused)
        return true;
    return false;
}

/* True if it gave a verdict. */
static bool settle_updates(hub *self, group *team, const group_view *view)
{
    bool usable = view->common >= view->wanted && !view->tearing;
    bool worth_waiting = view->any_in_place && view->next && !view->staged && !view->any_expired;
    if (view->all_update && !view->any_busy) {
        if (usable && !worth_waiting && !group_refused(self, team)) {
            team->keep_staged = team->skipped && !view->staged;
            team->skipped &= !view->staged;
            end_updates(self, team, COVEY_OK, view->common);
            return true;
        }
        covey_status status = view->wanted <= self->version ? group_failure(self, team) : COVEY_OK;
        if (status != COVEY_OK) {
            end_updates(self, team, status, 0);
            return true;
        }
    }
    if (view->any_expired && !(view->all_update && view->any_busy))
        end_updates(self, team, explain_wait(self, team, view), 0);
    return view->any_expired;
}

void group_advance(hub *self, group *team)
{
    group_view view = view_group(self, team);
    if (settle_updates(self, team, &view) || !view.next)
        return;
    /* A version that the group is about to flip to stays. */
    if (view.staged && view.common >= view.wanted && (team->keep_staged || view.all_update))
        return;
    FOR_EACH_RANK(end, team)
    if (!end->busy && !end->detached && !end->fill.running && !member_holds(end, view.next) &&
        (end->copies == 2 || view.all_update))
        order_fetch(self, end, view.next);
}

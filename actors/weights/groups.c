/* Which version a group of subscribers moves to, and when. */
#include "actors/weights/hub.h"
#include "base/log.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

/* A subscriber gives a version up after so many failed fetches of it. */
#define ATTEMPTS_MOST 8

/* ---- Copies ---- */

/* True for a version of an earlier era whose number the present publishers use, or are going to. */
static bool is_superseded(const hub_model *model, version_id version)
{
    return model->version.number && version.era != model->version.era &&
           version.number >= model->era_start;
}

version_id version_of(const hub_member *member, uint32_t copy)
{
    bool written = member->fill.running && member->fill.copy == copy;
    return written || is_superseded(member->group->model, member->versions[copy])
               ? (version_id){0}
               : member->versions[copy];
}

bool member_holds(const hub_member *member, version_id version)
{
    return same_version(version_of(member, 0), version) ||
           same_version(version_of(member, 1), version);
}

bool member_fetches(const hub_member *member, version_id version)
{
    return member->fill.running && same_version(member->fill.version, version);
}

/* The lowest version that it may move to. Only a rollback takes a subscriber backwards. */
static uint64_t member_floor(const hub_member *member)
{
    const hub_model *model = member->group->model;
    return model->rolled_back && is_superseded(model, member->served) ? 0 : member->served.number;
}

/*
 * The least version that its update takes. One that serves 90 and asks for 91 would wait long after
 * a rollback to 50, so it takes any version then.
 */
static uint64_t member_at_least(const hub_member *member)
{
    uint64_t served = member->served.number;
    bool voided = !member_floor(member) && served > member->group->model->version.number;
    return voided && member->wanted > served ? 0 : member->wanted;
}

/* The newest version that every rank holds and none is past, or none. */
static version_id common_version(const hub_group *group)
{
    version_id best = {0};
    for (uint32_t copy = 0; copy < 2; copy++) {
        version_id version = version_of(group->ranks[0], copy);
        FOR_EACH_RANK (member, group)
            if (!member_holds(member, version) || version.number < member_floor(member))
                version.number = 0;
        best = version.number > best.number ? version : best;
    }
    return best;
}

/* ---- Failures ---- */

/* The fault may be the reader's or the link's, so the relay is asked to show that it is alive. */
static void suspect_relay(hub_member *relay, uint64_t epoch)
{
    Wire__WeightsWake wake = WIRE__WEIGHTS_WAKE__INIT;
    relay->suspect_epoch = epoch;
    relay->silent = true;
    /* If this is lost for want of memory, the relay's next report will do. */
    covey_future_release(
        covey_send_when_room(relay->group->model->hub->ctx, relay->ref, &wake.base));
}

void fill_ended(hub_member *member, const Wire__SubscriberState *state)
{
    member->fill.running = false;
    if (!member->fill.version.number) /* it only planned: a real fetch will meet the same fault */
        return;
    if (state->status == COVEY_OK) {
        member->failure.refused = false;
        fill_unlink(member);
        return;
    }
    /* A fill that was cancelled, or whose relay gave up, says nothing about this subscriber. */
    bool blameless = state->status == COVEY_CANCELLED || member->fill.orphaned;
    if (member->upstream && !blameless && state->relay_changed) {
        member->upstream->changed_epoch = member->fill.source;
        blameless = true;
    } else if (member->upstream && !blameless) {
        blameless =
            state->status == COVEY_STALE && member->upstream->suspect_epoch != member->fill.source;
        suspect_relay(member->upstream, member->fill.source);
    }
    fill_cut(member);
    if (blameless)
        return;
    bool again = same_version(member->failure.version, member->fill.version);
    member->failure.count = again ? member->failure.count + 1 : 1;
    member->failure.version = member->fill.version;
    member->failure.refused = state->refused;
    member->failure.contents = member->group->model->facts.contents;
    kept_clear(&member->failure.error);
    kept_set(&member->failure.error, state->status, "%s", state->cause);
    if (state->refused || member->failure.count == ATTEMPTS_MOST)
        log_write(COVEY_LOG_WARNING, "a subscriber cannot get version %" PRIu64 ": %s",
                  member->fill.version.number, state->cause);
}

bool member_stays_refused(const hub_member *member)
{
    const hub_model *model = member->group->model;
    return member->failure.refused && member->failure.contents == model->facts.contents &&
           !member->fill.running && !(member->request && model->on_offer);
}

static bool is_refused(const hub_member *member, version_id version)
{
    return (member->failure.refused && same_version(member->failure.version, version)) ||
           (member_stays_refused(member) && !member->group->model->on_offer);
}

static bool given_up(const hub_member *member, version_id version)
{
    return is_refused(member, version) || (same_version(member->failure.version, version) &&
                                           member->failure.count >= ATTEMPTS_MOST);
}

/* It came back from earlier publishers with a version that the present ones have not reached. */
static bool is_ahead(const hub_member *member)
{
    const hub_model *model = member->group->model;
    return is_superseded(model, member->served) && member_floor(member) > model->version.number;
}

covey_status group_failure(const hub_group *group)
{
    const hub_model *model = group->model;
    FOR_EACH_RANK (member, group) {
        if (member && is_ahead(member))
            return fail(COVEY_STALE,
                        "the subscriber has version %" PRIu64
                        " of an earlier trainer, and this one "
                        "is at %" PRIu64 ": to go back, the trainer must publish with a rollback",
                        member->served.number, model->version.number);
        if (member && given_up(member, model->version))
            return kept_raise(&member->failure.error);
    }
    return COVEY_OK;
}

/* ---- Fetching ---- */

typedef struct {
    Wire__WeightSource source;
    Covey__Ref ref;
} source_message;

static covey_status send_fetch(hub_member *member, hub_member *relay, Wire__FetchWeights *order)
{
    const hub_model *model = member->group->model;
    order->n_sources = relay ? 1 : model->publishers.size;
    order->sources = calloc(order->n_sources, sizeof *order->sources);
    source_message *parts = calloc(order->n_sources, sizeof *parts);
    if (!order->sources || !parts) {
        free(order->sources);
        free(parts);
        return covey_exit(model->hub->ctx, fail_no_memory()); /* as hub_send() would */
    }
    order->near = true;
    for (size_t i = 0; i < order->n_sources; i++) {
        const hub_member *from = relay ? relay : model->publishers.ranks[i];
        Wire__WeightSource *source = order->sources[i] = &parts[i].source;
        wire__weight_source__init(source);
        covey_ref_to_message(from->ref, source->actor = &parts[i].ref);
        source->generation = from->generation;
        source->epoch =
            relay ? relay_epoch(relay, (version_id){order->version, order->era}, &source->copy)
                  : from->offer.epoch;
        order->near &= on_one_host(from, member);
    }
    covey_status status = hub_send(model->hub, member->ref, &order->base);
    free(order->sources);
    free(parts);
    return status;
}

/* With no `version`, the member only plans. */
static void order_fetch(hub_member *member, version_id version, hub_member *relay)
{
    hub_model *model = member->group->model;
    Wire__FetchWeights order = WIRE__FETCH_WEIGHTS__INIT;
    order.order = ++model->hub->orders;
    order.version = version.number;
    order.era = version.era;
    order.copy = member->copies == 2 && !member->serving;
    order.relayed = relay != NULL;
    order.in_steps = member->layout->count > 1 && (relay || !reads_directly(member));
    order.update = member->request;
    order.kept = version.number && !relay && !model->in_round;
    order.delta = model->facts.delta;
    if (send_fetch(member, relay, &order) != COVEY_OK)
        return;
    model->highest_version = MAX(model->highest_version, version.number);
    version_id overwritten = version_of(member, order.copy);
    member->group->skipped |= member->copies == 2 && overwritten.number > member_floor(member);
    member->order = member->fill.epoch = order.order;
    member->busy = member->fill.running = true;
    member->fill.orphaned = false;
    member->fill.version = version;
    member->fill.copy = order.copy;
    fill_link(member, relay);
}

static bool is_idle(const hub_member *member)
{
    return !member->busy && !member->detached && !member->fill.running;
}

/* Before the first version, those who will read from the publishers make their plans. */
static void prepare(hub_member *member)
{
    uint64_t signature = member->group->model->facts.signature;
    uint64_t *prepared = reads_directly(member) ? &member->prepared : &member->layout->prepared;
    if (!signature || *prepared == signature || !is_idle(member) || member->versions[0].number ||
        member->versions[1].number)
        return;
    *prepared = signature;
    order_fetch(member, (version_id){0}, NULL);
}

/* The version that the whole group can get now and has not, or none. */
static version_id next_version(const hub_group *group, version_id common)
{
    const hub_model *model = group->model;
    version_id version = model->version;
    if (version.number <= common.number)
        return (version_id){0};
    FOR_EACH_RANK (member, group) {
        version_id newest = model->on_offer ? version : newest_nearby(member);
        version = newest.number < version.number ? newest : version;
    }
    FOR_EACH_RANK (member, group)
        if (version.number <= common.number || version.number < member_floor(member) ||
            given_up(member, version) ||
            (!model->on_offer && !member_holds(member, version) &&
             !member_fetches(member, version) && !relay_choose(member, version)))
            return (version_id){0};
    return version;
}

/* ---- Updates ---- */

/* What the ranks have in common just now. */
typedef struct {
    version_id common, next;
    uint64_t wanted;
    bool all_update, any_expired, any_busy, any_in_place, any_refused;
    bool tearing; /* a copy that is served is being written */
    bool staged;  /* some rank has yet to switch to `common` */
} group_view;

static group_view view_group(const hub_group *group)
{
    group_view view = {.all_update = group->present == group->size, .wanted = 1};
    if (group->present == group->size) {
        view.common = common_version(group);
        view.next = next_version(group, view.common);
    }
    FOR_EACH_RANK (member, group) {
        if (!member)
            continue;
        view.all_update &= member->request != 0;
        view.any_expired |= member->request && member->expired;
        view.any_busy |= member->busy;
        view.any_in_place |= member->copies == 1;
        view.any_refused |= is_refused(member, group->model->version);
        view.tearing |= member->copies == 1 && member->fill.running;
        view.staged |= view.common.number && !same_version(view.common, member->served);
        view.wanted = MAX(view.wanted, member_at_least(member));
    }
    return view;
}

static void updates_finish(hub_group *group, covey_status status, version_id version)
{
    char cause[ERROR_MESSAGE_BYTES];
    Wire__WeightsVerdict verdict = verdict_make(status, cause);
    verdict.version = version.number;
    verdict.era = version.era;
    FOR_EACH_RANK (member, group) {
        if (!member || !member->request)
            continue;
        member->order = verdict.order = ++group->model->hub->orders;
        member->busy = true;
        member_verdict(member, &verdict);
        if (status != COVEY_OK && !group->model->on_offer)
            member->failure.count = 0; /* it has been told, and may try again */
    }
}

static covey_status explain_wait(const hub_group *group, const group_view *view)
{
    uint64_t latest = group->model->version.number;
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (!group->ranks[rank] || !group->ranks[rank]->request)
            return fail(COVEY_DEADLINE, "the update timed out: rank %" PRIu32 " of group \"%s\" %s",
                        rank, NAME_TEXT(group->name),
                        group->ranks[rank] ? "has not called for it" : "is missing");
    if (latest < view->wanted && *group->model->name && !group->model->publishers.present)
        return fail(COVEY_DEADLINE, "the update timed out: model \"%s\" has no publisher",
                    NAME_TEXT(group->model->name));
    if (latest < view->wanted)
        return fail(COVEY_DEADLINE,
                    "the update timed out: version %" PRIu64 " is not published yet", view->wanted);
    return fail(COVEY_DEADLINE, "the update timed out: version %" PRIu64 " %s", latest,
                view->next.number
                    ? "has not arrived yet"
                    : "is no longer on offer, and no other subscriber can pass it on; "
                      "publish again, or with `keep`");
}

/* True if it gave a verdict. */
static bool settle_updates(hub_group *group, const group_view *view)
{
    bool usable = view->common.number >= view->wanted && !view->tearing;
    bool worth_waiting =
        view->any_in_place && view->next.number && !view->staged && !view->any_expired;
    if (view->all_update && !view->any_busy) {
        if (usable && !worth_waiting && !view->any_refused) {
            group->keep_staged = group->skipped && !view->staged;
            group->skipped &= !view->staged;
            updates_finish(group, COVEY_OK, view->common);
            return true;
        }
        bool published = view->wanted <= group->model->version.number;
        covey_status status = published ? group_failure(group) : COVEY_OK;
        if (status != COVEY_OK) {
            updates_finish(group, status, (version_id){0});
            return true;
        }
    }
    if (view->any_expired && !(view->all_update && view->any_busy))
        updates_finish(group, explain_wait(group, view), (version_id){0});
    return view->any_expired;
}

bool group_advance(hub_group *group)
{
    const hub_model *model = group->model;
    group_view view = view_group(group);
    bool starved = !model->on_offer && view.common.number < model->version.number &&
                   !same_version(view.next, model->version);
    if (settle_updates(group, &view))
        return starved;
    if (!model->version.number)
        FOR_EACH_RANK (member, group)
            if (member)
                prepare(member);
    /* Do not overwrite a spare that holds the version which the group is about to serve. */
    if (!view.next.number || (view.staged && view.common.number >= view.wanted &&
                              (group->keep_staged || view.all_update)))
        return starved;
    FOR_EACH_RANK (member, group) {
        if (!is_idle(member) || member_holds(member, view.next) ||
            (member->copies == 1 && !view.all_update))
            continue;
        hub_member *relay = relay_choose(member, view.next);
        if (relay || model->on_offer)
            order_fetch(member, view.next, relay);
    }
    return starved;
}

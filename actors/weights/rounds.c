/*
 * The publishers' rounds. A round opens when every publisher offers the same version, and ends when
 * no subscriber needs their memory any more.
 */
#include "actors/weights/hub.h"
#include "base/log.h"

#include <inttypes.h>
#include <sys/param.h>

/* ---- Counting subscribers ---- */

void tally_remove(hub_group *group)
{
    round_tally *all = &group->model->tally;
    all->holders -= group->tally.holders;
    all->missed -= group->tally.missed;
    all->awaited -= group->tally.awaited;
    all->failed -= group->tally.failed;
    group->tally = (round_tally){0};
}

/* With `give_up`, marks the ranks still awaited as absent, so that no later round waits for them.
 */
static void tally_group(hub_group *group, bool give_up)
{
    round_tally *own = &group->tally, *all = &group->model->tally;
    tally_remove(group);
    own->failed = group_failure(group) != COVEY_OK;
    bool hopeless = own->failed || group->present < group->size;
    FOR_EACH_RANK (member, group)
        hopeless = hopeless || member->absent || member_stays_refused(member);
    FOR_EACH_RANK (member, group) {
        if (!member)
            continue;
        bool holds = member_holds(member, group->model->version);
        own->holders += holds;
        own->missed += !holds;
        own->awaited += !holds && !hopeless;
        member->absent |= give_up && !holds && !hopeless;
    }
    all->holders += own->holders;
    all->missed += own->missed;
    all->awaited += own->awaited;
    all->failed += own->failed;
}

static void tally_all(hub_model *model, bool give_up)
{
    LIST_FOR_EACH (node, &model->groups)
        tally_group(CONTAINER_OF(node, hub_group, node), give_up);
}

/* ---- Ending a round ---- */

/* Ends the publishes of `version` with `status` and covey_error(). */
static void publishes_finish(hub_model *model, uint64_t version, covey_status status,
                             round_tally count)
{
    char cause[ERROR_MESSAGE_BYTES];
    Wire__WeightsVerdict verdict = verdict_make(status, cause);
    verdict.holders = count.holders;
    verdict.missed = count.missed;
    FOR_EACH_RANK (member, &model->publishers) {
        if (!member || !member->request || member->wanted != version)
            continue;
        member->offer.kept = status == COVEY_OK && member->offer.keep;
        model->on_offer &= member->offer.kept;
        member_verdict(member, &verdict);
    }
    model->all_touched |= model->in_round;
    model->in_round = false;
}

void break_offer(const hub_member *publisher, const char *how)
{
    hub_model *model = publisher->group->model;
    if (model->in_round) {
        tally_all(model, false);
        publishes_finish(model, model->version.number,
                         fail(COVEY_PEER_LOST,
                              "publisher %" PRIu32
                              " %s before every subscriber had version %" PRIu64,
                              publisher->rank, how, model->version.number),
                         model->tally);
    }
    model->all_touched |= model->on_offer;
    model->on_offer = false;
}

static covey_status fail_for_group(const hub_model *model)
{
    covey_status status = COVEY_OK;
    LIST_FOR_EACH (node, &model->groups)
        if (status == COVEY_OK)
            status = group_failure(CONTAINER_OF(node, hub_group, node));
    return fail(status_never_ok(status), "a subscriber cannot get version %" PRIu64 ": %s",
                model->version.number, covey_error());
}

static void settle_round(hub_model *model)
{
    uint64_t version = model->version.number;
    if (model->round_expired)
        tally_all(model, true);
    round_tally count = model->tally;
    bool enough = count.holders >= model->needed;
    if (!model->round_expired && (count.awaited || (!enough && !count.failed)))
        return;
    covey_status status = COVEY_OK;
    if (enough && count.awaited)
        log_write(COVEY_LOG_WARNING,
                  "publishing version %" PRIu64 " timed out, and goes on without %" PRIu64
                  " of its subscribers",
                  version, count.awaited);
    if (enough)
        model->highest_version = version;
    else if (count.failed)
        status = fail_for_group(model);
    else
        status = fail(COVEY_DEADLINE,
                      "the publish timed out: %" PRIu64 " subscribers hold version %" PRIu64
                      ", not %" PRIu64,
                      count.holders, version, model->needed);
    publishes_finish(model, version, status, count);
}

/* ---- Opening a round ---- */

/* Every rank offers `version`. The era is the publishers' own, so a new hub finds the same one. */
static void take_version(hub_model *model, uint64_t version)
{
    uint64_t era = 0;
    model->era_start = 0;
    model->rolled_back = false;
    FOR_EACH_RANK (member, &model->publishers) {
        era = hash_mix(hash_mix(era ^ member->key) + member->offer.rollbacks);
        model->era_start = MAX(model->era_start, member->offer.first_version);
    }
    FOR_EACH_RANK (member, &model->publishers)
        model->rolled_back |=
            member->offer.rollbacks && member->offer.first_version == model->era_start;
    model->version = (version_id){version, era};
    model->highest_version = MIN(model->highest_version, version);
    model->on_offer = model->all_touched = true;
    pools_clear(model);
}

/* Fails the publishes that cannot be part of a round of version `highest`. */
static void refuse_misfits(hub_model *model, uint64_t highest)
{
    FOR_EACH_RANK (member, &model->publishers) {
        if (!member || !member->request)
            continue;
        bool is_new = member->wanted > model->highest_version ||
                      (member->wanted == model->highest_version && member->offer.resumed);
        if (!is_new && !member->offer.rolls_back)
            publishes_finish(model, member->wanted,
                             fail(COVEY_INVALID,
                                  "version %" PRIu64 " is not above version %" PRIu64
                                  ", which has been published: to go back, publish with a rollback",
                                  member->wanted, model->highest_version),
                             (round_tally){0});
        else if (member->wanted < highest)
            publishes_finish(model, member->wanted,
                             fail(COVEY_INVALID,
                                  "this rank publishes version %" PRIu64
                                  ", but another publishes %" PRIu64,
                                  member->wanted, highest),
                             (round_tally){0});
    }
}

static void open_round(hub_model *model)
{
    const hub_group *group = &model->publishers;
    uint64_t highest = 0;
    FOR_EACH_RANK (member, group)
        if (member && member->request)
            highest = MAX(highest, member->wanted);
    refuse_misfits(model, highest);
    uint32_t lacking = group->size;
    bool expired = false;
    for (uint32_t rank = group->size; rank-- > 0;) {
        const hub_member *member = group->ranks[rank];
        lacking = member && member->request ? lacking : rank;
        expired |= member && member->request && member->expired;
    }
    if (group->size && lacking == group->size) {
        take_version(model, highest);
        model->in_round = true;
    } else if (expired) {
        publishes_finish(model, highest,
                         fail(COVEY_DEADLINE,
                              "the publish timed out: publisher %" PRIu32 " of %" PRIu32 " %s",
                              lacking, group->size,
                              group->ranks[lacking] ? "has not called for it" : "is missing"),
                         (round_tally){0});
    }
}

/* Publishers that come to a new hub, or back to this one, may have kept a version on offer. */
static void resume_kept_offer(hub_model *model)
{
    const hub_group *group = &model->publishers;
    FOR_EACH_RANK (member, group)
        if (!member || !member->offer.kept || member->wanted != group->ranks[0]->wanted ||
            member->wanted < model->highest_version)
            return;
    if (!group->size)
        return;
    take_version(model, group->ranks[0]->wanted);
    model->highest_version = model->version.number;
}

static publisher_facts find_facts(const hub_group *publishers)
{
    publisher_facts facts = {.on_one_host = publishers->size ? publishers->ranks[0] : NULL};
    FOR_EACH_RANK (member, publishers) {
        if (!member || !member->offer.names_hash)
            return (publisher_facts){0};
        facts.signature = hash_mix(hash_mix(facts.signature ^ member->key) + member->generation);
        facts.contents = hash_mix(facts.contents + 1) ^ member->offer.layout_hash;
        facts.delta = MAX(facts.delta, member->offer.delta);
        if (facts.on_one_host && !on_one_host(facts.on_one_host, member))
            facts.on_one_host = NULL;
    }
    return facts;
}

static void publishers_advance(hub_model *model)
{
    uint64_t signature = model->facts.signature;
    model->publishers_touched = false;
    model->facts = find_facts(&model->publishers);
    if (model->facts.signature != signature) {
        model->all_touched |= !model->version.number;
        catalog_refresh(model);
    }
    if (!model->in_round)
        open_round(model);
    if (!model->on_offer)
        resume_kept_offer(model);
    model->needed = 0;
    model->round_expired = false;
    if (!model->in_round)
        return;
    FOR_EACH_RANK (member, &model->publishers) {
        model->needed = MAX(model->needed, member->offer.subscribers);
        model->round_expired |= member->expired;
    }
}

/* ---- All decisions ---- */

static void touch_all(hub_model *model)
{
    model->all_touched = false;
    LIST_FOR_EACH (node, &model->groups) {
        hub_group *group = CONTAINER_OF(node, hub_group, node);
        list_remove(&group->due);
        list_append(&model->touched, &group->due);
        FOR_EACH_RANK (member, group)
            if (member)
                pools_add(member);
    }
}

void model_advance(hub_model *model)
{
    if (model->publishers_touched)
        publishers_advance(model);
    do {
        if (model->all_touched)
            touch_all(model);
        for (list_node *node; (node = list_shift(&model->touched));) {
            hub_group *group = CONTAINER_OF(node, hub_group, due);
            if (group_advance(group))
                list_append(&model->starved, node);
            tally_group(group, false);
        }
        if (model->in_round)
            settle_round(model);
    } while (model->all_touched);
}

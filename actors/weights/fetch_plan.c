#include "actors/weights/fetch.h"
#include "base/future.h"
#include "base/settings.h"
#include "base/status.h"

#include <stdlib.h>
#include <string.h>

/* ---- The plans that are kept ---- */

void plan_restart(fetch_plan *plan)
{
    for (fetch_source *each = plan->sources; each < plan->sources + plan->source_count; each++) {
        free(each->positions.items);
        free(each->pieces.items);
        *each = (fetch_source){.actor = each->actor,
                               .copy = each->copy,
                               .generation = each->generation,
                               .epoch = each->epoch};
    }
    match_clear(&plan->match);
    reshard_clear(&plan->moves);
    mapped_read_clear(&plan->mapped);
    plan->state = PLAN_DESCRIBING;
    plan->is_mapped = plan->patches = plan->asks_first = false;
    plan->pace = 1;
}

void plan_clear(fetch_plan *plan)
{
    if (!plan->sources)
        return;
    plan_restart(plan);
    free(plan->sources);
    *plan = (fetch_plan){0};
}

void plans_unmap_invalidated(fetcher *fetch)
{
    for (fetch_plan *plan = fetch->plans; plan < fetch->plans + PLANS_KEPT; plan++)
        if (plan->mapped.invalidated)
            mapped_read_clear(&plan->mapped);
}

bool plan_serves(const fetch_plan *plan, const Wire__FetchWeights *order)
{
    if (plan->copy != order->copy || plan->from_kept_offer != order->kept ||
        plan->source_count != order->n_sources || (plan->is_mapped && !plan->mapped.pass))
        return false;
    for (size_t i = 0; i < plan->source_count; i++) {
        const Wire__WeightSource *source = order->sources[i];
        if (plan->sources[i].copy != source->copy ||
            plan->sources[i].generation != source->generation ||
            !covey_ref_equal(plan->sources[i].actor, covey_ref_from_message(source->actor)))
            return false;
    }
    return true;
}

covey_status plan_choose(fetcher *fetch, const Wire__FetchWeights *order)
{
    if (!order->n_sources)
        return fail(COVEY_CORRUPT, "the hub's order names no source");
    plans_unmap_invalidated(fetch);
    fetch_plan *plan = fetch->plans, *oldest = plan;
    for (; plan < fetch->plans + PLANS_KEPT && !plan_serves(plan, order); plan++)
        oldest = plan->last_used < oldest->last_used ? plan : oldest;
    if (plan == fetch->plans + PLANS_KEPT) {
        plan_clear(plan = oldest);
        if (!(plan->sources = calloc(order->n_sources, sizeof *plan->sources)))
            return fail_no_memory();
        plan->source_count = order->n_sources;
        plan->copy = order->copy;
        plan->from_kept_offer = order->kept;
        plan->pace = 1;
    }
    plan->last_used = order->order;
    for (size_t i = 0; i < order->n_sources; i++) {
        plan->sources[i].actor = covey_ref_from_message(order->sources[i]->actor);
        plan->sources[i].copy = order->sources[i]->copy;
        plan->sources[i].generation = order->sources[i]->generation;
        plan->sources[i].epoch = order->sources[i]->epoch;
    }
    fetch->plan = plan;
    return COVEY_OK;
}

/* ---- Requests ---- */

covey_future *sources_call(fetcher *fetch, source_call_fn *call)
{
    size_t count = fetch->plan->source_count;
    covey_future **calls = calloc(count, sizeof *calls);
    if (!calls)
        return future_ended(fail_no_memory());
    for (size_t i = 0; i < count; i++)
        calls[i] = call(fetch, i);
    covey_future *answers = join_and_release(calls, count);
    free(calls);
    return answers;
}

/* A publisher answers only after a sweep of its whole set, and nobody could stand in for it. */
covey_duration source_timeout(const fetcher *fetch)
{
    return setting_number(fetch->order.relayed ? SETTING_WEIGHTS_STALL : SETTING_WEIGHTS_TIMEOUT);
}

bool patches_pay(const fetch_order *order, const char *backend)
{
    return order->delta == COVEY_DELTA_AUTO ? !order->near && strcmp(backend, "tcp") == 0
                                            : order->delta == COVEY_DELTA_ALWAYS;
}

static covey_future *call_for_plan(fetcher *fetch, size_t index)
{
    const fetch_plan *plan = fetch->plan;
    const fetch_source *source = &plan->sources[index];
    Wire__DescribeCopy describe = WIRE__DESCRIBE_COPY__INIT;
    Wire__AddReader add = WIRE__ADD_READER__INIT;
    describe.copy = source->copy;
    if (plan->state != PLAN_DESCRIBING) {
        describe.dtypes = add.dtypes = plan->match.taken[index].items;
        describe.n_dtypes = add.n_dtypes = plan->match.taken[index].count;
    }
    add.generation = source->generation;
    add.pieces = source->pieces.items;
    add.n_pieces = source->pieces.count;
    add.patches = plan->patches;
    return covey_call(fetch->ctx, source->actor,
                      plan->state == PLAN_ADDING_READER ? &add.base : &describe.base,
                      source_timeout(fetch));
}

covey_future *plan_request(fetcher *fetch)
{
    if (fetch->plan->state != PLAN_CONNECTING)
        return sources_call(fetch, call_for_plan);
    return covey_plan_prepare(fetch->plan->moves.plan,
                              COVEY_OPTIONS(covey_transfer_options, .backend = fetch->backend));
}

/* ---- Building ---- */

/* The sources' answers to DescribeCopy. */
typedef struct {
    fetcher *fetch;
    const Wire__CopyDescription **answers;
    const Covey__Tensors **sets;
} descriptions;

static const char *sources_where(const fetcher *fetch)
{
    return fetch->order.relayed ? "at a relay" : "at the publishers";
}

static covey_status on_piece(void *arg, const reshard_piece *piece)
{
    const descriptions *described = arg;
    fetch_plan *plan = described->fetch->plan;
    fetch_source *source = &plan->sources[piece->other];
    const covey_layout *layout =
        &copy_wire(described->fetch->target)->order[piece->position].block->layout;
    if (!piece->tied)
        source->bytes += box_bytes(piece->area, layout->dims, layout->dtype);
    if (plan->is_mapped)
        return mapped_read_add(&plan->mapped, described->answers[piece->other], piece);
    COVEY_TRY(ARRAY_ADD(&source->positions, (uint32_t)piece->position));
    COVEY_TRY(ARRAY_ADD(&source->pieces, (int64_t)piece->block));
    COVEY_TRY(ARRAY_ADD(&source->pieces, (int64_t)piece->position));
    COVEY_TRY(ARRAY_ADD(&source->pieces, piece->tied));
    for (uint32_t i = 0; i < layout->dims; i++) {
        COVEY_TRY(ARRAY_ADD(&source->pieces, piece->area->start[i]));
        COVEY_TRY(ARRAY_ADD(&source->pieces, piece->area->shape[i]));
    }
    return COVEY_OK;
}

static covey_status plan_moves(descriptions *described)
{
    const fetcher *fetch = described->fetch;
    return reshard_create(copy_wire(fetch->target),
                          &(reshard_request){.direction = COVEY_READ,
                                             .others = described->sets,
                                             .other_count = fetch->plan->source_count,
                                             .where = sources_where(fetch),
                                             .all = true,
                                             .compares = true,
                                             .on_piece = fetch->order.relayed ? NULL : on_piece,
                                             .arg = described,
                                             .only_pieces = fetch->plan->is_mapped},
                          &fetch->plan->moves);
}

/*
 * A mapped read digests what it reads, which proves nothing about a kept offer that may have
 * changed. And a subscriber that widens must keep the narrow bytes, to pass them on.
 */
static bool try_mapping(descriptions *described)
{
    const fetcher *fetch = described->fetch;
    fetch_plan *plan = fetch->plan;
    if (fetch->order.relayed || !fetch->order.near || plan->from_kept_offer || plan->match.widens ||
        fetch->order.delta == COVEY_DELTA_ALWAYS)
        return false;
    plan->is_mapped = true;
    plan->mapped =
        (mapped_read){.ctx = fetch->ctx, .target = fetch->target->set, .backend = fetch->backend};
    if (plan_moves(described) == COVEY_OK && plan->mapped.pass)
        return true;
    plan->is_mapped = false;
    mapped_read_clear(&plan->mapped);
    reshard_clear(&plan->moves);
    for (size_t i = 0; i < plan->source_count; i++)
        plan->sources[i].bytes = 0;
    return false;
}

/* Makes both copies' landing sets those that the plan's match needs. */
static covey_status take_narrow(fetcher *fetch)
{
    tensor_match *match = &fetch->plan->match;
    const covey_tensors *set = fetch->target->set;
    bool same = match->widens ? fetch->narrow && memcmp(fetch->narrow, match->narrow,
                                                        set->count * sizeof *match->narrow) == 0
                              : !fetch->narrow;
    if (same)
        return COVEY_OK;
    fetch_drop_landings(fetch);
    if (match->widens) {
        fetch->narrow = match->narrow;
        fetch->narrow_layout = set->layout_hash;
        match->narrow = NULL;
    }
    return copy_prepare(fetch->target, fetch->narrow);
}

void fetch_drop_landings(fetcher *fetch)
{
    for (fetch_plan *plan = fetch->plans; plan < fetch->plans + PLANS_KEPT; plan++)
        if (plan != fetch->plan)
            plan_clear(plan);
    copy_drop_landing(&fetch->copies[0]);
    copy_drop_landing(&fetch->copies[1]);
    free(fetch->narrow);
    fetch->narrow = NULL;
    fetch->landing_generation++;
}

static covey_status plan_build(descriptions *described)
{
    fetcher *fetch = described->fetch;
    fetch_plan *plan = fetch->plan;
    if (plan->state == PLAN_DESCRIBING) {
        COVEY_TRY(
            match_create(&(match_request){fetch->target->set, described->sets, plan->source_count,
                                          sources_where(fetch), &fetch->logged},
                         &plan->match));
        COVEY_TRY(take_narrow(fetch));
        if (try_mapping(described)) {
            plan->state = PLAN_ADDING_READER;
            return COVEY_OK;
        }
        if ((plan->asks_first = plan->match.sources_convert && !fetch->order.relayed)) {
            plan->state = PLAN_CONVERTING;
            return COVEY_OK;
        }
    }
    COVEY_TRY(plan_moves(described));
    plan->patches = patches_pay(&fetch->order, "");
    plan->state = fetch->order.relayed ? PLAN_READY
                  : plan->moves.plan   ? PLAN_CONNECTING
                                       : PLAN_ADDING_READER;
    return COVEY_OK;
}

static covey_status take_descriptions(fetcher *fetch, covey_future *answers)
{
    size_t count = fetch->plan->source_count;
    descriptions described = {fetch, calloc(count, sizeof(void *)), calloc(count, sizeof(void *))};
    covey_status status = described.answers && described.sets ? COVEY_OK : fail_no_memory();
    for (size_t i = 0; i < count && status == COVEY_OK; i++) {
        described.answers[i] =
            COVEY_REPLY(join_member(answers, i), 0, Wire__CopyDescription, wire__copy_description);
        if (!described.answers[i] || !(described.sets[i] = described.answers[i]->tensors))
            status = fail(COVEY_CORRUPT, "a source did not describe itself");
    }
    if (status == COVEY_OK) {
        status = plan_build(&described);
        fetch->progress.refused =
            status != COVEY_OK && status != COVEY_NO_MEMORY && !fetch->order.relayed;
    }
    free(described.answers);
    free(described.sets);
    return status;
}

static covey_status take_readers(fetch_plan *plan, covey_future *answers)
{
    for (size_t i = 0; i < plan->source_count; i++) {
        const Wire__ReaderAdded *added =
            COVEY_REPLY(join_member(answers, i), 0, Wire__ReaderAdded, wire__reader_added);
        if (!added)
            return fail(COVEY_CORRUPT, "a publisher's answer is malformed: %s", covey_error());
        plan->sources[i].reader = added->reader;
        free(plan->sources[i].pieces.items);
        memset(&plan->sources[i].pieces, 0, sizeof plan->sources[i].pieces);
    }
    plan->asks_first |= plan->patches;
    plan->state = PLAN_READY;
    return COVEY_OK;
}

covey_status plan_advance(fetcher *fetch, covey_future *answers)
{
    fetch_plan *plan = fetch->plan;
    if (plan->state == PLAN_CONNECTING) {
        for (size_t i = 0; i < covey_future_count(answers); i++)
            plan->patches |= patches_pay(&fetch->order, covey_transfer_backend(answers, i) ?: "");
        plan->state = PLAN_ADDING_READER;
    } else if (plan->state == PLAN_ADDING_READER) {
        COVEY_TRY(take_readers(plan, answers));
    } else {
        COVEY_TRY(take_descriptions(fetch, answers));
    }
    if (plan->state == PLAN_READY)
        match_clear(&plan->match);
    return COVEY_OK;
}

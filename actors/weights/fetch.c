#include "actors/weights/fetch.h"

#include "actors/weights/compare.h"
#include "base/clock.h"
#include "base/future.h"
#include "base/settings.h"

#include <stdlib.h>

/*
 * How long one step of a relayed fill should take: long enough to hide the messages between steps,
 * and short enough that the end of a long chain starts soon. note_moved() adapts `pace` to it.
 */
#define STEP_TIME COVEY_MILLISECONDS(4)

/* ---- Plans ---- */

bool fetch_plan_serves(const fetch_plan *plan, const Wire__FetchWeights *order)
{
    if (plan->copy != order->copy || plan->kept != order->kept ||
        plan->source_count != order->n_sources)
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

static void plan_clear(fetch_plan *plan)
{
    reshard_clear(&plan->moves);
    free(plan->sources);
    *plan = (fetch_plan){0};
}

/* The plan for this order, or else an emptied one. */
static fetch_plan *plan_choose(fetcher *fetch, const Wire__FetchWeights *order)
{
    fetch_plan *oldest = fetch->plans;
    for (fetch_plan *plan = fetch->plans; plan < fetch->plans + PLANS_KEPT; plan++) {
        if (fetch_plan_serves(plan, order))
            return plan;
        oldest = plan->last_used < oldest->last_used ? plan : oldest;
    }
    plan_clear(oldest);
    return oldest;
}

static covey_status plan_build(fetcher *fetch, covey_future *answers)
{
    const Covey__Tensors **sets = calloc(fetch->plan->source_count, sizeof *sets);
    if (!sets)
        return fail_no_memory();
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < fetch->plan->source_count && status == COVEY_OK; i++)
        if (!(sets[i] = COVEY_REPLY(join_member(answers, i), 0, Covey__Tensors, covey__tensors)))
            status = fail(COVEY_CORRUPT, "a source did not describe itself: %s", covey_error());
    if (status == COVEY_OK) {
        status = reshard_create(
            fetch->target,
            &(reshard_request){.direction = COVEY_READ,
                               .others = sets,
                               .other_count = fetch->plan->source_count,
                               .where = fetch->relayed ? "at a relay" : "at the publishers",
                               .all = true,
                               .compares = true,
                               .doubts_all = fetch->plan->kept},
            &fetch->plan->moves);
        fetch->refused = status != COVEY_OK && status != COVEY_NO_MEMORY && !fetch->relayed;
    }
    free(sets);
    fetch->plan->pace = 1;
    return status;
}

/* ---- Steps ---- */

static covey_future *call_source(fetcher *fetch, size_t index, covey_duration timeout)
{
    const fetch_source *source = &fetch->plan->sources[index];
    if (fetch->phase == FETCH_COMPARING)
        return doubts_ask(fetch->ctx, source->actor, source->copy, &fetch->plan->moves, index,
                          timeout);
    Wire__DescribeCopy describe = WIRE__DESCRIBE_COPY__INIT;
    Wire__AwaitBuckets await = WIRE__AWAIT_BUCKETS__INIT;
    describe.copy = source->copy;
    await.epoch = source->epoch;
    await.buckets = fetch->done;
    await.compared = fetch->plan->kept;
    return covey_call(fetch->ctx, source->actor,
                      fetch->phase == FETCH_DESCRIBING ? &describe.base : &await.base, timeout);
}

static covey_future *call_sources(fetcher *fetch)
{
    covey_future **calls = calloc(fetch->plan->source_count, sizeof *calls);
    if (!calls)
        return future_ended(fail_no_memory());
    covey_duration timeout = setting_number(SETTING_WEIGHTS_STALL);
    for (size_t i = 0; i < fetch->plan->source_count; i++)
        calls[i] = call_source(fetch, i, timeout);
    covey_future *answers = covey_future_join(calls, fetch->plan->source_count);
    for (size_t i = 0; i < fetch->plan->source_count; i++)
        covey_future_release(calls[i]);
    free(calls);
    return answers;
}

static covey_future *move_buckets(fetcher *fetch, uint32_t available)
{
    bool in_steps = fetch->relayable && available - fetch->done > fetch->plan->pace;
    fetch->moving_to = in_steps ? fetch->done + fetch->plan->pace : available;
    if (!fetch->done)
        fetch->writing(fetch);
    fetch->step_started = clock_now();
    /* A relay's steps are short, so one that lasts means that it has stalled. */
    covey_duration timeout = fetch->relayed ? setting_number(SETTING_WEIGHTS_STALL) : 0;
    /*
     * An update waits for the program's CUDA stream, but a background fetch has no update. So the
     * first one into a copy follows the default stream, where a kernel may still be zeroing the
     * set.
     */
    bool follows = fetch->in_background && !fetch->written[fetch->copy];
    return reshard_run(&fetch->plan->moves, fetch->done, fetch->moving_to,
                       COVEY_OPTIONS(covey_transfer_options, .timeout = timeout,
                                     .backend = fetch->backend,
                                     .after_stream = follows ? NULL : COVEY_NO_STREAM));
}

static void note_moved(fetcher *fetch, covey_future *run)
{
    fetch_plan *plan = fetch->plan;
    covey_duration time = clock_now() - fetch->step_started;
    if (time < STEP_TIME / 2 && fetch->moving_to - fetch->done == plan->pace)
        plan->pace *= 2;
    else if (time > STEP_TIME * 2 && plan->pace > 1)
        plan->pace /= 2;
    if (!*fetch->backend_used)
        fetch->backend_used = reshard_backend(run);
    fetch->done = fetch->moving_to;
    fetch->written[fetch->copy] = true;
    fetch->advanced(fetch);
}

static covey_status digest_landed(fetcher *fetch)
{
    if (!fetch->relayable || fetch->digested == fetch->done)
        return COVEY_OK;
    COVEY_TRY(reshard_digest(&fetch->plan->moves, fetch->target, fetch->digested, fetch->done,
                             &fetch->digest));
    fetch->digested = fetch->done;
    return COVEY_OK;
}

/* Every byte has landed, and the sources have said that their epochs are still good. */
static covey_status check_values(fetcher *fetch, uint64_t relay_digest)
{
    if (fetch->differing && !fetch->differing->overlaps)
        return fail(COVEY_STALE,
                    "tensor \"%s\" was changed at its publisher after the publish: withdraw a kept "
                    "version before changing it",
                    NAME_TEXT(fetch->differing->block->name));
    if (fetch->differing) {
        fetch->refused = !fetch->relayed;
        return fail(COVEY_INVALID,
                    "tensor \"%s\" shares memory with other elements here, but their values "
                    "differ %s: give it memory of its own",
                    NAME_TEXT(fetch->differing->block->name),
                    fetch->relayed ? "at a relay" : "at the publishers");
    }
    COVEY_TRY(digest_landed(fetch));
    fetch->relay_changed = fetch->relayed && fetch->digest != relay_digest;
    if (fetch->relay_changed)
        return fail(COVEY_STALE, "the relay's program has changed its weights");
    return COVEY_OK;
}

/* COVEY_PENDING unless it was the last answer. */
static covey_status note_answer(fetcher *fetch, covey_future *answers)
{
    const Wire__Buckets *buckets =
        COVEY_REPLY(join_member(answers, 0), 0, Wire__Buckets, wire__buckets);
    if (!buckets)
        return fail(COVEY_CORRUPT, "a source's answer is malformed: %s", covey_error());
    if (fetch->done == fetch->plan->moves.bucket_count)
        return check_values(fetch, buckets->digest);
    fetch->available = buckets->count;
    return COVEY_PENDING;
}

static void fetch_end(fetcher *fetch, covey_status status)
{
    fetch->phase = FETCH_IDLE;
    fetch_plan *plan = fetch->plan;
    fetch->ended(fetch, status);
    if (status != COVEY_OK && plan)
        plan_clear(plan);
}

static covey_then_fn on_step;

static covey_status next_step(fetcher *fetch)
{
    const reshard *moves = &fetch->plan->moves;
    uint32_t available =
        fetch->available < moves->bucket_count ? fetch->available : moves->bucket_count;
    fetch->phase = !fetch->plan->pace        ? FETCH_DESCRIBING
                   : fetch->done < available ? FETCH_MOVING
                   : fetch->done == moves->bucket_count && moves->doubt_count && !fetch->compared
                       ? FETCH_COMPARING
                       : FETCH_ASKING;
    fetch->step =
        fetch->phase == FETCH_MOVING ? move_buckets(fetch, available) : call_sources(fetch);
    covey_status status =
        covey_then(fetch->ctx, covey_future_retain(fetch->step), on_step, fetch, NULL);
    if (status != COVEY_OK) {
        covey_future_cancel(fetch->step);
        (void)covey_finish(fetch->step);
        fetch->step = NULL;
    }
    return status;
}

/* COVEY_PENDING if there is more to do. */
static covey_status take_step(fetcher *fetch, covey_future *step)
{
    if (fetch->aborted)
        return fail(COVEY_CANCELLED, "the fetch was called off");
    COVEY_TRY(covey_wait_for(step, 0));
    if (fetch->phase == FETCH_DESCRIBING) {
        COVEY_TRY(plan_build(fetch, step));
    } else if (fetch->phase == FETCH_MOVING) {
        note_moved(fetch, step);
    } else if (fetch->phase == FETCH_COMPARING) {
        COVEY_TRY(doubts_compare(&fetch->plan->moves, step, &fetch->differing));
        fetch->compared = true;
    } else {
        covey_status status = note_answer(fetch, step);
        if (status != COVEY_PENDING)
            return status;
    }
    COVEY_TRY(next_step(fetch));
    /*
     * The digest of one step is taken while the next one runs, unless a later bucket may land on an
     * earlier one. If this fails, check_values() tries again and reports it.
     */
    if (!fetch->plan->moves.doubt_count)
        (void)digest_landed(fetch);
    return COVEY_PENDING;
}

static covey_status on_step(covey_ctx *ctx, void *state, covey_future *step, void *arg)
{
    (void)ctx, (void)state;
    fetcher *fetch = arg;
    covey_future_release(fetch->step);
    fetch->step = NULL;
    covey_status status = take_step(fetch, step);
    if (status != COVEY_PENDING)
        fetch_end(fetch, status);
    return COVEY_OK;
}

static covey_status take_order(fetcher *fetch, const Wire__FetchWeights *order)
{
    if (!order->n_sources)
        return fail(COVEY_CORRUPT, "the hub's order names no source");
    fetch_plan *plan = fetch->plan = plan_choose(fetch, order);
    if (!plan->sources && !(plan->sources = calloc(order->n_sources, sizeof *plan->sources)))
        return fail_no_memory();
    plan->copy = order->copy;
    plan->kept = order->kept;
    plan->source_count = order->n_sources;
    plan->last_used = order->order;
    for (size_t i = 0; i < order->n_sources; i++)
        plan->sources[i] = (fetch_source){covey_ref_from_message(order->sources[i]->actor),
                                          order->sources[i]->copy, order->sources[i]->generation,
                                          order->sources[i]->epoch};
    return next_step(fetch);
}

void fetch_start(fetcher *fetch, covey_ctx *ctx, covey_tensors *target,
                 const Wire__FetchWeights *order)
{
    fetch->ctx = ctx;
    fetch->target = target;
    fetch->epoch = order->order;
    fetch->version = order->version;
    fetch->copy = order->copy;
    fetch->relayed = order->relayed;
    fetch->relayable = order->relayable || order->relayed;
    fetch->aborted = fetch->refused = fetch->relay_changed = fetch->compared = false;
    fetch->differing = NULL;
    fetch->digest = fetch->digested = 0;
    fetch->started = clock_now();
    fetch->done = 0;
    fetch->available = order->relayed ? 0 : UINT32_MAX;
    fetch->backend_used = "";
    fetch->plan = NULL;
    covey_status status = take_order(fetch, order);
    if (status != COVEY_OK)
        fetch_end(fetch, status);
}

void fetch_abort(fetcher *fetch)
{
    fetch->aborted = true;
    covey_future_cancel(fetch->step);
}

/* The step's continuation is still to come, and ends the fetch without looking at its plan. */
static void fetch_abort_and_wait(fetcher *fetch)
{
    fetch_abort(fetch);
    if (fetch->phase == FETCH_MOVING)
        (void)covey_wait(fetch->step);
}

void fetch_forget(fetcher *fetch, uint32_t copy)
{
    if (fetch->phase != FETCH_IDLE && fetch->copy == copy)
        fetch_abort_and_wait(fetch);
    fetch->written[copy] = false;
    for (fetch_plan *plan = fetch->plans; plan < fetch->plans + PLANS_KEPT; plan++)
        if (plan->copy == copy)
            plan_clear(plan);
}

void fetch_close(fetcher *fetch)
{
    fetch_abort_and_wait(fetch);
    covey_future_release(fetch->step);
    fetch->phase = FETCH_IDLE;
    for (size_t i = 0; i < PLANS_KEPT; i++)
        plan_clear(&fetch->plans[i]);
}

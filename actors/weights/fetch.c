#include "actors/weights/fetch.h"

#include "base/clock.h"
#include "base/future.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/tensors/patch.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/*
 * How long one step of a fill that others follow should take: long enough to hide the messages
 * between steps, and short enough that they start soon. note_moved() adapts `pace` to it.
 */
#define STEP_TIME COVEY_MILLISECONDS(4)

/* ---- Writing the target ---- */

/*
 * An update waits for the program's CUDA stream, but a background fetch has no update. So the first
 * write to a copy follows the default stream, where a kernel may still be zeroing the set.
 */
static bool follows_default_stream(const fetcher *fetch)
{
    return fetch->in_background && !fetch->target->written;
}

static void begin_writing(fetcher *fetch)
{
    fetch->target->version = (version_id){0};
    fetch->target->epoch = fetch->target->patch.base = 0;
    fetch->writing(fetch);
}

/* A relay's steps are short, so one that lasts means that it has stalled. */
static covey_duration read_timeout(const fetcher *fetch)
{
    return fetch->order.relayed ? setting_number(SETTING_WEIGHTS_STALL) : 0;
}

static covey_future *move_buckets(fetcher *fetch, uint32_t available)
{
    fetch_progress *progress = &fetch->progress;
    bool in_steps = fetch->order.in_steps && available - progress->done > fetch->plan->pace;
    progress->moving_to = in_steps ? progress->done + fetch->plan->pace : available;
    if (!progress->done)
        begin_writing(fetch);
    progress->step_started = clock_now();
    return reshard_run(
        &fetch->plan->moves, progress->done, progress->moving_to,
        COVEY_OPTIONS(covey_transfer_options, .timeout = read_timeout(fetch),
                      .backend = fetch->backend,
                      .after_stream = follows_default_stream(fetch) ? NULL : COVEY_NO_STREAM));
}

static void note_landed(fetcher *fetch, uint32_t done, const char *backend)
{
    if (*backend)
        fetch->progress.backend = backend;
    if (done == fetch->plan->moves.bucket_count)
        fetch->progress.bytes += fetch->plan->moves.bytes;
    fetch->progress.done = done;
    fetch->target->written = true;
    fetch->advanced(fetch);
}

static void note_moved(fetcher *fetch, covey_future *run)
{
    fetch_plan *plan = fetch->plan;
    const fetch_progress *progress = &fetch->progress;
    covey_duration time = clock_now() - progress->step_started;
    if (time < STEP_TIME / 2 && progress->moving_to - progress->done == plan->pace)
        plan->pace *= 2;
    else if (time > STEP_TIME * 2 && plan->pace > 1)
        plan->pace /= 2;
    note_landed(fetch, progress->moving_to, reshard_backend(run));
}

static covey_status read_mapped(fetcher *fetch)
{
    fetch_plan *plan = fetch->plan;
    begin_writing(fetch);
    COVEY_TRY(mapped_read_run(&plan->mapped, follows_default_stream(fetch),
                              fetch->target->digests.expected));
    note_landed(fetch, plan->moves.bucket_count, plan->mapped.backend);
    return COVEY_OK;
}

/* ---- Checking ---- */

/*
 * The bytes of a plain read from an open publish are right if its epoch holds. In every other case
 * they may not be, so the subscriber digests its own values and compares.
 */
static bool must_check(const fetcher *fetch)
{
    return fetch->order.relayed || fetch->plan->from_kept_offer || fetch->plan->moves.doubtful ||
           fetch->target->landing || fetch->progress.patch_base;
}

/* Widens the landed bytes into the set, and digests it if it must be checked. */
static covey_status finish_values(fetcher *fetch)
{
    if (fetch->target->widen)
        COVEY_TRY(sweep_run(fetch->target->widen, false));
    return must_check(fetch) ? block_digests_take(&fetch->target->digests) : COVEY_OK;
}

static const covey_block *first_difference(const fetcher *fetch)
{
    return must_check(fetch) ? block_digests_difference(&fetch->target->digests, &(size_t){0})
                             : NULL;
}

static covey_status fail_differing(fetcher *fetch, const covey_block *block)
{
    bool relayed = fetch->order.relayed, kept = fetch->plan->from_kept_offer;
    if (fetch->plan->moves.doubtful || (!relayed && !kept)) {
        fetch->progress.refused = !relayed && !kept;
        return fail(COVEY_INVALID,
                    "tensor \"%s\" shares memory with other elements here, but their values "
                    "differ %s: give it memory of its own",
                    NAME_TEXT(block->name), relayed ? "at a relay" : "at the publishers");
    }
    if ((fetch->progress.relay_changed = relayed))
        return fail(COVEY_STALE, "the relay's program has changed its weights");
    return fail_changed_since_publish(block);
}

/* ---- Asking the sources ---- */

static covey_future *ask_source(fetcher *fetch, size_t index)
{
    const fetch_source *source = &fetch->plan->sources[index];
    Wire__AwaitBuckets await = WIRE__AWAIT_BUCKETS__INIT;
    await.epoch = source->epoch;
    await.buckets = fetch->progress.done;
    await.reader = source->reader;
    await.checks = fetch->plan->from_kept_offer;
    if ((await.closing = fetch->phase == FETCH_CLOSING)) {
        await.patched = fetch->progress.patch_base != 0;
        await.bytes = await.patched ? source->patch_bytes : source->bytes;
        await.backend = (char *)fetch->progress.backend;
    }
    return covey_call(fetch->ctx, source->actor, &await.base, source_timeout(fetch));
}

/* take_step() has made sure that each answer is there. */
static const Wire__Buckets *answer_of(covey_future *answers, size_t index)
{
    return COVEY_REPLY(join_member(answers, index), 0, Wire__Buckets, wire__buckets);
}

static covey_status take_digests(fetcher *fetch, covey_future *answers)
{
    const fetch_plan *plan = fetch->plan;
    uint64_t *expected = fetch->target->digests.expected;
    size_t count = fetch->target->set->count;
    bool relayed = fetch->order.relayed;
    if (plan->is_mapped)
        return COVEY_OK;
    memset(expected, 0, count * sizeof *expected);
    for (size_t i = 0; i < plan->source_count; i++) {
        const Wire__Buckets *answer = answer_of(answers, i);
        if (answer->n_digests != (relayed ? count : plan->sources[i].positions.count))
            return fail(COVEY_CORRUPT, "a source's answer lacks digests");
        for (size_t piece = 0; piece < answer->n_digests; piece++)
            expected[relayed ? piece : plan->sources[i].positions.items[piece]] +=
                answer->digests[piece];
    }
    return COVEY_OK;
}

/* ---- Patches ---- */

/* The copy to which a patch from that version applies, or NULL. */
static const weights_copy *base_copy(const fetcher *fetch, uint64_t base)
{
    const weights_copy *other = &fetch->copies[fetch->target == fetch->copies];
    if (fetch->target->epoch && fetch->target->version.number == base)
        return fetch->target;
    return other->epoch && other->version.number == base ? other : NULL;
}

/* Sets `patch_base` if every source has a patch, from one version that is here. */
static void choose_patch(fetcher *fetch, covey_future *answers)
{
    const Wire__Patch *first = answer_of(answers, 0)->patch;
    if (fetch->progress.patch_tried || fetch->order.delta == COVEY_DELTA_NEVER || !first ||
        !base_copy(fetch, first->from_version))
        return;
    uint64_t bytes = 0;
    for (size_t i = 0; i < fetch->plan->source_count; i++) {
        const Wire__Patch *patch = answer_of(answers, i)->patch;
        if (!patch || patch->from_version != first->from_version ||
            patch->bytes > UINT64_MAX / 4 - bytes)
            return;
        bytes += fetch->plan->sources[i].patch_bytes = patch->bytes;
    }
    /* Without the memory for it, a whole read may still work. */
    if (patch_buffer_reserve(fetch->target->set->transport, bytes, &fetch->incoming) == COVEY_OK)
        fetch->progress.patch_base = first->from_version;
}

/* `fetch->step` still has the sources' answers. */
static covey_future *read_patch(fetcher *fetch, size_t index)
{
    const Wire__Patch *patch = answer_of(fetch->step, index)->patch;
    covey_view into = {fetch->incoming, fetch->progress.patch_bytes, patch->bytes, 0};
    covey_handle handle;
    covey_status status = covey_handle_from_message(patch->buffer, &handle);
    fetch->progress.patch_bytes += patch->bytes;
    if (status != COVEY_OK || !patch->bytes)
        return future_ended(status);
    /* A patch is in host memory at both ends, whatever the weights are in. */
    bool backend_fits = fetch->backend && strcmp(fetch->backend, "cuda") != 0;
    return covey_read(into, &handle, patch->offset,
                      COVEY_OPTIONS(covey_transfer_options, .timeout = read_timeout(fetch),
                                    .backend = backend_fits ? fetch->backend : NULL));
}

static void note_patch_read(fetcher *fetch, covey_future *reads)
{
    fetch->progress.bytes += fetch->progress.patch_bytes;
    for (size_t i = 0; i < fetch->plan->source_count && !*fetch->progress.backend; i++)
        fetch->progress.backend = reshard_backend(join_member(reads, i));
}

/* The sources have said that the patch which was read is still theirs. */
static covey_status apply_patch(fetcher *fetch, covey_future *answers)
{
    weights_copy *target = fetch->target;
    const weights_copy *base = base_copy(fetch, fetch->progress.patch_base);
    if (!base)
        return fail(COVEY_STALE, "the copy to be patched has gone");
    begin_writing(fetch);
    COVEY_TRY(take_digests(fetch, answers));
    if (base != target)
        COVEY_TRY(copy_from(target, base, follows_default_stream(fetch)));
    target->written = true;
    COVEY_TRY(patch_apply(copy_wire(target), covey_buffer_data(fetch->incoming),
                          fetch->progress.patch_bytes));
    COVEY_TRY(finish_values(fetch));
    if (first_difference(fetch))
        return fail(COVEY_STALE, "the copy that was patched had been changed");
    covey_buffer *older = target->patch_memory;
    target->patch_memory = fetch->incoming;
    target->patch = (patch_span){fetch->progress.patch_base, 0, fetch->progress.patch_bytes};
    fetch->incoming = older;
    return COVEY_OK;
}

/* ---- Steps ---- */

static covey_then_fn on_step;

/* COVEY_PENDING, unless it fails. */
static covey_status await_step(fetcher *fetch, fetch_phase phase, covey_future *step)
{
    fetch->phase = phase;
    covey_future_release(fetch->step);
    fetch->step = step;
    covey_status status = covey_then(fetch->ctx, covey_future_retain(step), on_step, fetch, NULL);
    if (status == COVEY_OK)
        return COVEY_PENDING;
    covey_future_cancel(step);
    (void)covey_wait(step);
    return fail_no_memory();
}

static covey_status ask(fetcher *fetch, fetch_phase phase)
{
    fetch->phase = phase; /* for ask_source() */
    return await_step(fetch, phase, sources_call(fetch, ask_source));
}

/* The next step of a whole read. */
static covey_status next_step(fetcher *fetch)
{
    fetch_plan *plan = fetch->plan;
    fetch_progress *progress = &fetch->progress;
    /* Until a relay has begun to fill, it may not know in which dtypes it will. */
    if (fetch->order.relayed && !progress->available)
        return ask(fetch, FETCH_ASKING);
    if (plan->state != PLAN_READY)
        return await_step(fetch, FETCH_PLANNING, plan_request(fetch));
    if (!fetch->order.version.number)
        return COVEY_OK;
    if (plan->is_mapped)
        COVEY_TRY(read_mapped(fetch));
    if (!fetch->order.relayed && !plan->asks_first)
        progress->available = UINT32_MAX;
    uint32_t available = MIN(progress->available, plan->moves.bucket_count);
    if (progress->done < available)
        return await_step(fetch, FETCH_MOVING, move_buckets(fetch, available));
    if (progress->done < plan->moves.bucket_count)
        return ask(fetch, FETCH_ASKING);
    COVEY_TRY(finish_values(fetch));
    return ask(fetch, FETCH_CLOSING);
}

static covey_status take_answers(fetcher *fetch, covey_future *answers)
{
    const Wire__Buckets *first = answer_of(answers, 0);
    if (first->landing_generation != fetch->plan->landing_generation && !fetch->progress.done) {
        plan_restart(fetch->plan);
        fetch->plan->landing_generation = first->landing_generation;
    }
    fetch->progress.available = first->count;
    choose_patch(fetch, answers);
    fetch->progress.patch_tried = true;
    if (!fetch->progress.patch_base)
        return next_step(fetch);
    return await_step(fetch, FETCH_READING_PATCH, sources_call(fetch, read_patch));
}

static covey_status take_closing_answers(fetcher *fetch, covey_future *answers)
{
    if (fetch->progress.patch_base) {
        if (apply_patch(fetch, answers) == COVEY_OK)
            return COVEY_OK;
        fetch->progress.patch_base = 0; /* whatever went wrong, a whole read mends it */
        return next_step(fetch);
    }
    COVEY_TRY(take_digests(fetch, answers));
    const covey_block *differing = first_difference(fetch);
    return differing ? fail_differing(fetch, differing) : COVEY_OK;
}

/* COVEY_PENDING if there is more to do. */
static covey_status take_step(fetcher *fetch, covey_future *step)
{
    if (fetch->progress.aborted)
        return fail(COVEY_CANCELLED, "the fetch was called off");
    covey_status status = covey_wait_for(step, 0);
    /* A publisher with no room for another dtype would say the same to each further try. */
    fetch->progress.refused =
        status == COVEY_LIMIT && fetch->phase == FETCH_PLANNING && !fetch->order.relayed;
    COVEY_TRY(status);
    switch (fetch->phase) {
    case FETCH_PLANNING:
        COVEY_TRY(plan_advance(fetch, step));
        return next_step(fetch);
    case FETCH_MOVING:
        note_moved(fetch, step);
        return next_step(fetch);
    case FETCH_READING_PATCH:
        note_patch_read(fetch, step);
        return ask(fetch, FETCH_CLOSING);
    default:
        for (size_t i = 0; i < fetch->plan->source_count; i++)
            if (!answer_of(step, i))
                return fail(COVEY_CORRUPT, "a source's answer is malformed: %s", covey_error());
        return fetch->phase == FETCH_ASKING ? take_answers(fetch, step)
                                            : take_closing_answers(fetch, step);
    }
}

static void fetch_end(fetcher *fetch, covey_status status)
{
    const fetch_progress *progress = &fetch->progress;
    fetch_plan *plan = fetch->plan;
    if (status == COVEY_OK && fetch->order.version.number) {
        fetch->target->version = fetch->order.version;
        fetch->target->epoch = fetch->order.epoch;
        fetch->target->report = (covey_weights_report){.bytes = progress->bytes,
                                                       .time = clock_now() - progress->started,
                                                       .backend = progress->backend,
                                                       .relayed = fetch->order.relayed,
                                                       .delta = progress->patch_base != 0};
        fetch->wants_patches =
            progress->patch_base || patches_pay(&fetch->order, progress->backend);
    }
    covey_future_release(fetch->step);
    fetch->step = NULL;
    fetch->plan = NULL;
    fetch->phase = FETCH_IDLE;
    fetch->ended(fetch, status);
    if (status != COVEY_OK && plan)
        plan_clear(plan);
}

static covey_status on_step(covey_ctx *ctx, void *state, covey_future *step, void *arg)
{
    (void)ctx, (void)state;
    covey_status status = take_step(arg, step);
    if (status != COVEY_PENDING)
        fetch_end(arg, status);
    return COVEY_OK;
}

static covey_status take_order(fetcher *fetch, const Wire__FetchWeights *order)
{
    fetch->order = (fetch_order){.epoch = order->order,
                                 .version = {order->version, order->era},
                                 .relayed = order->relayed,
                                 .near = order->near,
                                 .in_steps = order->in_steps,
                                 .delta = fetch->delta ? fetch->delta : order->delta};
    if ((fetch->progress.refused = order->delta && order->delta != fetch->order.delta))
        return fail(COVEY_INVALID, "the %s on deltas, which the %s",
                    fetch->delta == COVEY_DELTA_ALWAYS ? "subscriber insists" : "publishers insist",
                    fetch->delta == COVEY_DELTA_ALWAYS ? "publishers refuse"
                                                       : "subscriber refuses");
    if (fetch->narrow && fetch->narrow_layout != fetch->target->set->layout_hash)
        fetch_drop_landings(fetch);
    COVEY_TRY(copy_prepare(fetch->target, fetch->narrow));
    COVEY_TRY(plan_choose(fetch, order));
    return next_step(fetch);
}

void fetch_start(fetcher *fetch, covey_ctx *ctx, covey_tensors *set,
                 const Wire__FetchWeights *order)
{
    fetch->ctx = ctx;
    fetch->target = &fetch->copies[order->copy];
    fetch->target->set = set;
    fetch->progress = (fetch_progress){.started = clock_now(), .backend = ""};
    covey_status status = take_order(fetch, order);
    if (status != COVEY_PENDING)
        fetch_end(fetch, status);
}

void fetch_abort(fetcher *fetch)
{
    fetch->progress.aborted = true;
    covey_future_cancel(fetch->step);
}

/* The step's continuation is still to come, and ends the fetch without looking at its plan. */
static void fetch_abort_and_wait(fetcher *fetch)
{
    fetch_abort(fetch);
    if (fetch->phase == FETCH_MOVING || fetch->phase == FETCH_READING_PATCH)
        (void)covey_wait(fetch->step);
}

void fetch_forget(fetcher *fetch, uint32_t copy)
{
    if (fetch->phase != FETCH_IDLE && fetch->target == &fetch->copies[copy])
        fetch_abort_and_wait(fetch);
    for (fetch_plan *plan = fetch->plans; plan < fetch->plans + PLANS_KEPT; plan++)
        if (plan->copy == copy)
            plan_clear(plan);
    copy_clear(&fetch->copies[copy]);
}

void fetch_close(fetcher *fetch)
{
    fetch_forget(fetch, 0);
    fetch_forget(fetch, 1);
    covey_future_release(fetch->step);
    fetch->phase = FETCH_IDLE;
    patch_buffer_free(&fetch->incoming);
    free(fetch->narrow);
}

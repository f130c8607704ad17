/* Work that an actor asks to be given later: continuations and timers. */
#include "actor/call.h"
#include "actor/dispatch.h"
#include "actor/life.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"
#include "base/clock.h"

typedef struct {
    actor_task task;
    future_watcher watcher;
    owned_resource
        owned_resource; /* if the future is the actor's own call, which then ends with it */
    _Atomic int references;
    covey_runtime *runtime;
    uint64_t actor;
    covey_future *future;
    covey_then_fn *then;
    void (*discard)(void *arg);
    void *arg;
} continuation;

static void continuation_release(continuation *next)
{
    if (atomic_fetch_sub(&next->references, 1) != 1)
        return;
    covey_future_release(next->future);
    pool_free(next, sizeof *next);
}

static void on_caller_end(owned_resource *item)
{
    continuation *next = CONTAINER_OF(item, continuation, owned_resource);
    covey_future_cancel(next->future);
    continuation_release(next);
}

static void continuation_run(actor_task *task, covey_ctx *actor)
{
    continuation *next = (continuation *)task;
    if (actor && task->base.flags & ENVELOPE_URGENT)
        actor_release_hold(actor);
    if (actor && !actor->exiting && !actor->killed) {
        int64_t began = actor_enter(actor, "continuation");
        covey_status status = next->then(actor, actor->state, next->future, next->arg);
        actor_leave(actor, began);
        actor_explain_status(actor, "continuation", status);
        if (status != COVEY_OK)
            actor_fail(actor, status);
    } else if (next->discard) {
        next->discard(next->arg);
    }
    if (actor && next->owned_resource.owner && actor_disown(&next->owned_resource))
        next->references--;
    continuation_release(next);
}

static void on_future_end(future_watcher *watcher, covey_future *future)
{
    (void)future;
    continuation *next = CONTAINER_OF(watcher, continuation, watcher);
    covey_runtime *runtime = next->runtime;
    mailbox_post(runtime, next->actor, &next->task);
    runtime_release(runtime);
}

static covey_status hold_begin(covey_ctx *ctx)
{
    if (actor_running() != ctx)
        return fail(COVEY_INVALID,
                    "only the actor's own handler can hold its mail; elsewhere, wait");
    if (ctx->holding)
        return fail(COVEY_INVALID, "the actor already holds its mail for a future; join the two");
    lock_take(&ctx->lock);
    ctx->holding = actor_extra_make(ctx) != NULL;
    lock_drop(&ctx->lock);
    return ctx->holding ? COVEY_OK : fail_no_memory();
}

covey_status covey_then(covey_ctx *ctx, covey_future *future, covey_then_fn *then, void *arg,
                        const covey_then_options *given)
{
    covey_then_options options;
    continuation *next = NULL;
    covey_status status = options_copy(given, sizeof options, &options);
    if (status == COVEY_OK && (!future || !then))
        status = fail(COVEY_INVALID, "a continuation needs a future and a function");
    if (status == COVEY_OK && !(next = pool_alloc(sizeof *next)))
        status = fail_no_memory();
    if (status == COVEY_OK && options.hold)
        status = hold_begin(ctx);
    if (status != COVEY_OK) {
        if (next)
            pool_free(next, sizeof *next);
        covey_future_release(future);
        return status;
    }
    *next = (continuation){.task = task_make(continuation_run, options.hold ? ENVELOPE_URGENT : 0),
                           .watcher.fire = on_future_end,
                           .owned_resource.release = on_caller_end,
                           .references = 2,
                           .runtime = runtime_retain(ctx->runtime),
                           .actor = actor_slot_id(ctx),
                           .future = future,
                           .then = then,
                           .discard = options.discard,
                           .arg = arg};
    if (!call_is_by(future, ctx) ||
        actor_own(ctx->runtime, next->actor, &next->owned_resource) != COVEY_OK)
        next->references--;
    future_watch(future, &next->watcher);
    return COVEY_OK;
}

/*
 * A ticker is always in one place: the loop's timers, or on its way through the mailbox. Whoever
 * has it there holds one reference, and the watcher of its future the other.
 */
typedef struct {
    actor_task task;
    loop_timer timer;
    future_watcher watcher;
    _Atomic int references;
    covey_token *call;
    uint64_t actor;
    envelope *message;
    int64_t due;
    covey_duration period;
} ticker;

static void ticker_release(ticker *ticks)
{
    if (atomic_fetch_sub(&ticks->references, 1) != 1)
        return;
    envelope_free(ticks->message);
    call_release(ticks->call);
    pool_free(ticks, sizeof *ticks);
}

static void ticker_disarm(ticker *ticks)
{
    if (loop_timer_stop(ticks->call->runtime->loop, &ticks->timer))
        ticker_release(ticks);
}

static void ticker_arm(ticker *ticks)
{
    atomic_fetch_add(&ticks->references, 1);
    loop_timer_start(ticks->call->runtime->loop, &ticks->timer, ticks->due);
    if (ticks->call->claimed) /* its watcher may have come too early to find the timer running */
        ticker_disarm(ticks);
}

static void tick_run(actor_task *task, covey_ctx *actor)
{
    ticker *ticks = (ticker *)task;
    if (actor && !ticks->call->claimed) {
        actor_dispatch(actor, ticks->message);
        if (ticks->period) {
            covey_duration phase = (clock_now() - ticks->due) % ticks->period;
            ticks->due = clock_after(ticks->period - phase);
            ticker_arm(ticks);
        } else {
            (void)call_end(ticks->call, COVEY_OK, NULL, NULL);
        }
    }
    ticker_release(ticks);
}

static void on_tick_due(loop_timer *timer)
{
    ticker *ticks = CONTAINER_OF(timer, ticker, timer);
    if (ticks->message) {
        ticks->task = task_make(tick_run, 0);
        mailbox_post(ticks->call->runtime, ticks->actor, &ticks->task);
    } else {
        (void)call_end(ticks->call, COVEY_OK, NULL, NULL);
        ticker_release(ticks);
    }
}

static void on_timer_end(future_watcher *watcher, covey_future *future)
{
    (void)future;
    ticker *ticks = CONTAINER_OF(watcher, ticker, watcher);
    ticker_disarm(ticks);
    ticker_release(ticks);
}

covey_future *covey_timer(covey_ctx *ctx, const ProtobufCMessage *message, covey_duration delay,
                          covey_duration period)
{
    if (period < 0 || (period && !message))
        return future_ended(fail(COVEY_INVALID, "a period must be positive, and needs a message"));
    envelope *mail = NULL;
    covey_status status = message ? envelope_make(ctx->runtime, message, ctx->id, &mail) : COVEY_OK;
    if (status == COVEY_OK && mail && !handler_find(ctx->type, envelope_type(mail)))
        status = fail(COVEY_NOT_IMPLEMENTED, "%s has no handler for %s", ctx->type->name,
                      envelope_type(mail));
    covey_token *call = status == COVEY_OK ? call_create(ctx->runtime, COVEY_FOREVER) : NULL;
    ticker *ticks = call ? pool_alloc(sizeof *ticks) : NULL;
    if (!ticks) {
        envelope_free(mail);
        return call_started(call, status == COVEY_OK ? fail_no_memory() : status);
    }
    *ticks = (ticker){.timer.fire = on_tick_due,
                      .watcher.fire = on_timer_end,
                      .references = 1,
                      .call = call_retain(call),
                      .actor = actor_slot_id(ctx),
                      .message = mail,
                      .due = clock_after(delay),
                      .period = period};
    lock_take(&ctx->lock);
    bool ended = ctx->phase == ACTOR_CLEANED;
    if (!ended)
        call_park(ctx, &ctx->parked, call, PARKED_TIMER);
    lock_drop(&ctx->lock);
    ticker_arm(ticks);
    future_watch(&call->future, &ticks->watcher);
    return call_started(call, ended ? fail(COVEY_STOPPED, "the actor has ended") : COVEY_OK);
}

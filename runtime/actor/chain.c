/*
 * covey_continue(): a handler that goes on in steps, each after a future.
 *
 * A *chain* is the handler and its steps. It has the call between steps, and lends it to each step
 * as the actor's current mail, so whatever answers a handler's call works in a step.
 *
 * A chain ends only in its actor's turn, and only once the future that it awaits has ended: until
 * then a transfer may be using what the chain would release. So a cancel, or the actor's end, just
 * interrupts that future. The chain counts as a child, so the actor's cleanup waits for it.
 */
#include "actor/call.h"
#include "actor/dispatch.h"
#include "actor/life.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"
#include "base/kept_error.h"

typedef struct chain_release {
    struct chain_release *earlier;
    void (*run)(void *arg);
    void *arg;
} chain_release;

typedef struct {
    actor_task task;
    future_watcher of_awaited, of_call;
    owned_resource child;
    loop_task halt;
    _Atomic int references; /* its own until it ends, `of_call`'s and `halt`'s */
    _Atomic bool halted;
    covey_ctx *actor;

    /* The runner changes these under the lock, and others read them under it. */
    small_lock lock;
    covey_future *awaited; /* NULL while a step runs */
    covey_token *call;     /* NULL then too, for a send, and once the call is answered or kept */

    /* The runner's. */
    envelope *mail; /* has the sender, and the call while a step runs */
    covey_then_fn *step;
    void *arg;
    chain_release *releases;
} handler_chain;

/* The chain whose step this thread is running. */
static _Thread_local handler_chain *stepping;

static void chain_drop(handler_chain *chain)
{
    if (atomic_fetch_sub(&chain->references, 1) != 1)
        return;
    envelope_free(chain->mail);
    pool_free(chain, sizeof *chain);
}

/* Whoever gives a reason to interrupt, or a new future to await, calls this afterwards. */
static void chain_review(handler_chain *chain)
{
    lock_take(&chain->lock);
    bool unwanted = chain->halted || covey_token_cancelled(chain->call);
    covey_future *awaited = unwanted ? covey_future_retain(chain->awaited) : NULL;
    lock_drop(&chain->lock);
    future_interrupt(awaited);
    covey_future_release(awaited);
}

static void on_call_end(future_watcher *watcher, covey_future *call)
{
    (void)call;
    handler_chain *chain = CONTAINER_OF(watcher, handler_chain, of_call);
    chain_review(chain);
    chain_drop(chain);
}

static void on_halt(loop_task *task)
{
    handler_chain *chain = CONTAINER_OF(task, handler_chain, halt);
    chain_review(chain);
    chain_drop(chain);
}

/* This runs under the actor's lock, which a cancel may need, so the loop does the rest. */
static void on_actor_ending(owned_resource *child, bool kill)
{
    (void)kill;
    handler_chain *chain = CONTAINER_OF(child, handler_chain, child);
    if (atomic_exchange(&chain->halted, true))
        return;
    chain->references++;
    loop_post(chain->actor->runtime->loop, &chain->halt);
}

static void on_awaited_end(future_watcher *watcher, covey_future *future)
{
    (void)future;
    handler_chain *chain = CONTAINER_OF(watcher, handler_chain, of_awaited);
    unsigned shard = thread_shard();
    /* Once the task is in, the actor may end, and the runtime with it, before the post returns. */
    covey_runtime *runtime = runtime_retain_in(chain->actor->runtime, shard);
    mailbox_post(runtime, actor_slot_id(chain->actor), &chain->task);
    runtime_release_in(runtime, shard);
}

/* As a handler, since a set of tensors, for one, must be released by the actor that owns it. */
static void releases_run(handler_chain *chain)
{
    int64_t began = actor_enter(chain->actor, "release");
    for (chain_release *each; (each = chain->releases);) {
        chain->releases = each->earlier;
        each->run(each->arg);
        pool_free(each, sizeof *each);
    }
    actor_leave(chain->actor, began);
}

static void chain_end(handler_chain *chain)
{
    if (chain->releases)
        releases_run(chain);
    (void)actor_disown(&chain->child);
    chain_drop(chain);
}

/* Takes over `call`. The failure of `ended` counts as the step's own. */
static void step_run(handler_chain *chain, covey_future *ended, covey_token *call)
{
    static const char name[] = "continuation";
    covey_ctx *actor = chain->actor;
    handler_chain *outer = stepping;
    stepping = chain;
    chain->mail->call = call;
    actor->current = chain->mail;
    int64_t began = actor_enter(actor, name);
    covey_status status = covey_wait_for(ended, 0);
    if (status == COVEY_OK)
        status = chain->step(actor, actor->state, ended, chain->arg);
    actor_leave(actor, began);
    if (status != COVEY_OK || chain->mail->call)
        actor_conclude(actor, name, status);
    actor->current = NULL;
    stepping = outer;
}

/* The actor cannot go before its chains, so even without `actor` this runs in its turn. */
static void chain_advance(actor_task *task, covey_ctx *actor)
{
    handler_chain *chain = CONTAINER_OF(task, handler_chain, task);
    if (actor && task->base.flags & ENVELOPE_URGENT)
        actor_release_hold(actor);
    lock_take(&chain->lock);
    covey_future *ended = chain->awaited;
    covey_token *call = chain->call;
    chain->awaited = NULL;
    chain->call = NULL;
    lock_drop(&chain->lock);
    if (actor && !actor->exiting && !actor->killed && !covey_token_cancelled(call)) {
        step_run(chain, ended, call);
    } else if (call) {
        char reason[ERROR_MESSAGE_BYTES];
        actor_explain_end(chain->actor, reason);
        call_settle(call, COVEY_PEER_LOST, reason);
    }
    covey_future_release(ended);
    if (!chain->awaited)
        chain_end(chain);
}

static covey_status chain_create(covey_ctx *ctx, handler_chain **created)
{
    handler_chain *chain = pool_alloc(sizeof *chain);
    if (!chain)
        return fail_no_memory();
    covey_ref sender = covey_sender(ctx);
    *chain = (handler_chain){.of_awaited.fire = on_awaited_end,
                             .of_call.fire = on_call_end,
                             .child.halt = on_actor_ending,
                             .halt.run = on_halt,
                             .references = 1,
                             .actor = ctx,
                             .mail = envelope_encoded(&(message_view){0}, &sender)};
    covey_status status =
        chain->mail ? actor_own(ctx->runtime, actor_slot_id(ctx), &chain->child) : fail_no_memory();
    if (status == COVEY_OK)
        *created = chain;
    else
        chain_drop(chain);
    return status;
}

/* Gives the chain for the next step: `resumed`, or a new one. On failure nothing has changed. */
static covey_status chain_prepare(covey_ctx *ctx, handler_chain *resumed,
                                  const covey_continue_options *options, void *arg,
                                  handler_chain **prepared)
{
    handler_chain *chain = resumed;
    chain_release *release = NULL;
    if (!chain)
        COVEY_TRY(chain_create(ctx, &chain));
    covey_status status = COVEY_OK;
    if (options->release && !(release = pool_alloc(sizeof *release)))
        status = fail_no_memory();
    if (status == COVEY_OK && options->hold)
        status = actor_hold(ctx);
    if (status != COVEY_OK) {
        if (release)
            pool_free(release, sizeof *release);
        if (!resumed)
            chain_end(chain);
        return status;
    }
    if (release) {
        *release = (chain_release){chain->releases, options->release, arg};
        chain->releases = release;
    }
    *prepared = chain;
    return COVEY_OK;
}

/*
 * With no chain to hear of the future's end, memory that it may be using can be released only after
 * a wait here, even on a pool worker. That is short, since the future has been cancelled.
 */
static covey_status step_abandon(covey_status status, covey_future *future, bool guards_memory,
                                 const covey_continue_options *options, void *arg)
{
    kept_error cause = {0};
    kept_catch(&cause, status);
    future_interrupt(future);
    if (future && guards_memory)
        future_sleep(future);
    covey_future_release(future);
    if (options->release)
        options->release(arg);
    return status_never_ok(kept_hand_over(&cause));
}

covey_status covey_continue(covey_ctx *ctx, covey_future *future, covey_then_fn *step, void *arg,
                            const covey_continue_options *given)
{
    covey_continue_options options;
    covey_status status = actor_check_running(ctx, __func__)
                              ? options_copy(given, sizeof options, &options)
                              : COVEY_INVALID;
    if (status != COVEY_OK) {
        covey_future_release(future);
        return status;
    }
    bool resumes = stepping && stepping->mail == ctx->current && !stepping->awaited;
    handler_chain *chain = NULL;
    status = future && step ? chain_prepare(ctx, resumes ? stepping : NULL, &options, arg, &chain)
                            : fail(COVEY_INVALID, "a continuation needs a future and a function");
    if (!chain)
        return step_abandon(status, future, options.release || (resumes && stepping->releases),
                            &options, arg);

    covey_token *call = ctx->current ? ctx->current->call : NULL;
    if (call)
        ctx->current->call = NULL;
    chain->task = task_make(chain_advance, options.hold ? ENVELOPE_URGENT : 0);
    chain->step = step;
    chain->arg = arg;
    lock_take(&chain->lock);
    chain->awaited = future;
    chain->call = call;
    lock_drop(&chain->lock);
    if (call && !resumes) {
        chain->references++;
        future_watch(&call->future, &chain->of_call);
    }
    chain_review(chain);
    future_watch(future, &chain->of_awaited);
    return COVEY_OK;
}

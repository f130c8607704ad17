/* covey_then(): a function that runs as the actor, once a future has ended. */
#include "actor/call.h"
#include "actor/dispatch.h"
#include "actor/life.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"

typedef struct {
    actor_task task;
    future_watcher watcher;
    owned_resource owned_resource; /* cancels the actor's own call if it ends first */
    _Atomic int references;
    unsigned shard; /* of its reference to the runtime */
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
    unsigned shard = next->shard;
    mailbox_post(runtime, next->actor, &next->task);
    runtime_release_in(runtime, shard);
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
        status = actor_hold(ctx);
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
                           .shard = thread_shard(),
                           .runtime = runtime_retain_in(ctx->runtime, thread_shard()),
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

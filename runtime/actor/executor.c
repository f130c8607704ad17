#include "actor/executor.h"

#include "actor/dispatch.h"
#include "actor/runtime.h"
#include "base/future.h"

#include <covey/async.h>

static _Thread_local covey_ctx *acted_for;

static void program_schedule(executor *self, covey_ctx *actor)
{
    (void)self;
    actor->type->schedule(actor, actor->state);
}

executor program_executor = {program_schedule};

bool covey_actor_run(covey_ctx *ctx)
{
    /* The destroy does not join this thread, which still uses the slots after the actor's end. */
    unsigned shard = thread_shard();
    covey_runtime *runtime = runtime_retain_in(ctx->runtime, shard);
    run_result result = actor_run(ctx);
    if (result == RUN_AGAIN)
        program_schedule(NULL, ctx);
    runtime_release_in(runtime, shard);
    return result == RUN_RETIRED;
}

void covey_step_aside(covey_ctx *ctx)
{
    loop_summon_fallback(ctx->runtime->loop);
}

covey_ctx *covey_act_for(covey_ctx *ctx)
{
    covey_ctx *before = acted_for;
    acted_for = ctx;
    return before;
}

covey_ctx *actor_acting(void)
{
    covey_ctx *running = actor_running();
    return running ? running : acted_for;
}

static void promise_destroy(covey_future *promise)
{
    pool_free(promise, sizeof *promise);
}

static void promise_cancel(covey_future *promise)
{
    (void)future_end(promise, COVEY_CANCELLED, "the promise was cancelled");
}

static const future_kind promise_kind = {.destroy = promise_destroy, .cancel = promise_cancel};

covey_future *covey_promise(covey_ctx *ctx)
{
    covey_future *promise = pool_alloc(sizeof *promise);
    if (!promise)
        return future_ended(fail_no_memory());
    future_init(promise, &promise_kind, ctx->runtime->loop);
    atomic_init(&promise->references, 1);
    return promise;
}

bool covey_promise_end(covey_future *promise, covey_status status)
{
    return promise && promise->kind == &promise_kind &&
           future_end(promise, status, status == COVEY_OK ? NULL : error_for(status));
}

#include "actor/runtime.h"

#include "actor/call.h"
#include "actor/dedicated.h"
#include "actor/failure.h"
#include "base/kept_error.h"
#include "base/log.h"
#include "base/settings.h"

#include <string.h>

covey_status runtime_count_call(covey_runtime *runtime, list_node *node)
{
    lock_take(&runtime->calls_lock);
    bool allowed = runtime->call_count < runtime->most_calls;
    runtime->call_count += allowed;
    if (allowed && node)
        list_append(&runtime->calls, node);
    lock_drop(&runtime->calls_lock);
    return allowed ? COVEY_OK
                   : fail(COVEY_LIMIT, "this process already waits on %zu calls (COVEY_OPEN_CALLS)",
                          runtime->most_calls);
}

void runtime_uncount_call(covey_runtime *runtime, list_node *node)
{
    lock_take(&runtime->calls_lock);
    runtime->call_count--;
    if (node)
        list_remove(node);
    lock_drop(&runtime->calls_lock);
}

covey_status covey_supervise(covey_ctx *root, covey_failure_fn *hook, void *arg)
{
    covey_runtime *runtime = root->runtime;
    if (root != runtime->root)
        return fail(COVEY_INVALID, "only the root takes a hook this way; use COVEY_ON_FAILURE");
    lock_take(&runtime->hook_lock);
    runtime->hook = hook;
    runtime->hook_arg = arg;
    lock_drop(&runtime->hook_lock);
    return COVEY_OK;
}

static covey_status root_on_failure(covey_ctx *root, void *state, const covey_failure *failure)
{
    (void)state;
    covey_runtime *runtime = root->runtime;
    lock_take(&runtime->hook_lock);
    covey_failure_fn *hook = runtime->hook;
    void *arg = runtime->hook_arg;
    lock_drop(&runtime->hook_lock);
    if (!hook || hook(root, arg, failure) != COVEY_OK)
        failure_unhandled(runtime, failure);
    return COVEY_OK;
}

/* It has its own thread so that a failure is heard while every worker is stuck. */
static const covey_actor_type root_type = {
    .size = sizeof root_type, .name = "root", .on_failure = root_on_failure, .dedicated = true};

static covey_status types_copy(covey_runtime *runtime, const covey_actor_type *const *types)
{
    size_t count = 0;
    for (; types && types[count]; count++) {
        COVEY_TRY(actor_type_check(types[count]));
        for (size_t i = 0; i < count; i++) {
            if (types[i] != types[count] && strcmp(types[i]->name, types[count]->name) == 0)
                return fail(COVEY_INVALID, "two actor types are named %s", types[i]->name);
        }
    }
    runtime->types = calloc(count + 1, sizeof *runtime->types);
    if (!runtime->types)
        return fail_no_memory();
    for (size_t i = 0; i < count; i++)
        runtime->types[i] = types[i];
    return COVEY_OK;
}

static covey_status runtime_start(covey_runtime *runtime, const covey_runtime_options *options)
{
    runtime->message_bytes = (size_t)setting_number(SETTING_MESSAGE_BYTES);
    runtime->mailbox_bytes = (size_t)setting_number(SETTING_MAILBOX_BYTES);
    runtime->most_calls = (size_t)setting_number(SETTING_OPEN_CALLS);
    runtime->lease = setting_number(SETTING_LEASE);
    runtime->call_timeout = setting_number(SETTING_CALL_TIMEOUT);
    unsigned workers =
        options->workers ? options->workers : (unsigned)setting_number(SETTING_WORKERS);
    if (!workers)
        workers = thread_cpu_count() > 2 ? thread_cpu_count() : 2;
    COVEY_TRY(types_copy(runtime, options->types));
    COVEY_TRY(random_id(&runtime->self.process));
    COVEY_TRY(loop_create("covey-loop", &runtime->loop));
    COVEY_TRY(scheduler_start(&runtime->pool, runtime->loop, workers));

    covey_token *ended = call_create(runtime, COVEY_FOREVER);
    covey_token *outcome = ended ? call_create(runtime, COVEY_FOREVER) : NULL;
    covey_status status = outcome ? actor_reserve(runtime, &runtime->root) : COVEY_NO_MEMORY;
    if (status != COVEY_OK) {
        call_release(ended);
        call_release(outcome);
        return status;
    }
    covey_ctx *root = runtime->root;
    runtime->self.actor = root->id;
    ended->shared = outcome->shared = true;
    runtime->ended = &ended->future;
    runtime->outcome = &outcome->future;
    lock_take(&root->lock);
    call_park(root, &root->parked, outcome, PARKED_MONITOR);
    call_park(root, &root->parked, ended, PARKED_MONITOR);
    lock_drop(&root->lock);
    return actor_start(root, &(actor_recipe){.type = &root_type});
}

covey_status covey_runtime_create(const covey_runtime_options *given, covey_runtime **runtime)
{
    covey_runtime_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(settings_check());
    if (options.workers > 1024)
        return fail(COVEY_LIMIT, "a runtime may have 1024 workers at most");

    /* Most of it is the slot table, whose pages calloc leaves untouched. */
    char *memory = calloc(1, sizeof **runtime + _Alignof(covey_runtime));
    if (!memory)
        return fail_no_memory();
    covey_runtime *made = (covey_runtime *)(memory + -(uintptr_t)memory % _Alignof(covey_runtime));
    made->allocation = memory;
    made->references = 1;
    list_init(&made->calls);
    list_init(&made->finished_threads);
    pthread_mutex_init(&made->mesh_actors.lock, NULL);
    bounded_init(&made->mesh_actors.actors, ENDINGS_KEPT);
    covey_status status = runtime_start(made, &options);
    if (status != COVEY_OK) {
        kept_error cause = {0};
        kept_catch(&cause, status);
        covey_runtime_destroy(made);
        return status_never_ok(kept_hand_over(&cause));
    }
    *runtime = made;
    return COVEY_OK;
}

covey_ctx *covey_runtime_root(covey_runtime *runtime)
{
    return runtime->root;
}

covey_future *covey_runtime_ended(covey_runtime *runtime)
{
    return covey_future_retain(runtime->outcome);
}

/* What is left are calls whose tokens were forwarded to futures that outlive the runtime. */
static void calls_end(covey_runtime *runtime)
{
    for (;;) {
        lock_take(&runtime->calls_lock);
        covey_token *call = list_empty(&runtime->calls)
                                ? NULL
                                : call_retain(CONTAINER_OF(runtime->calls.next, covey_token, open));
        lock_drop(&runtime->calls_lock);
        if (!call)
            return;
        call_settle(call, COVEY_STOPPED, "the runtime was destroyed");
    }
}

void covey_runtime_destroy(covey_runtime *runtime)
{
    if (!runtime)
        return;
    if (thread_must_not_block || dedicated_is_current(runtime)) {
        log_write(COVEY_LOG_ERROR,
                  "covey_runtime_destroy() was called from a handler or a hook; it is ignored");
        return;
    }
    if (runtime->ended) {
        (void)actor_halt(runtime, runtime->self.actor, false);
        (void)covey_wait(runtime->ended);
    }
    mesh_actor_table_close(runtime);
    dedicated_reap(runtime, true);
    if (runtime->ended)
        root_dispose(runtime->root);
    if (runtime->leave)
        runtime->leave(runtime);
    if (runtime->pool.workers)
        scheduler_stop(&runtime->pool);
    if (runtime->loop) {
        loop_stop(runtime->loop);
        loop_drain(runtime->loop);
    }
    calls_end(runtime);
    mesh_actor_table_free(runtime);
    covey_future_release(runtime->ended);
    covey_future_release(runtime->outcome);
    runtime_release(runtime);
}

void runtime_release(covey_runtime *runtime)
{
    if (atomic_fetch_sub_explicit(&runtime->references, 1, memory_order_acq_rel) != 1)
        return;
    if (runtime->dispose)
        runtime->dispose(runtime);
    loop_release(runtime->loop);
    slots_free(&runtime->slots);
    pthread_mutex_destroy(&runtime->mesh_actors.lock);
    free(runtime->pool.workers);
    free(runtime->types);
    free(runtime->allocation);
}

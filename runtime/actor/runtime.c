#include "actor/runtime.h"

#include "actor/call.h"
#include "actor/dedicated.h"
#include "actor/failure.h"
#include "base/kept_error.h"
#include "base/log.h"
#include "base/settings.h"

#include <string.h>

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
    if ((!hook || hook(root, arg, failure) != COVEY_OK) && !failure->restart)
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
    runtime->lease = setting_number(SETTING_LEASE);
    runtime->call_timeout = setting_number(SETTING_CALL_TIMEOUT);
    unsigned workers =
        options->workers ? options->workers : (unsigned)setting_number(SETTING_WORKERS);
    if (!workers) {
        unsigned cpus = thread_cpu_count();
        workers = cpus > 2 ? cpus : 2;
    }
    runtime->find_type = options->find_type;
    runtime->find_type_arg = options->find_type_arg;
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
    made->transport.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    open_calls_init(&made->calls, (size_t)setting_number(SETTING_OPEN_CALLS));
    list_init(&made->finished_threads);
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

static bool first_call_retain(open_call *open, void *found)
{
    if (!open->is_cast)
        *(covey_token **)found = call_retain(CONTAINER_OF(open, covey_token, open));
    return open->is_cast;
}

/* What is left are calls whose tokens were forwarded to futures that outlive the runtime. */
static void calls_end(covey_runtime *runtime)
{
    for (;;) {
        covey_token *call = NULL;
        (void)open_calls_visit(&runtime->calls, first_call_retain, &call);
        if (!call)
            return;
        call_settle(call, COVEY_STOPPED, "the runtime was destroyed");
    }
}

static void runtime_free(covey_runtime *runtime)
{
    if (runtime->dispose)
        runtime->dispose(runtime);
    loop_release(runtime->loop);
    slots_free(&runtime->slots);
    free(runtime->pool.workers);
    free(runtime->types);
    free(runtime->allocation);
}

void covey_runtime_destroy(covey_runtime *runtime)
{
    if (!runtime || loop_is_inherited(runtime->loop))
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
    if (references_close(&runtime->references))
        runtime_free(runtime);
}

void runtime_release_in(covey_runtime *runtime, unsigned shard)
{
    if (references_drop(&runtime->references, shard))
        runtime_free(runtime);
}

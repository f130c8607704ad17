#include "actor/dedicated.h"

#include "actor/dispatch.h"
#include "actor/runtime.h"
#include "base/signal_stack.h"

typedef struct {
    executor base;
    covey_ctx *actor;
    loop_waiter waiter;
    pthread_t thread;
    list_node node; /* among the runtime's running or finished threads */
} dedicated_thread;

static _Thread_local const covey_runtime *served;

bool dedicated_is_current(const covey_runtime *runtime)
{
    return served == runtime;
}

static void dedicated_schedule(executor *self, covey_ctx *actor)
{
    (void)actor;
    loop_wake(&CONTAINER_OF(self, dedicated_thread, base)->waiter);
}

static void *dedicated_run(void *arg)
{
    WITH_SIGNAL_STACK(); /* so that a handler's stack overflow can be reported */
    dedicated_thread *self = arg;
    covey_runtime *runtime = self->actor->runtime;
    served = runtime;
    thread_mask_adopt(&runtime->pool.signal_mask);
    for (run_result result = RUN_IDLE; result != RUN_RETIRED; result = actor_run(self->actor)) {
        if (result == RUN_IDLE)
            (void)loop_wait(&self->waiter, COVEY_FOREVER);
    }
    lock_take(&runtime->threads_lock);
    list_append(&runtime->finished_threads, &self->node);
    atomic_fetch_sub(&runtime->running_threads, 1);
    lock_drop(&runtime->threads_lock);
    futex_wake(&runtime->running_threads, 1);
    return NULL;
}

covey_status dedicated_start(covey_ctx *actor, const char *name)
{
    covey_runtime *runtime = actor->runtime;
    dedicated_reap(runtime, false);
    dedicated_thread *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (dedicated_thread){{dedicated_schedule}, actor, .waiter.loop = runtime->loop};
    atomic_fetch_add(&runtime->running_threads, 1);
    covey_status status = thread_start(name, dedicated_run, made, &made->thread);
    if (status != COVEY_OK) {
        atomic_fetch_sub(&runtime->running_threads, 1);
        free(made);
        return status;
    }
    actor->executor = &made->base;
    return COVEY_OK;
}

void dedicated_reap(covey_runtime *runtime, bool all)
{
    for (uint32_t running; all && (running = runtime->running_threads);)
        futex_wait(&runtime->running_threads, running, COVEY_FOREVER);
    list_node finished;
    list_init(&finished);
    lock_take(&runtime->threads_lock);
    list_splice(&finished, &runtime->finished_threads);
    lock_drop(&runtime->threads_lock);
    LIST_FOR_EACH (node, &finished) {
        dedicated_thread *each = CONTAINER_OF(node, dedicated_thread, node);
        pthread_join(each->thread, NULL);
        free(each);
    }
}

#include "actor/dedicated.h"

#include "actor/call.h"
#include "actor/dispatch.h"
#include "actor/runtime.h"
#include "base/signal_stack.h"

typedef struct {
    executor base;
    covey_ctx *actor;
    loop_waiter waiter;
    covey_future killed; /* ends when the actor is */
    pthread_t thread;
    list_node node; /* among the runtime's running or finished threads */
} dedicated_thread;

static _Thread_local const covey_runtime *served;
static _Thread_local dedicated_thread *current;

bool dedicated_is_current(const covey_runtime *runtime)
{
    return served == runtime;
}

void dedicated_note_kill(covey_ctx *actor)
{
    assert_locked(&actor->lock);
    /* The type is set last, and an actor that is killed before that runs no handler. */
    if (actor->type && actor->type->dedicated)
        (void)future_end(&CONTAINER_OF(actor->executor, dedicated_thread, base)->killed,
                         COVEY_KILLED, NULL);
}

/*
 * The futures whose end interrupts a handler's covey_wait(): the actor's kill, and the call that it
 * is handling. A cleanup has none, since it must be able to finish.
 */
static size_t handler_alarms(covey_future *alarms[WAIT_ALARMS])
{
    covey_ctx *actor = actor_running();
    if (actor != current->actor || actor->phase != ACTOR_RUNNING ||
        loop_is_inherited(actor->runtime->loop))
        return 0;
    size_t count = 0;
    alarms[count++] = &current->killed;
    if (actor->current && actor->current->call)
        alarms[count++] = &actor->current->call->future;
    return count;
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
    current = self;
    thread_wait_alarms = handler_alarms;
    thread_mask_adopt(&runtime->pool.signal_mask);
    for (run_result result = RUN_IDLE; result != RUN_RETIRED; result = actor_run(self->actor)) {
        if (result == RUN_IDLE)
            (void)loop_wait(&self->waiter, COVEY_FOREVER);
    }
    thread_wait_alarms = NULL;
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
    *made = (dedicated_thread){
        {dedicated_schedule}, actor, .waiter.loop = runtime->loop, .killed.status = COVEY_PENDING};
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

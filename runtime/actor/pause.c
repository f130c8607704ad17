#include "actor/pause.h"

#include "actor/life.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"

/* ---- Pauses ---- */

typedef struct {
    covey_future future;
    uint64_t process;
    list_node ring;
} caller_pause;

static void pause_destroy(covey_future *future)
{
    free(future);
}

covey_future *pause_begin(covey_runtime *runtime, uint64_t process)
{
    static const future_kind kind = {.destroy = pause_destroy};
    pause_table *table = &runtime->pauses;
    caller_pause *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    future_init(&made->future, &kind, NULL);
    atomic_init(&made->future.references, 1);
    made->process = process;
    list_init(&made->ring);
    lock_take(&table->lock);
    caller_pause *earlier = map_get(&table->by_process, process);
    bool listed = earlier || map_put(&table->by_process, process, made) == COVEY_OK;
    if (earlier)
        list_append(&earlier->ring, &made->ring);
    table->count += listed;
    lock_drop(&table->lock);
    if (listed)
        return &made->future;
    free(made);
    return NULL;
}

void pause_end(covey_runtime *runtime, covey_future *pause)
{
    pause_table *table = &runtime->pauses;
    caller_pause *ended = CONTAINER_OF(pause, caller_pause, future);
    lock_take(&table->lock);
    if (list_empty(&ended->ring))
        (void)map_remove(&table->by_process, ended->process);
    else /* replacing a value cannot fail */
        (void)map_put(&table->by_process, ended->process,
                      CONTAINER_OF(ended->ring.next, caller_pause, ring));
    list_remove(&ended->ring);
    if (--table->count == 0)
        map_clear(&table->by_process);
    lock_drop(&table->lock);
    future_settle(pause, COVEY_OK);
}

covey_future *pause_find(covey_runtime *runtime, uint64_t process)
{
    pause_table *table = &runtime->pauses;
    if (LIKELY(!table->count))
        return NULL;
    lock_take(&table->lock);
    caller_pause *found = map_get(&table->by_process, process);
    covey_future *pause = found ? covey_future_retain(&found->future) : NULL;
    lock_drop(&table->lock);
    return pause;
}

/* ---- Stashes ---- */

/* One process's mail at one actor. It is freed after the pause, which may outlast the actor. */
typedef struct {
    actor_task task;
    future_watcher watcher;
    covey_runtime *runtime;
    uint64_t actor, process;
    envelope *oldest, **end; /* the runner's; none once it has been put back */
} mail_stash;

/* It is older than any mail that a hold keeps, since an actor that holds stashes nothing. */
static void stash_put_back(covey_ctx *actor, mail_stash *stash)
{
    actor_extra *extra = actor->extra;
    envelope **first = actor->holding ? &extra->held : &actor->head;
    if (actor->holding && !extra->held)
        extra->held_end = stash->end;
    *stash->end = *first;
    *first = stash->oldest;
    stash->oldest = NULL;
    (void)map_remove(&extra->stashes, stash->process);
    if (!extra->stashes.count)
        map_clear(&extra->stashes);
}

static void stash_run(actor_task *task, covey_ctx *actor)
{
    mail_stash *stash = (mail_stash *)task;
    if (actor && stash->oldest)
        stash_put_back(actor, stash);
    free(stash);
}

static void on_pause_end(future_watcher *watcher, covey_future *pause)
{
    mail_stash *stash = CONTAINER_OF(watcher, mail_stash, watcher);
    covey_runtime *runtime = stash->runtime;
    covey_future_release(pause);
    mailbox_post(runtime, stash->actor, &stash->task);
    runtime_release(runtime);
}

/* NULL if the process is not paused, or if memory has run out: its call then simply runs. */
static mail_stash *stash_create(covey_ctx *actor, uint64_t process)
{
    covey_future *pause = pause_find(actor->runtime, process);
    if (!pause)
        return NULL;
    lock_take(&actor->lock);
    actor_extra *extra = actor_extra_make(actor);
    lock_drop(&actor->lock);
    mail_stash *stash = extra ? malloc(sizeof *stash) : NULL;
    if (!stash || map_put(&extra->stashes, process, stash) != COVEY_OK) {
        free(stash);
        covey_future_release(pause);
        return NULL;
    }
    *stash = (mail_stash){.task = task_make(stash_run, ENVELOPE_URGENT),
                          .watcher.fire = on_pause_end,
                          .runtime = runtime_retain(actor->runtime),
                          .actor = actor_slot_id(actor),
                          .process = process,
                          .end = &stash->oldest};
    future_watch(pause, &stash->watcher);
    return stash;
}

bool actor_stash(covey_ctx *actor, encoded_envelope *mail)
{
    actor_extra *extra = actor->extra;
    mail_stash *stash = extra ? map_get(&extra->stashes, mail->sender.process) : NULL;
    if (!stash && !(mail->base.call && (stash = stash_create(actor, mail->sender.process))))
        return false;
    mail->base.next = NULL;
    *stash->end = &mail->base;
    stash->end = &mail->base.next;
    return true;
}

void actor_unstash_all(covey_ctx *actor)
{
    actor_extra *extra = actor->extra;
    while (extra && extra->stashes.count)
        stash_put_back(actor, map_next(&extra->stashes, NULL)->value);
}

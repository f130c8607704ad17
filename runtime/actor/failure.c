#include "actor/failure.h"

#include "actor/call.h"
#include "actor/dispatch.h"
#include "actor/life.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"
#include "base/kept_error.h"
#include "base/log.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    actor_task task;
    covey_failure failure;
    void (*release)(covey_mesh *);
    char text[];
} failure_task;

covey_status failure_describe(const covey_failure *failure)
{
    char rank[32] = "";
    if (failure->mesh)
        (void)snprintf(rank, sizeof rank, " rank %zu", failure->rank);
    return fail(failure->status, "%s%s failed: %s", failure->name, rank, failure->cause);
}

void failure_unhandled(covey_runtime *runtime, const covey_failure *failure)
{
    (void)failure_describe(failure);
    if (runtime->unhandled)
        runtime->unhandled();
    else
        log_write(COVEY_LOG_ERROR, "%s", covey_error());
    /* The root lives on: a program that owns main may have other work, and decides when to end. */
    covey_status status = failure_describe(failure);
    (void)call_end((covey_token *)runtime->outcome, status == COVEY_KILLED ? COVEY_FAILED : status,
                   covey_error(), NULL);
}

static void failure_hear(covey_ctx *owner, const covey_failure *failure)
{
    if (owner->exiting && failure_is_of_stopping(failure->status, failure->mesh))
        return;
    if (owner->type->on_failure) {
        int64_t began = actor_enter(owner, "on_failure");
        covey_status verdict = owner->type->on_failure(owner, owner->state, failure);
        actor_leave(owner, began);
        if (verdict == COVEY_OK)
            return;
    }
    if (!failure->restart)
        actor_exit(owner, failure_describe(failure));
}

static void failure_run(actor_task *task, covey_ctx *owner)
{
    failure_task *news = (failure_task *)task;
    if (owner)
        failure_hear(owner, &news->failure);
    if (news->release)
        news->release(news->failure.mesh);
    free(news);
}

static const char *text_append(char **end, const char *text)
{
    char *start = *end;
    *end = stpcpy(start, text) + 1;
    return start;
}

/*
 * An owner without a hook will fail when it reads this failure. But its handler may be blocked on
 * the very actor that failed, and never read it. So report the owner's failure to its own owner
 * now.
 */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the family
static void failure_climb(covey_runtime *runtime, uint64_t id, const covey_failure *failure)
{
    covey_ctx *owner = actor_lock(runtime, id);
    if (!owner)
        return;
    bool climbs = !owner->type->on_failure && !(owner->gate & GATE_CLOSED) &&
                  !atomic_exchange(&owner->reported, true);
    covey_failure own = failure_of(owner, failure->status, NULL);
    uint64_t above = owner->owner ? actor_slot_id(owner->owner) : 0;
    lock_drop(&owner->lock);
    if (!climbs)
        return;
    kept_error cause = {0};
    kept_catch(&cause, failure_describe(failure));
    covey_future *life = mesh_actor_life(runtime, own.actor.actor);
    own.cause = kept_text(&cause);
    if (life)
        (void)call_end((covey_token *)life, own.status == COVEY_KILLED ? COVEY_FAILED : own.status,
                       own.cause, NULL);
    else
        failure_post(runtime, above, &own, NULL);
    covey_future_release(life);
    kept_clear(&cause);
}

// NOLINTNEXTLINE(misc-no-recursion)
void failure_post(covey_runtime *runtime, uint64_t owner, const covey_failure *failure,
                  void (*release)(covey_mesh *))
{
    const char *tail = failure->stderr_tail ? failure->stderr_tail : "";
    failure_task *news =
        malloc(sizeof *news + strlen(failure->name) + strlen(failure->cause) + strlen(tail) + 3);
    if (!news) {
        (void)failure_describe(failure);
        log_write(COVEY_LOG_ERROR, "no memory to tell its owner, which is killed: %s",
                  covey_error());
        (void)actor_halt(runtime, owner, true);
        if (release)
            release(failure->mesh);
        return;
    }
    *news = (failure_task){task_make(failure_run, ENVELOPE_URGENT), *failure, release};
    char *end = news->text;
    news->failure.size = sizeof news->failure;
    news->failure.name = text_append(&end, failure->name);
    news->failure.cause = text_append(&end, failure->cause);
    news->failure.stderr_tail = text_append(&end, tail);
    if (!failure->restart)
        failure_climb(runtime, owner, failure);
    mailbox_post(runtime, owner, &news->task);
}

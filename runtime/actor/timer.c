/* covey_timer(): a message to the actor itself, or only a future, after a delay. */
#include "actor/call.h"
#include "actor/dispatch.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"
#include "base/clock.h"

/*
 * A timer is in one place at a time: among the loop's timers, or in the mailbox. That place holds
 * one reference, and the watcher of its future holds the other.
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
} actor_timer;

static void actor_timer_release(actor_timer *self)
{
    if (atomic_fetch_sub(&self->references, 1) != 1)
        return;
    envelope_free(self->message);
    call_release(self->call);
    pool_free(self, sizeof *self);
}

static void actor_timer_disarm(actor_timer *self)
{
    if (loop_timer_stop(self->call->runtime->loop, &self->timer))
        actor_timer_release(self);
}

static void actor_timer_arm(actor_timer *self)
{
    atomic_fetch_add(&self->references, 1);
    loop_timer_start(self->call->runtime->loop, &self->timer, self->due);
    if (self->call->claimed) /* on_timer_end() may have run before the start above */
        actor_timer_disarm(self);
}

static void tick_run(actor_task *task, covey_ctx *actor)
{
    actor_timer *self = (actor_timer *)task;
    if (actor && !self->call->claimed) {
        actor_dispatch(actor, self->message);
        if (self->period) {
            covey_duration phase = (clock_now() - self->due) % self->period;
            self->due = clock_after(self->period - phase);
            actor_timer_arm(self);
        } else {
            (void)call_end(self->call, COVEY_OK, NULL, NULL);
        }
    }
    actor_timer_release(self);
}

static void on_tick_due(loop_timer *timer)
{
    actor_timer *self = CONTAINER_OF(timer, actor_timer, timer);
    if (self->message) {
        self->task = task_make(tick_run, 0);
        mailbox_post(self->call->runtime, self->actor, &self->task);
    } else {
        (void)call_end(self->call, COVEY_OK, NULL, NULL);
        actor_timer_release(self);
    }
}

static void on_timer_end(future_watcher *watcher, covey_future *future)
{
    (void)future;
    actor_timer *self = CONTAINER_OF(watcher, actor_timer, watcher);
    actor_timer_disarm(self);
    actor_timer_release(self);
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
    actor_timer *self = call ? pool_alloc(sizeof *self) : NULL;
    if (!self) {
        envelope_free(mail);
        return call_started(call, status == COVEY_OK ? fail_no_memory() : status);
    }
    *self = (actor_timer){.timer.fire = on_tick_due,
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
    actor_timer_arm(self);
    future_watch(&call->future, &self->watcher);
    return call_started(call, ended ? fail(COVEY_STOPPED, "the actor has ended") : COVEY_OK);
}

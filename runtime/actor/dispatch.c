#include "actor/dispatch.h"

#include "actor/call.h"
#include "actor/life.h"
#include "actor/mailbox.h"
#include "actor/request.h"
#include "actor/runtime.h"
#include "actor/work.h"
#include "base/clock.h"
#include "base/log.h"

#include <stdio.h>
#include <string.h>

/* A turn handles this many at most, so that a busy actor shares its worker. */
#define TURN_ENVELOPES 1024

/* Charge is given back to the gate in lots, because senders contend for that word. */
#define RELEASE_CHARGE 512

/* This many in the inbox show that the sender is streaming, so a pause (in ns) gathers more. */
#define STREAM_ENVELOPES 4
#define STREAM_PAUSE 4000

/* Whose turn this thread is running. Turns nest, as when a handler's spawn is abandoned. */
static _Thread_local covey_ctx *turn_of;

covey_ctx *actor_running(void)
{
    covey_ctx *actor = turn_of;
    return actor && atomic_load_explicit(&actor->running, memory_order_relaxed) ? actor : NULL;
}

bool actor_check_running(const covey_ctx *actor, const char *function)
{
    if (LIKELY(actor_running() == actor))
        return true;
    bool again = atomic_exchange(&actor->runtime->misused, true); /* it may be called in a loop */
    log_write(again ? COVEY_LOG_INFO : COVEY_LOG_ERROR,
              "%s() was called outside its actor's handler, and is refused", function);
    (void)fail(COVEY_INVALID,
               "%s() works only in the actor's own handler, on its thread: call it there, and "
               "hand on the result or covey_keep()'s token",
               function);
    return false;
}

inline int64_t actor_enter(covey_ctx *actor, const char *name)
{
    error_clear();
    atomic_store_explicit(&actor->since, clock_read(CLOCK_MONOTONIC_COARSE), memory_order_relaxed);
    atomic_store_explicit(&actor->running, name, memory_order_release);
    return UNLIKELY(runtime_tracer(actor->runtime)) ? clock_now() : 0;
}

inline void actor_leave(covey_ctx *actor, int64_t began)
{
    if (UNLIKELY(began) && actor->running != work_begun)
        runtime_tracer(actor->runtime)->handler(actor, actor->running, began);
    atomic_store_explicit(&actor->running, NULL, memory_order_relaxed);
}

void actor_explain_status(const covey_ctx *actor, const char *name, covey_status status)
{
    if (status != COVEY_OK && status != error_status)
        (void)fail(status, "%s's %s returned %d (%s) with no message; covey_fail() gives one",
                   actor->type->name, name, status, covey_status_name(status));
}

const covey_handler *handler_find(const covey_actor_type *type, const char *message_type)
{
    const covey_handler *handler = type->handlers, *catch_all = NULL;
    for (size_t i = 0; i < type->handler_count; i++, handler++) {
        if (handler->descriptor == &covey__raw__descriptor)
            catch_all = handler;
        else if (strcmp(handler->descriptor->name, message_type) == 0)
            return handler;
    }
    return catch_all;
}

bool handles_bounces(const covey_actor_type *type)
{
    const covey_handler *handler = type->handlers;
    for (size_t i = 0; i < type->handler_count; i++, handler++) {
        if (handler->descriptor == &covey__undelivered__descriptor ||
            handler->descriptor == &covey__raw__descriptor)
            return true;
    }
    return false;
}

static covey_ref envelope_sender(const covey_ctx *actor, const envelope *mail)
{
    if (mail->kind == ENVELOPE_ENCODED)
        return ((const encoded_envelope *)mail)->sender;
    return runtime_ref(actor->runtime, mail->sender);
}

covey_ref covey_sender(const covey_ctx *ctx)
{
    if (!actor_check_running(ctx, __func__) || !ctx->current)
        return (covey_ref){0};
    return envelope_sender(ctx, ctx->current);
}

/* Fails the call, or bounces the message. False if the sender may never learn of it. */
static bool envelope_refuse(covey_ctx *actor, envelope *mail, covey_status status,
                            const char *reason)
{
    if (mail->call) {
        call_settle(mail->call, status, reason);
        mail->call = NULL;
    } else if (!(mail->flags & (ENVELOPE_BOUNCE | ENVELOPE_INIT))) {
        message_view content = envelope_message_view(mail);
        return request_bounce(actor->runtime, envelope_sender(actor, mail), covey_self(actor),
                              COVEY_NOT_DELIVERED, reason, &content);
    }
    return true;
}

void envelope_return(covey_ctx *actor, envelope *mail, const char *reason)
{
    if (mail->kind == ENVELOPE_TASK) {
        actor_task *task = (actor_task *)mail;
        task->run(task, NULL);
        return;
    }
    envelope_refuse(actor, mail, COVEY_NOT_DELIVERED, reason);
    envelope_free(mail);
}

void actor_conclude(covey_ctx *actor, const char *name, covey_status status)
{
    actor_explain_status(actor, name, status);
    covey_token *call = actor->current->call;
    actor->current->call = NULL;
    if (!call) {
        actor_fail(actor, status);
        return;
    }
    if (status == COVEY_OK)
        status = fail(COVEY_NO_REPLY, "%s's handler %s returned without a reply", actor->type->name,
                      name);
    else if (status_is_of_kill(actor, status)) /* the caller has cancelled nothing */
        status = fail(COVEY_PEER_LOST, "%s was killed", actor->type->name);
    call_settle(call, status_once_handled(status), error_for(status));
}

/* After a handler that failed or left its call open. False if it declines the message. */
static __attribute__((noinline)) bool handler_conclude(covey_ctx *actor,
                                                       const covey_handler *handler,
                                                       const covey_token *call, covey_status status)
{
    const envelope *mail = actor->current;
    if (status == COVEY_NOT_IMPLEMENTED && handler->descriptor == &covey__raw__descriptor &&
        !(mail->flags & ENVELOPE_INIT) && !actor->exiting && mail->call == call)
        return false;
    actor_conclude(actor, handler->name, status);
    if (status != COVEY_OK && mail->flags & ENVELOPE_INIT)
        actor_exit(actor, COVEY_OK); /* a failed init leaves no usable state */
    return true;
}

/* Returns false if a handler for any message declines this one. */
static ALWAYS_INLINE bool handler_run(covey_ctx *actor, envelope *mail,
                                      const covey_handler *handler, const void *message)
{
    const covey_token *call = mail->call;
    actor->current = mail;
    int64_t began = actor_enter(actor, handler->name);
    covey_status status = handler->run(actor, actor->state, message);
    actor_leave(actor, began);
    bool taken =
        LIKELY(status == COVEY_OK && !mail->call) || handler_conclude(actor, handler, call, status);
    actor->current = NULL;
    return taken;
}

/* An actor warns once, so that a flood of mistakes is no flood of lines. */
static covey_log_level warning_level(covey_ctx *actor)
{
    covey_log_level level = actor->warned ? COVEY_LOG_INFO : COVEY_LOG_WARNING;
    actor->warned = true;
    return level;
}

/* A message that cannot be handled is a bug, so log it if its sender cannot be told. */
static void envelope_reject(covey_ctx *actor, envelope *mail, covey_status status)
{
    char reason[ERROR_MESSAGE_BYTES];
    (void)snprintf(reason, sizeof reason, "%s", error_for(status));
    if (!envelope_refuse(actor, mail, status, reason))
        log_write(warning_level(actor), "a send was refused: %s", reason);
}

static void bounce_log(covey_ctx *actor, const envelope *mail, arena *memory)
{
    const void *message;
    if (envelope_open(mail, &covey__undelivered__descriptor, memory, &message) != COVEY_OK)
        return;
    const Covey__Undelivered *bounce = message;
    log_write(warning_level(actor), "a %s from %s was %s: %s",
              bounce->message ? bounce->message->type : "message", actor->type->name,
              bounce->status == COVEY_NOT_DELIVERED ? "not delivered" : "perhaps lost",
              bounce->reason);
}

static __attribute__((noinline)) void dispatch_by_name(covey_ctx *actor, envelope *mail)
{
    const covey_actor_type *type = actor->type;
    const covey_handler *handler =
        mail->flags & ENVELOPE_INIT ? type->init : handler_find(type, envelope_type(mail));
    uint64_t space[256];
    arena memory = ARENA_ON(space);
    const void *message = NULL;
    covey_status status =
        handler ? envelope_open(mail, handler->descriptor, &memory, &message) : COVEY_OK;
    if (status == COVEY_OK && !(handler && handler_run(actor, mail, handler, message)))
        status = handler ? COVEY_NOT_IMPLEMENTED
                         : fail(COVEY_NOT_IMPLEMENTED, "%s has no handler for %s", type->name,
                                envelope_type(mail));

    if (status != COVEY_OK && mail->flags & ENVELOPE_BOUNCE)
        bounce_log(actor, mail, &memory);
    else if (status != COVEY_OK && mail->flags & ENVELOPE_INIT)
        actor_fail(actor, status);
    else if (status != COVEY_OK)
        envelope_reject(actor, mail, status);
    arena_clear(&memory);
}

ALWAYS_INLINE void actor_dispatch(covey_ctx *actor, envelope *mail)
{
    if (LIKELY(mail->kind == ENVELOPE_FLAT)) {
        const ProtobufCMessage *message = (const ProtobufCMessage *)(mail + 1);
        bool init = mail->flags & ENVELOPE_INIT;
        const covey_handler *handler = init ? actor->type->init : actor->type->handlers;
        for (size_t left = init ? 1 : actor->type->handler_count; left; left--) {
            if (handler->descriptor == message->descriptor) {
                (void)handler_run(actor, mail, handler, message);
                return;
            }
            handler++;
        }
    }
    dispatch_by_name(actor, mail);
}

covey_status actor_hold(covey_ctx *ctx)
{
    if (!ctx || actor_running() != ctx)
        return fail(COVEY_INVALID,
                    "only the actor's own handler can hold its mail; elsewhere, wait");
    if (ctx->holding)
        return fail(COVEY_INVALID, "the actor already holds its mail for a future; join the two");
    lock_take(&ctx->lock);
    ctx->holding = actor_extra_make(ctx) != NULL;
    lock_drop(&ctx->lock);
    if (ctx->holding)
        ctx->extra->holds = 1;
    return ctx->holding ? COVEY_OK : fail_no_memory();
}

void actor_release_hold(covey_ctx *actor)
{
    actor_extra *extra = actor->extra;
    if (extra && extra->holds && --extra->holds)
        return;
    actor->holding = false;
    if (!extra || !extra->held)
        return;
    extra->released_end = extra->held_end;
    *extra->held_end = actor->head;
    actor->head = extra->held;
    extra->held = NULL;
    extra->held_end = &extra->held;
}

/*
 * Mail that was held before has nothing urgent in it, so it goes back in one step. Otherwise an
 * actor that holds for every message would walk its whole queue each time.
 */
static void mail_hold(covey_ctx *actor, envelope *mail)
{
    actor_extra *extra = actor->extra;
    *extra->held_end = mail;
    extra->held_end = mail->flags & ENVELOPE_HELD ? extra->released_end : &mail->next;
    mail->flags |= ENVELOPE_HELD;
    actor->head = *extra->held_end;
    *extra->held_end = NULL;
}

/* Whatever is not a plain message for a running actor. Returns the charge that is now free. */
static __attribute__((noinline)) uint32_t handle_unusual(covey_ctx *actor, envelope *mail)
{
    uint32_t charge = mail->charge;
    bool urgent = mail->flags & ENVELOPE_URGENT;
    bool ending = actor->exiting || actor->killed;
    if (actor->phase == ACTOR_CLEANED || (!urgent && (ending || mail->flags & ENVELOPE_LATE))) {
        char reason[ERROR_MESSAGE_BYTES];
        actor_explain_end(actor, reason);
        envelope_return(actor, mail, reason);
    } else if (actor->holding && !urgent) {
        mail_hold(actor, mail);
        return 0;
    } else {
        actor_task *task = (actor_task *)mail;
        task->run(task, actor);
    }
    return charge;
}

static void stream_pause(void)
{
    for (int64_t until = clock_after(STREAM_PAUSE); clock_now() < until && !scheduler_has_work();)
        cpu_relax();
}

static ALWAYS_INLINE run_result turn_run(covey_ctx *actor)
{
    int64_t turn_began = 0;
    for (size_t handled = 0, taken = 0;;) {
        uint64_t charge = 0;
        bool turn_over = false;
        for (envelope *mail; (mail = actor->head) && charge < RELEASE_CHARGE && !turn_over;) {
            actor->head = mail->next;
            if (UNLIKELY(mail->kind == ENVELOPE_TASK || actor->holding || actor->exiting ||
                         atomic_load_explicit(&actor->killed, memory_order_relaxed))) {
                charge += handle_unusual(actor, mail);
            } else if (LIKELY(mail->kind == ENVELOPE_FLAT) ||
                       !actor_stash(actor, (encoded_envelope *)mail)) {
                charge += mail->charge;
                if (UNLIKELY(mail->call)) { /* a caller that has its reply must find room */
                    (void)mailbox_release(actor, charge);
                    charge = 0;
                }
                actor_dispatch(actor, mail);
                envelope_free(mail);
            }
            /* A turn also ends at a tick of the coarse clock, in case handlers are slow. */
            int64_t since = atomic_load_explicit(&actor->since, memory_order_relaxed);
            turn_began = handled++ ? turn_began : since;
            turn_over = handled >= TURN_ENVELOPES || since != turn_began;
        }
        uint64_t gate = mailbox_release(actor, charge);
        if (UNLIKELY(gate & GATE_CLOSED) && actor_wind_down(actor))
            return RUN_RETIRED;
        if (!actor->head) {
            if (UNLIKELY(taken >= STREAM_ENVELOPES) && !turn_over)
                stream_pause();
            if (inbox_try_idle(actor))
                return RUN_IDLE;
            actor->head = inbox_take(actor, &taken);
        }
        if (UNLIKELY(turn_over))
            return RUN_AGAIN;
    }
}

run_result actor_run(covey_ctx *actor)
{
    covey_ctx *outer = turn_of;
    turn_of = actor;
    run_result result = turn_run(actor);
    turn_of = outer;
    return result;
}

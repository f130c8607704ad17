#include "actor/request.h"

#include "actor/call.h"
#include "actor/life.h"
#include "actor/mailbox.h"
#include "actor/mesh_actor_table.h"
#include "actor/runtime.h"
#include "base/log.h"

#include <string.h>

covey_ref covey_self(const covey_ctx *ctx)
{
    return runtime_ref(ctx->runtime, ctx->id);
}

bool covey_ref_equal(covey_ref first, covey_ref second)
{
    return first.process == second.process && first.actor == second.actor;
}

void covey_ref_to_message(covey_ref ref, Covey__Ref *message)
{
    covey__ref__init(message);
    message->process = ref.process;
    message->actor = ref.actor;
    memcpy(&message->host_high, ref.host, 8);
    memcpy(&message->host_low, ref.host + 8, 8);
    message->port = ref.port;
}

covey_ref covey_ref_from_message(const Covey__Ref *message)
{
    if (!message)
        return (covey_ref){0};
    covey_ref ref = {.process = message->process, .actor = message->actor, .port = message->port};
    memcpy(ref.host, &message->host_high, 8);
    memcpy(ref.host + 8, &message->host_low, 8);
    return ref;
}

static __attribute__((noinline)) covey_status refusal(covey_runtime *runtime, uint64_t actor,
                                                      push_result result)
{
    if (result == REFUSED_FULL)
        return fail(COVEY_FULL, "the receiver's mailbox is full: wait for covey_room()");
    covey_future *life = mesh_actor_life(runtime, actor);
    bool failed = life && future_status(life) != COVEY_PENDING && future_status(life) != COVEY_OK;
    covey_status status = fail(COVEY_NOT_DELIVERED, "the actor has ended%s%s", failed ? ": " : "",
                               failed ? future_message(life) : "");
    covey_future_release(life);
    return status;
}

static covey_status message_deliver(covey_runtime *runtime, request *req, uint64_t id)
{
    bool bounce = req->operation == OPERATION_BOUNCE;
    if (bounce && req->call)
        return fail(COVEY_INVALID, "a bounce cannot be a call");
    admission how = bounce ? ADMIT_BOUNCE : req->arrived ? ADMIT_ARRIVED : ADMIT_WITHIN_LIMIT;
    const ProtobufCMessage *message = req->content.message;
    envelope *mail = message_is_flat(message) && req->from.process == runtime->self.process
                         ? envelope_flat(message, req->from.actor)
                         : envelope_encoded(&req->content, &req->from);
    if (!mail)
        return fail_no_memory();
    mail->flags = bounce ? ENVELOPE_BOUNCE : 0;
    mail->call = req->call ? call_retain(req->call) : NULL;
    push_result result = mailbox_push(slot_of(&runtime->slots, id), id, mail, how);
    req->filled = result == PUSHED_OVER_LIMIT;
    if (result == PUSHED || result == PUSHED_OVER_LIMIT)
        return COVEY_OK;
    call_release(mail->call);
    envelope_free(mail);
    return refusal(runtime, req->to.actor, result);
}

/* Monitor, stop and kill. */
static covey_status end_await(covey_runtime *runtime, const request *req, uint64_t id)
{
    bool kill = req->operation == OPERATION_KILL, halts = req->operation != OPERATION_MONITOR;
    covey_ctx *actor = actor_lock(runtime, id);
    if (actor) {
        if (req->call)
            call_park(actor, &actor->parked, req->call, kill ? PARKED_KILLER : PARKED_MONITOR);
        lock_drop(&actor->lock);
        if (halts)
            (void)actor_halt(runtime, id, kill);
        return COVEY_OK;
    }
    covey_future *life = mesh_actor_life(runtime, req->to.actor);
    if (!halts && !life)
        return refusal(runtime, req->to.actor, REFUSED_GONE);
    if (req->call && halts)
        (void)call_end(req->call, COVEY_OK, NULL, NULL);
    else if (req->call)
        covey_token_forward(call_retain(req->call), covey_future_retain(life));
    covey_future_release(life);
    return COVEY_OK;
}

covey_status request_deliver(covey_runtime *runtime, request *req)
{
    if (req->operation > OPERATION_SYNC) {
        service_fn *service =
            req->operation < OPERATION_TOTAL && (req->call || req->operation == OPERATION_TERMINATE)
                ? runtime->services[req->operation]
                : NULL;
        return service ? service(runtime, req)
                       : fail(COVEY_NOT_IMPLEMENTED, "this process does not serve operation %u",
                              req->operation);
    }
    uint64_t id = req->to.actor ? req->to.actor : runtime->self.actor;
    if (id & MESH_ACTOR_BIT)
        COVEY_TRY(mesh_actor_resolve(runtime, id, &id));
    switch (req->operation) {
    case OPERATION_MESSAGE:
    case OPERATION_BOUNCE:
        return message_deliver(runtime, req, id);
    case OPERATION_ROOM:
        return req->call ? mailbox_await_room(runtime, id, req->call) : COVEY_OK;
    case OPERATION_SYNC:
        if (req->call)
            (void)call_end(req->call, COVEY_OK, NULL, NULL);
        return COVEY_OK;
    default:
        return end_await(runtime, req, id);
    }
}

covey_status request_route(covey_runtime *runtime, request *req)
{
    if (req->to.process == runtime->self.process)
        return request_deliver(runtime, req);
    if (!req->to.process)
        return fail(COVEY_INVALID, "the reference names nothing");
    if (!runtime->remote)
        return fail(COVEY_NOT_DELIVERED, "the actor is in another runtime, and this one has not "
                                         "joined a job: call covey_runtime_join()");
    return runtime->remote(runtime, req);
}

bool request_bounce(covey_runtime *runtime, covey_ref sender, covey_ref to, covey_status status,
                    const char *reason, const message_view *content)
{
    Covey__Ref target;
    covey_ref_to_message(to, &target);
    Covey__Raw raw = COVEY__RAW__INIT;
    Covey__Undelivered bounce = COVEY__UNDELIVERED__INIT;
    bounce.to = &target;
    bounce.status = status;
    bounce.reason = (char *)reason;
    message_view encoded = {0};
    if (content && content->type && message_view_share(content, &encoded) == COVEY_OK) {
        raw.type = (char *)encoded.type;
        raw.data = (ProtobufCBinaryData){encoded.length, (uint8_t *)encoded.data};
        bounce.message = &raw;
    }
    request req = {.operation = OPERATION_BOUNCE,
                   .to = sender,
                   .from = to,
                   .content = message_view_wrap(&bounce.base)};
    covey_status routed = sender.process ? request_route(runtime, &req) : COVEY_NOT_DELIVERED;
    if (routed == COVEY_FULL ||
        routed == COVEY_NO_MEMORY) /* only the first is a warning, since these come in floods */
        log_write(atomic_exchange(&runtime->lost_bounce, true) ? COVEY_LOG_INFO : COVEY_LOG_WARNING,
                  "a %s was not delivered (%s), and its sender cannot be told: %s",
                  bounce.message ? raw.type : "message", reason, covey_status_name(routed));
    blob_release(encoded.shared);
    return routed == COVEY_OK && sender.process == runtime->self.process;
}

static __attribute__((noinline)) covey_status send_any(covey_ctx *ctx, const covey_ref *to,
                                                       const ProtobufCMessage *message)
{
    request req = {.operation = OPERATION_MESSAGE,
                   .to = *to,
                   .from = covey_self(ctx),
                   .sender_type = ctx->type};
    COVEY_TRY(message_view_of(message, ctx->runtime->message_bytes, &req.content));
    return request_route(ctx->runtime, &req);
}

static __attribute__((noinline)) covey_status send_queued(covey_runtime *runtime, covey_ctx *actor,
                                                          uint64_t id, envelope *mail)
{
    push_result result = mailbox_push(actor, id, mail, ADMIT_WITHIN_LIMIT);
    if (LIKELY(result == PUSHED || result == PUSHED_OVER_LIMIT))
        return COVEY_OK;
    envelope_free(mail);
    return refusal(runtime, id, result);
}

covey_status covey_send(covey_ctx *ctx, covey_ref to, const ProtobufCMessage *message)
{
    covey_runtime *runtime = ctx->runtime;
    if (UNLIKELY(to.process != runtime->self.process || (int64_t)to.actor <= 0 ||
                 !message_is_flat(message)))
        return send_any(ctx, &to, message);
    envelope *mail = envelope_flat(message, ctx->id);
    if (UNLIKELY(!mail))
        return fail_no_memory();
    covey_ctx *actor = slot_of(&runtime->slots, to.actor);
    return mailbox_hand_over(actor, to.actor, mail) ? COVEY_OK
                                                    : send_queued(runtime, actor, to.actor, mail);
}

covey_future *request_call(covey_ctx *ctx, covey_ref to, operation what,
                           const ProtobufCMessage *message, covey_duration timeout)
{
    request req = {.operation = what, .to = to, .from = covey_self(ctx)};
    covey_status status = COVEY_OK;
    if (message || what == OPERATION_MESSAGE)
        status = message_view_of(message, ctx->runtime->message_bytes, &req.content);
    if (status == COVEY_OK && what == OPERATION_MESSAGE)
        status = call_open(ctx, &to, req.content.type, timeout, &req.call);
    else if (status == COVEY_OK && (req.call = call_create(ctx->runtime, timeout)))
        req.call->caller = ctx->id;
    if (req.call)
        req.call->future.uninterruptible = operation_halts(what);
    return call_started(req.call, req.call ? request_route(ctx->runtime, &req) : status);
}

covey_future *covey_call(covey_ctx *ctx, covey_ref to, const ProtobufCMessage *message,
                         covey_duration timeout)
{
    return request_call(ctx, to, OPERATION_MESSAGE, message, timeout);
}

covey_future *covey_room(covey_ctx *ctx, covey_ref to)
{
    return request_call(ctx, to, OPERATION_ROOM, NULL, COVEY_FOREVER);
}

covey_future *covey_monitor(covey_ctx *ctx, covey_ref actor)
{
    return request_call(ctx, actor, OPERATION_MONITOR, NULL, COVEY_FOREVER);
}

covey_future *covey_stop(covey_ctx *ctx, covey_ref actor)
{
    return request_call(ctx, actor, OPERATION_STOP, NULL, COVEY_FOREVER);
}

covey_future *covey_kill(covey_ctx *ctx, covey_ref actor)
{
    return request_call(ctx, actor, OPERATION_KILL, NULL, COVEY_FOREVER);
}

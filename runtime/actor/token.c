/* Answering calls: at once, later, or with another future's outcome. */
#include "actor/call.h"
#include "actor/dispatch.h"

covey_status covey_token_reply(covey_token *token, const ProtobufCMessage *message)
{
    if (!token)
        return COVEY_OK;
    envelope *reply = NULL;
    covey_status status = message ? envelope_make(token->runtime, message, 0, &reply) : COVEY_OK;
    if (!call_end(token, status, status == COVEY_OK ? NULL : covey_error(), reply))
        envelope_free(reply);
    call_release(token);
    return status;
}

covey_status covey_reply(covey_ctx *ctx, const ProtobufCMessage *message)
{
    if (actor_running() != ctx || !ctx->current)
        return fail(COVEY_INVALID, "covey_reply() answers only from the call's own handler; to "
                                   "answer later, use covey_continue() or covey_keep() there");
    covey_token *call = ctx->current->call;
    if (!call)
        return COVEY_OK;
    envelope *reply = NULL;
    if (message) /* on failure the call stays open, for the error that the handler returns */
        COVEY_TRY(envelope_make(ctx->runtime, message, 0, &reply));
    ctx->current->call = NULL;
    if (!call_end(call, COVEY_OK, NULL, reply))
        envelope_free(reply);
    call_release(call);
    return COVEY_OK;
}

covey_token *covey_keep(covey_ctx *ctx)
{
    if (!actor_check_running(ctx, __func__))
        return NULL;
    covey_token *call = ctx->current ? ctx->current->call : NULL;
    if (!call)
        return NULL;
    ctx->current->call = NULL;
    lock_take(&ctx->lock);
    call_park(ctx, &ctx->parked, call, PARKED_KEPT);
    lock_drop(&ctx->lock);
    return call;
}

void covey_token_fail(covey_token *token, covey_status status)
{
    if (token)
        call_settle(token, status_once_handled(status_never_ok(status)),
                    error_for(status_never_ok(status)));
}

void covey_token_drop(covey_token *token)
{
    if (token)
        call_settle(token, COVEY_NO_REPLY, "the handler dropped its reply token");
}

bool covey_token_cancelled(const covey_token *token)
{
    return token && token->claimed;
}

bool covey_cancelled(const covey_ctx *ctx)
{
    if (!actor_check_running(ctx, __func__))
        return false;
    return ctx->killed || (ctx->current && covey_token_cancelled(ctx->current->call));
}

/* Links a kept call to a future. When either ends, it ends the other; the second frees this. */
typedef struct {
    future_watcher of_source, of_call;
    covey_future *source;
    covey_token *call;
    _Atomic int watching;
} forwarding;

static void forwarding_leave(forwarding *link)
{
    if (atomic_fetch_sub(&link->watching, 1) != 1)
        return;
    covey_future_release(link->source);
    call_release(link->call);
    pool_free(link, sizeof *link);
}

static void on_source_end(future_watcher *watcher, covey_future *source)
{
    forwarding *link = CONTAINER_OF(watcher, forwarding, of_source);
    reply_slot *reply = NULL;
    covey_status status = future_status(source);
    if (status == COVEY_OK && source->kind->reply)
        (void)source->kind->reply(source, 0, &reply);
    message_view content = envelope_message_view(reply ? reply->mail : NULL);
    if (status == COVEY_OK)
        call_answer(link->call, &content);
    else
        (void)call_end(link->call, status_once_handled(status), future_message(source), NULL);
    forwarding_leave(link);
}

static void on_call_end(future_watcher *watcher, covey_future *call)
{
    (void)call;
    forwarding *link = CONTAINER_OF(watcher, forwarding, of_call);
    covey_future_cancel(link->source);
    forwarding_leave(link);
}

void covey_token_forward(covey_token *token, covey_future *future)
{
    forwarding *link = token && future ? pool_alloc(sizeof *link) : NULL;
    if (!link) {
        if (token)
            covey_token_fail(token, future ? fail_no_memory()
                                           : fail(COVEY_INVALID, "forwarded to a NULL future"));
        covey_future_release(future);
        return;
    }
    call_leave_actor(token); /* the answer no longer depends on the actor that kept it */
    *link = (forwarding){{.fire = on_source_end}, {.fire = on_call_end}, future, token, 2};
    future_watch(&token->future, &link->of_call);
    future_watch(future, &link->of_source);
}

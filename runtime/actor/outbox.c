/*
 * A message that cannot be sent at once joins its sender's outbox. There it waits for the earlier
 * ones that may have the same receiver, and then for room. Only the loop sends from the outbox and
 * removes from it, and a message stays listed while it is being sent, so none overtakes another.
 */
#include "actor/outbox.h"

#include "actor/call.h"
#include "actor/life.h"
#include "actor/runtime.h"

#include <string.h>

typedef struct actor_outbox {
    owned_resource owned_resource;
    _Atomic size_t references; /* the actor's, each message's, each room's, and `review`'s */
    covey_runtime *runtime;
    loop_task review;
    _Atomic bool review_posted, closed;
    small_lock lock;
    list_node messages; /* oldest first; under the lock, as is the next */
    bool reviewing;
} actor_outbox;

typedef struct {
    covey_future future;
    list_node node;
    actor_outbox *outbox;
    outbox_target to;
    request req;
    covey_future *room; /* while it waits for that; the loop's */
    _Atomic bool cancelled;
    char type[];
} waiting_message;

static void outbox_release(actor_outbox *outbox)
{
    if (atomic_fetch_sub(&outbox->references, 1) != 1)
        return;
    runtime_release(outbox->runtime);
    free(outbox);
}

static void review_post(actor_outbox *outbox)
{
    if (atomic_exchange(&outbox->review_posted, true))
        return;
    outbox->references++;
    loop_post(outbox->runtime->loop, &outbox->review);
}

static void target_release(const outbox_target *to)
{
    if (to->way->release)
        to->way->release(to);
}

/* All ranks of a mesh, and all lives of a rank, have one key: see mesh_actor_table.h. */
static uint64_t receiver_key(const covey_ref *ref)
{
    return ref->actor & MESH_ACTOR_BIT ? ref->actor & -MESH_ACTOR_INCARNATIONS : ref->actor;
}

/* Whether a message ahead of `place` in the list may have a receiver in common with `to`. */
static bool has_one_ahead(const actor_outbox *outbox, const list_node *place,
                          const outbox_target *to)
{
    for (list_node *node = place->previous; node != &outbox->messages; node = node->previous) {
        const outbox_target *other = &CONTAINER_OF(node, waiting_message, node)->to;
        if (receiver_key(&other->ref) == receiver_key(&to->ref) &&
            (other->mesh || to->mesh || other->ref.process == to->ref.process))
            return true;
    }
    return false;
}

/* ---- On the loop ---- */

static void on_room(void *outbox)
{
    review_post(outbox);
    outbox_release(outbox);
}

/* For a message that has none ahead. COVEY_PENDING if it must wait for room. */
static covey_status message_try(waiting_message *message)
{
    actor_outbox *outbox = message->outbox;
    const outbox_target *to = &message->to;
    if (message->room) {
        if (future_status(message->room) == COVEY_PENDING)
            return COVEY_PENDING;
        covey_status waited = covey_finish(message->room);
        message->room = NULL;
        if (waited != COVEY_OK) /* the receiver may be lost, but this message never left */
            return fail(waited == COVEY_PEER_LOST ? COVEY_NOT_DELIVERED : waited, "%s",
                        covey_error());
    }
    request req = message->req;
    covey_status status = to->way->send(outbox->runtime, to, &req);
    if (status != COVEY_FULL)
        return status;
    message->room = to->way->room(outbox->runtime->root, to);
    outbox->references++;
    status = covey_future_watch(message->room, on_room, outbox);
    if (status != COVEY_OK)
        outbox->references--; /* not the last: the message holds one */
    return status == COVEY_OK ? COVEY_PENDING : status;
}

/* With `status` and this thread's message. */
static void message_end(waiting_message *message, covey_status status)
{
    covey_future *room = message->room;
    blob_release(message->req.content.shared);
    target_release(&message->to);
    future_settle(&message->future, status);
    covey_future_cancel(room);
    covey_future_release(room);
}

static void on_review(loop_task *task)
{
    actor_outbox *outbox = CONTAINER_OF(task, actor_outbox, review);
    outbox->review_posted = false;
    lock_take(&outbox->lock);
    outbox->reviewing = true;
    /* What is added meanwhile posts another review, so a fast sender cannot keep the loop here. */
    list_node *last = outbox->messages.previous, *node = outbox->messages.next;
    for (bool more = !list_empty(&outbox->messages); more;) {
        waiting_message *message = CONTAINER_OF(node, waiting_message, node);
        bool first = !has_one_ahead(outbox, node, &message->to);
        more = node != last;
        node = node->next;
        lock_drop(&outbox->lock);
        covey_status status = COVEY_PENDING;
        if (message->cancelled)
            status = fail(COVEY_CANCELLED, "the send was cancelled before there was room");
        else if (outbox->closed)
            status = fail(COVEY_STOPPED, "the sender ended before there was room");
        else if (first)
            status = message_try(message);
        if (status != COVEY_PENDING) {
            lock_take(&outbox->lock);
            list_remove(&message->node);
            lock_drop(&outbox->lock);
            message_end(message, status);
        }
        lock_take(&outbox->lock);
    }
    outbox->reviewing = false;
    lock_drop(&outbox->lock);
    outbox_release(outbox);
}

/* ---- On any thread ---- */

static void on_sender_end(owned_resource *item)
{
    actor_outbox *outbox = CONTAINER_OF(item, actor_outbox, owned_resource);
    item->owner->extra->outbox = NULL;
    outbox->closed = true;
    review_post(outbox);
    outbox_release(outbox);
}

static actor_outbox *outbox_find(covey_ctx *ctx)
{
    actor_extra *extra = ctx->extra;
    return extra ? extra->outbox : NULL;
}

/* Lent until the actor's cleanup has run. */
static covey_status outbox_of(covey_ctx *ctx, actor_outbox **found)
{
    if ((*found = outbox_find(ctx)))
        return COVEY_OK;
    actor_outbox *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (actor_outbox){.owned_resource.release = on_sender_end,
                           .references = 1,
                           .runtime = runtime_retain(ctx->runtime),
                           .review.run = on_review};
    list_init(&made->messages);
    covey_status status = actor_own(ctx->runtime, actor_slot_id(ctx), &made->owned_resource);
    if (status != COVEY_OK) {
        outbox_release(made);
        return status;
    }
    if (atomic_compare_exchange_strong(&ctx->extra->outbox, found, made))
        *found = made;
    else if (actor_disown(&made->owned_resource)) /* another thread made one first */
        outbox_release(made);
    return COVEY_OK;
}

static void message_destroy(covey_future *future)
{
    waiting_message *message = (waiting_message *)future;
    outbox_release(message->outbox);
    free(message);
}

static void message_cancel(covey_future *future)
{
    waiting_message *message = (waiting_message *)future;
    message->cancelled = true;
    review_post(message->outbox);
}

/* Copies the request's message. On success it takes over the target. */
static covey_status message_add(covey_ctx *ctx, const outbox_target *to, const request *req,
                                covey_future **future)
{
    static const future_kind kind = {.destroy = message_destroy, .cancel = message_cancel};
    actor_outbox *outbox;
    COVEY_TRY(outbox_of(ctx, &outbox));
    size_t type_bytes = strlen(req->content.type) + 1;
    waiting_message *message = malloc(sizeof *message + type_bytes);
    if (!message)
        return fail_no_memory();
    *message = (waiting_message){.outbox = outbox, .to = *to, .req = *req};
    if (message_view_share(&req->content, &message->req.content) != COVEY_OK) {
        free(message);
        return fail_no_memory();
    }
    message->req.content.type = memcpy(message->type, req->content.type, type_bytes);
    future_init(&message->future, &kind, ctx->runtime->loop);
    outbox->references++;
    *future = &message->future;
    lock_take(&outbox->lock);
    list_append(&outbox->messages, &message->node);
    /* Otherwise the review that removes the one ahead is yet to begin, and will find this too. */
    bool needs_review = outbox->reviewing || !has_one_ahead(outbox, &message->node, to);
    lock_drop(&outbox->lock);
    if (needs_review)
        review_post(outbox);
    return COVEY_OK;
}

static bool must_queue(covey_ctx *ctx, const outbox_target *to)
{
    actor_outbox *outbox = outbox_find(ctx);
    if (!outbox)
        return false;
    lock_take(&outbox->lock);
    bool behind = has_one_ahead(outbox, &outbox->messages, to);
    lock_drop(&outbox->lock);
    return behind;
}

covey_future *outbox_send(covey_ctx *ctx, const outbox_target *to, const ProtobufCMessage *message)
{
    request req = {.from = covey_self(ctx), .sender_type = ctx->type};
    covey_future *waiting = NULL;
    covey_status status = message_view_of(message, ctx->runtime->message_bytes, &req.content);
    if (status == COVEY_OK)
        status = must_queue(ctx, to) ? COVEY_FULL : to->way->send(ctx->runtime, to, &req);
    if (status == COVEY_FULL)
        status = message_add(ctx, to, &req, &waiting);
    if (waiting)
        return waiting;
    target_release(to);
    return future_ended(status);
}

static covey_status direct_send(covey_runtime *runtime, const outbox_target *to, request *req)
{
    req->operation = OPERATION_MESSAGE;
    req->to = to->ref;
    return request_route(runtime, req);
}

static covey_future *direct_room(covey_ctx *ctx, const outbox_target *to)
{
    return covey_room(ctx, to->ref);
}

covey_future *covey_send_when_room(covey_ctx *ctx, covey_ref to, const ProtobufCMessage *message)
{
    static const outbox_way direct = {.send = direct_send, .room = direct_room};
    return outbox_send(ctx, &(outbox_target){.way = &direct, .ref = to}, message);
}

/* Delivers the transport's notifications to actors, as covey.Written messages. */
#include "actor/call.h"
#include "actor/dispatch.h"
#include "actor/life.h"
#include "actor/runtime.h"

#include <covey/job.h>
#include <covey/transport.h>

typedef struct {
    owned_resource owned_resource;
    future_watcher room;
    _Atomic int references;
    covey_runtime *runtime;
    covey_ref actor;
    small_lock lock;
    covey_subscription *subscription; /* NULL once it has ended */
} write_receiver;

static void receiver_release(write_receiver *receiver)
{
    if (atomic_fetch_sub(&receiver->references, 1) == 1)
        free(receiver);
}

static void on_room(future_watcher *watcher, covey_future *room)
{
    write_receiver *receiver = CONTAINER_OF(watcher, write_receiver, room);
    lock_take(&receiver->lock);
    if (receiver->subscription)
        covey_subscription_resume(receiver->subscription);
    lock_drop(&receiver->lock);
    covey_future_release(room);
    receiver_release(receiver);
}

static covey_status on_notified(void *arg, const covey_notification *notification)
{
    write_receiver *receiver = arg;
    Covey__Written written = COVEY__WRITTEN__INIT;
    written.tag = notification->tag;
    written.sender = notification->sender;
    written.payload = (ProtobufCBinaryData){notification->length, (uint8_t *)notification->payload};
    covey_ctx *root = receiver->runtime->root;
    covey_status status = covey_send(root, receiver->actor, &written.base);
    if (status != COVEY_FULL && status != COVEY_NO_MEMORY)
        return COVEY_OK;
    receiver->references++;
    future_watch(covey_room(root, receiver->actor), &receiver->room);
    return COVEY_FULL;
}

static void on_actor_end(owned_resource *item)
{
    write_receiver *receiver = (write_receiver *)item;
    lock_take(&receiver->lock);
    covey_subscription *subscription = receiver->subscription;
    receiver->subscription = NULL;
    lock_drop(&receiver->lock);
    covey_unsubscribe(subscription);
    receiver_release(receiver);
}

covey_status covey_receive_writes(covey_ctx *ctx, uint64_t tag)
{
    covey_transport *transport;
    if (!handler_find(ctx->type, covey__written__descriptor.name))
        return fail(COVEY_NOT_IMPLEMENTED, "%s has no handler for covey.Written", ctx->type->name);
    COVEY_TRY(covey_transport_of(ctx, &transport));
    write_receiver *receiver = malloc(sizeof *receiver);
    if (!receiver)
        return fail_no_memory();
    *receiver = (write_receiver){.owned_resource.release = on_actor_end,
                                 .room.fire = on_room,
                                 .references = 1,
                                 .runtime = ctx->runtime,
                                 .actor = covey_self(ctx)};
    covey_status status =
        covey_subscribe(transport, tag, on_notified, receiver, &receiver->subscription);
    if (status == COVEY_OK)
        status = actor_own(ctx->runtime, actor_slot_id(ctx), &receiver->owned_resource);
    if (status != COVEY_OK)
        on_actor_end(&receiver->owned_resource);
    return status;
}

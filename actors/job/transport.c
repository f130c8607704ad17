#include "actors/job/transport.h"

#include "actor/dispatch.h"
#include "actor/executor.h"
#include "actor/life.h"
#include "actors/inspect/inspect.h"
#include "base/future.h"
#include "base/log.h"
#include "rdma/engine/owner.h"
#include "rdma/peer/bind.h"

#include <covey/job.h>

typedef struct {
    owned_resource owned_resource;
    future_watcher watcher;
    resource_owner *owner;
} actor_resources;

static void on_dropped(future_watcher *watcher, covey_future *dropped)
{
    actor_resources *held = CONTAINER_OF(watcher, actor_resources, watcher);
    covey_ctx *actor = held->owned_resource.owner;
    if (future_status(dropped) != COVEY_OK)
        log_write(COVEY_LOG_WARNING, "%s has ended, but not all of its buffers are dropped yet: %s",
                  actor->type->name, future_message(dropped));
    covey_future_release(dropped);
    free(held);
    actor_resume_end(actor);
}

/*
 * A failed actor's replacement starts once it has gone. Delay that until its buffers are dropped,
 * so that no old handle still works beside the new ones.
 */
static void on_actor_end(owned_resource *item)
{
    actor_resources *held = CONTAINER_OF(item, actor_resources, owned_resource);
    if (item->owner->status == COVEY_OK) {
        owner_stop(held->owner);
        free(held);
        return;
    }
    actor_delay_end(item->owner);
    future_watch(owner_fail(held->owner), &held->watcher);
}

static covey_status resources_create(covey_ctx *actor, resource_owner **owner)
{
    actor_resources *held = malloc(sizeof *held);
    if (!held)
        return fail_no_memory();
    *held = (actor_resources){.owned_resource.release = on_actor_end, .watcher.fire = on_dropped};
    covey_status status = owner_create(actor->runtime->transport.instance, &held->owner);
    if (status == COVEY_OK)
        status = actor_own(actor->runtime, actor_slot_id(actor), &held->owned_resource);
    if (status == COVEY_OK) {
        *owner = held->owner;
        return COVEY_OK;
    }
    if (held->owner)
        owner_stop(held->owner);
    free(held);
    return status;
}

/* The root stands for the whole process, whose buffers end with the transport. */
static covey_status owner_find(void *runtime, bool create, resource_owner **owner)
{
    covey_ctx *actor = actor_acting();
    if (!actor || actor->runtime != runtime || actor == actor->runtime->root)
        return COVEY_OK;
    lock_take(&actor->lock);
    owned_resource *item = actor_owned_resource(actor, on_actor_end);
    lock_drop(&actor->lock);
    if (item)
        *owner = CONTAINER_OF(item, actor_resources, owned_resource)->owner;
    return item || !create ? COVEY_OK : resources_create(actor, owner);
}

static covey_status job_transport_make(covey_runtime *runtime, covey_transport **made)
{
    local_job *job;
    COVEY_TRY(job_of(runtime, &job));
    char bind[ADDRESS_TEXT_BYTES], advertise[ADDRESS_TEXT_BYTES];
    net_address any_port = job->bind, host = job->net->address;
    any_port.port = host.port = 0;
    COVEY_TRY(covey_transport_create(
        COVEY_OPTIONS(covey_transport_options, .bind = address_format(&any_port, bind),
                      .advertise = address_format(&host, advertise),
                      .secret = job->net->secret.bytes, .ptracer = job->agent_pid),
        made));
    transport_guard_secret(*made);
    transport_track_owners(*made, owner_find, runtime);
    recorder_watch_transport(job->inspector->recorder, *made);
    job->inspector->transport = *made;
    return COVEY_OK;
}

/* The defaults are loopback and a random secret. No job will close it, so the runtime must. */
static covey_status local_transport_make(covey_runtime *runtime, covey_transport **made)
{
    COVEY_TRY(covey_transport_create(NULL, made));
    transport_track_owners(*made, owner_find, runtime);
    runtime->leave = runtime_transport_close;
    return COVEY_OK;
}

covey_status covey_transport_of(covey_ctx *ctx, covey_transport **transport)
{
    covey_runtime *runtime = ctx->runtime;
    covey_transport **instance = &runtime->transport.instance;
    covey_status status = COVEY_OK;
    pthread_mutex_lock(&runtime->transport.lock);
    if (runtime->transport.closed)
        status = fail(COVEY_STOPPED, "the runtime is ending");
    else if (!*instance)
        status = runtime->job ? job_transport_make(runtime, instance)
                              : local_transport_make(runtime, instance);
    if (status == COVEY_OK)
        *transport = *instance;
    pthread_mutex_unlock(&runtime->transport.lock);
    return status;
}

void runtime_transport_close(covey_runtime *runtime)
{
    pthread_mutex_lock(&runtime->transport.lock);
    covey_transport *instance = runtime->transport.instance;
    runtime->transport.instance = NULL;
    runtime->transport.closed = true;
    pthread_mutex_unlock(&runtime->transport.lock);
    if (instance)
        transport_forget_owners(instance);
    covey_transport_destroy(instance);
}

/* ---- Notifications, delivered to actors as covey.Written messages ---- */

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

static void on_receiver_end(owned_resource *item)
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
    *receiver = (write_receiver){.owned_resource.release = on_receiver_end,
                                 .room.fire = on_room,
                                 .references = 1,
                                 .runtime = ctx->runtime,
                                 .actor = covey_self(ctx)};
    covey_status status =
        covey_subscribe(transport, tag, on_notified, receiver, &receiver->subscription);
    if (status == COVEY_OK)
        status = actor_own(ctx->runtime, actor_slot_id(ctx), &receiver->owned_resource);
    if (status != COVEY_OK)
        on_receiver_end(&receiver->owned_resource);
    return status;
}

/* Gives a tag's notifications to a function, on the transport's thread for callbacks. */
#include "base/log.h"
#include "rdma/engine/owner.h"
#include "rdma/transfer/tags.h"

#include <inttypes.h>
#include <stdlib.h>

struct covey_subscription {
    resource owned;   /* references: the queue's, a due delivery's, and one after a failure */
    tag_queue *queue; /* valid until `stopped`, and while `due` */
    covey_notified_fn *notified;
    void *arg;
    work_item delivery;
    bool due, paused, calling, stopped;
    pthread_t caller;
};

/* The notification is off the queue during the call, so that no wait takes it too. */
static void deliver_one(covey_subscription *subscription, tag_queue *queue)
{
    covey_transport *transport = queue->transport;
    note *first = CONTAINER_OF(queue->notes.next, note, node);
    note_remove(first);
    /* Paused beforehand, so that a resume during the call is not lost. */
    subscription->calling = subscription->paused = true;
    subscription->caller = pthread_self();
    transport_unlock(transport);
    thread_must_not_block = true;
    error_clear();
    covey_status status = subscription->notified(subscription->arg, &first->content);
    if (status != COVEY_OK && status != COVEY_FULL)
        log_write(COVEY_LOG_ERROR, "the subscriber of tag %" PRIu64 " failed: %s",
                  first->content.tag, error_for(status));
    transport_lock(transport);
    subscription->calling = false;
    pthread_cond_broadcast(&transport->changed);
    if (status == COVEY_FULL) {
        note_put_back(queue, first, first->kind);
        (void)waits_offer(first);
        return;
    }
    subscription->paused = false;
    note_return_credit(first);
    free(first);
}

static void deliver_on_callbacks(work_item *work)
{
    covey_subscription *subscription = CONTAINER_OF(work, covey_subscription, delivery);
    tag_queue *queue = subscription->queue;
    covey_transport *transport = queue->transport;
    transport_lock(transport);
    if (!subscription->stopped && !list_empty(&queue->notes))
        deliver_one(subscription, queue);
    subscription->due = false;
    queue->deliveries--;
    step_schedule(transport, &queue->step);
    transport_unlock(transport);
    resource_release(&subscription->owned);
}

void subscription_wake(covey_subscription *subscription)
{
    covey_transport *transport = subscription->queue->transport;
    if (subscription->due || subscription->paused || transport->closing)
        return;
    subscription->due = true;
    subscription->owned.references++;
    subscription->queue->deliveries++;
    work_post(&transport->callbacks, &subscription->delivery, deliver_on_callbacks);
}

/*
 * Detaches from the tag, and waits for a call in progress on another thread. May run twice: for
 * covey_unsubscribe(), and for the owner's failure.
 */
static void subscription_end(covey_subscription *subscription)
{
    covey_transport *transport = subscription->owned.transport;
    transport_lock(transport);
    if (!subscription->stopped) {
        subscription->stopped = true;
        subscription->queue->subscription = NULL;
        step_schedule(transport, &subscription->queue->step);
    }
    while (subscription->calling && !pthread_equal(subscription->caller, pthread_self()))
        pthread_cond_wait(&transport->changed, &transport->lock);
    transport_unlock(transport);
}

static void owned_destroy(resource *item)
{
    free(CONTAINER_OF(item, covey_subscription, owned));
}

static covey_future *owned_drop(resource *item, covey_duration timeout)
{
    (void)timeout;
    subscription_end(CONTAINER_OF(item, covey_subscription, owned));
    resource_release(item);
    return NULL;
}

static const resource_kind subscription_kind = {owned_drop, owned_destroy};

static covey_status subscription_enter(covey_transport *transport, uint64_t tag,
                                       covey_subscription *subscription, covey_subscription **made)
{
    COVEY_TRY(transport_check_open(transport));
    COVEY_TRY(queue_get(transport, tag, &subscription->queue));
    if (subscription->queue->subscription)
        return fail(COVEY_INVALID, "tag %" PRIu64 " has a subscription already", tag);
    *made = subscription->queue->subscription = subscription;
    return COVEY_OK;
}

covey_status covey_subscribe(covey_transport *transport, uint64_t tag, covey_notified_fn *notified,
                             void *arg, covey_subscription **made)
{
    if (!transport || !notified || !made)
        return fail(COVEY_INVALID, "an argument of covey_subscribe() is NULL");
    resource_owner *owner;
    COVEY_TRY(owner_for_new(transport, &owner));
    COVEY_TRY(work_ensure(&transport->callbacks));
    covey_subscription *subscription = malloc(sizeof *subscription);
    if (!subscription)
        return fail_no_memory();
    *subscription = (covey_subscription){
        .owned = resource_make(&subscription_kind, transport), .notified = notified, .arg = arg};
    /* First, since `notified` may run and unsubscribe as soon as the tag is taken. */
    resource_own(&subscription->owned, owner);
    transport_lock(transport);
    covey_status status =
        transport_unlock_with(transport, subscription_enter(transport, tag, subscription, made));
    if (status != COVEY_OK) {
        resource_disown(&subscription->owned);
        free(subscription);
    }
    return status;
}

void covey_subscription_disown(covey_subscription *subscription)
{
    if (subscription)
        resource_disown(&subscription->owned);
}

void covey_subscription_resume(covey_subscription *subscription)
{
    if (!subscription)
        return;
    covey_transport *transport = subscription->owned.transport;
    transport_lock(transport);
    subscription->paused = false;
    if (!subscription->stopped)
        step_schedule(transport, &subscription->queue->step);
    transport_unlock(transport);
}

void covey_unsubscribe(covey_subscription *subscription)
{
    if (!subscription)
        return;
    subscription_end(subscription); /* resource_drop() does not wait for a failure's drop */
    covey_future_release(resource_drop(&subscription->owned, 0));
}

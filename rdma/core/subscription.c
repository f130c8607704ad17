/* Gives a tag's notifications to a function, on the transport's thread for callbacks. */
#include "base/log.h"
#include "rdma/core/tags.h"

#include <inttypes.h>
#include <stdlib.h>

struct covey_subscription {
    tag_queue *queue;
    covey_notified_fn *notified;
    void *arg;
    job delivery;
    bool due, paused, calling;
    bool stopping, cancelled; /* covey_unsubscribe() has begun, and has returned */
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

static void subscription_free(covey_subscription *subscription)
{
    subscription->queue->subscription = NULL;
    step_schedule(subscription->queue->transport, &subscription->queue->step);
    free(subscription);
}

static void deliver_on_callbacks(job *work)
{
    covey_subscription *subscription = CONTAINER_OF(work, covey_subscription, delivery);
    tag_queue *queue = subscription->queue;
    covey_transport *transport = queue->transport;
    transport_lock(transport);
    if (!subscription->stopping && !list_empty(&queue->notes))
        deliver_one(subscription, queue);
    subscription->due = false;
    step_schedule(transport, &queue->step);
    if (subscription->cancelled)
        subscription_free(subscription);
    transport_unlock(transport);
}

void subscription_wake(covey_subscription *subscription)
{
    covey_transport *transport = subscription->queue->transport;
    if (subscription->due || subscription->stopping || subscription->paused || transport->closing)
        return;
    subscription->due = true;
    work_post(&transport->callbacks, &subscription->delivery, deliver_on_callbacks);
}

static covey_status subscription_enter(covey_transport *transport, uint64_t tag,
                                       covey_notified_fn *notified, void *arg,
                                       covey_subscription **made)
{
    COVEY_TRY(transport_check_open(transport));
    tag_queue *queue;
    COVEY_TRY(queue_get(transport, tag, &queue));
    /* One that was cancelled with a delivery still due is taken over. */
    covey_subscription *subscription = queue->subscription;
    if (subscription && !subscription->cancelled)
        return fail(COVEY_INVALID, "tag %" PRIu64 " has a subscription already", tag);
    if (!subscription && !(subscription = calloc(1, sizeof *subscription)))
        return fail_no_memory();
    subscription->queue = queue;
    subscription->notified = notified;
    subscription->arg = arg;
    subscription->stopping = subscription->cancelled = subscription->paused = false;
    *made = queue->subscription = subscription;
    return COVEY_OK;
}

covey_status covey_subscribe(covey_transport *transport, uint64_t tag, covey_notified_fn *notified,
                             void *arg, covey_subscription **subscription)
{
    if (!transport || !notified || !subscription)
        return fail(COVEY_INVALID, "an argument of covey_subscribe() is NULL");
    COVEY_TRY(work_ensure(&transport->callbacks));
    transport_lock(transport);
    return transport_unlock_with(transport,
                                 subscription_enter(transport, tag, notified, arg, subscription));
}

void covey_subscription_resume(covey_subscription *subscription)
{
    if (!subscription)
        return;
    covey_transport *transport = subscription->queue->transport;
    transport_lock(transport);
    subscription->paused = false;
    step_schedule(transport, &subscription->queue->step);
    transport_unlock(transport);
}

void covey_unsubscribe(covey_subscription *subscription)
{
    if (!subscription)
        return;
    covey_transport *transport = subscription->queue->transport;
    transport_lock(transport);
    bool inside = subscription->calling && pthread_equal(subscription->caller, pthread_self());
    subscription->stopping = true;
    while (subscription->calling && !inside)
        pthread_cond_wait(&transport->changed, &transport->lock);
    subscription->cancelled = true;
    if (!subscription->due)
        subscription_free(subscription);
    transport_unlock(transport);
}

#include "rdma/core/notify.h"

#include "base/log.h"
#include "rdma/core/contact.h"
#include "rdma/core/operation.h"
#include "rdma/core/transfer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_AWAITED ((size_t)1 << 20)

typedef struct {
    list_node node;
    uint64_t connection; /* whose credit it holds; 0 once that is given back */
    covey_notification content;
} note;

typedef struct {
    covey_transport *transport;
    uint64_t tag;
    list_node notes, waits;
    list_node failed; /* waits whose claims the step is to put back */
    covey_subscription *subscription;
    step step;
} tag_queue;

typedef struct {
    operation op;
    tag_queue *queue;
    list_node node;
    note **claimed;
    size_t count, claimed_count;
    id_map writers; /* to 1 more than the number claimed of each; empty for anybody */
    size_t share;
} write_wait;

struct covey_subscription {
    tag_queue *queue;
    covey_notified_fn *notified;
    void *arg;
    job delivery;
    bool due, paused, calling;
    bool stopping, cancelled; /* covey_unsubscribe() has begun, and has returned */
    pthread_t caller;
};

/* ---- Credit ---- */

void note_send(peer *target, const covey_notification *notification)
{
    Wire__TransportNote wire = WIRE__TRANSPORT_NOTE__INIT;
    wire.tag = notification->tag;
    wire.payload = (ProtobufCBinaryData){notification->length, (uint8_t *)notification->payload};
    target->credit--;
    peer_send(target, WIRE_MESSAGE(NOTE, note, &wire), NULL);
}

void notify_on_credit(inbound *in)
{
    in->from->credit += in->message->credit;
    notifier_wake(in->from);
}

/* In batches, but at once if the sender has none left. */
static void credit_settle(peer *sender)
{
    uint32_t window = sender->transport->note_window, owed = sender->credit_owed;
    if (!owed || (owed < window / 4 && sender->unclaimed + owed < window) || peer_is_lost(sender))
        return;
    sender->credit_owed = 0;
    peer_send(sender, WIRE_MESSAGE(CREDIT, credit, owed), NULL);
}

static void note_claim(covey_transport *transport, note *claimed)
{
    list_remove(&claimed->node);
    peer *sender = map_get(&transport->connections, claimed->connection);
    claimed->connection = 0;
    if (!sender)
        return;
    sender->unclaimed--;
    sender->credit_owed++;
    credit_settle(sender);
}

/* ---- Waits ---- */

static size_t writer_count(const write_wait *wait, covey_peer id)
{
    return (uintptr_t)map_get(&wait->writers, id);
}

static covey_status writer_count_set(write_wait *wait, covey_peer id, size_t count)
{
    return map_put(&wait->writers, id, (void *)count); /* NOLINT(performance-no-int-to-ptr) */
}

static void wait_end(write_wait *wait)
{
    list_remove(&wait->node);
    step_schedule(wait->op.transport, &wait->queue->step);
    operation_end(&wait->op);
}

static bool wait_offer(write_wait *wait, note *offered)
{
    covey_peer sender = offered->content.sender;
    size_t count = writer_count(wait, sender);
    if (wait->writers.count &&
        (!count || count > wait->share || writer_count_set(wait, sender, count + 1) != COVEY_OK))
        return false;
    wait->claimed[wait->claimed_count++] = offered;
    if (wait->claimed_count == wait->count)
        wait_end(wait);
    /* Last, since returning credit may lose the sender, and so fail the waits that are open. */
    note_claim(wait->op.transport, offered);
    return true;
}

static void queue_offer(tag_queue *queue, note *offered)
{
    LIST_FOR_EACH (node, &queue->waits) {
        if (wait_offer(CONTAINER_OF(node, write_wait, node), offered))
            return;
    }
}

/* What it had claimed goes back in front of the queue, and then on to other waits. */
static void wait_give_up(write_wait *wait)
{
    tag_queue *queue = wait->queue;
    list_node later;
    list_init(&later);
    list_splice(&later, &queue->notes);
    for (size_t i = 0; i < wait->claimed_count; i++) {
        list_append(&queue->notes, &wait->claimed[i]->node);
        queue_offer(queue, wait->claimed[i]);
    }
    wait->claimed_count = 0;
    list_splice(&queue->notes, &later);
    wait_end(wait);
}

static void wait_fail_soon(write_wait *wait)
{
    list_remove(&wait->node);
    list_append(&wait->queue->failed, &wait->node);
    step_schedule(wait->op.transport, &wait->queue->step);
}

static void wait_abort(operation *op, covey_status status)
{
    write_wait *wait = CONTAINER_OF(op, write_wait, op);
    failure_set(&op->result, status,
                "the wait for tag %" PRIu64 " %s with %zu of %zu notifications", wait->queue->tag,
                abort_words(status), wait->claimed_count, wait->count);
    wait_fail_soon(wait);
}

static void writer_lost(write_wait *wait, covey_peer id, const failure *loss)
{
    size_t count = writer_count(wait, id);
    if (!count || count - 1 >= wait->share)
        return;
    failure_set(&wait->op.result, COVEY_PEER_LOST, "a write with tag %" PRIu64 " will not come: %s",
                wait->queue->tag, failure_text(loss));
    wait_fail_soon(wait);
}

static void wait_peer_lost(operation *op, const peer *lost)
{
    writer_lost(CONTAINER_OF(op, write_wait, op), lost->pair.peer, &lost->anchor.closed);
}

static void wait_clear(operation *op)
{
    write_wait *wait = CONTAINER_OF(op, write_wait, op);
    for (size_t i = 0; i < wait->claimed_count; i++)
        free(wait->claimed[i]);
    free(wait->claimed);
    map_clear(&wait->writers);
}

static const operation_kind wait_kind = {.future = {OPERATION_FUTURE},
                                         .abort = wait_abort,
                                         .clear = wait_clear,
                                         .peer_lost = wait_peer_lost};

/* ---- Queues ---- */

static void deliver_on_callbacks(job *work);

static void queue_step(step *work)
{
    tag_queue *queue = CONTAINER_OF(work, tag_queue, step);
    for (list_node *node; (node = list_shift(&queue->failed));)
        wait_give_up(CONTAINER_OF(node, write_wait, node));
    covey_subscription *subscription = queue->subscription;
    if (subscription && !subscription->due && !subscription->stopping && !subscription->paused &&
        !list_empty(&queue->notes) && !queue->transport->closing) {
        subscription->due = true;
        work_post(&queue->transport->callbacks, &subscription->delivery, deliver_on_callbacks);
    }
    if (subscription || !list_empty(&queue->notes) || !list_empty(&queue->waits))
        return;
    step_cancel(&queue->step);
    free(map_remove(&queue->transport->tags, queue->tag));
}

/* Its step is scheduled, and frees it if it is then empty. */
static covey_status queue_get(covey_transport *transport, uint64_t tag, tag_queue **found)
{
    tag_queue *queue = map_get(&transport->tags, tag);
    if (!queue) {
        if (!(queue = malloc(sizeof *queue)))
            return fail_no_memory();
        *queue = (tag_queue){.transport = transport, .tag = tag};
        list_init(&queue->notes);
        list_init(&queue->waits);
        list_init(&queue->failed);
        step_init(&queue->step, queue_step);
        if (map_put(&transport->tags, tag, queue) != COVEY_OK) {
            free(queue);
            return fail_no_memory();
        }
    }
    step_schedule(transport, &queue->step);
    *found = queue;
    return COVEY_OK;
}

static covey_status note_arrive(peer *sender, const Wire__TransportNote *wire)
{
    if (wire->payload.len > COVEY_PAYLOAD_BYTES ||
        sender->unclaimed >= sender->transport->note_window)
        return fail(COVEY_CORRUPT, "it sent a notification that it should not have");
    tag_queue *queue;
    COVEY_TRY(queue_get(sender->transport, wire->tag, &queue));
    note *arrived = malloc(sizeof *arrived);
    if (!arrived)
        return fail_no_memory();
    *arrived = (note){.connection = sender->serial,
                      .content = {wire->tag, sender->pair.peer, (uint32_t)wire->payload.len, {0}}};
    if (wire->payload.len)
        memcpy(arrived->content.payload, wire->payload.data, wire->payload.len);
    sender->unclaimed++;
    list_append(&queue->notes, &arrived->node);
    queue_offer(queue, arrived);
    credit_settle(sender);
    return COVEY_OK;
}

void notify_on_note(inbound *in)
{
    covey_status status = note_arrive(in->from, in->message->note);
    if (status != COVEY_OK)
        peer_lose(in->from, status);
}

void notes_clear(covey_transport *transport)
{
    MAP_FOR_EACH (entry, &transport->tags) {
        tag_queue *queue = entry->value;
        for (list_node *node; (node = list_shift(&queue->notes));)
            free(CONTAINER_OF(node, note, node));
        free(queue->subscription);
        free(queue);
    }
    map_clear(&transport->tags);
}

static covey_status wait_begin(covey_transport *transport, write_wait *wait, uint64_t tag,
                               covey_duration timeout)
{
    COVEY_TRY(transport_check_open(transport));
    COVEY_TRY(queue_get(transport, tag, &wait->queue));
    operation_begin(&wait->op, transport, &wait_kind, timeout);
    list_append(&wait->queue->waits, &wait->node);
    if (!wait->count)
        wait_end(wait);
    LIST_FOR_EACH (node, &wait->queue->notes) {
        if (wait->op.ended || wait->op.result.status != COVEY_OK)
            break;
        (void)wait_offer(wait, CONTAINER_OF(node, note, node));
    }
    MAP_FOR_EACH (entry, &wait->writers) {
        const failure *loss = contact_loss(transport, entry->key);
        if (loss && !wait->op.ended)
            writer_lost(wait, entry->key, loss);
    }
    return COVEY_OK;
}

static covey_status wait_describe(write_wait *wait, size_t count, const covey_peer *writers,
                                  size_t writer_total)
{
    if (count > MOST_AWAITED || writer_total > MOST_AWAITED)
        return fail(COVEY_LIMIT, "a wait has at most %zu notifications and writers", MOST_AWAITED);
    wait->count = count;
    if (!(wait->claimed = malloc((count + 1) * sizeof(note *))))
        return fail_no_memory();
    for (size_t i = 0; i < writer_total; i++) {
        if (!writers || !writers[i])
            return fail(COVEY_INVALID, "writer %zu is missing", i);
        COVEY_TRY(writer_count_set(wait, writers[i], 1));
    }
    if (writer_total)
        wait->share = (count + wait->writers.count - 1) / wait->writers.count;
    return COVEY_OK;
}

covey_future *covey_wait_for_write(covey_transport *transport, uint64_t tag, size_t count,
                                   const covey_peer *writers, size_t writer_total,
                                   covey_duration timeout)
{
    if (!transport)
        return future_ended(fail(COVEY_INVALID, "the transport is NULL"));
    write_wait *wait = calloc(1, sizeof *wait);
    if (!wait)
        return future_ended(fail_no_memory());
    timeout = timeout ? timeout : transport->transfer_timeout;
    covey_status status = wait_describe(wait, count, writers, writer_total);
    if (status == COVEY_OK) {
        transport_lock(transport);
        status = transport_unlock_with(transport, wait_begin(transport, wait, tag, timeout));
    }
    if (status == COVEY_OK)
        return &wait->op.future;
    wait_clear(&wait->op);
    free(wait);
    return future_ended(status);
}

const covey_notification *covey_future_notification(const covey_future *future, size_t index)
{
    if (!future || future->kind != &wait_kind.future || future_status(future) != COVEY_OK)
        return NULL;
    const write_wait *wait = CONTAINER_OF(future, const write_wait, op.future);
    return index < wait->count ? &wait->claimed[index]->content : NULL;
}

/* ---- Subscriptions ---- */

/* The notification is off the queue during the call, so that no wait takes it too. */
static void deliver_one(covey_subscription *subscription, tag_queue *queue)
{
    covey_transport *transport = queue->transport;
    note *first = CONTAINER_OF(list_shift(&queue->notes), note, node);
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
        list_append(queue->notes.next, &first->node);
        queue_offer(queue, first);
        return;
    }
    subscription->paused = false;
    note_claim(transport, first);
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

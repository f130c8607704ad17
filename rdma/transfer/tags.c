#include "rdma/transfer/tags.h"

#include "base/log.h"
#include "rdma/transfer/notify.h"

#include <inttypes.h>
#include <stdlib.h>

/* ---- Notes ---- */

static void note_set_kind(note *queued, note_kind kind)
{
    queued->queue->counts[queued->kind]--;
    queued->queue->counts[kind]++;
    queued->kind = kind;
}

void note_remove(note *queued)
{
    list_remove(&queued->node);
    queued->queue->counts[queued->kind]--;
    step_schedule(queued->queue->transport, &queued->queue->step);
}

void note_return_credit(note *claimed)
{
    credit_return(claimed->queue->transport, claimed->connection);
    claimed->connection = 0;
}

static void note_discard(note *queued)
{
    note_remove(queued);
    note_return_credit(queued);
    free(queued);
}

static void note_insert(note *added, list_node *before)
{
    list_append(before, &added->node);
    added->queue->counts[added->kind]++;
    step_schedule(added->queue->transport, &added->queue->step);
}

covey_status note_create(covey_transport *transport, uint64_t connection,
                         const covey_notification *content, note **made)
{
    tag_queue *queue;
    COVEY_TRY(queue_get(transport, content->tag, &queue));
    note *arrived = malloc(sizeof *arrived);
    if (!arrived)
        return fail_no_memory();
    *arrived = (note){.queue = queue, .connection = connection, .content = *content};
    queue->arriving++;
    *made = arrived;
    return COVEY_OK;
}

void note_queue(note *arrived)
{
    tag_queue *queue = arrived->queue;
    queue->arriving--;
    arrived->arrival = ++queue->transport->serial;
    note_insert(arrived, &queue->notes);
    if (waits_offer(arrived))
        return;
    bool late = queue_take_missing(queue, arrived->content.sender, 1) ||
                queue_take_missing(queue, ANY_WRITER, 1);
    if (late && !queue->subscription) {
        note_set_kind(arrived, queue->late_kind);
        note_return_credit(arrived);
    }
}

void note_put_back(tag_queue *queue, note *returned, note_kind kind)
{
    returned->queue = queue;
    returned->kind = kind;
    list_node *later = queue->notes.next;
    while (later != &queue->notes && CONTAINER_OF(later, note, node)->arrival < returned->arrival)
        later = later->next;
    note_insert(returned, later);
}

/* ---- Abandoned tags ---- */

static size_t missing_of(const tag_queue *queue, covey_peer writer)
{
    return (uintptr_t)map_get(&queue->missing, writer);
}

static covey_status missing_set(tag_queue *queue, covey_peer writer, size_t count)
{
    return map_put(&queue->missing, writer, (void *)count); /* NOLINT(performance-no-int-to-ptr) */
}

void queue_abandon(tag_queue *queue)
{
    /* leftovers_trim() never reaches a tag that keeps being abandoned, so bound its table here. */
    if (queue->missing.count > queue->transport->note_window)
        map_clear(&queue->missing);
    list_remove(&queue->abandoned);
    list_append(&queue->transport->tags->abandoned, &queue->abandoned);
    queue->late_kind = NOTE_LEFTOVER;
}

void queue_add_missing(tag_queue *queue, covey_peer writer, size_t count)
{
    if (count && missing_set(queue, writer, missing_of(queue, writer) + count) != COVEY_OK)
        log_write(COVEY_LOG_WARNING,
                  "there is no memory to remember the failed wait for tag %" PRIu64
                  ", so a later wait may claim its notifications",
                  queue->tag);
}

size_t queue_take_missing(tag_queue *queue, covey_peer writer, size_t count)
{
    size_t missing = missing_of(queue, writer);
    if (missing > count && missing_set(queue, writer, missing - count) == COVEY_OK)
        return count;
    (void)map_remove(&queue->missing, writer);
    return missing < count ? missing : count;
}

void queue_keep(tag_queue *queue)
{
    queue->late_kind = NOTE_KEPT;
    LIST_FOR_EACH (node, &queue->notes) {
        note *queued = CONTAINER_OF(node, note, node);
        if (queued->kind == NOTE_ORDINARY)
            continue;
        note_set_kind(queued, NOTE_KEPT);
        (void)waits_offer(queued);
    }
}

static void charge_update(tag_queue *queue)
{
    covey_transport *transport = queue->transport;
    transport->tags->leftover_charge -= queue->charge;
    queue->charge = queue->counts[NOTE_LEFTOVER] + queue->counts[NOTE_KEPT] + queue->missing.count;
    transport->tags->leftover_charge += queue->charge;
    if (!queue->charge)
        list_remove(&queue->abandoned);
    else if (list_empty(&queue->abandoned))
        list_append(&transport->tags->abandoned, &queue->abandoned);
}

static void queue_forget(tag_queue *queue)
{
    size_t count = queue->counts[NOTE_LEFTOVER] + queue->counts[NOTE_KEPT];
    if (count)
        log_write(COVEY_LOG_WARNING,
                  "discarded %zu notifications of an abandoned wait for tag %" PRIu64
                  ", since more than %" PRIu32 " are left over (COVEY_NOTIFICATIONS)",
                  count, queue->tag, queue->transport->note_window);
    LIST_FOR_EACH (node, &queue->notes) {
        if (CONTAINER_OF(node, note, node)->kind != NOTE_ORDINARY)
            note_discard(CONTAINER_OF(node, note, node));
    }
    map_clear(&queue->missing);
    charge_update(queue);
    step_schedule(queue->transport, &queue->step);
}

/* Spares the newest tag, so that a wait of any size can be tried again. */
static void leftovers_trim(covey_transport *transport)
{
    const list_node *tags = &transport->tags->abandoned;
    while (transport->tags->leftover_charge > transport->note_window &&
           tags->next != tags->previous && !transport->closing)
        queue_forget(CONTAINER_OF(tags->next, tag_queue, abandoned));
}

/* ---- Queues ---- */

static void queue_step(step *work)
{
    tag_queue *queue = CONTAINER_OF(work, tag_queue, step);
    waits_give_up(queue);
    charge_update(queue);
    leftovers_trim(queue->transport);
    if (queue->subscription && !list_empty(&queue->notes))
        subscription_wake(queue->subscription);
    if (queue->subscription || queue->deliveries || queue->arriving || queue->charge ||
        !list_empty(&queue->notes) || !list_empty(&queue->waits))
        return;
    step_cancel(&queue->step);
    map_clear(&queue->missing);
    free(map_remove(&queue->transport->tags->queues, queue->tag));
}

covey_status queue_get(covey_transport *transport, uint64_t tag, tag_queue **found)
{
    tag_queue *queue = map_get(&transport->tags->queues, tag);
    if (!queue) {
        if (!(queue = malloc(sizeof *queue)))
            return fail_no_memory();
        *queue = (tag_queue){.transport = transport, .tag = tag};
        list_init(&queue->notes);
        list_init(&queue->waits);
        list_init(&queue->failed);
        list_init(&queue->abandoned);
        step_init(&queue->step, queue_step);
        if (map_put(&transport->tags->queues, tag, queue) != COVEY_OK) {
            free(queue);
            return fail_no_memory();
        }
    }
    step_schedule(transport, &queue->step);
    *found = queue;
    return COVEY_OK;
}

void tags_clear(covey_transport *transport)
{
    MAP_FOR_EACH (entry, &transport->tags->queues) {
        tag_queue *queue = entry->value;
        for (list_node *node; (node = list_shift(&queue->notes));)
            free(CONTAINER_OF(node, note, node));
        map_clear(&queue->missing);
        free(queue->subscription);
        free(queue);
    }
    map_clear(&transport->tags->queues);
}

void covey_notifications_keep(covey_transport *transport, uint64_t tag)
{
    if (!transport)
        return;
    transport_lock(transport);
    tag_queue *queue = map_get(&transport->tags->queues, tag);
    if (queue)
        queue_keep(queue);
    transport_unlock(transport);
}

size_t covey_notifications_discard(covey_transport *transport, uint64_t tag)
{
    if (!transport)
        return 0;
    size_t count = 0;
    transport_lock(transport);
    tag_queue *queue = map_get(&transport->tags->queues, tag);
    if (queue) {
        /* Keep `missing`, so that those notes hold no credit if they do arrive. */
        queue->late_kind = NOTE_KEPT;
        LIST_FOR_EACH (node, &queue->notes) {
            note_discard(CONTAINER_OF(node, note, node));
            count++;
        }
    }
    transport_unlock(transport);
    return count;
}

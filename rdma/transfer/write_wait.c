/* covey_wait_for_write(): a future that claims notifications from a tag's queue. */
#include "rdma/engine/transport_op.h"
#include "rdma/peer/peer_record.h"
#include "rdma/transfer/notify.h"
#include "rdma/transfer/tags.h"

#include <inttypes.h>
#include <stdlib.h>

#define MOST_AWAITED ((size_t)1 << 20)

typedef struct {
    transport_op op;
    uint64_t tag;
    tag_queue *queue; /* until it ends */
    list_node node;
    note **claimed;
    size_t count, claimed_count;
    id_map writers; /* by writer: 1 plus the notes claimed from it; empty accepts anyone */
    size_t quota;   /* the most that it claims from one writer */
} write_wait;

/* ---- Claiming ---- */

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
    transport_op_end(&wait->op);
}

static bool wait_offer(write_wait *wait, note *offered)
{
    covey_peer sender = offered->content.sender;
    size_t count = writer_count(wait, sender);
    if (wait->writers.count &&
        (!count || count > wait->quota || writer_count_set(wait, sender, count + 1) != COVEY_OK))
        return false;
    note_remove(offered);
    note_return_credit(offered);
    wait->claimed[wait->claimed_count++] = offered;
    if (wait->claimed_count == wait->count)
        wait_end(wait);
    return true;
}

bool waits_offer(note *offered)
{
    if (offered->kind == NOTE_LEFTOVER)
        return false;
    LIST_FOR_EACH (node, &offered->queue->waits) {
        if (wait_offer(CONTAINER_OF(node, write_wait, node), offered))
            return true;
    }
    return false;
}

/* ---- Failing ---- */

static void claims_put_back(write_wait *wait, tag_queue *queue, note_kind kind)
{
    while (wait->claimed_count)
        note_put_back(queue, wait->claimed[--wait->claimed_count], kind);
}

void waits_give_up(tag_queue *queue)
{
    for (list_node *node; (node = list_shift(&queue->failed));) {
        write_wait *wait = CONTAINER_OF(node, write_wait, node);
        queue_abandon(queue);
        if (!wait->writers.count)
            queue_add_missing(queue, ANY_WRITER, wait->count - wait->claimed_count);
        MAP_FOR_EACH (entry, &wait->writers) {
            queue_add_missing(queue, entry->key, wait->quota + 1 - writer_count(wait, entry->key));
        }
        claims_put_back(wait, queue, NOTE_LEFTOVER);
        wait_end(wait);
    }
}

static void wait_fail_soon(write_wait *wait)
{
    list_remove(&wait->node);
    list_append(&wait->queue->failed, &wait->node);
    step_schedule(wait->op.transport, &wait->queue->step);
}

static void wait_abort(transport_op *op, covey_status status)
{
    write_wait *wait = CONTAINER_OF(op, write_wait, op);
    const peer *blocked = status == COVEY_DEADLINE ? sender_without_credit(op->transport) : NULL;
    kept_set(&op->result, status,
             "the wait for tag %" PRIu64 " %s with %zu of %zu notifications%s%s%s", wait->tag,
             abort_words(status), wait->claimed_count, wait->count, blocked ? "; " : "",
             blocked ? blocked->name : "",
             blocked ? " can send no more until its unclaimed ones are awaited or discarded "
                       "(COVEY_NOTIFICATIONS)"
                     : "");
    wait_fail_soon(wait);
}

static void writer_lost(transport_op *op, covey_peer id, const kept_error *loss)
{
    write_wait *wait = CONTAINER_OF(op, write_wait, op);
    size_t count = writer_count(wait, id);
    if (!count || count - 1 >= wait->quota)
        return;
    kept_set(&wait->op.result, COVEY_PEER_LOST, "a write with tag %" PRIu64 " will not come: %s",
             wait->tag, kept_text(loss));
    wait_fail_soon(wait);
}

static void wait_clear(transport_op *op)
{
    write_wait *wait = CONTAINER_OF(op, write_wait, op);
    for (size_t i = 0; i < wait->claimed_count; i++)
        free(wait->claimed[i]);
    free(wait->claimed);
    map_clear(&wait->writers);
}

static const transport_op_kind wait_kind = {.future = {TRANSPORT_OP_FUTURE},
                                            .abort = wait_abort,
                                            .clear = wait_clear,
                                            .peer_lost = writer_lost};

/* ---- Starting ---- */

static covey_status leftovers_check(const tag_queue *queue)
{
    size_t count = queue->counts[NOTE_LEFTOVER];
    if (!count)
        return COVEY_OK;
    return fail(COVEY_STALE,
                "tag %" PRIu64 " has %zu notifications left over from a wait that failed, of %zu "
                "queued: discard them (covey_notifications_discard), or keep them to try that "
                "wait again (covey_notifications_keep)",
                queue->tag, count, count + queue->counts[NOTE_KEPT] + queue->counts[NOTE_ORDINARY]);
}

/*
 * A new wait will claim the notes that failed waits were missing, so take them off `missing`.
 * Otherwise, after a wait that timed out and a retry that succeeded, the tag's next note would
 * become a leftover.
 */
static void missing_take_over(const write_wait *wait)
{
    tag_queue *queue = wait->queue;
    size_t wanted = wait->count - wait->claimed_count;
    wanted -= queue_take_missing(queue, ANY_WRITER, wanted);
    MAP_FOR_EACH (entry, &wait->writers) {
        (void)queue_take_missing(queue, entry->key,
                                 wait->quota + 1 - writer_count(wait, entry->key));
    }
    while (!wait->writers.count && wanted && queue->missing.count)
        wanted -= queue_take_missing(queue, map_next(&queue->missing, NULL)->key, wanted);
}

static covey_status wait_begin(covey_transport *transport, write_wait *wait, uint64_t tag,
                               covey_duration timeout)
{
    COVEY_TRY(transport_check_open(transport));
    COVEY_TRY(queue_get(transport, tag, &wait->queue));
    COVEY_TRY(leftovers_check(wait->queue));
    wait->tag = tag;
    transport_op_begin(&wait->op, transport, &wait_kind, timeout);
    list_append(&wait->queue->waits, &wait->node);
    if (!wait->count)
        wait_end(wait);
    LIST_FOR_EACH (node, &wait->queue->notes) {
        if (wait->op.ended)
            break;
        (void)wait_offer(wait, CONTAINER_OF(node, note, node));
    }
    if (!wait->op.ended)
        missing_take_over(wait);
    MAP_FOR_EACH (entry, &wait->writers) {
        const kept_error *loss = peer_record_loss(transport, entry->key);
        if (loss && !wait->op.ended)
            writer_lost(&wait->op, entry->key, loss);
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
        wait->quota = (count + wait->writers.count - 1) / wait->writers.count;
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

/* ---- Results ---- */

const covey_notification *covey_future_notification(const covey_future *future, size_t index)
{
    if (!future || future->kind != &wait_kind.future || future_status(future) != COVEY_OK)
        return NULL;
    const write_wait *wait = CONTAINER_OF(future, const write_wait, op.future);
    return index < wait->claimed_count ? &wait->claimed[index]->content : NULL;
}

static covey_status claims_return(write_wait *wait)
{
    covey_transport *transport = wait->op.transport;
    if (transport->closing)
        return COVEY_OK;
    tag_queue *queue;
    COVEY_TRY(queue_get(transport, wait->tag, &queue));
    if (wait->op.result.status != COVEY_OK) {
        queue_keep(queue);
        return COVEY_OK;
    }
    claims_put_back(wait, queue, NOTE_KEPT);
    LIST_FOR_EACH (node, &queue->notes) {
        (void)waits_offer(CONTAINER_OF(node, note, node));
    }
    return COVEY_OK;
}

covey_status covey_notifications_return(covey_future *future)
{
    /* A wait that could not start is another kind of future, and has claimed nothing. */
    if (!future || future->kind != &wait_kind.future)
        return COVEY_OK;
    write_wait *wait = CONTAINER_OF(future, write_wait, op.future);
    transport_op_cancel(future);
    transport_lock(wait->op.transport);
    return transport_unlock_with(wait->op.transport, claims_return(wait));
}

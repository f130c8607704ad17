#include "rdma/transfer/notify.h"

#include "rdma/transfer/tags.h"
#include "rdma/transfer/transfer.h"

#include <string.h>

/* ---- The sender ---- */

uint64_t note_send(peer *target, const covey_notification *notification)
{
    Wire__TransportNote wire = WIRE__TRANSPORT_NOTE__INIT;
    wire.tag = notification->tag;
    wire.payload = (ProtobufCBinaryData){notification->length, (uint8_t *)notification->payload};
    target->notes->credit--;
    peer_send(target, WIRE_MESSAGE(NOTE, note, &wire), NULL);
    return ++target->notes->sent;
}

void first_notifier_wake(peer *target)
{
    if (!list_empty(&target->notes->notifiers))
        peer_transfer_wake(
            CONTAINER_OF(target->notes->notifiers.next, struct peer_transfer, queued));
}

static void notifiers_wake(peer *target)
{
    LIST_FOR_EACH (node, &target->notes->unacked) {
        struct peer_transfer *peer_transfer = CONTAINER_OF(node, struct peer_transfer, queued);
        if (peer_transfer->note_number > target->notes->acked && !peer_is_lost(target))
            break;
        peer_transfer_wake(peer_transfer);
    }
    first_notifier_wake(target);
}

void notify_on_ack(inbound *in)
{
    const Wire__TransportAck *ack = in->message->ack;
    peer *target = in->from;
    if (ack->notes < target->notes->acked || ack->notes > target->notes->sent) {
        peer_lose(target, fail(COVEY_CORRUPT, "it acknowledged notifications that were not sent"));
        return;
    }
    target->notes->acked = ack->notes;
    target->notes->credit += ack->credit;
    notifiers_wake(target);
}

/* ---- The target ---- */

void credit_return(covey_transport *transport, uint64_t connection)
{
    peer *sender = map_get(&transport->peers->by_serial, connection);
    if (!sender || peer_is_lost(sender))
        return;
    sender->notes->unclaimed--;
    sender->notes->credit_owed++;
    step_schedule(transport, &sender->notes->acks);
}

/*
 * Credit is returned with each acknowledgement. Without one, it waits until a quarter of the window
 * is owed or the sender has none left, to save messages.
 */
static bool credit_is_due(const peer *sender)
{
    uint32_t window = sender->transport->note_window, owed = sender->notes->credit_owed;
    return owed && (owed >= window / 4 || sender->notes->unclaimed + owed >= window);
}

static void notes_queue(list_node *notes)
{
    for (list_node *node; (node = list_shift(notes));)
        note_queue(CONTAINER_OF(node, note, node));
}

static void acks_abandon(peer *sender)
{
    notes_queue(&sender->notes->acking);
    notes_queue(&sender->notes->arrived);
}

/* Only one acknowledgement is unsent at a time. Notes that arrive meanwhile share the next. */
static void acks_step(step *work)
{
    peer *sender = CONTAINER_OF(work, peer_notes, acks)->remote;
    if (sender->broken || peer_is_lost(sender)) {
        acks_abandon(sender);
        return;
    }
    if (sender->out.consumed < sender->notes->ack_end)
        return;
    notes_queue(&sender->notes->acking);
    if (list_empty(&sender->notes->arrived) && !credit_is_due(sender))
        return;
    Wire__TransportAck ack = WIRE__TRANSPORT_ACK__INIT;
    ack.notes = sender->notes->received;
    ack.credit = sender->notes->credit_owed;
    sender->notes->credit_owed = 0;
    list_splice(&sender->notes->acking, &sender->notes->arrived);
    peer_send(sender, WIRE_MESSAGE(ACK, ack, &ack), NULL);
    sender->notes->ack_end = framer_mark(&sender->out);
}

const peer *sender_without_credit(const covey_transport *transport)
{
    MAP_FOR_EACH (entry, &transport->peers->by_serial) {
        const peer *sender = entry->value;
        if (!peer_is_lost(sender) && sender->notes->unclaimed >= transport->note_window)
            return sender;
    }
    return NULL;
}

static covey_status note_arrive(peer *sender, const Wire__TransportNote *wire)
{
    if (wire->payload.len > COVEY_PAYLOAD_BYTES ||
        sender->notes->unclaimed >= sender->transport->note_window)
        return fail(COVEY_CORRUPT, "it sent a notification that it should not have");
    covey_notification content = {wire->tag, sender->pair.peer, (uint32_t)wire->payload.len, {0}};
    if (wire->payload.len)
        memcpy(content.payload, wire->payload.data, wire->payload.len);
    note *arrived;
    COVEY_TRY(note_create(sender->transport, sender->serial, &content, &arrived));
    sender->notes->unclaimed++;
    sender->notes->received++;
    sender->has_notified = true;
    list_append(&sender->notes->arrived, &arrived->node);
    step_schedule(sender->transport, &sender->notes->acks);
    return COVEY_OK;
}

void notify_on_note(inbound *in)
{
    covey_status status = note_arrive(in->from, in->message->note);
    if (status != COVEY_OK)
        peer_lose(in->from, status);
}

/* ---- Both ends ---- */

void notes_init(peer_notes *notes, peer *remote)
{
    *notes = (peer_notes){.remote = remote};
    step_init(&notes->acks, acks_step);
    list_init(&notes->notifiers);
    list_init(&notes->unacked);
    list_init(&notes->arrived);
    list_init(&notes->acking);
}

void notes_peer_lost(peer *remote)
{
    acks_abandon(remote);
    notifiers_wake(remote);
}

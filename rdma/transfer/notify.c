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
    target->credit--;
    peer_send(target, WIRE_MESSAGE(NOTE, note, &wire), NULL);
    return ++target->notes_sent;
}

void notify_on_ack(inbound *in)
{
    const Wire__TransportAck *ack = in->message->ack;
    peer *target = in->from;
    if (ack->notes < target->notes_acked || ack->notes > target->notes_sent) {
        peer_lose(target, fail(COVEY_CORRUPT, "it acknowledged notifications that were not sent"));
        return;
    }
    target->notes_acked = ack->notes;
    target->credit += ack->credit;
    notifiers_wake(target);
}

/* ---- The target ---- */

void credit_return(covey_transport *transport, uint64_t connection)
{
    peer *sender = map_get(&transport->connections, connection);
    if (!sender || peer_is_lost(sender))
        return;
    sender->unclaimed--;
    sender->credit_owed++;
    step_schedule(transport, &sender->acks);
}

/* Credit rides on acknowledgements. Alone it goes in batches, or when the sender has none left. */
static bool credit_is_due(const peer *sender)
{
    uint32_t window = sender->transport->note_window, owed = sender->credit_owed;
    return owed && (owed >= window / 4 || sender->unclaimed + owed >= window);
}

static void notes_queue(list_node *notes)
{
    for (list_node *node; (node = list_shift(notes));)
        note_queue(CONTAINER_OF(node, note, node));
}

void acks_abandon(peer *sender)
{
    notes_queue(&sender->acking);
    notes_queue(&sender->arrived);
}

/* One acknowledgement is queued at a time, so those behind a full socket merge into the next. */
void acks_step(step *work)
{
    peer *sender = CONTAINER_OF(work, peer, acks);
    if (sender->broken || peer_is_lost(sender)) {
        acks_abandon(sender);
        return;
    }
    if (sender->out.sent < sender->ack_end)
        return;
    notes_queue(&sender->acking);
    if (list_empty(&sender->arrived) && !credit_is_due(sender))
        return;
    Wire__TransportAck ack = WIRE__TRANSPORT_ACK__INIT;
    ack.notes = sender->notes_received;
    ack.credit = sender->credit_owed;
    sender->credit_owed = 0;
    list_splice(&sender->acking, &sender->arrived);
    peer_send(sender, WIRE_MESSAGE(ACK, ack, &ack), NULL);
    sender->ack_end = sender->out.added;
}

const peer *sender_without_credit(const covey_transport *transport)
{
    MAP_FOR_EACH (entry, &transport->connections) {
        const peer *sender = entry->value;
        if (!peer_is_lost(sender) && sender->unclaimed >= transport->note_window)
            return sender;
    }
    return NULL;
}

static covey_status note_arrive(peer *sender, const Wire__TransportNote *wire)
{
    if (wire->payload.len > COVEY_PAYLOAD_BYTES ||
        sender->unclaimed >= sender->transport->note_window)
        return fail(COVEY_CORRUPT, "it sent a notification that it should not have");
    covey_notification content = {wire->tag, sender->pair.peer, (uint32_t)wire->payload.len, {0}};
    if (wire->payload.len)
        memcpy(content.payload, wire->payload.data, wire->payload.len);
    note *arrived;
    COVEY_TRY(note_create(sender->transport, sender->serial, &content, &arrived));
    sender->unclaimed++;
    sender->notes_received++;
    list_append(&sender->arrived, &arrived->node);
    step_schedule(sender->transport, &sender->acks);
    return COVEY_OK;
}

void notify_on_note(inbound *in)
{
    covey_status status = note_arrive(in->from, in->message->note);
    if (status != COVEY_OK)
        peer_lose(in->from, status);
}

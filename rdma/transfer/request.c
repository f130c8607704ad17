#include "rdma/transfer/request.h"

covey_status request_send(peer *owner, peer_request *request, wire_request *what)
{
    COVEY_TRY(kept_raise(&owner->dependency.closed));
    what->number = ++owner->transport->serial;
    COVEY_TRY(map_put(&owner->requests->pending, what->number, request));
    request->number = what->number;
    peer_send(owner, WIRE_MESSAGE(REQUEST, request, what), NULL);
    return COVEY_OK;
}

void request_withdraw(peer *owner, peer_request *request)
{
    (void)map_remove(&owner->requests->pending, request->number);
    request->number = 0;
}

void request_on_reply(inbound *in)
{
    const Wire__TransportReply *reply = in->message->reply;
    peer_request *request = map_remove(&in->from->requests->pending, reply->number);
    if (!request)
        return;
    kept_error fault = {0};
    if (reply->status != COVEY_OK)
        kept_set(&fault, reply->status, "%s: %s", in->from->name, reply->why);
    request->number = 0;
    request->answered(request, &fault, reply->value);
    kept_clear(&fault);
}

void requests_fail(peer *owner)
{
    MAP_FOR_EACH (entry, &owner->requests->pending) {
        peer_request *request = entry->value;
        request->number = 0;
        request->answered(request, &owner->dependency.closed, 0);
    }
    map_clear(&owner->requests->pending);
}

#include "rdma/channel/offer.h"

#include "base/settings.h"
#include "base/status.h"
#include "rdma/peer/bind.h"

#include <inttypes.h>

static covey_status handle_encode(const covey_buffer *buffer, uint8_t bytes[COVEY_HANDLE_BYTES],
                                  ProtobufCBinaryData *field)
{
    if (!buffer)
        return COVEY_OK;
    covey_handle handle = *covey_buffer_handle(buffer);
    handle.layout = (covey_layout){.dtype = COVEY_U8, .dims = 1, .shape = {(int64_t)handle.bytes}};
    field->data = bytes;
    return covey_handle_to_bytes(&handle, bytes, &field->len);
}

static covey_status offer_write(covey_channel *channel, uint8_t *bytes, size_t *length)
{
    uint8_t transport[COVEY_BIND_BYTES], handles[3][COVEY_HANDLE_BYTES];
    Wire__ChannelOffer offer = WIRE__CHANNEL_OFFER__INIT;
    offer.id = channel->id;
    offer.ring_bytes = channel->ring.bytes;
    offer.signal_bytes = channel->ring.signal_bytes;
    offer.depth = (uint32_t)(channel->ring.bytes >> channel->ring.slot_log2);
    offer.lanes = channel->ring.lanes;
    offer.transport.data = transport;
    COVEY_TRY(transport_bind_in_job(channel->sender.transport, transport, &offer.transport.len));
    COVEY_TRY(handle_encode(channel->sender.buffer, handles[0], &offer.board));
    COVEY_TRY(handle_encode(channel->incoming, handles[1], &offer.ring));
    COVEY_TRY(handle_encode(channel->window, handles[2], &offer.window));
    if (wire__channel_offer__get_packed_size(&offer) > COVEY_CHANNEL_BIND_BYTES)
        return fail(COVEY_LIMIT, "the channel's addresses do not fit in its bytes");
    *length = wire__channel_offer__pack(&offer, bytes);
    return COVEY_OK;
}

covey_status covey_channel_bind(covey_channel *channel, uint8_t bytes[COVEY_CHANNEL_BIND_BYTES],
                                size_t *length)
{
    if (!channel || !bytes || !length)
        return fail(COVEY_INVALID, "the channel or the place for its bytes is NULL");
    COVEY_TRY(channel_hold(channel));
    return channel_unhold(channel, offer_write(channel, bytes, length));
}

static covey_status number_agree(const char *name, setting_id id, uint64_t ours, uint64_t theirs)
{
    if (ours == theirs)
        return COVEY_OK;
    return fail(COVEY_INVALID,
                "the channel's %s is %" PRIu64 " here and %" PRIu64
                " at the peer: give both ends the same options and %s",
                name, ours, theirs, setting_rows[id].variable);
}

covey_status channel_offer_read(covey_channel *channel, const Wire__ChannelOffer *offer)
{
    channel_sender *sender = &channel->sender;
    const covey_ring *ring = &channel->ring;
    sender->peer_window = (covey_handle){0};
    if (!offer->id ||
        covey_handle_from_bytes(offer->board.data, offer->board.len, &sender->peer_board) ||
        covey_handle_from_bytes(offer->ring.data, offer->ring.len, &sender->peer_ring) ||
        (offer->window.len &&
         covey_handle_from_bytes(offer->window.data, offer->window.len, &sender->peer_window)) ||
        sender->peer_ring.bytes != offer->ring_bytes ||
        sender->peer_board.bytes < sizeof sender->board->counters)
        return fail(COVEY_CORRUPT, "these are not the bytes that covey_channel_bind() gives");
    if (offer->id == channel->id)
        return fail(COVEY_INVALID, "these are this end's own bytes: connect with the peer's");
    COVEY_TRY(
        number_agree("ring_bytes", SETTING_CHANNEL_RING_BYTES, ring->bytes, offer->ring_bytes));
    COVEY_TRY(
        number_agree("depth", SETTING_CHANNEL_DEPTH, ring->bytes >> ring->slot_log2, offer->depth));
    COVEY_TRY(number_agree("lanes", SETTING_CHANNEL_LANES, ring->lanes, offer->lanes));
    COVEY_TRY(number_agree("signal_bytes", SETTING_CHANNEL_SIGNAL_BYTES, ring->signal_bytes,
                           offer->signal_bytes));
    channel->peer_id = offer->id;
    return COVEY_OK;
}

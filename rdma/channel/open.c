/* Creating, connecting and closing a channel end. */
#include "base/clock.h"
#include "base/decode.h"
#include "base/random.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/channel/channel.h"
#include "rdma/core/services.h"
#include "wire/channel.pb-c.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PROTOCOL_VERSION 1
#define LEAST_FLIGHT_LIMIT ((uint64_t)16 << 10)
#define CLAIM_OFFSET (COVEY_COUNTER_CLAIM * sizeof(covey_word))

covey_status channel_enter(covey_channel *channel, channel_state from, channel_state to)
{
    static const char *const doing[] = {
        [CHANNEL_NEW] = "is not connected: call covey_channel_connect() and wait for it",
        [CHANNEL_CONNECTING] = "is still connecting: wait for covey_channel_connect()'s future",
        [CHANNEL_CONNECTED] = "is connected, and not lent to kernels",
        [CHANNEL_LENT] = "is lent to kernels: call covey_channel_reclaim() first",
        [CHANNEL_FAILED] = "failed to connect: close it and create another",
    };
    if (!channel)
        return fail(COVEY_INVALID, "the channel is NULL");
    channel_state state = atomic_load(&channel->state);
    if (state == from &&
        (from == to || atomic_compare_exchange_strong(&channel->state, &state, to)))
        return COVEY_OK;
    return fail(COVEY_INVALID, "the channel %s", doing[state]);
}

/* ---- The futures of a connect and a close ---- */

/* It may outlive its channel, which it reaches only under `lock` while the work is open. */
typedef struct {
    covey_future future;
    small_lock lock;
    channel_outlet *outlet;
} channel_future;

static void channel_future_destroy(covey_future *future)
{
    free(CONTAINER_OF(future, channel_future, future));
}

static void channel_future_cancel(covey_future *future)
{
    channel_future *self = CONTAINER_OF(future, channel_future, future);
    lock_take(&self->lock);
    channel_outlet *outlet = self->outlet;
    uint32_t references = outlet ? atomic_load(&outlet->references) : 0;
    while (references &&
           !atomic_compare_exchange_weak(&outlet->references, &references, references + 1)) {
    }
    lock_drop(&self->lock);
    if (!references)
        return;
    outlet_abandon(outlet, fail(COVEY_CANCELLED, "its connect or close was cancelled"));
    outlet_release(outlet);
}

static covey_future *channel_future_create(channel_outlet *outlet)
{
    static const future_kind kind = {.destroy = channel_future_destroy,
                                     .cancel = channel_future_cancel};
    channel_future *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    future_init(&made->future, &kind, NULL);
    made->outlet = outlet;
    return &made->future;
}

static void channel_future_detach(covey_future *future)
{
    channel_future *self = CONTAINER_OF(future, channel_future, future);
    lock_take(&self->lock);
    self->outlet = NULL;
    lock_drop(&self->lock);
}

/* ---- Creating ---- */

/* `most` is a limit that the other numbers set: it cuts a default down, and refuses a choice. */
static covey_status number_choose(const char *name, uint64_t given, setting_id id, uint64_t most,
                                  uint64_t *number)
{
    const setting_row *row = &setting_rows[id];
    int64_t least, highest;
    COVEY_TRY(setting_parse(row->kind, row->least, &least));
    COVEY_TRY(setting_parse(row->kind, row->most, &highest));
    most = most < (uint64_t)highest ? most : (uint64_t)highest;
    uint64_t value = given ? given : (uint64_t)setting_number(id);
    if (!given && value > most)
        value = most;
    if (value < (uint64_t)least || value > most || (value & (value - 1)))
        return fail(COVEY_INVALID,
                    "the channel's %s is %" PRIu64 ": it must be a power of two from %" PRId64
                    " to %" PRIu64,
                    given ? name : row->variable, value, least, most);
    *number = value;
    return COVEY_OK;
}

static covey_status ring_choose(const covey_channel_options *options, covey_ring *ring)
{
    uint64_t depth, lanes;
    COVEY_TRY(number_choose("ring_bytes", options->ring_bytes, SETTING_CHANNEL_RING_BYTES,
                            UINT64_MAX, &ring->bytes));
    COVEY_TRY(number_choose("depth", options->depth, SETTING_CHANNEL_DEPTH, ring->bytes, &depth));
    COVEY_TRY(number_choose("lanes (at most its depth)", options->lanes, SETTING_CHANNEL_LANES,
                            depth, &lanes));
    COVEY_TRY(number_choose("signal_bytes (at most ring_bytes / depth)", options->signal_bytes,
                            SETTING_CHANNEL_SIGNAL_BYTES, ring->bytes / depth,
                            &ring->signal_bytes));
    ring->slot_log2 = (uint32_t)__builtin_ctzll(ring->bytes / depth);
    ring->lanes = (uint32_t)lanes;
    return COVEY_OK;
}

/*
 * A counter's write queues behind the data that is in flight. If that were the whole ring, the
 * receiver would hear of nothing until the network had run dry.
 */
static uint64_t flight_limit(const covey_ring *ring)
{
    uint64_t share = ring->bytes / 4;
    return share > LEAST_FLIGHT_LIMIT ? share : LEAST_FLIGHT_LIMIT;
}

/* Nobody waits for the drops: a peer whose kernels store here delays only the memory's release. */
static void channel_destroy(channel_outlet *outlet)
{
    covey_channel *channel = CONTAINER_OF(outlet, covey_channel, outlet);
    covey_status status = outlet_explain(outlet, outlet->outcome);
    char message[2 * OUTLET_CAUSE_BYTES];
    (void)snprintf(message, sizeof message, "%s", error_for(status));
    covey_future *closing = channel->closing;
    if (closing) {
        channel_future_detach(closing);
        if (status == COVEY_CANCELLED && word_load(&outlet->board->aborted) == COVEY_DEADLINE)
            status = COVEY_DEADLINE;
    }
    covey_future_release(covey_buffer_drop(channel->incoming, COVEY_FOREVER));
    covey_future_release(covey_buffer_drop(channel->staging, COVEY_FOREVER));
    covey_future_release(covey_buffer_drop(outlet->buffer, COVEY_FOREVER));
    free(channel);
    if (closing)
        (void)future_end(closing, status, message);
    covey_future_release(closing);
}

static covey_status channel_init(covey_channel *channel, covey_transport *transport,
                                 const covey_channel_options *options)
{
    COVEY_TRY(outlet_init(&channel->outlet, transport, channel_destroy));
    COVEY_TRY(ring_choose(options, &channel->ring));
    channel->outlet.most_in_flight = flight_limit(&channel->ring);
    channel->window = options->window;
    if (options->window && !(covey_buffer_handle(options->window)->access & COVEY_WRITE))
        return fail(COVEY_DENIED, "the channel's window must be registered with COVEY_WRITE");
    channel->default_timeout = setting_number(SETTING_TRANSFER_TIMEOUT);
    channel->spin = setting_number(SETTING_SPIN);
    for (size_t role = 0; role < COVEY_ROLE_TOTAL; role++) {
        channel->ops[role].channel = channel;
        channel->ops[role].waiting = (backoff){.bell = &channel->outlet.bell};
    }
    COVEY_TRY(random_id(&channel->id));
    COVEY_TRY(covey_buffer_alloc(transport, channel->ring.bytes, NULL, &channel->staging));
    covey_buffer_disown(channel->staging);
    COVEY_TRY(covey_buffer_alloc(
        transport, channel->ring.bytes,
        COVEY_OPTIONS(covey_buffer_options, .device = options->ring_device), &channel->incoming));
    covey_buffer_disown(channel->incoming);
    /* A close cannot go without: only its end says that the sources and the transport are free. */
    channel->closing = channel_future_create(&channel->outlet);
    return channel->closing ? COVEY_OK : fail_no_memory();
}

covey_status covey_channel_create(covey_transport *transport, const covey_channel_options *options,
                                  covey_channel **channel)
{
    covey_channel_options chosen;
    COVEY_TRY(options_copy(options, sizeof chosen, &chosen));
    if (!transport || !channel)
        return fail(COVEY_INVALID, "the transport or the place for the channel is NULL");
    covey_channel *made = aligned_alloc(_Alignof(covey_channel), sizeof *made);
    if (!made)
        return fail_no_memory();
    memset(made, 0, sizeof *made);
    covey_status status = channel_init(made, transport, &chosen);
    if (status != COVEY_OK) {
        char message[OUTLET_CAUSE_BYTES];
        (void)snprintf(message, sizeof message, "%s", covey_error());
        outlet_release(&made->outlet);
        return fail(status, "%s", message);
    }
    *channel = made;
    return COVEY_OK;
}

/* ---- Offers ---- */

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

covey_status covey_channel_bind(covey_channel *channel, uint8_t bytes[COVEY_CHANNEL_BIND_BYTES],
                                size_t *length)
{
    if (!channel || !bytes || !length)
        return fail(COVEY_INVALID, "the channel or the place for its bytes is NULL");
    uint8_t transport[COVEY_BIND_BYTES], handles[3][COVEY_HANDLE_BYTES];
    Wire__ChannelOffer offer = WIRE__CHANNEL_OFFER__INIT;
    offer.version = PROTOCOL_VERSION;
    offer.id = channel->id;
    offer.ring_bytes = channel->ring.bytes;
    offer.signal_bytes = channel->ring.signal_bytes;
    offer.depth = (uint32_t)(channel->ring.bytes >> channel->ring.slot_log2);
    offer.lanes = channel->ring.lanes;
    offer.transport.data = transport;
    COVEY_TRY(transport_bind_in_job(channel->outlet.transport, transport, &offer.transport.len));
    COVEY_TRY(handle_encode(channel->outlet.buffer, handles[0], &offer.board));
    COVEY_TRY(handle_encode(channel->incoming, handles[1], &offer.ring));
    COVEY_TRY(handle_encode(channel->window, handles[2], &offer.window));
    if (wire__channel_offer__get_packed_size(&offer) > COVEY_CHANNEL_BIND_BYTES)
        return fail(COVEY_LIMIT, "the channel's addresses do not fit in its bytes");
    *length = wire__channel_offer__pack(&offer, bytes);
    return COVEY_OK;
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

static covey_status offer_read(covey_channel *channel, const Wire__ChannelOffer *offer)
{
    channel_outlet *outlet = &channel->outlet;
    const covey_ring *ring = &channel->ring;
    if (offer->version && offer->version != PROTOCOL_VERSION)
        return fail(COVEY_INCOMPATIBLE,
                    "the peer's channel speaks version %u, and this one version %u", offer->version,
                    PROTOCOL_VERSION);
    outlet->peer_window = (covey_handle){0};
    if (!offer->version || !offer->id ||
        covey_handle_from_bytes(offer->board.data, offer->board.len, &outlet->peer_board) ||
        covey_handle_from_bytes(offer->ring.data, offer->ring.len, &outlet->peer_ring) ||
        (offer->window.len &&
         covey_handle_from_bytes(offer->window.data, offer->window.len, &outlet->peer_window)) ||
        outlet->peer_ring.bytes != offer->ring_bytes ||
        outlet->peer_board.bytes < sizeof outlet->board->counters)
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

/* ---- Connecting: reach the peer's transport, claim its board, then attach its ring ---- */

static covey_channel *step_channel(outlet_flight *step)
{
    return CONTAINER_OF(step, covey_channel, connect_step);
}

static covey_transfer_options step_options(const covey_channel *channel)
{
    int64_t deadline = channel->connect_deadline, now = clock_now();
    covey_duration left = deadline > now ? deadline - now : 1;
    return (covey_transfer_options){.size = sizeof(covey_transfer_options),
                                    .timeout = deadline == COVEY_FOREVER ? deadline : left};
}

static void step_start(covey_channel *channel, covey_future *future,
                       void (*ended)(outlet_flight *step, covey_future *future))
{
    channel->connect_step.ended = ended;
    outlet_track(&channel->outlet, &channel->connect_step, future);
}

static void connect_end(covey_channel *channel, covey_status status)
{
    covey_future *connecting = channel->connecting;
    channel_future_detach(connecting);
    char message[OUTLET_CAUSE_BYTES];
    (void)snprintf(message, sizeof message, "cannot connect the channel: %s", error_for(status));
    if (status != COVEY_OK)
        outlet_abort(&channel->outlet, status);
    atomic_store(&channel->state, status == COVEY_OK ? CHANNEL_CONNECTED : CHANNEL_FAILED);
    (void)future_end(connecting, status, message);
    covey_future_release(connecting);
}

/* A quick peer may connect, send and close before this end connects; what it sent is still read. */
static bool peer_has_closed(const covey_channel *channel)
{
    uint64_t claim = word_load(&channel->outlet.board->counters[COVEY_COUNTER_CLAIM]);
    return outlet_verdict(&channel->outlet) == COVEY_STOPPED &&
           (!claim || claim == channel->peer_id);
}

static void ring_attached(outlet_flight *step, covey_future *future)
{
    covey_channel *channel = step_channel(step);
    covey_status status = covey_wait_for(future, 0);
    connect_end(channel, peer_has_closed(channel) ? COVEY_OK : status);
}

/* Two ends that wrote to one ring would mix their bytes, so each board takes only one name. */
static covey_status claims_check(covey_channel *channel, covey_future *swap)
{
    uint64_t theirs = 0, ours = 0;
    covey_status status = covey_wait_for(swap, 0);
    if (status == COVEY_OK)
        status = covey_atomic_result(swap, &theirs);
    if (status != COVEY_OK && status != COVEY_NOT_IMPLEMENTED)
        return status;
    if (theirs && theirs != channel->id)
        return fail(COVEY_INVALID, "the peer's end is connected to another");
    (void)__atomic_compare_exchange_n(&channel->outlet.board->counters[COVEY_COUNTER_CLAIM].value,
                                      &ours, channel->peer_id, false, __ATOMIC_ACQ_REL,
                                      __ATOMIC_ACQUIRE);
    if (ours && ours != channel->peer_id)
        return fail(COVEY_INVALID, "an end other than the peer's has connected to this one");
    return COVEY_OK;
}

/* The first write sets the path up, which may wait for running kernels: have it over with now. */
static void board_claimed(outlet_flight *step, covey_future *future)
{
    covey_channel *channel = step_channel(step);
    covey_status status = claims_check(channel, future);
    if (status != COVEY_OK) {
        connect_end(channel, peer_has_closed(channel) ? COVEY_OK : status);
        return;
    }
    outlet_open(&channel->outlet);
    covey_transfer_options options = step_options(channel);
    covey_view byte = {channel->staging, 0, 1, COVEY_READ};
    step_start(channel, covey_write(byte, &channel->outlet.peer_ring, 0, &options), ring_attached);
}

static void transport_reached(outlet_flight *step, covey_future *future)
{
    covey_channel *channel = step_channel(step);
    if (future_status(future) != COVEY_OK) {
        ring_attached(step, future);
        return;
    }
    covey_transfer_options options = step_options(channel);
    step_start(channel,
               covey_compare_swap(channel->outlet.transport, &channel->outlet.peer_board,
                                  CLAIM_OFFSET, 0, channel->id, &options),
               board_claimed);
}

static covey_status connect_start(covey_channel *channel, const void *bytes, size_t length,
                                  covey_duration timeout, arena *memory, covey_future **future)
{
    Wire__ChannelOffer *offer;
    if (!bytes || length > COVEY_CHANNEL_BIND_BYTES ||
        decode_message(&wire__channel_offer__descriptor, bytes, length, memory, &offer))
        return fail(COVEY_CORRUPT, "these are not the bytes that covey_channel_bind() gives");
    COVEY_TRY(offer_read(channel, offer));
    *future = channel->connecting = channel_future_create(&channel->outlet);
    if (!*future)
        return fail_no_memory();
    channel->connect_deadline = clock_after(channel_timeout(channel, timeout));
    step_start(channel,
               covey_transport_connect(channel->outlet.transport, offer->transport.data,
                                       offer->transport.len, timeout, NULL),
               transport_reached);
    return COVEY_OK;
}

covey_future *covey_channel_connect(covey_channel *channel, const void *bytes, size_t length,
                                    covey_duration timeout)
{
    covey_status status = channel_enter(channel, CHANNEL_NEW, CHANNEL_CONNECTING);
    if (status != COVEY_OK)
        return future_ended(status);
    arena memory = {0};
    covey_future *future = NULL;
    status = connect_start(channel, bytes, length, timeout, &memory, &future);
    arena_clear(&memory);
    if (status == COVEY_OK)
        return future;
    atomic_store(&channel->state, CHANNEL_NEW);
    return future_ended(status);
}

/* ---- Closing ---- */

void covey_channel_abort(covey_channel *channel)
{
    if (channel)
        outlet_abort(&channel->outlet, fail(COVEY_CANCELLED, "covey_channel_abort() was called"));
}

covey_future *covey_channel_close(covey_channel *channel, covey_duration timeout)
{
    if (!channel)
        return future_ended(COVEY_OK);
    channel_outlet *outlet = &channel->outlet;
    channel_state state = atomic_load(&channel->state);
    if (state == CHANNEL_LENT || state == CHANNEL_CONNECTING)
        outlet_abort(outlet, fail(COVEY_CANCELLED, "it was closed while %s",
                                  state == CHANNEL_LENT ? "lent to kernels" : "connecting"));
    if (state == CHANNEL_LENT)
        channel_take_back(channel);
    covey_future *closing = channel->closing;
    outlet_close(outlet, channel_timeout(channel, timeout));
    outlet_release(outlet);
    return closing;
}

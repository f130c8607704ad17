/* Creating, connecting and closing a channel end. */
#include "base/clock.h"
#include "base/decode.h"
#include "base/random.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/channel/channel.h"
#include "rdma/channel/offer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_FLIGHT_LIMIT ((uint64_t)16 << 10)
#define OWNER_FAILED "the actor that made it failed before covey_channel_disown() was called"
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
    channel_state state = atomic_load(&channel->state);
    if (state == from &&
        (from == to || atomic_compare_exchange_strong(&channel->state, &state, to)))
        return COVEY_OK;
    return fail(COVEY_INVALID, "the channel %s", doing[state]);
}

covey_status channel_hold(covey_channel *channel)
{
    if (!channel)
        return fail(COVEY_INVALID, "the channel is NULL");
    if (sender_try_retain(&channel->sender))
        return COVEY_OK;
    return fail(COVEY_CANCELLED, "the channel was aborted: " OWNER_FAILED);
}

/* ---- The futures of a connect and a close ---- */

/* It may outlive its channel, which it reaches only under `lock` while the work is open. */
typedef struct {
    covey_future future;
    small_lock lock;
    channel_sender *sender;
} channel_future;

static void channel_future_destroy(covey_future *future)
{
    free(CONTAINER_OF(future, channel_future, future));
}

static void channel_future_cancel(covey_future *future)
{
    channel_future *self = CONTAINER_OF(future, channel_future, future);
    lock_take(&self->lock);
    channel_sender *sender = self->sender;
    bool open = sender && sender_try_retain(sender);
    lock_drop(&self->lock);
    if (!open)
        return;
    sender_abandon(sender, fail(COVEY_CANCELLED, "its connect or close was cancelled"));
    sender_release(sender);
}

static covey_future *channel_future_create(channel_sender *sender)
{
    static const future_kind kind = {.destroy = channel_future_destroy,
                                     .cancel = channel_future_cancel};
    channel_future *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    future_init(&made->future, &kind, NULL);
    made->sender = sender;
    return &made->future;
}

static void channel_future_detach(covey_future *future)
{
    channel_future *self = CONTAINER_OF(future, channel_future, future);
    lock_take(&self->lock);
    self->sender = NULL;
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
    return ring->bytes / 4 > LEAST_FLIGHT_LIMIT ? ring->bytes / 4 : LEAST_FLIGHT_LIMIT;
}

static void owned_destroy(resource *item)
{
    covey_channel *channel = CONTAINER_OF(item, covey_channel, owned);
    covey_future_release(channel->closing);
    covey_future_release(channel->released);
    free(channel);
}

/* Nobody waits for the drops: a peer whose kernels store here delays only the memory's release. */
static void channel_destroy(channel_sender *sender)
{
    covey_channel *channel = CONTAINER_OF(sender, covey_channel, sender);
    covey_status status = sender_explain(sender, sender->outcome);
    char message[2 * SENDER_CAUSE_BYTES];
    (void)snprintf(message, sizeof message, "%s", error_for(status));
    covey_future *closing = channel->closing, *released = channel->released;
    if (closing) {
        channel_future_detach(closing);
        if (status == COVEY_CANCELLED && word_load(&sender->board->aborted) == COVEY_DEADLINE)
            status = COVEY_DEADLINE;
    }
    covey_future_release(covey_buffer_drop(channel->incoming, COVEY_FOREVER));
    covey_future_release(covey_buffer_drop(channel->staging, COVEY_FOREVER));
    covey_future_release(covey_buffer_drop(sender->buffer, COVEY_FOREVER));
    for (size_t role = 0; role < COVEY_ROLE_TOTAL; role++)
        mark_clear(&channel->ops[role].ready);
    resource_release(&channel->owned);
    if (released)
        (void)future_end(released, COVEY_OK, NULL);
    covey_future_release(released);
    if (closing)
        (void)future_end(closing, status, message);
    covey_future_release(closing);
}

/* The program's close, or that of the owner's failure, which aborts first. */
static covey_future *owned_drop(resource *item, covey_duration timeout)
{
    covey_channel *channel = CONTAINER_OF(item, covey_channel, owned);
    channel_sender *sender = &channel->sender;
    channel_state state = atomic_load(&channel->state);
    if (item->dropped) {
        sender_abort(sender, fail(COVEY_CANCELLED, OWNER_FAILED));
        timeout = setting_number(SETTING_LEASE);
    } else if (state == CHANNEL_LENT || state == CHANNEL_CONNECTING) {
        sender_abort(sender, fail(COVEY_CANCELLED, "it was closed while %s",
                                  state == CHANNEL_LENT ? "lent to kernels" : "connecting"));
    }
    channel->given_up = true;
    channel_take_back(channel);
    covey_future *released = covey_future_retain(channel->released);
    sender_close(sender, channel_timeout(channel, timeout));
    sender_release(sender);
    return released;
}

static const resource_kind channel_kind = {owned_drop, owned_destroy};

static covey_status channel_init(covey_channel *channel, covey_transport *transport,
                                 const covey_channel_options *options)
{
    COVEY_TRY(sender_init(&channel->sender, transport, channel_destroy));
    COVEY_TRY(ring_choose(options, &channel->ring));
    channel->sender.most_in_flight = flight_limit(&channel->ring);
    channel->window = options->window;
    if (options->window && !(covey_buffer_handle(options->window)->access & COVEY_WRITE))
        return fail(COVEY_DENIED, "the channel's window must be registered with COVEY_WRITE");
    channel->default_timeout = setting_number(SETTING_TRANSFER_TIMEOUT);
    channel->spin = setting_number(SETTING_SPIN);
    for (size_t role = 0; role < COVEY_ROLE_TOTAL; role++) {
        channel->ops[role].channel = channel;
        channel->ops[role].waiting = (backoff){.bell = &channel->sender.bell};
    }
    COVEY_TRY(random_id(&channel->id));
    COVEY_TRY(covey_buffer_alloc(transport, channel->ring.bytes, NULL, &channel->staging));
    covey_buffer_disown(channel->staging);
    COVEY_TRY(covey_buffer_alloc(
        transport, channel->ring.bytes,
        COVEY_OPTIONS(covey_buffer_options, .device = options->ring_device), &channel->incoming));
    covey_buffer_disown(channel->incoming);
    /* A close cannot go without: only its end says that the sources and the transport are free. */
    channel->closing = channel_future_create(&channel->sender);
    if (channel->closing)
        channel->closing->uninterruptible = true;
    channel->released = future_create(NULL);
    return channel->closing && channel->released ? COVEY_OK : fail_no_memory();
}

covey_status covey_channel_create(covey_transport *transport, const covey_channel_options *options,
                                  covey_channel **channel)
{
    covey_channel_options chosen;
    COVEY_TRY(options_copy(options, sizeof chosen, &chosen));
    if (!transport || !channel)
        return fail(COVEY_INVALID, "the transport or the place for the channel is NULL");
    resource_owner *owner;
    COVEY_TRY(owner_for_new(transport, &owner));
    covey_channel *made = aligned_alloc(_Alignof(covey_channel), sizeof *made);
    if (!made)
        return fail_no_memory();
    memset(made, 0, sizeof *made);
    made->owned = resource_make(&channel_kind, transport);
    covey_status status = channel_init(made, transport, &chosen);
    if (status != COVEY_OK) {
        char message[SENDER_CAUSE_BYTES];
        (void)snprintf(message, sizeof message, "%s", covey_error());
        sender_release(&made->sender);
        return fail(status, "%s", message);
    }
    resource_own(&made->owned, owner);
    *channel = made;
    return COVEY_OK;
}

void covey_channel_disown(covey_channel *channel)
{
    if (channel)
        resource_disown(&channel->owned);
}

/* ---- Connecting: reach the peer's transport, claim its board, then attach its ring ---- */

static covey_channel *step_channel(tracked_future *step)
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
                       void (*ended)(tracked_future *step, covey_future *future))
{
    channel->connect_step.ended = ended;
    sender_track(&channel->sender, &channel->connect_step, future);
}

static void connect_end(covey_channel *channel, covey_status status)
{
    covey_future *connecting = channel->connecting;
    channel_future_detach(connecting);
    char message[SENDER_CAUSE_BYTES];
    (void)snprintf(message, sizeof message, "cannot connect the channel: %s", error_for(status));
    if (status != COVEY_OK)
        sender_abort(&channel->sender, status);
    atomic_store(&channel->state, status == COVEY_OK ? CHANNEL_CONNECTED : CHANNEL_FAILED);
    (void)future_end(connecting, status, message);
    covey_future_release(connecting);
}

/* A quick peer may connect, send and close before this end connects; what it sent is still read. */
static bool peer_has_closed(const covey_channel *channel)
{
    uint64_t claim = word_load(&channel->sender.board->counters[COVEY_COUNTER_CLAIM]);
    return sender_verdict(&channel->sender) == COVEY_STOPPED &&
           (!claim || claim == channel->peer_id);
}

static void ring_attached(tracked_future *step, covey_future *future)
{
    covey_channel *channel = step_channel(step);
    covey_status status = covey_wait_for(future, 0);
    connect_end(channel, peer_has_closed(channel) ? COVEY_OK : status);
}

/* Two ends that wrote to one ring would mix their bytes, so a board accepts only one peer's id. */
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
    (void)__atomic_compare_exchange_n(&channel->sender.board->counters[COVEY_COUNTER_CLAIM].value,
                                      &ours, channel->peer_id, false, __ATOMIC_ACQ_REL,
                                      __ATOMIC_ACQUIRE);
    if (ours && ours != channel->peer_id)
        return fail(COVEY_INVALID, "an end other than the peer's has connected to this one");
    return COVEY_OK;
}

/*
 * The first write sets the path up, which may wait for running kernels. So write one byte now,
 * before any kernel can be waiting on this channel.
 */
static void board_claimed(tracked_future *step, covey_future *future)
{
    covey_channel *channel = step_channel(step);
    covey_status status = claims_check(channel, future);
    if (status != COVEY_OK) {
        connect_end(channel, peer_has_closed(channel) ? COVEY_OK : status);
        return;
    }
    sender_open(&channel->sender);
    covey_transfer_options options = step_options(channel);
    covey_view byte = {channel->staging, 0, 1, COVEY_READ};
    step_start(channel, covey_write(byte, &channel->sender.peer_ring, 0, &options), ring_attached);
}

static void transport_reached(tracked_future *step, covey_future *future)
{
    covey_channel *channel = step_channel(step);
    if (future_status(future) != COVEY_OK) {
        ring_attached(step, future);
        return;
    }
    covey_transfer_options options = step_options(channel);
    step_start(channel,
               covey_compare_swap(channel->sender.transport, &channel->sender.peer_board,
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
    COVEY_TRY(channel_offer_read(channel, offer));
    *future = channel->connecting = channel_future_create(&channel->sender);
    if (!*future)
        return fail_no_memory();
    channel->connect_deadline = clock_after(channel_timeout(channel, timeout));
    step_start(channel,
               covey_transport_connect(channel->sender.transport, offer->transport.data,
                                       offer->transport.len, timeout, NULL),
               transport_reached);
    return COVEY_OK;
}

static covey_future *connect_held(covey_channel *channel, const void *bytes, size_t length,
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

covey_future *covey_channel_connect(covey_channel *channel, const void *bytes, size_t length,
                                    covey_duration timeout)
{
    covey_status status = channel_hold(channel);
    if (status != COVEY_OK)
        return future_ended(status);
    covey_future *future = connect_held(channel, bytes, length, timeout);
    (void)channel_unhold(channel, COVEY_OK);
    return future;
}

/* ---- Closing ---- */

void covey_channel_abort(covey_channel *channel)
{
    if (!channel || channel_hold(channel) != COVEY_OK)
        return;
    sender_abort(&channel->sender, fail(COVEY_CANCELLED, "covey_channel_abort() was called"));
    (void)channel_unhold(channel, COVEY_OK);
}

covey_future *covey_channel_close(covey_channel *channel, covey_duration timeout)
{
    if (!channel)
        return future_ended(COVEY_OK);
    covey_future *closing = covey_future_retain(channel->closing);
    covey_future_release(resource_drop(&channel->owned, timeout));
    return closing;
}

/* Handing an end to kernels, and taking it back. */
#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "rdma/channel/channel.h"
#include "rdma/channel/proxy.h"
#include "rdma/transfer/pin.h"

#include <covey/cuda.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    PEER_BOARD,
    PEER_RING,
    PEER_WINDOW,
    PEER_TOTAL
};

typedef struct lent_end {
    covey_channel *channel;
    covey_device device;
    covey_device_channel image; /* what goes to `on_device`, and comes back */
    covey_buffer *on_device;
    remote_pin *peer[PEER_TOTAL];
    void *pinned[COVEY_CHANNEL_MAX_SOURCES + 3]; /* with the board, the ring and staging */
    size_t pinned_count;
    channel_proxy proxy;
} lent_end;

/* Gives the address at which kernels reach one of this process's buffers. */
static covey_status buffer_reach(lent_end *lent, const covey_buffer *buffer, void **address)
{
    const covey_handle *handle = covey_buffer_handle(buffer);
    void *data = *address = covey_buffer_data(buffer);
    if (handle->device == lent->device || !handle->bytes)
        return COVEY_OK;
    if (handle->device != COVEY_HOST)
        return fail(COVEY_INVALID, "its ring or a source is on GPU %d, not on GPU %d",
                    handle->device - COVEY_GPU(0), lent->device - COVEY_GPU(0));
    covey_status status = covey_cuda_host_register(lent->device, data, handle->bytes, address);
    if (status == COVEY_OK) {
        lent->pinned[lent->pinned_count++] = data;
        return COVEY_OK;
    }
    covey_cuda_pointer_info info = {.size = sizeof info};
    bool pinned_already =
        covey_cuda_pointer_describe(data, &info) == COVEY_OK && info.kind == COVEY_CUDA_PINNED &&
        (uint64_t)((char *)data - (char *)info.base) + handle->bytes <= info.bytes;
    return pinned_already ? COVEY_OK : status;
}

static covey_status locals_reach(lent_end *lent, const covey_lend_options *options)
{
    covey_channel *channel = lent->channel;
    covey_device_channel *image = &lent->image;
    void *address;
    COVEY_TRY(buffer_reach(lent, channel->sender.buffer, &address));
    image->board = address;
    COVEY_TRY(buffer_reach(lent, channel->incoming, &address));
    image->incoming = address;
    for (size_t i = 0; i < options->source_count; i++) {
        covey_buffer *source = lent->proxy.sources[i] = options->sources[i];
        if (!source)
            return fail(COVEY_INVALID, "source %zu is NULL", i);
        COVEY_TRY(buffer_reach(lent, source, &address));
        image->sources[i] = (covey_source){address, covey_buffer_handle(source)->bytes};
    }
    image->source_count = options->source_count;
    return COVEY_OK;
}

/* ---- Direct stores ---- */

static void peer_invalidated(void *sender)
{
    sender_lose(sender, fail(COVEY_PEER_LOST, "it has died, or dropped the channel's window"));
}

static void peer_unmap(lent_end *lent)
{
    for (size_t i = 0; i < PEER_TOTAL; i++) {
        remote_unpin(lent->peer[i]);
        lent->peer[i] = NULL;
    }
}

/* Maps all three or none. Otherwise kernels and the proxy would both write a counter. */
static covey_status peer_map(lent_end *lent, covey_duration timeout)
{
    channel_sender *sender = &lent->channel->sender;
    const covey_handle *handles[PEER_TOTAL] = {&sender->peer_board, &sender->peer_ring,
                                               &sender->peer_window};
    char *addresses[PEER_TOTAL] = {0};
    for (size_t i = 0; i < PEER_TOTAL; i++) {
        if (!handles[i]->bytes)
            continue;
        COVEY_TRY(remote_pin_create(lent->on_device, handles[i], COVEY_WRITE,
                                    COVEY_OPTIONS(covey_transfer_options, .timeout = timeout),
                                    peer_invalidated, sender, &lent->peer[i]));
        addresses[i] = remote_pin_address(lent->peer[i]);
    }
    lent->image.peer_board = (covey_board *)addresses[PEER_BOARD];
    lent->image.outgoing = addresses[PEER_RING];
    lent->image.peer_window = addresses[PEER_WINDOW];
    return COVEY_OK;
}

/*
 * Waits for the host's earlier writes. One that arrived after a kernel's store to the same counter
 * would set the counter back.
 */
static covey_status writes_await(covey_channel *channel, covey_duration timeout)
{
    backoff waiting = {.bell = &channel->sender.bell, .spin = channel->spin};
    int64_t deadline = clock_after(timeout);
    while (!sender_is_quiet(&channel->sender) && sender_verdict(&channel->sender) == COVEY_OK) {
        if (clock_now() >= deadline)
            return fail(COVEY_DEADLINE, "the peer has not taken the host's earlier writes");
        backoff_pause(&waiting, deadline);
    }
    return COVEY_OK;
}

/* ---- Lending ---- */

static covey_status path_open(lent_end *lent, const covey_lend_options *options)
{
    covey_channel *channel = lent->channel;
    if (!options->proxy) {
        COVEY_TRY(writes_await(channel, options->timeout));
        if (peer_map(lent, options->timeout) == COVEY_OK)
            return COVEY_OK;
        log_write(COVEY_LOG_INFO, "a channel's kernels go through the proxy: %s", covey_error());
        peer_unmap(lent);
    }
    void *staging;
    COVEY_TRY(buffer_reach(lent, channel->staging, &staging));
    lent->image.outgoing = staging;
    lent->proxy.sender = &channel->sender;
    lent->proxy.sources[COVEY_SOURCE_STAGING] = channel->staging;
    lent->proxy.sources[COVEY_SOURCE_BOARD] = channel->sender.buffer;
    lent->proxy.spin = SPINS_FOR_AN_ANSWER * channel->spin;
    return proxy_start(&lent->proxy);
}

static covey_status lent_open(lent_end *lent, covey_lend_options *options)
{
    covey_channel *channel = lent->channel;
    for (size_t role = 0; role < COVEY_ROLE_TOTAL; role++) {
        if (atomic_load(&channel->ops[role].open))
            return fail(COVEY_INVALID, "an operation has not taken its last step");
    }
    if (lent->device < COVEY_GPU(0))
        return fail(COVEY_INVALID, "the device must be a GPU, such as COVEY_GPU(0)");
    if (options->source_count > COVEY_CHANNEL_MAX_SOURCES)
        return fail(COVEY_LIMIT, "%zu sources are more than %d: register the whole allocation",
                    options->source_count, COVEY_CHANNEL_MAX_SOURCES);
    if (options->source_count && !options->sources)
        return fail(COVEY_INVALID, "the sources are NULL");
    options->timeout = channel_timeout(channel, options->timeout);

    covey_device_channel *image = &lent->image;
    *image = (covey_device_channel){.size = sizeof *image,
                                    .ring = channel->ring,
                                    .cursors = channel->cursors,
                                    .default_timeout = channel->default_timeout,
                                    .peer_window_bytes = channel->sender.peer_window.bytes};
    image->cursors.posted = sender_posted(&channel->sender);
    COVEY_TRY(covey_buffer_alloc(channel->sender.transport, sizeof *image,
                                 COVEY_OPTIONS(covey_buffer_options, .device = lent->device),
                                 &lent->on_device));
    covey_buffer_disown(lent->on_device);
    COVEY_TRY(locals_reach(lent, options));
    COVEY_TRY(path_open(lent, options));
    return covey_cuda_copy(covey_buffer_data(lent->on_device), image, sizeof *image);
}

static void lent_free(lent_end *lent)
{
    proxy_stop(&lent->proxy);
    peer_unmap(lent);
    while (lent->pinned_count)
        (void)covey_cuda_host_unregister(lent->device, lent->pinned[--lent->pinned_count]);
    /* Freeing GPU memory waits for kernels, so it should be over before the caller's next. */
    (void)covey_finish(covey_buffer_drop(lent->on_device, COVEY_FOREVER));
    free(lent);
}

static covey_status lend_held(covey_channel *channel, covey_device device,
                              covey_lend_options *options, covey_device_channel **result)
{
    COVEY_TRY(channel_enter(channel, CHANNEL_CONNECTED, CHANNEL_LENT));
    lent_end *lent = calloc(1, sizeof *lent);
    covey_status status = lent ? COVEY_OK : fail_no_memory();
    if (lent) {
        lent->channel = channel;
        lent->device = device;
        status = lent_open(lent, options);
    }
    if (status == COVEY_OK) {
        covey_device_channel *on_device = covey_buffer_data(lent->on_device);
        channel->direct = lent->image.peer_board;
        /*
         * If the owner fails, owned_drop() sets `given_up` and then takes `lent`. This does the
         * reverse, so at least one of the two takes the end back.
         */
        channel->lent = lent;
        if (channel->given_up) {
            channel_take_back(channel);
            return sender_explain(&channel->sender, COVEY_CANCELLED);
        }
        *result = on_device;
        return COVEY_OK;
    }
    char message[2 * SENDER_CAUSE_BYTES];
    (void)snprintf(message, sizeof message, "%s", error_for(status));
    if (lent)
        lent_free(lent);
    atomic_store(&channel->state, CHANNEL_CONNECTED);
    return fail(status, "cannot lend the channel: %s", message);
}

covey_status covey_channel_lend(covey_channel *channel, covey_device device,
                                const covey_lend_options *options, covey_device_channel **lent)
{
    covey_lend_options chosen;
    COVEY_TRY(options_copy(options, sizeof chosen, &chosen));
    COVEY_TRY(channel_may_block());
    if (!lent)
        return fail(COVEY_INVALID, "the place for the lent end is NULL");
    COVEY_TRY(channel_hold(channel));
    return channel_unhold(channel, lend_held(channel, device, &chosen, lent));
}

bool covey_channel_direct(const covey_channel *channel)
{
    return channel && channel->lent && channel->direct;
}

/* ---- Taking back ---- */

static covey_status cursors_fetch(lent_end *lent)
{
    covey_device_channel *image = &lent->image;
    COVEY_TRY(covey_cuda_device_wait(lent->device));
    COVEY_TRY(covey_cuda_copy(image, covey_buffer_data(lent->on_device), sizeof *image));
    for (size_t role = 0; role < COVEY_ROLE_TOTAL; role++) {
        if (image->open[role])
            return fail(COVEY_INVALID, "a kernel ended before an operation's last step");
    }
    lent->channel->cursors = image->cursors;
    return COVEY_OK;
}

void channel_take_back(covey_channel *channel)
{
    lent_end *lent = atomic_exchange(&channel->lent, NULL);
    if (!lent)
        return;
    covey_status status = cursors_fetch(lent);
    if (status != COVEY_OK)
        sender_abort(&channel->sender, status);
    lent_free(lent);
    (void)sender_notice_abort(&channel->sender);
    atomic_store(&channel->state, CHANNEL_CONNECTED);
}

static covey_status reclaim_held(covey_channel *channel)
{
    COVEY_TRY(channel_enter(channel, CHANNEL_LENT, CHANNEL_LENT));
    channel_take_back(channel);
    COVEY_TRY(covey_channel_drain(channel, 0));
    covey_status verdict = sender_verdict(&channel->sender);
    return verdict == COVEY_STOPPED ? COVEY_OK : sender_explain(&channel->sender, verdict);
}

covey_status covey_channel_reclaim(covey_channel *channel)
{
    COVEY_TRY(channel_may_block());
    COVEY_TRY(channel_hold(channel));
    return channel_unhold(channel, reclaim_held(channel));
}

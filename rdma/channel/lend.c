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

typedef struct channel_loan {
    covey_channel *channel;
    covey_device device;
    covey_device_channel image; /* what goes to `on_device`, and comes back */
    covey_buffer *on_device;
    remote_pin *peer[PEER_TOTAL];
    void *pinned[COVEY_CHANNEL_MAX_SOURCES + 3]; /* with the board, the ring and staging */
    size_t pinned_count;
    channel_proxy proxy;
} channel_loan;

/* Gives the address that the loan's kernels use for one of this process's buffers. */
static covey_status buffer_reach(channel_loan *loan, const covey_buffer *buffer, void **address)
{
    const covey_handle *handle = covey_buffer_handle(buffer);
    void *data = *address = covey_buffer_data(buffer);
    if (handle->device == loan->device || !handle->bytes)
        return COVEY_OK;
    if (handle->device != COVEY_HOST)
        return fail(COVEY_INVALID, "its ring or a source is on GPU %d, not on GPU %d",
                    handle->device - COVEY_GPU(0), loan->device - COVEY_GPU(0));
    covey_status status = covey_cuda_host_register(loan->device, data, handle->bytes, address);
    if (status == COVEY_OK) {
        loan->pinned[loan->pinned_count++] = data;
        return COVEY_OK;
    }
    covey_cuda_pointer_info info = {.size = sizeof info};
    bool pinned_already =
        covey_cuda_pointer_describe(data, &info) == COVEY_OK && info.kind == COVEY_CUDA_PINNED &&
        (uint64_t)((char *)data - (char *)info.base) + handle->bytes <= info.bytes;
    return pinned_already ? COVEY_OK : status;
}

static covey_status locals_reach(channel_loan *loan, const covey_lend_options *options)
{
    covey_channel *channel = loan->channel;
    covey_device_channel *image = &loan->image;
    void *address;
    COVEY_TRY(buffer_reach(loan, channel->outlet.buffer, &address));
    image->board = address;
    COVEY_TRY(buffer_reach(loan, channel->incoming, &address));
    image->incoming = address;
    for (size_t i = 0; i < options->source_count; i++) {
        covey_buffer *source = loan->proxy.sources[i] = options->sources[i];
        if (!source)
            return fail(COVEY_INVALID, "source %zu is NULL", i);
        COVEY_TRY(buffer_reach(loan, source, &address));
        image->sources[i] = (covey_source){address, covey_buffer_handle(source)->bytes};
    }
    image->source_count = options->source_count;
    return COVEY_OK;
}

/* ---- Direct stores ---- */

static void peer_recalled(void *outlet)
{
    outlet_lose(outlet, fail(COVEY_PEER_LOST, "it has died, or dropped the channel's window"));
}

static void peer_unmap(channel_loan *loan)
{
    for (size_t i = 0; i < PEER_TOTAL; i++) {
        remote_unpin(loan->peer[i]);
        loan->peer[i] = NULL;
    }
}

/* All or nothing, so that no counter has two writers. */
static covey_status peer_map(channel_loan *loan, covey_duration timeout)
{
    channel_outlet *outlet = &loan->channel->outlet;
    const covey_handle *handles[PEER_TOTAL] = {&outlet->peer_board, &outlet->peer_ring,
                                               &outlet->peer_window};
    char *addresses[PEER_TOTAL] = {0};
    for (size_t i = 0; i < PEER_TOTAL; i++) {
        if (!handles[i]->bytes)
            continue;
        COVEY_TRY(remote_pin_create(loan->on_device, handles[i],
                                    COVEY_OPTIONS(covey_transfer_options, .timeout = timeout),
                                    peer_recalled, outlet, &loan->peer[i]));
        addresses[i] = remote_pin_address(loan->peer[i]);
    }
    loan->image.peer_board = (covey_board *)addresses[PEER_BOARD];
    loan->image.outgoing = addresses[PEER_RING];
    loan->image.peer_window = addresses[PEER_WINDOW];
    return COVEY_OK;
}

/* A counter's write that landed after a kernel's store would put the counter back. */
static covey_status writes_await(covey_channel *channel, covey_duration timeout)
{
    backoff waiting = {.bell = &channel->outlet.bell, .spin = channel->spin};
    int64_t deadline = clock_after(timeout);
    while (!outlet_is_quiet(&channel->outlet) && outlet_verdict(&channel->outlet) == COVEY_OK) {
        if (clock_now() >= deadline)
            return fail(COVEY_DEADLINE, "the peer has not taken the host's earlier writes");
        backoff_pause(&waiting, deadline);
    }
    return COVEY_OK;
}

/* ---- Lending ---- */

static covey_status path_open(channel_loan *loan, const covey_lend_options *options)
{
    covey_channel *channel = loan->channel;
    if (!options->proxy) {
        COVEY_TRY(writes_await(channel, options->timeout));
        if (peer_map(loan, options->timeout) == COVEY_OK)
            return COVEY_OK;
        log_write(COVEY_LOG_INFO, "a channel's kernels go through the proxy: %s", covey_error());
        peer_unmap(loan);
    }
    void *staging;
    COVEY_TRY(buffer_reach(loan, channel->staging, &staging));
    loan->image.outgoing = staging;
    loan->proxy.outlet = &channel->outlet;
    loan->proxy.sources[COVEY_SOURCE_STAGING] = channel->staging;
    loan->proxy.sources[COVEY_SOURCE_BOARD] = channel->outlet.buffer;
    loan->proxy.spin = SPINS_FOR_AN_ANSWER * channel->spin;
    return proxy_start(&loan->proxy);
}

static covey_status loan_open(channel_loan *loan, covey_lend_options *options)
{
    covey_channel *channel = loan->channel;
    for (size_t role = 0; role < COVEY_ROLE_TOTAL; role++) {
        if (atomic_load(&channel->ops[role].open))
            return fail(COVEY_INVALID, "an operation has not taken its last step");
    }
    if (loan->device < COVEY_GPU(0))
        return fail(COVEY_INVALID, "the device must be a GPU, such as COVEY_GPU(0)");
    if (options->source_count > COVEY_CHANNEL_MAX_SOURCES)
        return fail(COVEY_LIMIT, "%zu sources are more than %d: register the whole allocation",
                    options->source_count, COVEY_CHANNEL_MAX_SOURCES);
    if (options->source_count && !options->sources)
        return fail(COVEY_INVALID, "the sources are NULL");
    options->timeout = channel_timeout(channel, options->timeout);

    covey_device_channel *image = &loan->image;
    *image = (covey_device_channel){.size = sizeof *image,
                                    .ring = channel->ring,
                                    .cursors = channel->cursors,
                                    .default_timeout = channel->default_timeout,
                                    .peer_window_bytes = channel->outlet.peer_window.bytes};
    image->cursors.posted = outlet_posted(&channel->outlet);
    COVEY_TRY(covey_buffer_alloc(channel->outlet.transport, sizeof *image,
                                 COVEY_OPTIONS(covey_buffer_options, .device = loan->device),
                                 &loan->on_device));
    covey_buffer_disown(loan->on_device);
    COVEY_TRY(locals_reach(loan, options));
    COVEY_TRY(path_open(loan, options));
    return covey_cuda_copy(covey_buffer_data(loan->on_device), image, sizeof *image);
}

static void loan_free(channel_loan *loan)
{
    proxy_stop(&loan->proxy);
    peer_unmap(loan);
    while (loan->pinned_count)
        (void)covey_cuda_host_unregister(loan->device, loan->pinned[--loan->pinned_count]);
    /* Freeing GPU memory waits for kernels, so it should be over before the caller's next. */
    (void)covey_finish(covey_buffer_drop(loan->on_device, COVEY_FOREVER));
    free(loan);
}

static covey_status lend_held(covey_channel *channel, covey_device device,
                              covey_lend_options *options, covey_device_channel **lent)
{
    COVEY_TRY(channel_enter(channel, CHANNEL_CONNECTED, CHANNEL_LENT));
    channel_loan *loan = calloc(1, sizeof *loan);
    covey_status status = loan ? COVEY_OK : fail_no_memory();
    if (loan) {
        loan->channel = channel;
        loan->device = device;
        status = loan_open(loan, options);
    }
    if (status == COVEY_OK) {
        covey_device_channel *on_device = covey_buffer_data(loan->on_device);
        channel->direct = loan->image.peer_board;
        /* The owner's failure sets `given_up` and then takes `loan`, so one of us ends the loan. */
        channel->loan = loan;
        if (channel->given_up) {
            channel_take_back(channel);
            return outlet_explain(&channel->outlet, COVEY_CANCELLED);
        }
        *lent = on_device;
        return COVEY_OK;
    }
    char message[2 * OUTLET_CAUSE_BYTES];
    (void)snprintf(message, sizeof message, "%s", error_for(status));
    if (loan)
        loan_free(loan);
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
    return channel && channel->loan && channel->direct;
}

/* ---- Taking back ---- */

static covey_status cursors_fetch(channel_loan *loan)
{
    covey_device_channel *image = &loan->image;
    COVEY_TRY(covey_cuda_device_wait(loan->device));
    COVEY_TRY(covey_cuda_copy(image, covey_buffer_data(loan->on_device), sizeof *image));
    for (size_t role = 0; role < COVEY_ROLE_TOTAL; role++) {
        if (image->open[role])
            return fail(COVEY_INVALID, "a kernel ended before an operation's last step");
    }
    loan->channel->cursors = image->cursors;
    return COVEY_OK;
}

void channel_take_back(covey_channel *channel)
{
    channel_loan *loan = atomic_exchange(&channel->loan, NULL);
    if (!loan)
        return;
    covey_status status = cursors_fetch(loan);
    if (status != COVEY_OK)
        outlet_abort(&channel->outlet, status);
    loan_free(loan);
    (void)outlet_notice_abort(&channel->outlet);
    atomic_store(&channel->state, CHANNEL_CONNECTED);
}

static covey_status reclaim_held(covey_channel *channel)
{
    COVEY_TRY(channel_enter(channel, CHANNEL_LENT, CHANNEL_LENT));
    channel_take_back(channel);
    COVEY_TRY(covey_channel_drain(channel, 0));
    covey_status verdict = outlet_verdict(&channel->outlet);
    return verdict == COVEY_STOPPED ? COVEY_OK : outlet_explain(&channel->outlet, verdict);
}

covey_status covey_channel_reclaim(covey_channel *channel)
{
    COVEY_TRY(channel_may_block());
    COVEY_TRY(channel_hold(channel));
    return channel_unhold(channel, reclaim_held(channel));
}

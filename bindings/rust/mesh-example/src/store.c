/* A C actor that takes a tensor, and asks whoever wrote it whether it is right. */
#include "sync.pb-c.h"

#include <covey/covey.h>
#include <covey/transport.pb-c.h>

typedef struct {
    covey_buffer *buffer;
    uint64_t count;
} Store;

static covey_status on_open(covey_ctx *ctx, Store *self, const Sync__Open *open)
{
    covey_transport *transport;
    if (self->buffer || open->count > UINT32_MAX)
        return covey_fail(COVEY_INVALID, "a store holds one tensor, of under 2^32 elements");
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, open->count * sizeof(float), NULL, &self->buffer));
    self->count = open->count;
    Covey__Handle handle;
    covey_handle_to_message(covey_buffer_handle(self->buffer), &handle);
    return covey_reply(ctx, &handle.base);
}

static covey_status on_verify(covey_ctx *ctx, Store *self, const Sync__Verify *verify)
{
    (void)verify;
    const float *values = covey_buffer_data(self->buffer);
    Sync__Checksum checksum = SYNC__CHECKSUM__INIT;
    for (uint64_t i = 0; i < self->count; i++)
        checksum.value += (double)i * values[i];
    covey_future *verdict = covey_call(ctx, covey_sender(ctx), &checksum.base, COVEY_SECONDS(60));
    covey_token_forward(covey_keep(ctx), verdict);
    return COVEY_OK;
}

static void on_cleanup(covey_ctx *ctx, Store *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_buffer_drop(self->buffer, COVEY_FOREVER));
}

COVEY_ACTOR(store, Store, COVEY_ON(Sync__Open, sync__open, on_open),
            COVEY_ON(Sync__Verify, sync__verify, on_verify), COVEY_CLEANUP(on_cleanup));

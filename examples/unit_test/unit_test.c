/* An actor that owns a buffer, and its test, which needs no job and no other process. */
#include <covey/covey.h>
#include <covey/transport.pb-c.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    covey_buffer *buffer;
} Store;

static covey_status on_start(covey_ctx *ctx, Store *self, const Covey__Values *values)
{
    covey_transport *transport;
    size_t bytes = values->n_reals * sizeof *values->reals;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, bytes, NULL, &self->buffer));
    memcpy(covey_buffer_data(self->buffer), values->reals, bytes);
    return COVEY_OK;
}

/* Writes its values to the caller's buffer. */
static covey_status on_fetch(covey_ctx *ctx, Store *self, const Covey__Handle *message)
{
    covey_handle target;
    COVEY_TRY(covey_handle_from_message(message, &target));
    COVEY_TRY(covey_finish(covey_write(covey_buffer_view(self->buffer), &target, 0, NULL)));
    return covey_reply(ctx, NULL);
}

static void on_end(covey_ctx *ctx, Store *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    (void)covey_finish(covey_buffer_drop(self->buffer, 0));
}

COVEY_ACTOR(store, Store, COVEY_INIT(Covey__Values, covey__values, on_start),
            COVEY_ON(Covey__Handle, covey__handle, on_fetch), COVEY_CLEANUP(on_end),
            COVEY_DEDICATED);

static covey_status test_fetch(covey_ctx *root)
{
    Covey__Values values = COVEY__VALUES__INIT;
    values.reals = (double[]){1.5, 2.5};
    values.n_reals = 2;
    covey_ref actor;
    COVEY_TRY(covey_spawn(root, &store, COVEY_OPTIONS(covey_spawn_options, .init = &values.base),
                          &actor));

    covey_transport *transport;
    covey_buffer *buffer;
    Covey__Handle handle;
    COVEY_TRY(covey_transport_of(root, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, 2 * sizeof(double), NULL, &buffer));
    covey_handle_to_message(covey_buffer_handle(buffer), &handle);
    COVEY_TRY(covey_finish(covey_call(root, actor, &handle.base, COVEY_SECONDS(30))));

    const double *got = covey_buffer_data(buffer);
    if (got[0] != 1.5 || got[1] != 2.5)
        return covey_fail(COVEY_FAILED, "fetched %g and %g", got[0], got[1]);
    return covey_finish(covey_stop(root, actor));
}

int main(void)
{
    covey_runtime *runtime = NULL;
    covey_status status = covey_runtime_create(NULL, &runtime);
    if (status == COVEY_OK)
        status = test_fetch(covey_runtime_root(runtime));
    puts(status == COVEY_OK ? "passed" : covey_error());
    covey_runtime_destroy(runtime);
    return status != COVEY_OK;
}

/* Buffers, notifications and weights in a runtime that has joined no job. */
#include "tests/actor/rig.h"

#include <covey/tensors.pb-c.h>
#include <covey/transport.pb-c.h>
#include <covey/weights.h>

enum {
    TAG = 7
};

typedef struct {
    covey_buffer *buffer;
    covey_ref listener;
} Inbox;

/* Answers with a buffer's handle, and from then on tells the caller's port of each write. */
static covey_status on_open(covey_ctx *ctx, Inbox *self, const Order *order)
{
    covey_transport *transport;
    Covey__Handle handle;
    self->listener = covey_ref_from_message(order->to);
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, sizeof(int64_t), NULL, &self->buffer));
    COVEY_TRY(covey_receive_writes(ctx, TAG));
    covey_handle_to_message(covey_buffer_handle(self->buffer), &handle);
    return covey_reply(ctx, &handle.base);
}

static covey_status on_written(covey_ctx *ctx, Inbox *self, const Covey__Written *written)
{
    (void)written;
    return covey_send(ctx, self->listener, NUMBER(*(int64_t *)covey_buffer_data(self->buffer)));
}

COVEY_ACTOR(inbox, Inbox, COVEY_ON(Order, order, on_open),
            COVEY_ON(Covey__Written, covey__written, on_written));

static covey_transport *local_transport(void)
{
    covey_transport *transport;
    assert_ok(covey_transport_of(root, &transport));
    return transport;
}

Test(local_transport, notifies_an_actor_and_drops_its_buffers_when_it_is_killed)
{
    rig_start();
    covey_ref actor;
    covey_port *port;
    covey_handle target;
    assert_ok(covey_spawn(root, &inbox, NULL, &actor));
    assert_ok(covey_port_open(root, NULL, &port));
    COVEY_AUTO covey_future *opened = CALL(actor, ORDER(.to = REF(covey_port_ref(port))));
    assert_ok(covey_wait(opened));
    assert_ok(
        covey_handle_from_message(COVEY_REPLY(opened, 0, Covey__Handle, covey__handle), &target));
    cr_assert_arr_eq(target.host, "\0\0\0\0\0\0\0\0\0\0\xff\xff\x7f\0\0\1", sizeof target.host);

    covey_buffer *source;
    assert_ok(covey_buffer_alloc(local_transport(), sizeof(int64_t), NULL, &source));
    *(int64_t *)covey_buffer_data(source) = 42;
    const covey_transfer_options *notifying =
        COVEY_OPTIONS(covey_transfer_options, .notify = &(covey_notification){.tag = TAG});
    assert_ok(covey_finish(covey_write(covey_buffer_view(source), &target, 0, notifying)));
    cr_assert_eq(number_of(covey_port_next(port, PATIENCE)), 42);
    assert_ok(covey_finish(covey_kill(root, actor)));
    assert_status(covey_finish(covey_write(covey_buffer_view(source), &target, 0, NULL)),
                  COVEY_STALE);
    covey_port_close(port);
    rig_finish();
}

static covey_tensors *tensors_of(float value)
{
    covey_block block = {.name = "weight", .layout = {.dtype = COVEY_F32}};
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(local_transport(), &block, 1, NULL, &tensors));
    assert_ok(covey_tensors_put(tensors, 0, &value, sizeof value));
    return tensors;
}

static void assert_holds_and_release(covey_tensors *tensors, float expected)
{
    float value;
    assert_ok(covey_tensors_get(tensors, 0, &value, sizeof value));
    cr_assert_eq(value, expected);
    covey_tensors_release(tensors);
}

Test(local_transport, serves_buffer_actors)
{
    rig_start();
    covey_tensors *from = tensors_of(1.5F), *to = tensors_of(0);
    covey_ref source, target;
    assert_ok(covey_buffer_actor_spawn(root, from, &source));
    assert_ok(covey_buffer_actor_spawn(root, to, &target));
    Covey__Transfer transfer = COVEY__TRANSFER__INIT;
    Covey__WriteTo write = COVEY__WRITE_TO__INIT;
    transfer.actor = REF(target);
    write.target = &transfer;
    assert_ok(covey_finish(CALL(source, &write.base)));
    assert_holds_and_release(to, 1.5F);
    covey_tensors_release(from);
    rig_finish();
}

Test(local_transport, serves_weight_sync)
{
    rig_start();
    covey_tensors *from = tensors_of(2.5F), *to = tensors_of(0);
    covey_ref hub;
    covey_weights *publisher, *subscriber;
    assert_ok(covey_weights_hub_spawn(root, &hub));
    assert_ok(covey_weights_publisher(root, hub, from, NULL, &publisher));
    assert_ok(covey_weights_subscriber(root, hub, to, NULL, &subscriber));
    covey_future *updated = covey_weights_update(subscriber, 1, NULL);
    covey_future *published =
        covey_weights_publish(publisher, 1, COVEY_OPTIONS(covey_sync_options, .subscribers = 1));
    assert_ok(covey_finish(updated));
    assert_ok(covey_finish(published));
    assert_ok(covey_finish(covey_weights_close(subscriber)));
    assert_ok(covey_finish(covey_weights_close(publisher)));
    assert_holds_and_release(to, 2.5F);
    covey_tensors_release(from);
    rig_finish();
}

Test(local_transport, refuses_a_later_join_and_ends_with_the_runtime)
{
    rig_start();
    covey_future *wait = covey_wait_for_write(local_transport(), TAG, 1, NULL, 0, COVEY_FOREVER);
    assert_fails(covey_runtime_join(runtime, NULL, NULL), COVEY_INVALID,
                 "before covey_transport_of()");
    rig_finish();
    assert_status(covey_wait_for(wait, 0), COVEY_STOPPED);
    covey_future_release(wait);
}

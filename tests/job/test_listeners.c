/* What becomes of an actor's channel and subscription when it ends. */
#include "tests/job/rig.h"

#include <covey/channel.h>
#include <stdatomic.h>

#define TAG 9

static covey_transport *transport;
static covey_buffer *word;
static covey_channel *theirs, *ours;
static covey_subscription *subscription;
static atomic_int heard_by;

static covey_status on_notified(void *arg, const covey_notification *notification)
{
    (void)notification;
    heard_by = *(int *)arg;
    return COVEY_OK;
}

typedef struct {
    int number;
} Listener;

/* A negative number disowns both. */
static covey_status on_listen(covey_ctx *ctx, Listener *self, const Number *number)
{
    self->number = (int)number->value;
    COVEY_TRY(covey_subscribe(transport, TAG, on_notified, &self->number, &subscription));
    COVEY_TRY(covey_channel_create(transport, NULL, &theirs));
    if (self->number < 0) {
        covey_subscription_disown(subscription);
        covey_channel_disown(theirs);
    }
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(listener, Listener, COVEY_ON(Number, number, on_listen));

static void start(void)
{
    rig_start();
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
    assert_ok(covey_transport_of(root, &transport));
    assert_ok(covey_buffer_alloc(transport, 8, NULL, &word));
}

TestSuite(listeners, .init = start, .fini = rig_finish);

static covey_future *connect_to(covey_channel *channel, covey_channel *other)
{
    uint8_t bytes[COVEY_CHANNEL_BIND_BYTES];
    size_t length;
    assert_ok(covey_channel_bind(other, bytes, &length));
    return covey_channel_connect(channel, bytes, length, PATIENCE);
}

static void assert_carries(int value)
{
    int got = 0;
    assert_ok(covey_channel_send(ours, &value, sizeof value, PATIENCE));
    assert_ok(covey_channel_receive(theirs, &got, sizeof got, PATIENCE));
    cr_assert_eq(got, value);
}

static covey_ref listener_start(int number)
{
    covey_ref actor;
    assert_ok(covey_spawn(root, &listener, NULL, &actor));
    assert_ok(covey_finish(CALL(actor, NUMBER(number))));
    assert_ok(covey_channel_create(transport, NULL, &ours));
    assert_ok(covey_finish(connect_to(ours, theirs)));
    assert_ok(covey_finish(connect_to(theirs, ours)));
    assert_carries(number);
    return actor;
}

static void assert_peer_is_told(void)
{
    char byte;
    assert_status(covey_channel_receive(ours, &byte, 1, PATIENCE), COVEY_CANCELLED);
    (void)covey_finish(covey_channel_close(ours, 0));
    assert_eventually(buffer_count(transport) == 1);
}

Test(listeners, end_with_a_killed_actor_so_that_its_replacement_can_start)
{
    for (int round = 1; round <= 20; round++) {
        covey_ref actor = listener_start(round);
        assert_ok(covey_finish(covey_write(
            covey_buffer_view(word), covey_buffer_handle(word), 0,
            COVEY_OPTIONS(covey_transfer_options, .notify = &(covey_notification){.tag = TAG}))));
        assert_eventually(heard_by == round);
        assert_ok(covey_finish(covey_kill(root, actor)));
        assert_peer_is_told();
    }
}

Test(listeners, may_be_called_and_given_up_after_the_failure)
{
    covey_ref actor = listener_start(1);
    char byte;
    covey_channel_op *op;
    covey_step step;
    assert_ok(covey_channel_receive_init(theirs, &byte, 1, PATIENCE, &op));
    assert_ok(covey_finish(covey_kill(root, actor)));
    assert_peer_is_told();
    assert_fails(covey_channel_progress(op, &step), COVEY_CANCELLED, "covey_channel_disown()");
    assert_fails(covey_channel_send(theirs, "x", 1, 0), COVEY_CANCELLED, "covey_channel_disown()");
    covey_channel_abort(theirs);
    assert_fails(covey_finish(covey_channel_close(theirs, 0)), COVEY_CANCELLED, "failed");

    covey_subscription *next, *third;
    assert_ok(covey_subscribe(transport, TAG, on_notified, NULL, &next));
    covey_subscription_resume(subscription);
    covey_unsubscribe(subscription);
    assert_fails(covey_subscribe(transport, TAG, on_notified, NULL, &third), COVEY_INVALID,
                 "already");
    covey_unsubscribe(next);
}

Test(listeners, may_be_in_use_on_another_thread_during_the_failure)
{
    for (int round = 1; round <= 50; round++) {
        covey_future *killed = covey_kill(root, listener_start(round));
        char byte;
        covey_unsubscribe(subscription);
        if (round % 2)
            assert_status(covey_channel_receive(theirs, &byte, 1, PATIENCE), COVEY_CANCELLED);
        (void)covey_finish(covey_channel_close(theirs, 0));
        assert_ok(covey_finish(killed));
        (void)covey_finish(covey_channel_close(ours, 0));
    }
    assert_eventually(buffer_count(transport) == 1);
}

Test(listeners, outlive_a_clean_stop_and_once_disowned_a_failure)
{
    for (int number = -1; number <= 1; number += 2) {
        covey_ref actor = listener_start(number);
        assert_ok(covey_finish(number < 0 ? covey_kill(root, actor) : covey_stop(root, actor)));
        assert_carries(77);
        covey_subscription *second;
        assert_fails(covey_subscribe(transport, TAG, on_notified, NULL, &second), COVEY_INVALID,
                     "already");
        covey_unsubscribe(subscription);
        assert_ok(covey_finish(covey_channel_close(theirs, 0)));
        (void)covey_finish(covey_channel_close(ours, 0));
    }
}

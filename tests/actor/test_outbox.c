/* Sending when there is room, wherever the receiver is. */
#include "tests/actor/rig.h"

#include <stdlib.h>

enum {
    MAILBOX = 4096,
    COUNT = 400
};

static uint8_t padding[20000];

static Numbered numbered(uint64_t sequence)
{
    Numbered message = NUMBERED__INIT;
    message.sequence = sequence;
    /* Large and small ones have a window each, so a small one might find room first. */
    message.padding = (ProtobufCBinaryData){sequence % 5 ? sizeof padding : 10, padding};
    return message;
}

/* Starts the rig, with a probe that takes no mail until the gate opens. */
static covey_ref blocked_probe(const char *gate)
{
    setenv("COVEY_WINDOW_BYTES", "1MiB", 1);
    rig_start();
    covey_ref slow = rig_probe(&dedicated_probe, MAILBOX);
    assert_ok(covey_send(root, slow, BLOCK_AT(gate)));
    gate_await(gate, 1);
    return slow;
}

static void send_all(covey_ctx *ctx, covey_ref to, covey_future *sent[COUNT])
{
    for (size_t i = 0; i < COUNT; i++) {
        Numbered message = numbered(i + 1);
        sent[i] = covey_send_when_room(ctx, to, &message.base);
    }
}

static void assert_got_in_order(covey_ref receiver, int64_t count)
{
    covey_future *tally = call_when_room(receiver, ORDER(.verb = VERB__TALLY));
    cr_assert_eq(value_of(covey_future_retain(tally), 0), count);
    cr_assert_eq(value_of(tally, 2 * PROBE_SENDERS), 0);
}

Test(pressure, waiting_sends_keep_their_order_and_hold_up_no_other_receiver)
{
    const char *gate = gate_create();
    covey_ref slow = blocked_probe(gate), other;
    covey_future *sent[COUNT];
    send_all(root, slow, sent);
    assert_ok(covey_spawn(root, &probe, NULL, &other));
    assert_ok(covey_wait_for(covey_send_when_room(root, other, NUMBER(1)), 0));
    covey_future_cancel(sent[COUNT - 2]);
    assert_status(covey_wait(sent[COUNT - 2]), COVEY_CANCELLED);
    assert_status(covey_wait_for(sent[COUNT - 1], 0), COVEY_PENDING);
    gate_open(gate);
    for (size_t i = 0; i < COUNT; i++)
        assert_status(covey_finish(sent[i]), i == COUNT - 2 ? COVEY_CANCELLED : COVEY_OK);
    assert_got_in_order(slow, COUNT - 1);
    assert_status(covey_finish(covey_send_when_room(root, slow, NULL)), COVEY_INVALID);
    rig_finish();
}

typedef struct {
    covey_ref consumer;
    covey_future **sent;
} Flooder;

static covey_status on_flood(covey_ctx *ctx, Flooder *self, const Number *number)
{
    (void)number;
    send_all(ctx, self->consumer, self->sent);
    return covey_exit(ctx, COVEY_OK);
}

COVEY_ACTOR(flooder, Flooder, COVEY_INIT(Number, number, on_flood));

Test(pressure, waiting_sends_end_with_their_sender)
{
    const char *gate = gate_create();
    covey_future *sent[COUNT];
    Flooder state = {blocked_probe(gate), sent};
    covey_ref sender;
    assert_ok(
        covey_spawn(root, &flooder, COVEY_OPTIONS(covey_spawn_options, .state = &state), &sender));
    assert_ok(covey_finish(covey_stop(root, sender)));
    assert_fails(covey_wait(sent[COUNT - 1]), COVEY_STOPPED, "the sender ended");
    int64_t left = 0;
    for (size_t i = 0; i < COUNT; i++)
        left += covey_finish(sent[i]) == COVEY_OK;
    gate_open(gate);
    assert_eventually(value_of(call_when_room(state.consumer, ORDER(.verb = VERB__TALLY)), 0) >=
                      left);
    assert_got_in_order(state.consumer, left);
    rig_finish();
}

typedef struct {
    covey_ref consumer;
    uint64_t sent, count;
} Producer;

static covey_status produce(covey_ctx *ctx, void *state, covey_future *sent, void *arg)
{
    (void)sent, (void)arg;
    Producer *self = state;
    if (self->sent == self->count)
        return covey_reply(ctx, NULL);
    Numbered item = numbered(++self->sent);
    return covey_continue(ctx, covey_send_when_room(ctx, self->consumer, &item.base), produce, NULL,
                          NULL);
}

static covey_status on_produce(covey_ctx *ctx, Producer *self, const Number *count)
{
    self->count += (uint64_t)count->value;
    return produce(ctx, self, NULL, NULL);
}

static covey_status on_ask(covey_ctx *ctx, Producer *self, const Order *order)
{
    (void)order;
    return covey_reply(ctx, NUMBER((int64_t)self->sent));
}

COVEY_ACTOR(producer, Producer, COVEY_ON(Number, number, on_produce),
            COVEY_ON(Order, order, on_ask));

Test(pressure, a_pool_handler_streams_at_its_consumers_pace)
{
    const char *gate = gate_create();
    Producer state = {.consumer = blocked_probe(gate)};
    covey_ref sender;
    assert_ok(
        covey_spawn(root, &producer, COVEY_OPTIONS(covey_spawn_options, .state = &state), &sender));
    covey_future *streamed = CALL(sender, NUMBER(2 * COUNT));
    for (int i = 0; i < COUNT; i++) /* each of these lets it take a step, if it can */
        cr_assert_lt(number_of(CALL(sender, ORDER(.verb = VERB__NOTHING))), COUNT / 2);
    gate_open(gate);
    assert_ok(covey_finish(streamed));
    assert_eventually(value_of(call_when_room(state.consumer, ORDER(.verb = VERB__TALLY)), 0) >=
                      2 * COUNT);
    assert_got_in_order(state.consumer, 2 * COUNT);
    rig_finish();
}

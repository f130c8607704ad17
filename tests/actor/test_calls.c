/* What holds wherever the callee is. Both suites build this file, each with its own rig_probe(). */
#include "tests/actor/rig.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BEGIN                                                                                      \
    rig_start();                                                                                   \
    covey_ref callee = rig_probe(&probe, 0)

Test(calls, get_their_replies_whatever_the_size)
{
    BEGIN;
    cr_assert_eq(number_of(CALL(callee, NUMBER(41))), 42);
    test_random random = random_start();
    static const size_t sizes[] = {0,     1,     16370,  16384,  16385,
                                   32700, 32768, 131072, 131073, 3000001};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        Text text = TEXT__INIT;
        text.text = "héllo";
        text.data = (ProtobufCBinaryData){sizes[i], malloc(sizes[i] + 1)};
        random_fill(&random, text.data.data, sizes[i]);
        COVEY_AUTO covey_future *call = CALL(callee, &text.base);
        assert_ok(covey_wait(call));
        const Text *back = COVEY_REPLY(call, 0, Text, text);
        cr_assert_str_eq(back->text, "héllo");
        cr_assert_eq(back->data.len, sizes[i]);
        cr_assert(!sizes[i] || memcmp(back->data.data, text.data.data, sizes[i]) == 0);
        cr_assert_null(COVEY_REPLY(call, 0, Number, number));
        assert_contains(covey_error(), "the reply is a Text, not a Number");
        free(text.data.data);
    }
    rig_finish();
}

Test(calls, made_one_at_a_time_never_find_the_mailbox_full)
{
    setenv("COVEY_WINDOW_BYTES", "1MiB", 1);
    rig_start();
    covey_ref callee = rig_probe(&probe, 1024);
    Text text = TEXT__INIT;
    text.data.data = calloc(1, 1 << 21);
    for (size_t i = 0; i < 200; i++) {
        text.data.len = i % 20 ? 4096 : 1 << 21;
        assert_ok(covey_finish(CALL(callee, &text.base)));
    }
    free(text.data.data);
    rig_finish();
}

Test(calls, mix_bytes_with_typed_messages)
{
    BEGIN;
    Covey__Raw raw = COVEY__RAW__INIT;
    raw.type = "Number";
    raw.data = (ProtobufCBinaryData){2, (uint8_t *)"\x08\x06"};
    COVEY_AUTO covey_future *call = CALL(callee, &raw.base);
    assert_ok(covey_wait(call));
    const Covey__Raw *reply = COVEY_REPLY(call, 0, Covey__Raw, covey__raw);
    cr_assert_str_eq(reply->type, "Number");
    cr_assert(reply->data.len == 2 && memcmp(reply->data.data, "\x08\x07", 2) == 0);

    raw.data.len = 1;
    assert_fails(covey_finish(CALL(callee, &raw.base)), COVEY_CORRUPT, "cannot decode a Number");
    raw.type = "Unheard";
    assert_fails(covey_finish(CALL(callee, &raw.base)), COVEY_NOT_IMPLEMENTED,
                 "probe has no handler for Unheard");
    assert_fails(covey_send(root, callee, NULL), COVEY_INVALID, "NULL");
    assert_fails(covey_send(root, (covey_ref){0}, NUMBER(1)), COVEY_INVALID, "names nothing");
    rig_finish();
}

Test(calls, end_with_the_handlers_error_and_the_actor_lives)
{
    BEGIN;
    assert_fails(covey_finish(CALL(callee, ORDER(.verb = VERB__FAIL, .text = "100% wrong"))),
                 COVEY_FAILED, "100% wrong");
    cr_assert_eq(number_of(CALL(callee, NUMBER(1))), 2);
    rig_finish();
}

Test(calls, end_when_the_token_is_dropped)
{
    BEGIN;
    assert_fails(covey_finish(CALL(callee, ORDER(.verb = VERB__NOTHING))), COVEY_NO_REPLY,
                 "on_order returned without a reply");
    covey_future *kept = CALL(callee, ORDER(.verb = VERB__KEEP));
    assert_ok(covey_finish(CALL(callee, ORDER(.verb = VERB__DROP_KEPT))));
    assert_fails(covey_finish(kept), COVEY_NO_REPLY, "dropped");
    rig_finish();
}

Test(calls, are_answered_later_from_any_thread)
{
    BEGIN;
    covey_future *kept = CALL(callee, ORDER(.verb = VERB__KEEP));
    cr_assert_eq(number_of(CALL(callee, NUMBER(1))), 2);
    assert_status(covey_wait_for(kept, COVEY_MILLISECONDS(1)), COVEY_PENDING);
    assert_ok(covey_send(root, callee, ORDER(.verb = VERB__ANSWER_KEPT, .value = 7)));
    cr_assert_eq(number_of(kept), 7);
    rig_finish();
}

static void count_wake(void *count)
{
    __atomic_fetch_add((int *)count, 1, __ATOMIC_SEQ_CST);
}

Test(calls, end_once_at_a_deadline_or_a_cancel_which_the_handler_sees)
{
    BEGIN;
    int ends[2] = {0, 0};
    for (int cancels = 0; cancels < 2; cancels++) {
        COVEY_AUTO covey_future *call = covey_call(root, callee, ORDER(.verb = VERB__KEEP),
                                                   cancels ? PATIENCE : COVEY_MILLISECONDS(5));
        assert_ok(covey_future_watch(call, count_wake, &ends[cancels]));
        if (cancels) {
            cr_assert_eq(number_of(CALL(callee, ORDER(.verb = VERB__IS_KEPT_CANCELLED))), 0);
            covey_future_cancel(call);
        }
        covey_status expected = cancels ? COVEY_CANCELLED : COVEY_DEADLINE;
        assert_fails(covey_wait(call), expected, cancels ? "cancelled" : "no answer to Order");
        assert_eventually(number_of(CALL(callee, ORDER(.verb = VERB__IS_KEPT_CANCELLED))));
        assert_ok(covey_finish(CALL(callee, ORDER(.verb = VERB__ANSWER_KEPT))));
        assert_status(covey_wait(call), expected);
    }
    rig_finish();
    cr_assert(ends[0] == 1 && ends[1] == 1);
}

Test(calls, with_a_timeout_of_zero_get_the_default)
{
    setenv("COVEY_CALL_TIMEOUT", "7ms", 1);
    BEGIN;
    covey_port *port;
    assert_ok(covey_port_open(root, NULL, &port));
    assert_fails(covey_finish(covey_port_next(port, 0)), COVEY_DEADLINE, "within 0.007 s");
    covey_port_close(port);
    assert_fails(covey_finish(covey_call(root, callee, ORDER(.verb = VERB__KEEP), 0)),
                 COVEY_DEADLINE, "within 0.007 s");
    rig_finish();
}

Test(calls, between_two_actors_do_not_deadlock)
{
    BEGIN;
    covey_ref other = rig_probe(&probe, 0);
    covey_future *calls[200];
    for (int i = 0; i < 200; i++)
        calls[i] = CALL(i % 2 ? callee : other,
                        ORDER(.verb = VERB__RELAY, .value = i, .to = REF(i % 2 ? other : callee)));
    for (int i = 0; i < 200; i++)
        cr_assert_eq(number_of(calls[i]), i + 1001);
    cr_assert_eq(number_of(CALL(callee, ORDER(.verb = VERB__RELAY, .to = REF(callee)))), 1001);
    rig_finish();
}

Test(calls, are_forwarded_with_their_cancellation_and_outlive_the_forwarder)
{
    BEGIN;
    covey_ref last = rig_probe(&probe, 0);
    cr_assert_eq(number_of(CALL(callee, ORDER(.verb = VERB__FORWARD, .value = 4, .to = REF(last)))),
                 5);
    covey_future *call = CALL(callee, ORDER(.verb = VERB__FORWARD, .to = REF(last)));
    assert_ok(covey_finish(covey_stop(root, callee)));
    assert_status(covey_wait_for(call, 0), COVEY_PENDING);
    covey_future_cancel(call);
    assert_status(covey_finish(call), COVEY_CANCELLED);
    assert_eventually(number_of(CALL(last, ORDER(.verb = VERB__IS_KEPT_CANCELLED))));
    rig_finish();
}

Test(calls, stream_replies_in_order_and_then_their_end)
{
    BEGIN;
    for (int fails = 0; fails < 2; fails++) {
        covey_port *port;
        assert_ok(covey_call_stream(
            root, callee, ORDER(.verb = VERB__STREAM, .value = 500, .text = fails ? "broke" : ""),
            PATIENCE, &port));
        for (int i = 0; i < 500; i++)
            cr_assert_eq(number_of(covey_port_next(port, PATIENCE)), i);
        for (int again = 0; again < 2; again++)
            assert_fails(covey_finish(covey_port_next(port, PATIENCE)),
                         fails ? COVEY_FAILED : COVEY_STOPPED, fails ? "broke" : "no more");
        covey_port_close(port);
    }
    covey_port *port;
    assert_ok(covey_call_stream(root, callee, NUMBER(1), PATIENCE, &port));
    cr_assert_eq(number_of(covey_port_next(port, PATIENCE)), 2);
    covey_port_close(port);
    assert_ok(covey_call_stream(root, callee, ORDER(.verb = VERB__KEEP), PATIENCE, &port));
    covey_port_close(port);
    assert_eventually(number_of(CALL(callee, ORDER(.verb = VERB__IS_KEPT_CANCELLED))));
    rig_finish();
}

Test(ports, travel_in_messages_and_take_one_message_or_many)
{
    BEGIN;
    covey_port *many, *once;
    assert_ok(covey_port_open(root, NULL, &many));
    assert_ok(covey_port_open(root, COVEY_OPTIONS(covey_port_options, .once = true), &once));
    assert_status(covey_finish(covey_port_next(many, COVEY_MILLISECONDS(1))), COVEY_DEADLINE);
    for (int i = 1; i <= 3; i++)
        assert_ok(covey_send(
            root, callee, ORDER(.verb = VERB__SEND, .value = i, .to = REF(covey_port_ref(many)))));
    assert_ok(covey_send(root, callee,
                         ORDER(.verb = VERB__SEND, .value = 9, .to = REF(covey_port_ref(once)))));
    for (int i = 1; i <= 3; i++)
        cr_assert_eq(number_of(covey_port_next(many, PATIENCE)), i);
    cr_assert_eq(number_of(covey_port_next(once, PATIENCE)), 9);
    assert_status(covey_finish(covey_port_next(once, PATIENCE)), COVEY_STOPPED);
    assert_status(covey_send(root, covey_port_ref(once), NUMBER(1)), COVEY_NOT_DELIVERED);
    covey_future *waiting = covey_port_next(many, PATIENCE);
    covey_port_close(once);
    rig_finish();
    assert_status(covey_finish(waiting), COVEY_STOPPED);
    covey_port_close(many);
}

Test(stop, comes_after_earlier_mail)
{
    BEGIN;
    const char *gate = gate_create();
    assert_ok(covey_send(root, callee, BLOCK_AT(gate)));
    covey_future *earlier = CALL(callee, NUMBER(1)),
                 *kept = CALL(callee, ORDER(.verb = VERB__KEEP));
    covey_future *monitor = covey_monitor(root, callee), *stop = covey_stop(root, callee);
    assert_status(covey_finish(CALL(callee, NUMBER(1))), COVEY_NOT_DELIVERED);
    gate_open(gate);
    cr_assert_eq(number_of(earlier), 2);
    assert_fails(covey_finish(kept), COVEY_PEER_LOST, "probe has stopped");
    assert_ok(covey_finish(stop));
    assert_ok(covey_finish(monitor));
    assert_ok(covey_finish(covey_stop(root, callee)));
    rig_finish();
}

Test(kill, overtakes_mail_which_goes_back_with_the_reason)
{
    BEGIN;
    covey_ref sender = rig_probe(&probe, 0);
    const char *gate = gate_create();
    covey_future *running = CALL(callee, BLOCK_AT(gate));
    gate_await(gate, 1);
    COVEY_AUTO covey_future *bounced = CALL(sender, ORDER(.verb = VERB__BOUNCES));
    assert_ok(
        covey_finish(CALL(sender, ORDER(.verb = VERB__SEND, .value = 77, .to = REF(callee)))));
    covey_future *queued = CALL(callee, NUMBER(1));
    covey_future *monitor = covey_monitor(root, callee), *kill = covey_kill(root, callee);
    assert_status(covey_finish(CALL(callee, NUMBER(1))), COVEY_NOT_DELIVERED);
    gate_open(gate);
    cr_assert_eq(number_of(running), 1, "the running handler sees the kill");
    assert_fails(covey_finish(queued), COVEY_NOT_DELIVERED, "probe was killed");
    assert_ok(covey_finish(kill));
    assert_status(covey_finish(monitor), COVEY_KILLED);

    assert_ok(covey_wait(bounced));
    const Covey__Undelivered *bounce =
        COVEY_REPLY(bounced, 0, Covey__Undelivered, covey__undelivered);
    cr_assert_eq(bounce->status, COVEY_NOT_DELIVERED);
    cr_assert(covey_ref_equal(covey_ref_from_message(bounce->to), callee));
    cr_assert_str_eq(bounce->message->type, "Number");
    cr_assert(bounce->message->data.len == 2 && bounce->message->data.data[1] == 77);
    cr_assert(*bounce->reason);
    rig_finish();
}

Test(failure, of_a_send_goes_to_the_owner_once_and_to_monitors)
{
    BEGIN;
    covey_future *monitor = covey_monitor(root, callee);
    assert_ok(covey_send(root, callee, ORDER(.verb = VERB__FAIL, .text = "out of cheese")));
    const covey_failure *failure = rig_failure();
    cr_assert_str_eq(failure->name, "probe");
    cr_assert_str_eq(failure->cause, "out of cheese");
    cr_assert_eq(failure->status, COVEY_FAILED);
    cr_assert(covey_ref_equal(failure->actor, callee));
    assert_fails(covey_finish(monitor), COVEY_FAILED, "probe failed: out of cheese");
    rig_finish();
}

Test(failure, is_not_what_a_clean_exit_is_but_a_passed_on_kill_is)
{
    BEGIN;
    covey_future *monitor = covey_monitor(root, callee);
    assert_ok(covey_send(root, callee, ORDER(.verb = VERB__EXIT)));
    assert_ok(covey_finish(monitor));
    assert_ok(covey_send(root, rig_probe(&probe, 0),
                         ORDER(.verb = VERB__EXIT, .value = COVEY_KILLED, .text = "another's")));
    cr_assert_str_eq(rig_failure()->cause, "another's");
    rig_finish();
}

Test(pressure, tells_a_flooding_sender_full_and_spares_other_actors)
{
    enum {
        MAILBOX = 1 << 20,
        WINDOW = 8 << 20,
        PADDING = 1000
    };
    rig_start();
    covey_ref sleeper = rig_probe(&dedicated_probe, MAILBOX), other = rig_probe(&probe, 0);
    const char *gate = gate_create();
    assert_ok(covey_send(root, sleeper, BLOCK_AT(gate)));
    gate_await(gate, 1);
    static uint8_t padding[PADDING];
    Numbered message = NUMBERED__INIT;
    message.padding = (ProtobufCBinaryData){PADDING, padding};
    /* The other actor's answer shows that the link is clear, so a second FULL is the mailbox's. */
    for (uint64_t before = UINT64_MAX; before != message.sequence;) {
        before = message.sequence;
        covey_status status;
        while (message.sequence++, (status = covey_send(root, sleeper, &message.base)) == COVEY_OK)
            cr_assert_leq(message.sequence * PADDING, MAILBOX + WINDOW + (512 << 10));
        message.sequence--;
        assert_status(status, COVEY_FULL);
        assert_ok(covey_finish(covey_room(root, other)));
        cr_assert_eq(number_of(CALL(other, NUMBER(1))), 2);
    }
    cr_assert_geq(message.sequence * PADDING, MAILBOX / 2);
    assert_status(covey_finish(CALL(sleeper, NUMBER(1))), COVEY_FULL);
    /* A deadline would say that the call was sent. The pause lets the loop be waiting for it. */
    for (int i = 0; i < 300; i++) {
        assert_status(covey_finish(covey_call(root, sleeper, &message.base, 1)), COVEY_FULL);
        usleep(100);
    }
    covey_future *room = covey_room(root, sleeper);
    assert_status(covey_wait_for(room, COVEY_MILLISECONDS(5)), COVEY_PENDING);
    gate_open(gate);
    assert_ok(covey_finish(room));
    cr_assert_eq(value_of(CALL(sleeper, ORDER(.verb = VERB__TALLY)), 0), (int64_t)message.sequence);
    cr_assert_eq(value_of(CALL(sleeper, ORDER(.verb = VERB__TALLY)), 2 * PROBE_SENDERS), 0);
    rig_finish();
}

Test(limits, on_message_size_and_open_calls_are_named)
{
    setenv("COVEY_MESSAGE_BYTES", "64KiB", 1);
    setenv("COVEY_OPEN_CALLS", "2", 1);
    BEGIN;
    static uint8_t data[65537];
    Text text = TEXT__INIT;
    text.data = (ProtobufCBinaryData){sizeof data, data};
    assert_fails(covey_send(root, callee, &text.base), COVEY_LIMIT, "COVEY_MESSAGE_BYTES");
    covey_future *first = CALL(callee, ORDER(.verb = VERB__KEEP)),
                 *second = CALL(callee, ORDER(.verb = VERB__BOUNCES));
    assert_fails(covey_finish(CALL(callee, NUMBER(1))), COVEY_LIMIT, "COVEY_OPEN_CALLS");
    covey_future_cancel(first);
    assert_status(covey_finish(first), COVEY_CANCELLED);
    cr_assert_eq(number_of(CALL(callee, NUMBER(1))), 2);
    rig_finish();
    assert_status(covey_finish(second), COVEY_PEER_LOST);
}

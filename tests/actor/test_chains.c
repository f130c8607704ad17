/* Handlers that go on in steps, through covey_continue(). */
#include "tests/actor/rig.h"

#include <covey/async.h>
#include <covey/transport.pb-c.h>
#include <stdatomic.h>
#include <string.h>

/* ---- A call, a write and a reply ---- */

typedef struct {
    covey_transport *transport;
    covey_ref directory;
} Writer;

static covey_status on_written(covey_ctx *ctx, void *state, covey_future *write, void *arg)
{
    (void)state, (void)write, (void)arg;
    return covey_reply(ctx, NULL);
}

static covey_status on_located(covey_ctx *ctx, void *state, covey_future *call, void *buffer)
{
    (void)state;
    covey_handle to;
    COVEY_TRY(covey_handle_from_message(COVEY_REPLY(call, 0, Covey__Handle, covey__handle), &to));
    covey_future *write = covey_write(covey_buffer_view(buffer), &to, 0, NULL);
    return covey_continue(ctx, write, on_written, NULL, NULL);
}

static void buffer_free(void *buffer)
{
    covey_future_release(covey_buffer_drop(buffer, 0));
}

static covey_status on_store(covey_ctx *ctx, Writer *self, const Text *text)
{
    covey_buffer *buffer;
    COVEY_TRY(covey_buffer_alloc(self->transport, text->data.len, NULL, &buffer));
    memcpy(covey_buffer_data(buffer), text->data.data, text->data.len);
    return covey_continue(ctx, covey_call(ctx, self->directory, &text->base, 0), on_located, buffer,
                          COVEY_OPTIONS(covey_continue_options, .release = buffer_free));
}

COVEY_ACTOR(writer, Writer, COVEY_ON(Text, text, on_store));

static covey_status on_locate(covey_ctx *ctx, covey_buffer **buffer, const Text *text)
{
    if (strcmp(text->text, "known") != 0)
        return covey_fail(COVEY_NOT_FOUND, "there is no place for %s", text->text);
    Covey__Handle handle;
    covey_handle_to_message(covey_buffer_handle(*buffer), &handle);
    return covey_reply(ctx, &handle.base);
}

COVEY_ACTOR(directory, covey_buffer *, COVEY_ON(Text, text, on_locate));

static covey_status store(covey_ref actor, const char *name, const char *data)
{
    Text text = TEXT__INIT;
    text.text = (char *)name;
    text.data = (ProtobufCBinaryData){strlen(data) + 1, (uint8_t *)data};
    return covey_finish(CALL(actor, &text.base));
}

Test(chain, calls_writes_and_replies_and_any_error_is_the_calls)
{
    rig_start();
    Writer state;
    covey_buffer *target;
    covey_ref actor;
    assert_ok(covey_transport_of(root, &state.transport));
    assert_ok(covey_buffer_alloc(state.transport, 8, NULL, &target));
    assert_ok(covey_spawn(root, &directory, COVEY_OPTIONS(covey_spawn_options, .state = &target),
                          &state.directory));
    assert_ok(
        covey_spawn(root, &writer, COVEY_OPTIONS(covey_spawn_options, .state = &state), &actor));
    assert_fails(store(actor, "other", "bytes"), COVEY_NOT_FOUND, "no place for other");
    assert_status(store(actor, "known", "too many bytes"), COVEY_OUT_OF_BOUNDS);
    assert_ok(store(actor, "known", "bytes"));
    cr_assert_str_eq(covey_buffer_data(target), "bytes");
    rig_finish();
}

/* ---- Two steps, after futures that the test ends ---- */

/* What the first step does. */
enum {
    CONTINUES,
    FAILS,
    FORGETS,
    REPLIES_AND_CONTINUES,
    HOLDS,
    CONTINUES_WITH_NOTHING
};

static covey_future *awaited[2];
static _Atomic int64_t manner;

/* Steps add their number, releases their letter, and the cleanup a dot. */
static char trace[16];
static _Atomic size_t traced;

static void note(void *letter)
{
    trace[traced] = *(const char *)letter;
    traced++;
}

static covey_status second(covey_ctx *ctx, void *state, covey_future *future, void *arg)
{
    (void)state, (void)future, (void)arg;
    note("2");
    return covey_reply(ctx, NUMBER(covey_ref_equal(covey_sender(ctx), covey_self(root))));
}

static covey_status step_add(covey_ctx *ctx, covey_future *future, covey_then_fn *step,
                             char *letter)
{
    return covey_continue(
        ctx, covey_future_retain(future), step, letter,
        COVEY_OPTIONS(covey_continue_options, .release = note, .hold = manner == HOLDS));
}

static covey_status first(covey_ctx *ctx, void *state, covey_future *future, void *arg)
{
    (void)state, (void)future, (void)arg;
    note("1");
    if (manner == FAILS || manner == FORGETS)
        return manner == FAILS ? covey_fail(COVEY_IO, "disk is full") : COVEY_OK;
    if (manner == REPLIES_AND_CONTINUES)
        COVEY_TRY(covey_reply(ctx, NULL));
    return step_add(ctx, awaited[1], manner == CONTINUES_WITH_NOTHING ? NULL : second, "b");
}

static covey_status on_begin(covey_ctx *ctx, char *self, const Number *how)
{
    (void)self;
    manner = how->value;
    return step_add(ctx, awaited[0], first, "a");
}

static covey_status on_ping(covey_ctx *ctx, char *self, const Order *order)
{
    (void)self, (void)order;
    return covey_reply(ctx, NUMBER((int64_t)traced));
}

static void on_cleanup(covey_ctx *ctx, char *self, covey_status status, const char *cause)
{
    (void)ctx, (void)self, (void)status, (void)cause;
    note(".");
}

COVEY_ACTOR(stepper, char, COVEY_ON(Number, number, on_begin), COVEY_ON(Order, order, on_ping),
            COVEY_CLEANUP(on_cleanup));

static covey_ref stepper_spawn(void)
{
    memset(trace, 0, sizeof trace);
    traced = 0;
    awaited[0] = covey_promise(root);
    awaited[1] = covey_promise(root);
    covey_ref actor;
    assert_ok(covey_spawn(root, &stepper, NULL, &actor));
    return actor;
}

/* Returns once the actor has handled what it has now. */
static void ping(covey_ref actor)
{
    (void)number_of(CALL(actor, ORDER(.verb = VERB__NOTHING)));
}

/* Calls, and lets the first step run. */
static covey_future *begin(covey_ref actor, int how)
{
    covey_future *call = CALL(actor, NUMBER(how));
    ping(actor);
    covey_promise_end(awaited[0], COVEY_OK);
    ping(actor);
    return call;
}

static void stepper_finish(covey_ref actor, const char *expected)
{
    (void)covey_finish(covey_stop(root, actor));
    cr_assert_str_eq(trace, expected);
    covey_future_release(awaited[0]);
    covey_future_release(awaited[1]);
}

Test(chain, has_the_call_and_its_sender_and_releases_last_to_first)
{
    rig_start();
    covey_ref actor = stepper_spawn();
    covey_future *call = begin(actor, CONTINUES);
    cr_assert_str_eq(trace, "1");
    covey_promise_end(awaited[1], COVEY_OK);
    cr_assert_eq(number_of(call), 1);
    stepper_finish(actor, "12ba.");
    rig_finish();
}

Test(chain, ends_the_call_as_a_handler_would)
{
    rig_start();
    covey_ref actor = stepper_spawn();
    assert_fails(covey_finish(begin(actor, FAILS)), COVEY_IO, "disk is full");
    stepper_finish(actor, "1a.");

    actor = stepper_spawn();
    assert_status(covey_finish(begin(actor, FORGETS)), COVEY_NO_REPLY);
    stepper_finish(actor, "1a.");

    actor = stepper_spawn();
    covey_future *call = begin(actor, CONTINUES);
    covey_promise_end(awaited[1], covey_fail(COVEY_FULL, "its callee is full"));
    assert_fails(covey_finish(call), COVEY_FAILED, "its callee is full");
    stepper_finish(actor, "1ba.");
    rig_finish();
}

Test(chain, that_cannot_go_on_cancels_the_future_and_still_releases)
{
    rig_start();
    covey_ref actor = stepper_spawn();
    assert_fails(covey_finish(begin(actor, CONTINUES_WITH_NOTHING)), COVEY_INVALID, "a function");
    assert_status(covey_wait_for(awaited[1], 0), COVEY_CANCELLED);
    stepper_finish(actor, "1ba.");
    assert_fails(covey_continue(root, covey_promise(root), second, NULL, NULL), COVEY_INVALID,
                 "own handler");
    rig_finish();
}

Test(chain, of_a_send_fails_the_actor_with_its_error)
{
    rig_start();
    covey_ref actor = stepper_spawn();
    covey_promise_end(awaited[0], covey_fail(COVEY_IO, "disk is full"));
    assert_ok(covey_send(root, actor, NUMBER(CONTINUES)));
    cr_assert_str_eq(rig_failure()->cause, "disk is full");
    stepper_finish(actor, "a.");
    rig_finish();
}

Test(chain, is_cancelled_with_its_call_but_goes_on_after_its_reply)
{
    rig_start();
    covey_ref actor = stepper_spawn();
    COVEY_AUTO covey_future *call = begin(actor, CONTINUES);
    covey_future_cancel(call);
    assert_status(covey_wait_for(awaited[1], PATIENCE), COVEY_CANCELLED);
    ping(actor);
    cr_assert_str_eq(trace, "1ba");
    stepper_finish(actor, "1ba.");

    actor = stepper_spawn();
    assert_ok(covey_finish(begin(actor, REPLIES_AND_CONTINUES)));
    cr_assert(covey_promise_end(awaited[1], COVEY_OK));
    stepper_finish(actor, "12ba.");
    rig_finish();
}

Test(chain, ends_before_its_actors_cleanup)
{
    rig_start();
    for (int kills = 0; kills < 2; kills++) {
        covey_ref actor = stepper_spawn();
        covey_future *call = begin(actor, CONTINUES);
        assert_ok(covey_finish(kills ? covey_kill(root, actor) : covey_stop(root, actor)));
        assert_fails(covey_finish(call), COVEY_PEER_LOST, kills ? "was killed" : "has stopped");
        assert_status(covey_wait_for(awaited[1], 0), COVEY_CANCELLED);
        stepper_finish(actor, "1ba.");
    }
    rig_finish();
}

Test(chain, releases_nothing_while_its_future_is_open)
{
    rig_start();
    const char *gate = gate_create();
    covey_ref actor = stepper_spawn(), busy = rig_probe(&dedicated_probe, 0);
    assert_ok(covey_send(root, busy, BLOCK_AT(gate)));
    covey_future_release(awaited[1]);
    awaited[1] = covey_stop(root, busy);
    COVEY_AUTO covey_future *call = begin(actor, CONTINUES);
    covey_future_cancel(call);
    ping(actor);
    cr_assert_str_eq(trace, "1");
    gate_open(gate);
    stepper_finish(actor, "1ba.");
    rig_finish();
}

Test(chain, that_holds_comes_before_other_mail_and_a_stop)
{
    rig_start();
    covey_ref actor = stepper_spawn();
    covey_future *call = CALL(actor, NUMBER(HOLDS));
    covey_future *later = CALL(actor, ORDER(.verb = VERB__NOTHING));
    covey_future_release(covey_stop(root, actor));
    covey_promise_end(awaited[0], COVEY_OK);
    covey_promise_end(awaited[1], COVEY_OK);
    assert_ok(covey_finish(call));
    cr_assert_eq(number_of(later), 4);
    stepper_finish(actor, "12ba.");
    rig_finish();
}

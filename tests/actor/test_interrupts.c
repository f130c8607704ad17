/* A dedicated handler that waits is woken by a cancel, a deadline or a kill. */
#include "tests/actor/rig.h"

#include <covey/async.h>

/* What the handler does before it waits, and how it waits. */
enum {
    PLAINLY,
    AFTER_KEEPING,
    AFTER_REPLYING,
    WITH_WAIT_FOR,
    IN_CLEANUP
};

/* The handler ends `entered`, waits for `awaited`, and ends `returned` as that wait did. */
static covey_future *entered, *awaited, *returned;

static covey_status wait_and_tell(bool with_wait_for)
{
    covey_promise_end(entered, COVEY_OK);
    covey_status status =
        with_wait_for ? covey_wait_for(awaited, COVEY_FOREVER) : covey_wait(awaited);
    covey_promise_end(returned, status);
    return status;
}

static covey_status on_wait(covey_ctx *ctx, bool *in_cleanup, const Number *how)
{
    covey_token *token = how->value == AFTER_KEEPING ? covey_keep(ctx) : NULL;
    if (how->value == AFTER_REPLYING)
        COVEY_TRY(covey_reply(ctx, NULL));
    *in_cleanup = how->value == IN_CLEANUP;
    if (!*in_cleanup)
        COVEY_TRY(wait_and_tell(how->value == WITH_WAIT_FOR));
    covey_token_drop(token);
    return covey_reply(ctx, NULL);
}

static void on_cleanup(covey_ctx *ctx, bool *in_cleanup, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    if (*in_cleanup)
        (void)wait_and_tell(false);
}

COVEY_ACTOR(waiter, bool, COVEY_ON(Number, number, on_wait), COVEY_CLEANUP(on_cleanup),
            COVEY_DEDICATED);

static covey_ref waiter_spawn(covey_ctx *owner, covey_future *future)
{
    entered = covey_promise(root);
    returned = covey_promise(root);
    awaited = future;
    covey_ref actor;
    assert_ok(covey_spawn(owner, &waiter, NULL, &actor));
    return actor;
}

static void waiter_finish(covey_ref actor, covey_status expected)
{
    assert_status(covey_wait_for(returned, PATIENCE), expected);
    (void)covey_finish(covey_stop(root, actor));
    covey_future_release(entered);
    covey_future_release(awaited);
    covey_future_release(returned);
}

static covey_future *write_that_never_comes(void)
{
    covey_transport *transport;
    assert_ok(covey_transport_of(root, &transport));
    return covey_wait_for_write(transport, 7, 1, NULL, 0, COVEY_FOREVER);
}

Test(interrupt, comes_with_a_cancel_and_the_actor_lives_on)
{
    rig_start();
    covey_ref actor = waiter_spawn(root, write_that_never_comes());
    COVEY_AUTO covey_future *call = CALL(actor, NUMBER(PLAINLY));
    assert_ok(covey_wait(entered));
    covey_future_cancel(call);
    assert_ok(covey_finish(CALL(actor, NUMBER(IN_CLEANUP))));
    assert_status(covey_wait_for(awaited, 0), COVEY_CANCELLED);
    waiter_finish(actor, COVEY_CANCELLED);
    rig_finish();
}

Test(interrupt, comes_with_a_deadline_even_one_that_passed_before_the_wait)
{
    rig_start();
    covey_duration timeouts[] = {-1, COVEY_MILLISECONDS(20)};
    for (size_t i = 0; i < 2; i++) {
        covey_ref actor = waiter_spawn(root, covey_promise(root));
        assert_status(covey_finish(covey_call(root, actor, NUMBER(PLAINLY), timeouts[i])),
                      COVEY_DEADLINE);
        waiter_finish(actor, COVEY_CANCELLED);
    }
    rig_finish();
}

/* rig_finish() checks that no failure was reported. */
Test(interrupt, comes_with_a_kill_which_is_still_no_failure)
{
    rig_start();
    for (int is_call = 0; is_call < 2; is_call++) {
        covey_ref actor = waiter_spawn(root, covey_promise(root));
        covey_future *end = covey_monitor(root, actor);
        covey_future *sent = is_call ? CALL(actor, NUMBER(PLAINLY))
                                     : covey_send_when_room(root, actor, NUMBER(PLAINLY));
        assert_ok(covey_wait(entered));
        assert_ok(covey_finish(covey_kill(root, actor)));
        assert_status(covey_finish(end), COVEY_KILLED);
        assert_status(covey_finish(sent), is_call ? COVEY_PEER_LOST : COVEY_OK);
        waiter_finish(actor, COVEY_CANCELLED);
    }
    rig_finish();
}

Test(interrupt, comes_with_the_kill_of_its_owner)
{
    rig_start();
    covey_ref actor = waiter_spawn(root, covey_promise(root));
    assert_ok(covey_send(root, actor, NUMBER(PLAINLY)));
    assert_ok(covey_wait(entered));
    assert_ok(covey_finish(covey_kill(root, covey_self(root))));
    waiter_finish(actor, COVEY_CANCELLED);
    rig_finish();
}

/* The promise's cancel shows that the interrupt has come, and has passed over the stop. */
Test(interrupt, leaves_a_stop_to_finish)
{
    rig_start();
    const char *gate = gate_create();
    covey_ref busy = rig_probe(&dedicated_probe, 0);
    assert_ok(covey_send(root, busy, BLOCK_AT(gate)));
    covey_future *parts[] = {covey_stop(root, busy), covey_promise(root)};
    covey_ref actor = waiter_spawn(root, covey_future_join(parts, 2));
    COVEY_AUTO covey_future *call = CALL(actor, NUMBER(PLAINLY));
    covey_future_cancel(call);
    assert_status(covey_finish(parts[1]), COVEY_CANCELLED);
    assert_status(covey_wait_for(returned, 0), COVEY_PENDING);
    gate_open(gate);
    assert_ok(covey_finish(parts[0]));
    waiter_finish(actor, COVEY_CANCELLED);
    rig_finish();
}

Test(interrupt, spares_a_cleanup_a_wait_for_and_a_call_that_is_kept_or_answered)
{
    rig_start();
    for (int how = AFTER_KEEPING; how <= IN_CLEANUP; how++) {
        covey_ref actor = waiter_spawn(root, covey_promise(root));
        COVEY_AUTO covey_future *call = CALL(actor, NUMBER(how));
        if (how == IN_CLEANUP) {
            assert_ok(covey_wait(call));
            covey_future_release(covey_kill(root, actor));
        }
        assert_ok(covey_wait(entered));
        covey_future_cancel(call);
        assert_status(covey_wait_for(awaited, COVEY_MILLISECONDS(30)), COVEY_PENDING);
        covey_promise_end(awaited, COVEY_OK);
        waiter_finish(actor, COVEY_OK);
    }
    rig_finish();
}

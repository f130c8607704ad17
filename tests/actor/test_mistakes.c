/* What a newcomer gets wrong is told apart, by name. */
#include "tests/actor/rig.h"

#include <covey/log.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>

static covey_status on_bare(covey_ctx *ctx, char *self, const Number *number)
{
    (void)ctx, (void)self;
    return (covey_status)number->value;
}

COVEY_ACTOR(terse, char, COVEY_ON(Number, number, on_bare));

Test(mistakes, a_bare_status_names_its_handler)
{
    rig_start();
    covey_ref actor = rig_probe(&terse, 0);
    assert_fails(covey_finish(CALL(actor, NUMBER(-1))), -1, "terse's on_bare returned -1");
    assert_ok(covey_send(root, actor, NUMBER(COVEY_FAILED)));
    assert_contains(rig_failure()->cause, "on_bare returned 1 (failed) with no message");
    rig_finish();
}

Test(mistakes, a_nested_message_without_its_init_is_refused)
{
    rig_start();
    covey_ref actor = rig_probe(&probe, 0);
    assert_fails(covey_send(root, actor, ORDER(.to = &(Covey__Ref){.port = 1})), COVEY_INVALID,
                 "the field `to` of a Order was not set up");
    rig_finish();
}

Test(mistakes, a_reply_outside_a_handler_is_refused)
{
    rig_start();
    assert_fails(covey_reply(root, NUMBER(1)), COVEY_INVALID, "covey_keep()");
    rig_finish();
}

Test(mistakes, an_exit_outside_a_handler_is_refused)
{
    rig_start();
    assert_fails(covey_exit(root, COVEY_OK), COVEY_INVALID, "covey_stop()");
    assert_fails(covey_exit(root, covey_fail(COVEY_IO, "disk is full")), COVEY_INVALID,
                 "It was given: disk is full");
    assert_ok(covey_finish(CALL(rig_probe(&probe, 0), NUMBER(1))));
    rig_finish();
}

static covey_status go_on(covey_ctx *ctx, void *state, covey_future *future, void *arg)
{
    (void)ctx, (void)state, (void)future, (void)arg;
    return COVEY_OK;
}

Test(mistakes, a_hold_outside_a_handler_is_refused)
{
    rig_start();
    assert_fails(covey_then(root, covey_monitor(root, rig_probe(&probe, 0)), go_on, NULL,
                            COVEY_OPTIONS(covey_then_options, .hold = true)),
                 COVEY_INVALID, "own handler");
    rig_finish();
}

static struct {
    covey_ctx *ctx;
    sem_t entered, may_return;
} paused;

static covey_status on_pause(covey_ctx *ctx, char *self, const Number *number)
{
    (void)self;
    paused.ctx = ctx;
    sem_post(&paused.entered);
    sem_wait(&paused.may_return);
    if (!covey_ref_equal(covey_sender(ctx), covey_self(root)))
        return covey_fail(COVEY_FAILED, "the sender is wrong");
    return covey_reply(ctx, &number->base);
}

COVEY_ACTOR(pauser, char, COVEY_ON(Number, number, on_pause));

/* Tries each "handler only" call on the paused actor, and counts the refusals. */
static int64_t meddle(void)
{
    covey_ctx *ctx = paused.ctx;
    int64_t refused = !covey_sender(ctx).process && strstr(covey_error(), "covey_sender() works");
    refused += !covey_keep(ctx) && strstr(covey_error(), "covey_keep() works");
    refused += !covey_cancelled(ctx) && strstr(covey_error(), "covey_cancelled() works");
    refused += covey_reply(ctx, NUMBER(-1)) == COVEY_INVALID;
    refused += covey_exit(ctx, COVEY_OK) == COVEY_INVALID;
    return refused + (covey_then(ctx, covey_monitor(root, covey_self(root)), go_on, NULL,
                                 COVEY_OPTIONS(covey_then_options, .hold = true)) == COVEY_INVALID);
}

static covey_status on_meddle(covey_ctx *ctx, char *self, const Number *number)
{
    (void)self, (void)number;
    return covey_reply(ctx, NUMBER(meddle()));
}

COVEY_ACTOR(meddler, char, COVEY_ON(Number, number, on_meddle));

Test(mistakes, handler_only_calls_are_refused_to_others_while_the_handler_runs)
{
    rig_start();
    sem_init(&paused.entered, 0, 0);
    sem_init(&paused.may_return, 0, 0);
    covey_ref actor = rig_probe(&pauser, 0);
    for (int64_t round = 0; round < 3; round++) {
        covey_future *call = CALL(actor, NUMBER(round));
        sem_wait(&paused.entered);
        cr_assert_eq(round % 2 ? meddle() : number_of(CALL(rig_probe(&meddler, 0), NUMBER(0))), 6);
        sem_post(&paused.may_return);
        cr_assert_eq(number_of(call), round);
    }
    rig_finish();
}

static covey_status destroy_runtime(covey_ctx *ctx, void *returned, const covey_failure *failure)
{
    (void)ctx, (void)failure;
    covey_runtime_destroy(runtime);
    atomic_store((atomic_bool *)returned, true);
    return COVEY_OK;
}

Test(mistakes, a_destroy_from_the_roots_hook_is_ignored)
{
    atomic_bool returned = false;
    rig_start();
    assert_ok(covey_supervise(root, destroy_runtime, &returned));
    assert_ok(covey_send(root, rig_probe(&terse, 0), NUMBER(COVEY_FAILED)));
    assert_eventually(atomic_load(&returned));
    assert_ok(covey_finish(CALL(rig_probe(&probe, 0), NUMBER(1))));
    rig_finish();
}

Test(mistakes, a_timeout_in_seconds_is_pointed_out)
{
    rig_start();
    assert_fails(
        covey_finish(covey_call(root, rig_probe(&probe, 0), ORDER(.verb = VERB__KEEP), 30)),
        COVEY_DEADLINE, "COVEY_SECONDS");
    rig_finish();
}

Test(mistakes, waits_too_short_to_poll_do_not_starve_the_loop)
{
    rig_start();
    assert_ok(covey_finish(covey_timer(root, NULL, COVEY_MILLISECONDS(1), 0)));
    COVEY_AUTO covey_future *sleep = covey_timer(root, NULL, COVEY_MILLISECONDS(5), 0);
    while (covey_wait_for(sleep, 1) == COVEY_PENDING) {
    }
    assert_ok(covey_wait(sleep));
    rig_finish();
}

static void log_count(void *count, covey_log_level level, const char *message)
{
    *(atomic_int *)count += level == COVEY_LOG_WARNING && strstr(message, "no handler for Text");
}

Test(mistakes, a_send_that_nothing_handles_reaches_the_programs_log)
{
    atomic_int warnings = 0;
    covey_log_set(log_count, &warnings);
    rig_start();
    assert_ok(covey_send(root, rig_probe(&terse, 0), &((Text)TEXT__INIT).base));
    assert_eventually(atomic_load(&warnings));
    rig_finish();
    covey_log_set(NULL, NULL);
    cr_assert_eq(warnings, 1);
}

static covey_status on_last_words(covey_ctx *ctx, char *self, const Covey__Ref *to)
{
    (void)self;
    COVEY_TRY(covey_exit(ctx, COVEY_OK));
    COVEY_TRY(covey_send(ctx, covey_ref_from_message(to), &((Text)TEXT__INIT).base));
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(leaver, char, COVEY_ON(Covey__Ref, covey__ref, on_last_words));

Test(mistakes, a_send_that_nothing_handles_is_logged_though_its_sender_ends)
{
    atomic_int warnings = 0;
    covey_log_set(log_count, &warnings);
    rig_start();
    Covey__Ref to;
    covey_ref receiver = rig_probe(&terse, 0);
    covey_ref_to_message(receiver, &to);
    assert_ok(covey_finish(CALL(rig_probe(&leaver, 0), &to.base)));
    rig_finish();
    covey_log_set(NULL, NULL);
    cr_assert_eq(warnings, 1);
}

Test(mistakes, a_failure_that_nobody_handles_ends_the_runtimes_future)
{
    rig_start();
    COVEY_AUTO covey_future *ended = covey_runtime_ended(runtime);
    covey_ref bystander = rig_probe(&probe, 0);
    assert_ok(covey_send(root, rig_probe(&terse, 0), NUMBER(COVEY_FAILED)));
    cr_assert_eq(rig_failure()->status, COVEY_FAILED);
    assert_ok(covey_supervise(root, NULL, NULL));
    assert_ok(covey_send(root, rig_probe(&terse, 0), NUMBER(COVEY_IO)));
    assert_fails(covey_wait(ended), COVEY_IO, "terse failed: terse's on_bare returned 18");
    assert_ok(covey_finish(CALL(bystander, NUMBER(1))));
    rig_finish();
    assert_fails(covey_wait(ended), COVEY_IO, "terse failed");
}

Test(mistakes, the_runtimes_future_tells_of_a_failure_while_stopping)
{
    for (covey_status last = COVEY_OK; last <= COVEY_FAILED; last++) {
        assert_ok(covey_runtime_create(NULL, &runtime));
        root = covey_runtime_root(runtime);
        covey_future *ended = covey_runtime_ended(runtime);
        assert_ok(covey_send(root, rig_probe(&terse, 0), NUMBER(last)));
        covey_runtime_destroy(runtime);
        assert_status(covey_finish(ended), last);
    }
}

/* Futures with many results that end at the first failure. */
#include "tests/job/rig.h"

#include <covey/async.h>
#include <signal.h>

#define KEEP ORDER(.verb = VERB__KEEP)

static bool kept_is_cancelled(const covey_mesh *mesh, size_t rank)
{
    return number_of(CALL_ONE(mesh, rank, ORDER(.verb = VERB__IS_KEPT_CANCELLED)));
}

Test(fail_fast, a_reduction_ends_when_a_rank_dies_though_it_is_restarted)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=3", COVEY_OPTIONS(covey_mesh_options, .restarts = 1));
    COVEY_AUTO covey_future *sum = covey_mesh_reduce(root, mesh, KEEP, COVEY_SUM, COVEY_FOREVER);
    cr_assert_eq(kill(pid_of(mesh, 1), SIGKILL), 0);
    assert_fails(covey_wait_for(sum, PATIENCE), COVEY_PEER_LOST, "probe rank 1");
    for (size_t rank = 0; rank < 3; rank += 2) {
        assert_fails(covey_future_result(sum, rank), COVEY_CANCELLED, "another rank failed");
        cr_assert(kept_is_cancelled(mesh, rank));
    }
    rig_finish();
}

/* Rank 0 answers, rank 2 fails, and rank 1 never would. */
static void mesh_call_check(bool asked_before)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=3", NULL);
    COVEY_AUTO covey_future *call = covey_mesh_call(root, mesh, KEEP, COVEY_FOREVER);
    if (asked_before)
        cr_assert_eq(covey_future_fail_fast(call), call);
    assert_ok(covey_finish(CALL_ONE(mesh, 0, ORDER(.verb = VERB__ANSWER_KEPT, .value = 7))));
    cr_assert_eq(number_of(covey_mesh_next(call)), 7);
    assert_ok(covey_finish(CALL_ONE(mesh, 2, ORDER(.verb = VERB__DROP_KEPT))));
    assert_status(covey_finish(covey_mesh_next(call)), COVEY_NO_REPLY);
    if (!asked_before) {
        cr_assert_not(kept_is_cancelled(mesh, 1));
        (void)covey_future_fail_fast(call);
    }
    assert_fails(covey_wait_for(call, PATIENCE), COVEY_NO_REPLY, "probe rank 2");
    cr_assert_eq(COVEY_REPLY(call, 0, Number, number)->value, 7);
    assert_status(covey_future_result(call, 1), COVEY_CANCELLED);
    cr_assert(kept_is_cancelled(mesh, 1));
    rig_finish();
}

Test(fail_fast, a_mesh_call_keeps_the_results_that_it_has)
{
    mesh_call_check(true);
}

Test(fail_fast, may_be_asked_for_after_the_failure)
{
    mesh_call_check(false);
}

Test(fail_fast, a_join_cancels_its_other_members)
{
    rig_start();
    for (int asked_before = 0; asked_before < 2; asked_before++) {
        covey_future *members[] = {covey_promise(root), covey_promise(root), covey_promise(root)};
        COVEY_AUTO covey_future *all = covey_future_join(members, 3);
        if (asked_before)
            (void)covey_future_fail_fast(all);
        covey_promise_end(members[0], COVEY_OK);
        assert_status(covey_wait_for(members[1], 0), COVEY_PENDING);
        covey_promise_end(members[2], covey_fail(COVEY_IO, "disk is full"));
        assert_fails(covey_wait_for(asked_before ? all : covey_future_fail_fast(all), 0), COVEY_IO,
                     "disk is full");
        assert_ok(covey_finish(members[0]));
        assert_status(covey_finish(members[1]), COVEY_CANCELLED);
        assert_status(covey_finish(members[2]), COVEY_IO);
    }
    assert_status(covey_finish(covey_future_fail_fast(NULL)), COVEY_INVALID);
    rig_finish();
}

Test(fail_fast, a_join_ends_at_the_first_failed_rank_of_a_member)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", NULL);
    COVEY_AUTO covey_future *call = covey_mesh_call(root, mesh, KEEP, COVEY_FOREVER);
    COVEY_AUTO covey_future *other = covey_promise(root);
    COVEY_AUTO covey_future *all =
        covey_future_fail_fast(covey_future_join((covey_future *[]){call, other}, 2));
    assert_ok(covey_finish(CALL_ONE(mesh, 1, ORDER(.verb = VERB__DROP_KEPT))));
    assert_fails(covey_wait_for(all, PATIENCE), COVEY_NO_REPLY, "probe rank 1");
    assert_status(covey_future_result(all, 1), COVEY_CANCELLED);
    rig_finish();
}

Test(fail_fast, wakes_the_dedicated_handlers_of_the_other_ranks)
{
    rig_start();
    covey_mesh *mesh;
    assert_ok(covey_mesh_spawn(rig_procs("gpus=3"), &dedicated_probe, NULL, &mesh));
    assert_fails(covey_finish(covey_mesh_reduce(root, mesh, ORDER(.verb = VERB__WAIT, .value = 1),
                                                COVEY_SUM, COVEY_FOREVER)),
                 COVEY_DENIED, "rank 1");
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    assert_ok(covey_mesh_send(root, mesh, ORDER(.verb = VERB__WAIT, .value = -1)));
    assert_ok(covey_finish(covey_mesh_kill(mesh)));
    rig_finish();
}

static covey_status on_mesh(covey_ctx *ctx, covey_mesh **mesh, const Number *number)
{
    (void)number;
    COVEY_AUTO covey_future *call = covey_mesh_call(ctx, *mesh, KEEP, COVEY_FOREVER);
    return covey_finish(covey_mesh_next(call));
}

COVEY_ACTOR(streamer, covey_mesh *, COVEY_ON(Number, number, on_mesh), COVEY_DEDICATED);

Test(interrupt, of_a_wait_for_the_next_result_cancels_the_mesh_call)
{
    rig_start();
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    covey_ref actor;
    assert_ok(
        covey_spawn(root, &streamer, COVEY_OPTIONS(covey_spawn_options, .state = &mesh), &actor));
    COVEY_AUTO covey_future *call = CALL(actor, NUMBER(1));
    covey_future_cancel(call);
    assert_ok(covey_finish(covey_stop(root, actor)));
    cr_assert(kept_is_cancelled(mesh, 0));
    rig_finish();
}

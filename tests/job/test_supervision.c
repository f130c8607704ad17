#include "tests/job/rig.h"

#include <signal.h>
#include <stdlib.h>

Test(supervision, hears_of_a_killed_proc_at_once_and_respawns_the_rank)
{
    setenv("COVEY_LEASE", "24h", 1); /* so no heartbeat can be what tells */
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=4", NULL), *healthy = slice_of(mesh, "gpus=::2");
    covey_ref old = covey_mesh_ref(mesh, 1);
    pid_t pid = pid_of(mesh, 1);
    covey_future *direct = CALL(old, ORDER(.verb = VERB__KEEP));
    assert_ok(covey_send(root, old,
                         ORDER(.verb = VERB__CRASH, .value = SIGKILL, .text = "my last words\n")));
    assert_fails(covey_finish(direct), COVEY_PEER_LOST, "SIGKILL");
    const covey_failure *failure = rig_failure();
    cr_assert(failure->mesh == mesh && failure->rank == 1 && failure->signal == SIGKILL);
    cr_assert(covey_ref_equal(failure->actor, old));
    cr_assert_str_eq(failure->name, "probe");
    cr_assert_str_eq(failure->stderr_tail, "my last words\n");
    assert_contains(failure->cause, test_format("(pid %d on ", pid));
    assert_contains(failure->cause, ") was ended by SIGKILL");

    COVEY_AUTO covey_future *call = CALL_ALL(mesh, NUMBER(1));
    assert_fails(covey_wait(call), COVEY_NOT_DELIVERED, "probe rank 1");
    assert_ok(covey_future_result(call, 3));
    assert_ok(covey_finish(CALL_ALL(healthy, NUMBER(1))));

    assert_ok(covey_mesh_respawn(mesh, 1));
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    cr_assert_neq(pid_of(mesh, 1), pid);
    cr_assert_eq(value_of(CALL(covey_mesh_ref(mesh, 1), ORDER(.verb = VERB__WHO)), 1), 1);
    assert_fails(covey_finish(CALL(old, NUMBER(1))), COVEY_NOT_DELIVERED, "SIGKILL");
    covey_mesh_release(healthy);
    rig_finish();
}

Test(supervision, respawns_a_failed_or_a_living_actor_in_its_proc)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", COVEY_OPTIONS(covey_mesh_options, .init = NUMBER(8)));
    pid_t pid = pid_of(mesh, 0);
    for (int fails = 0; fails < 2; fails++) {
        covey_ref old = covey_mesh_ref(mesh, 0);
        if (fails) {
            assert_ok(covey_send(root, old, ORDER(.verb = VERB__FAIL, .text = "oops")));
            cr_assert_str_eq(rig_failure()->cause, "oops");
        }
        assert_ok(covey_mesh_respawn(mesh, 0));
        cr_assert_eq(pid_of(mesh, 0), pid);
        cr_assert_eq(value_of(CALL(covey_mesh_ref(mesh, 0), ORDER(.verb = VERB__WHO)), 4), 8);
        assert_status(covey_finish(CALL(old, NUMBER(1))), COVEY_NOT_DELIVERED);
    }
    rig_finish();
}

Test(supervision, starts_a_respawned_actor_only_after_the_old_ones_cleanup)
{
    rig_start();
    covey_procs *procs = rig_procs(NULL);
    covey_mesh *holder, *bystander;
    Text gate = TEXT__INIT;
    gate.text = (char *)gate_create();
    assert_ok(covey_mesh_spawn_named(
        procs, "holder", COVEY_OPTIONS(covey_mesh_options, .init = &gate.base), &holder));
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &bystander));
    assert_ok(covey_finish(CALL_ALL(holder, NUMBER(1))));
    assert_ok(covey_mesh_respawn(holder, 0));
    assert_ok(covey_mesh_respawn(holder, 0)); /* the third waits for the first too */
    covey_future *call = CALL_ALL(holder, NUMBER(7));
    assert_ok(covey_finish(CALL_ALL(bystander, NUMBER(1))));
    assert_status(covey_wait_for(call, COVEY_MILLISECONDS(20)), COVEY_PENDING);
    gate_open(gate.text);
    cr_assert_eq(number_of(call), 7);
    rig_finish();
}

Test(supervision, restarts_by_policy_up_to_its_limit)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", COVEY_OPTIONS(covey_mesh_options, .restarts = 2,
                                                        .backoff = COVEY_MILLISECONDS(5)));
    pid_t other = pid_of(mesh, 0);
    const ProtobufCMessage *crash = ORDER(.verb = VERB__CRASH, .value = SIGKILL);
    for (int i = 0; i < 2; i++) {
        assert_status(covey_finish(CALL_ONE(mesh, 1, crash)), COVEY_PEER_LOST);
        assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    }
    assert_status(covey_finish(CALL_ONE(mesh, 1, crash)), COVEY_PEER_LOST);
    cr_assert_eq(rig_failure()->rank, 1);
    cr_assert_eq(pid_of(mesh, 0), other);
    rig_finish();
}

Test(supervision, restarts_a_group_together_even_if_its_ranks_are_stuck)
{
    setenv("COVEY_STOP_TIMEOUT", "2s", 1);
    rig_start();
    covey_mesh *mesh = rig_mesh("dp=2,tp=2", COVEY_OPTIONS(covey_mesh_options, .restarts = 1,
                                                           .backoff = 1, .restart_group = "tp"));
    pid_t before[4];
    for (size_t rank = 0; rank < 4; rank++)
        before[rank] = pid_of(mesh, rank);
    const char *gate = gate_create();
    covey_future *stuck = CALL_ONE(mesh, 2, BLOCK_AT(gate));
    gate_await(gate, 1);
    assert_ok(covey_send(root, covey_mesh_ref(mesh, 3), ORDER(.verb = VERB__FAIL, .text = "oops")));
    assert_fails(covey_finish(stuck), COVEY_PEER_LOST, "had not stopped");
    for (size_t rank = 0; rank < 4; rank++)
        cr_assert_eq(pid_of(mesh, rank) == before[rank], rank < 2);
    rig_finish();
}

Test(supervision, kills_a_proc_that_is_silent_for_the_lease)
{
    setenv("COVEY_LEASE", "2s", 1);
    rig_start();
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    pid_t pid = pid_of(mesh, 0);
    process_stop(pid);
    assert_fails(covey_finish(CALL_ALL(mesh, NUMBER(1))), COVEY_NOT_DELIVERED, "silent for 2 s");
    assert_contains(rig_failure()->cause, "COVEY_LEASE");
    cr_assert_not(process_alive(pid));
    rig_finish();
}

Test(supervision, takes_a_killed_mesh_for_no_failure)
{
    rig_start();
    covey_procs *procs = rig_procs("gpus=2");
    covey_mesh *mesh;
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    pid_t pid = pid_of(mesh, 1);
    covey_future *open = CALL_ALL(mesh, ORDER(.verb = VERB__KEEP)),
                 *ends = covey_mesh_monitor(mesh);
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    assert_ok(covey_finish(covey_mesh_kill(procs)));
    cr_assert_not(process_alive(pid));
    assert_status(covey_finish(open), COVEY_PEER_LOST);
    assert_status(covey_finish(ends), COVEY_KILLED);
    covey_mesh_release(mesh);
    covey_mesh_release(procs);
    rig_finish();
}

Test(supervision, tells_a_sender_that_a_lost_peer_leaves_its_messages_in_doubt)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", NULL);
    covey_ref target = covey_mesh_ref(mesh, 1);
    COVEY_AUTO covey_future *bounced = CALL_ONE(mesh, 0, ORDER(.verb = VERB__BOUNCES));
    assert_ok(
        covey_finish(CALL_ONE(mesh, 0, ORDER(.verb = VERB__SEND, .value = 1, .to = REF(target)))));
    cr_assert_eq(number_of(CALL_ONE(mesh, 0, ORDER(.verb = VERB__RELAY, .to = REF(target)))), 1001);
    cr_assert_eq(kill(pid_of(mesh, 1), SIGKILL), 0);
    assert_ok(covey_wait(bounced));
    const Covey__Undelivered *bounce =
        COVEY_REPLY(bounced, 0, Covey__Undelivered, covey__undelivered);
    cr_assert(bounce->status == COVEY_PEER_LOST &&
              covey_ref_equal(covey_ref_from_message(bounce->to), target));
    cr_assert_eq(rig_failure()->rank, 1);
    assert_fails(covey_finish(CALL_ONE(mesh, 0, ORDER(.verb = VERB__RELAY, .to = REF(target)))),
                 COVEY_PEER_LOST, "SIGKILL");
    rig_finish();
}

Test(supervision, is_not_held_up_by_a_proc_that_never_joins)
{
    setenv("COVEY_STOP_TIMEOUT", "1s", 1);
    setenv("COVEY_WINDOW_BYTES", "1MiB", 1);
    for (int kills = 0; kills < 2; kills++) {
        rig_start();
        assert_ok(covey_runtime_join(runtime, NULL, NULL));
        covey_procs *procs;
        covey_mesh *mesh;
        const char *script = "[ $RANK = 0 ] && exec \"$0\"; exec sleep 600";
        assert_ok(covey_procs_spawn(
            covey_hosts(root), "gpus=2",
            COVEY_OPTIONS(covey_procs_options, .command = ARGS("sh", "-c", script, PROC_PROGRAM)),
            &procs));
        assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
        covey_mesh *healthy = slice_of(mesh, "gpus=0"), *absent = slice_of(mesh, "gpus=1");
        while (covey_mesh_send(root, mesh, NUMBER(1)) == COVEY_OK) {
        }
        cr_assert_eq(number_of(CALL(covey_mesh_ref(mesh, 0), NUMBER(1))), 2);
        covey_future *direct = CALL(covey_mesh_ref(mesh, 1), NUMBER(1));
        covey_future_release(covey_mesh_monitor(absent)); /* it waits behind that call */
        assert_ok(covey_finish(covey_mesh_room(root, healthy)));
        assert_ok(covey_finish(CALL_ALL(healthy, NUMBER(1))));
        assert_status(covey_mesh_send(root, absent, NUMBER(1)), COVEY_FULL);

        assert_status(covey_finish(kills ? covey_mesh_kill(procs) : covey_mesh_stop(procs)),
                      kills ? COVEY_OK : COVEY_DEADLINE);
        assert_status(covey_finish(direct), COVEY_NOT_DELIVERED);
        if (!kills)
            assert_contains(rig_failure()->cause, "COVEY_STOP_TIMEOUT");
        covey_mesh_release(healthy);
        covey_mesh_release(absent);
        rig_finish();
    }
}

Test(supervision, fails_calls_to_a_new_procs_other_meshes_until_they_are_respawned)
{
    setenv("COVEY_LEASE", "24h", 1);
    rig_start();
    covey_procs *procs = rig_procs("gpus=2");
    covey_mesh *first, *second;
    Covey__Mesh travelled;
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &first));
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &second));
    assert_ok(covey_mesh_to_message(second, &travelled));
    pid_t old = pid_of(second, 1);
    assert_ok(covey_mesh_respawn(procs, 1));
    cr_assert(rig_failure()->rank == 1 && rig_failure()->rank == 1);
    assert_ok(covey_mesh_respawn(first, 1));
    pid_t replacement = pid_of(first, 1);
    cr_assert_neq(replacement, old);
    assert_fails(covey_finish(CALL_ALL(second, NUMBER(1))), COVEY_NOT_DELIVERED,
                 "not been respawned");
    assert_ok(covey_mesh_respawn(second, 1));
    cr_assert_eq(pid_of(second, 1), replacement);
    cr_assert_eq(
        value_of(CALL_ONE(first, 0, ORDER(.verb = VERB__CALL_MESH, .mesh = &travelled)), 0), 1);
    assert_ok(covey_finish(covey_mesh_kill(second)));
    assert_status(covey_finish(CALL_ALL(second, NUMBER(1))), COVEY_NOT_DELIVERED);
    rig_finish();
}

Test(supervision, stops_cleanly_during_a_long_back_off)
{
    rig_start();
    covey_mesh *mesh = rig_mesh(
        "gpus=2", COVEY_OPTIONS(covey_mesh_options, .restarts = 1, .backoff = COVEY_SECONDS(3600)));
    covey_future *ends = covey_mesh_monitor(mesh);
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    covey_ref failing = covey_mesh_ref(mesh, 0), dying = covey_mesh_ref(mesh, 1);
    assert_ok(covey_send(root, failing, ORDER(.verb = VERB__FAIL, .text = "oops")));
    assert_ok(covey_send(root, dying, ORDER(.verb = VERB__CRASH, .value = SIGKILL)));
    cr_assert_neq(covey_finish(ends), COVEY_OK);
    assert_eventually(!covey_ref_equal(covey_mesh_ref(mesh, 0), failing) &&
                      !covey_ref_equal(covey_mesh_ref(mesh, 1), dying));
    assert_ok(covey_finish(covey_mesh_stop(mesh)));
    rig_finish();
}

Test(supervision, waits_for_the_status_of_a_proc_that_is_slow_to_exit)
{
    rig_start();
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
    const char *const *command = ARGS("sh", "-c", "\"$0\"; sleep 2.5; exit 7", PROC_PROGRAM);
    covey_procs *procs;
    covey_mesh *mesh;
    assert_ok(covey_procs_spawn(covey_hosts(root), NULL,
                                COVEY_OPTIONS(covey_procs_options, .command = command), &procs));
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    assert_ok(covey_mesh_send(root, mesh, ORDER(.verb = VERB__CRASH, .value = SIGKILL)));
    cr_assert_eq(rig_failure()->exit_code, 7);
    rig_finish();
}

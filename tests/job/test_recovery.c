/* Restarts as their callers see them, and ranks that move off a lost host. */
#include "tests/job/rig.h"

#include <signal.h>
#include <stdlib.h>

#define CRASH ORDER(.verb = VERB__CRASH, .value = SIGKILL)
#define FAIL ORDER(.verb = VERB__FAIL, .text = "oops")
#define RESTARTING(...) COVEY_OPTIONS(covey_mesh_options, .backoff = 1, __VA_ARGS__)

static int64_t restarts_of(const covey_mesh *mesh, size_t rank)
{
    return value_of(CALL_ONE(mesh, rank, ORDER(.verb = VERB__WHO)), 5);
}

static pid_t agent_of(const covey_mesh *mesh, size_t rank)
{
    const char *stat = test_read_file(test_format("/proc/%d/stat", pid_of(mesh, rank)), NULL);
    return (pid_t)strtol(strrchr(stat, ')') + 4, NULL, 10);
}

static covey_procs *procs_on(const char *hosts_wanted)
{
    covey_mesh *hosts = slice_of(covey_hosts(root), hosts_wanted);
    covey_procs *procs;
    assert_ok(covey_procs_spawn(hosts, "gpus=2", PROC_OPTIONS, &procs));
    covey_mesh_release(hosts);
    return procs;
}

static covey_mesh *mesh_on(const char *hosts_wanted, const covey_mesh_options *options)
{
    covey_mesh *mesh;
    assert_ok(covey_mesh_spawn(procs_on(hosts_wanted), &probe, options, &mesh));
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    return mesh;
}

static void host_lose(test_child *agents, size_t host)
{
    child_kill(&agents[host]);
    assert_eventually(covey_mesh_host_lost(covey_hosts(root), host));
}

/* The agent is stopped, so the calls are sure to be on their way before it has seen the death. */
Test(recovery, keeps_the_calls_that_a_dead_proc_never_took_for_its_replacement)
{
    test_child agent;
    setenv("COVEY_LEASE", "24h", 1);
    rig_start_hosts(&agent, 1);
    covey_mesh *mesh = mesh_on("", RESTARTING(.restarts = 1));
    pid_t old = pid_of(mesh, 1);
    process_stop(old);
    covey_future *unread = CALL_ALL(mesh, NUMBER(5));
    assert_ok(covey_finish(CALL_ONE(mesh, 0, NUMBER(1)))); /* so the agent has passed that on */
    process_stop(agent.pid);
    cr_assert_eq(kill(old, SIGKILL), 0);
    assert_eventually(!process_alive(old));
    covey_future *later = CALL_ONE(mesh, 1, ORDER(.verb = VERB__WHO));
    process_resume(agent.pid);
    assert_ok(covey_finish(unread));
    cr_assert_eq(value_of(later, 5), 1);

    /* With no restart left there is nothing to wait for. */
    assert_status(covey_finish(CALL_ONE(mesh, 1, CRASH)), COVEY_PEER_LOST);
    assert_fails(covey_finish(CALL_ONE(mesh, 1, NUMBER(1))), COVEY_NOT_DELIVERED, "SIGKILL");
    cr_assert_eq(rig_failure()->rank, 1);
    rig_finish();
    child_finish(&agent);
}

Test(recovery, has_a_call_after_an_actors_failure_wait_for_its_restart)
{
    rig_start();
    covey_mesh *mesh = rig_mesh(NULL, RESTARTING(.restarts = 30));
    for (int64_t round = 1; round <= 30; round++) {
        covey_ref old = covey_mesh_ref(mesh, 0);
        covey_future *end = covey_monitor(root, old);
        assert_ok(covey_send(root, old, FAIL));
        assert_fails(covey_finish(end), COVEY_FAILED, "oops");
        cr_assert_eq(restarts_of(mesh, 0), round);
        assert_eventually(!covey_ref_equal(covey_mesh_ref(mesh, 0), old));
    }
    rig_finish();
}

Test(recovery, tells_the_owner_of_each_restart_if_asked)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", RESTARTING(.restarts = 2, .report_restarts = true));
    for (uint64_t round = 1; round <= 3; round++) {
        assert_status(covey_finish(CALL_ONE(mesh, 1, CRASH)), COVEY_PEER_LOST);
        const covey_failure *failure = rig_failure();
        cr_assert(failure->rank == 1 && failure->signal == SIGKILL);
        cr_assert_eq(failure->restart, round % 3);
    }
    cr_assert_eq(restarts_of(mesh, 0), 0);
    rig_finish();
}

Test(recovery, counts_restarts_within_a_window)
{
    rig_start();
    covey_mesh *forgetful = rig_mesh(NULL, RESTARTING(.restarts = 1, .restart_window = 1));
    covey_mesh *strict =
        rig_mesh(NULL, RESTARTING(.restarts = 1, .restart_window = COVEY_SECONDS(3600)));
    for (int i = 0; i < 3; i++)
        assert_status(covey_finish(CALL_ALL(forgetful, CRASH)), COVEY_PEER_LOST);
    cr_assert_eq(restarts_of(forgetful, 0), 3);
    for (int i = 0; i < 2; i++)
        assert_status(covey_finish(CALL_ALL(strict, CRASH)), COVEY_PEER_LOST);
    cr_assert(rig_failure()->mesh == strict);
    rig_finish();
}

Test(recovery, moves_a_lost_hosts_ranks_to_one_spare_and_on_to_the_next)
{
    test_child agents[5];
    setenv("COVEY_FAN_OUT", "2", 1); /* so that the spares are behind relays */
    rig_start_hosts(agents, 5);
    covey_mesh *mesh = mesh_on("hosts=0:2", RESTARTING(.restarts = 2, .report_restarts = true));
    covey_mesh *other = mesh_on("hosts=1:3", RESTARTING(.restarts = 2, .report_restarts = true));
    Covey__Mesh travelled;
    assert_ok(covey_mesh_to_message(mesh, &travelled));
    const ProtobufCMessage *through = ORDER(.verb = VERB__CALL_MESH, .mesh = &travelled);
    cr_assert_eq(
        value_of(CALL_ONE(other, 3, ORDER(.verb = VERB__KEEP_MESH, .mesh = &travelled)), 0), 4);

    for (size_t lost = 1, spare = 4; spare > 2; lost = spare--) {
        host_lose(agents, lost);
        for (int i = 0; i < 4; i++)
            assert_contains(rig_failure()->cause, "its host is lost");
        for (size_t rank = 0; rank < 2; rank++) {
            cr_assert_eq(agent_of(mesh, rank), agents[0].pid);
            cr_assert_eq(agent_of(mesh, 2 + rank), agents[spare].pid);
            cr_assert_eq(agent_of(other, rank), agents[spare].pid);
        }
        cr_assert_not(covey_mesh_host_lost(mesh, 2));
        cr_assert_eq(value_of(CALL(covey_mesh_ref(mesh, 3), ORDER(.verb = VERB__WHO)), 1), 3);
        cr_assert_eq(value_of(CALL_ONE(other, 3, through), 0), 0 + 1 + 2 + 3);
    }
    covey_mesh *live;
    assert_ok(covey_hosts_live(root, &live));
    cr_assert_eq(covey_mesh_size(live), 3);
    cr_assert(covey_ref_equal(covey_mesh_ref(live, 2), covey_mesh_ref(covey_hosts(root), 3)));
    covey_procs *procs;
    covey_mesh *fresh;
    assert_ok(covey_procs_spawn(live, NULL, PROC_OPTIONS, &procs));
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &fresh));
    cr_assert_eq(agent_of(fresh, 1), agents[2].pid);
    covey_mesh_release(live);
    rig_finish();
    for (size_t host = 0; host < 4; host += host ? 1 : 2)
        child_finish(&agents[host]);
}

Test(recovery, spends_no_restart_on_a_lost_host_when_there_is_no_spare)
{
    test_child agents[2];
    rig_start_hosts(agents, 2);
    covey_mesh *mesh = mesh_on("", RESTARTING(.restarts = 5, .restart_group = "hosts"));
    pid_t survivor = pid_of(mesh, 0);
    host_lose(agents, 1);
    for (int i = 0; i < 2; i++)
        cr_assert_eq(rig_failure()->restart, 0);
    cr_assert(covey_mesh_host_lost(mesh, 2) && !covey_mesh_host_lost(mesh, 1));
    assert_fails(covey_mesh_respawn(mesh, 2), COVEY_UNAVAILABLE, "no spare");
    cr_assert_eq(pid_of(mesh, 0), survivor);
    rig_finish();
    child_finish(&agents[0]);
}

Test(recovery, moves_only_the_rank_that_is_respawned)
{
    test_child agents[2];
    rig_start_hosts(agents, 2);
    covey_mesh *mesh = mesh_on("hosts=0", NULL);
    host_lose(agents, 0);
    cr_assert_eq(rig_failure()->rank + rig_failure()->rank, 1);
    assert_ok(covey_mesh_respawn(mesh, 1));
    COVEY_AUTO covey_future *call = CALL_ALL(mesh, NUMBER(1));
    assert_fails(covey_wait(call), COVEY_NOT_DELIVERED, "its host is lost");
    assert_ok(covey_future_result(call, 1));
    rig_finish();
    child_finish(&agents[1]);
}

Test(recovery, keeps_the_restart_that_found_no_spare_for_a_later_failure)
{
    test_child agents[2];
    rig_start_hosts(agents, 2);
    covey_mesh *mesh = mesh_on("hosts=0", RESTARTING(.restarts = 1, .report_restarts = true));
    covey_procs *in_the_way = procs_on("hosts=1");
    host_lose(agents, 0);
    for (int i = 0; i < 2; i++)
        cr_assert_eq(rig_failure()->restart, 0);
    assert_ok(covey_finish(covey_mesh_kill(in_the_way)));
    assert_eventually(covey_mesh_respawn(mesh, 0) == COVEY_OK);
    assert_status(covey_finish(CALL_ONE(mesh, 0, CRASH)), COVEY_PEER_LOST);
    cr_assert_eq(rig_failure()->restart, 2);
    rig_finish();
    child_finish(&agents[1]);
}

Test(recovery, has_calls_wait_again_once_the_window_has_given_a_restart_back)
{
    const covey_duration window = COVEY_MILLISECONDS(500);
    setenv("COVEY_LEASE", "24h", 1);
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", RESTARTING(.restarts = 1, .restart_window = window));
    assert_status(covey_finish(CALL_ONE(mesh, 1, CRASH)), COVEY_PEER_LOST);
    pid_t second = pid_of(mesh, 1);
    assert_ok(covey_finish(covey_timer(root, NULL, window, 0)));
    process_stop(second);
    covey_future *unread = CALL_ALL(mesh, NUMBER(5));
    assert_ok(covey_finish(CALL_ONE(mesh, 0, NUMBER(1)))); /* so the agent has passed that on */
    cr_assert_eq(kill(second, SIGKILL), 0);
    assert_ok(covey_finish(unread));
    cr_assert_eq(restarts_of(mesh, 1), 2);
    rig_finish();
}

/* As an `init` message is, when a restart sends it again. */
Test(recovery, follows_a_move_with_a_handle_that_was_encoded_before_it)
{
    test_child agents[3];
    rig_start_hosts(agents, 3);
    covey_mesh *mesh = mesh_on("hosts=0", RESTARTING(.restarts = 1, .report_restarts = true));
    covey_mesh *user = mesh_on("hosts=1", RESTARTING(.restarts = 1));
    Covey__Mesh early;
    assert_ok(covey_mesh_to_message(mesh, &early));
    const ProtobufCMessage *through = ORDER(.verb = VERB__CALL_MESH, .mesh = &early);
    host_lose(agents, 0);
    cr_assert_eq(rig_failure()->rank + rig_failure()->rank, 1);
    cr_assert_eq(value_of(CALL_ONE(user, 0, through), 0), 0 + 1);
    assert_status(covey_finish(CALL_ONE(user, 0, CRASH)), COVEY_PEER_LOST);
    cr_assert_eq(value_of(CALL_ONE(user, 0, through), 0), 0 + 1);
    rig_finish();
    for (size_t host = 1; host < 3; host++)
        child_finish(&agents[host]);
}

/* The host that stands in for the lost one has other ranks of `wide`, which have ended. */
Test(recovery, keeps_a_hosts_ranks_together_when_they_cannot_follow_other_meshes)
{
    test_child agents[3];
    rig_start_hosts(agents, 3);
    covey_mesh *narrow = mesh_on("hosts=0", NULL), *wide = mesh_on("hosts=0:3:2", NULL);
    for (size_t rank = 2; rank < 4; rank++)
        assert_status(covey_finish(CALL_ONE(wide, rank, CRASH)), COVEY_PEER_LOST);
    host_lose(agents, 0);
    for (int i = 0; i < 6; i++)
        (void)rig_failure();
    assert_eventually(covey_mesh_respawn(narrow, 0) == COVEY_OK);
    cr_assert_eq(agent_of(narrow, 0), agents[2].pid);
    for (size_t rank = 0; rank < 2; rank++) {
        assert_ok(covey_mesh_respawn(wide, rank));
        cr_assert_eq(agent_of(wide, rank), agents[1].pid);
    }
    rig_finish();
    for (size_t host = 1; host < 3; host++)
        child_finish(&agents[host]);
}

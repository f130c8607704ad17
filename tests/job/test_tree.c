/* Casts through a tree of agents, each a process of its own. */
#include "actors/agent/agent.h"
#include "actors/cast/relay.h"
#include "actors/mesh/mesh.h"
#include "actors/shape/local_job.h"
#include "tests/job/rig.h"

#include <glob.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

Test(tree, reduces_and_gathers_on_the_way_up_over_few_connections)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[7];
    rig_start_hosts(agents, 7);
    covey_mesh *mesh = rig_mesh("gpus=2", NULL), *deep = slice_of(mesh, "hosts=6");
    static const struct {
        covey_reduction reduction;
        int64_t value;
    } cases[] = {{COVEY_SUM, 91}, {COVEY_MIN, 0}, {COVEY_MAX, 13}};
    for (size_t i = 0; i < 3; i++) {
        covey_future *call =
            covey_mesh_reduce(root, mesh, ORDER(.verb = VERB__RANK), cases[i].reduction, PATIENCE);
        assert_ok(covey_wait(call));
        cr_assert_eq(COVEY_REPLY(call, 0, Covey__Values, covey__values)->reals[0],
                     (double)cases[i].value / 2);
        cr_assert_eq(value_of(call, 0), cases[i].value);
    }
    assert_fails(covey_finish(covey_mesh_reduce(root, deep, NUMBER(1), COVEY_SUM, PATIENCE)),
                 COVEY_INVALID, "only covey.Values");

    size_t descriptors = count_descriptors();
    static uint8_t data[200000];
    memset(data, 7, sizeof data);
    Text text = TEXT__INIT;
    text.data = (ProtobufCBinaryData){sizeof data, data};
    COVEY_AUTO covey_future *large = CALL_ALL(mesh, &text.base);
    assert_ok(covey_wait(large));
    for (size_t rank = 0; rank < 14; rank++) {
        const Text *back = COVEY_REPLY(large, rank, Text, text);
        cr_assert(back->data.len == sizeof data && memcmp(back->data.data, data, sizeof data) == 0);
        cr_assert_eq(number_of(CALL_ONE(mesh, rank, NUMBER(1))), 2);
    }
    cr_assert_eq(count_descriptors(), descriptors);
    covey_mesh_release(deep);
    agents_finish(agents, 7);
}

/* The rank has had that many numbered messages, and none out of order. */
static void tally_check(covey_mesh *mesh, size_t rank, int64_t count)
{
    cr_assert_eq(value_of(CALL_ONE(mesh, rank, ORDER(.verb = VERB__TALLY)), 0), count);
    cr_assert_eq(value_of(CALL_ONE(mesh, rank, ORDER(.verb = VERB__TALLY)), 2 * PROBE_SENDERS), 0);
}

/* Host 0 relays to 2 and 3, and host 2 to 6. */
static void relay_loss_check(int signal)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[7];
    rig_start_hosts(agents, 7);
    covey_mesh *mesh = rig_mesh(NULL, NULL), *others = slice_of(mesh, "hosts=1:");
    pid_t lost = pid_of(mesh, 0);
    COVEY_AUTO covey_future *open = CALL_ALL(mesh, ORDER(.verb = VERB__KEEP));
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    Numbered message = NUMBERED__INIT;
    for (message.sequence = 1; message.sequence <= 600; message.sequence++) {
        if (message.sequence == 300)
            cr_assert_eq(kill(agents[0].pid, signal), 0);
        assert_ok(covey_mesh_send(root, others, &message.base));
    }
    const covey_failure *failure = rig_failure();
    cr_assert(failure->mesh == mesh && failure->rank == 0);
    assert_contains(failure->cause, "its host is lost");
    assert_eventually(!process_alive(lost));

    assert_ok(covey_mesh_send(root, others, ORDER(.verb = VERB__ANSWER_KEPT, .value = 3)));
    assert_fails(covey_wait(open), COVEY_PEER_LOST, "rank 0");
    for (size_t rank = 1; rank < 7; rank++) {
        cr_assert_eq(COVEY_REPLY(open, rank, Number, number)->value, 3);
        tally_check(mesh, rank, 600);
    }
    cr_assert_eq(kill(pid_of(mesh, 6), SIGKILL), 0);
    cr_assert_eq(rig_failure()->rank, 6, "supervision has found the new way too");
    child_kill(&agents[0]);
    agents[0].pid = 0;
    covey_mesh_release(others);
    agents_finish(agents, 7);
}

Test(tree, loses_only_the_ranks_of_a_killed_relay)
{
    relay_loss_check(SIGKILL);
}

Test(tree, loses_only_the_ranks_of_a_silent_relay)
{
    setenv("COVEY_LEASE", "3s", 1);
    relay_loss_check(SIGSTOP);
}

/* Such an agent stays while its procs save. This one stays until the end of the test. */
Test(tree, casts_go_around_a_preempted_relay_as_soon_as_it_resigns)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    covey_runtime *agents[7];
    rig_start_hosts_within(agents, 7);
    covey_mesh *mesh = rig_mesh(NULL, NULL), *others = slice_of(mesh, "hosts=1:");
    COVEY_AUTO covey_future *open = CALL_ALL(others, ORDER(.verb = VERB__KEEP));
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    local_job *relay = agents[0]->job;
    agent_note_preempted(relay->agent);
    Numbered message = NUMBERED__INIT;
    for (message.sequence = 1; message.sequence <= 600; message.sequence++) {
        if (message.sequence == 300)
            loop_call(relay->loop, relays_resign, relay);
        assert_ok(covey_mesh_send(root, others, &message.base));
    }
    const covey_failure *failure = rig_failure();
    cr_assert(failure->mesh == mesh && failure->rank == 0);
    assert_contains(failure->cause, "its agent has left the job");

    assert_ok(covey_mesh_send(root, others, ORDER(.verb = VERB__ANSWER_KEPT, .value = 3)));
    assert_ok(covey_wait(open));
    for (size_t rank = 1; rank < 7; rank++)
        tally_check(mesh, rank, 600);
    covey_mesh_release(others);
    rig_finish();
    for (size_t host = 0; host < 7; host++)
        covey_runtime_destroy(agents[host]);
}

/* The actor has ended, so the proc exits with a thread that it has not joined. */
Test(tree, a_proc_exits_once_its_agent_is_silent)
{
    setenv("COVEY_LEASE", "3s", 1);
    test_child agent;
    rig_start_hosts(&agent, 1);
    covey_mesh *mesh;
    assert_ok(covey_mesh_spawn(rig_procs(NULL), &dedicated_probe, NULL, &mesh));
    pid_t proc = pid_of(mesh, 0);
    assert_ok(covey_finish(covey_mesh_stop(mesh)));
    process_stop(agent.pid);
    assert_contains(rig_failure()->cause, "its host is lost");
    assert_eventually(!process_alive(proc));
    child_kill(&agent);
    agent.pid = 0;
    agents_finish(&agent, 1);
}

Test(tree, a_call_handled_behind_two_lost_agents_is_not_called_undelivered)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[3];
    rig_start_hosts(agents, 3);
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    COVEY_AUTO covey_future *open = CALL_ALL(mesh, ORDER(.verb = VERB__KEEP));
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    process_stop(agents[0].pid); /* so that it cannot tell of host 2's end */
    child_kill(&agents[2]);
    child_kill(&agents[0]);
    agents[0].pid = agents[2].pid = 0;
    for (int lost = 0; lost < 2; lost++) {
        assert_status(covey_finish(covey_mesh_next(open)), COVEY_PEER_LOST);
        assert_contains(rig_failure()->cause, "its host is lost");
    }
    agents_finish(agents, 3);
}

/* With a laggard, the relay is lost before it has queued the cast. */
static void missed_cast_check(bool laggard)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    setenv("COVEY_LEASE", "1h", 1);
    covey_runtime *agents[3];
    rig_start_hosts_within(agents, 3);
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    pid_t first = pid_of(mesh, 0);
    rig_link_cut(agents[0], agents[2]->self);
    cr_assert_eq(rig_failure()->rank, 2);
    const char *gate = gate_create();
    assert_ok(covey_send(root, covey_mesh_ref(mesh, 0), BLOCK_AT(gate)));
    gate_await(gate, 1);
    if (laggard)
        process_stop(first);

    /* The sender is one that has not heard of the loss. */
    covey_ctx *sender = covey_runtime_root(agents[1]);
    Covey__Mesh encoded;
    covey_mesh *theirs;
    assert_ok(covey_mesh_to_message(mesh, &encoded));
    assert_ok(covey_mesh_from_message(sender, &encoded, &theirs));
    Numbered message = NUMBERED__INIT;
    message.sequence = 1;
    covey_future *missed = covey_mesh_call(sender, theirs, &message.base, PATIENCE);
    assert_eventually(covey_future_result(missed, 2) != COVEY_PENDING);
    assert_eventually(laggard || !theirs->group->base->barriers->raised_count);
    rig_link_cut(agents[1], agents[0]->self);
    cr_assert_neq(covey_wait(missed), COVEY_OK);
    assert_status(covey_future_result(missed, 2), COVEY_NOT_DELIVERED);
    cr_assert_eq(
        value_of(covey_mesh_call_one(sender, theirs, 2, ORDER(.verb = VERB__TALLY), PATIENCE), 0),
        0);
    covey_future_release(missed);
    covey_mesh_release(theirs);
    gate_open(gate);
    process_resume(first);
    rig_finish();
    for (size_t host = 0; host < 3; host++)
        covey_runtime_destroy(agents[host]);
}

Test(tree, a_host_that_was_cut_off_gets_no_empty_copy_of_a_cast_that_it_missed)
{
    missed_cast_check(false);
}

Test(tree, a_cast_that_was_not_delivered_is_not_sent_again_after_all)
{
    missed_cast_check(true);
}

Test(tree, a_lost_host_ends_even_if_its_relay_is_lost_next)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    setenv("COVEY_LEASE", "2s", 1);
    test_child agents[3];
    rig_start_hosts(agents, 3);
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    process_stop(agents[2].pid);
    cr_assert_eq(rig_failure()->rank, 2);
    child_kill(&agents[0]);
    cr_assert_eq(rig_failure()->rank, 0);
    process_resume(agents[2].pid);
    assert_eventually(!process_alive(agents[2].pid));
    child_wait(&agents[2]);
    agents[0].pid = agents[2].pid = 0;
    agents_finish(agents, 3);
}

Test(tree, a_proc_reaches_a_host_again_that_it_alone_had_lost)
{
    setenv("COVEY_LEASE", "10m", 1);
    test_child agents[2];
    rig_start_hosts(agents, 2);
    covey_mesh *mesh = rig_mesh(NULL, NULL), *first_host = slice_of(covey_hosts(root), "hosts=0");
    covey_procs *impatient;
    covey_mesh *sender;
    assert_ok(covey_procs_spawn(first_host, NULL,
                                COVEY_OPTIONS(covey_procs_options, .command = ARGS(PROC_PROGRAM),
                                              .env = ARGS("COVEY_LEASE=2s")),
                                &impatient));
    assert_ok(covey_mesh_spawn(impatient, &probe, NULL, &sender));
    Covey__Mesh message;
    assert_ok(covey_mesh_to_message(mesh, &message));
    const ProtobufCMessage *call_mesh = ORDER(.verb = VERB__CALL_MESH, .mesh = &message);
    assert_ok(covey_finish(CALL_ALL(sender, call_mesh)));
    process_stop(agents[1].pid);
    assert_fails(covey_finish(CALL_ALL(sender, call_mesh)), COVEY_PEER_LOST, "its host is lost");
    process_resume(agents[1].pid);
    assert_eventually(covey_finish(CALL_ALL(sender, call_mesh)) == COVEY_OK);
    covey_mesh_release(first_host);
    agents_finish(agents, 2);
}

static size_t descriptors_of(pid_t pid)
{
    glob_t found = {0};
    size_t count = glob(test_format("/proc/%d/fd/*", pid), 0, NULL, &found) ? 0 : found.gl_pathc;
    globfree(&found);
    return count;
}

Test(tree, a_stopped_relay_gives_up_its_own_host_and_not_those_behind)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[3];
    rig_start_hosts_with_leases(agents, 3, "3s", "24h");
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    process_stop(agents[0].pid);
    size_t linked = descriptors_of(agents[2].pid);
    assert_eventually(descriptors_of(agents[2].pid) < linked);
    process_resume(agents[0].pid);
    cr_assert_eq(rig_failure()->rank, 0);
    assert_ok(covey_finish(CALL_ONE(mesh, 2, NUMBER(1))));
    child_finish(&agents[0]);
    agents[0].pid = 0;
    agents_finish(agents, 3);
}

Test(tree, tells_of_a_host_whose_ranks_all_died_behind_a_relay_that_is_then_lost)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[3];
    rig_start_hosts(agents, 3);
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    pid_t behind = pid_of(mesh, 2);
    process_stop(agents[0].pid);
    cr_assert_eq(kill(behind, SIGKILL), 0);
    assert_eventually(kill(behind, 0) != 0); /* its agent has reaped it, and told the relay */
    child_kill(&agents[0]);
    agents[0].pid = 0;
    cr_assert_eq(rig_failure()->rank, 0);
    cr_assert_eq(rig_failure()->rank, 2);
    agents_finish(agents, 3);
}

Test(tree, a_monitor_hears_of_a_death_whose_report_was_lost_with_a_relay)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[3];
    rig_start_hosts(agents, 3);
    covey_mesh *mesh = rig_mesh("gpus=2", NULL);
    COVEY_AUTO covey_future *ends = covey_mesh_monitor(mesh);
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    pid_t behind = pid_of(mesh, 4);
    process_stop(agents[0].pid);
    cr_assert_eq(kill(behind, SIGKILL), 0);
    assert_eventually(kill(behind, 0) != 0);
    assert_ok(covey_finish(CALL_ONE(mesh, 5, NUMBER(1)))); /* its agent has told the relay */
    child_kill(&agents[0]);
    agents[0].pid = 0;
    assert_eventually(covey_future_result(ends, 4) == COVEY_PEER_LOST);
    assert_status(covey_future_result(ends, 5), COVEY_PENDING);
    for (int lost = 0; lost < 3; lost++)
        cr_assert_neq(rig_failure()->rank, 5);
    covey_future_cancel(ends);
    agents_finish(agents, 3);
}

Test(tree, a_stall_of_a_whole_host_is_no_silence_between_its_processes)
{
    test_child agents[1];
    rig_start_hosts_with_leases(agents, 1, "3s", "24h");
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    pid_t proc = pid_of(mesh, 0);
    process_stop(proc);
    process_stop(agents[0].pid);
    usleep(3100000);
    process_resume(agents[0].pid);
    usleep(100000); /* so that the agent looks first */
    process_resume(proc);
    cr_assert_eq(pid_of(mesh, 0), proc);
    agents_finish(agents, 1);
}

Test(tree, keeps_the_hosts_behind_a_relay_that_leaves_in_good_order)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[7];
    rig_start_hosts(agents, 7);
    covey_mesh *mesh = rig_mesh(NULL, NULL), *others = slice_of(mesh, "hosts=1:");
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    covey_future_release(covey_stop(root, covey_mesh_ref(covey_hosts(root), 0)));
    const covey_failure *failure = rig_failure();
    cr_assert_eq(failure->rank, 0);
    assert_contains(failure->cause, "its host's agent was ended");
    child_finish(&agents[0]);
    agents[0].pid = 0;
    for (int i = 0; i < 3; i++)
        assert_ok(covey_finish(CALL_ALL(others, NUMBER(1))));
    covey_mesh_release(others);
    agents_finish(agents, 7);
}

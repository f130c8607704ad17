/* Ranks that find their siblings through covey_own_mesh(). */
#include "tests/job/rig.h"

#include <signal.h>

/* The reference that `rank` finds for a slice of its own mesh. */
static covey_ref ref_seen_by(const covey_mesh *mesh, size_t rank, const char *selection)
{
    COVEY_AUTO covey_future *call =
        CALL_ONE(mesh, rank, ORDER(.verb = VERB__OWN_REF, .text = (char *)selection));
    assert_ok(covey_wait(call));
    return covey_ref_from_message(COVEY_REPLY(call, 0, Covey__Ref, covey__ref));
}

static pid_t next_pid_seen_by(const covey_mesh *mesh, size_t rank)
{
    return (pid_t)value_of(CALL_ONE(mesh, rank, ORDER(.verb = VERB__CALL_NEXT)), 0);
}

Test(own_mesh, has_the_shape_and_the_ranks_of_the_spawn)
{
    test_child agents[2];
    rig_start_hosts(agents, 2);
    covey_mesh *some = slice_of(rig_procs("gpus=3"), "gpus=1:"), *procs, *mesh;
    assert_ok(covey_mesh_rename(some, "gpus", "tp", &procs));
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    for (size_t rank = 0; rank < 4; rank++) {
        cr_assert_eq(next_pid_seen_by(mesh, rank), pid_of(mesh, (rank + 1) % 4));
        cr_assert(
            covey_ref_equal(ref_seen_by(mesh, rank, "hosts=1,tp=0"), covey_mesh_ref(mesh, 2)));
    }
    covey_mesh_release(procs);
    covey_mesh_release(some);
    rig_finish();
    child_finish(&agents[0]);
    child_finish(&agents[1]);
}

Test(own_mesh, reaches_replacements_which_know_themselves_and_earlier_ones)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=4", NULL);
    pid_t old = next_pid_seen_by(mesh, 0);
    cr_assert_eq(kill(old, SIGKILL), 0);
    cr_assert_eq(rig_failure()->rank, 1);
    for (size_t rank = 1; rank < 4; rank++)
        assert_ok(covey_mesh_respawn(mesh, rank));
    cr_assert_neq(pid_of(mesh, 1), old);
    cr_assert_eq(next_pid_seen_by(mesh, 0), pid_of(mesh, 1));
    cr_assert(covey_ref_equal(ref_seen_by(mesh, 1, "gpus=1"), covey_mesh_ref(mesh, 1)));
    for (size_t rank = 0; rank < 4; rank++)
        cr_assert(covey_ref_equal(ref_seen_by(mesh, 3, test_format("gpus=%zu", rank)),
                                  covey_mesh_ref(mesh, rank)));

    assert_ok(covey_mesh_respawn(mesh, 3));
    assert_ok(covey_mesh_respawn(mesh, 2));
    assert_ok(covey_mesh_respawn(mesh, 0));
    for (size_t rank = 0; rank < 4; rank++)
        cr_assert(covey_ref_equal(ref_seen_by(mesh, 0, test_format("gpus=%zu", rank)),
                                  covey_mesh_ref(mesh, rank)));
    rig_finish();
}

Test(own_mesh, follows_a_sibling_to_a_spare_host)
{
    test_child agents[3];
    rig_start_hosts(agents, 3);
    covey_mesh *hosts = slice_of(covey_hosts(root), "hosts=0:2"), *procs, *mesh;
    assert_ok(covey_procs_spawn(hosts, NULL, PROC_OPTIONS, &procs));
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    cr_assert_eq(next_pid_seen_by(mesh, 0), pid_of(mesh, 1));
    child_kill(&agents[1]);
    cr_assert_eq(rig_failure()->rank, 1);
    assert_ok(covey_mesh_respawn(mesh, 1));
    cr_assert_eq(next_pid_seen_by(mesh, 0), pid_of(mesh, 1));
    cr_assert_eq(next_pid_seen_by(mesh, 1), pid_of(mesh, 0));
    cr_assert_eq(value_of(CALL(ref_seen_by(mesh, 1, "hosts=1"), ORDER(.verb = VERB__WHO)), 0),
                 pid_of(mesh, 1));
    covey_mesh_release(hosts);
    rig_finish();
    child_finish(&agents[0]);
    child_finish(&agents[2]);
}

Test(own_mesh, is_null_for_an_actor_in_no_mesh)
{
    rig_start();
    covey_ref alone;
    assert_ok(covey_spawn(root, &probe, NULL, &alone));
    assert_fails(covey_finish(CALL(alone, ORDER(.verb = VERB__OWN_REF))), COVEY_NOT_FOUND,
                 "probe is in no mesh");
    cr_assert_null(covey_own_mesh(root));
    rig_finish();
}

/* What a long job's processes remember is bounded by what is alive, or by a limit. */
#include "actor/call.h"
#include "actors/cast/relay.h"
#include "tests/job/rig.h"

#include <stdlib.h>

typedef struct {
    const id_map *map;
    size_t count;
} census;

static void census_take(void *arg)
{
    census *taken = arg;
    taken->count = taken->map->count;
}

/* Of a map that only that runtime's loop changes. */
static size_t count_of(covey_runtime *owner, const id_map *map)
{
    census taken = {map, 0};
    loop_call(owner->loop, census_take, &taken);
    return taken.count;
}

Test(bounds, an_agent_remembers_only_the_latest_procs_to_end)
{
    rig_start();
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
    const covey_procs_options *options =
        COVEY_OPTIONS(covey_procs_options, .command = ARGS("/bin/true"));
    covey_procs *first, *latest = NULL;
    assert_ok(covey_procs_spawn(covey_hosts(root), NULL, options, &first));
    assert_ok(covey_finish(covey_mesh_monitor(first)));
    for (int ended = 0; ended < ENDINGS_KEPT; ended += 32) {
        assert_ok(covey_finish(covey_mesh_monitor(first)));
        covey_mesh_release(latest);
        assert_ok(covey_procs_spawn(covey_hosts(root), "n=32", options, &latest));
        assert_ok(covey_finish(covey_mesh_monitor(latest)));
    }
    assert_fails(covey_finish(covey_mesh_monitor(first)), COVEY_NOT_DELIVERED, "ended long ago");
    assert_ok(covey_finish(covey_mesh_monitor(latest)));
    cr_assert_eq(count_of(runtime, &runtime->job->net->departed.entries), ENDINGS_KEPT);
    assert_ok(covey_mesh_respawn(first, 0));
    assert_ok(covey_finish(covey_mesh_monitor(first)));
    rig_finish();
}

static uint64_t key_of(uint64_t mesh, uint64_t incarnation)
{
    return MESH_ACTOR_BIT | (mesh * MESH_ACTOR_INCARNATIONS + incarnation);
}

static void key_live(uint64_t key, bool fails)
{
    claimed_actor claim;
    assert_ok(mesh_actor_claim(runtime, key, &claim));
    covey_future_release(claim.predecessor);
    if (fails)
        (void)actor_abandon(claim.actor, covey_fail(COVEY_FAILED, "its own cause"));
    else
        assert_ok(actor_start(claim.actor, &(actor_recipe){.owner = root, .type = &probe}));
}

Test(bounds, a_proc_remembers_only_the_latest_actors_to_end)
{
    enum {
        MANY = 2 * ENDINGS_KEPT
    };
    rig_start();
    key_live(key_of(0, 1), false);
    for (uint64_t i = 1; i <= MANY; i++) {
        key_live(key_of(i, 1), true);
        key_live(key_of(MANY + 1, i), true);
    }
    cr_assert_eq(count_of(runtime, &runtime->mesh_actors.actors.entries), 1 + ENDINGS_KEPT);
    cr_assert_eq(count_of(runtime, &runtime->mesh_actors.latest), 1 + ENDINGS_KEPT / 2 + 1);
    cr_assert_eq(number_of(CALL(runtime_ref(runtime, key_of(0, 0)), NUMBER(1))), 2);
    assert_fails(covey_finish(CALL(runtime_ref(runtime, key_of(MANY, 0)), NUMBER(1))),
                 COVEY_NOT_DELIVERED, "its own cause");
    assert_status(covey_finish(CALL(runtime_ref(runtime, key_of(MANY + 1, 1)), NUMBER(1))),
                  COVEY_NOT_DELIVERED);
    rig_finish();
}

Test(bounds, mail_for_an_actor_that_is_never_spawned_fails_and_a_late_spawn_still_works)
{
    setenv("COVEY_LEASE", "100ms", 1);
    rig_start();
    covey_ref absent = runtime_ref(runtime, key_of(1, 0));
    assert_fails(covey_finish(CALL(absent, NUMBER(1))), COVEY_NOT_DELIVERED, "never spawned");
    key_live(key_of(1, 1), false);
    cr_assert_eq(number_of(CALL(absent, NUMBER(1))), 2);
    assert_ok(covey_finish(covey_stop(root, runtime_ref(runtime, key_of(2, 0)))));
    rig_finish();
}

static local_job *job_alone(void)
{
    static covey_runtime of_job = {0};
    static relay_tables relays;
    static local_job job = {.runtime = &of_job, .relays = &relays};
    relays_init(&relays);
    return &job;
}

Test(bounds, senders_are_forgotten_only_when_they_are_many_and_long_idle)
{
    local_job *job = job_alone();
    job->runtime->lease = COVEY_SECONDS(3600);
    assert_ok(origin_open(job, origin_get(job, 0), 5, job));
    for (uint64_t key = 1; key < 3 * (uint64_t)ENDINGS_KEPT; key++) {
        assert_ok(origin_open(job, origin_get(job, key), 9, job));
        origin_close(job, origin_get(job, key), 9);
    }
    cr_assert_eq(origin_get(job, 1)->last_sequence, 9);
    job->runtime->lease = 0;
    cr_assert_eq(origin_get(job, UINT64_MAX)->last_sequence, 0);
    cr_assert_eq(job->relays->origins.entries.count, ENDINGS_KEPT);
    cr_assert_eq(origin_get(job, 0)->last_sequence, 5, "it has a cast open");
    history_free(job);
}

Test(bounds, an_agent_remembers_where_living_actors_and_the_latest_to_end_were)
{
    local_job *job = job_alone();
    spawn_record *replaced = spawn_record_open(job, 0, 100, 0);
    cr_assert_not_null(spawn_record_open(job, 0, 101, 0));
    spawn_record_close(job, replaced);
    for (uint64_t key = 1; key <= 2 * SPAWNS_KEPT; key++)
        spawn_record_close(job, spawn_record_open(job, key, 100, 0));
    cr_assert_eq(job->relays->spawns.entries.count, 1 + SPAWNS_KEPT);
    cr_assert(spawn_was_elsewhere(job, 0, 102) && !spawn_was_elsewhere(job, 0, 101));
    cr_assert(spawn_was_elsewhere(job, 2 * SPAWNS_KEPT, 101));
    history_free(job);
}

static size_t trees_kept(covey_runtime *agent)
{
    return count_of(agent, &agent->job->relays->kept_trees_by_key);
}

/* Host 0 relays to 2 and 3, host 1 to 4 and 5, and host 2 to 6. */
Test(bounds, relays_keep_a_route_from_its_second_use_until_its_handle_is_released)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    covey_runtime *agents[7];
    rig_start_hosts_within(agents, 7);
    covey_mesh *mesh = rig_mesh(NULL, NULL), *even = slice_of(mesh, "hosts=::2");
    for (int uses = 1; uses <= 4; uses++) {
        cr_assert_eq(
            value_of(covey_mesh_reduce(root, even, ORDER(.verb = VERB__RANK), COVEY_SUM, PATIENCE),
                     0),
            0 + 2 + 4 + 6);
        for (size_t host = 0; host < 7; host++)
            cr_assert_eq(trees_kept(agents[host]), uses > 1 && host < 3);
    }
    covey_mesh_release(even);
    for (size_t host = 0; host < 3; host++)
        assert_eventually(trees_kept(agents[host]) == 0);
    rig_finish();
    for (size_t host = 0; host < 7; host++)
        covey_runtime_destroy(agents[host]);
}

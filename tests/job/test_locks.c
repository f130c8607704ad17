/* Calls, messages and casts go on while the locks that the whole process shares are held. */
#include "actors/mesh/mesh.h"
#include "tests/job/rig.h"

#include <stdlib.h>

#define THREADS 4

static covey_mesh *mesh;
static covey_ref local, mesh_actor_here;
static _Atomic int finished;

static uint64_t key_of(uint64_t incarnation)
{
    return MESH_ACTOR_BIT | (MESH_ACTOR_INCARNATIONS + incarnation);
}

static void incarnation_start(uint64_t incarnation)
{
    claimed_actor claim;
    assert_ok(mesh_actor_claim(runtime, key_of(incarnation), &claim));
    covey_future_release(claim.predecessor);
    assert_ok(actor_start(claim.actor, &(actor_recipe){.owner = root, .type = &probe}));
}

static void targets_start(void)
{
    mesh = rig_mesh("n=2", NULL);
    assert_ok(covey_spawn(root, &probe, NULL, &local));
    incarnation_start(1);
    mesh_actor_here = runtime_ref(runtime, key_of(0));
}

static void threads_start(pthread_t threads[THREADS], void *(*run)(void *))
{
    for (size_t i = 0; i < THREADS; i++)
        assert_ok(thread_start("test", run, NULL, &threads[i]));
}

static void threads_join(pthread_t threads[THREADS])
{
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

/* Casts and direct messages take turns, so that each must wait for the other. */
static void everything_send(void)
{
    const covey_ref targets[] = {local, mesh_actor_here, covey_mesh_ref(mesh, 0),
                                 covey_mesh_ref(mesh, 1)};
    for (size_t i = 0; i < sizeof targets / sizeof *targets; i++) {
        assert_ok(covey_mesh_send(root, mesh, NUMBER(1)));
        assert_ok(covey_send(root, targets[i], NUMBER(1)));
        assert_true(number_of(CALL(targets[i], NUMBER(1))) == 2);
    }
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    assert_true(number_of(CALL_ONE(mesh, 1, NUMBER(1))) == 2);
    assert_true(number_of(covey_mesh_choose(root, mesh, NUMBER(1), PATIENCE)) == 2);
}

static void *everything_repeat(void *arg)
{
    for (int i = 0; i < 25; i++)
        everything_send();
    finished++;
    return arg;
}

Test(locks, that_the_process_shares_hold_up_no_call_message_or_cast)
{
    rig_start();
    targets_start();
    everything_send();
    network *net = runtime->network;
    /* A thread's very first look-up in a table does take the writers' lock. */
    sharded_lock_widen(&net->peers_lock, SHARDS - 1);
    sharded_lock_widen(&runtime->mesh_actors.lock, SHARDS - 1);
    small_lock *shared[] = {&net->lock,
                            &net->peers_lock.writer,
                            &net->peers_lock.shards[thread_shard()].lock,
                            &runtime->job->lock,
                            &runtime->mesh_actors.lock.writer,
                            &runtime->mesh_actors.lock.shards[thread_shard()].lock,
                            &runtime->calls.shards[thread_shard()].lock,
                            &runtime->pauses.lock,
                            members_lock(covey_hosts(root)->group)};
    for (size_t i = 0; i < sizeof shared / sizeof *shared; i++)
        lock_take(shared[i]);
    pthread_t threads[THREADS];
    threads_start(threads, everything_repeat);
    assert_eventually(finished == THREADS);
    for (size_t i = 0; i < sizeof shared / sizeof *shared; i++)
        lock_drop(shared[i]);
    threads_join(threads);
    rig_finish();
}

static _Atomic bool stopping;
static _Atomic size_t answered;

static void call_check(covey_future *call)
{
    covey_status status = covey_wait(call);
    if (status == COVEY_OK)
        answered += number_of(covey_future_retain(call)) == 2;
    else if (status != COVEY_PEER_LOST)
        assert_status(status, COVEY_NOT_DELIVERED);
    covey_future_release(call);
}

static void *calls_repeat(void *arg)
{
    while (!stopping) {
        call_check(CALL(mesh_actor_here, NUMBER(1)));
        assert_true(number_of(CALL_ONE(mesh, 0, NUMBER(1))) == 2);
        call_check(CALL(covey_mesh_ref(mesh, 0), NUMBER(1)));
    }
    return arg;
}

static void link_lose(void *to)
{
    net_peer *other;
    assert_ok(net_peer_get(runtime->network, to, &other));
    net_peer_lose(other, "the test has cut it");
    net_peer_release(other);
}

Test(locks, look_ups_race_with_the_end_of_actors_and_the_loss_of_peers)
{
    covey_runtime *agent; /* of its own, so that casts do not take the link that is cut */
    rig_start_hosts_within(&agent, 1);
    targets_start();
    pthread_t threads[THREADS];
    threads_start(threads, calls_repeat);
    covey_ref proc = covey_mesh_ref(mesh, 0);
    for (uint64_t incarnation = 2; incarnation < 40; incarnation++) {
        size_t before = answered;
        incarnation_start(incarnation);
        loop_call(runtime->loop, link_lose, &proc);
        assert_eventually(answered > before + THREADS);
    }
    stopping = true;
    threads_join(threads);
    cr_assert_eq(number_of(CALL(mesh_actor_here, NUMBER(1))), 2);
    rig_finish();
    covey_runtime_destroy(agent);
}

static covey_future *kept[1000];
static _Atomic size_t kept_count;
static pthread_barrier_t together;

static void *calls_fill(void *arg)
{
    covey_future_release(covey_call(root, local, NUMBER(1), PATIENCE));
    pthread_barrier_wait(&together);
    for (covey_future *call;;) {
        if (covey_wait_for(call = CALL(local, NUMBER(1)), 0) == COVEY_LIMIT) {
            covey_future_release(call);
            return arg;
        }
        assert_true(kept_count < 1000);
        kept[kept_count++] = call;
    }
}

static bool ten_count(open_call *call, void *count)
{
    (void)call;
    return ++*(size_t *)count < 10;
}

Test(open_calls, are_limited_exactly_whichever_threads_make_them)
{
    setenv("COVEY_OPEN_CALLS", "700", 1);
    rig_start();
    assert_ok(covey_spawn(root, &probe, NULL, &local));
    const char *gate = gate_create();
    assert_ok(covey_send(root, local, BLOCK_AT(gate)));
    pthread_t threads[THREADS];
    pthread_barrier_init(&together, NULL, THREADS);
    threads_start(threads, calls_fill);
    threads_join(threads);
    cr_assert_eq(kept_count, 700 - THREADS);
    size_t seen = 0;
    cr_assert_eq(open_calls_visit(&runtime->calls, ten_count, &seen), 700);
    cr_assert_eq(seen, 10);
    gate_open(gate);
    for (size_t i = 0; i < kept_count; i++)
        cr_assert_eq(number_of(kept[i]), 2);
    rig_finish();
}

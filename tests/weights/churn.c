/* Weight sync between separately started processes that are killed and stopped at any moment. */
#include "tests/weights/rig.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#define ROWS 3072 /* several buckets for each rank, so that relays run while they fill */

/* Adding a variable is not safe once threads read the environment; changing one is. */
static void start(void)
{
    assert_true(setenv("COVEY_WEIGHTS_STALL", "1m", 1) == 0);
    rig_start();
}

TestSuite(churn, .init = start, .fini = rig_stop);

typedef struct {
    rig_address address;
    char group[8], backend[8];
    size_t ranks; /* all in the one process, so that it can compare their versions */
    bool spare;
} generator_setup;

/* Serves without pause, checks every step's weights, and tells the parent each new version. */
static void generate(test_child *parent, void *arg)
{
    const generator_setup *setup = arg;
    rig_join(&setup->address);
    covey_weights *ends[2] = {0};
    for (size_t rank = 0; rank < setup->ranks; rank++) {
        covey_tensors *first = matrices(ROWS, 1, rank, setup->ranks);
        covey_tensors *spare = setup->spare ? matrices(ROWS, 1, rank, setup->ranks) : NULL;
        assert_ok(covey_weights_subscriber(
            rig.ctx, rig.hub, first,
            COVEY_OPTIONS(covey_subscriber_options, .group = setup->group, .rank = rank,
                          .ranks = setup->ranks, .spare = spare, .backend = setup->backend),
            &ends[rank]));
    }
    for (uint64_t before = 0;;) {
        covey_future *updates[2];
        uint64_t versions[2] = {0};
        for (size_t rank = 0; rank < setup->ranks; rank++)
            updates[rank] = covey_weights_update(ends[rank], 0, NULL);
        for (size_t rank = 0; rank < setup->ranks; rank++) {
            assert_ok(covey_finish(updates[rank]));
            const covey_tensors *current = covey_weights_current(ends[rank], &versions[rank]);
            assert_true(matrices_hold(current, versions[rank]));
            assert_true(versions[rank] == versions[0] && versions[0] >= before);
        }
        if (versions[0] > before)
            child_send(parent, &versions[0], sizeof *versions);
        before = versions[0];
    }
}

static test_child start_generator(size_t number, const char *backend)
{
    generator_setup setup = {rig.address, {(char)('a' + number)}, "", 1 + number / 4, number % 2};
    (void)snprintf(setup.backend, sizeof setup.backend, "%s", backend);
    return child_start(generate, &setup, sizeof setup);
}

static void await_version(test_child *generator, uint64_t wanted)
{
    for (uint64_t version = 0; version < wanted;)
        child_receive(generator, &version, sizeof version);
}

/* One that had already ended has failed a check. */
static void kill_generator(test_child *generator)
{
    assert_true(kill(generator->pid, SIGKILL) == 0);
    cr_assert_eq(child_wait(generator), 128 + SIGKILL);
}

typedef struct {
    covey_tensors *rows[2];
    covey_weights *ends[2];
} trainers;

static trainers start_trainers(void)
{
    trainers team = {0};
    for (size_t rank = 0; rank < 2; rank++)
        assert_ok(covey_weights_publisher(
            rig.ctx, rig.hub, team.rows[rank] = matrices(ROWS, 0, rank, 2),
            COVEY_OPTIONS(covey_publisher_options, .rank = rank, .ranks = 2), &team.ends[rank]));
    return team;
}

static covey_future *publish(trainers *team, uint64_t version, const covey_sync_options *options)
{
    covey_future *futures[2];
    for (size_t rank = 0; rank < 2; rank++) {
        matrices_fill(team->rows[rank], version);
        futures[rank] = covey_weights_publish(team->ends[rank], version, options);
    }
    covey_future *both = covey_future_join(futures, 2);
    covey_future_release(futures[0]);
    covey_future_release(futures[1]);
    return both;
}

static void stop_trainers(trainers *team)
{
    for (size_t rank = 0; rank < 2; rank++) {
        assert_ok(covey_finish(covey_weights_close(team->ends[rank])));
        covey_tensors_release(team->rows[rank]);
    }
}

static void run_churn(const char *backend)
{
    enum {
        GENERATORS = 6,
        VERSIONS = 20
    };
    test_random random = random_start();
    trainers team = start_trainers();
    test_child generators[GENERATORS];
    for (size_t i = 0; i < GENERATORS; i++)
        generators[i] = start_generator(i, backend);
    assert_ok(covey_finish(publish(&team, 1, SYNC(.subscribers = 8))));
    for (uint64_t version = 2; version < VERSIONS; version++) {
        covey_future *published = publish(&team, version, NULL);
        size_t victim = random_below(&random, GENERATORS);
        bool impatient = random_below(&random, 4) == 0;
        (void)covey_wait_for(published,
                             (covey_duration)random_below(&random, COVEY_MILLISECONDS(20)));
        if (impatient) { /* the trainers change their weights under those that are reading */
            covey_weights_withdraw(team.ends[0]);
            covey_weights_withdraw(team.ends[1]);
            (void)covey_finish(published);
            continue;
        }
        kill_generator(&generators[victim]);
        generators[victim] = start_generator(victim, backend);
        assert_ok(covey_finish(published));
    }
    assert_ok(covey_finish(publish(&team, VERSIONS, SYNC(.subscribers = 8))));
    for (size_t i = 0; i < GENERATORS; i++)
        await_version(&generators[i], VERSIONS);
    for (size_t i = 0; i < GENERATORS; i++)
        kill_generator(&generators[i]);
    stop_trainers(&team);
}

Test(churn, no_reader_sees_a_mix_on_shm)
{
    run_churn("shm");
}

Test(churn, no_reader_sees_a_mix_on_tcp)
{
    run_churn("tcp");
}

Test(churn, a_stalled_relay_is_passed_over_and_catches_up_later)
{
    assert_true(setenv("COVEY_WEIGHTS_STALL", "300ms", 1) == 0);
    trainers team = start_trainers();
    test_child stalled = start_generator(1, "shm");
    assert_ok(covey_finish(publish(&team, 1, SYNC(.subscribers = 1))));
    await_version(&stalled, 1);
    process_stop(stalled.pid);

    covey_future *published = publish(&team, 2, SYNC(.subscribers = 2));
    test_child other = start_generator(3, "shm");
    await_version(&other, 2);
    covey_future_cancel(published);
    cr_assert_neq(covey_finish(published), COVEY_OK);
    matrices_fill(team.rows[0], 3);

    process_resume(stalled.pid);
    await_version(&stalled, 2);
    kill_generator(&stalled);
    kill_generator(&other);
    stop_trainers(&team);
}

/* On tcp, the bytes stop with the relay. An in-place copy is not served from its first read on. */
Test(churn, a_relay_that_stalls_during_a_read_is_passed_over)
{
    trainers team = start_trainers();
    test_child relay = start_generator(1, "tcp");
    covey_tensors *tensors = matrices(ROWS, 1, 0, 1);
    covey_weights *reader;
    assert_ok(covey_weights_subscriber(rig.ctx, rig.hub, tensors,
                                       COVEY_OPTIONS(covey_subscriber_options, .backend = "tcp"),
                                       &reader));
    covey_future *published = publish(&team, 1, SYNC(.subscribers = 2));
    await_version(&relay, 1);
    assert_ok(covey_finish(covey_weights_update(reader, 1, NULL)));
    assert_ok(covey_finish(published));
    published = publish(&team, 2, SYNC(.subscribers = 2));
    await_version(&relay, 2);

    assert_true(setenv("COVEY_WEIGHTS_STALL", "300ms", 1) == 0);
    covey_future *updated = covey_weights_update(reader, 2, SYNC(.timeout = PATIENCE));
    while (covey_weights_current(reader, NULL) && covey_wait_for(updated, 0) == COVEY_PENDING)
        continue;
    process_stop(relay.pid);
    assert_ok(covey_finish(updated));
    cr_assert(matrices_hold(tensors, 2));
    covey_future_release(published);

    kill_generator(&relay);
    assert_ok(covey_finish(covey_weights_close(reader)));
    covey_tensors_release(tensors);
    stop_trainers(&team);
}

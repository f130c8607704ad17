/* Weight sync goes on: after a new hub, a pause, an older checkpoint, or an end that does not fit.
 */
#include "tests/weights/ends.h"

#include <stdlib.h>

TestSuite(recovery, .init = rig_start, .fini = ends_stop);

static covey_weights *reconnecting(bool spare, const char *group, size_t rank, size_t ranks)
{
    return subscriber_with(matrices(ROWS, 1, rank, ranks),
                           (covey_subscriber_options){
                               .spare = spare ? matrices(ROWS, 1, rank, ranks) : NULL,
                               .group = group,
                               .rank = rank,
                               .ranks = ranks,
                               .reconnect = &(covey_hub_address){rig.address.address, "weights"}});
}

static void hub_stop(void)
{
    assert_ok(covey_finish(covey_stop(rig.ctx, rig.hub)));
}

static void hub_start(void)
{
    assert_ok(covey_weights_hub_spawn(rig.ctx, &rig.hub));
    assert_ok(covey_publish(rig.ctx, "weights", rig.hub));
}

static void sync_version(trainer source, uint64_t version, covey_weights *generator)
{
    covey_future *published = publish(source, version, SYNC(.subscribers = 1));
    cr_assert_eq(update(generator, version), version);
    assert_ok(covey_finish(published));
}

/* Updates until it has that version, which need not be above its present one. */
static void update_to(covey_weights *generator, uint64_t version)
{
    uint64_t reached = 0;
    while (reached != version) {
        assert_ok(covey_finish(covey_weights_update(generator, 0, SYNC(.timeout = PATIENCE))));
        (void)covey_weights_current(generator, &reached);
    }
}

Test(recovery, a_lone_generator_serves_on_without_its_hub_and_then_follows_the_next_trainer)
{
    covey_weights *generator = reconnecting(false, NULL, 0, 1);
    sync_version(start_trainer(0, 1), 1, generator);
    hub_stop();
    cr_assert_eq(update(generator, 0), 1);
    assert_fails(covey_finish(covey_weights_update(generator, 2, SOON)), COVEY_DEADLINE,
                 "looking for a hub");
    covey_future *waiting = covey_weights_update(generator, 2, NULL);
    hub_start();
    assert_ok(covey_finish(publish(start_trainer(0, 1), 2, SYNC(.subscribers = 1))));
    assert_ok(covey_finish(waiting));
    cr_assert_eq(served(generator), 2);
}

Test(recovery, a_group_waits_for_its_hub_and_a_kept_offer_outlasts_the_old_one)
{
    covey_tensors *rows = matrices(ROWS, 0, 0, 1);
    covey_hub_address address = {rig.address.address, "weights"};
    trainer source = {rows, publisher_with(rows, (covey_publisher_options){.reconnect = &address})};
    assert_ok(covey_finish(publish(source, 5, SYNC(.keep = true))));
    hub_stop();
    rig.hub = (covey_ref){0};
    covey_weights *ranks[] = {reconnecting(true, "tp", 0, 2), reconnecting(true, "tp", 1, 2)};
    covey_future *first = covey_weights_update(ranks[0], 0, NULL);
    hub_start();
    cr_assert_eq(update(ranks[1], 0), 5);
    assert_ok(covey_finish(first));
    covey_weights_withdraw(source.weights);
    assert_fails(covey_finish(publish(source, 5, NULL)), COVEY_INVALID, "not above version 5");
}

Test(recovery, only_a_rollback_takes_generators_back)
{
    for (int spare = 0; spare < 2; spare++) {
        trainer source = start_trainer(0, 1);
        covey_weights *generator = start_generator(spare, NULL, 0, 1);
        sync_version(source, 10, generator);
        close_end(source.weights);
        source = start_trainer(0, 1);
        assert_fails(covey_finish(publish(source, 7, NULL)), COVEY_INVALID, "with a rollback");
        covey_future *rolled = covey_weights_roll_back(source.weights, 7, NULL);
        update_to(generator, 7);
        assert_ok(covey_finish(rolled));
        cr_assert_eq(served(generator), 7);
        sync_version(source, 8, generator);
        close_ends();
        hub_start();
    }
}

Test(recovery, a_rollback_ends_the_wait_for_the_next_version)
{
    for (int spare = 0; spare < 2; spare++) {
        trainer source = start_trainer(0, 1);
        covey_weights *generator = start_generator(spare, NULL, 0, 1);
        sync_version(source, 10, generator);
        covey_future *waiting = covey_weights_update(generator, 11, NULL);
        matrices_fill(source.tensors, 7);
        assert_ok(covey_finish(covey_weights_roll_back(source.weights, 7, NULL)));
        assert_ok(covey_finish(waiting));
        cr_assert_eq(served(generator), 7);
        assert_status(covey_finish(covey_weights_update(generator, 8, SOON)), COVEY_DEADLINE);
        close_ends();
        hub_start();
    }
}

Test(recovery, a_generator_without_its_hub_never_returns_to_what_was_rolled_back)
{
    trainer source = start_trainer(0, 1);
    covey_weights *generator = reconnecting(true, NULL, 0, 1);
    sync_version(source, 10, generator);
    matrices_fill(source.tensors, 7);
    assert_ok(covey_finish(covey_weights_roll_back(source.weights, 7, NULL)));
    update_to(generator, 7);
    hub_stop();
    cr_assert_eq(update(generator, 0), 7);
    hub_start();
    cr_assert_eq(update(generator, 0), 7);
}

Test(recovery, a_new_hub_lets_no_trainer_give_one_number_to_two_versions)
{
    covey_tensors *rows = matrices(ROWS, 0, 0, 1);
    covey_hub_address address = {rig.address.address, "weights"};
    trainer source = {rows, publisher_with(rows, (covey_publisher_options){.reconnect = &address})};
    covey_weights *generator = reconnecting(false, NULL, 0, 1);
    sync_version(source, 5, generator);
    hub_stop();
    hub_start();
    assert_fails(covey_finish(publish(source, 5, NULL)), COVEY_INVALID, "not above version 5");
    assert_fails(covey_finish(publish(source, 4, NULL)), COVEY_INVALID, "not above version 5");
    sync_version(source, 6, generator);
}

Test(recovery, a_rollback_to_the_served_number_replaces_its_values)
{
    trainer source = start_trainer(0, 1);
    covey_weights *generator = start_generator(true, NULL, 0, 1);
    sync_version(source, 3, generator);
    matrices_fill(source.tensors, 99);
    assert_ok(covey_finish(covey_weights_roll_back(source.weights, 3, NULL)));
    assert_ok(covey_finish(covey_weights_update(generator, 3, NULL)));
    cr_assert(matrices_hold(covey_weights_current(generator, NULL), 99));
}

Test(recovery, a_generator_from_an_earlier_trainer_is_neither_rolled_back_nor_believed)
{
    covey_weights *generator = reconnecting(false, NULL, 0, 1);
    sync_version(start_trainer(0, 1), 10, generator);
    hub_stop();
    hub_start();
    trainer source = start_trainer(0, 1);
    assert_fails(covey_finish(publish(source, 8, SYNC(.subscribers = 1))), COVEY_STALE,
                 "has version 10 of an earlier trainer, and this one is at 8");
    assert_fails(covey_finish(covey_weights_update(generator, 0, NULL)), COVEY_STALE, "rollback");
    assert_ok(covey_finish(publish(source, 9, SYNC(.timeout = COVEY_FOREVER))));
    cr_assert(last(source.weights).missed == 1 && served(generator) == 10);

    matrices_fill(source.tensors, 99);
    assert_ok(covey_finish(
        covey_weights_publish(source.weights, 10, SYNC(.keep = true, .timeout = 1000000))));
    assert_ok(covey_finish(covey_weights_update(generator, 0, NULL)));
    cr_assert(matrices_hold(covey_weights_current(generator, NULL), 99));
}

Test(recovery, a_refused_generator_holds_up_no_later_publish)
{
    trainer source = start_trainer(0, 1);
    covey_weights *unfit = subscriber_of(matrices(ROWS + 1, 0, 0, 1), NULL, NULL, 0, 0);
    covey_future *published = publish(source, 1, SYNC(.subscribers = 1));
    assert_status(covey_finish(covey_weights_update(unfit, 0, NULL)), COVEY_INVALID);
    assert_status(covey_finish(published), COVEY_INVALID);
    assert_ok(covey_finish(publish(source, 2, SYNC(.timeout = COVEY_FOREVER))));
    cr_assert_eq(last(source.weights).missed, 1);
    assert_fails(covey_finish(covey_weights_update(unfit, 0, NULL)), COVEY_INVALID, "whole shape");
}

Test(recovery, one_hub_keeps_its_models_apart)
{
    const char *const names[] = {NULL, "reward"};
    for (uint64_t i = 0; i < 2; i++) {
        covey_tensors *rows = matrices(ROWS + (int64_t)i, 0, 0, 1);
        trainer source = {rows, publisher_with(rows, (covey_publisher_options){.model = names[i]})};
        covey_weights *generator = subscriber_with(
            matrices(ROWS + (int64_t)i, 0, 0, 1),
            (covey_subscriber_options){.model = names[i], .group = "tp", .ranks = 1});
        sync_version(source, 9 - i, generator);
        cr_assert(last(source.weights).holders == 1 && last(source.weights).missed == 0);
    }
}

/* Updates to each version that the parent sends, and answers with the one that it serves. */
static void generate(test_child *parent, void *address)
{
    rig_join(address);
    covey_weights *generator = reconnecting(true, NULL, 0, 1);
    for (uint64_t version; child_try_receive(parent, &version, sizeof version);) {
        version = update(generator, version);
        child_send(parent, &version, sizeof version);
    }
    ends_stop();
}

static void short_leases(void)
{
    setenv("COVEY_LEASE", "1s", 1);
    rig_start();
}

TestSuite(pause, .init = short_leases, .fini = ends_stop);

Test(pause, a_generator_that_was_given_up_comes_back)
{
    trainer source = start_trainer(0, 1);
    test_child child = child_start(generate, &rig.address, sizeof rig.address);
    for (uint64_t version = 1, reached; version <= 3; version += 2) {
        child_send(&child, &version, sizeof version);
        assert_ok(covey_finish(publish(source, version, SYNC(.subscribers = 1))));
        child_receive(&child, &reached, sizeof reached);
        cr_assert_eq(reached, version);
        if (version > 1)
            break;
        process_stop(child.pid);
        assert_ok(covey_finish(publish(source, 2, SYNC(.timeout = COVEY_FOREVER))));
        cr_assert(last(source.weights).holders == 0 && last(source.weights).missed == 0);
        process_resume(child.pid);
    }
    child_finish(&child);
}

/* Publishes version 1 to two subscribers, and tells the parent how that ended. */
static void train(test_child *parent, void *address)
{
    rig_join(address);
    covey_future *published = publish(start_trainer(0, 1), 1, SYNC(.subscribers = 2));
    covey_ref self = covey_self(rig.ctx);
    child_send(parent, &self, sizeof self);
    covey_status status = covey_finish(published);
    child_send(parent, &status, sizeof status);
    (void)child_try_receive(parent, &status, sizeof status);
    ends_stop();
}

Test(pause, a_publish_goes_on_after_its_trainer_was_given_up)
{
    covey_ref remote;
    covey_status status;
    test_child child = child_start(train, &rig.address, sizeof rig.address);
    child_receive(&child, &remote, sizeof remote);
    cr_assert_eq(update(start_generator(false, NULL, 0, 1), 1), 1);
    covey_future *lost = covey_monitor(rig.ctx, remote);
    process_stop(child.pid);
    assert_status(covey_finish(lost), COVEY_PEER_LOST);
    process_resume(child.pid);
    cr_assert_eq(update(start_generator(false, NULL, 0, 1), 1), 1);
    child_receive(&child, &status, sizeof status);
    assert_ok(status);
    child_finish(&child);
}

Test(pause, a_trainer_of_another_size_waits_until_the_silent_one_is_given_up)
{
    covey_ref remote;
    test_child child = child_start(train, &rig.address, sizeof rig.address);
    child_receive(&child, &remote, sizeof remote);
    covey_weights *generator = start_generator(false, NULL, 0, 1);
    cr_assert_eq(update(generator, 1), 1);
    assert_fails(covey_finish(publish(start_trainer(2, 3), 2, NULL)), COVEY_INVALID,
                 "rank 2 of 3, but the others count 1");
    process_stop(child.pid);
    covey_future *published[] = {publish(start_trainer(0, 2), 2, SYNC(.subscribers = 1)),
                                 publish(start_trainer(1, 2), 2, SYNC(.subscribers = 1))};
    covey_future *updated = covey_weights_update(generator, 2, NULL);
    finish_all(published, 2);
    assert_ok(covey_finish(updated));
    cr_assert_eq(served(generator), 2);
    child_kill(&child);
}

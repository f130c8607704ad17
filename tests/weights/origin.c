/* Whose values a subscriber gets: never a relay's own, a changed offer's or a second trainer's. */
#include "tests/weights/ends.h"

#define A_WHILE SYNC(.timeout = COVEY_MILLISECONDS(300))

TestSuite(origin, .init = rig_start, .fini = ends_stop);

static uint32_t *words_of(covey_tensors *tensors, size_t block)
{
    return covey_tensors_block(tensors, block)->data;
}

static void flip_one_bit(covey_tensors *tensors)
{
    words_of(tensors, 1)[ROWS * 256 - 1] ^= 1U << 31;
}

static void swap_two_values(covey_tensors *tensors)
{
    uint32_t *words = words_of(tensors, 0), first = words[5];
    words[5] = words[5 + 1024];
    words[5 + 1024] = first;
}

static void load_another_model(covey_tensors *tensors)
{
    matrices_fill(tensors, 99);
}

static void (*const changes[])(covey_tensors *) = {flip_one_bit, swap_two_values,
                                                   load_another_model};
#define CHANGE_COUNT (sizeof changes / sizeof *changes)

Test(origin, a_reader_of_a_changed_relay_turns_to_the_trainer)
{
    trainer source = start_trainer(0, 1);
    for (uint64_t version = 1; version <= 2 * CHANGE_COUNT; version++) {
        covey_weights *relay = start_relay(version % 2);
        covey_future *published = publish(source, version, SYNC(.subscribers = 2));
        cr_assert_eq(update(relay, version), version);
        changes[version % CHANGE_COUNT](covey_weights_current(relay, NULL));
        covey_weights *reader = start_relay(false); /* which reads from a relay if it can */
        cr_assert(update(reader, version) == version && !last(reader).relayed);
        assert_ok(covey_finish(published));
        close_end(relay);
        close_end(reader);
    }
}

Test(origin, a_latecomer_passes_over_a_changed_relay_for_a_sound_one)
{
    trainer source = start_trainer(0, 1);
    for (uint64_t version = 1; version <= 2; version++) {
        covey_weights *relays[] = {start_relay(true), start_relay(true)};
        assert_ok(covey_finish(publish(source, version, SYNC(.subscribers = 2))));
        cr_assert_eq(update(relays[version % 2], version), version);
        flip_one_bit(covey_weights_current(relays[version % 2], NULL));
        covey_weights *late = start_generator(false, NULL, 0, 1);
        cr_assert(update(late, 0) == version && last(late).relayed);
        close_end(relays[0]);
        close_end(relays[1]);
        close_end(late);
    }
}

Test(origin, with_only_a_changed_relay_a_latecomer_waits_for_the_next_version)
{
    trainer source = start_trainer(0, 1);
    covey_weights *relay = start_relay(true);
    assert_ok(covey_finish(publish(source, 1, SYNC(.subscribers = 1))));
    cr_assert_eq(update(relay, 1), 1);
    swap_two_values(covey_weights_current(relay, NULL));
    covey_weights *late = start_generator(false, NULL, 0, 1);
    assert_status(covey_finish(covey_weights_update(late, 0, A_WHILE)), COVEY_DEADLINE);
    cr_assert_eq(served(late), 0);
    covey_future *published = publish(source, 2, SYNC(.subscribers = 2));
    cr_assert_eq(update(late, 2), 2);
    assert_ok(covey_finish(published));
}

Test(origin, a_survivor_goes_on_relaying_for_the_replacement_of_its_peer)
{
    trainer source = start_trainer(0, 1);
    covey_weights *pair[2];
    for (size_t i = 0; i < 2; i++) /* as if they were on other hosts */
        pair[i] =
            subscriber_with(matrices(ROWS, 1, 0, 1), (covey_subscriber_options){.backend = "tcp"});
    for (uint64_t version = 1; version <= 3; version++) {
        size_t count = version < 3 ? 2 : 1;
        covey_future *published = publish(source, version, SYNC(.subscribers = count));
        for (size_t i = 0; i < count; i++)
            cr_assert_eq(update(pair[i], version), version);
        assert_ok(covey_finish(published));
        if (version == 2) {
            cr_assert(last(pair[1]).relayed);
            close_end(pair[1]);
        }
    }
    covey_weights *replacement = start_generator(false, NULL, 0, 1);
    cr_assert(update(replacement, 0) == 3 && last(replacement).relayed);
}

Test(origin, generators_on_the_trainers_host_read_from_the_trainer)
{
    trainer source = start_trainer(0, 1);
    covey_weights *pair[] = {start_generator(false, NULL, 0, 1), start_generator(true, NULL, 0, 1)};
    for (uint64_t version = 1; version <= 2; version++) {
        covey_future *published = publish(source, version, SYNC(.subscribers = 2));
        for (size_t i = 2; i-- > 0;)
            cr_assert(update(pair[i], version) == version && !last(pair[i]).relayed);
        assert_ok(covey_finish(published));
    }
}

Test(origin, a_kept_offer_is_refused_while_its_values_are_changed)
{
    trainer source = start_trainer(0, 1);
    for (uint64_t version = 1; version <= CHANGE_COUNT; version++) {
        assert_ok(covey_finish(publish(source, version, SYNC(.keep = true))));
        changes[version - 1](source.tensors);
        covey_weights *late = subscriber_of(matrices(ROWS, 1, version % 2, 2), NULL, NULL, 0, 0);
        assert_fails(covey_finish(covey_weights_update(late, 0, SYNC(.timeout = PATIENCE))),
                     COVEY_STALE, "was changed at its publisher");
        cr_assert_eq(served(late), 0);
        close_end(late);
        matrices_fill(source.tensors, version);
        late = subscriber_of(matrices(ROWS, 1, version % 2, 2), NULL, NULL, 0, 0);
        cr_assert_eq(update(late, 0), version);
        close_end(late);
        covey_weights_withdraw(source.weights);
    }
}

Test(origin, a_second_publisher_of_this_process_is_refused_until_the_first_is_closed)
{
    trainer first = start_trainer(0, 1);
    covey_tensors *other = matrices(ROWS, 0, 0, 1);
    covey_weights *generator = start_generator(true, NULL, 0, 1), *second;
    assert_fails(covey_weights_publisher(rig.ctx, rig.hub, other, NULL, &second), COVEY_INVALID,
                 "rank 0 of this hub has a live publisher");
    assert_ok(covey_finish(publish(first, 1, SYNC(.subscribers = 1))));
    for (uint64_t version = 2; version <= 20; version++) {
        close_end(first.weights);
        first = (trainer){other, publisher_of(covey_tensors_retain(other), 0, 1)};
        assert_ok(covey_finish(publish(first, version, SYNC(.subscribers = 1))));
        cr_assert_eq(update(generator, version), version);
    }
    covey_tensors_release(other);
}

/* Publishes each version that the parent sends, and answers with the status. */
static void train(test_child *parent, void *address)
{
    rig_join(address);
    trainer self = start_trainer(0, 1);
    for (uint64_t version; child_try_receive(parent, &version, sizeof version);) {
        covey_status status = covey_finish(publish(self, version, SYNC(.subscribers = 1)));
        child_send(parent, &status, sizeof status);
    }
    ends_stop();
}

static covey_status publish_in(test_child *child, uint64_t version)
{
    covey_status status;
    child_send(child, &version, sizeof version);
    child_receive(child, &status, sizeof status);
    return status;
}

Test(origin, a_publisher_elsewhere_gets_the_rank_only_once_its_holder_is_dead)
{
    covey_weights *generator = start_generator(true, NULL, 0, 1);
    test_child first = child_start(train, &rig.address, sizeof rig.address);
    assert_status(publish_in(&first, 1), COVEY_OK);
    test_child second = child_start(train, &rig.address, sizeof rig.address);
    assert_status(publish_in(&second, 7), COVEY_INVALID);
    child_finish(&second);
    assert_status(publish_in(&first, 2), COVEY_OK);
    cr_assert_eq(update(generator, 0), 2);

    /* A stopped holder is one whose death the hub has yet to notice. */
    process_stop(first.pid);
    covey_future *published = publish(start_trainer(0, 1), 3, SYNC(.subscribers = 1));
    assert_status(covey_wait_for(published, COVEY_MILLISECONDS(100)), COVEY_PENDING);
    child_kill(&first);
    assert_ok(covey_finish(published));
    cr_assert_eq(update(generator, 0), 3);
}

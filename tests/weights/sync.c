/* The rules of weight sync, with every end in one process so that each step can be ordered. */
#include "tests/tensors/model.h"
#include "tests/weights/ends.h"

TestSuite(sync, .init = rig_start, .fini = ends_stop);

static void sync_at_random(test_random *random, bool large)
{
    model whole = model_create(random, large);
    size_t from = 1 + random_below(random, MODEL_RANKS), to = 1 + random_below(random, MODEL_RANKS);
    model_part parts[3 * MODEL_RANKS];
    covey_future *futures[3 * MODEL_RANKS];
    model_cut(rig.transport, random, &whole, from, parts);
    test_random again = *random; /* two groups of one layout, of which one relays */
    model_cut(rig.transport, random, &whole, to, parts + from);
    model_cut(rig.transport, &again, &whole, to, parts + from + to);
    assert_ok(covey_weights_hub_spawn(rig.ctx, &rig.hub));
    size_t count = from + 2 * to;
    const char *backend = random_below(random, 2) ? "tcp" : NULL; /* on which there are relays */
    for (size_t i = 0; i < count; i++) {
        covey_tensors *tensors = covey_tensors_retain(parts[i].tensors);
        if (i < from)
            part_fill(&whole, &parts[i]);
        futures[i] =
            i < from
                ? covey_weights_publish(publisher_of(tensors, i, from), 1,
                                        SYNC(.subscribers = 2 * to))
                : covey_weights_update(
                      subscriber_with(tensors,
                                      (covey_subscriber_options){.group = i < from + to ? "a" : "b",
                                                                 .rank = (i - from) % to,
                                                                 .ranks = to,
                                                                 .backend = backend}),
                      1, NULL);
    }
    finish_all(futures, count);
    close_ends();
    for (size_t i = 0; i < count; i++) {
        part_check(&whole, &parts[i]);
        part_free(&parts[i]);
    }
    assert_ok(covey_finish(covey_stop(rig.ctx, rig.hub)));
    model_free(&whole);
}

Test(sync, any_layout_to_any_layout_matches_a_plain_gather_and_slice)
{
    test_random random = random_start();
    for (int round = 0; round < 40; round++)
        sync_at_random(&random, round % 20 == 0);
}

Test(sync, in_place_the_trainer_waits_for_the_generators_update)
{
    trainer source = start_trainer(0, 1);
    covey_weights *generator = start_generator(false, NULL, 0, 1);
    cr_assert_eq(served(generator), 0);
    for (uint64_t version = 1; version <= 3; version++) {
        covey_future *published = publish(source, version, SYNC(.subscribers = version == 1));
        assert_status(covey_wait_for(published, COVEY_MILLISECONDS(10)), COVEY_PENDING);
        cr_assert_eq(served(generator), version - 1);
        cr_assert_eq(update(generator, version), version);
        assert_ok(covey_finish(published));
        cr_assert_eq(update(generator, 0), version, "with nothing new, it keeps what it has");
    }
    cr_assert(last(source.weights).holders == 1 && last(generator).bytes == 2 * ROWS * 1024);
}

Test(sync, with_a_spare_the_old_version_serves_until_the_update)
{
    trainer source = start_trainer(0, 1);
    covey_weights *generator = start_generator(true, NULL, 0, 1);
    assert_ok(covey_finish(publish(source, 1, SYNC(.subscribers = 1))));
    cr_assert_eq(update(generator, 0), 1);
    for (uint64_t version = 2; version <= 4; version++) {
        assert_ok(covey_finish(publish(source, version, NULL)));
        cr_assert_eq(served(generator), 1);
    }
    cr_assert_eq(update(generator, 0), 4);
}

Test(sync, a_group_switches_together_and_takes_a_replaced_rank_back)
{
    trainer source = start_trainer(0, 1);
    covey_weights *ranks[] = {start_generator(true, "tp", 0, 2), start_generator(true, "tp", 1, 2)};
    assert_ok(covey_finish(publish(source, 1, SYNC(.subscribers = 2))));
    assert_fails(covey_finish(covey_weights_update(ranks[0], 0, SOON)), COVEY_DEADLINE,
                 "rank 1 of group \"tp\" has not called");
    cr_assert_eq(served(ranks[0]), 0);
    for (uint64_t version = 1; version <= 2; version++) {
        covey_future *first = covey_weights_update(ranks[0], 0, NULL);
        cr_assert_eq(update(ranks[1], 0), version);
        assert_ok(covey_finish(first));
        cr_assert_eq(served(ranks[0]), version);
        close_end(ranks[1]);
        covey_weights_withdraw(source.weights);
        assert_ok(covey_finish(publish(source, version + 1, SYNC(.keep = true))));
        ranks[1] = start_generator(true, "tp", 1, 2);
    }
}

Test(sync, a_latecomer_catches_up_from_a_peer_after_the_trainer_has_moved_on)
{
    trainer source = start_trainer(0, 1);
    covey_weights *early = start_generator(true, NULL, 0, 1);
    assert_ok(covey_finish(publish(source, 7, SYNC(.subscribers = 1))));
    matrices_fill(source.tensors, 8);
    covey_weights *late = start_generator(false, NULL, 0, 1);
    cr_assert(update(late, 0) == 7 && last(late).relayed);
    cr_assert(update(early, 0) == 7 && !last(early).relayed);

    covey_weights *unlike = subscriber_of(matrices(ROWS, 0, 0, 2), NULL, NULL, 0, 0);
    assert_fails(covey_finish(covey_weights_update(unlike, 0, SOON)), COVEY_DEADLINE,
                 "version 7 is no longer on offer");
}

Test(sync, a_relay_outlasts_a_reader_that_fails_on_it)
{
    trainer source = start_trainer(0, 1);
    (void)start_generator(true, NULL, 0, 1);
    assert_ok(covey_finish(publish(source, 1, SYNC(.subscribers = 1))));
    covey_tensors *tensors = matrices(ROWS, 1, 0, 1);
    covey_weights *failing;
    covey_subscriber_options options = {sizeof options, .backend = "nonesuch"};
    assert_fails(covey_weights_subscriber(rig.ctx, rig.hub, tensors, &options, &failing),
                 COVEY_NOT_FOUND, "no backend \"nonesuch\"");
    options.backend = "cuda"; /* which does not move host memory to host memory */
    assert_ok(covey_weights_subscriber(rig.ctx, rig.hub, tensors, &options, &failing));
    covey_tensors_release(tensors);
    cr_assert_neq(covey_finish(covey_weights_update(failing, 0, SYNC(.timeout = PATIENCE))),
                  COVEY_OK);
    assert_contains(covey_error(), "cuda");
    close_end(failing);

    covey_weights *late = start_generator(false, NULL, 0, 1);
    cr_assert(update(late, 0) == 1 && last(late).relayed);
}

Test(sync, an_updates_future_keeps_the_version_that_it_gave)
{
    trainer source = start_trainer(0, 1);
    covey_weights *generator = start_generator(true, NULL, 0, 1);
    uint64_t version;
    COVEY_AUTO covey_future *first = covey_weights_update(generator, 0, NULL);
    assert_status(covey_weights_update_result(first, &version), COVEY_PENDING);
    COVEY_AUTO covey_future *published = publish(source, 3, SYNC(.subscribers = 1));
    assert_ok(covey_wait(published));
    assert_ok(covey_wait(first));
    assert_ok(covey_finish(publish(source, 4, NULL)));
    cr_assert_eq(update(generator, 4), 4);
    assert_ok(covey_weights_update_result(first, &version));
    cr_assert_eq(version, 3);
    assert_fails(covey_weights_update_result(published, &version), COVEY_INVALID, "not an update");

    COVEY_AUTO covey_future *overdue = covey_weights_update(generator, 9, SYNC(.timeout = -1));
    assert_status(covey_wait(overdue), COVEY_DEADLINE);
    assert_status(covey_weights_update_result(overdue, &version), COVEY_DEADLINE);
}

Test(sync, a_kept_version_serves_latecomers_until_it_is_withdrawn)
{
    trainer source = start_trainer(0, 1);
    assert_ok(covey_finish(publish(source, 1, SYNC(.keep = true))));
    cr_assert_eq(update(start_generator(false, NULL, 0, 1), 0), 1);
    assert_fails(covey_finish(covey_weights_publish(source.weights, 2, NULL)), COVEY_INVALID,
                 "covey_weights_withdraw");
    covey_weights_withdraw(source.weights);
    covey_weights *late = subscriber_of(matrices(ROWS, 0, 0, 2), NULL, NULL, 0, 0);
    assert_status(covey_finish(covey_weights_update(late, 0, SOON)), COVEY_DEADLINE);
    cr_assert_eq(served(late), 0);
}

Test(sync, a_subscriber_that_does_not_fit_fails_alone_with_the_tensors_name)
{
    covey_tensors *half = matrices(ROWS, 0, 0, 2);
    trainer source = {half, publisher_of(half, 0, 1)};
    covey_weights *fits = subscriber_of(matrices(ROWS, 0, 1, 4), NULL, NULL, 0, 0);
    covey_weights *gap = start_generator(false, NULL, 0, 1);
    covey_weights *shape = subscriber_of(matrices(ROWS + 1, 0, 0, 4), NULL, NULL, 0, 0);
    covey_future *published = publish(source, 1, SYNC(.subscribers = 1, .keep = true));
    assert_fails(covey_finish(covey_weights_update(fits, 2, SOON)), COVEY_DEADLINE, "version 2");
    cr_assert_eq(update(fits, 1), 1);
    assert_fails(covey_finish(covey_weights_update(gap, 0, NULL)), COVEY_NOT_FOUND,
                 "\" has a gap at the publishers: none holds [32:64, 0:256]");
    assert_fails(covey_finish(covey_weights_update(shape, 0, NULL)), COVEY_INVALID,
                 "\" has the whole shape [65, 256] here, but [64, 256] at the publishers");
    assert_ok(covey_finish(published));

    close_end(fits);
    close_end(shape);
    covey_weights_withdraw(source.weights);
    assert_status(covey_finish(covey_weights_update(gap, 2, SOON)), COVEY_DEADLINE);
    published = publish(source, 2, SYNC(.subscribers = 1));
    assert_status(covey_finish(covey_weights_update(gap, 2, SYNC(.timeout = PATIENCE))),
                  COVEY_NOT_FOUND);
    assert_fails(covey_finish(published), COVEY_NOT_FOUND, "has a gap");
}

Test(sync, a_generator_that_never_updates_holds_the_trainer_up_once)
{
    trainer source = start_trainer(0, 1);
    covey_weights *idle = start_generator(false, NULL, 0, 1);
    covey_future *published = publish(source, 1, SYNC(.subscribers = 1));
    cr_assert_eq(update(idle, 1), 1);
    assert_ok(covey_finish(published));
    assert_fails(covey_finish(covey_weights_update(idle, 2, SOON)), COVEY_DEADLINE,
                 "not published");
    assert_ok(covey_finish(publish(source, 2, SOON)));
    cr_assert(last(source.weights).missed == 1 && served(idle) == 1);
    assert_ok(covey_finish(publish(source, 3, SYNC(.timeout = COVEY_FOREVER, .keep = true))));
    cr_assert_eq(update(idle, 0), 3);
}

Test(sync, publishers_must_agree_and_versions_must_grow)
{
    trainer first = start_trainer(0, 2);
    assert_fails(covey_finish(publish(first, 1, SOON)), COVEY_DEADLINE,
                 "publisher 1 of 2 is missing");
    trainer second = start_trainer(1, 2);
    covey_future *ahead = publish(second, 5, NULL);
    assert_fails(covey_finish(publish(first, 4, NULL)), COVEY_INVALID, "another publishes 5");
    assert_ok(covey_finish(publish(first, 5, NULL)));
    assert_ok(covey_finish(ahead));
    assert_fails(covey_finish(publish(first, 5, NULL)), COVEY_INVALID, "not above version 5");
    assert_fails(covey_finish(publish(first, 0, NULL)), COVEY_INVALID, "start at 1");
    assert_fails(covey_finish(publish(start_trainer(2, 3), 6, NULL)), COVEY_INVALID,
                 "others count 2");
}

Test(sync, a_publisher_that_ends_fails_the_round_and_can_be_replaced)
{
    trainer first = start_trainer(0, 2), second = start_trainer(1, 2);
    covey_weights *generator = start_generator(false, NULL, 0, 1);
    covey_future *futures[] = {publish(first, 1, SYNC(.subscribers = 2)), publish(second, 1, NULL)};
    cr_assert_eq(update(generator, 1), 1);
    close_end(second.weights);
    assert_fails(covey_finish(futures[0]), COVEY_PEER_LOST, "publisher 1 ");
    assert_status(covey_finish(futures[1]), COVEY_STOPPED);
    futures[0] = publish(first, 2, NULL);
    futures[1] = publish(start_trainer(1, 2), 2, NULL);
    cr_assert_eq(update(generator, 2), 2);
    finish_all(futures, 2);
}

Test(sync, of_subscribers_opened_in_a_row_the_last_keeps_the_rank)
{
    covey_tensors *rows = matrices(ROWS, 0, 0, 1), *copy = matrices(ROWS, 0, 0, 1);
    for (uint64_t version = 1; version <= 20; version++) {
        trainer source = {rows, publisher_of(covey_tensors_retain(rows), 0, 1)};
        covey_weights *generator = NULL;
        for (int i = 0; i < 8; i++)
            generator = subscriber_of(covey_tensors_retain(copy), NULL, "one", 0, 1);
        covey_future *published = publish(source, version, SYNC(.subscribers = 1));
        cr_assert_eq(update(generator, version), version);
        assert_ok(covey_finish(published));
        close_ends();
    }
    covey_tensors_release(rows);
    covey_tensors_release(copy);
}

Test(sync, requests_end_when_cancelled_and_when_the_hub_goes)
{
    trainer source = start_trainer(0, 1);
    covey_weights *generator = start_generator(true, NULL, 0, 1);
    assert_ok(covey_finish(publish(source, 1, SYNC(.subscribers = 1))));
    cr_assert_eq(update(generator, 1), 1);
    covey_future *waiting = covey_weights_update(generator, 9, NULL);
    assert_fails(covey_finish(covey_weights_update(generator, 0, NULL)), COVEY_INVALID,
                 "not ended");
    covey_future_cancel(waiting);
    assert_status(covey_finish(waiting), COVEY_CANCELLED);
    waiting = publish(source, 2, SYNC(.subscribers = 2));
    covey_weights_withdraw(source.weights);
    assert_status(covey_finish(waiting), COVEY_CANCELLED);

    waiting = covey_weights_update(generator, 9, NULL);
    assert_ok(covey_finish(covey_stop(rig.ctx, rig.hub)));
    cr_assert_neq(covey_finish(waiting), COVEY_OK);
    assert_contains(covey_error(), "the hub of the weights");
    cr_assert_neq(covey_finish(publish(source, 3, NULL)), COVEY_OK);
    cr_assert_eq(served(generator), 1);
}

Test(sync, refuses_ends_that_cannot_work)
{
    covey_tensors *tensors = matrices(ROWS, 0, 0, 1), *unlike = matrices(ROWS, 0, 0, 2);
    const struct {
        covey_subscriber_options options;
        const char *fault;
    } cases[] = {{{.spare = unlike}, "same blocks"},
                 {{.spare = tensors}, "shares the memory"},
                 {{.rank = 1, .ranks = 2}, "name of its group"},
                 {{.group = "tp", .rank = 1}, "`ranks` too"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        covey_subscriber_options options = cases[i].options;
        covey_weights *end;
        options.size = sizeof options;
        assert_fails(covey_weights_subscriber(rig.ctx, rig.hub, tensors, &options, &end),
                     COVEY_INVALID, cases[i].fault);
    }
    covey_tensors_release(unlike);
    assert_fails(covey_finish(covey_weights_update(publisher_of(tensors, 0, 1), 0, NULL)),
                 COVEY_INVALID, "a subscriber");
}

/* Weight sync over memory that is replaced, taken back, or shared between tensors. */
#include "tests/weights/ends.h"

#include <string.h>

#define WHOLE() matrices(ROWS, 0, 0, 1)

TestSuite(memory, .init = rig_start, .fini = ends_stop);

static void replace(covey_weights *end, covey_tensors *tensors, covey_tensors *spare)
{
    assert_ok(covey_finish(covey_weights_replace(end, tensors, spare)));
}

Test(memory, readers_follow_a_publisher_to_its_new_set_while_the_old_one_lives_on)
{
    covey_tensors *old = WHOLE(), *new = WHOLE();
    trainer source = {old, publisher_of(covey_tensors_retain(old), 0, 1)};
    assert_ok(covey_finish(publish(source, 1, SYNC(.keep = true))));
    covey_weights *generator = start_generator(false, NULL, 0, 1);
    cr_assert_eq(update(generator, 1), 1);
    replace(source.weights, source.tensors = new, NULL);
    covey_future *published = publish(source, 2, NULL);
    cr_assert_eq(update(generator, 2), 2);
    assert_ok(covey_finish(published));
    assert_ok(covey_finish(covey_tensors_drop(old, 0)));
    covey_tensors_release(new);
}

Test(memory, a_trainer_waits_for_a_generator_that_has_no_memory_for_now)
{
    trainer source = start_trainer(0, 1);
    for (uint64_t spare = 0, version = 1; spare < 2; spare++, version += 2) {
        covey_weights *generator = start_generator(spare, NULL, 0, 1);
        covey_future *published = publish(source, version, SYNC(.subscribers = 1));
        cr_assert_eq(update(generator, version), version);
        assert_ok(covey_finish(published));

        replace(generator, NULL, NULL);
        cr_assert_eq(served(generator), 0);
        assert_fails(covey_finish(covey_weights_update(generator, 0, NULL)), COVEY_INVALID,
                     "covey_weights_replace");
        published = publish(source, version + 1, NULL);
        assert_status(covey_wait_for(published, COVEY_MILLISECONDS(30)), COVEY_PENDING);
        covey_tensors *sets[] = {WHOLE(), spare ? WHOLE() : NULL};
        replace(generator, sets[0], sets[1]);
        cr_assert_eq(update(generator, 0), version + 1);
        assert_ok(covey_finish(published));
        close_end(generator);
        covey_tensors_release(sets[0]);
        covey_tensors_release(sets[1]);
    }
}

Test(memory, a_set_that_stays_keeps_its_version_and_one_that_goes_is_written_no_more)
{
    covey_tensors *rows = matrices(4096, 0, 0, 1), *kept = matrices(4096, 0, 0, 1);
    trainer source = {rows, publisher_of(rows, 0, 1)};
    covey_weights *generator = subscriber_of(kept, matrices(4096, 0, 0, 1), NULL, 0, 0);
    assert_ok(covey_finish(publish(source, 1, SYNC(.subscribers = 1))));
    cr_assert_eq(update(generator, 1), 1);
    covey_future *published = publish(source, 2, NULL);
    for (int round = 0; round < 20; round++) { /* each is taken back at some point of its filling */
        covey_tensors *spare = matrices(4096, 0, 0, 1);
        replace(generator, kept, spare);
        replace(generator, kept, NULL);
        matrices_fill(spare, 77);
        cr_assert(served(generator) == 1 && matrices_hold(spare, 77));
        assert_ok(covey_finish(covey_tensors_drop(spare, 0)));
    }
    covey_future_cancel(published);
    (void)covey_finish(published);
}

Test(memory, a_replacement_is_refused_while_it_cannot_be_right)
{
    covey_weights *in_place = start_generator(false, NULL, 0, 1);
    covey_weights *with_spare = start_generator(true, NULL, 0, 1);
    covey_tensors *whole = WHOLE(), *half = matrices(ROWS, 0, 0, 2);
    assert_fails(covey_finish(covey_weights_replace(in_place, whole, whole)), COVEY_INVALID,
                 "without a spare");
    assert_fails(covey_finish(covey_weights_replace(with_spare, whole, half)), COVEY_INVALID,
                 "same blocks");
    covey_future_release(covey_weights_update(in_place, 0, NULL));
    assert_fails(covey_finish(covey_weights_replace(in_place, whole, NULL)), COVEY_INVALID,
                 "not ended");
    assert_ok(covey_finish(covey_tensors_drop(whole, 0)));
    covey_tensors_release(half);
}

/* ---- Tensors that share memory ---- */

static uint32_t trained[2][ROWS][256], serving[2][ROWS][256];

/* "up" and "down", as matrices() has them, at the two addresses. */
static covey_tensors *matrices_at(void *up, void *down)
{
    covey_block blocks[] = {{.name = "up", .layout = {COVEY_U32, 2, {ROWS, 256}}, .data = up},
                            {.name = "down", .layout = {COVEY_U32, 2, {ROWS, 256}}, .data = down}};
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(rig.transport, blocks, 2, NULL, &tensors));
    return tensors;
}

static covey_status sync_once(covey_weights *source, covey_weights *generator, uint64_t version)
{
    covey_weights_withdraw(source);
    COVEY_AUTO covey_future *published = covey_weights_publish(source, version, SYNC(.keep = true));
    COVEY_AUTO covey_future *updated =
        covey_weights_update(generator, version, SYNC(.timeout = PATIENCE));
    (void)covey_wait(updated);
    assert_ok(covey_wait(published));
    return covey_wait(updated);
}

Test(memory, weights_that_are_tied_on_both_sides_move_once)
{
    random_fill(&(test_random){1}, trained, sizeof trained);
    covey_weights *generator = subscriber_of(matrices_at(serving, serving), NULL, NULL, 0, 0);
    assert_ok(sync_once(publisher_of(matrices_at(trained, trained), 0, 1), generator, 1));
    cr_assert(memcmp(serving, trained, sizeof *trained) == 0);
    cr_assert_eq(last(generator).bytes, sizeof *trained);
}

Test(memory, weights_tied_only_here_are_taken_while_their_sources_are_equal)
{
    random_fill(&(test_random){2}, trained, sizeof *trained);
    memcpy(trained[1], trained[0], sizeof *trained);
    covey_weights *source = publisher_of(matrices_at(trained[0], trained[1]), 0, 1);
    covey_weights *generator = subscriber_of(matrices_at(serving, serving), NULL, NULL, 0, 0);
    assert_ok(sync_once(source, generator, 1));
    cr_assert(memcmp(serving, trained, sizeof *trained) == 0);
    trained[1][ROWS - 1][255]++;
    assert_fails(sync_once(source, generator, 2), COVEY_INVALID, "shares memory");
    cr_assert_null(covey_weights_current(generator, NULL));
}

Test(memory, a_tied_latecomer_does_not_take_a_relays_differing_tensors)
{
    trainer source = start_trainer(0, 1);
    (void)start_relay(true);
    assert_ok(covey_finish(publish(source, 1, SYNC(.subscribers = 1))));
    covey_weights *late = subscriber_of(matrices_at(serving, serving[0][8]), NULL, NULL, 0, 0);
    assert_fails(covey_finish(covey_weights_update(late, 0, SYNC(.timeout = PATIENCE))),
                 COVEY_INVALID, "shares memory");
}

Test(memory, a_spare_may_share_no_byte_with_the_first_set)
{
    covey_tensors *first = matrices_at(serving[0], serving[1]);
    covey_tensors *spare = matrices_at(trained[0], serving[0][1]);
    covey_weights *end;
    assert_fails(covey_weights_subscriber(rig.ctx, rig.hub, first,
                                          COVEY_OPTIONS(covey_subscriber_options, .spare = spare),
                                          &end),
                 COVEY_INVALID, "shares the memory");
    covey_tensors_release(first);
    covey_tensors_release(spare);
}

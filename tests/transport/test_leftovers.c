/* What becomes of the notifications of a wait that was abandoned. */
#include "rdma/transfer/tags.h"
#include "tests/transport/rig.h"

#include <covey/log.h>
#include <stdlib.h>
#include <string.h>

#define ROOM 4
#define TAG 5

static const covey_handle *target;

static void leftovers_start(void)
{
    setenv("COVEY_NOTIFICATIONS", test_format("%d", ROOM), 1);
    pair_start();
    target = covey_buffer_handle(side_buffer(&here, 8, 0, 0));
}

TestSuite(leftovers, .init = leftovers_start, .fini = pair_finish);

/* The notification is here when this returns. */
static void notify(far_end *writer, uint64_t tag, char payload)
{
    assert_ok(far_write(writer, target, 0, 8, (uint8_t)payload, tag));
}

static covey_future *wait_start(uint64_t tag, size_t count)
{
    return covey_wait_for_write(here.transport, tag, count, NULL, 0, PATIENCE);
}

static void abandon(covey_future *wait)
{
    covey_future_cancel(wait);
    assert_status(covey_finish(wait), COVEY_CANCELLED);
}

static void assert_claims(covey_future *wait, const char *payloads)
{
    assert_ok(covey_wait(wait));
    for (size_t i = 0; payloads[i]; i++)
        cr_assert_eq(covey_future_notification(wait, i)->payload[0], payloads[i]);
    covey_future_release(wait);
}

static size_t tag_count(void)
{
    transport_lock(here.transport);
    size_t count = here.transport->tags->queues.count;
    transport_unlock(here.transport);
    return count;
}

Test(leftovers, fail_later_waits_until_they_are_kept_and_keep_their_order)
{
    notify(&far, TAG, 'a');
    notify(&far, TAG, 'b');
    assert_fails(covey_finish(covey_wait_for_write(here.transport, TAG, 3, NULL, 0, 1)),
                 COVEY_DEADLINE, "2 of 3");
    notify(&far, TAG, 'c');
    notify(&far, TAG, 'd');
    for (int i = 0; i < 2; i++)
        assert_fails(covey_finish(wait_start(TAG, 1)), COVEY_STALE,
                     "tag 5 has 3 notifications left over from a wait that failed, of 4");
    covey_notifications_keep(here.transport, TAG);
    assert_claims(wait_start(TAG, 4), "abcd");
    cr_assert_eq(tag_count(), 0);
}

Test(leftovers, are_discarded_with_the_rest_of_their_tag_and_no_other)
{
    abandon(wait_start(TAG, 1));
    notify(&far, TAG, 'a');
    notify(&far, TAG, 'b');
    notify(&far, TAG + 1, 'c');
    assert_fails(covey_finish(wait_start(TAG, 1)), COVEY_STALE, "covey_notifications_discard");
    cr_assert_eq(covey_notifications_discard(here.transport, TAG), 2);
    assert_claims(wait_start(TAG + 1, 1), "c");
    for (int i = 0; i < ROOM; i++)
        notify(&far, TAG, (char)('d' + i));
    assert_claims(wait_start(TAG, ROOM), "defg");
}

Test(leftovers, never_finish_another_wait_that_is_open)
{
    covey_future *first = wait_start(TAG, 2), *second = wait_start(TAG, 1);
    notify(&far, TAG, 'a');
    abandon(first);
    assert_status(covey_wait_for(second, 0), COVEY_PENDING);
    covey_notifications_keep(here.transport, TAG);
    assert_claims(second, "a");
}

Test(leftovers, are_not_made_by_waits_that_timed_out_before_one_succeeded)
{
    for (size_t named = 0; named < 4; named++) {
        for (int i = 0; i < 3; i++)
            assert_status(
                covey_finish(covey_wait_for_write(here.transport, TAG, 1, &far.id, named % 2, 1)),
                COVEY_DEADLINE);
        covey_future *wait =
            covey_wait_for_write(here.transport, TAG, 1, &far.id, named / 2, PATIENCE);
        notify(&far, TAG, 'a');
        assert_claims(wait, "a");
        notify(&far, TAG, 'b');
        assert_claims(wait_start(TAG, 1), "b");
    }
}

Test(leftovers, come_only_from_the_writers_that_the_wait_lacked)
{
    far_end other = far_start();
    abandon(covey_wait_for_write(here.transport, TAG, 1, &far.id, 1, PATIENCE));
    notify(&other, TAG, 'a');
    assert_claims(wait_start(TAG, 1), "a");
    notify(&far, TAG, 'b');
    assert_status(covey_finish(wait_start(TAG, 1)), COVEY_STALE);
    far_finish(&other);
}

Test(leftovers, are_made_by_the_loss_of_a_writer)
{
    far_end other = far_start();
    covey_future *wait =
        covey_wait_for_write(here.transport, TAG, 2, (covey_peer[]){far.id, other.id}, 2, PATIENCE);
    notify(&other, TAG + 1, 'x');
    notify(&far, TAG, 'a');
    child_kill(&other.child);
    assert_status(covey_finish(wait), COVEY_PEER_LOST);
    assert_status(covey_finish(wait_start(TAG, 1)), COVEY_STALE);
}

Test(leftovers, that_have_yet_to_arrive_are_kept_too)
{
    covey_future *wait = wait_start(TAG, 2);
    notify(&far, TAG, 'a');
    covey_future_cancel(wait);
    covey_notifications_keep(here.transport, TAG);
    covey_future_release(wait);
    notify(&far, TAG, 'b');
    assert_claims(wait_start(TAG, 2), "ab");
}

Test(leftovers, of_a_returned_wait_go_to_the_next_however_far_it_got)
{
    notify(&far, TAG, 'a');
    notify(&far, TAG, 'b');
    COVEY_AUTO covey_future *done = wait_start(TAG, 1);
    assert_ok(covey_wait(done));
    assert_ok(covey_notifications_return(done));
    assert_ok(covey_notifications_return(done));
    cr_assert_null(covey_future_notification(done, 0));

    COVEY_AUTO covey_future *open = wait_start(TAG, 3);
    assert_ok(covey_notifications_return(open));
    assert_fails(covey_wait(open), COVEY_CANCELLED, "2 of 3");

    COVEY_AUTO covey_future *failed = covey_wait_for_write(here.transport, TAG, 3, NULL, 0, 1);
    assert_status(covey_wait(failed), COVEY_DEADLINE);
    assert_ok(covey_notifications_return(failed));
    assert_claims(wait_start(TAG, 2), "ab");
    cr_assert_eq(covey_notifications_discard(here.transport, TAG), 0);
}

static covey_status on_note(void *sum, const covey_notification *notification)
{
    *(_Atomic int *)sum += notification->payload[0];
    return COVEY_OK;
}

Test(leftovers, go_to_a_subscription)
{
    notify(&far, TAG, 1);
    abandon(wait_start(TAG, 2));
    _Atomic int sum = 0;
    covey_subscription *subscription;
    assert_ok(covey_subscribe(here.transport, TAG, on_note, &sum, &subscription));
    notify(&far, TAG, 2);
    assert_eventually(atomic_load(&sum) == 3);
    covey_unsubscribe(subscription);
    notify(&far, TAG, 'a');
    assert_claims(wait_start(TAG, 1), "a");
}

static void log_count(void *count, covey_log_level level, const char *message)
{
    *(_Atomic int *)count += level == COVEY_LOG_WARNING && strstr(message, "abandoned wait");
}

Test(leftovers, hold_no_sender_back_and_the_oldest_tags_are_forgotten)
{
    const uint64_t tags = 12 * ROOM;
    _Atomic int warnings = 0;
    covey_log_set(log_count, &warnings);
    for (uint64_t tag = 1; tag <= tags; tag++) {
        abandon(wait_start(tag, 1));
        if (tag % 3 == 1)
            covey_notifications_keep(here.transport, tag);
        if (tag % 3 == 2)
            cr_assert_eq(covey_notifications_discard(here.transport, tag), 0);
        notify(&far, tag, 'a');
    }
    covey_log_set(NULL, NULL);
    cr_assert_eq(tag_count(), ROOM);
    cr_assert_eq(warnings, tags - ROOM);
    for (uint64_t tag = 1; tag <= tags; tag++)
        cr_assert_eq(covey_notifications_discard(here.transport, tag), tag > tags - ROOM);
    for (uint64_t tag = 1; tag <= tags; tag++)
        abandon(wait_start(tag, 1));
    cr_assert_eq(tag_count(), ROOM);
}

Test(leftovers, of_one_wait_may_exceed_the_bound)
{
    covey_future *wait = wait_start(TAG, 100);
    for (const char *payload = "abcdefghij"; *payload; payload++)
        notify(&far, TAG, *payload);
    abandon(wait);
    covey_notifications_keep(here.transport, TAG);
    assert_claims(wait_start(TAG, 10), "abcdefghij");
}

Test(leftovers, notifications_that_nobody_awaits_are_named_at_both_ends)
{
    covey_view nothing = view_of(side_buffer(&here, 8, 0, 0), 0, 0);
    covey_notification notification = {.tag = TAG, .length = 1, .payload = "a"};
    covey_transfer_options options = {.size = sizeof options, .notify = &notification};
    for (int i = 0; i < ROOM; i++)
        assert_ok(covey_finish(covey_write(nothing, target, 0, &options)));
    notification.tag = TAG + 1;
    covey_future *cancelled = covey_write(nothing, target, 0, &options);
    covey_future *patient = covey_write(nothing, target, 0, &options);
    assert_eventually(transfer_is(here.transport, "waiting for room to notify"));
    covey_future_cancel(cancelled);
    assert_fails(covey_finish(cancelled), COVEY_CANCELLED, "must await or discard");
    assert_fails(covey_finish(covey_wait_for_write(here.transport, TAG + 2, 1, NULL, 0, 1)),
                 COVEY_DEADLINE, "can send no more");
    cr_assert_eq(covey_notifications_discard(here.transport, TAG), ROOM);
    assert_ok(covey_finish(patient));
    assert_claims(wait_start(TAG + 1, 1), "a");
}

Test(leftovers, of_several_waits_go_back_in_order_of_arrival)
{
    far_end other = far_start();
    far_end *writers[] = {&far, &other};
    for (uint64_t first = 0; first < 2; first++) {
        covey_future *waits[2];
        for (size_t i = 0; i < 2; i++)
            waits[i] =
                covey_wait_for_write(here.transport, TAG + first, 3, &writers[i]->id, 1, PATIENCE);
        for (size_t i = 0; i < 4; i++)
            notify(writers[i % 2], TAG + first, "abcd"[i]);
        abandon(waits[first]);
        abandon(waits[!first]);
        covey_notifications_keep(here.transport, TAG + first);
        assert_claims(wait_start(TAG + first, 4), "abcd");
    }
    far_finish(&other);
}

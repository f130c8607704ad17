/* Notifications, and what a peer's death does to those who wait. */
#include "tests/transport/rig.h"

#include <covey/log.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ROOM 4

static void small_queue_start(void)
{
    setenv("COVEY_NOTIFICATIONS", test_format("%d", ROOM), 1);
    /* A peer that a test stops must not be given up, however slow the machine. */
    setenv("COVEY_LEASE", "2m", 1);
    pair_start();
}

TestSuite(notify, .init = small_queue_start, .fini = pair_finish);
TestSuite(death, .init = small_queue_start, .fini = pair_finish);

static void far_kill(void)
{
    child_kill(&far.child);
    far.child.pid = 0;
}

typedef struct {
    covey_handle target;
    uint64_t tag;
    unsigned count;
} burst;

/* Starts `count` notifying writes, and answers when the last waits for room. */
static void write_past_the_room(side *there, test_child *parent, const void *arg)
{
    const burst *what = arg;
    covey_view source =
        covey_buffer_view(side_buffer(there, what->target.bytes / what->count, 0, 1));
    for (unsigned i = 0; i < what->count; i++) {
        covey_notification note = {.tag = what->tag, .length = 1, .payload = {(uint8_t)i}};
        covey_future_release(covey_write(source, &what->target, i * source.bytes,
                                         COVEY_OPTIONS(covey_transfer_options, .notify = &note)));
    }
    assert_eventually(transfer_is(there->transport, "waiting for room to notify"));
    child_meet(parent);
}

static void burst_start(covey_buffer *target, uint64_t tag, unsigned count)
{
    far_run(&far, write_past_the_room, &(burst){*covey_buffer_handle(target), tag, count},
            sizeof(burst));
    child_meet(&far.child);
}

Test(notify, comes_with_its_sender_and_payload_whenever_the_wait_starts)
{
    covey_buffer *target = side_buffer(&here, 3 * MIB, 0, 0);
    COVEY_AUTO covey_future *early = covey_wait_for_write(here.transport, 7, 1, NULL, 0, PATIENCE);
    assert_ok(far_write(&far, covey_buffer_handle(target), 0, 0, 2, 8));
    assert_ok(far_write(&far, covey_buffer_handle(target), 0, 3 * MIB, 1, 7));
    assert_ok(covey_wait(early));
    cr_assert(buffer_holds(target, 0, 3 * MIB, 1, 0));
    COVEY_AUTO covey_future *late =
        covey_wait_for_write(here.transport, 8, 1, &far.id, 1, PATIENCE);
    assert_ok(covey_wait_for(late, 0));
    const covey_notification *note = covey_future_notification(late, 0);
    cr_assert(note->tag == 8 && note->sender == far.id && note->length == 1 &&
              note->payload[0] == 2);
    cr_assert_null(covey_future_notification(late, 1));
}

Test(notify, counts_only_the_named_writers_and_puts_back_after_a_failure)
{
    const covey_handle *target = covey_buffer_handle(side_buffer(&here, 8, 0, 0));
    far_end other = far_start();
    assert_ok(far_write(&other, target, 0, 8, 1, 5));
    assert_ok(far_write(&far, target, 0, 8, 2, 5));
    COVEY_AUTO covey_future *named =
        covey_wait_for_write(here.transport, 5, 2, &far.id, 1, PATIENCE);
    assert_ok(far_write(&far, target, 0, 8, 3, 6));
    assert_ok(covey_finish(covey_wait_for_write(here.transport, 6, 1, NULL, 0, PATIENCE)));
    covey_future_cancel(named);
    assert_fails(covey_wait(named), COVEY_CANCELLED, "1 of 2");
    covey_notifications_keep(here.transport, 5);
    assert_ok(covey_finish(covey_wait_for_write(here.transport, 5, 2, NULL, 0, PATIENCE)));
    assert_fails(covey_finish(covey_wait_for_write(here.transport, 5, 1, NULL, 0, 1)),
                 COVEY_DEADLINE, "timed out");
    far_finish(&other);
}

Test(notify, takes_no_more_than_its_share_from_a_writer_that_is_a_round_ahead)
{
    const covey_handle *target = covey_buffer_handle(side_buffer(&here, 8, 0, 0));
    far_end other = far_start();
    covey_peer both[] = {far.id, other.id};
    for (int round = 0; round < 2; round++)
        assert_ok(far_write(&far, target, 0, 8, 1, 5));
    for (int round = 0; round < 2; round++) {
        COVEY_AUTO covey_future *wait =
            covey_wait_for_write(here.transport, 5, 2, both, 2, PATIENCE);
        assert_status(covey_wait_for(wait, 0), COVEY_PENDING);
        assert_ok(far_write(&other, target, 0, 8, 2, 5));
        assert_ok(covey_wait(wait));
        cr_assert_neq(covey_future_notification(wait, 0)->sender,
                      covey_future_notification(wait, 1)->sender);
    }
    far_finish(&other);
}

Test(notify, a_full_queue_holds_the_sender_back_and_loses_nothing)
{
    burst_start(side_buffer(&here, KIB, 0, 0), 3, 5 * ROOM);
    uint32_t seen = 0;
    for (int i = 0; i < 5 * ROOM; i++) {
        COVEY_AUTO covey_future *wait =
            covey_wait_for_write(here.transport, 3, 1, NULL, 0, PATIENCE);
        assert_ok(covey_wait(wait));
        seen |= 1U << covey_future_notification(wait, 0)->payload[0];
    }
    cr_assert_eq(seen, (1U << 5 * ROOM) - 1);
}

typedef struct {
    sem_t called;
    _Atomic uint32_t seen;
    _Atomic bool full;
} inbox;

static covey_status on_note(void *arg, const covey_notification *note)
{
    inbox *box = arg;
    bool full = box->full;
    if (!full)
        box->seen += 1U << note->payload[0];
    sem_post(&box->called);
    return full ? COVEY_FULL : COVEY_OK;
}

Test(notify, a_subscription_gets_each_once_and_can_pause)
{
    inbox box = {.full = true};
    sem_init(&box.called, 0, 0);
    covey_subscription *subscription, *second;
    assert_ok(covey_subscribe(here.transport, 3, on_note, &box, &subscription));
    assert_status(covey_subscribe(here.transport, 3, on_note, &box, &second), COVEY_INVALID);
    burst_start(side_buffer(&here, KIB, 0, 0), 3, 3 * ROOM);
    sem_wait(&box.called);
    box.full = false;
    covey_subscription_resume(subscription);
    for (int i = 0; i < 3 * ROOM; i++)
        sem_wait(&box.called);
    covey_unsubscribe(subscription);
    cr_assert_eq(box.seen, (1U << 3 * ROOM) - 1);
}

static covey_status on_note_fail(void *arg, const covey_notification *note)
{
    (void)arg, (void)note;
    return covey_fail(COVEY_IO, "disk is full");
}

static void log_count(void *count, covey_log_level level, const char *message)
{
    *(_Atomic int *)count +=
        level == COVEY_LOG_ERROR && strstr(message, "subscriber of tag 3 failed: disk is full");
}

Test(notify, a_subscribers_error_is_logged_and_the_rest_still_come)
{
    _Atomic int errors = 0;
    covey_log_set(log_count, &errors);
    covey_subscription *subscription;
    burst_start(side_buffer(&here, KIB, 0, 0), 3, 3 * ROOM);
    assert_ok(covey_subscribe(here.transport, 3, on_note_fail, NULL, &subscription));
    assert_eventually(atomic_load(&errors) >= 3 * ROOM);
    covey_unsubscribe(subscription);
    covey_log_set(NULL, NULL);
    cr_assert_eq(errors, 3 * ROOM);
}

typedef enum {
    LEAVE_BY_DROP,
    LEAVE_BY_REVOKE,
    LEAVE_BY_DESTROY,
    LEAVE_BY_EXIT,
    LEAVE_IN_SUBSCRIBER,
    LEAVE_WAYS,
} leave_way;

typedef struct {
    leave_way way;
    covey_peer writer;
} leaving;

static covey_status exit_at_last_note(void *count, const covey_notification *note)
{
    (void)note;
    if (++*(int *)count == 3 * ROOM)
        _exit(0);
    return COVEY_OK;
}

static void leave_when_notified(side *there, test_child *parent, const void *arg)
{
    static int count;
    const leaving *what = arg;
    covey_buffer *buffer = side_buffer(there, KIB, 0, 0);
    covey_grant *grant;
    covey_subscription *subscription;
    assert_ok(covey_grant_create(buffer, what->writer, &(covey_span){0, KIB}, 1, 0, &grant));
    child_send(parent, covey_grant_handle(grant), sizeof(covey_handle));
    if (what->way == LEAVE_IN_SUBSCRIBER) {
        assert_ok(covey_subscribe(there->transport, 1, exit_at_last_note, &count, &subscription));
        (void)pause();
    }
    assert_ok(covey_finish(covey_wait_for_write(there->transport, 1, 3 * ROOM, NULL, 0, PATIENCE)));
    if (what->way == LEAVE_BY_EXIT)
        _exit(0);
    assert_true(buffer_holds(buffer, 0, KIB, 1, 0));
    if (what->way == LEAVE_BY_DROP)
        assert_ok(covey_finish(covey_buffer_drop(buffer, PATIENCE)));
    if (what->way == LEAVE_BY_REVOKE)
        assert_ok(covey_finish(covey_grant_revoke(grant, PATIENCE)));
    if (what->way == LEAVE_BY_DESTROY) {
        covey_transport_destroy(there->transport);
        there->transport = NULL;
    }
}

Test(notify, the_writes_succeed_though_the_target_leaves_the_moment_it_is_notified)
{
    covey_view source = covey_buffer_view(side_buffer(&here, KIB, 0, 1));
    for (leave_way way = 0; way < LEAVE_WAYS; way++) {
        far_end other = far_start();
        covey_handle target;
        far_run(&other, leave_when_notified, &(leaving){way, covey_transport_id(here.transport)},
                sizeof(leaving));
        child_receive(&other.child, &target, sizeof target);
        covey_future *writes[3 * ROOM];
        for (int i = 0; i < 3 * ROOM; i++)
            writes[i] = covey_write(
                source, &target, 0,
                COVEY_OPTIONS(covey_transfer_options, .notify = &(covey_notification){.tag = 1}));
        for (int i = 0; i < 3 * ROOM; i++)
            assert_ok(covey_finish(writes[i]));
        far_finish(&other);
    }
}

Test(death, between_data_and_notification_fails_the_waiter)
{
    covey_buffer *target = side_buffer(&here, KIB, 0, 0);
    for (int i = 0; i < ROOM; i++)
        assert_ok(far_write(&far, covey_buffer_handle(target), 0, 0, 0, 1));
    COVEY_AUTO covey_future *wait =
        covey_wait_for_write(here.transport, 2, 1, &far.id, 1, PATIENCE);
    burst_start(target, 2, 1);
    cr_assert(buffer_holds(target, 0, KIB, 1, 0));
    far_kill();
    assert_fails(covey_wait(wait), COVEY_PEER_LOST, "will not come");
    assert_status(covey_finish(covey_wait_for_write(here.transport, 2, 1, &far.id, 1, PATIENCE)),
                  COVEY_PEER_LOST);
    assert_ok(covey_finish(covey_wait_for_write(here.transport, 1, ROOM, &far.id, 1, PATIENCE)));
}

Test(death, of_a_writer_that_has_done_its_share_is_no_failure)
{
    const covey_handle *target = covey_buffer_handle(side_buffer(&here, 8, 0, 0));
    far_end other = far_start();
    COVEY_AUTO covey_future *wait =
        covey_wait_for_write(here.transport, 1, 2, (covey_peer[]){far.id, other.id}, 2, PATIENCE);
    COVEY_AUTO covey_future *watch = covey_transport_monitor(here.transport, far.id);
    assert_ok(far_write(&far, target, 0, 8, 1, 1));
    far_kill();
    assert_status(covey_wait(watch), COVEY_PEER_LOST);
    assert_ok(far_write(&other, target, 0, 8, 1, 1));
    assert_ok(covey_wait(wait));
    far_finish(&other);
}

Test(death, no_write_into_a_dead_process_succeeds)
{
    covey_buffer *source = side_buffer(&here, MIB, 0, 1);
    covey_handle target = far_buffer(&far, MIB, 0, 0);
    assert_ok(covey_finish(covey_write(covey_buffer_view(source), &target, 0, NULL)));
    cr_assert(covey_transport_connected(here.transport, far.id));
    far_kill();
    covey_future *writes[] = {covey_write(view_of(source, 0, 8), &target, 0, NULL),
                              covey_write(view_of(source, 0, MIB), &target, 0, NULL),
                              covey_read(view_of(source, 0, 8), &target, 0, NULL)};
    for (size_t i = 0; i < sizeof writes / sizeof writes[0]; i++)
        assert_status(covey_finish(writes[i]), COVEY_PEER_LOST);
    cr_assert_neq(covey_finish(covey_fetch_add(here.transport, &target, 0, 1, NULL)), COVEY_OK);
    cr_assert_not(covey_transport_connected(here.transport, far.id));
}

Test(death, of_one_peer_in_three_does_not_hold_up_the_others)
{
    far_end others[] = {far_start(), far_start()};
    covey_view source = covey_buffer_view(side_buffer(&here, MIB, 0, 1));
    covey_handle targets[] = {far_buffer(&far, MIB, 0, 0), far_buffer(&others[0], MIB, 0, 0),
                              far_buffer(&others[1], MIB, 0, 0)};
    covey_range ranges[3];
    for (size_t i = 0; i < 3; i++)
        ranges[i] = (covey_range){.local = source, .remote = &targets[i]};
    covey_plan *plan;
    assert_ok(covey_plan_create(here.transport, COVEY_WRITE, ranges, 3, &plan));
    process_stop(far.child.pid);
    COVEY_AUTO covey_future *run = covey_plan_run(plan, NULL);
    for (size_t i = 1; i < 3; i++) {
        assert_eventually(covey_future_result(run, i) == COVEY_OK);
        cr_assert(far_holds(&others[i - 1], &targets[i], 0, MIB, 1, 0));
    }
    assert_status(covey_future_result(run, 0), COVEY_PENDING);
    far_kill();
    assert_status(covey_wait(run), COVEY_PEER_LOST);
    assert_ok(covey_future_result(run, 2));
    cr_assert_eq(covey_plan_peer_count(plan), 3);
    cr_assert_eq(covey_plan_peer(plan, 0), far.id);
    covey_plan_destroy(plan);
    far_finish(&others[0]);
    far_finish(&others[1]);
}

Test(death, a_stopped_target_costs_only_the_deadline)
{
    covey_view source = covey_buffer_view(side_buffer(&here, 4 * MIB, 0, 1));
    covey_handle attached = far_buffer(&far, 4 * MIB, 0, 0),
                 fresh = far_buffer(&far, 4 * MIB, 0, 0);
    assert_ok(covey_finish(covey_write(source, &attached, 0, NULL)));
    process_stop(far.child.pid);
    const covey_transfer_options *soon =
        COVEY_OPTIONS(covey_transfer_options, .timeout = COVEY_MILLISECONDS(100));
    assert_fails(covey_finish(covey_write(source, &fresh, 0, soon)), COVEY_DEADLINE,
                 test_format("pid %d", far.child.pid));
    covey_status status = covey_finish(covey_write(source, &attached, 0, soon));
    cr_assert(status == COVEY_DEADLINE ||
              (status == COVEY_OK && strcmp(rig_backend(), "tcp") != 0));
    process_resume(far.child.pid);
    assert_ok(covey_finish(covey_write(source, &fresh, 0, NULL)));
    cr_assert(far_holds(&far, &fresh, 0, 4 * MIB, 1, 0));
}

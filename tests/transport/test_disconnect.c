/* What a connection leaves behind, seen from inside the transport. */
#include "base/clock.h"
#include "rdma/transfer/notify.h"
#include "tests/transport/rig.h"

#include <stdlib.h>

#define TAG 7

/* More notifications than a socket holds. */
#define FLOOD 4000

static void wide_queue_start(void)
{
    setenv("COVEY_NOTIFICATIONS", "1000000", 1);
    pair_start();
}

TestSuite(disconnect, .init = wide_queue_start, .fini = pair_finish);

static bool all_drained(covey_transport *transport)
{
    bool drained = true;
    transport_lock(transport);
    MAP_FOR_EACH (entry, &transport->peers->by_serial)
        drained &= ((const peer *)entry->value)->state >= PEER_DRAINED;
    transport_unlock(transport);
    return drained;
}

static size_t imports_from(covey_transport *transport, covey_peer id)
{
    transport_lock(transport);
    size_t count = ((const peer *)map_get(&transport->peers->by_id, id))->import_count;
    transport_unlock(transport);
    return count;
}

static covey_future *notify(covey_view source, const covey_handle *handle)
{
    return covey_write(
        source, handle, 0,
        COVEY_OPTIONS(covey_transfer_options, .notify = &(covey_notification){.tag = TAG}));
}

static covey_handle target;
static covey_future *writes[FLOOD];

/* Fills the socket of the stopped far end. On shm each notification is sent within its call. */
static void far_stop_and_flood(void)
{
    covey_view source = covey_buffer_view(side_buffer(&here, KIB, 0, 1));
    target = far_buffer(&far, KIB, 0, 0);
    assert_ok(covey_finish(covey_write(source, &target, 0, NULL)));
    process_stop(far.child.pid);
    for (size_t i = 0; i < FLOOD; i++)
        writes[i] = notify(source, &target);
}

static void flood_finish(covey_status expected)
{
    for (size_t i = 0; i < FLOOD; i++)
        assert_status(covey_finish(writes[i]), expected);
}

static void count_notes(side *there, test_child *parent, const void *count)
{
    covey_status status = covey_finish(
        covey_wait_for_write(there->transport, TAG, *(const size_t *)count, NULL, 0, PATIENCE));
    child_send(parent, &status, sizeof status);
}

static void far_expect_notes(size_t count)
{
    covey_status status;
    far_run(&far, count_notes, &count, sizeof count);
    child_receive(&far.child, &status, sizeof status);
    assert_ok(status);
}

Test(disconnect, writes_notify_without_waiting_for_each_other_and_succeed_once_the_target_reads)
{
    far_stop_and_flood();
    assert_status(covey_wait_for(writes[0], 0), COVEY_PENDING);
    cr_assert_not(transfer_is(here.transport, "waiting for room to notify"));
    process_resume(far.child.pid);
    flood_finish(COVEY_OK);
    far_expect_notes(FLOOD);
}

Test(disconnect, no_write_succeeds_if_the_target_dies_before_it_reads_the_notification)
{
    far_stop_and_flood();
    child_kill(&far.child);
    far.child.pid = 0;
    flood_finish(COVEY_PEER_LOST);
}

static peer *connection_to_far(void)
{
    return map_get(&here.transport->peers->by_id, far.id);
}

static bool holds_a_notification(void)
{
    transport_lock(here.transport);
    bool holds = !list_empty(&connection_to_far()->notes->acking);
    transport_unlock(here.transport);
    return holds;
}

/* Makes the connection act as if its socket were full, or had room again. */
static void socket_set_full(bool full)
{
    transport_lock(here.transport);
    connection_to_far()->blocked = full;
    step_schedule(here.transport, &connection_to_far()->flush);
    transport_unlock(here.transport);
}

static void notify_when_told(side *there, test_child *parent, const void *handle)
{
    covey_view source = covey_buffer_view(side_buffer(there, KIB, 0, 1));
    assert_ok(covey_finish(covey_write(source, handle, 0, NULL)));
    child_meet(parent);
    child_meet(parent);
    assert_ok(covey_finish(notify(source, handle)));
}

Test(disconnect, a_notification_is_not_seen_before_the_kernel_has_its_acknowledgement)
{
    far_run(&far, notify_when_told, covey_buffer_handle(side_buffer(&here, KIB, 0, 0)),
            sizeof(covey_handle));
    child_meet(&far.child);
    covey_future *wait = covey_wait_for_write(here.transport, TAG, 1, NULL, 0, PATIENCE);
    socket_set_full(true);
    child_meet(&far.child);
    assert_eventually(holds_a_notification());
    assert_status(covey_wait_for(wait, 0), COVEY_PENDING);
    socket_set_full(false);
    assert_ok(covey_finish(wait));
}

Test(disconnect, a_target_that_ends_stays_for_a_writer_on_another_host_to_confirm)
{
    far_end writer = far_start_with("tcp");
    covey_transport_destroy(here.transport);
    here = side_open_with(false, "tcp");
    assert_ok(far_write(&writer, covey_buffer_handle(side_buffer(&here, 8, 0, 0)), 0, 8, 1, TAG));
    transport_lock(here.transport);
    ((peer *)map_get(&here.transport->peers->by_id, writer.id))->pair.same_host = false;
    transport_unlock(here.transport);
    process_stop(writer.child.pid);
    int64_t start = clock_now();
    covey_transport_destroy(here.transport);
    here.transport = NULL;
    cr_assert_geq(clock_now() - start, COVEY_SECONDS(2));
    process_resume(writer.child.pid);
    far_finish(&writer);
}

Test(disconnect, a_peer_that_was_given_up_still_gets_its_notifications_and_its_memory)
{
    far_stop_and_flood();
    transport_lock(here.transport);
    peer_lose(map_get(&here.transport->peers->by_id, far.id), COVEY_PEER_LOST);
    transport_unlock(here.transport);
    assert_eventually(all_drained(here.transport));
    flood_finish(COVEY_PEER_LOST);
    process_resume(far.child.pid);
    far_expect_notes(FLOOD);
    assert_ok(far_drop(&far, &target));
}

Test(disconnect, a_transport_that_ends_unheard_holds_no_memory_of_its_peer)
{
    far_stop_and_flood();
    covey_transport_destroy(here.transport);
    here.transport = NULL;
    flood_finish(COVEY_STOPPED);
    process_resume(far.child.pid);
    assert_ok(far_drop(&far, &target));
}

Test(disconnect, a_buffer_whose_keys_were_never_asked_for_is_forgotten)
{
    covey_view source = covey_buffer_view(side_buffer(&here, KIB, 0, 1));
    target = far_buffer(&far, KIB, 0, 0);
    covey_handle grant = far_grant(&far, &target, covey_transport_id(here.transport),
                                   (covey_span){0, 1}, (covey_span){1, 1}, 0);
    assert_ok(far_revoke(&far, &grant));
    assert_ok(far_drop(&far, &target));
    assert_status(covey_finish(covey_write(source, &grant, 0, NULL)), COVEY_STALE);
    cr_assert_eq(imports_from(here.transport, far.id), 0);
}

Test(neighbours, stay_on_shm_after_a_first_dial_that_outlasts_the_lease)
{
    setenv("COVEY_LEASE", "1s", 1);
    far = far_start_with("");
    here = side_open_with(false, "");
    target = far_buffer(&far, KIB, 0, 0);
    covey_view source = covey_buffer_view(side_buffer(&here, KIB, 0, 1));
    process_stop(far.child.pid);
    assert_fails(covey_finish(covey_write(source, &target, 0, NULL)), COVEY_PEER_LOST,
                 "a local socket: no answer in time");
    process_resume(far.child.pid);
    const covey_transfer_options *by_shm = COVEY_OPTIONS(covey_transfer_options, .backend = "shm");
    assert_eventually(covey_finish(covey_write(source, &target, 0, by_shm)) == COVEY_OK);
    pair_finish();
}

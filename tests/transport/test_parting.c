/* What a connection leaves behind, seen from inside the transport. */
#include "rdma/core/peer.h"
#include "tests/transport/rig.h"

#include <stdlib.h>
#include <unistd.h>

#define TAG 7

/* More notifications than any socket holds. */
static void wide_queue_start(void)
{
    setenv("COVEY_NOTIFICATIONS", "1000000", 1);
    pair_start();
}

TestSuite(parting, .init = wide_queue_start, .fini = pair_finish);

static bool all_drained(covey_transport *transport)
{
    bool drained = true;
    transport_lock(transport);
    MAP_FOR_EACH (entry, &transport->connections)
        drained &= ((const peer *)entry->value)->state >= PEER_DRAINED;
    transport_unlock(transport);
    return drained;
}

static size_t imports_from(covey_transport *transport, covey_peer id)
{
    transport_lock(transport);
    size_t count = ((const peer *)map_get(&transport->peers, id))->import_count;
    transport_unlock(transport);
    return count;
}

static covey_future *notify(covey_view source, const covey_handle *handle)
{
    return covey_write(
        source, handle, 0,
        COVEY_OPTIONS(covey_transfer_options, .notify = &(covey_notification){.tag = TAG}));
}

/* Notifies until a write has to wait, which is left to itself. Small ones end within the call. */
static size_t flood(covey_view source, const covey_handle *handle)
{
    for (size_t count = 0;; count++) {
        COVEY_AUTO covey_future *write = notify(source, handle);
        if (covey_wait_for(write, 0) != COVEY_OK)
            return count;
    }
}

static covey_handle target;

/* Fills the socket of the stopped far end. Returns how many notifying writes succeeded. */
static size_t far_stop_and_flood(void)
{
    covey_view source = covey_buffer_view(side_buffer(&here, KIB, 0, 1));
    target = far_buffer(&far, KIB, 0, 0);
    assert_ok(covey_finish(covey_write(source, &target, 0, NULL)));
    process_stop(far.child.pid);
    return flood(source, &target);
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

static void flood_and_exit(side *there, test_child *parent, const void *arg)
{
    const covey_handle *handle = arg;
    covey_view source = covey_buffer_view(side_buffer(there, KIB, 0, 1));
    assert_ok(covey_finish(covey_write(source, handle, 0, NULL)));
    child_meet(parent);
    child_meet(parent);
    size_t count = flood(source, handle);
    child_send(parent, &count, sizeof count);
    _exit(0);
}

Test(parting, a_writer_that_exits_at_once_has_notified_for_every_write_that_succeeded)
{
    far_end writer = far_start();
    target = far_buffer(&far, KIB, 0, 0);
    far_run(&writer, flood_and_exit, &target, sizeof target);
    child_meet(&writer.child);
    process_stop(far.child.pid);
    child_meet(&writer.child);
    size_t count;
    child_receive(&writer.child, &count, sizeof count);
    far_finish(&writer);
    process_resume(far.child.pid);
    far_expect_notes(count);
}

Test(parting, a_write_that_waits_for_the_socket_ends_when_the_target_reads)
{
    size_t count = far_stop_and_flood();
    covey_future *write = notify(covey_buffer_view(side_buffer(&here, KIB, 0, 1)), &target);
    assert_status(covey_wait_for(write, 0), COVEY_PENDING);
    process_resume(far.child.pid);
    assert_ok(covey_finish(write));
    far_expect_notes(count + 2);
}

Test(parting, a_peer_that_was_given_up_still_gets_its_notifications_and_its_memory)
{
    size_t count = far_stop_and_flood();
    transport_lock(here.transport);
    peer_lose(map_get(&here.transport->peers, far.id), COVEY_PEER_LOST);
    transport_unlock(here.transport);
    assert_eventually(all_drained(here.transport));
    process_resume(far.child.pid);
    far_expect_notes(count);
    assert_ok(far_drop(&far, &target));
}

Test(parting, a_transport_that_ends_unheard_holds_no_memory_of_its_peer)
{
    (void)far_stop_and_flood();
    covey_transport_destroy(here.transport);
    here.transport = NULL;
    process_resume(far.child.pid);
    assert_ok(far_drop(&far, &target));
}

Test(parting, a_buffer_whose_keys_were_never_asked_for_is_forgotten)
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

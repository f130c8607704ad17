/* What a connection leaves behind, seen from inside the transport. */
#include "rdma/core/peer.h"
#include "tests/transport/rig.h"

#define TAG 7
/* More messages than a Unix socket holds, and fewer than COVEY_NOTIFICATIONS. */
#define NOTES 1000

TestSuite(parting, .init = pair_start, .fini = pair_finish);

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

/* Leaves the far end stopped, with notifications that its socket has no room for. */
static covey_handle far_stop_and_flood(void)
{
    covey_view source = covey_buffer_view(side_buffer(&here, KIB, 0, 1));
    covey_handle target = far_buffer(&far, KIB, 0, 0);
    assert_ok(covey_finish(covey_write(source, &target, 0, NULL)));
    process_stop(far.child.pid);
    covey_notification note = {.tag = TAG};
    for (int i = 0; i < NOTES; i++)
        assert_ok(covey_finish(covey_write(
            source, &target, 0, COVEY_OPTIONS(covey_transfer_options, .notify = &note))));
    return target;
}

static void count_notes(side *there, test_child *parent, const void *arg)
{
    (void)arg;
    covey_status status = covey_finish(
        covey_wait_for_write(there->transport, TAG, NOTES, NULL, 0, COVEY_SECONDS(20)));
    child_send(parent, &status, sizeof status);
}

Test(parting, a_peer_that_was_given_up_still_gets_its_notifications_and_its_memory)
{
    covey_handle target = far_stop_and_flood();
    transport_lock(here.transport);
    peer_lose(map_get(&here.transport->peers, far.id), COVEY_PEER_LOST);
    transport_unlock(here.transport);
    assert_eventually(all_drained(here.transport));
    process_resume(far.child.pid);

    covey_status status;
    far_run(&far, count_notes, "", 1);
    child_receive(&far.child, &status, sizeof status);
    assert_ok(status);
    assert_ok(far_drop(&far, &target));
}

Test(parting, a_transport_that_ends_unheard_holds_no_memory_of_its_peer)
{
    covey_handle target = far_stop_and_flood();
    covey_transport_destroy(here.transport);
    here.transport = NULL;
    process_resume(far.child.pid);
    assert_ok(far_drop(&far, &target));
}

Test(parting, a_buffer_whose_keys_were_never_asked_for_is_forgotten)
{
    covey_view source = covey_buffer_view(side_buffer(&here, KIB, 0, 1));
    covey_handle target = far_buffer(&far, KIB, 0, 0);
    covey_handle grant = far_grant(&far, &target, covey_transport_id(here.transport),
                                   (covey_span){0, 1}, (covey_span){1, 1}, 0);
    assert_ok(far_revoke(&far, &grant));
    assert_ok(far_drop(&far, &target));
    assert_status(covey_finish(covey_write(source, &grant, 0, NULL)), COVEY_STALE);
    cr_assert_eq(imports_from(here.transport, far.id), 0);
}

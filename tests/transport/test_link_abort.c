/* A backend without lanes, whose peer dies on another host: no kernel says that it has gone. */
#include "rdma/peer/peer.h"
#include "tests/transport/rig.h"

#include <string.h>

static covey_batch *_Atomic unanswered;
static _Atomic unsigned aborts;

static covey_status write_at_once(void *link, void *lane, covey_batch *batch)
{
    (void)link, (void)lane, (void)batch;
    return COVEY_OK;
}

static covey_status read_for_ever(void *link, void *lane, covey_batch *batch)
{
    (void)link, (void)lane;
    unanswered = batch;
    return COVEY_PENDING;
}

static void abort_link(void *link)
{
    (void)link;
    aborts++;
    covey_batch *batch = unanswered;
    if (batch)
        batch->done(batch, covey_fail(COVEY_IO, "the link was aborted"));
}

static void backend_add(side *owner, test_child *parent, const void *arg)
{
    (void)parent, (void)arg;
    assert_ok(covey_backend_add(owner->transport,
                                &(covey_backend){COVEY_BACKEND_HEAD, .name = "mine", .rank = 1000,
                                                 .write = write_at_once, .read = read_for_ever,
                                                 .link_abort = abort_link}));
}

Test(link_abort, ends_the_batches_and_lets_a_drop_end)
{
    here = side_open_with(false, "");
    strcpy(here.transport->peers->machine, "elsewhere");
    far = far_start_with("");
    backend_add(&here, NULL, NULL);
    far_run(&far, backend_add, "", 1);
    covey_handle source = far_buffer(&far, KIB, 0, 1);
    covey_buffer *lent = side_buffer(&here, KIB, 0, 0), *target = side_buffer(&here, KIB, 0, 0);
    assert_ok(far_write(&far, covey_buffer_handle(lent), 0, KIB, 1, 0));
    covey_future *read = covey_read(covey_buffer_view(target), &source, 0, NULL);
    assert_eventually(unanswered);

    child_kill(&far.child);
    assert_status(covey_wait_for(read, PATIENCE), COVEY_PEER_LOST);
    covey_future_release(read);
    assert_ok(covey_finish(covey_buffer_drop(lent, PATIENCE)));
    covey_transport_destroy(here.transport);
    cr_assert_eq(aborts, 1);
}

/* Between two hosts of scripts/with-cluster, whose link is cut and healed. */
#include "tests/transport/rig.h"

#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#define NODE "node3"

typedef struct {
    uint8_t bind[COVEY_BIND_BYTES];
    size_t length;
    covey_handle handle;
} invitation;

static void node_main(test_child *parent, void *arg)
{
    (void)arg;
    assert_true(setns(open("/run/netns/" NODE, O_RDONLY | O_CLOEXEC), CLONE_NEWNET) == 0);
    side there = {0};
    invitation invited = {0};
    assert_ok(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .bind = NODE),
                                     &there.transport));
    covey_buffer *buffer = side_buffer(&there, 8 * MIB, 0, 0);
    invited.handle = *covey_buffer_handle(buffer);
    assert_ok(covey_transport_bind(there.transport, invited.bind, &invited.length));
    child_send(parent, &invited, sizeof invited);
    child_meet(parent);
    assert_true(buffer_holds(buffer, 0, 8 * MIB, 1, 0));
    covey_transport_destroy(there.transport);
}

Test(hosts, a_cut_shorter_than_the_lease_is_survived_and_a_longer_one_is_not)
{
    if (access("/run/netns/" NODE, R_OK) != 0)
        cr_skip_test("it needs scripts/with-cluster");
    setenv("COVEY_LEASE", "2s", 1);
    test_child node = child_start(node_main, "", 1);
    invitation invited;
    child_receive(&node, &invited, sizeof invited);
    here = side_open_with(false, "");
    covey_buffer *source = side_buffer(&here, 8 * MIB, 0, 1);
    assert_ok(covey_finish(
        covey_transport_connect(here.transport, invited.bind, invited.length, 0, NULL)));
    COVEY_AUTO covey_future *first =
        covey_write(view_of(source, 1, 4 * MIB), &invited.handle, 0, NULL);
    assert_ok(covey_wait(first));
    assert_contains(covey_transfer_path(first, 0), "shm: the peer is on another host");

    COVEY_AUTO covey_future *watch = covey_transport_monitor(here.transport, invited.handle.owner);
    assert_exits(program_start(ARGS("cluster-cut", NODE)), 0);
    covey_future *delayed = covey_write(view_of(source, 2, 4 * MIB), &invited.handle, 0, NULL);
    assert_status(covey_wait_for(watch, COVEY_MILLISECONDS(1600)), COVEY_PENDING);
    assert_exits(program_start(ARGS("cluster-heal", NODE)), 0);
    assert_ok(covey_finish(delayed));
    assert_status(covey_wait_for(watch, COVEY_SECONDS(2)), COVEY_PENDING);

    assert_exits(program_start(ARGS("cluster-cut", NODE)), 0);
    covey_status lost = covey_finish(covey_write(view_of(source, 0, 8), &invited.handle, 0, NULL));
    assert_fails(lost, COVEY_PEER_LOST, "COVEY_LEASE");
    assert_exits(program_start(ARGS("cluster-heal", NODE)), 0);
    assert_eventually(
        covey_finish(covey_write(covey_buffer_view(source), &invited.handle, 0, NULL)) == COVEY_OK);
    child_meet(&node);
    child_finish(&node);
    pair_finish();
}

/* Frames that a link's other end does not expect. */
#include "actors/shape/job_state.h"
#include "net/peer.h"
#include "tests/job/rig.h"

Test(frames, of_an_unknown_kind_end_the_link)
{
    const char *file = test_secret_file("a secret of some length\n");
    covey_runtime *ends[2];
    for (size_t i = 0; i < 2; i++) {
        assert_ok(covey_runtime_create(NULL, &ends[i]));
        assert_ok(covey_runtime_join(ends[i],
                                     COVEY_OPTIONS(covey_join_options, .secret_file = file), NULL));
    }
    covey_ctx *receiver = covey_runtime_root(ends[0]), *sender = covey_runtime_root(ends[1]);
    covey_ref to = covey_self(receiver);
    covey_future *lost = covey_monitor(receiver, covey_self(sender));
    job_state *job;
    net_peer *link;
    assert_ok(job_of(ends[1], &job));
    assert_ok(net_peer_get(job->net, &to, &link));
    net_peer_send(link, &(frame){.header.kind = 200}, ORDER_NONE, false);
    net_peer_release(link);
    assert_fails(covey_finish(lost), COVEY_PEER_LOST, "corrupt frame");
    covey_runtime_destroy(ends[1]);
    covey_runtime_destroy(ends[0]);
}

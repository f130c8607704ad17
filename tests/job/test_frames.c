/* Frames that are put on a link by hand. */
#include "actors/shape/local_job.h"
#include "net/peer.h"
#include "tests/job/rig.h"

static covey_runtime *ends[2];
static covey_ctx *receiver, *sender;
static local_job *job; /* the sender's */

static void ends_start(void)
{
    const char *file = test_secret_file("a secret of some length\n");
    for (size_t i = 0; i < 2; i++) {
        assert_ok(covey_runtime_create(NULL, &ends[i]));
        assert_ok(covey_runtime_join(ends[i],
                                     COVEY_OPTIONS(covey_join_options, .secret_file = file), NULL));
    }
    receiver = covey_runtime_root(ends[0]);
    sender = covey_runtime_root(ends[1]);
    assert_ok(job_of(ends[1], &job));
}

static void ends_finish(void)
{
    covey_runtime_destroy(ends[1]);
    covey_runtime_destroy(ends[0]);
}

TestSuite(frames, .init = ends_start, .fini = ends_finish);

static void send_unknown_kind(const covey_ref *to)
{
    net_peer *link;
    assert_ok(net_peer_get(job->net, to, &link));
    net_peer_send(link, &(frame){.header.kind = 200}, ORDER_NONE, false);
    net_peer_release(link);
}

Test(frames, of_an_unknown_kind_end_the_link)
{
    covey_ref to = covey_self(receiver);
    covey_future *lost = covey_monitor(receiver, covey_self(sender));
    send_unknown_kind(&to);
    assert_fails(covey_finish(lost), COVEY_PEER_LOST, "corrupt frame");
}

static bool covers_all(const void *scope, uint64_t process, uint32_t *index)
{
    (void)scope;
    (void)process;
    *index = 0;
    return true;
}

static bool has_all(uint64_t id, uint32_t count, uint64_t process)
{
    (void)id, (void)count, (void)process;
    return true;
}

typedef struct {
    covey_ref port;
    covey_future *call;
} overtaking;

/* On the loop, so the link cannot come up before the barrier is down again. */
static void send_behind_a_barrier(void *arg)
{
    overtaking *test = arg;
    net_barrier barrier = {.find = covers_all, .scope = test};
    assert_ok(barrier_group_get(job->net, has_all, 1, 1, &barrier.group));
    barrier_raise(&barrier);
    test->call = covey_call(sender, test->port, NUMBER(1), PATIENCE);
    send_unknown_kind(&test->port);
    barrier_lower(&barrier);
    barrier_group_release(barrier.group);
}

/* A cast's fence relies on this. Here the frame that passes ends the link, so no mail arrives. */
Test(frames, that_are_unordered_pass_those_behind_a_barrier_even_before_the_link_is_up)
{
    covey_port *port;
    assert_ok(covey_port_open(receiver, NULL, &port));
    overtaking test = {.port = covey_port_ref(port)};
    loop_call(job->loop, send_behind_a_barrier, &test);
    cr_assert_eq(covey_finish(test.call), COVEY_PEER_LOST);
    cr_assert_eq(covey_finish(covey_port_next(port, COVEY_MILLISECONDS(1))), COVEY_DEADLINE);
    covey_port_close(port);
}

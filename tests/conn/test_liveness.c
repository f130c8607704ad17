#include "base/clock.h"
#include "conn/liveness.h"
#include "tests/support/support.h"

#include <covey/covey.h>
#include <covey/transport.h>
#include <stdlib.h>
#include <unistd.h>

/* ---- Watches on socket pairs ---- */

#define LEASE COVEY_MILLISECONDS(100)

typedef struct {
    liveness_watch watch;
    uint64_t process;
    bool talks;
    conn_stream *stream;
    int far_end;
    _Atomic int64_t given_up;
} subject;

static event_loop *loop;

static bool on_beat(liveness_watch *watch)
{
    (void)watch;
    return true;
}

static void on_silent(liveness_watch *watch)
{
    CONTAINER_OF(watch, subject, watch)->given_up = clock_now();
}

/* A byte that is never read counts as heard at every beat. */
static void subject_start(void *arg)
{
    static const liveness_events events = {.beat = on_beat, .silent = on_silent};
    subject *self = arg;
    int ends[2];
    assert_true(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    assert_ok(conn_stream_create(ends[0], &self->stream));
    self->far_end = ends[1];
    assert_true(!self->talks || write(self->far_end, "", 1) == 1);
    liveness_start(&self->watch,
                   &(liveness_options){.loop = loop,
                                       .events = &events,
                                       .stream = self->stream,
                                       .identity = &(Wire__Identity){.process = self->process},
                                       .lease = LEASE,
                                       .same_host = true});
}

Test(liveness, one_connection_vouches_for_another_to_the_same_process_for_a_while)
{
    subject subjects[] = {{.process = 1, .talks = true}, {.process = 1}, {.process = 257}};
    assert_ok(loop_create("test", &loop));
    int64_t began = clock_now();
    for (size_t i = 0; i < 3; i++)
        loop_call(loop, subject_start, &subjects[i]);
    assert_eventually(subjects[1].given_up && subjects[2].given_up);
    loop_stop(loop);
    cr_assert_not(subjects[0].given_up);
    cr_assert_geq(subjects[1].given_up - began, STREAM_LEASES * LEASE);
    cr_assert_geq(subjects[2].given_up - began, LEASE);
    for (size_t i = 0; i < 3; i++) {
        liveness_stop(&subjects[i].watch);
        conn_stream_close(subjects[i].stream);
        close(subjects[i].far_end);
    }
    loop_release(loop);
}

/* ---- An actor link and a transport's connection to one process ---- */

typedef struct {
    covey_runtime *runtime;
    covey_transport *transport;
} member;

typedef struct {
    covey_ref root;
    covey_handle handle;
} member_names;

static member member_start(const char *secret_file, const char *link_lease,
                           const char *transport_lease)
{
    member self;
    setenv("COVEY_LEASE", link_lease, 1);
    assert_ok(covey_runtime_create(NULL, &self.runtime));
    assert_ok(covey_runtime_join(
        self.runtime, COVEY_OPTIONS(covey_join_options, .secret_file = secret_file), NULL));
    setenv("COVEY_LEASE", transport_lease, 1);
    assert_ok(covey_transport_of(covey_runtime_root(self.runtime), &self.transport));
    return self;
}

static void far_main(test_child *parent, void *secret_file)
{
    member self = member_start(secret_file, "24h", "24h");
    covey_buffer *buffer;
    assert_ok(covey_buffer_alloc(self.transport, 8, NULL, &buffer));
    member_names names = {covey_self(covey_runtime_root(self.runtime)),
                          *covey_buffer_handle(buffer)};
    child_send(parent, &names, sizeof names);
    pause();
}

/* The connection with a lease of a day can only have had its verdict from the other. */
static void verdict_check(const char *link_lease, const char *transport_lease)
{
    const char *file = test_secret_file("a secret of some length\n");
    test_child far = child_start(far_main, file, strlen(file) + 1);
    member_names names;
    child_receive(&far, &names, sizeof names);
    member self = member_start(file, link_lease, transport_lease);
    covey_ctx *root = covey_runtime_root(self.runtime);
    covey_future *by_link = covey_monitor(root, names.root);
    Covey__Values question = COVEY__VALUES__INIT;
    covey_ref nobody = names.root;
    nobody.actor = 12345; /* the refusal shows that the link is up */
    assert_status(covey_finish(covey_call(root, nobody, &question.base, COVEY_FOREVER)),
                  COVEY_NOT_DELIVERED);
    assert_ok(covey_finish(covey_fetch_add(self.transport, &names.handle, 0, 1, NULL)));
    covey_future *by_transport = covey_transport_monitor(self.transport, names.handle.owner);

    process_stop(far.pid);
    assert_fails(covey_finish(by_link), COVEY_PEER_LOST, "it was silent");
    assert_fails(covey_finish(by_transport), COVEY_PEER_LOST, "it was silent");
    child_kill(&far);
    covey_runtime_destroy(self.runtime);
}

Test(liveness, the_actor_links_verdict_on_a_stopped_process_is_the_transports_too)
{
    verdict_check("2s", "24h");
}

Test(liveness, the_transports_verdict_on_a_stopped_process_is_the_actor_links_too)
{
    verdict_check("24h", "2s");
}

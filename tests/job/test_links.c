/* Which way a link goes, and what holds on each. */
#include "actors/job/job.h"
#include "base/limits.h"
#include "conn/local_socket.h"
#include "net/greeting.h"
#include "tests/job/rig.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static const shared_secret secret = {{1}};

static void links_set(const char *choice)
{
    assert_true(setenv("COVEY_LINKS", choice, 1) == 0);
}

/* ---- Two agents in this process ---- */

static covey_runtime *agent_start(const char *links, const char *host)
{
    covey_runtime *made;
    agent_options options = {.secret = secret};
    links_set(links);
    assert_ok(address_parse(host, 0, &options.bind));
    options.advertise = options.bind;
    assert_ok(covey_runtime_create(NULL, &made));
    assert_ok(job_join_as_agent(made, &options));
    return made;
}

static link_kind kind_between(covey_runtime *from, covey_runtime *to)
{
    covey_port *port;
    assert_ok(covey_port_open(covey_runtime_root(to), NULL, &port));
    assert_ok(covey_send(covey_runtime_root(from), covey_port_ref(port), NUMBER(7)));
    cr_assert_eq(number_of(covey_port_next(port, PATIENCE)), 7);
    covey_port_close(port);
    link_kind kind = rig_link_kind(from, to->self);
    covey_runtime_destroy(from);
    covey_runtime_destroy(to);
    return kind;
}

Test(links, are_local_only_if_both_ends_allow_it)
{
    const char *here = "127.0.0.1";
    cr_assert_eq(kind_between(agent_start("auto", here), agent_start("auto", here)), LINK_UNIX);
    cr_assert_eq(kind_between(agent_start("tcp", here), agent_start("auto", here)), LINK_TCP);
    cr_assert_eq(kind_between(agent_start("auto", here), agent_start("tcp", here)), LINK_TCP);
    cr_assert_eq(kind_between(agent_start("TCP", here), agent_start("auto", here)), LINK_TCP);
    cr_assert_eq(kind_between(agent_start("auto", here), agent_start("auto", "127.0.0.2")),
                 LINK_TCP);
}

static void name_take_as_nobody(test_child *parent, void *process)
{
    int fd;
    dial_target name = dial_target_local(LOCAL_SOCKET_KIND, *(uint64_t *)process);
    assert_true(seteuid(65534) == 0);
    assert_ok(local_socket_listen(&name, &fd));
    assert_true(seteuid(0) == 0);
    child_meet(parent);
    child_meet(parent);
    char byte;
    int dialer = accept(fd, NULL, NULL);
    assert_true(dialer >= 0 && read(dialer, &byte, 1) == 0);
    close(dialer);
    close(fd);
}

Test(links, say_nothing_to_another_user_who_has_taken_the_local_name)
{
    if (geteuid() != 0)
        cr_skip_test("only root can be another user");
    covey_runtime *to = agent_start("tcp", "127.0.0.1");
    test_child other = child_start(name_take_as_nobody, &to->self.process, sizeof(uint64_t));
    child_meet(&other);
    cr_assert_eq(kind_between(agent_start("auto", "127.0.0.1"), to), LINK_TCP);
    child_meet(&other);
    child_finish(&other);
}

/* ---- Procs, on each kind of link ---- */

static covey_mesh *mesh_start(link_kind kind, const char *shape)
{
    links_set(kind == LINK_TCP ? "tcp" : "auto");
    assert_true(unsetenv("TEST_RINGS") == 0);
    rig_start();
    covey_mesh *mesh = rig_mesh(shape, NULL);
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    if (kind == LINK_RING)
        rig_link_warm(covey_mesh_ref(mesh, 0));
    cr_assert_eq(rig_link_kind(runtime, covey_mesh_ref(mesh, 0)), kind);
    return mesh;
}

static bool has_loaded(const covey_mesh *mesh, const char *library)
{
    const char *maps = test_format("/proc/%d/maps", pid_of(mesh, 0));
    return program_wait(program_start(ARGS("grep", "-qF", library, maps))) == 0;
}

Test(links, to_its_agent_make_a_proc_load_no_library)
{
    covey_mesh *mesh = mesh_start(LINK_UNIX, "procs=1");
    cr_assert(!has_loaded(mesh, "libcrypto") && !has_loaded(mesh, "libibverbs"));
    rig_finish();
}

Test(links, by_tcp_prove_the_secret_even_to_the_agent)
{
    cr_assert(has_loaded(mesh_start(LINK_TCP, "procs=1"), "libcrypto"));
    rig_finish();
}

Test(links, that_are_quiet_map_nothing_and_a_busy_one_moves_to_memory)
{
    covey_mesh *mesh = mesh_start(LINK_UNIX, "procs=3");
    covey_ref busy = covey_mesh_ref(mesh, 1);
    cr_assert_eq(count_mappings("covey-ring"), 0);
    while (rig_link_kind(runtime, busy) != LINK_RING)
        assert_ok(covey_finish(CALL(busy, NUMBER(1))));
    cr_assert_eq(count_mappings("covey-ring"), 1);
    cr_assert_eq(rig_link_kind(runtime, covey_mesh_ref(mesh, 0)), LINK_UNIX);
    rig_finish();
    cr_assert_eq(count_mappings("covey-ring"), 0);
}

/* The sender is held up by the link, the window and the mailbox in turn, and loses nothing. */
static void flood_check(link_kind kind)
{
    covey_mesh *mesh = mesh_start(kind, NULL);
    covey_ref to = covey_mesh_ref(mesh, 0);
    static uint8_t padding[300 << 10];
    test_random random = random_start();
    Numbered message = NUMBERED__INIT;
    message.padding.data = padding;
    pid_t pid = pid_of(mesh, 0);
    process_stop(pid);
    size_t refusals = 0;
    for (message.sequence = 1; message.sequence <= 1500;) {
        message.padding.len = random_below(&random, sizeof padding >> random_below(&random, 12));
        covey_status status = covey_send(root, to, &message.base);
        message.sequence += status == COVEY_OK;
        if (status == COVEY_OK)
            continue;
        assert_status(status, COVEY_FULL);
        if (!refusals++)
            process_resume(pid);
        assert_ok(covey_finish(covey_room(root, to)));
    }
    cr_assert_gt(refusals, 0);
    COVEY_AUTO covey_future *tally;
    while (covey_wait(tally = CALL(to, ORDER(.verb = VERB__TALLY))) == COVEY_FULL) {
        covey_future_release(tally);
        assert_ok(covey_finish(covey_room(root, to)));
    }
    cr_assert_eq(value_of(covey_future_retain(tally), 0), 1500);
    cr_assert_eq(value_of(covey_future_retain(tally), 2 * PROBE_SENDERS), 0, "out of order");
    rig_finish();
}

Test(links, keep_order_and_their_bounds_on_tcp)
{
    flood_check(LINK_TCP);
}

Test(links, keep_order_and_their_bounds_as_they_move_to_memory)
{
    flood_check(LINK_UNIX);
}

Test(links, keep_order_and_their_bounds_in_memory)
{
    flood_check(LINK_RING);
}

/* The lease is an hour, so only the socket can have told. */
Test(links, in_memory_deliver_a_procs_last_words_and_then_tell_of_its_death_at_once)
{
    setenv("COVEY_LEASE", "1h", 1);
    covey_mesh *mesh = mesh_start(LINK_RING, NULL);
    covey_ref to = covey_mesh_ref(mesh, 0);
    covey_future *answered = CALL(to, NUMBER(5));
    covey_future *fatal = CALL(to, ORDER(.verb = VERB__CRASH, .value = SIGKILL));
    assert_ok(covey_finish(answered));
    assert_status(covey_finish(fatal), COVEY_PEER_LOST);
    cr_assert_eq(rig_failure()->signal, SIGKILL);
    cr_assert_eq(count_mappings("covey-ring"), 0);
    rig_finish();
}

Test(links, in_memory_live_by_heartbeats_and_end_with_silence)
{
    setenv("COVEY_LEASE", "2s", 1);
    covey_mesh *mesh = mesh_start(LINK_RING, NULL);
    assert_ok(covey_finish(covey_timer(root, NULL, COVEY_SECONDS(3), 0)));
    process_stop(pid_of(mesh, 0));
    assert_contains(rig_failure()->cause, "silent");
    rig_finish();
}

/* ---- Many dials at once ---- */

#define CROWD 40 /* more than a process dials at once */

static covey_future *relay_to(const covey_mesh *from, covey_ref to)
{
    Covey__Ref message;
    return CALL_ALL(from, ORDER(.verb = VERB__RELAY, .value = 1, .to = ref_message(to, &message)));
}

static void calls_finish(covey_future **calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        assert_ok(covey_finish(calls[i]));
}

static void all_to_all_check(link_kind kind)
{
    covey_mesh *mesh = mesh_start(kind, test_format("procs=%d", CROWD));
    covey_future *calls[CROWD];
    for (size_t rank = 0; rank < CROWD; rank++)
        calls[rank] = relay_to(mesh, covey_mesh_ref(mesh, rank));
    calls_finish(calls, CROWD);
    rig_finish();
}

Test(links, all_come_up_when_every_proc_dials_every_other)
{
    all_to_all_check(LINK_UNIX);
}

Test(links, all_come_up_when_every_proc_asks_the_agent_for_every_other)
{
    all_to_all_check(LINK_TCP);
}

Test(links, to_a_healthy_proc_do_not_wait_for_dials_to_stopped_ones)
{
    setenv("COVEY_LEASE", "1h", 1);
    covey_mesh *mesh = mesh_start(LINK_UNIX, test_format("procs=%d", CROWD));
    covey_mesh *first = slice_of(mesh, "procs=0");
    covey_future *calls[CROWD - 2];
    pid_t pids[CROWD - 2];
    for (size_t i = 0; i < CROWD - 2; i++) {
        process_stop(pids[i] = pid_of(mesh, i + 2));
        calls[i] = relay_to(first, covey_mesh_ref(mesh, i + 2));
    }
    assert_ok(covey_finish(relay_to(first, covey_mesh_ref(mesh, 1))));
    for (size_t i = 0; i < CROWD - 2; i++)
        process_resume(pids[i]);
    calls_finish(calls, CROWD - 2);
    covey_mesh_release(first);
    rig_finish();
}

typedef struct {
    covey_runtime **dialers;
    covey_ref to;
} crowd_arrival;

static void do_nothing(void *arg)
{
    (void)arg;
}

/* On the listener's loop, which so finds them all in its backlog. */
static void crowd_dial(void *arg)
{
    const crowd_arrival *arrival = arg;
    for (size_t i = 0; i < CROWD; i++) {
        assert_ok(covey_send(covey_runtime_root(arrival->dialers[i]), arrival->to, NUMBER(7)));
        loop_call(arrival->dialers[i]->loop, do_nothing, NULL);
    }
}

/* With few descriptors, the listener keeps few connections that have yet to prove the secret. */
Test(links, come_up_when_more_dial_at_once_than_a_port_admits)
{
    struct rlimit files;
    assert_true(getrlimit(RLIMIT_NOFILE, &files) == 0);
    assert_true(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, files.rlim_max}) == 0);
    covey_runtime *crowded = agent_start("tcp", "127.0.0.1"), *dialers[CROWD];
    raise_descriptor_limit();
    covey_port *port;
    assert_ok(covey_port_open(covey_runtime_root(crowded), NULL, &port));
    for (size_t i = 0; i < CROWD; i++)
        dialers[i] = agent_start("tcp", "127.0.0.1");
    crowd_arrival arrival = {dialers, covey_port_ref(port)};
    loop_call(crowded->loop, crowd_dial, &arrival);
    for (size_t i = 0; i < CROWD; i++)
        cr_assert_eq(number_of(covey_port_next(port, PATIENCE)), 7);
    covey_port_close(port);
    for (size_t i = 0; i < CROWD; i++)
        covey_runtime_destroy(dialers[i]);
    covey_runtime_destroy(crowded);
}

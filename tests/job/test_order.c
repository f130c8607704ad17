/* The order of sends and casts, under full mailboxes and after lost links. */
#include "actors/mesh/mesh.h"
#include "actors/shape/local_job.h"
#include "tests/job/rig.h"

#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void assert_tally(const covey_future *tallies, size_t rank, size_t sender,
                         const int64_t *expected)
{
    const int64_t *tally =
        COVEY_REPLY((covey_future *)tallies, rank, Covey__Values, covey__values)->integers;
    cr_assert_eq(tally[2 * PROBE_SENDERS], 0, "rank %zu saw messages out of order", rank);
    cr_assert_eq(tally[2 * sender], expected[0], "rank %zu had %ld of sender %zu's %ld", rank,
                 (long)tally[2 * sender], sender, (long)expected[0]);
    cr_assert_eq(tally[2 * sender + 1], expected[1]);
}

/* The controller and three of the mesh's own procs send at once. */
static void storm_check(void)
{
    covey_procs *procs = rig_procs("gpus=3"), *first_host = slice_of(procs, "hosts=0");
    covey_mesh *mesh, *senders;
    assert_ok(covey_mesh_spawn(procs, &probe,
                               COVEY_OPTIONS(covey_mesh_options, .mailbox_bytes = 16384), &mesh));
    assert_ok(covey_mesh_spawn(first_host, &stormer, NULL, &senders));
    test_random random = random_start();
    Covey__Mesh message;
    assert_ok(covey_mesh_to_message(mesh, &message));
    Storm storm = STORM__INIT;
    storm.seed = random_next(&random);
    storm.count = 500;
    storm.sender = 1;
    storm.mesh = &message;
    COVEY_AUTO covey_future *storms = covey_mesh_call(root, senders, &storm.base, 4 * PATIENCE);
    int64_t expected[256] = {0};
    storm.sender = 0;
    assert_ok(storm_run(root, mesh, &storm, expected));
    assert_ok(covey_wait(storms));

    assert_ok(covey_finish(covey_mesh_room(root, mesh)));
    COVEY_AUTO covey_future *tallies = CALL_ALL(mesh, ORDER(.verb = VERB__TALLY));
    assert_ok(covey_wait(tallies));
    for (size_t rank = 0; rank < covey_mesh_size(mesh); rank++) {
        assert_tally(tallies, rank, 0, expected + 2 * rank);
        for (size_t i = 0; i < 3; i++)
            assert_tally(tallies, rank, 1 + i,
                         COVEY_REPLY(storms, i, Covey__Values, covey__values)->integers + 2 * rank);
    }
    covey_mesh_release(first_host);
}

Test(order, holds_for_sends_and_casts_with_full_mailboxes_on_one_host)
{
    rig_start();
    storm_check();
    rig_finish();
}

Test(order, holds_for_sends_and_casts_with_full_mailboxes_through_relays)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    setenv("COVEY_WINDOW_BYTES", "1MiB", 1);
    test_child agents[4];
    rig_start_hosts(agents, 4);
    storm_check();
    agents_finish(agents, 4);
}

/* The last host's second proc starts only when the gate opens. */
static void laggard_check(size_t hosts)
{
    const char *gate = gate_create();
    const char *script =
        "[ $RANK = $((WORLD_SIZE - 1)) ] && until [ -e \"$1\" ]; do sleep 0.02; done;"
        "exec \"$0\"";
    covey_procs *procs;
    covey_mesh *mesh;
    assert_ok(covey_procs_spawn(
        covey_hosts(root), "gpus=2",
        COVEY_OPTIONS(covey_procs_options, .command = ARGS("sh", "-c", script, PROC_PROGRAM, gate)),
        &procs));
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    size_t late = 2 * hosts - 1;
    Numbered message = NUMBERED__INIT;
    for (int round = 0; round < 20; round++) {
        message.sequence++;
        for (size_t rank = 0; rank <= late; rank++)
            assert_ok(covey_send(root, covey_mesh_ref(mesh, rank), &message.base));
        message.sequence++;
        assert_ok(covey_mesh_send(root, mesh, &message.base));
    }
    COVEY_AUTO covey_future *tallies = CALL_ALL(mesh, ORDER(.verb = VERB__TALLY));
    for (size_t rank = 0; rank < late; rank++) {
        assert_ok(covey_finish(covey_mesh_next(tallies)));
        cr_assert_eq(value_of(CALL_ONE(mesh, rank, ORDER(.verb = VERB__TALLY)), 0), 40);
        cr_assert_eq(number_of(CALL(covey_mesh_ref(mesh, rank), NUMBER(1))), 2);
    }
    assert_status(covey_future_result(tallies, late), COVEY_PENDING);
    gate_open(gate);
    assert_ok(covey_wait(tallies));
    for (size_t rank = 0; rank <= late; rank++) {
        const int64_t *tally = COVEY_REPLY(tallies, rank, Covey__Values, covey__values)->integers;
        cr_assert(tally[0] == 40 && tally[2 * PROBE_SENDERS] == 0, "rank %zu", rank);
    }
}

Test(order, keeps_no_rank_waiting_for_one_with_direct_mail_on_one_host)
{
    rig_start();
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
    laggard_check(1);
    rig_finish();
}

Test(order, keeps_no_rank_waiting_for_one_with_direct_mail_through_relays)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[4];
    rig_start_hosts(agents, 4);
    laggard_check(4);
    agents_finish(agents, 4);
}

Test(order, holds_when_direct_mail_that_was_given_up_arrives_after_all)
{
    test_child agents[1];
    rig_start_hosts_with_leases(agents, 1, "10m", "2s");
    covey_mesh *mesh = rig_mesh("gpus=2", NULL), *first = slice_of(mesh, "gpus=0");
    pid_t stopped = pid_of(mesh, 0);
    COVEY_AUTO covey_future *lost = covey_monitor(root, covey_mesh_ref(mesh, 0));
    assert_ok(covey_finish(CALL(covey_mesh_ref(mesh, 0), NUMBER(1))));
    process_stop(stopped);

    /* Another's cast is first, so that the agent's link is the first that it reads. */
    Covey__Mesh whole;
    assert_ok(covey_mesh_to_message(mesh, &whole));
    covey_future *others = CALL_ONE(mesh, 1, ORDER(.verb = VERB__CALL_MESH, .mesh = &whole));
    for (int i = 0; i < 20; i++)
        assert_ok(covey_finish(CALL_ONE(mesh, 1, NUMBER(1))));
    Numbered message = NUMBERED__INIT;
    message.sequence = 1;
    assert_ok(covey_send(root, covey_mesh_ref(mesh, 0), &message.base));
    assert_status(covey_wait(lost), COVEY_PEER_LOST);
    message.sequence = 2;
    assert_ok(covey_mesh_send(root, first, &message.base));
    assert_ok(covey_finish(CALL_ONE(mesh, 1, NUMBER(1))));
    process_resume(stopped);
    assert_ok(covey_finish(others));
    cr_assert_eq(value_of(CALL_ALL(first, ORDER(.verb = VERB__TALLY)), 2 * PROBE_SENDERS), 0);
    covey_mesh_release(first);
    agents_finish(agents, 1);
}

/* A connection through this thread, which carries bytes only while it is told to. */
typedef struct {
    int sender, receiver;
} proxy;

/* False at the end of the input. */
static bool proxy_copy(int from, int to)
{
    char bytes[4096];
    ssize_t count = read(from, bytes, sizeof bytes);
    if (count > 0)
        (void)send(to, bytes, (size_t)count, MSG_NOSIGNAL);
    return count > 0;
}

/* Makes this process's link to `target` anew, through a proxy. */
static proxy proxy_insert(covey_ref target)
{
    assert_ok(covey_finish(CALL(target, NUMBER(1))));
    net_address real = rig_link_cut(runtime, target);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *name = (struct sockaddr *)&address;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    cr_assert(bind(listener, name, sizeof address) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, name, &(socklen_t){sizeof address}) == 0);
    target.port = ntohs(address.sin_port);
    COVEY_AUTO covey_future *linked = CALL(target, NUMBER(1));
    proxy made = {accept(listener, NULL, NULL), socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
    close(listener);
    address.sin_port = htons(real.port);
    cr_assert_eq(connect(made.receiver, name, sizeof address), 0);
    while (covey_wait_for(linked, 0) == COVEY_PENDING) {
        struct pollfd ends[] = {{made.sender, POLLIN, 0}, {made.receiver, POLLIN, 0}};
        (void)poll(ends, 2, 1);
        for (int i = 0; i < 2; i++)
            cr_assert(!ends[i].revents || proxy_copy(ends[i].fd, ends[!i].fd));
    }
    assert_ok(covey_wait(linked));
    return made;
}

/* Passes on what the sender wrote before it closed, and waits until the receiver has closed too. */
static void proxy_finish(proxy ends)
{
    while (proxy_copy(ends.sender, ends.receiver)) {
    }
    (void)shutdown(ends.receiver, SHUT_WR);
    while (proxy_copy(ends.receiver, ends.sender)) {
    }
    close(ends.sender);
    close(ends.receiver);
}

static void late_message_check(bool cast_waits)
{
    setenv("COVEY_LINKS", "tcp", 1); /* or the link would go past the proxy */
    unsetenv("TEST_RINGS");
    setenv("COVEY_LEASE", "10m", 1);
    test_child agents[1];
    rig_start_hosts(agents, 1);
    covey_mesh *mesh = rig_mesh("gpus=2", NULL);
    covey_ref cut_off = covey_mesh_ref(mesh, 0), other = covey_mesh_ref(mesh, 1);
    assert_ok(covey_finish(CALL(other, NUMBER(1))));
    COVEY_AUTO covey_future *other_lost = covey_monitor(root, other);
    proxy slow = proxy_insert(cut_off);

    Numbered message = NUMBERED__INIT;
    message.sequence = 1;
    assert_ok(covey_send(root, cut_off, &message.base));
    assert_ok(covey_send(root, other, &message.base));
    cr_assert_eq(poll(&(struct pollfd){slow.sender, POLLIN, 0}, 1, -1), 1);
    if (!cast_waits)
        rig_link_cut(runtime, cut_off);
    message.sequence = 2;
    assert_ok(covey_mesh_send(root, mesh, &message.base));
    if (cast_waits)
        rig_link_cut(runtime, cut_off);
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    proxy_finish(slow);

    message.sequence = 3;
    assert_ok(covey_send(root, cut_off, &message.base));
    assert_ok(covey_send(root, other, &message.base));
    COVEY_AUTO covey_future *tallies = CALL_ALL(mesh, ORDER(.verb = VERB__TALLY));
    assert_ok(covey_wait(tallies));
    for (size_t rank = 0; rank < 2; rank++) {
        const int64_t *tally = COVEY_REPLY(tallies, rank, Covey__Values, covey__values)->integers;
        cr_assert_eq(tally[2 * PROBE_SENDERS], 0, "rank %zu saw messages out of order", rank);
        cr_assert_eq(tally[0], rank ? 3 : 2);
    }
    assert_status(covey_wait_for(other_lost, 0), COVEY_PENDING);
    agents_finish(agents, 1);
}

Test(order, a_message_that_the_network_held_on_a_lost_link_does_not_follow_a_later_cast)
{
    late_message_check(false);
}

Test(order, nor_does_it_follow_a_cast_that_was_waiting_for_it_when_the_link_was_lost)
{
    late_message_check(true);
}

static void casts_give_up(bool respawned)
{
    setenv("COVEY_LEASE", "10m", 1);
    test_child agents[2];
    rig_start_hosts(agents, 2);
    covey_mesh *mesh = rig_mesh("gpus=3", NULL), *far = slice_of(mesh, "hosts=1:");
    covey_mesh *first_host = slice_of(covey_hosts(root), "hosts=0"), *sender;
    covey_procs *impatient;
    assert_ok(covey_procs_spawn(first_host, NULL,
                                COVEY_OPTIONS(covey_procs_options, .command = ARGS(PROC_PROGRAM),
                                              .env = ARGS("COVEY_LEASE=2s")),
                                &impatient));
    assert_ok(covey_mesh_spawn(impatient, &stormer, NULL, &sender));
    Covey__Mesh message;
    assert_ok(covey_mesh_to_message(far, &message));
    Storm storm = STORM__INIT;
    storm.count = 100;
    storm.mesh = &message;
    if (respawned) {
        assert_ok(covey_finish(CALL_ALL(far, NUMBER(1))));
        (void)covey_finish(
            CALL(covey_mesh_ref(far, 0), ORDER(.verb = VERB__CRASH, .value = SIGKILL)));
        cr_assert_eq(rig_failure()->signal, SIGKILL);
        assert_ok(covey_mesh_respawn(far, 0));
    }
    covey_ref target = covey_mesh_ref(far, 0);
    Covey__Ref latest;
    covey_ref_to_message(target, &latest);
    storm.first = &latest;
    COVEY_AUTO covey_future *first = CALL_ALL(sender, &storm.base); /* which opens every link */
    assert_ok(covey_wait(first));
    int64_t sent = value_of(covey_future_retain(first), 0);
    assert_eventually(value_of(CALL(target, ORDER(.verb = VERB__TALLY)), 0) == sent);

    process_stop(agents[1].pid);
    storm.sender = 1;
    (void)covey_finish(CALL_ALL(sender, &storm.base));
    assert_eventually(value_of(CALL(target, ORDER(.verb = VERB__TALLY)), 2) > 5);
    process_resume(agents[1].pid);
    assert_ok(covey_finish(CALL_ALL(far, NUMBER(1))));
    cr_assert_eq(value_of(CALL_ALL(far, ORDER(.verb = VERB__TALLY)), 2 * PROBE_SENDERS), 0);
    covey_mesh_release(first_host);
    covey_mesh_release(far);
    agents_finish(agents, 2);
}

Test(order, holds_when_casts_that_were_given_up_arrive_after_all)
{
    casts_give_up(false);
}

Test(order, holds_so_too_at_a_proc_that_is_newer_than_the_senders_handle)
{
    casts_give_up(true);
}

Test(order, a_cast_that_its_sender_handled_does_not_reach_its_replacement_too)
{
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[3];
    rig_start_hosts(agents, 3);
    covey_procs *procs = rig_procs("gpus=1");
    covey_mesh *mesh, *senders;
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    assert_ok(covey_mesh_spawn(procs, &stormer, NULL, &senders));
    covey_mesh *own = slice_of(mesh, "hosts=2:");
    Covey__Mesh message;
    assert_ok(covey_mesh_to_message(own, &message));
    Storm storm = STORM__INIT;
    storm.count = 20;
    storm.mesh = &message;
    assert_ok(covey_finish(CALL(covey_mesh_ref(senders, 2), &storm.base))); /* opens every link */
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));

    /* The relay will read the controller's link first, since that is the first to have bytes. */
    process_stop(agents[0].pid);
    covey_future_release(CALL_ONE(mesh, 0, NUMBER(1)));
    assert_ok(covey_send(root, covey_mesh_ref(senders, 2), &storm.base));
    assert_eventually(value_of(CALL(covey_mesh_ref(mesh, 2), ORDER(.verb = VERB__TALLY)), 4) == 40);
    /* This cast asks whether the direct mail has arrived, so that the spawn need not wait. */
    covey_future_release(CALL_ONE(mesh, 2, NUMBER(1)));
    for (int i = 0; i < 50; i++)
        assert_ok(covey_finish(CALL_ONE(mesh, 1, NUMBER(1))));
    assert_ok(covey_mesh_respawn(procs, 2));
    assert_ok(covey_mesh_respawn(mesh, 2));
    assert_ok(covey_finish(CALL_ONE(mesh, 1, NUMBER(1))));
    process_resume(agents[0].pid);
    assert_ok(covey_finish(CALL_ALL(own, NUMBER(1))));
    cr_assert_eq(value_of(CALL_ALL(own, ORDER(.verb = VERB__TALLY)), 4), 0);
    assert_contains(rig_failure()->cause, "was replaced"); /* the stormer's */
    covey_mesh_release(own);
    agents_finish(agents, 3);
}

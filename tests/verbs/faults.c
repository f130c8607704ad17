/* Transfers between processes, through the public API, while links and peers misbehave. */
#include "tests/verbs/owner.h"

#include <covey/plan.h>
#include <glob.h>
#include <unistd.h>

/* With one queue pair for each pair of NICs, the tests can tell which lanes there are. */
static void faults_start(void)
{
    need_guest();
    setenv("COVEY_VERBS_QUEUE_PAIRS", "1", 1);
}

TestSuite(faults, .init = faults_start, .fini = restore_network);

Test(faults, a_delayed_stripe_holds_back_the_future_and_the_notification)
{
    setenv("COVEY_VERBS_ACK_TIMEOUT", "2s", 1);
    owner_start(RLIM_INFINITY);
    covey_handle target = owner_renew(2 * MIB);
    covey_buffer *source = buffer_new(2 * MIB);
    assert_eventually(write_and_check(source, &target));
    network("tc qdisc replace dev veth0 root netem delay 300ms");
    cr_assert(write_and_check(source, &target));

    uint64_t before = bytes_to_rxe1();
    owner_tell((order){NOTICE, 1});
    pattern_fill(covey_buffer_data(source), 2 * MIB, 1);
    assert_ok(covey_finish(covey_write(
        covey_buffer_view(source), &target, 0,
        COVEY_OPTIONS(covey_transfer_options, .notify = &(covey_notification){.tag = TAG}))));
    cr_assert(owner_answer());
    uint64_t delayed = bytes_to_rxe1() - before;
    cr_assert(delayed > MIB / 4 && delayed < 2 * MIB, "it was not striped");
    owner_finish();
}

Test(faults, a_transfer_outlives_a_link_which_is_used_again_once_it_is_back)
{
    owner_start(RLIM_INFINITY);
    covey_handle target = owner_renew(4 * MIB);
    covey_buffer *source = buffer_new(4 * MIB);
    assert_eventually(write_and_check(source, &target));

    /* Slow enough that the lane's share is surely still under way when the link goes. */
    network("tc qdisc replace dev veth0 root netem rate 400kbit");
    uint64_t before = bytes_to_rxe1();
    covey_future *write = write_pattern(source, &target, 1);
    assert_eventually(bytes_to_rxe1() > before + 16384);
    assert_status(covey_wait_for(write, 0), COVEY_PENDING);
    network("ip link set veth1 down");
    assert_ok(covey_wait(write));
    cr_assert_str_eq(covey_transfer_backend(write, 0), "verbs");
    covey_future_release(write);
    cr_assert(owner_ask((order){CHECK, 1}));

    restore_network();
    assert_eventually(write_and_check(source, &target));
    owner_finish();
}

Test(faults, a_path_that_loses_every_packet_is_not_tried_by_every_transfer)
{
    const unsigned transfers = 24;
    setenv("COVEY_VERBS_ACK_TIMEOUT", "30ms", 1);
    owner_start(RLIM_INFINITY);
    covey_handle target = owner_renew(2 * MIB);
    covey_buffer *source = buffer_new(2 * MIB);
    assert_eventually(write_and_check(source, &target));
    network("tc qdisc replace dev port1 root netem loss 100%");
    unsigned made = rig.queues_made;
    for (unsigned i = 0; i < transfers; i++)
        (void)write_and_check(source, &target);
    cr_assert_gt(rig.lanes_failed, 0);
    cr_assert_leq(rig.queues_made - made, transfers / 2, "%u rebuilds", rig.queues_made - made);
    owner_finish();
}

static covey_buffer *buffer_refused_by(int device, uint64_t bytes)
{
    covey_buffer *buffer = buffer_new(bytes);
    rig.refused[device] = covey_buffer_data(buffer);
    return buffer;
}

static covey_status write_both(covey_buffer *first, covey_buffer *second, covey_buffer *target)
{
    covey_range ranges[] = {{covey_buffer_view(first), covey_buffer_handle(target), 0, NULL, 0},
                            {covey_buffer_view(second), covey_buffer_handle(target), MIB, NULL, 0}};
    covey_plan *plan;
    assert_ok(covey_plan_create(transport, COVEY_WRITE, ranges, 2, &plan));
    covey_future *run = covey_plan_run(plan, NULL);
    covey_plan_destroy(plan);
    return covey_finish(run);
}

Test(faults, a_nic_that_cannot_register_a_buffer_never_carries_it)
{
    transport_start("rxe0,rxe1");
    covey_buffer *anywhere = buffer_new(MIB), *target = buffer_new(2 * MIB);
    covey_buffer *only[] = {buffer_refused_by(1, MIB), buffer_refused_by(0, MIB)};
    const uint8_t *landed = covey_buffer_data(target);
    pattern_fill(covey_buffer_data(only[0]), MIB, 1);
    pattern_fill(covey_buffer_data(only[1]), MIB, 2);
    for (uint64_t i = 0; i < 2; i++) {
        assert_ok(write_both(anywhere, only[i], target));
        cr_assert(pattern_holds(landed + MIB, MIB, 1 + i));
    }
    assert_fails(write_both(only[0], only[1], target), COVEY_UNAVAILABLE, "no lane reaches");
    covey_transport_destroy(transport);
}

Test(faults, a_dead_handle_fails_alone_and_rebuilds_nothing)
{
    owner_start(RLIM_INFINITY);
    covey_buffer *source = buffer_new(65536);
    covey_handle dead = owner_renew(65536);
    (void)write_and_check(source, &dead);
    covey_handle live = owner_renew(65536);
    assert_eventually(rig.queues_made == 2);
    for (uint64_t round = 1; round <= 20; round++) {
        covey_future *good = write_pattern(source, &live, round);
        assert_status(covey_finish(covey_write(covey_buffer_view(source), &dead, 0, NULL)),
                      COVEY_STALE);
        assert_ok(covey_finish(good));
        cr_assert(owner_ask((order){CHECK, round}));
    }
    cr_assert_eq(rig.queues_made, 2);
    owner_finish();
}

Test(faults, requests_that_the_nic_refuses_fail_no_transfer_that_shares_their_lane)
{
    enum {
        REFUSED = 24
    }; /* more than a batch has attempts, or a lane has lives */
    transport_start("rxe0");
    covey_buffer *source = buffer_new(4 * MIB), *good = buffer_new(4 * MIB);
    covey_buffer *bad = buffer_new(4096);
    rig.unwritable = covey_buffer_data(bad);
    covey_view small = {source, 0, 4096, 0};
    assert_ok(covey_finish(write_pattern(source, covey_buffer_handle(good), 1)));
    pattern_fill(covey_buffer_data(source), 4 * MIB, 2);

    covey_future *refused[REFUSED], *sound[REFUSED];
    const uint64_t step = 65536;
    for (uint64_t i = 0; i < REFUSED; i++)
        refused[i] = covey_write(small, covey_buffer_handle(bad), 0, NULL);
    for (uint64_t i = 0; i < REFUSED; i++)
        sound[i] = covey_write((covey_view){source, i * step, step, 0}, covey_buffer_handle(good),
                               i * step, NULL);
    for (size_t i = 0; i < REFUSED; i++) {
        assert_fails(covey_finish(refused[i]), COVEY_STALE, "remote access error");
        assert_ok(covey_finish(sound[i]));
    }
    cr_assert(pattern_holds(covey_buffer_data(good), REFUSED * step, 2));
    cr_assert_eq(*(const uint64_t *)covey_buffer_data(bad), 0);
    covey_transport_destroy(transport);
}

static void check_memlock(void)
{
    covey_handle large = owner_renew(8 * MIB);
    assert_true(covey_finish(write_pattern(buffer_new(8 * MIB), &large, 1)) != COVEY_OK);
    assert_contains(covey_error(), "the memlock limit is 2048 KiB");
    assert_contains(covey_error(), "ulimit -l unlimited");
    covey_handle small = owner_renew(65536);
    (void)write_and_check(buffer_new(65536), &small);
    owner_finish();
}

Test(faults, too_little_memlock_at_the_owner_names_the_remedy)
{
    owner_start(2 * MIB);
    check_memlock();
}

Test(faults, too_little_memlock_at_the_writer_names_the_remedy)
{
    owner_start(RLIM_INFINITY);
    become_nobody(2 * MIB);
    check_memlock();
}

static void leak_round(uint8_t *data, covey_handle *target, uint64_t round)
{
    covey_buffer *source;
    covey_handle dead = *target;
    *target = owner_renew(8192);
    assert_ok(covey_buffer_register(transport, data, 8192, NULL, &source));
    assert_ok(covey_finish(write_pattern(source, target, round)));
    covey_view view = covey_buffer_view(source);
    if (round % 3 == 0)
        assert_status(covey_finish(covey_write(view, &dead, 0, NULL)), COVEY_STALE);
    if (round % 3 == 1)
        assert_status(covey_finish(covey_read(view, target, 1, NULL)), COVEY_OUT_OF_BOUNDS);
    if (round % 50 == 2) {
        covey_future *read = covey_read(view, target, 0, NULL);
        covey_future_cancel(read);
        covey_status status = covey_finish(read);
        assert_true(status == COVEY_OK || status == COVEY_CANCELLED);
    }
    assert_ok(covey_finish(covey_buffer_drop(source, 0)));
}

/* TEST_ROUNDS asks for more than an emulator does in a few seconds. */
Test(faults, rounds_leave_nothing_pinned_open_or_mapped)
{
    const char *asked = getenv("TEST_ROUNDS");
    uint64_t rounds = asked ? strtoull(asked, NULL, 10) : 150;
    uint8_t *data = pages(8192);
    owner_start(RLIM_INFINITY);
    covey_handle target = owner_renew(8192);
    leak_round(data, &target, 0);
    assert_eventually(count_mappings("uverbs") == 2 * 3); /* each lane's three queues */
    uint64_t pinned = pinned_bytes(), pinned_there = owner_ask((order){PINNED, 0});
    size_t descriptors = count_descriptors();
    for (uint64_t round = 1; round <= rounds; round++)
        leak_round(data, &target, round);
    cr_assert(owner_ask((order){CHECK, rounds}));
    /* A cancel may have closed a lane, which comes back by itself. */
    assert_eventually(count_mappings("uverbs") == 2 * 3 && pinned_bytes() == pinned &&
                      owner_ask((order){PINNED, 0}) == pinned_there);
    cr_assert_eq(count_descriptors(), descriptors);
    owner_finish();
}

static uint64_t atomic_finish(covey_future *atomic)
{
    uint64_t previous;
    assert_ok(covey_wait(atomic));
    assert_ok(covey_atomic_result(atomic, &previous));
    covey_future_release(atomic);
    return previous;
}

static void check_atomics(bool owner_stopped)
{
    const uint64_t step = UINT64_C(0x100000001);
    covey_future *adds[63];
    owner_start(RLIM_INFINITY);
    covey_handle target = owner_renew(4096);
    cr_assert_eq(atomic_finish(covey_fetch_add(transport, &target, 8, step, NULL)), 0);
    if (owner_stopped)
        process_stop(owner.pid);
    for (size_t i = 0; i < 63; i++)
        adds[i] = covey_fetch_add(transport, &target, 8, step, NULL);
    uint64_t seen = 1;
    for (size_t i = 0; i < 63; i++)
        seen |= UINT64_C(1) << (atomic_finish(adds[i]) / step % 64);
    cr_assert_eq(seen, UINT64_MAX);
    cr_assert_eq(atomic_finish(covey_compare_swap(transport, &target, 8, 1, 2, NULL)), 64 * step);
    cr_assert_eq(atomic_finish(covey_compare_swap(transport, &target, 8, 64 * step, 3, NULL)),
                 64 * step);
    cr_assert_eq(atomic_finish(covey_fetch_add(transport, &target, 8, 0, NULL)), 3);
    process_resume(owner.pid);
    owner_finish();
}

Test(faults, the_owner_does_the_atomics_that_a_nic_would_not_keep_whole)
{
    check_atomics(false);
}

Test(faults, atomics_by_nic_need_no_help_from_the_owner)
{
    setenv("COVEY_VERBS_ATOMICS", "nic", 1);
    check_atomics(true);
}

/* How often the event thread has gone to sleep; -1 while it is awake. */
static long event_thread_sleeps(void)
{
    glob_t threads;
    long sleeps = -1;
    cr_assert_eq(glob("/proc/self/task/*/status", 0, NULL, &threads), 0);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        const char *status = test_read_file(threads.gl_pathv[i], NULL);
        if (strstr(status, "covey-verbs") && strstr(status, "(sleeping)"))
            sleeps = strtol(strchr(strstr(status, "voluntary_ctxt_switches"), ':') + 1, NULL, 10);
    }
    globfree(&threads);
    return sleeps;
}

static bool event_thread_rests(void)
{
    long before = event_thread_sleeps();
    (void)usleep(500000);
    return before >= 0 && event_thread_sleeps() == before;
}

Test(faults, an_idle_backend_sleeps)
{
    owner_start(RLIM_INFINITY);
    covey_handle target = owner_renew(4096);
    (void)write_and_check(buffer_new(4096), &target);
    assert_eventually(event_thread_rests());
    owner_finish();
}

/* ---- A child that writes, and is stopped with its NIC still at work ---- */

#define STALLED_BYTES (8 * MIB)

static void writer_main(test_child *parent, void *arg)
{
    (void)arg;
    transport_start("rxe0");
    accept_invitation(parent);
    covey_peer self = covey_transport_id(transport);
    covey_handle target;
    child_send(parent, &self, sizeof self);
    child_receive(parent, &target, sizeof target);
    covey_buffer *source = buffer_new(STALLED_BYTES);
    assert_true(covey_finish(write_pattern(source, &target, 1)) != COVEY_OK);
    assert_status(covey_finish(write_pattern(source, &target, 1)), COVEY_STALE);
    child_meet(parent);
    child_receive(parent, &target, sizeof target);
    assert_ok(covey_finish(write_pattern(buffer_new(4096), &target, 3)));
    covey_transport_destroy(transport);
}

static void check_stopped_writer(bool granted)
{
    network("tc qdisc replace dev veth0 root netem delay 100ms rate 4mbit");
    setenv("COVEY_VERBS_ACK_TIMEOUT", "2s", 1);
    test_child writer = child_start(writer_main, "", 1);
    transport_start("rxe1");
    invite(&writer);
    covey_peer peer;
    child_receive(&writer, &peer, sizeof peer);
    covey_buffer *buffer = buffer_new(STALLED_BYTES);
    uint8_t *data = covey_buffer_data(buffer);
    covey_grant *grant = NULL;
    if (granted)
        assert_ok(covey_grant_create(buffer, peer, &(covey_span){0, STALLED_BYTES}, 1, 0, &grant));
    uint64_t before = bytes_to_rxe1();
    child_send(&writer, granted ? covey_grant_handle(grant) : covey_buffer_handle(buffer),
               sizeof(covey_handle));
    assert_eventually(bytes_to_rxe1() > before + 65536);
    process_stop(writer.pid);

    covey_duration patience = COVEY_SECONDS(1);
    assert_ok(covey_finish(granted ? covey_grant_revoke(grant, patience)
                                   : covey_buffer_drop(buffer, patience)));
    pattern_fill(data, STALLED_BYTES, 2);
    before = bytes_to_rxe1();
    assert_eventually(bytes_to_rxe1() > before + 65536); /* its NIC is still sending */
    restore_network();
    process_resume(writer.pid);
    child_meet(&writer);
    cr_assert(pattern_holds(data, STALLED_BYTES, 2));

    covey_buffer *next = granted ? buffer : buffer_new(4096);
    child_send(&writer, covey_buffer_handle(next), sizeof(covey_handle));
    child_finish(&writer);
    cr_assert(pattern_holds(covey_buffer_data(next), 4096, 3));
    covey_transport_destroy(transport);
}

Test(faults, a_drop_cuts_off_a_stopped_writer)
{
    check_stopped_writer(false);
}

Test(faults, a_revoke_cuts_off_a_stopped_writer)
{
    check_stopped_writer(true);
}

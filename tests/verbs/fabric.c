/* Fabrics that carry only some packets, hosts with near and far NICs, and what users are told. */
#include "rdma/backends/verbs/nic.h"
#include "rdma/link/choice.h"
#include "tests/verbs/owner.h"

#include <covey/log.h>
#include <covey/plan.h>
#include <stdio.h>
#include <unistd.h>

static _Atomic unsigned warnings;
static char last_warning[1024];

static void on_log(void *arg, covey_log_level level, const char *message)
{
    (void)arg;
    if (level != COVEY_LOG_WARNING)
        return;
    (void)snprintf(last_warning, sizeof last_warning, "%s", message);
    warnings++;
}

/* A NIC would try for seven minutes, so a transfer that waits for a dead lane fails its test. */
static void fabric_start(void)
{
    need_guest();
    setenv("COVEY_VERBS_ACK_TIMEOUT", "1m", 1);
    setenv("COVEY_TRANSFER_TIMEOUT", "30s", 1);
    covey_log_set(on_log, NULL);
}

TestSuite(fabric, .init = fabric_start, .fini = restore_network);

/* Every packet between these two crosses the switch. */
static const host_setup left = {.devices = "rxe0", .chooses = true};
static const host_setup right = {.devices = "rxe1", .chooses = true};

/* Between these the nearest NICs are a cross pair, and the rails stay inside a device. */
static const host_setup on_node_0 = {.devices = "rxe0,rxe1", .node = 1};
static const host_setup on_node_1 = {.devices = "rxe0,rxe1", .node = 2};

/* Takes over a write of the pattern `seed` to the owner's whole buffer, and checks the bytes. */
static bool went_by(const char *backend, covey_future *write, uint64_t seed)
{
    assert_ok(covey_wait(write));
    bool same = strcmp(covey_transfer_backend(write, 0), backend) == 0;
    covey_future_release(write);
    cr_assert(owner_ask((order){CHECK, seed}));
    return same;
}

static bool writes_by(const char *backend, covey_buffer *source, const covey_handle *target)
{
    static uint64_t seed = 1000;
    seed++;
    return went_by(backend, write_pattern(source, target, seed), seed);
}

static void check_falls_back_with_one_warning(void)
{
    hosts_start(left, right);
    covey_handle target = owner_renew(65536);
    for (int i = 0; i < 3; i++)
        cr_assert(writes_by("tcp", buffer_new(65536), &target));
    cr_assert_eq(warnings, 1);
    assert_contains(last_warning, "by tcp, and not by verbs: ");
    assert_contains(last_warning, "covey doctor");
    owner_finish();
}

Test(fabric, that_drops_every_packet_leaves_tcp)
{
    drop_roce();
    check_falls_back_with_one_warning();
}

Test(fabric, that_drops_only_whole_packets_leaves_tcp)
{
    network("ip link set port1 mtu 1500");
    check_falls_back_with_one_warning();
}

/* A packet's opcode follows its IP and UDP headers. */
#define LONE_WRITES "match u8 0x0a 0xff at 28"
#define MIDDLES_OF_WRITES "match u8 0x07 0xff at 28"

Test(fabric, that_drops_writes_but_not_reads_leaves_tcp)
{
    drop_roce_matching(LONE_WRITES);
    hosts_start(left, right);
    covey_handle target = owner_renew(4096);
    cr_assert(writes_by("tcp", buffer_new(4096), &target));
    owner_finish();
}

Test(fabric, that_carries_probes_but_loses_data_leaves_tcp)
{
    setenv("COVEY_VERBS_ACK_TIMEOUT", "20ms", 1);
    setenv("COVEY_VERBS_QUEUE_PAIRS", "8", 1);
    drop_roce_matching(MIDDLES_OF_WRITES);
    check_falls_back_with_one_warning();
}

Test(fabric, a_required_direct_path_waits_for_a_slow_connect)
{
    setenv("COVEY_DIRECT", "required", 1);
    rig.connects_held = true;
    hosts_start(left, right);
    covey_handle target = owner_renew(4096);
    covey_future *write = write_pattern(buffer_new(4096), &target, 1);
    assert_eventually(rig.calls_held);
    (void)usleep(2 * LANE_PATIENCE / 1000);
    rig.connects_held = false;
    cr_assert(went_by("verbs", write, 1));
    owner_finish();
}

Test(fabric, a_required_direct_path_fails_instead)
{
    setenv("COVEY_VERBS_ACK_TIMEOUT", "20ms", 1);
    setenv("COVEY_DIRECT", "required", 1);
    drop_roce();
    hosts_start(left, right);
    covey_handle target = owner_renew(4096);
    assert_fails(covey_finish(write_pattern(buffer_new(4096), &target, 1)), COVEY_UNAVAILABLE,
                 "verbs: every lane keeps failing");
    assert_contains(covey_error(), "tcp: COVEY_DIRECT is required");
    owner_finish();
}

Test(fabric, that_dies_under_a_small_write_leaves_tcp_until_it_is_back)
{
    setenv("COVEY_VERBS_ACK_TIMEOUT", "50ms", 1);
    hosts_start(left, right);
    covey_handle target = owner_renew(8192);
    covey_buffer *source = buffer_new(16384);
    uint8_t *data = covey_buffer_data(source);
    /* The first range leaves a shortcut, whose plan is not the second range's. */
    pattern_fill(data, 8192, 1);
    assert_eventually(
        went_by("verbs", covey_write((covey_view){source, 0, 8192, 0}, &target, 0, NULL), 1));
    pattern_fill(data + 8192, 8192, 2);
    assert_ok(covey_finish(covey_write((covey_view){source, 8192, 4096, 0}, &target, 0, NULL)));
    drop_roce();
    cr_assert(
        went_by("tcp", covey_write((covey_view){source, 12288, 4096, 0}, &target, 4096, NULL), 2));
    restore_network();
    assert_eventually(
        went_by("verbs", covey_write((covey_view){source, 0, 8192, 0}, &target, 0, NULL), 1));
    cr_assert_eq(warnings, 1);
    owner_finish();
}

Test(fabric, that_dies_under_a_long_write_leaves_tcp)
{
    setenv("COVEY_VERBS_ACK_TIMEOUT", "100ms", 1);
    hosts_start(left, right);
    covey_handle target = owner_renew(4 * MIB);
    covey_buffer *source = buffer_new(4 * MIB);
    assert_eventually(writes_by("verbs", source, &target));
    network("tc qdisc replace dev veth0 root netem rate 2mbit");
    uint64_t before = bytes_to_rxe1();
    covey_future *write = write_pattern(source, &target, 1);
    assert_eventually(bytes_to_rxe1() > before + 16384);
    drop_roce();
    cr_assert(went_by("tcp", write, 1));
    owner_finish();
}

Test(fabric, whose_rails_cannot_cross_stalls_no_transfer)
{
    drop_roce();
    hosts_start(on_node_0, on_node_1);
    for (int i = 0; i < 4; i++) {
        covey_handle target = owner_renew(MIB);
        cr_assert(writes_by("verbs", buffer_new(MIB), &target));
    }
    cr_assert_eq(warnings, 0, "%s", last_warning);
    owner_finish();
}

Test(fabric, memory_takes_the_nics_beside_it_and_is_registered_with_no_other)
{
    hosts_start(on_node_0, on_node_1);
    /* Until the lanes are up, a slow machine may pass for a fabric that drops packets. */
    covey_handle target = owner_renew(MIB);
    covey_buffer *first = buffer_new(MIB);
    assert_eventually(write_and_check(first, &target));
    unsigned far = rig.registrations[1];
    target = owner_renew(MIB);
    uint64_t before = bytes_to_rxe1();
    cr_assert(writes_by("verbs", buffer_new(MIB), &target));
    cr_assert_geq(bytes_to_rxe1() - before, MIB);
    cr_assert_eq(rig.registrations[1], far);
    owner_finish();
}

Test(fabric, a_pair_of_nics_has_the_queue_pairs_that_both_ends_allow)
{
    setenv("COVEY_VERBS_QUEUE_PAIRS", "3", 1);
    hosts_start(left, right);
    setenv("COVEY_VERBS_QUEUE_PAIRS", "8", 1);
    covey_handle target = owner_renew(4096);
    covey_buffer *source = buffer_new(4096);
    assert_eventually(writes_by("verbs", source, &target));
    cr_assert_eq(rig.queues_made, 3);
    owner_finish();
}

Test(fabric, a_connect_that_waits_for_the_network_holds_up_nothing)
{
    rig.connects_held = true;
    hosts_start(left, right);
    covey_handle target = owner_renew(4096);
    covey_buffer *source = buffer_new(4096);
    cr_assert(writes_by("tcp", source, &target));
    assert_ok(covey_finish(covey_buffer_drop(source, 0)));
    target = owner_renew(4096);
    cr_assert_gt(rig.calls_held, 0);
    rig.connects_held = false;
    source = buffer_new(4096);
    assert_eventually(writes_by("verbs", source, &target));
    owner_finish();
}

Test(fabric, a_peer_whose_connect_waits_for_the_network_holds_up_nothing)
{
    hosts_start(left, (host_setup){.devices = "rxe1", .chooses = true, .connects_held = true});
    covey_handle target = owner_renew(4096);
    cr_assert(writes_by("tcp", buffer_new(4096), &target));
    (void)owner_ask((order){RELEASE, 0});
    owner_finish();
}

Test(fabric, a_write_of_no_bytes_opens_no_lane)
{
    hosts_start(on_node_0, on_node_1);
    covey_handle target = owner_renew(4096);
    assert_ok(covey_finish(covey_write((covey_view){buffer_new(4096), 0, 0, 0}, &target, 0, NULL)));
    cr_assert_eq(rig.queues_made, 0);
    owner_finish();
}

Test(fabric, a_write_does_not_wait_behind_the_registration_of_another_buffer)
{
    owner_start(RLIM_INFINITY);
    covey_handle target = owner_renew(65536);
    covey_buffer *slow = buffer_new(65536);
    rig.registration_held = covey_buffer_data(slow);
    covey_future *held = write_pattern(slow, &target, 1);
    assert_eventually(rig.calls_held);
    cr_assert(writes_by("verbs", buffer_new(65536), &target));
    rig.registration_held = NULL;
    cr_assert(went_by("verbs", held, 1));
    owner_finish();
}

Test(fabric, a_shortage_that_passes_does_not_leave_a_plan_on_tcp)
{
    hosts_start(left, right);
    covey_handle target = owner_renew(65536);
    covey_buffer *source = buffer_new(65536);
    pattern_fill(covey_buffer_data(source), 65536, 1);
    covey_plan *plan;
    covey_range whole = {.local = covey_buffer_view(source), .remote = &target};
    assert_ok(covey_plan_create(transport, COVEY_WRITE, &whole, 1, &plan));
    rig.short_of_memory = true;
    cr_assert(went_by("tcp", covey_plan_run(plan, NULL), 1));
    rig.short_of_memory = false;
    assert_eventually(went_by("verbs", covey_plan_run(plan, NULL), 1));
    covey_plan_destroy(plan);
    owner_finish();
}

static void check_does_without_rxe1(void)
{
    hosts_start((host_setup){.devices = "rxe0,rxe1"}, (host_setup){.devices = "rxe0"});
    covey_handle target = owner_renew(65536);
    cr_assert(writes_by("verbs", buffer_new(65536), &target));
    owner_finish();
}

Test(fabric, an_odd_port_costs_the_host_no_other)
{
    rig.rxe1_is_odd = true;
    check_does_without_rxe1();
}

Test(fabric, a_nic_that_is_out_of_keys_costs_the_host_no_other)
{
    rig.rxe1_short_of_keys = true;
    check_does_without_rxe1();
}

static void pod_remove(void)
{
    if (getenv("SOFTROCE_GUEST"))
        network("ip netns delete pod");
}

static bool rxe0_offers_the_pods_address(void)
{
    nic_set nics;
    nic_port port;
    assert_ok(nic_set_open(&nics, NULL, NULL));
    bool offers = false, queried = nic_query(&nics.nics[0], &port) == COVEY_OK;
    for (size_t i = 0; queried && i < port.gids.count; i++)
        offers |= port.gids.entries[i].kind == GID_IPV4 && port.gids.entries[i].gid.raw[15] == 3;
    nic_set_close(&nics);
    return offers;
}

static bool rxe0_has_the_pods_address(void)
{
    bool has = false;
    for (int index = 0; index < 6 && !has; index++) {
        setenv("COVEY_VERBS_GID_INDEX", test_format("%d", index), 1);
        has = rxe0_offers_the_pods_address();
    }
    unsetenv("COVEY_VERBS_GID_INDEX");
    return has;
}

Test(fabric, the_address_of_another_pod_is_not_offered, .fini = pod_remove)
{
    network("ip netns add pod; ip link add pod0 link veth0 netns pod type macvlan;"
            "ip -n pod address add 192.0.2.3/24 dev pod0; ip -n pod link set pod0 up");
    assert_eventually(rxe0_has_the_pods_address());
    cr_assert_not(rxe0_offers_the_pods_address());
}

static covey_handle gpu_owner_start(bool needs_flush, covey_buffer **source)
{
    hosts_start((host_setup){.devices = "rxe0"},
                (host_setup){.devices = "rxe0", .on_gpu = true, .gpu_needs_flush = needs_flush});
    covey_handle target = owner_renew(65536);
    cr_assert_eq(target.device, COVEY_GPU(0));
    cr_assert(writes_by("verbs", *source = buffer_new(65536), &target));
    return target;
}

Test(fabric, a_write_into_a_gpu_ends_while_its_owner_is_stopped)
{
    covey_buffer *source;
    covey_handle target = gpu_owner_start(false, &source);
    process_stop(owner.pid);
    assert_ok(covey_finish(write_pattern(source, &target, 1)));
    process_resume(owner.pid);
    cr_assert(owner_ask((order){CHECK, 1}));
    cr_assert_eq(owner_ask((order){GPU_FLUSHES, 0}), 0);
    owner_finish();
}

Test(fabric, a_gpu_that_needs_it_is_flushed_after_each_write)
{
    covey_buffer *source;
    covey_handle target = gpu_owner_start(true, &source);
    cr_assert(writes_by("verbs", source, &target));
    cr_assert_eq(owner_ask((order){GPU_FLUSHES, 0}), 2);
    owner_finish();
}

/* Which NICs are joined and used, on hosts wired as real clusters are. */
#include "rdma/backends/verbs/pairing.h"
#include "base/settings.h"
#include "rdma/backends/verbs/wire.h"
#include "rdma/engine/transport.h"
#include "tests/support/support.h"

#include <arpa/inet.h>

static void add_port(host_ports *host, uint32_t type, const char *address)
{
    struct ibv_gid_entry table[2] = {{.gid_type = type, .gid_index = 3}, {.gid_type = type}};
    cr_assert_eq(inet_pton(AF_INET6, address, table[0].gid.raw), 1);
    cr_assert_eq(inet_pton(AF_INET6, "fe80::1", table[1].gid.raw), 1);
    bool ethernet = type != IBV_GID_TYPE_IB;
    nic_port *port = &host->ports[host->count++];
    port->gids = gid_shortlist(table, ethernet ? 2 : 1, -1);
    port->needs_grh = ethernet;
    port->lid = ethernet ? 0 : table[0].gid.raw[15];
}

/* Eight RoCE rails, each a subnet of its own. */
static host_ports railed_host(int number, bool reversed)
{
    host_ports host = {.mode = PAIRING_SUBNET};
    for (int i = 0; i < 8; i++)
        add_port(&host, IBV_GID_TYPE_ROCE_V2,
                 test_format("2001:db8:%d::%d", reversed ? 7 - i : i, number));
    return host;
}

static host_ports infiniband_host(int number, int ports)
{
    host_ports host = {.mode = PAIRING_SUBNET};
    for (int i = 0; i < ports; i++)
        add_port(&host, IBV_GID_TYPE_IB, test_format("fe80::%d%d", number, i));
    return host;
}

/* As "ours-theirs ...", after a check that the other end sees the same. */
static const char *lanes(const host_ports *ours, const host_ports *theirs)
{
    pairing plan = pairing_plan(ours, theirs, true), mirror = pairing_plan(theirs, ours, false);
    const char *text = "";
    cr_assert_eq(plan.count, mirror.count);
    for (size_t i = 0; i < plan.count; i++) {
        cr_assert_eq(plan.pairs[i].ours, mirror.pairs[i].theirs);
        cr_assert_eq(plan.pairs[i].theirs, mirror.pairs[i].ours);
        text = test_format("%s%s%d-%d", text, *text ? " " : "", plan.pairs[i].ours,
                           plan.pairs[i].theirs);
    }
    return text;
}

typedef bool fabric_fn(nic_pair pair);

static bool joins_all(nic_pair pair)
{
    (void)pair;
    return true;
}

/* The cheapest of the pairs that the fabric joins, for memory at these distances. */
static const char *cheapest(const pairing *plan, fabric_fn *joins, const uint32_t *ours,
                            const uint32_t *theirs)
{
    const char *text = "";
    uint32_t least = COVEY_LANE_UNUSABLE - 1;
    for (const nic_pair *pair = plan->pairs; pair < plan->pairs + plan->count; pair++) {
        uint32_t cost = joins(*pair) ? pairing_cost(*pair, ours, theirs) : COVEY_LANE_UNUSABLE;
        if (cost > least)
            continue;
        text = cost < least || !*text ? "" : test_format("%s ", text);
        text = test_format("%s%d-%d", text, pair->ours, pair->theirs);
        least = cost;
    }
    return text;
}

Test(pairing, separate_rails_are_joined_by_subnet_whatever_their_order)
{
    host_ports a = railed_host(1, false), b = railed_host(2, true);
    cr_assert_str_eq(lanes(&a, &b), "0-7 1-6 2-5 3-4 4-3 5-2 6-1 7-0");
}

Test(pairing, routed_ports_are_joined_by_position_and_cross_only_if_both_ends_ask)
{
    host_ports a = {.mode = PAIRING_ALL}, b = {.mode = PAIRING_SUBNET};
    for (int i = 0; i < 2; i++) {
        add_port(&a, IBV_GID_TYPE_ROCE_V2, test_format("2001:db8:a:%d::1", i));
        add_port(&b, IBV_GID_TYPE_ROCE_V2, test_format("2001:db8:b:%d::1", i));
    }
    cr_assert_str_eq(lanes(&a, &b), "0-0 1-1");
    b.mode = PAIRING_ALL;
    cr_assert_str_eq(lanes(&a, &b), "0-0 1-1 0-1 1-0");
}

Test(pairing, every_port_of_unequal_hosts_gets_a_rail)
{
    host_ports a = infiniband_host(1, 2), b = infiniband_host(2, 4);
    a.mode = PAIRING_RAILS;
    cr_assert_str_eq(lanes(&a, &b), "0-0 1-1 0-2 1-3");
}

Test(pairing, a_port_with_no_address_or_another_link_layer_is_left_out)
{
    host_ports a = {.mode = PAIRING_ALL}, b = {.mode = PAIRING_ALL};
    add_port(&a, IBV_GID_TYPE_ROCE_V2, "fe80::2");
    add_port(&b, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.2");
    cr_assert_str_eq(lanes(&a, &b), "0-0");
    add_port(&a, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1");
    cr_assert_str_eq(lanes(&a, &b), "1-0");
    host_ports other = infiniband_host(3, 2);
    cr_assert_str_eq(lanes(&a, &other), "");
}

/* ---- Hosts with eight GPUs, a port beside each, and ports for storage after those ---- */

#define GPUS 8

static const uint32_t *distances_of_gpu(int gpu, int ports)
{
    static uint32_t distances[GPUS][NIC_MAX];
    for (int port = 0; port < ports; port++) {
        int node = port < GPUS ? port / 4 : port % 2;
        distances[gpu][port] = port == gpu ? 4 : node == gpu / 4 ? DISTANCE_NODE : 160;
    }
    return distances[gpu];
}

static pairing default_plan(host_ports ours, host_ports theirs)
{
    cr_assert_str_eq(setting_text(SETTING_VERBS_PAIRS), "all");
    ours.mode = theirs.mode = PAIRING_ALL;
    return pairing_plan(&ours, &theirs, true);
}

/* Returns how many pairs of GPUs the fabric lets have near NICs at both ends. All those have them.
 */
static int count_near(const pairing *plan, fabric_fn *joins, int ports)
{
    int near = 0;
    for (uint8_t from = 0; from < GPUS; from++) {
        for (uint8_t to = 0; to < GPUS; to++) {
            const char *used =
                cheapest(plan, joins, distances_of_gpu(from, ports), distances_of_gpu(to, ports));
            bool possible = joins((nic_pair){.ours = from, .theirs = to});
            cr_assert(possible ? strcmp(used, test_format("%d-%d", from, to)) == 0 : *used,
                      "GPU %d to GPU %d takes \"%s\"", from, to, used);
            near += possible;
        }
    }
    return near;
}

static bool joins_within_each_fabric(nic_pair pair)
{
    return (pair.ours < GPUS) == (pair.theirs < GPUS);
}

static bool joins_storage(nic_pair pair)
{
    return pair.ours >= GPUS && pair.theirs >= GPUS;
}

Test(pairing, ports_for_storage_crowd_out_no_pair_of_gpus_and_are_there_to_fall_back_on)
{
    for (int ports = GPUS + 2; ports <= GPUS + 4; ports += 2) {
        pairing plan = default_plan(infiniband_host(1, ports), infiniband_host(2, ports));
        cr_assert_eq(count_near(&plan, joins_within_each_fabric, ports), 64);
        cr_assert_eq(count_near(&plan, joins_storage, ports), 0);
    }
}

static bool joins_rails(nic_pair pair)
{
    return pair.ours == pair.theirs;
}

Test(pairing, rails_that_cannot_cross_leave_the_rail_of_either_gpu)
{
    pairing plan = default_plan(infiniband_host(1, GPUS), infiniband_host(2, GPUS));
    cr_assert_eq(count_near(&plan, joins_rails, GPUS), 8);
    cr_assert_str_eq(
        cheapest(&plan, joins_rails, distances_of_gpu(1, GPUS), distances_of_gpu(6, GPUS)),
        "1-1 6-6");
}

static bool joins_all_but_their_first(nic_pair pair)
{
    return pair.theirs != 0;
}

Test(pairing, a_routed_port_that_is_down_costs_only_its_own_gpu)
{
    host_ports a = {.mode = PAIRING_RAILS}, b = {0};
    for (int i = 0; i < GPUS; i++) {
        add_port(&a, IBV_GID_TYPE_ROCE_V2, test_format("2001:db8:a:%d::1", i));
        add_port(&b, IBV_GID_TYPE_ROCE_V2, test_format("2001:db8:b:%d::1", i));
    }
    b.ports[0].gids.count = 0;
    pairing plan = default_plan(a, b);
    cr_assert_eq(count_near(&plan, joins_all_but_their_first, GPUS), 56);
    cr_assert_str_eq(lanes(&a, &b), "1-1 2-2 3-3 4-4 5-5 6-6 7-7 0-1");
}

Test(pairing, host_memory_is_striped_over_the_rails_of_its_node)
{
    host_ports a = infiniband_host(1, 4), b = infiniband_host(2, 4);
    pairing plan = pairing_plan(&a, &b, true);
    uint32_t node_0[NIC_MAX] = {64, 64, 160, 160};
    cr_assert_str_eq(cheapest(&plan, joins_all, node_0, node_0), "0-0 1-1");
    node_0[0] = DISTANCE_UNREACHABLE;
    cr_assert_str_eq(cheapest(&plan, joins_all, node_0, node_0), "1-1");
}

Test(pairing, a_slow_port_loses_to_a_fast_one_even_on_the_other_socket)
{
    const uint32_t ndr = port_megabits(128, 2), hdr = port_megabits(64, 2);
    const uint32_t management = port_megabits(32, 1);
    cr_assert(ndr == 400000 && hdr == 200000 && management == 25000 && !port_megabits(0, 2));
    pairing plan = default_plan(infiniband_host(1, 3), infiniband_host(2, 3));
    uint32_t distances[NIC_MAX] = {64 + speed_handicap(management, ndr),
                                   64 + speed_handicap(hdr, ndr), 160 + speed_handicap(ndr, ndr)};
    cr_assert_str_eq(cheapest(&plan, joins_all, distances, distances), "1-1");
    distances[1] = DISTANCE_UNREACHABLE;
    cr_assert_str_eq(cheapest(&plan, joins_all, distances, distances), "2-2");
}

Test(pairing, a_greeting_with_one_odd_port_keeps_the_others_in_their_places)
{
    host_ports sent = infiniband_host(1, 3), got;
    sent.queue_pairs = 1;
    for (size_t i = 0; i < sent.count; i++) {
        sent.ports[i].mtu = IBV_MTU_4096;
        sent.ports[i].reads = 16;
        sent.ports[i].message_bytes = i == 1 ? 0 : 1 << 30;
    }
    covey_parcel parcel = {0};
    assert_ok(greeting_write(&sent, &parcel));
    assert_ok(greeting_read(&parcel, &got));
    parcel_clear(&parcel);
    cr_assert_str_eq(lanes(&got, &got), "0-0 2-2 2-0 0-2");
}

static bool is_assigned(const char *assignments, const char *gpu)
{
    bool assigned;
    assert_ok(nic_is_assigned(assignments, &(nic){.name = "mlx5_1:1"}, gpu, &assigned));
    return assigned;
}

Test(pairing, a_gpu_can_be_given_its_nic_where_the_pci_tree_is_flat)
{
    const char *given = "0001:00:00.0=mlx5_10, 0000000B:00:00.0=mlx5_1,0003:00:00.0=mlx5_1:1";
    cr_assert_not(is_assigned(given, "0001:00:00.0"));
    cr_assert(is_assigned(given, "000b:00:00.0") && is_assigned(given, "0003:00:00.0"));
    cr_assert_not(is_assigned("", "0001:00:00.0"));
    assert_fails(nic_is_assigned("0=mlx5_0", &(nic){0}, "0001:00:00.0", &(bool){false}),
                 COVEY_INVALID, "COVEY_VERBS_GPU_NICS");
}

Test(pairing, infiniband_adds_a_grh_only_across_subnets_or_where_required)
{
    host_ports host = infiniband_host(1, 2);
    add_port(&host, IBV_GID_TYPE_IB, "fec0:0:0:2::20");
    struct ibv_ah_attr path = {0};
    assert_ok(pairing_address(&host.ports[0], &host.ports[1], true, &path));
    cr_assert(!path.is_global && path.dlid == 0x11);
    assert_ok(pairing_address(&host.ports[0], &host.ports[2], false, &path));
    cr_assert(path.is_global && path.grh.dgid.raw[15] == 0x20 && path.grh.hop_limit > 1);
    host.ports[1].needs_grh = true;
    assert_ok(pairing_address(&host.ports[0], &host.ports[1], true, &path));
    cr_assert(path.is_global);
}

Test(pairing, roce_always_has_a_grh)
{
    host_ports a = railed_host(1, false), b = railed_host(2, false), c = infiniband_host(3, 1);
    struct ibv_ah_attr path = {0};
    assert_ok(pairing_address(&a.ports[0], &b.ports[0], false, &path));
    cr_assert(path.is_global && path.grh.sgid_index == 3 && path.grh.dgid.raw[15] == 2);
    assert_fails(pairing_address(&a.ports[0], &c.ports[0], true, &path), COVEY_UNAVAILABLE,
                 "COVEY_VERBS_GID_INDEX");
}

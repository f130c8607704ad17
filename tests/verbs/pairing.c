/* Which NICs are joined and used, on hosts wired as real clusters are. */
#include "rdma/backends/verbs/pairing.h"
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

/* The lanes in `mask` as "ours-theirs ...", after a check that the other end sees the same. */
static const char *lanes(const host_ports *ours, const host_ports *theirs, uint64_t mask)
{
    pairing plan = pairing_plan(ours, theirs, true), mirror = pairing_plan(theirs, ours, false);
    const char *text = "";
    cr_assert_eq(plan.count, mirror.count);
    for (size_t i = 0; i < plan.count; i++) {
        cr_assert_eq(plan.pairs[i].ours, mirror.pairs[i].theirs);
        cr_assert_eq(plan.pairs[i].theirs, mirror.pairs[i].ours);
        if (mask >> i & 1)
            text = test_format("%s%s%d-%d", text, *text ? " " : "", plan.pairs[i].ours,
                               plan.pairs[i].theirs);
    }
    return text;
}

Test(pairing, separate_rails_are_joined_by_subnet_whatever_their_order)
{
    host_ports a = railed_host(1, false), b = railed_host(2, true);
    cr_assert_str_eq(lanes(&a, &b, UINT64_MAX), "0-7 1-6 2-5 3-4 4-3 5-2 6-1 7-0");
}

Test(pairing, routed_ports_are_joined_by_position_and_cross_only_if_both_ends_ask)
{
    host_ports a = {.mode = PAIRING_ALL}, b = {.mode = PAIRING_SUBNET};
    for (int i = 0; i < 2; i++) {
        add_port(&a, IBV_GID_TYPE_ROCE_V2, test_format("2001:db8:a:%d::1", i));
        add_port(&b, IBV_GID_TYPE_ROCE_V2, test_format("2001:db8:b:%d::1", i));
    }
    cr_assert_str_eq(lanes(&a, &b, UINT64_MAX), "0-0 1-1");
    b.mode = PAIRING_ALL;
    cr_assert_str_eq(lanes(&a, &b, UINT64_MAX), "0-0 1-1 0-1 1-0");
}

Test(pairing, every_port_of_unequal_hosts_gets_a_rail)
{
    host_ports a = infiniband_host(1, 2), b = infiniband_host(2, 4);
    a.mode = PAIRING_RAILS;
    cr_assert_str_eq(lanes(&a, &b, UINT64_MAX), "0-0 1-1 0-2 1-3");
}

Test(pairing, a_port_with_no_address_or_another_link_layer_is_left_out)
{
    host_ports a = {.mode = PAIRING_ALL}, b = {.mode = PAIRING_ALL};
    add_port(&a, IBV_GID_TYPE_ROCE_V2, "fe80::2");
    add_port(&b, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.2");
    cr_assert_str_eq(lanes(&a, &b, UINT64_MAX), "0-0");
    add_port(&a, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1");
    cr_assert_str_eq(lanes(&a, &b, UINT64_MAX), "1-0");
    host_ports other = infiniband_host(3, 2);
    cr_assert_str_eq(lanes(&a, &other, UINT64_MAX), "");
}

Test(pairing, a_gpu_uses_the_nic_beside_it_at_each_end)
{
    host_ports a = infiniband_host(1, 4), b = infiniband_host(2, 4);
    pairing plan = pairing_plan(&a, &b, true);
    const uint32_t gpu_0[NIC_MAX] = {4, 64, 160, 160}, gpu_3[NIC_MAX] = {160, 160, 64, 4};
    uint64_t best = pairing_nearest(&plan, UINT64_MAX, gpu_0, gpu_3);
    cr_assert_str_eq(lanes(&a, &b, best), "0-3");
    cr_assert_str_eq(lanes(&a, &b, pairing_nearest(&plan, ~best, gpu_0, gpu_3)), "0-2 1-3");
}

Test(pairing, host_memory_is_striped_over_the_rails_of_its_node)
{
    host_ports a = infiniband_host(1, 4), b = infiniband_host(2, 4);
    pairing plan = pairing_plan(&a, &b, true);
    uint32_t node_0[NIC_MAX] = {64, 64, 160, 160};
    cr_assert_str_eq(lanes(&a, &b, pairing_nearest(&plan, UINT64_MAX, node_0, node_0)), "0-0 1-1");
    node_0[0] = DISTANCE_UNREACHABLE;
    cr_assert_str_eq(lanes(&a, &b, pairing_nearest(&plan, UINT64_MAX, node_0, node_0)), "1-1");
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

/* GID choice, on tables laid out as real drivers lay them out. */
#include "rdma/backends/verbs/gid.h"

#include <arpa/inet.h>
#include <criterion/criterion.h>
#include <stdio.h>

enum {
    IB = IBV_GID_TYPE_IB,
    V1 = IBV_GID_TYPE_ROCE_V1,
    V2 = IBV_GID_TYPE_ROCE_V2,
};

typedef struct {
    uint32_t index, type;
    const char *address;
} row;

/* The rows end with one that has no address. */
static gid_list shortlist(const row *rows, int forced)
{
    struct ibv_gid_entry table[64] = {0};
    size_t count = 0;
    for (; rows[count].address; count++) {
        table[count].gid_index = rows[count].index;
        table[count].gid_type = rows[count].type;
        cr_assert_eq(inet_pton(AF_INET6, rows[count].address, table[count].gid.raw), 1);
    }
    return gid_shortlist(table, count, forced);
}

static gid_match expect_choice(const row *ours, const row *theirs, uint32_t our_index,
                               uint32_t their_index)
{
    gid_list a = shortlist(ours, -1), b = shortlist(theirs, -1);
    gid_match match;
    cr_assert(gid_choose(&a, &b, &match));
    cr_assert_eq(a.entries[match.ours].index, our_index, "%u", a.entries[match.ours].index);
    cr_assert_eq(b.entries[match.theirs].index, their_index, "%u", b.entries[match.theirs].index);
    return match;
}

static const row connectx[] = {
    {0, V1, "fe80::e42:a1ff:fe00:1"},
    {1, V2, "fe80::e42:a1ff:fe00:1"},
    {2, V1, "::ffff:192.0.2.1"},
    {3, V2, "::ffff:192.0.2.1"},
    {0},
};

/* A pod's macvlan: the host's entries are hidden, and read as zero. */
static const row container[] = {
    {0, V1, "::"},
    {1, V1, "::"},
    {4, V1, "fe80::e42:a1ff:fe00:2"},
    {5, V2, "fe80::e42:a1ff:fe00:2"},
    {10, V1, "::ffff:192.0.2.2"},
    {11, V2, "::ffff:192.0.2.2"},
    {0},
};

static const row dual_stack[] = {
    {0, V1, "fe80::e42:a1ff:fe00:3"},
    {1, V2, "fe80::e42:a1ff:fe00:3"},
    {2, V1, "2001:db8:1::3"},
    {3, V2, "2001:db8:1::3"},
    {4, V1, "::ffff:198.51.100.3"},
    {5, V2, "::ffff:198.51.100.3"},
    {0},
};

static const row ipv6_only[] = {
    {0, V1, "fe80::e42:a1ff:fe00:4"},
    {1, V2, "fe80::e42:a1ff:fe00:4"},
    {2, V1, "2001:db8:1::4"},
    {3, V2, "2001:db8:1::4"},
    {0},
};

static const row infiniband[] = {
    {0, IB, "fe80::e42:a103:0:5"}, {1, IB, "fe80::"}, {2, IB, "fe80::"}, {0}};

Test(gid, prefers_routable_roce_v2_past_holes)
{
    cr_assert(expect_choice(connectx, container, 3, 11).same_subnet);
    cr_assert_eq(shortlist(container, -1).count, 4);
}

Test(gid, matches_the_peers_family)
{
    cr_assert_not(expect_choice(dual_stack, connectx, 5, 3).same_subnet);
    cr_assert(expect_choice(dual_stack, ipv6_only, 3, 3).same_subnet);
}

Test(gid, falls_back_to_link_local_and_then_roce_v1)
{
    const row connectx3[] = {{0, V1, "fe80::202:c9ff:fe00:6"}, {1, V1, "::ffff:192.0.2.6"}, {0}};
    expect_choice(connectx, ipv6_only, 1, 1);
    expect_choice(connectx, connectx3, 2, 1);
}

Test(gid, takes_the_vlan_that_the_peer_is_on)
{
    const row vlans[] = {{3, V2, "::ffff:169.254.0.7"},
                         {5, V2, "::ffff:203.0.113.7"},
                         {7, V2, "::ffff:192.0.2.7"},
                         {0}};
    expect_choice(vlans, connectx, 7, 3);
    expect_choice(vlans, dual_stack, 7, 5);
}

Test(gid, keeps_every_family_of_a_crowded_table)
{
    char addresses[40][32];
    row crowded[42] = {0};
    for (uint32_t i = 0; i < 40; i++) {
        (void)snprintf(addresses[i], sizeof addresses[i], "::ffff:203.0.113.%u", i + 1);
        crowded[i] = (row){i, V2, addresses[i]};
    }
    crowded[40] = (row){200, V2, "2001:db8:1::8"};
    expect_choice(crowded, ipv6_only, 200, 3);
}

Test(gid, infiniband_tells_subnets_apart_and_never_meets_roce)
{
    const row near[] = {{0, IB, "fe80::e42:a103:0:9"}, {0}};
    const row far[] = {{0, IB, "fec0:0:0:2:e42:a103:0:a"}, {1, IB, "fec0:0:0:2::"}, {0}};
    cr_assert(expect_choice(infiniband, near, 0, 0).same_subnet);
    cr_assert_not(expect_choice(infiniband, far, 0, 0).same_subnet);
    gid_list a = shortlist(infiniband, -1), b = shortlist(connectx, -1);
    cr_assert_eq(a.count, 1);
    cr_assert_eq(shortlist(far, -1).count, 1);
    cr_assert_not(gid_choose(&a, &b, &(gid_match){0}));
}

Test(gid, an_override_is_the_only_choice)
{
    gid_list forced = shortlist(connectx, 2);
    char text[GID_TEXT_BYTES];
    cr_assert_eq(forced.count, 1);
    cr_assert_str_eq(gid_text(&forced.entries[0], text), "192.0.2.1 (RoCE v1)");
    cr_assert_eq(shortlist(container, 1).count, 0);
    cr_assert_eq(shortlist(container, 7).count, 0);
}

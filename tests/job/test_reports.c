/* What relays gather, and what they refuse from the wire. */
#include "actors/cast/gather.h"
#include "actors/cast/tree.h"
#include "actors/shape/view.h"
#include "tests/support/support.h"

#include <string.h>

Test(report, has_exactly_the_indices_gathered_in_the_fewest_ranges)
{
    test_random random = random_start();
    for (int round = 0; round < 200; round++) {
        gathered_results batch = {0};
        bool added[260] = {0}, listed[260] = {0};
        for (uint64_t left = random_below(&random, 120); left; left--) {
            uint32_t first = (uint32_t)random_below(&random, 250);
            uint32_t count = (uint32_t)random_below(&random, 8);
            assert_ok(gather_range(&batch.reached, first, first + count));
            memset(added + first, true, count);
        }
        message_view payload;
        Wire__Report report = gather_report(&batch, &payload);
        assert_ok(report_check(&report, &payload));
        for (size_t at = 0; at < report.n_reached; at += 2)
            memset(listed + report.reached[at], true, report.reached[at + 1] - report.reached[at]);
        cr_assert_arr_eq(listed, added, sizeof added);
        gather_clear(&batch);
    }
}

Test(report, gives_back_replies_of_mixed_types_and_lengths)
{
    static const uint8_t bytes[] = "abcdefghijklmnopqrstuvwxyz0123456789";
    gathered_results batch = {0};
    for (uint32_t i = 0; i < 30; i++)
        assert_ok(gather_reply(&batch, 100 - i,
                               &(message_view){.type = test_format("T%u", i * i % 23),
                                               .data = bytes + i,
                                               .length = i % 5}));
    message_view payload, reply;
    Wire__Report report = gather_report(&batch, &payload);
    assert_ok(report_check(&report, &payload));
    reply_reader reader = {&report, &payload, 0, 0};
    uint32_t index;
    for (uint32_t i = 0; i < 30; i++) {
        cr_assert(reply_next(&reader, &index, &reply));
        cr_assert_str_eq(reply.type, test_format("T%u", i * i % 23));
        cr_assert(index == 100 - i && reply.length == i % 5);
        cr_assert_eq(memcmp(reply.data, bytes + i, reply.length), 0);
    }
    cr_assert_not(reply_next(&reader, &index, &reply));

    payload.length--;
    assert_status(report_check(&report, &payload), COVEY_CORRUPT);
    payload.length++;
    report.n_types--;
    assert_status(report_check(&report, &payload), COVEY_CORRUPT);
    gather_clear(&batch);
}

Test(report, is_refused_if_its_ranges_repeat_or_pass_the_largest_mesh)
{
    uint32_t ranges[][4] = {{0, 9, 0, 9}, {5, 4, 6, 7}, {0, 1, 2, MESH_RANKS + 1}};
    for (size_t i = 0; i < 3; i++) {
        Wire__Report report = WIRE__REPORT__INIT;
        report.reached = ranges[i];
        report.n_reached = 4;
        assert_status(report_check(&report, &(message_view){0}), COVEY_CORRUPT);
    }
}

Test(report, is_refused_if_a_subtotal_is_no_subtree)
{
    Covey__Values values = COVEY__VALUES__INIT;
    Wire__Subtotal subtotal = WIRE__SUBTOTAL__INIT, *list = &subtotal;
    Wire__Report report = WIRE__REPORT__INIT;
    report.subtotals = &list;
    report.n_subtotals = 1;
    uint32_t ranges[][2] = {{0, 0}, {0, 3}, {2, 4}, {MESH_RANKS, 1}, {4, 4}};
    subtotal.values = &values;
    for (size_t i = 0; i < 5; i++) {
        subtotal.first = ranges[i][0];
        subtotal.count = ranges[i][1];
        assert_status(report_check(&report, &(message_view){0}), i < 4 ? COVEY_CORRUPT : COVEY_OK);
    }
    subtotal.values = NULL;
    assert_status(report_check(&report, &(message_view){0}), COVEY_CORRUPT);
}

Test(tree_node, is_refused_with_more_ranks_than_a_host_or_a_mesh_can_have)
{
    Covey__Ref agent = COVEY__REF__INIT;
    uint32_t run[] = {0, 1, PROCS_PER_HOST, 0};
    Wire__TreeNode top = WIRE__TREE_NODE__INIT, leaf = WIRE__TREE_NODE__INIT,
                   *below[MESH_RANKS / PROCS_PER_HOST + 1];
    top.agent = leaf.agent = &agent;
    leaf.runs = run;
    leaf.n_runs = 4;
    for (top.below = below; top.n_below < MESH_RANKS / PROCS_PER_HOST;)
        below[top.n_below++] = &leaf;
    assert_ok(tree_check(&top));
    below[top.n_below++] = &leaf;
    assert_status(tree_check(&top), COVEY_CORRUPT);
    run[2]++;
    assert_status(tree_check(&leaf), COVEY_CORRUPT);
}

/* Writes and reads. */
#include "tests/transport/rig.h"

#include <stdlib.h>
#include <string.h>

TestSuite(transfer, .init = pair_start, .fini = pair_finish);

static const uint64_t sizes[] = {0, 1, 7, 8, 9, 4095, 8193, 70001, 1024 * KIB + 1};

static void check_write(covey_buffer *source, const covey_handle *target, uint64_t from,
                        uint64_t to, uint64_t bytes)
{
    COVEY_AUTO covey_future *write = covey_write(view_of(source, from, bytes), target, to, NULL);
    assert_ok(covey_wait(write));
    cr_assert_str_eq(covey_transfer_backend(write, 0), rig_backend());
    cr_assert(far_holds(&far, target, to, bytes, 1, from));
    cr_assert(far_holds(&far, target, 0, to, 2, 0));
    cr_assert(far_holds(&far, target, to + bytes, target->bytes - to - bytes, 2, to + bytes));
}

static void check_read(const covey_handle *source, uint64_t from, uint64_t to, uint64_t bytes)
{
    covey_buffer *target = side_buffer(&here, bytes + 200, 0, 2);
    assert_ok(covey_finish(covey_read(view_of(target, to, bytes), source, from, NULL)));
    cr_assert(buffer_holds(target, to, bytes, 1, from));
    cr_assert(buffer_holds(target, 0, to, 2, 0));
    cr_assert(buffer_holds(target, to + bytes, 200 - to, 2, to + bytes));
    assert_ok(covey_finish(covey_buffer_drop(target, 0)));
}

Test(transfer, writes_any_size_at_any_offset_and_nothing_beside)
{
    covey_buffer *source = side_buffer(&here, 2 * MIB, 0, 1);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        covey_handle target = far_buffer(&far, sizes[i] + 200, 0, 2);
        check_write(source, &target, 64, 64, sizes[i]);
        check_write(source, &target, 3, 61, sizes[i] + 5);
        assert_ok(far_drop(&far, &target));
    }
}

Test(transfer, reads_any_size_at_any_offset_and_nothing_beside)
{
    covey_handle source = far_buffer(&far, 2 * MIB, COVEY_READ, 1);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        check_read(&source, 64, 64, sizes[i]);
        check_read(&source, 3, 61, sizes[i]);
    }
}

Test(transfer, writes_more_than_a_message_holds)
{
    uint64_t bytes = rig_large() + 3;
    covey_handle target = far_buffer(&far, bytes + 200, 0, 2);
    check_write(side_buffer(&here, bytes + 1, 0, 1), &target, 1, 77, bytes);
}

Test(transfer, reads_more_than_a_message_holds)
{
    covey_handle source = far_buffer(&far, rig_large() + 8, 0, 1);
    check_read(&source, 5, 77, rig_large() + 3);
}

Test(transfer, takes_empty_buffers)
{
    covey_handle target = far_buffer(&far, 0, 0, 0);
    covey_view nothing = covey_buffer_view(side_buffer(&here, 0, 0, 0));
    assert_ok(covey_finish(covey_write(nothing, &target, 0, NULL)));
    assert_ok(covey_finish(covey_read(nothing, &target, 0, NULL)));
    assert_ok(far_drop(&far, &target));
    assert_status(covey_finish(covey_write(nothing, &target, 0, NULL)), COVEY_STALE);
}

Test(transfer, refuses_ranges_outside_either_buffer)
{
    covey_buffer *local = side_buffer(&here, 100, 0, 1);
    covey_handle remote = far_buffer(&far, 100, 0, 2), lying = remote;
    lying.bytes = 1000;
    for (int attached = 0; attached < 2; attached++) {
        assert_fails(covey_finish(covey_write(view_of(local, 0, 100), &remote, 1, NULL)),
                     COVEY_OUT_OF_BOUNDS, "100 bytes at 1");
        assert_status(covey_finish(covey_write(view_of(local, 1, 100), &remote, 0, NULL)),
                      COVEY_OUT_OF_BOUNDS);
        assert_status(covey_finish(covey_write(view_of(local, 0, 2), &remote, UINT64_MAX, NULL)),
                      COVEY_OUT_OF_BOUNDS);
        assert_status(covey_finish(covey_read(view_of(local, UINT64_MAX, 2), &remote, 0, NULL)),
                      COVEY_OUT_OF_BOUNDS);
        assert_status(covey_finish(covey_read(view_of(local, 0, 0), &remote, 101, NULL)),
                      COVEY_OUT_OF_BOUNDS);
        assert_status(covey_finish(covey_write(view_of(local, 0, 100), &lying, 50, NULL)),
                      COVEY_OUT_OF_BOUNDS);
        assert_ok(covey_finish(covey_write(view_of(local, 0, 0), &remote, 100, NULL)));
    }
    cr_assert(far_holds(&far, &remote, 0, 100, 2, 0));
}

Test(transfer, keeps_to_the_access_that_was_given)
{
    covey_buffer *local = side_buffer(&here, 100, 0, 1);
    covey_view view = covey_buffer_view(local), constant = view;
    constant.access = COVEY_READ;
    covey_handle readable = far_buffer(&far, 100, COVEY_READ, 2), lying = readable;
    covey_handle writable = far_buffer(&far, 100, COVEY_WRITE, 2);
    lying.access = COVEY_READ | COVEY_WRITE;
    assert_fails(covey_finish(covey_write(view, &readable, 0, NULL)), COVEY_DENIED, "written");
    assert_fails(covey_finish(covey_read(view, &writable, 0, NULL)), COVEY_DENIED, "read");
    assert_ok(covey_finish(covey_write(constant, &writable, 0, NULL)));
    assert_ok(covey_finish(covey_read(view_of(local, 0, 1), &readable, 0, NULL)));
    assert_status(covey_finish(covey_read(constant, &readable, 0, NULL)), COVEY_DENIED);
    assert_status(covey_finish(covey_write(view, &lying, 0, NULL)), COVEY_DENIED);
    cr_assert(far_holds(&far, &readable, 0, 100, 2, 0));
    cr_assert(buffer_holds(local, 1, 99, 1, 1));
}

Test(transfer, with_a_dead_handle_fails_alone)
{
    covey_view source = covey_buffer_view(side_buffer(&here, 64 * KIB, 0, 1));
    covey_handle good = far_buffer(&far, 64 * KIB, 0, 0), used = far_buffer(&far, 64 * KIB, 0, 0);
    covey_handle unused = far_buffer(&far, 64 * KIB, 0, 0), forged = good;
    forged.generation += 1000;
    assert_ok(covey_finish(covey_write(source, &used, 0, NULL)));
    assert_ok(far_drop(&far, &used));
    assert_ok(far_drop(&far, &unused));
    for (int i = 0; i < 20; i++) {
        COVEY_AUTO covey_future *bad = covey_write(source, i % 2 ? &used : &unused, 0, NULL);
        COVEY_AUTO covey_future *fine = covey_write(source, &good, 0, NULL);
        assert_fails(covey_wait(bad), COVEY_STALE, "dropped");
        assert_ok(covey_wait(fine));
    }
    assert_status(covey_finish(covey_read(source, &forged, 0, NULL)), COVEY_STALE);
    cr_assert(far_holds(&far, &good, 0, 64 * KIB, 1, 0));
    link_report link = link_to(here.transport, far.id);
    cr_assert_leq(link.lanes_opened, link.lanes);
}

Test(transfer, many_at_once_attach_many_buffers)
{
    enum {
        COUNT = 200,
        BYTES = 1000
    };
    covey_buffer *source = side_buffer(&here, COUNT + BYTES, 0, 1);
    covey_handle *targets = calloc(COUNT, sizeof *targets);
    covey_future *writes[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        targets[i] = far_buffer(&far, BYTES, 0, 0);
    for (size_t i = 0; i < COUNT; i++)
        writes[i] = covey_write(view_of(source, i, BYTES), &targets[i], 0, NULL);
    for (size_t i = 0; i < COUNT; i++) {
        assert_ok(covey_finish(writes[i]));
        cr_assert(far_holds(&far, &targets[i], 0, BYTES, 1, i));
    }
    free(targets);
}

Test(transfer, goes_both_ways_over_one_connection)
{
    covey_buffer *mine = side_buffer(&here, MIB, 0, 0), *source = side_buffer(&here, MIB, 0, 1);
    covey_handle theirs = far_buffer(&far, MIB, 0, 0);
    COVEY_AUTO covey_future *write = covey_write(covey_buffer_view(source), &theirs, 0, NULL);
    assert_ok(far_write(&far, covey_buffer_handle(mine), 0, MIB, 3, 0));
    assert_ok(covey_wait(write));
    cr_assert(buffer_holds(mine, 0, MIB, 3, 0));
    cr_assert(far_holds(&far, &theirs, 0, MIB, 1, 0));
}

Test(transfer, reaches_the_transports_own_buffers)
{
    side other = {here.transport, rig_memory(true)};
    covey_buffer *source = side_buffer(&here, MIB, 0, 1), *target = side_buffer(&other, MIB, 0, 0);
    covey_notification note = {.tag = 4};
    assert_ok(covey_finish(covey_write(covey_buffer_view(source), covey_buffer_handle(target), 0,
                                       COVEY_OPTIONS(covey_transfer_options, .notify = &note))));
    covey_peer self = covey_transport_id(here.transport);
    assert_ok(covey_finish(covey_wait_for_write(here.transport, 4, 1, &self, 1, PATIENCE)));
    cr_assert(buffer_holds(target, 0, MIB, 1, 0));
    assert_ok(covey_finish(covey_buffer_drop(target, 0)));
}

Test(transfer, says_whether_it_was_staged_and_why)
{
    covey_handle target = far_buffer(&far, 100, 0, 0);
    COVEY_AUTO covey_future *write =
        covey_write(covey_buffer_view(side_buffer(&here, 100, 0, 1)), &target, 0, NULL);
    assert_ok(covey_wait(write));
    assert_contains(covey_transfer_path(write, 0),
                    rig_is_staged() ? test_format("staged (not %s: ", rig_backend()) : "direct");
    cr_assert_null(covey_transfer_path(write, 1));
}

/* ---- Atomics ---- */

TestSuite(atomics, .init = pair_start, .fini = pair_finish);

static uint64_t result_of(covey_future *atomic)
{
    uint64_t previous;
    assert_ok(covey_wait(atomic));
    assert_ok(covey_atomic_result(atomic, &previous));
    covey_future_release(atomic);
    return previous;
}

Test(atomics, give_what_the_word_held)
{
    covey_handle words = far_buffer(&far, 24, 0, 0);
    cr_assert_eq(result_of(covey_fetch_add(here.transport, &words, 8, 5, NULL)), 0);
    cr_assert_eq(result_of(covey_compare_swap(here.transport, &words, 8, 4, 9, NULL)), 5);
    cr_assert_eq(result_of(covey_compare_swap(here.transport, &words, 8, 5, UINT64_MAX, NULL)), 5);
    cr_assert_eq(result_of(covey_fetch_add(here.transport, &words, 8, 1, NULL)), UINT64_MAX);
    cr_assert(far_holds(&far, &words, 0, 24, 0, 0));
}

Test(atomics, refuse_bad_words)
{
    covey_handle words = far_buffer(&far, 24, 0, 0), readable = far_buffer(&far, 8, COVEY_READ, 0);
    assert_fails(covey_finish(covey_fetch_add(here.transport, &words, 4, 1, NULL)), COVEY_INVALID,
                 "multiple of 8");
    assert_status(covey_finish(covey_fetch_add(here.transport, &words, 24, 1, NULL)),
                  COVEY_OUT_OF_BOUNDS);
    assert_status(covey_finish(covey_fetch_add(here.transport, &readable, 0, 1, NULL)),
                  COVEY_DENIED);
    assert_ok(far_drop(&far, &words));
    assert_status(covey_finish(covey_fetch_add(here.transport, &words, 0, 1, NULL)), COVEY_STALE);
}

#define ADDS 100

static void add_many(side *there, test_child *parent, const void *word)
{
    covey_future *adds[ADDS];
    for (size_t i = 0; i < ADDS; i++)
        adds[i] = covey_fetch_add(there->transport, word, 0, 1, NULL);
    uint64_t sum = 0;
    for (size_t i = 0; i < ADDS; i++)
        sum += result_of(adds[i]);
    child_send(parent, &sum, sizeof sum);
}

Test(atomics, from_two_processes_each_count_once)
{
    side owner = {here.transport, rig_memory(true)};
    const covey_handle *word = covey_buffer_handle(side_buffer(&owner, 8, 0, 0));
    far_end second = far_start();
    far_run(&far, add_many, word, sizeof *word);
    far_run(&second, add_many, word, sizeof *word);
    uint64_t sums[2];
    child_receive(&far.child, &sums[0], sizeof *sums);
    child_receive(&second.child, &sums[1], sizeof *sums);
    cr_assert_eq(sums[0] + sums[1], (uint64_t)ADDS * (2 * ADDS - 1));
    far_finish(&second);
}

/* Opening, closing and misuse. */
#include "base/future.h"
#include "base/thread.h"
#include "rdma/transfer/snapshot.h"
#include "tests/channel/ends.h"

static covey_status create_with(covey_transport *transport, covey_channel_options options)
{
    options.size = sizeof options;
    covey_channel *channel = NULL;
    covey_status status = covey_channel_create(transport, &options, &channel);
    if (status == COVEY_OK)
        assert_ok(covey_finish(covey_channel_close(channel, 0)));
    return status;
}

Test(open, bad_numbers_are_refused_and_defaults_fit_a_small_ring)
{
    covey_transport *transport;
    assert_ok(covey_transport_create(NULL, &transport));
    static const struct {
        covey_channel_options options;
        const char *message;
    } cases[] = {
        {{.ring_bytes = 1000}, "ring_bytes is 1000: it must be a power of two"},
        {{.ring_bytes = (uint64_t)1 << 40}, "to 1073741824"},
        {{.ring_bytes = 32}, "from 64"},
        {{.depth = 3}, "depth is 3"},
        {{.depth = 2, .lanes = 4}, "lanes (at most its depth) is 4"},
        {{.depth = 64, .lanes = 32}, "from 1 to 16"},
        {{.ring_bytes = 1024, .depth = 4, .signal_bytes = 512}, "from 1 to 256"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_fails(create_with(transport, cases[i].options), COVEY_INVALID, cases[i].message);
    assert_ok(create_with(transport, (covey_channel_options){.ring_bytes = 64, .depth = 1}));
    assert_ok(create_with(transport, (covey_channel_options){0}));
    setenv("COVEY_CHANNEL_RING_BYTES", "3MiB", 1);
    assert_fails(create_with(transport, (covey_channel_options){0}), COVEY_INVALID,
                 "COVEY_CHANNEL_RING_BYTES is 3145728");
    covey_transport_destroy(transport);
}

Test(open, a_mismatch_names_the_setting_and_both_values)
{
    end_setup setup = setup_for(""), others[] = {setup, setup, setup, setup};
    others[0].options.ring_bytes = 2 * RING;
    others[1].options.depth = 2;
    others[2].options.lanes = 4;
    others[3].options.signal_bytes = 16;
    static const char *const messages[] = {"ring_bytes is 16384 here and 32768 at the peer",
                                           "depth is 4 here and 2", "lanes is 2 here and 4",
                                           "signal_bytes is 2048 here and 16"};
    test_end end = end_create(&setup);
    for (size_t i = 0; i < 4; i++) {
        test_end other = end_create(&others[i]);
        assert_fails(end_connect_to(&end, &other), COVEY_INVALID, messages[i]);
        end_destroy(&other);
    }
    test_end match = end_create(&setup);
    assert_ok(end_connect_to(&end, &match));
    end_destroy(&end);
    end_destroy(&match);
}

static _Atomic bool monitors_fail;

covey_future *__real_covey_transport_monitor(covey_transport *transport, covey_peer peer);
covey_future *__wrap_covey_transport_monitor(covey_transport *transport, covey_peer peer);

covey_future *__wrap_covey_transport_monitor(covey_transport *transport, covey_peer peer)
{
    return monitors_fail ? future_ended(covey_fail(COVEY_NO_MEMORY, "out of memory"))
                         : __real_covey_transport_monitor(transport, peer);
}

Test(open, an_end_with_no_memory_to_watch_its_peer_tells_it)
{
    end_setup setup = setup_for("");
    test_end a = end_create(&setup), b = end_create(&setup);
    assert_ok(end_connect_to(&a, &b));
    monitors_fail = true;
    (void)end_connect_to(&b, &a); /* its last step may end before the failure is seen */
    assert_fails(covey_channel_receive(a.channel, a.data, 1, PATIENCE), COVEY_CANCELLED,
                 "the peer aborted the channel");
    assert_true(covey_channel_receive(b.channel, b.data, 1, PATIENCE) != COVEY_OK);
    end_destroy(&a);
    end_destroy(&b);
}

Test(open, wrong_bytes_are_refused)
{
    end_setup setup = setup_for("");
    test_end a = end_create(&setup), b = end_create(&setup);
    uint8_t bytes[COVEY_CHANNEL_BIND_BYTES];
    size_t length;
    assert_ok(covey_channel_bind(b.channel, bytes, &length));
    for (size_t cut = 0; cut < length; cut++)
        assert_true(covey_finish(covey_channel_connect(a.channel, bytes, cut, 0)) != COVEY_OK);
    assert_fails(covey_finish(covey_channel_connect(a.channel, "hello", 5, 0)), COVEY_CORRUPT,
                 "covey_channel_bind()");
    assert_fails(end_connect_to(&a, &a), COVEY_INVALID, "own bytes");
    assert_ok(end_connect_to(&a, &b));
    assert_fails(end_connect_to(&a, &b), COVEY_INVALID, "is connected");
    end_destroy(&a);
    end_destroy(&b);
}

EACH_BACKEND(a_third_end_cannot_join)
{
    test_end a, b, third = end_create(&setup);
    ends_open(&setup, &a, &b);
    assert_fails(end_connect_to(&third, &b), COVEY_INVALID, "connected to another");
    assert_fails(covey_channel_send(third.channel, "x", 1, 0), COVEY_INVALID, "failed to connect");
    end_destroy(&third);
    end_send(&a, 100);
    end_receive(&b, 100);
    end_destroy(&a);
    end_destroy(&b);
}

EACH_BACKEND(an_end_may_send_and_close_before_its_peer_connects)
{
    test_end a = end_create(&setup), b = end_create(&setup);
    uint8_t bytes[COVEY_CHANNEL_BIND_BYTES];
    size_t length;
    assert_ok(covey_channel_bind(a.channel, bytes, &length));
    assert_ok(end_connect_to(&a, &b));
    end_send(&a, 2 * SLOT);
    assert_ok(end_close(&a));
    assert_ok(covey_finish(covey_channel_connect(b.channel, bytes, length, PATIENCE)));
    end_receive(&b, 2 * SLOT);
    assert_ok(end_close(&b));
    end_destroy(&a);
    end_destroy(&b);
}

Test(open, a_shared_secret_stays_out_of_the_bytes)
{
    uint8_t secret[COVEY_SECRET_BYTES], bytes[2][COVEY_CHANNEL_BIND_BYTES];
    test_random random = random_start();
    random_fill(&random, secret, sizeof secret);
    covey_transport *transports[2];
    covey_channel *channels[2];
    size_t lengths[2];
    for (size_t i = 0; i < 2; i++) {
        assert_ok(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .secret = secret),
                                         &transports[i]));
        assert_ok(covey_channel_create(transports[i], NULL, &channels[i]));
        assert_ok(covey_channel_bind(channels[i], bytes[i], &lengths[i]));
        assert_true(!memmem(bytes[i], lengths[i], secret, sizeof secret));
    }
    for (size_t i = 0; i < 2; i++)
        assert_ok(covey_finish(covey_channel_connect(channels[i], bytes[!i], lengths[!i], 0)));
    for (size_t i = 0; i < 2; i++)
        assert_ok(covey_finish(covey_channel_close(channels[i], 0)));
    for (size_t i = 0; i < 2; i++)
        covey_transport_destroy(transports[i]);
}

static size_t count_buffers(covey_transport *transport)
{
    transport_snapshot snapshot;
    assert_ok(transport_snapshot_take(transport, &snapshot));
    size_t buffers = snapshot.buffers;
    transport_snapshot_free(&snapshot);
    return buffers;
}

/* Both ends are on one transport, and every other pair closes in the middle of its connect. */
Test(open, channels_that_come_and_go_leave_nothing)
{
    end_setup setup = setup_for("");
    covey_transport *transport;
    assert_ok(covey_transport_create(NULL, &transport));
    for (int round = 0; round < 100; round++) {
        covey_channel *channels[2];
        covey_future *futures[4];
        uint8_t bytes[2][COVEY_CHANNEL_BIND_BYTES];
        size_t lengths[2];
        for (size_t i = 0; i < 2; i++) {
            assert_ok(covey_channel_create(transport, &setup.options, &channels[i]));
            assert_ok(covey_channel_bind(channels[i], bytes[i], &lengths[i]));
        }
        for (size_t i = 0; i < 2; i++)
            futures[i] = covey_channel_connect(channels[i], bytes[!i], lengths[!i], PATIENCE);
        for (size_t i = 0; i < 2 && round % 2; i++)
            assert_ok(covey_wait(futures[i]));
        for (size_t i = 0; i < 2; i++)
            futures[2 + i] = covey_channel_close(channels[i], PATIENCE);
        for (size_t i = 0; i < 4; i++)
            assert_true(covey_finish(futures[i]) == COVEY_OK || round % 2 == 0);
    }
    assert_eventually(count_buffers(transport) == 0);
    covey_transport_destroy(transport);
}

Test(misuse, is_refused_and_leaves_the_channel_whole)
{
    end_setup setup = setup_for("");
    test_end a = end_create(&setup), b = end_create(&setup);
    assert_fails(covey_channel_send(a.channel, "x", 1, 0), COVEY_INVALID, "not connected");
    assert_ok(end_connect_to(&a, &b));
    assert_ok(end_connect_to(&b, &a));

    covey_view eight = {a.memory, 0, 8, 0}, beyond = {a.memory, MEMORY, 1, 0};
    covey_view wrapping = {a.memory, UINT64_MAX, 2, 0}, unreadable = {a.memory, 0, 8, COVEY_WRITE};
    assert_fails(covey_channel_send(NULL, "x", 1, 0), COVEY_INVALID, "NULL");
    assert_fails(covey_channel_send(a.channel, NULL, 1, 0), COVEY_INVALID, "NULL");
    assert_fails(covey_channel_receive(a.channel, a.data, 1, -1), COVEY_DEADLINE, "within 0 s");
    assert_status(covey_channel_send_registered(a.channel, beyond, 0), COVEY_OUT_OF_BOUNDS);
    assert_status(covey_channel_send_registered(a.channel, wrapping, 0), COVEY_OUT_OF_BOUNDS);
    assert_status(covey_channel_send_registered(a.channel, unreadable, 0), COVEY_DENIED);
    assert_fails(covey_channel_put(a.channel, eight, WINDOW - 7, 1, 0), COVEY_OUT_OF_BOUNDS,
                 "the peer's window");
    assert_ok(covey_channel_put(a.channel, eight, WINDOW - 8, 5, 0));
    assert_fails(covey_channel_put(a.channel, eight, 0, 4, 0), COVEY_INVALID, "from 5 to 4");
    assert_fails(covey_channel_reclaim(a.channel), COVEY_INVALID, "not lent");
    covey_device_channel *lent;
    assert_fails(covey_channel_lend(a.channel, COVEY_HOST, NULL, &lent), COVEY_INVALID, "a GPU");

    covey_channel_op *op, *second;
    covey_step step;
    assert_ok(covey_channel_receive_init(b.channel, b.data, 3, 0, &op));
    assert_fails(covey_channel_receive_init(b.channel, b.data, 1, 0, &second), COVEY_INVALID,
                 "last step");
    assert_fails(covey_channel_lend(b.channel, COVEY_GPU(0), NULL, &lent), COVEY_INVALID,
                 "last step");
    end_send(&a, 3);
    assert_ok(covey_channel_finish(op));
    pattern_check(b.data, 0, 3);
    assert_fails(covey_channel_progress(op, &step), COVEY_INVALID, "has ended");
    end_destroy(&a);
    end_destroy(&b);
}

Test(misuse, a_thread_that_must_not_block_has_only_the_resumable_forms)
{
    end_setup setup = setup_for("");
    test_end a, b;
    ends_open(&setup, &a, &b);
    covey_view source = end_produce(&a, 0, 9);
    thread_must_not_block = true;
    assert_fails(covey_channel_send(a.channel, a.data, 9, 0), COVEY_INVALID, "resumable");
    assert_status(covey_channel_send_registered(a.channel, source, 0), COVEY_INVALID);
    assert_status(covey_channel_put(a.channel, source, 0, 1, 0), COVEY_INVALID);
    assert_status(covey_channel_drain(a.channel, 0), COVEY_INVALID);
    assert_status(covey_channel_receive(a.channel, a.data, 1, 0), COVEY_INVALID);
    assert_status(covey_channel_wait_signal(a.channel, 0, 0), COVEY_INVALID);
    covey_channel_op *op;
    assert_ok(covey_channel_send_init(a.channel, a.data, 9, 0, &op));
    assert_status(covey_channel_finish(op), COVEY_INVALID);
    assert_true(progress_far(op) == COVEY_STEP_DONE);
    thread_must_not_block = false;
    end_receive(&b, 9);
    end_destroy(&a);
    end_destroy(&b);
}

Test(cancel, ends_an_operation_and_the_stream_goes_on)
{
    end_setup setup = setup_for("");
    test_end a, b;
    ends_open(&setup, &a, &b);
    covey_channel_op *op;
    end_send(&a, 10);
    assert_ok(covey_channel_receive_init(b.channel, b.data, 30, PATIENCE, &op));
    for (covey_step step = COVEY_STEP_WAITING; step == COVEY_STEP_WAITING;)
        assert_ok(covey_channel_progress(op, &step));
    cr_assert_eq(covey_channel_cancel(op), 10);
    cr_assert_eq(covey_channel_cancel(op), 0);
    cr_assert_eq(covey_channel_cancel(NULL), 0);
    pattern_check(b.data, 0, 10);
    b.received += 10;
    end_send(&a, 5);
    end_receive(&b, 5);
    end_destroy(&a);
    end_destroy(&b);
}

Test(waiting, leaves_the_core_to_others)
{
    end_setup setup = setup_for("");
    test_end a, b;
    ends_open(&setup, &a, &b);
    struct timespec before, after;
    covey_duration wait = COVEY_MILLISECONDS(300);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before);
    assert_status(covey_channel_receive(a.channel, a.data, 1, wait), COVEY_DEADLINE);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after);
    assert_true(COVEY_SECONDS(after.tv_sec - before.tv_sec) + after.tv_nsec - before.tv_nsec <
                wait / 3);
    end_destroy(&a);
    end_destroy(&b);
}

static void *abort_channel(void *channel)
{
    covey_channel_abort(channel);
    return NULL;
}

Test(abort, ends_the_waits_at_both_ends)
{
    end_setup setup = setup_for("");
    test_end a, b;
    ends_open(&setup, &a, &b);
    pthread_t thread;
    assert_true(pthread_create(&thread, NULL, abort_channel, a.channel) == 0);
    assert_fails(covey_channel_receive(a.channel, a.data, 1, COVEY_FOREVER), COVEY_CANCELLED,
                 "covey_channel_abort()");
    assert_fails(covey_channel_wait_signal(b.channel, 1, COVEY_FOREVER), COVEY_CANCELLED,
                 "the peer aborted");
    pthread_join(thread, NULL);
    assert_status(end_close(&a), COVEY_CANCELLED);
    end_destroy(&a);
    end_destroy(&b);
}

/* The stream and puts between two processes, on every backend. */
#include "rdma/channel/channel.h"
#include "tests/channel/ends.h"

#include <sys/mman.h>
#include <unistd.h>

static const uint64_t edge_sizes[] = EDGE_SIZES;
#define EDGES (sizeof edge_sizes / sizeof *edge_sizes)

static void expect_the_end(test_end *end)
{
    char extra;
    assert_fails(covey_channel_receive(end->channel, &extra, 1, PATIENCE), COVEY_STOPPED, "closed");
    assert_ok(end_close(end));
    end_destroy(end);
}

static void close_and_finish(test_end *end, test_child *peer)
{
    assert_ok(end_close(end));
    child_finish(peer);
    end_destroy(end);
}

/* One receiver serves both kinds of send. */
static void edge_receiver(test_child *parent, void *setup)
{
    test_end end = end_open(setup, parent);
    for (size_t i = 0; i < EDGES; i++)
        end_receive(&end, edge_sizes[i]);
    expect_the_end(&end);
}

EACH_BACKEND(staged_sends_free_their_source_on_return)
{
    test_child peer = child_start(edge_receiver, &setup, sizeof setup);
    test_end end = end_open(&setup, &peer);
    for (size_t i = 0; i < EDGES; i++)
        end_send(&end, edge_sizes[i]);
    close_and_finish(&end, &peer);
}

/* Each source ends where its mapping does, so a byte read beyond it is a fault. */
EACH_BACKEND(registered_sends_touch_only_their_source_and_only_until_drained)
{
    test_child peer = child_start(edge_receiver, &setup, sizeof setup);
    test_end end = end_open(&setup, &peer);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *data = mmap(NULL, MEMORY + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(data != MAP_FAILED && mprotect(data, MEMORY, PROT_READ | PROT_WRITE) == 0);
    covey_buffer *buffer;
    assert_ok(covey_buffer_register(end.transport, data, MEMORY, NULL, &buffer));
    uint8_t *staging = covey_buffer_data(end.channel->staging);
    memset(staging, 0xA5, RING);

    for (size_t i = 0; i < EDGES; i++) {
        covey_view source = {buffer, MEMORY - edge_sizes[i], edge_sizes[i], COVEY_READ};
        pattern_fill(data + source.offset, end.sent, source.bytes);
        end.sent += source.bytes;
        assert_ok(covey_channel_send_registered(end.channel, source, PATIENCE));
        memset(data, 0xEE, MEMORY);
    }
    for (size_t i = 0; i < RING; i++)
        assert_true(staging[i] == 0xA5);
    close_and_finish(&end, &peer);
    munmap(data, MEMORY + page);
}

EACH_BACKEND(the_two_kinds_alternate_and_one_drain_serves_all)
{
    test_child peer = child_start(edge_receiver, &setup, sizeof setup);
    test_end end = end_open(&setup, &peer);
    uint64_t at = 0;
    for (size_t i = 0; i < EDGES; at += edge_sizes[i++]) {
        covey_view source = end_produce(&end, at, edge_sizes[i]);
        covey_channel_op *op;
        if (i % 2)
            assert_ok(covey_channel_send_init(end.channel, end.data + at, source.bytes, 0, &op));
        else
            assert_ok(covey_channel_send_registered_init(end.channel, source, 0, &op));
        covey_step step;
        assert_eventually((step = progress_far(op)) != COVEY_STEP_WAITING);
        assert_true(step == (i % 2 ? COVEY_STEP_DONE : COVEY_STEP_POSTED));
    }
    assert_ok(covey_channel_drain(end.channel, PATIENCE));
    memset(end.data, 0xEE, MEMORY);
    close_and_finish(&end, &peer);
}

static void *send_many(void *end)
{
    for (uint64_t i = 0; i < 60; i++)
        end_send(end, i * 30);
    return NULL;
}

static void duplex_peer(test_child *other, void *setup)
{
    test_end end = end_open(setup, other);
    pthread_t sender;
    assert_true(pthread_create(&sender, NULL, send_many, &end) == 0);
    for (uint64_t i = 0; i < 90; i++)
        end_receive(&end, 590); /* the same bytes, cut differently */
    pthread_join(sender, NULL);
    child_meet(other);
    assert_ok(end_close(&end));
    end_destroy(&end);
}

EACH_BACKEND(both_directions_run_at_once)
{
    test_child peer = child_start(duplex_peer, &setup, sizeof setup);
    duplex_peer(&peer, &setup);
    child_finish(&peer);
}

static void put_peer(test_child *parent, void *setup)
{
    test_end end = end_open(setup, parent);
    for (uint64_t round = 1; round <= 10; round++) {
        assert_ok(covey_channel_wait_signal(end.channel, round, PATIENCE));
        pattern_check(covey_buffer_data(end.window), round * WINDOW, WINDOW);
        assert_ok(covey_channel_put(end.channel, (covey_view){0}, 0, round, PATIENCE));
    }
    expect_the_end(&end);
}

EACH_BACKEND(a_signal_follows_all_earlier_puts)
{
    test_child peer = child_start(put_peer, &setup, sizeof setup);
    test_end end = end_open(&setup, &peer);
    for (uint64_t round = 1; round <= 10; round++) {
        pattern_fill(end.data, round * WINDOW, WINDOW);
        covey_view most = {end.memory, 0, WINDOW - round, 0};
        covey_view rest = {end.memory, most.bytes, round, 0};
        covey_channel_op *op;
        assert_ok(covey_channel_put_init(end.channel, most, 0, round - 1, PATIENCE, &op));
        assert_true(progress_far(op) == COVEY_STEP_POSTED);
        assert_ok(covey_channel_wait_signal_init(end.channel, round, PATIENCE, &op));
        assert_true(progress_far(op) == COVEY_STEP_WAITING);
        assert_ok(covey_channel_put(end.channel, rest, rest.offset, round, PATIENCE));
        assert_ok(covey_channel_finish(op));
    }
    close_and_finish(&end, &peer);
}

static void hasty_sender(test_child *parent, void *setup)
{
    test_end end = end_open(setup, parent);
    end_send(&end, RING);
    assert_ok(end_close(&end));
    end_destroy(&end);
}

EACH_BACKEND(what_was_sent_before_a_close_outlives_the_sender)
{
    test_child peer = child_start(hasty_sender, &setup, sizeof setup);
    test_end end = end_open(&setup, &peer);
    child_finish(&peer);
    end_receive(&end, RING);
    assert_status(covey_channel_send(end.channel, "x", 1, PATIENCE), COVEY_STOPPED);
    expect_the_end(&end);
}

static void *kill_child(void *child)
{
    child_kill(child);
    return NULL;
}

EACH_BACKEND(a_dead_peer_ends_every_wait)
{
    test_child peer = child_start(idle_peer, &setup, sizeof setup);
    test_end end = end_open(&setup, &peer);
    covey_channel_op *send;
    assert_ok(covey_channel_send_init(end.channel, end.data, MEMORY, COVEY_FOREVER, &send));
    assert_true(progress_far(send) == COVEY_STEP_WAITING);

    pthread_t killer;
    assert_true(pthread_create(&killer, NULL, kill_child, &peer) == 0);
    assert_fails(covey_channel_receive(end.channel, end.data, 1, COVEY_FOREVER), COVEY_PEER_LOST,
                 "lost its peer");
    assert_status(covey_channel_finish(send), COVEY_PEER_LOST);
    assert_status(covey_channel_wait_signal(end.channel, 1, COVEY_FOREVER), COVEY_PEER_LOST);
    assert_status(end_close(&end), COVEY_PEER_LOST);
    pthread_join(killer, NULL);
    end_destroy(&end);
}

EACH_BACKEND(a_deadline_midway_aborts_both_ends)
{
    test_end a, b;
    ends_open(&setup, &a, &b);
    assert_fails(covey_channel_receive(b.channel, b.data, 1, MOMENT), COVEY_DEADLINE, "receive");
    assert_status(covey_channel_wait_signal(b.channel, 1, MOMENT), COVEY_DEADLINE);
    end_send(&a, RING);
    assert_status(covey_channel_send(a.channel, a.data, 1, MOMENT), COVEY_DEADLINE);
    end_receive(&b, RING); /* nothing had moved, so the channel is whole */

    end_send(&a, 5);
    covey_channel_op *op;
    assert_eventually(word_load(&b.channel->sender.board->counters[0]) == RING + 5);
    assert_ok(covey_channel_receive_init(b.channel, b.data, 6, MOMENT, &op));
    assert_fails(covey_channel_finish(op), COVEY_DEADLINE, "the channel is aborted");
    assert_fails(covey_channel_receive(b.channel, b.data, 1, 0), COVEY_CANCELLED, "within 0.02 s");
    assert_fails(covey_channel_receive(a.channel, a.data, 1, 0), COVEY_CANCELLED, "peer aborted");
    end_destroy(&a);
    end_destroy(&b);
}

/* A stopped process acknowledges nothing on tcp. */
Test(tcp, a_stopped_peer_leaves_a_send_posted_and_the_drain_times_out)
{
    end_setup setup = setup_for("tcp");
    test_child peer = child_start(idle_peer, &setup, sizeof setup);
    test_end end = end_open(&setup, &peer);
    process_stop(peer.pid);
    covey_channel_op *op;
    assert_ok(covey_channel_send_registered_init(end.channel, end_produce(&end, 0, SLOT), 0, &op));
    assert_true(progress_far(op) == COVEY_STEP_POSTED);
    assert_fails(covey_channel_drain(end.channel, MOMENT), COVEY_DEADLINE, "drain");
    assert_true(!sender_reads_sources(&end.channel->sender));
    assert_status(covey_finish(covey_channel_close(end.channel, MOMENT)), COVEY_DEADLINE);
    end.channel = NULL;
    child_kill(&peer);
    end_destroy(&end);
}

Test(tcp, a_close_to_a_stopped_peer_can_be_cancelled)
{
    end_setup setup = setup_for("tcp");
    test_child peer = child_start(idle_peer, &setup, sizeof setup);
    test_end end = end_open(&setup, &peer);
    process_stop(peer.pid);
    end_send(&end, 100);
    covey_future *closing = covey_channel_close(end.channel, COVEY_FOREVER);
    end.channel = NULL;
    assert_status(covey_wait_for(closing, MOMENT), COVEY_PENDING);
    covey_future_cancel(closing);
    assert_status(covey_finish(closing), COVEY_CANCELLED);
    child_kill(&peer);
    end_destroy(&end);
}

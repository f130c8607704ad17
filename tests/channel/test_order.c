/* Writes that are held back, that overtake each other and that fail. */
#include "tests/channel/held.h"

#include <covey/channel_protocol.h>

static void land_when_held(size_t index, covey_status status)
{
    assert_eventually(held_count() > index);
    held_land(index, status);
}

static void post(test_end *end, uint64_t at, uint64_t bytes)
{
    covey_channel_op *op;
    assert_ok(
        covey_channel_send_registered_init(end->channel, end_produce(end, at, bytes), 0, &op));
    assert_true(progress_far(op) == COVEY_STEP_POSTED);
}

static void held_destroy(test_end *a, test_end *b)
{
    held_release();
    end_destroy(a);
    end_destroy(b);
}

Test(held, posted_is_not_drained_and_no_counter_passes_its_data)
{
    test_end a, b;
    held_open(setup_for(""), &a, &b);
    post(&a, 0, 100);
    post(&a, 100, 200);
    covey_channel_op *drain, *receive;
    assert_ok(covey_channel_drain_init(a.channel, 0, &drain));
    assert_ok(covey_channel_receive_init(b.channel, b.data, 300, 0, &receive));
    assert_true(progress_far(drain) == COVEY_STEP_WAITING);

    land_when_held(1, COVEY_OK);
    assert_true(held_count() == 1); /* the first write still, and no counter */
    assert_true(progress_far(drain) == COVEY_STEP_WAITING);
    post(&a, 300, 1); /* after the drain's init, so not its concern */
    land_when_held(0, COVEY_OK);
    assert_eventually(progress_far(drain) == COVEY_STEP_DRAINED);
    memset(a.data, 0xEE, 300);

    assert_true(progress_far(receive) == COVEY_STEP_WAITING);
    land_when_held(1, COVEY_OK);
    assert_true(progress_far(receive) == COVEY_STEP_DONE);
    pattern_check(b.data, 0, 300);
    held_destroy(&a, &b);
}

Test(held, a_later_lane_is_announced_while_an_earlier_one_waits)
{
    end_setup setup = setup_for("");
    setup.options.signal_bytes = SLOT;
    test_end a, b;
    held_open(setup, &a, &b);
    post(&a, 0, 2 * SLOT);
    land_when_held(1, COVEY_OK);
    land_when_held(1, COVEY_OK); /* the second lane's counter */
    covey_channel_op *receive;
    covey_step step;
    assert_ok(covey_channel_receive_init(b.channel, b.data, 2 * SLOT, 0, &receive));
    assert_ok(covey_channel_progress(receive, &step));
    assert_true(step == COVEY_STEP_WAITING);
    land_when_held(0, COVEY_OK);
    land_when_held(0, COVEY_OK);
    assert_true(progress_far(receive) == COVEY_STEP_DONE);
    pattern_check(b.data, 0, 2 * SLOT);
    held_destroy(&a, &b);
}

Test(held, small_sends_wait_at_the_limit_of_writes)
{
    test_end a, b;
    held_open(setup_for(""), &a, &b);
    for (uint64_t i = 0; i < COVEY_CHANNEL_WRITES; i++)
        post(&a, i, 1);
    covey_channel_op *op;
    covey_view last = end_produce(&a, COVEY_CHANNEL_WRITES, 1);
    assert_ok(covey_channel_send_registered_init(a.channel, last, 0, &op));
    assert_true(progress_far(op) == COVEY_STEP_WAITING);
    held_release();
    assert_ok(covey_channel_finish(op));
    end_receive(&b, a.sent);
    held_destroy(&a, &b);
}

Test(held, a_counter_queues_behind_a_quarter_of_the_ring_at_most)
{
    end_setup setup = setup_for("");
    setup.options = (covey_channel_options){.size = sizeof setup.options, .ring_bytes = MEMORY};
    setup.options.depth = 8;
    test_end a, b;
    held_open(setup, &a, &b);
    post(&a, 0, MEMORY);
    assert_eventually(held_count() == 2);
    held_land(0, COVEY_OK);
    assert_eventually(held_count() == 3); /* the second slot, the first's counter, the third */
    held_land(1, COVEY_OK);
    end_receive(&b, MEMORY / 8);
    covey_channel_abort(a.channel); /* which ends the writes that have not started */
    held_release();
    assert_status(covey_channel_drain(a.channel, PATIENCE), COVEY_CANCELLED);
    held_destroy(&a, &b);
}

Test(held, a_failed_write_is_never_announced_and_the_drain_waits_for_the_rest)
{
    test_end a, b;
    held_open(setup_for(""), &a, &b);
    post(&a, 0, 10);
    post(&a, 10, 10);
    covey_channel_op *drain;
    assert_ok(covey_channel_drain_init(a.channel, 0, &drain));
    assert_eventually(held_count() == 2);
    held_land(0, COVEY_CORRUPT);
    assert_true(progress_far(drain) == COVEY_STEP_WAITING);
    held_release();
    assert_fails(covey_channel_finish(drain), COVEY_CORRUPT, "the test said so");
    assert_fails(covey_channel_receive(b.channel, b.data, 1, 0), COVEY_CANCELLED, "peer aborted");
    assert_status(end_close(&a), COVEY_CORRUPT);
    held_destroy(&a, &b);
}

/* A kernel that hears of the peer's failure may overwrite a source that is still being read. */
Test(held, nothing_is_announced_to_a_peer_that_has_given_up)
{
    test_end a, b;
    held_open(setup_for(""), &a, &b);
    post(&a, 0, 10);
    assert_eventually(held_count() == 1);
    post(&b, 0, 10);
    land_when_held(1, COVEY_CORRUPT);
    land_when_held(1, COVEY_OK); /* the news of it */
    assert_fails(covey_channel_send(a.channel, "x", 1, 0), COVEY_CANCELLED, "peer aborted");
    memset(a.data, 0xEE, 10);
    held_release();
    assert_status(end_close(&a), COVEY_CANCELLED);
    assert_true(covey_channel_receive(b.channel, b.data, 10, PATIENCE) != COVEY_OK);
    held_destroy(&a, &b);
}

/* ---- A seeded walk, in which one thread takes turns as sender, network and receiver ---- */

typedef struct {
    test_random *random;
    test_end a, b;
    uint64_t ring_bytes, total;
    covey_channel_op *send, *drain, *receive;
    uint64_t used; /* of the sender's memory, by sources that are not drained */
    uint64_t send_at, send_bytes, receive_bytes;
} walk;

static uint64_t walk_size(walk *self, uint64_t most)
{
    uint64_t bound = (uint64_t)4 * self->ring_bytes >> random_below(self->random, 10);
    uint64_t bytes = random_below(self->random, bound + 2);
    return bytes < most ? bytes : most;
}

static void walk_start_send(walk *self)
{
    uint64_t bytes = walk_size(self, self->total - self->a.sent);
    if (self->used + bytes > MEMORY || random_below(self->random, 8) == 0) {
        assert_ok(covey_channel_drain_init(self->a.channel, 0, &self->drain));
        return;
    }
    covey_view source = end_produce(&self->a, self->used, bytes);
    self->send_at = self->used;
    self->send_bytes = bytes;
    if (random_below(self->random, 2)) {
        self->used += bytes;
        assert_ok(covey_channel_send_registered_init(self->a.channel, source, 0, &self->send));
    } else {
        assert_ok(covey_channel_send_init(self->a.channel, self->a.data + source.offset, bytes, 0,
                                          &self->send));
    }
}

/* Every source is spoiled the moment that the channel says it may be. */
static void walk_sender(walk *self)
{
    if (!self->send && !self->drain) {
        walk_start_send(self);
        return;
    }
    covey_step step;
    assert_ok(covey_channel_progress(self->send ? self->send : self->drain, &step));
    if (step == COVEY_STEP_DONE)
        memset(self->a.data + self->send_at, 0xEE, self->send_bytes);
    if (step == COVEY_STEP_DRAINED) {
        memset(self->a.data, 0xEE, self->used);
        self->used = 0;
    }
    if (step >= COVEY_STEP_DONE)
        self->send = self->drain = NULL;
}

static void walk_receiver(walk *self)
{
    test_end *end = &self->b;
    if (!self->receive) {
        self->receive_bytes = walk_size(self, self->total - end->received);
        assert_ok(covey_channel_receive_init(end->channel, end->data, self->receive_bytes, PATIENCE,
                                             &self->receive));
    }
    covey_step step;
    assert_ok(covey_channel_progress(self->receive, &step));
    if (step != COVEY_STEP_DONE)
        return;
    pattern_check(end->data, end->received, self->receive_bytes);
    end->received += self->receive_bytes;
    self->receive = NULL;
}

static void walk_once(test_random *random)
{
    end_setup setup = setup_for("");
    uint64_t ring_log2 = 6 + random_below(random, 10), depth_log2 = random_below(random, 5);
    setup.options.ring_bytes = (uint64_t)1 << ring_log2;
    setup.options.depth = 1U << depth_log2;
    setup.options.lanes = 1U << random_below(random, depth_log2 + 1);
    setup.options.signal_bytes = setup.options.ring_bytes >> depth_log2 >> random_below(random, 3);
    walk self = {.random = random,
                 .ring_bytes = setup.options.ring_bytes,
                 .total = 40 * setup.options.ring_bytes};
    held_open(setup, &self.a, &self.b);
    /* Any of the three may be up to sixteen times slower than another. */
    uint64_t sender = 1 + random_below(random, 16), network = 1 + random_below(random, 16);
    uint64_t receiver = 1 + random_below(random, 16);
    while (self.b.received < self.total) {
        uint64_t turn = random_below(random, sender + network + receiver);
        if (turn < sender)
            walk_sender(&self);
        else if (turn < sender + receiver)
            walk_receiver(&self);
        else if (held_count())
            held_land(random_below(random, held_count()), COVEY_OK);
    }
    held_release();
    assert_ok(end_close(&self.a));
    held_destroy(&self.a, &self.b);
}

Test(property, any_mix_of_sends_arrives_whole_whatever_the_order_of_writes)
{
    test_random random = random_start();
    for (int round = 0; round < 40; round++)
        walk_once(&random);
}

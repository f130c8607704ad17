/* Ends that kernels drive. It is built twice: with script_gpu.c, and with script_threads.c. */
#include "rdma/channel/channel.h"
#include "tests/channel/ends.h"
#include "tests/channel/script.h"

#include <covey/cuda.h>

#define GPU COVEY_GPU(0)
#define BRIEFLY COVEY_MILLISECONDS(50)

static const uint64_t edge_sizes[] = EDGE_SIZES;
#define EDGES (sizeof edge_sizes / sizeof *edge_sizes)

/* Defines a test by direct stores, and one through the proxy. The body has `end_setup setup`. */
#define EACH_PATH(name)                                                                            \
    static void name##_body(end_setup setup);                                                      \
    Test(direct, name)                                                                             \
    {                                                                                              \
        name##_body(kernel_setup(""));                                                             \
    }                                                                                              \
    Test(proxy, name)                                                                              \
    {                                                                                              \
        name##_body(kernel_setup("tcp"));                                                          \
    }                                                                                              \
    static void name##_body(end_setup setup)

typedef struct {
    test_end end;
    covey_buffer *sources[2]; /* MEMORY bytes on the GPU, and two scripts */
    uint8_t *data;
    script *script;
    covey_device_channel *lent;
    bool direct;
} kernel_end;

static end_setup kernel_setup(const char *backend)
{
    if (script_obstacle())
        cr_skip_test("%s", script_obstacle());
    return setup_for(backend);
}

static kernel_end kernel_open(const end_setup *setup, test_child *other)
{
    kernel_end self = {.end = end_open(setup, other), .direct = !setup->backend[0]};
    assert_ok(covey_buffer_alloc(self.end.transport, MEMORY,
                                 COVEY_OPTIONS(covey_buffer_options, .device = GPU),
                                 &self.sources[0]));
    assert_ok(covey_buffer_alloc(self.end.transport, 2 * sizeof(script), NULL, &self.sources[1]));
    self.data = covey_buffer_data(self.sources[0]);
    self.script = covey_buffer_data(self.sources[1]);
    return self;
}

static script_line *line_add(kernel_end *self, script_line line)
{
    assert_true(self->script->count < SCRIPT_LINES);
    line.timeout = line.timeout ? line.timeout : PATIENCE;
    self->script->lines[self->script->count] = line;
    return &self->script->lines[self->script->count++];
}

#define LINE(self, ...) line_add(self, (script_line){.action = __VA_ARGS__})

static script_line *line_send(kernel_end *self, script_action action, uint64_t at, uint64_t bytes)
{
    LINE(self, DO_FILL, .data = self->data + at, .bytes = bytes, .value = self->end.sent);
    self->end.sent += bytes;
    return LINE(self, action, .data = self->data + at, .bytes = bytes);
}

static void line_receive(kernel_end *self, uint64_t at, uint64_t bytes)
{
    LINE(self, DO_RECEIVE, .data = self->data + at, .bytes = bytes);
    LINE(self, DO_CHECK, .data = self->data + at, .bytes = bytes, .value = self->end.received);
    self->end.received += bytes;
}

static void kernel_start(kernel_end *self)
{
    assert_ok(covey_channel_lend(
        self->end.channel, GPU,
        COVEY_OPTIONS(covey_lend_options, .sources = self->sources, .source_count = 2),
        &self->lent));
    assert_true(covey_channel_direct(self->end.channel) == self->direct);
    script_launch(self->lent, self->script);
}

static void kernel_await(kernel_end *self, const script_line *line)
{
    uint64_t index = (uint64_t)(line - self->script->lines);
    assert_eventually(__atomic_load_n(&self->script->done, __ATOMIC_ACQUIRE) > index);
}

static void script_check(script *lines)
{
    assert_true(lines->done == lines->count);
    for (size_t i = 0; i < lines->count; i++) {
        const script_line *line = &lines->lines[i];
        if (line->status != line->expected)
            test_fail(__FILE__, __LINE__, "line %zu, action %d: %s, not %s", i, (int)line->action,
                      covey_status_name(line->status), covey_status_name(line->expected));
    }
    lines->count = lines->done = 0;
}

static void kernel_finish(kernel_end *self, covey_status expected)
{
    covey_status status = covey_channel_reclaim(self->end.channel);
    script_check(self->script);
    assert_status(status, expected);
}

static void kernel_close(kernel_end *self, test_child *peer)
{
    assert_ok(end_close(&self->end));
    child_finish(peer);
    end_destroy(&self->end);
}

/* Receives each size twice and then sends it once, on the host. */
static void edge_peer(test_child *parent, void *setup)
{
    ((end_setup *)setup)->options.ring_device = COVEY_HOST;
    test_end end = end_open(setup, parent);
    for (size_t i = 0; i < EDGES; i++) {
        end_receive(&end, 2 * edge_sizes[i]);
        end_send(&end, edge_sizes[i]);
    }
    assert_ok(end_close(&end));
    end_destroy(&end);
}

static void edges_exchange(const end_setup *setup)
{
    test_child peer = child_start(edge_peer, setup, sizeof *setup);
    kernel_end self = kernel_open(setup, &peer);
    for (size_t i = 0; i < EDGES; i++) {
        line_send(&self, DO_SEND, i, edge_sizes[i]);
        LINE(&self, DO_SPOIL, .data = self.data, .bytes = MEMORY);
        line_send(&self, DO_SEND_REGISTERED, MEMORY - edge_sizes[i], edge_sizes[i]);
        LINE(&self, DO_SPOIL, .data = self.data, .bytes = MEMORY);
        line_receive(&self, 3 * i, edge_sizes[i]);
    }
    LINE(&self, DO_RECEIVE, .data = self.data, .bytes = 1, .expected = COVEY_STOPPED);
    kernel_start(&self);
    kernel_finish(&self, COVEY_OK);
    kernel_close(&self, &peer);
}

EACH_PATH(a_kernel_talks_to_a_host_end)
{
    edges_exchange(&setup);
}

EACH_PATH(a_host_end_writes_to_a_ring_on_the_gpu)
{
    setup.options.ring_device = GPU;
    edges_exchange(&setup);
}

static void kernel_receiver(test_child *parent, void *setup)
{
    kernel_end self = kernel_open(setup, parent);
    for (size_t i = 0; i < EDGES; i++)
        line_receive(&self, i, edge_sizes[i]);
    LINE(&self, DO_RECEIVE, .data = self.data, .bytes = 1, .expected = COVEY_STOPPED);
    kernel_start(&self);
    child_meet(parent);
    kernel_finish(&self, COVEY_OK);
    assert_ok(end_close(&self.end));
    end_destroy(&self.end);
}

EACH_PATH(a_kernel_posts_to_a_kernel_and_touches_no_staging)
{
    setup.options.ring_device = GPU;
    test_child peer = child_start(kernel_receiver, &setup, sizeof setup);
    kernel_end self = kernel_open(&setup, &peer);
    uint8_t *staging = covey_buffer_data(self.end.channel->staging);
    memset(staging, 0xA5, RING);
    const script_line *post = NULL;
    for (size_t i = 0; i < EDGES; i++)
        post = line_send(&self, DO_POST, self.end.sent, edge_sizes[i]);
    LINE(&self, DO_DRAIN);
    LINE(&self, DO_SPOIL, .data = self.data, .bytes = MEMORY);
    child_meet(&peer);
    kernel_start(&self);
    kernel_finish(&self, COVEY_OK);
    assert_true(post->step == COVEY_STEP_POSTED);
    for (size_t i = 0; i < RING; i++)
        assert_true(staging[i] == 0xA5);
    kernel_close(&self, &peer);
}

EACH_PATH(the_host_sends_from_gpu_memory_to_a_kernel)
{
    setup.options.ring_device = GPU;
    test_child peer = child_start(kernel_receiver, &setup, sizeof setup);
    kernel_end self = kernel_open(&setup, &peer);
    child_meet(&peer);
    for (size_t i = 0; i < EDGES; i++) {
        covey_view source = end_produce(&self.end, MEMORY - edge_sizes[i], edge_sizes[i]);
        source.buffer = self.sources[0];
        assert_ok(covey_cuda_copy(self.data, self.end.data, MEMORY));
        assert_ok(covey_channel_send_registered(self.end.channel, source, PATIENCE));
        assert_ok(covey_cuda_fill(self.data, 0xEE, MEMORY));
    }
    kernel_close(&self, &peer);
}

static uint64_t put_size(uint64_t turn)
{
    return COVEY_SMALL_PUT_BYTES + (turn <= 2);
}

static void turns_peer(test_child *parent, void *setup)
{
    test_end end = end_open(setup, parent);
    for (uint64_t turn = 1; turn <= 4; turn++) {
        end_receive(&end, RING + turn);
        assert_ok(covey_channel_wait_signal(end.channel, turn, PATIENCE));
        pattern_check((uint8_t *)covey_buffer_data(end.window) + turn, turn, put_size(turn));
        end_send(&end, RING + turn);
        assert_ok(covey_channel_put(end.channel, (covey_view){0}, 0, turn, PATIENCE));
    }
    assert_ok(end_close(&end));
    end_destroy(&end);
}

EACH_PATH(kernels_and_the_host_take_turns_on_one_end)
{
    test_child peer = child_start(turns_peer, &setup, sizeof setup);
    kernel_end self = kernel_open(&setup, &peer);
    test_end *end = &self.end;
    for (uint64_t turn = 1; turn <= 4; turn++) {
        end_send(end, RING + turn);
        pattern_fill(end->data, turn, put_size(turn));
        assert_ok(covey_channel_put(end->channel, (covey_view){end->memory, 0, put_size(turn), 0},
                                    turn, turn, PATIENCE));
        end_receive(end, RING + turn);
        assert_ok(covey_channel_wait_signal(end->channel, turn++, PATIENCE));

        line_send(&self, DO_SEND, 0, RING + turn);
        LINE(&self, DO_FILL, .data = self.data, .bytes = put_size(turn), .value = turn);
        LINE(&self, DO_PUT, .data = self.data, .bytes = put_size(turn), .offset = turn,
             .value = turn);
        line_receive(&self, 0, RING + turn);
        LINE(&self, DO_WAIT_SIGNAL, .value = turn);
        kernel_start(&self);
        assert_fails(covey_channel_send(end->channel, "x", 1, 0), COVEY_INVALID, "lent");
        kernel_finish(&self, COVEY_OK);
    }
    kernel_close(&self, &peer);
}

static void echo_peer(test_child *parent, void *setup)
{
    test_end end = end_open(setup, parent);
    for (uint64_t slot = 0; slot < MEMORY / 2 / SLOT; slot++) {
        end_receive(&end, SLOT);
        end_send(&end, SLOT);
    }
    assert_ok(end_close(&end));
    end_destroy(&end);
}

/* Both rings together hold less than the message, so neither block could finish alone. */
EACH_PATH(one_block_sends_while_another_receives)
{
    if (script_most_blocks() < 2)
        cr_skip_test("two blocks at once need a GPU");
    test_child peer = child_start(echo_peer, &setup, sizeof setup);
    kernel_end self = kernel_open(&setup, &peer);
    line_send(&self, DO_SEND, 0, MEMORY / 2);
    kernel_start(&self);
    script *sending = self.script++;
    line_receive(&self, MEMORY / 2, MEMORY / 2);
    script_launch(self.lent, self.script);
    kernel_finish(&self, COVEY_OK);
    script_check(sending);
    kernel_close(&self, &peer);
}

EACH_PATH(killing_the_receiver_ends_the_kernel_with_an_error)
{
    test_child peer = child_start(idle_peer, &setup, sizeof setup);
    kernel_end self = kernel_open(&setup, &peer);
    const script_line *filled = line_send(&self, DO_SEND, 0, RING);
    LINE(&self, DO_SEND, .data = self.data, .bytes = 1, .timeout = COVEY_FOREVER,
         .expected = COVEY_PEER_LOST);
    LINE(&self, DO_RECEIVE, .data = self.data, .bytes = 1, .expected = COVEY_PEER_LOST);
    LINE(&self, DO_PUT, .data = self.data, .bytes = 8, .expected = COVEY_PEER_LOST);
    LINE(&self, DO_WAIT_SIGNAL, .value = 1, .expected = COVEY_PEER_LOST);
    kernel_start(&self);
    kernel_await(&self, filled);
    child_kill(&peer);
    kernel_finish(&self, COVEY_PEER_LOST);
    end_destroy(&self.end);
}

static void aborted_peer(test_child *parent, void *setup)
{
    test_end end = end_open(setup, parent);
    assert_fails(covey_channel_wait_signal(end.channel, 99, PATIENCE), COVEY_CANCELLED,
                 "the peer aborted");
    child_meet(parent);
    end_destroy(&end);
}

EACH_PATH(misuse_and_deadlines_return_a_status)
{
    test_child peer = child_start(aborted_peer, &setup, sizeof setup);
    kernel_end self = kernel_open(&setup, &peer);
    uint8_t *data = self.data;
    LINE(&self, DO_SEND, .bytes = 1, .expected = COVEY_INVALID);
    LINE(&self, DO_WAIT_SIGNAL, .value = 1, .timeout = INT64_MIN, .expected = COVEY_DEADLINE);
    LINE(&self, DO_FINISH, .expected = COVEY_INVALID);
    LINE(&self, DO_POST, .data = data + 1, .bytes = MEMORY, .expected = COVEY_OUT_OF_BOUNDS);
    LINE(&self, DO_PUT, .data = data, .bytes = 2, .offset = WINDOW - 1,
         .expected = COVEY_OUT_OF_BOUNDS);
    LINE(&self, DO_PUT, .value = 5);
    LINE(&self, DO_PUT, .value = 4, .expected = COVEY_INVALID);
    LINE(&self, DO_RECEIVE, .data = data, .bytes = 1, .timeout = BRIEFLY,
         .expected = COVEY_DEADLINE);
    LINE(&self, DO_WAIT_SIGNAL, .value = 1, .timeout = BRIEFLY, .expected = COVEY_DEADLINE);
    LINE(&self, DO_SEND, .data = data, .bytes = MEMORY, .timeout = BRIEFLY,
         .expected = COVEY_DEADLINE);
    LINE(&self, DO_RECEIVE, .data = data, .bytes = 1, .expected = COVEY_CANCELLED);
    kernel_start(&self);
    child_meet(&peer); /* it hears of the abort before the reclaim */
    assert_fails(covey_channel_reclaim(self.end.channel), COVEY_CANCELLED, "by a kernel");
    script_check(self.script);
    end_destroy(&self.end);
    child_finish(&peer);
}

EACH_PATH(closing_a_lent_end_stops_its_kernel)
{
    test_child peer = child_start(aborted_peer, &setup, sizeof setup);
    kernel_end self = kernel_open(&setup, &peer);
    const script_line *started = line_send(&self, DO_SEND, 0, 1);
    LINE(&self, DO_WAIT_SIGNAL, .value = 1, .timeout = COVEY_FOREVER, .expected = COVEY_CANCELLED);
    kernel_start(&self);
    kernel_await(&self, started);
    assert_fails(end_close(&self.end), COVEY_CANCELLED, "lent to kernels");
    script_check(self.script);
    child_meet(&peer);
    child_finish(&peer);
    end_destroy(&self.end);
}

static void slot_receiver(test_child *parent, void *setup)
{
    test_end end = end_open(setup, parent);
    end_receive(&end, SLOT + 1);
    child_meet(parent);
    end_destroy(&end);
}

Test(proxy, a_stopped_peer_leaves_a_send_posted_and_not_drained)
{
    end_setup setup = kernel_setup("tcp");
    test_child peer = child_start(slot_receiver, &setup, sizeof setup);
    kernel_end self = kernel_open(&setup, &peer);
    const script_line *post = line_send(&self, DO_POST, 0, SLOT);
    const script_line *peek = LINE(&self, DO_PEEK_DRAIN);
    const script_line *second = LINE(&self, DO_DRAIN, .expected = COVEY_INVALID);
    line_send(&self, DO_SEND_REGISTERED, SLOT, 1); /* its own drain is not a second one */
    LINE(&self, DO_DRAIN, .expected = COVEY_INVALID);
    LINE(&self, DO_FINISH);
    LINE(&self, DO_SPOIL, .data = self.data, .bytes = SLOT + 1);
    process_stop(peer.pid);
    kernel_start(&self);
    kernel_await(&self, second);
    assert_true(post->step == COVEY_STEP_POSTED && peek->step == COVEY_STEP_WAITING);
    process_resume(peer.pid);
    kernel_finish(&self, COVEY_OK);
    child_meet(&peer);
    kernel_close(&self, &peer);
}

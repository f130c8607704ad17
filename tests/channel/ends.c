#include "tests/channel/ends.h"

#include "tests/channel/pattern.h"

#include <glob.h>
#include <inttypes.h>
#include <stdio.h>

typedef struct {
    uint8_t bytes[COVEY_CHANNEL_BIND_BYTES];
    size_t length;
} offer;

end_setup setup_for(const char *backend)
{
    if (strcmp(backend, "verbs") == 0) {
        glob_t devices;
        bool found = glob("/sys/class/infiniband/*", 0, NULL, &devices) == 0;
        globfree(&devices);
        if (!found)
            cr_skip_test("no RDMA device: run it under scripts/with-softroce");
    }
    end_setup setup = {.options = {.size = sizeof setup.options,
                                   .ring_bytes = RING,
                                   .depth = RING / SLOT,
                                   .lanes = 2,
                                   .signal_bytes = SLOT / 2}};
    (void)snprintf(setup.backend, sizeof setup.backend, "%s", backend);
    return setup;
}

test_end end_create(const end_setup *setup)
{
    test_end end = {0};
    const char *backend = setup->backend[0] ? setup->backend : NULL;
    assert_ok(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .backend = backend),
                                     &end.transport));
    assert_ok(covey_buffer_alloc(end.transport, WINDOW, NULL, &end.window));
    assert_ok(covey_buffer_alloc(end.transport, MEMORY, NULL, &end.memory));
    end.data = covey_buffer_data(end.memory);
    covey_channel_options options = setup->options;
    options.window = end.window;
    assert_ok(covey_channel_create(end.transport, &options, &end.channel));
    return end;
}

covey_status end_connect_to(test_end *end, test_end *other)
{
    offer theirs;
    assert_ok(covey_channel_bind(other->channel, theirs.bytes, &theirs.length));
    return covey_finish(covey_channel_connect(end->channel, theirs.bytes, theirs.length, PATIENCE));
}

void ends_open(const end_setup *setup, test_end *a, test_end *b)
{
    *a = end_create(setup);
    *b = end_create(setup);
    assert_ok(end_connect_to(a, b));
    assert_ok(end_connect_to(b, a));
}

test_end end_open(const end_setup *setup, test_child *other)
{
    test_end end = end_create(setup);
    offer ours = {0}, theirs;
    assert_ok(covey_channel_bind(end.channel, ours.bytes, &ours.length));
    child_send(other, &ours, sizeof ours);
    child_receive(other, &theirs, sizeof theirs);
    assert_ok(
        covey_finish(covey_channel_connect(end.channel, theirs.bytes, theirs.length, PATIENCE)));
    child_meet(other);
    return end;
}

covey_status end_close(test_end *end)
{
    covey_channel *channel = end->channel;
    end->channel = NULL;
    return covey_finish(covey_channel_close(channel, PATIENCE));
}

void end_destroy(test_end *end)
{
    (void)end_close(end);
    covey_transport_destroy(end->transport);
}

void pattern_fill(uint8_t *data, uint64_t position, uint64_t bytes)
{
    for (uint64_t i = 0; i < bytes; i++)
        data[i] = pattern_at(position + i);
}

void pattern_check(const uint8_t *data, uint64_t position, uint64_t bytes)
{
    for (uint64_t i = 0; i < bytes; i++) {
        if (data[i] != pattern_at(position + i))
            test_fail(__FILE__, __LINE__, "byte %" PRIu64 " is wrong", position + i);
    }
}

covey_view end_produce(test_end *end, uint64_t at, uint64_t bytes)
{
    pattern_fill(end->data + at, end->sent, bytes);
    end->sent += bytes;
    return (covey_view){end->memory, at, bytes, COVEY_READ};
}

void end_send(test_end *end, uint64_t bytes)
{
    do {
        uint64_t part = bytes < MEMORY ? bytes : MEMORY;
        (void)end_produce(end, 0, part);
        assert_ok(covey_channel_send(end->channel, end->data, part, PATIENCE));
        memset(end->data, 0xEE, part);
        bytes -= part;
    } while (bytes);
}

/* Into memory of exactly that size, so that a sanitizer sees a byte too many. */
void end_receive(test_end *end, uint64_t bytes)
{
    uint8_t *data = malloc(bytes ? bytes : 1);
    assert_true(data);
    assert_ok(covey_channel_receive(end->channel, data, bytes, PATIENCE));
    pattern_check(data, end->received, bytes);
    end->received += bytes;
    free(data);
}

void idle_peer(test_child *parent, void *setup)
{
    test_end end = end_open(setup, parent);
    char nothing;
    assert_true(!child_try_receive(parent, &nothing, 1));
    end_destroy(&end);
}

covey_step progress_far(covey_channel_op *op)
{
    covey_step step;
    do
        assert_ok(covey_channel_progress(op, &step));
    while (step == COVEY_STEP_PROGRESSED);
    return step;
}

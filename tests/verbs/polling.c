/* Threads that wait for a write take its completion themselves, and need no event thread. */
#include "rdma/channel/channel.h"
#include "rdma/channel/proxy.h"

#include "tests/verbs/owner.h"

static void polling_start(void)
{
    need_guest();
    setenv("COVEY_SPIN", "1s", 1);
}

TestSuite(polling, .init = polling_start);

Test(polling, a_waiter_ends_its_own_write)
{
    hosts_start((host_setup){.devices = "rxe0"}, (host_setup){.devices = "rxe0"});
    covey_handle target = owner_renew(4096);
    covey_buffer *source = buffer_new(4096);
    assert_ok(covey_finish(write_pattern(source, &target, 1)));
    rig.events_held = true;
    covey_future *write = write_pattern(source, &target, 2);
    /* Each wait polls anew, in case the machine has slept through the last. */
    assert_eventually(covey_wait_for(write, COVEY_SECONDS(1)) == COVEY_OK);
    rig.events_held = false;
    covey_future_release(write);
    cr_assert(owner_ask((order){CHECK, 2}));
    owner_finish();
}

typedef struct {
    covey_transport *transport;
    covey_buffer *buffer;
    covey_channel *channel;
    uint8_t bind[COVEY_CHANNEL_BIND_BYTES];
    size_t bind_length;
} channel_end;

static void end_open(channel_end *end)
{
    transport_start("rxe0");
    end->transport = transport;
    end->buffer = buffer_new(4096);
    assert_ok(covey_channel_create(
        transport, COVEY_OPTIONS(covey_channel_options, .window = end->buffer), &end->channel));
    assert_ok(covey_channel_bind(end->channel, end->bind, &end->bind_length));
}

/* The peer's signal is written only once the bytes have completed, which the proxy must notice. */
Test(polling, the_channel_proxy_ends_its_own_writes)
{
    channel_end near, far;
    end_open(&near);
    end_open(&far);
    covey_future *connecting = covey_channel_connect(near.channel, far.bind, far.bind_length, 0);
    assert_ok(covey_finish(covey_channel_connect(far.channel, near.bind, near.bind_length, 0)));
    assert_ok(covey_finish(connecting));
    assert_ok(covey_channel_put(near.channel, covey_buffer_view(near.buffer), 0, 1, 0));
    assert_ok(covey_channel_drain(near.channel, 0));
    assert_ok(covey_channel_wait_signal(far.channel, 1, 0));

    channel_proxy proxy = {
        .sender = &near.channel->sender, .sources = {near.buffer}, .spin = COVEY_SECONDS(1)};
    uint64_t posted = sender_posted(proxy.sender);
    assert_ok(proxy_start(&proxy));
    rig.events_held = true;
    pattern_fill(covey_buffer_data(near.buffer), 4096, 1);
    /* What a kernel would store. */
    covey_request *request = &proxy.sender->board->requests[posted % COVEY_CHANNEL_WRITES];
    request->source = 0;
    request->source_offset = request->target_offset = 0;
    request->bytes = 4096;
    request->counter = COVEY_COUNTER_SIGNAL;
    request->value = 2;
    __atomic_store_n(&request->number, posted + 1, __ATOMIC_RELEASE);
    assert_ok(covey_channel_wait_signal(far.channel, 2, 0));
    rig.events_held = false;
    cr_assert(pattern_holds(covey_buffer_data(far.buffer), 4096, 1));

    proxy_stop(&proxy);
    covey_future *closing = covey_channel_close(near.channel, 0);
    assert_ok(covey_finish(covey_channel_close(far.channel, 0)));
    assert_ok(covey_finish(closing));
    covey_transport_destroy(near.transport);
    covey_transport_destroy(far.transport);
}

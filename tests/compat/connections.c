/* The handshake, and the three framings that follow it. */
#include "actor/request.h"
#include "actors/inspect/packet.h"
#include "base/clock.h"
#include "base/handshake.h"
#include "net/link.h"
#include "rdma/core/frames.h"
#include "tests/compat/stored.h"

#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>

#define NONCE_BYTES 32

static void handshake_prepare(handshake *state, bool dialer)
{
    shared_secret secret;
    assert_ok(secret_load(test_secret_file("a secret that is on record\n"), &secret));
    assert_ok(handshake_begin(state, &secret, PURPOSE_ACTORS, dialer));
    memset(state->out + HANDSHAKE_HELLO_BYTES - NONCE_BYTES, dialer ? 'd' : 'l', NONCE_BYTES);
}

static void handshake_pass(const handshake *from, handshake *to)
{
    size_t count = from->ready - to->received;
    memcpy(to->in + to->received, from->out + to->received, count);
    assert_ok(handshake_advance(to, count));
}

Test(connections, the_handshake_is_as_stored)
{
    handshake dialer, listener;
    handshake_prepare(&dialer, true);
    handshake_prepare(&listener, false);
    handshake_pass(&listener, &dialer);
    handshake_pass(&dialer, &listener);
    handshake_pass(&listener, &dialer);
    assert_true(dialer.received == sizeof dialer.in && listener.received == sizeof listener.in);
    assert_stored("handshake-dialer", dialer.out, dialer.ready);
    assert_stored("handshake-listener", listener.out, listener.ready);
}

/* ---- Links between actors ---- */

typedef struct {
    event_loop *loop;
    int ends[2];
    net_link *link;
    sem_t arrived;
    frame_header header;
    uint8_t last_byte;
    char text[16];
} link_rig;

static void on_frame(void *arg, net_link *link, const frame *content)
{
    (void)link;
    link_rig *rig = arg;
    rig->header = content->header;
    rig->last_byte = content->payload.data[content->payload.length - 1];
    (void)snprintf(rig->text, sizeof rig->text, "%s", frame_text(content));
    sem_post(&rig->arrived);
}

static void on_broken(void *arg, net_link *link, const char *cause)
{
    (void)arg, (void)link;
    test_fail(__FILE__, __LINE__, "the link broke: %s", cause);
}

static void open_on_loop(void *arg)
{
    static const link_events events = {on_frame, on_broken};
    link_rig *rig = arg;
    assert_ok(link_open(rig->loop, rig->ends[0], &events, rig, &rig->link));
}

static void close_on_loop(void *arg)
{
    link_close(((link_rig *)arg)->link);
}

/* A request goes out, whose first `head_bytes` are on record and whose payload is all 'p'. */
static void request_goes_both_ways(const char *name, size_t head_bytes, size_t payload_bytes)
{
    static uint8_t payload[40000];
    memset(payload, 'p', sizeof payload);
    link_rig rig = {0};
    sem_init(&rig.arrived, 0, 0);
    sockets_open(rig.ends);
    assert_ok(loop_create("loop", &rig.loop));
    loop_call(rig.loop, open_on_loop, &rig);

    frame sent = {.header = {.kind = FRAME_REQUEST,
                             .operation = OPERATION_STOP,
                             .flags = FRAME_FOR_STREAM,
                             .status = COVEY_FULL,
                             .target = 0x1112131415161718,
                             .sender = 0x2122232425262728,
                             .call = 0x3132333435363738},
                  .meta = frame_meta_of("a.Type"),
                  .payload = {.data = payload, .length = payload_bytes}};
    assert_ok(link_send(rig.link, &sent, ORDER_NONE));
    stored_write(rig.ends[1], assert_stored_comes(name, rig.ends[1], head_bytes));
    stored_write(rig.ends[1], (stored_bytes){payload, payload_bytes});

    assert_eventually(sem_trywait(&rig.arrived) == 0);
    sent.header.meta_length = sizeof "a.Type";
    sent.header.payload_length = (uint32_t)payload_bytes;
    cr_assert_arr_eq(&rig.header, &sent.header, sizeof rig.header);
    cr_assert_str_eq(rig.text, "a.Type");
    cr_assert_eq(rig.last_byte, 'p');

    loop_call(rig.loop, close_on_loop, &rig);
    loop_stop(rig.loop);
    loop_drain(rig.loop);
    loop_release(rig.loop);
    close(rig.ends[1]);
}

Test(connections, a_link_frame_is_as_stored)
{
    request_goes_both_ways("link-frame", 40 + sizeof "a.Type", 3);
}

Test(connections, a_link_fragment_is_as_stored)
{
    request_goes_both_ways("link-fragment", 80 + sizeof "a.Type", 40000);
}

/* ---- Messages after their lengths ---- */

static const Covey__Raw *sample(void)
{
    static Covey__Raw message = COVEY__RAW__INIT;
    message.type = "a.Type";
    return &message;
}

Test(connections, a_transport_frame_is_as_stored)
{
    int ends[2];
    sockets_open(ends);
    frame_queue out = {0}, in = {0};
    assert_ok(frames_add(&out, &sample()->base, NULL, 0));
    cr_assert_eq(frames_send(&out, ends[0]), 0);
    stored_bytes then = assert_stored_waits("transport-frame", ends[1]);

    stored_write(ends[1], then);
    const uint8_t *body;
    size_t length;
    cr_assert_eq(frames_receive(&in, ends[0], then.length), 0);
    assert_ok(frames_next(&in, &body, &length));
    Covey__Raw *message = covey__raw__unpack(NULL, length, body);
    cr_assert(message && strcmp(message->type, sample()->type) == 0);
    covey__raw__free_unpacked(message, NULL);
    frames_clear(&out);
    frames_clear(&in);
}

Test(connections, a_launcher_packet_is_as_stored)
{
    int ends[2];
    sockets_open(ends);
    assert_ok(packet_send(ends[0], &sample()->base, COVEY_FOREVER));
    stored_write(ends[1], assert_stored_waits("launcher-packet", ends[1]));
    arena memory = {0};
    Covey__Raw *message;
    assert_ok(packet_receive(ends[0], &covey__raw__descriptor, clock_now(), &memory, &message));
    cr_assert_str_eq(message->type, sample()->type);
    arena_clear(&memory);
}

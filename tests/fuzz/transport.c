/*
 * What a peer that has proved the secret sends to a transport: on its control connection, and on a
 * lane of `tcp`. Steps:
 *   c MESSAGE       a control message; the first is the wire.TransportHello
 *   e BYTES         the last bytes of the control connection, with no length put before them
 *   s               opens the data connection of the lane that the transport offered last
 *   d BYTES         sent on that
 *   W, R, A GENERATION OFFSET BYTES   the transport writes to, reads or adds to buffer 5 of peer 7
 *   N TAG           it waits for a notification
 *   D, G            it drops its writable buffer, or revokes the grant of that
 *
 * $0 is the transport, $1 its writable buffer, $2 a read-only one, $3 the grant's generation, and
 * $4 the number of its latest request.
 */
#include "rdma/engine/transport.h"
#include "conn/handshake.h"
#include "tests/fuzz/exits.h"
#include "tests/fuzz/feed.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"
#include "wire/transport.pb-c.h"

#include <covey/transport.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define PEER 7
#define BUFFER_BYTES 4096
#define MOST_FUTURES 16
#define FIRST_BARRIER 0xba221e2000000000
#define UNTOUCHED 0xa5

/* The kernel writes to these, where no sanitizer looks. */
static struct {
    _Alignas(8) uint8_t before[BUFFER_BYTES], writable[BUFFER_BYTES];
    uint8_t between[BUFFER_BYTES], read_only[BUFFER_BYTES], after[BUFFER_BYTES];
} memory;

static const shared_secret secret = {{1, 2, 3}};

typedef struct {
    covey_transport *transport;
    covey_buffer *writable;
    covey_grant *grant;
    covey_future *futures[MOST_FUTURES + 2];
    size_t future_count;
    int control, data;
    bool greeted, answered, over;   /* we have said hello; it has; it has left */
    bool lane_closed, lane_refused; /* and for a fault of ours, rather than our closing it */
    uint64_t barrier, token;
    script step;
} subject;

/* ---- The peer's connections ---- */

/* libFuzzer's timer interrupts system calls. */
static bool move_all(int socket, void *bytes, size_t length, bool sends)
{
    for (ssize_t count; length; bytes = (char *)bytes + count, length -= (size_t)count) {
        count = TEMP_FAILURE_RETRY(sends ? send(socket, bytes, length, MSG_NOSIGNAL)
                                         : recv(socket, bytes, length, 0));
        if (count <= 0)
            return false;
    }
    return true;
}

static bool receive_all(int socket, void *bytes, size_t length)
{
    return move_all(socket, bytes, length, false);
}

static void frame_send(int socket, void *bytes, size_t length)
{
    move_all(socket, &(uint32_t){(uint32_t)length}, sizeof(uint32_t), true);
    move_all(socket, bytes, length, true);
}

static void message_send(int socket, const ProtobufCMessage *message)
{
    uint8_t bytes[64];
    frame_send(socket, bytes, protobuf_c_message_pack(message, bytes));
}

static int connection_open(const subject *self)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length =
        sprintf(address.sun_path + 1, "covey-%016" PRIx64, covey_transport_id(self->transport));
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    expect(__real_connect(fd, (struct sockaddr *)&address,
                          offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0);
    handshake side;
    expect_ok(handshake_begin(&side, &secret, PURPOSE_TRANSPORT_LOCAL, true));
    while (side.received < sizeof side.in) {
        size_t at = side.received, count = side.ready - at;
        expect(move_all(fd, side.out + at, count, true));
        expect(receive_all(fd, side.in + at, count));
        expect_ok(handshake_advance(&side, count));
    }
    return fd;
}

/* Returns whether it is the answer to the barrier. */
static bool message_hear(subject *self, const uint8_t *bytes, size_t length)
{
    Wire__TransportMessage *heard = wire__transport_message__unpack(NULL, length, bytes);
    expect(heard);
    Wire__TransportMessage__BodyCase body = heard->body_case;
    self->over |= body == WIRE__TRANSPORT_MESSAGE__BODY_LEAVE;
    if (body == WIRE__TRANSPORT_MESSAGE__BODY_LANE && heard->lane->offer.len == sizeof self->token)
        memcpy(&self->token, heard->lane->offer.data, sizeof self->token);
    if (body == WIRE__TRANSPORT_MESSAGE__BODY_LANE && heard->lane->epoch % 2 == 0) {
        self->lane_closed = true;
        self->lane_refused = strstr(heard->lane->fault, "the peer ");
    }
    if (body == WIRE__TRANSPORT_MESSAGE__BODY_REQUEST)
        self->step.variables[4] = heard->request->number;
    bool passed =
        body == WIRE__TRANSPORT_MESSAGE__BODY_REPLY && heard->reply->number == self->barrier;
    wire__transport_message__free_unpacked(heard, NULL);
    return passed;
}

static bool message_await(subject *self)
{
    uint32_t length = 0;
    self->over = !receive_all(self->control, &length, sizeof length);
    uint8_t *bytes = malloc(length + 1);
    self->over |= !receive_all(self->control, bytes, length);
    bool passed = !self->over && self->answered && message_hear(self, bytes, length);
    self->answered = true;
    free(bytes);
    return passed;
}

/* They send the requests that the next step may answer. */
static void copiers_await(subject *self)
{
    work_queue *copiers = &self->transport->copiers;
    for (bool busy = true; busy;) {
        pthread_mutex_lock(&copiers->lock);
        busy = copiers->waiting || copiers->idle < copiers->started;
        pthread_mutex_unlock(&copiers->lock);
        if (busy)
            usleep(10);
    }
}

/* A flush of the host is answered once the setup thread has done all that came before it. */
static void barrier_pass(subject *self)
{
    Wire__TransportRequest flush = WIRE__TRANSPORT_REQUEST__INIT;
    flush.number = ++self->barrier;
    flush.device = COVEY_HOST;
    Wire__TransportMessage message = WIRE__TRANSPORT_MESSAGE__INIT;
    message.body_case = WIRE__TRANSPORT_MESSAGE__BODY_REQUEST;
    message.request = &flush;
    if (!self->greeted || self->over)
        return;
    message_send(self->control, &message.base);
    while (!self->over && !message_await(self))
        continue;
    copiers_await(self);
}

static void data_socket_connect(subject *self)
{
    Wire__TransportHello hello = WIRE__TRANSPORT_HELLO__INIT;
    hello.from = PEER;
    hello.to = covey_transport_id(self->transport);
    hello.data_socket = self->token;
    if (self->data >= 0)
        close(self->data);
    self->data = connection_open(self);
    message_send(self->data, &hello.base);
    feed(self->data, NULL, 0);
}

/* ---- The transport's own part ---- */

static void subject_start(subject *self)
{
    *self = (subject){.data = -1, .barrier = FIRST_BARRIER};
    memset(&memory, UNTOUCHED, sizeof memory);
    /* The keys of `shm` are addresses, which a peer is trusted with. */
    expect_ok(covey_transport_create(
        COVEY_OPTIONS(covey_transport_options, .secret = secret.bytes, .backend = "tcp"),
        &self->transport));
    covey_buffer *read_only;
    expect_ok(covey_buffer_register(self->transport, memory.writable, BUFFER_BYTES, NULL,
                                    &self->writable));
    expect_ok(covey_buffer_register(self->transport, memory.read_only, BUFFER_BYTES,
                                    COVEY_OPTIONS(covey_buffer_options, .access = COVEY_READ),
                                    &read_only));
    expect_ok(covey_grant_create(self->writable, PEER, (covey_span[]){{64, 64}, {256, 8}}, 2, 0,
                                 &self->grant));
    uint64_t *variables = self->step.variables;
    variables[0] = covey_transport_id(self->transport);
    variables[1] = covey_buffer_handle(self->writable)->id;
    variables[2] = covey_buffer_handle(read_only)->id;
    variables[3] = covey_grant_handle(self->grant)->generation;
    self->control = connection_open(self);
}

static covey_future *transfer_start(subject *self)
{
    const script *line = &self->step;
    covey_handle remote = {.owner = PEER,
                           .access = COVEY_READ | COVEY_WRITE,
                           .id = 5,
                           .generation = script_number(line, 0),
                           .bytes = 1 << 20,
                           .device = COVEY_HOST};
    uint64_t offset = script_number(line, 1), bytes = script_number(line, 2);
    covey_view local = {self->writable, 0, bytes, 0};
    if (line->command == 'A')
        return covey_fetch_add(self->transport, &remote, offset, bytes, NULL);
    if (line->command == 'R')
        return covey_read(local, &remote, offset, NULL);
    return covey_write(local, &remote, offset,
                       COVEY_OPTIONS(covey_transfer_options, .notify = &(covey_notification){0}));
}

static covey_future *operation_start(subject *self)
{
    char command = self->step.command;
    covey_future *future = NULL;
    if (command == 'D' && self->writable) {
        future = covey_buffer_drop(self->writable, COVEY_FOREVER);
        self->writable = NULL;
    } else if (command == 'G' && self->grant) {
        future = covey_grant_revoke(self->grant, COVEY_FOREVER);
        self->grant = NULL;
    } else if (self->future_count >= MOST_FUTURES) {
        return NULL;
    } else if (command == 'N') {
        future = covey_wait_for_write(self->transport, script_number(&self->step, 0), 1, NULL, 0,
                                      COVEY_FOREVER);
    } else if (self->writable && (command == 'W' || command == 'R' || command == 'A')) {
        future = transfer_start(self);
    }
    return future;
}

static bool step_run(subject *self)
{
    const script *line = &self->step;
    covey_future *future;
    if (line->command == 'd')
        return self->data >= 0 && feed(self->data, line->bytes, line->length);
    if (line->command == 'c') {
        frame_send(self->control, line->bytes, line->length);
        self->greeted = true;
    } else if (line->command == 'e') {
        feed(self->control, line->bytes, line->length);
        shutdown(self->control, SHUT_WR);
        self->over = true;
    } else if (line->command == 's' && self->token) {
        data_socket_connect(self);
    } else if ((future = operation_start(self))) {
        self->futures[self->future_count++] = future;
    }
    barrier_pass(self);
    return !self->over;
}

static bool script_run(subject *self, const char *input, size_t size, char command)
{
    bool sound = true;
    self->step.at = input;
    self->step.end = input + size;
    while (script_next(&self->step)) {
        self->step.command = command ? command : self->step.command;
        sound &= step_run(self);
    }
    return sound;
}

/* Whatever the peer said, every future ends, and only what it may write has changed. */
static void subject_end(subject *self)
{
    if (self->data >= 0)
        close(self->data);
    close(self->control);
    covey_transport_destroy(self->transport);
    for (size_t i = 0; i < self->future_count; i++) {
        expect(covey_wait_for(self->futures[i], 0) != COVEY_PENDING);
        covey_future_release(self->futures[i]);
    }
    const uint8_t *bytes = (const uint8_t *)&memory;
    memset(memory.writable, UNTOUCHED, sizeof memory.writable);
    expect(*bytes == UNTOUCHED && memcmp(bytes, bytes + 1, sizeof memory - 1) == 0);
}

bool fuzz_control(const char *input, size_t size)
{
    subject self;
    subject_start(&self);
    bool sound = script_run(&self, input, size, 0);
    subject_end(&self);
    return sound;
}

/* Every step is a `d`, on a lane with key 1 to the writable buffer and key 2 to the other. */
bool fuzz_lanes(const char *input, size_t size)
{
    static const char opening[] = "c 1#7 2#$0\n"
                                  "c 6{1\"tcp\" 2{w1}}\n"
                                  "c 7{1\"tcp\" 3=1 5{0}}\n"
                                  "c 7{1\"tcp\" 3=1 4=1}\n"
                                  "c 8{1=$1 2=1 3\"tcp\"}\n"
                                  "c 8{1=$2 2=1 3\"tcp\"}\n"
                                  "s";
    subject self;
    subject_start(&self);
    expect(script_run(&self, opening, strlen(opening), 0) && self.data >= 0);
    script_run(&self, input, size, 'd');
    shutdown(self.data, SHUT_WR);
    while (!self.lane_closed && !self.over)
        message_await(&self);
    barrier_pass(&self);
    expect(!self.over); /* a bad lane costs only itself */
    subject_end(&self);
    return !self.lane_refused;
}

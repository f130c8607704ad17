#include "conn/packet.h"
#include "tests/support/support.h"

#include <covey/covey.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

static conn_stream *sender, *receiver;
static framer out, in;

static void streams_open(void)
{
    int ends[2];
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    assert_ok(conn_stream_create(ends[0], &sender));
    assert_ok(conn_stream_create(ends[1], &receiver));
}

static void streams_close(void)
{
    conn_stream_close(sender);
    conn_stream_close(receiver);
    framer_clear(&out);
    framer_clear(&in);
}

TestSuite(framer, .init = streams_open, .fini = streams_close);

Test(framer, keeps_frames_whole_however_the_bytes_are_cut)
{
    enum {
        FRAMES = 300,
        STEP = 37,
        READ_BYTES = 1001
    };
    for (size_t i = 0; i < FRAMES; i++)
        memset(framer_add(&out, i * STEP), (int)i, i * STEP);
    uint64_t mark = framer_mark(&out);
    cr_assert_eq(framer_send(&out, sender), EAGAIN);
    cr_assert_lt(out.consumed, mark);
    for (size_t i = 0; i < FRAMES; i++) {
        const uint8_t *body;
        size_t length;
        while (framer_next(&in, SIZE_MAX, &body, &length) == COVEY_PENDING) {
            (void)framer_send(&out, sender);
            cr_assert_eq(framer_receive(&in, receiver, READ_BYTES, NULL), 0);
        }
        cr_assert_eq(length, i * STEP);
        cr_assert(!length || (*body == (uint8_t)i && memcmp(body, body + 1, length - 1) == 0));
    }
    cr_assert_eq(out.consumed, mark);
}

Test(framer, carries_descriptors_in_order)
{
    int fds[] = {open("/dev/null", O_RDONLY), open("/dev/null", O_WRONLY)};
    Covey__Ref message = COVEY__REF__INIT;
    message.process = 1;
    assert_ok(framer_add_message(&out, &message.base, NULL, 0));
    assert_ok(framer_add_message(&out, &message.base, fds, 2));
    cr_assert_eq(framer_send(&out, sender), 0);
    cr_assert_eq(fcntl(fds[0], F_GETFD), -1);
    while (framer_receive(&in, receiver, 1024, NULL) == 0)
        continue;
    cr_assert_eq(framer_fd_count(&in), 2);
    for (int mode = O_RDONLY; mode <= O_WRONLY; mode++) {
        int fd = framer_next_fd(&in);
        cr_assert_eq(fcntl(fd, F_GETFL) & O_ACCMODE, mode);
        close(fd);
    }
}

Test(framer, refuses_a_length_over_the_limit_before_the_body_comes)
{
    cr_assert_eq(write(sender->fd, &(frame_prefix){LONGEST_PACKET + 1}, 4), 4);
    arena memory = {0};
    Covey__Ref *message;
    assert_status(packet_receive(receiver, &covey__ref__descriptor, 0, &memory, &message),
                  COVEY_CORRUPT);
}

Test(framer, reads_no_byte_beyond_a_packet)
{
    Covey__Ref sent = COVEY__REF__INIT, *got;
    for (sent.process = 1; sent.process <= 2; sent.process++)
        assert_ok(packet_send(sender, &sent.base, 0));
    arena memory = {0};
    for (uint64_t process = 1; process <= 2; process++) {
        assert_ok(packet_receive(receiver, &covey__ref__descriptor, 0, &memory, &got));
        cr_assert_eq(got->process, process);
    }
    assert_status(packet_receive(receiver, &covey__ref__descriptor, 0, &memory, &got),
                  COVEY_DEADLINE);
    conn_stream_shutdown(sender, SHUT_WR);
    assert_status(packet_receive(receiver, &covey__ref__descriptor, 0, &memory, &got),
                  COVEY_PEER_LOST);
    arena_clear(&memory);
}

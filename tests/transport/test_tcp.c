/* A data stream of `tcp` that breaks, or on which the peer says what is not so. */
#include "rdma/backends/tcp/frame.h"
#include "rdma/peer/peer.h"
#include "tests/transport/rig.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* Between two processes on one host, only the data streams are TCP connections. */
static int data_socket_find(void)
{
    for (int fd = 3;; fd++) {
        struct sockaddr_storage address = {0};
        assert_true(fd < 200);
        if (getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0 &&
            address.ss_family != AF_UNIX)
            return fd;
    }
}

Test(tcp, a_stream_that_breaks_mid_transfer_costs_no_byte)
{
    setenv("TEST_BACKEND", "tcp", 1);
    pair_start();
    covey_buffer *source = side_buffer(&here, 32 * MIB, 0, 1);
    covey_handle target = far_buffer(&far, 32 * MIB, 0, 0);
    assert_ok(covey_finish(covey_write(view_of(source, 1, 8 * MIB), &target, 0, NULL)));
    process_stop(far.child.pid);
    covey_future *write = covey_write(covey_buffer_view(source), &target, 0, NULL);
    cr_assert_eq(shutdown(data_socket_find(), SHUT_RDWR), 0);
    process_resume(far.child.pid);
    assert_ok(covey_finish(write));
    cr_assert(far_holds(&far, &target, 0, 32 * MIB, 1, 0));
    pair_finish();
}

static void data_socket_send(side *there, test_child *parent, const void *arg)
{
    (void)arg;
    framer out = {0};
    conn_stream to = {.fd = parent->socket, .is_unix = true};
    int fd = dup(data_socket_find());
    /* The test orders the lane's close after this dup(); the lock shows that to TSan. */
    (void)covey_transport_connected(there->transport, 0);
    assert_ok(framer_add_message(&out, &WIRE_MESSAGE(PING, ping, true)->base, &fd, 1));
    assert_true(framer_send(&out, &to) == 0);
    framer_clear(&out);
}

/* The far end's side of the one stream. */
static int data_socket_receive(void)
{
    framer in = {0};
    conn_stream from = {.fd = far.child.socket, .is_unix = true};
    far_run(&far, data_socket_send, "", 1);
    cr_assert(conn_stream_wait(&from, POLLIN, COVEY_FOREVER));
    cr_assert_eq(framer_receive(&in, &from, KIB, NULL), 0);
    int fd = framer_next_fd(&in);
    framer_clear(&in);
    return fd;
}

Test(tcp, an_answer_to_a_write_that_is_not_sent_whole_is_not_believed)
{
    setenv("TEST_BACKEND", "tcp", 1);
    setenv("COVEY_TCP_STREAMS", "1", 1);
    setenv("COVEY_LEASE", "2m", 1);
    pair_start();
    covey_buffer *source = side_buffer(&here, MIB, 0, 1);
    covey_handle target = far_buffer(&far, MIB, 0, 0);
    assert_ok(covey_finish(covey_write(view_of(source, 0, 8), &target, 0, NULL)));
    int ours = data_socket_find(), theirs = data_socket_receive(), small = 16384;
    cr_assert_eq(setsockopt(ours, SOL_SOCKET, SO_SNDBUF, &small, sizeof small), 0);
    cr_assert_eq(setsockopt(theirs, SOL_SOCKET, SO_RCVBUF, &small, sizeof small), 0);
    process_stop(far.child.pid);

    covey_future *move = covey_write(covey_buffer_view(source), &target, 0, NULL);
    assert_eventually(recv(theirs, &(char){0}, 1, MSG_PEEK) == 1);
    frame_head written = {.kind = FRAME_WRITTEN};
    cr_assert_eq(write(theirs, &written, sizeof written), sizeof written);
    close(theirs);
    assert_eventually(link_to(here.transport, far.id).lanes_up == 0);
    assert_status(covey_wait_for(move, 0), COVEY_PENDING);

    process_resume(far.child.pid);
    assert_ok(covey_finish(move));
    cr_assert(far_holds(&far, &target, 0, MIB, 1, 0));
    pair_finish();
}

#include "base/clock.h"
#include "conn/dialer.h"
#include "tests/support/support.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <unistd.h>

static shared_secret secret;
static event_loop *loop;
static dial_target target;
static _Atomic int connections;

static void on_connected(void *arg, conn_stream *stream, covey_status status)
{
    (void)arg;
    assert_ok(status);
    conn_stream_close(stream);
    connections++;
}

static connect_options options(void)
{
    return (connect_options){loop, &secret, PURPOSE_TRANSPORT, .connected = on_connected};
}

static void dial_for_long(void *arg)
{
    (void)arg;
    connect_options dialing = options();
    assert_ok(dial_start(&dialing, target, clock_after(COVEY_SECONDS(3600)), &(net_dial *){NULL}));
}

Test(dialer, a_handshake_that_goes_silent_is_begun_anew)
{
    setenv("COVEY_LEASE", "2s", 1);
    struct sockaddr_in *address = (struct sockaddr_in *)&target.address;
    *address = (struct sockaddr_in){AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    target.length = sizeof *address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), silent;
    assert_true(bind(fd, (struct sockaddr *)address, target.length) == 0 && listen(fd, 8) == 0 &&
                getsockname(fd, (struct sockaddr *)address, &target.length) == 0);
    assert_ok(loop_create("test", &loop));
    loop_call(loop, dial_for_long, NULL);
    assert_eventually((silent = accept4(fd, NULL, NULL, SOCK_CLOEXEC)) >= 0);

    net_listener *listener;
    connect_options listening = options();
    assert_ok(listener_start(&listening, fd, &listener));
    assert_eventually(connections >= 2);
    loop_stop(loop);
    listener_close(listener);
    close(silent);
    loop_release(loop);
}

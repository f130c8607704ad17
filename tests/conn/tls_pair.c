#include "tests/conn/tls_pair.h"

#include "conn/tls.h"

const shared_secret tls_test_key = {{1, 2, 3}};

tls_pair tls_pair_bare(void)
{
    int ends[2];
    tls_pair pair;
    assert_true(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    assert_ok(conn_stream_create(ends[0], &pair.dialer));
    assert_ok(conn_stream_create(ends[1], &pair.listener));
    return pair;
}

tls_pair tls_pair_open(void)
{
    tls_pair pair = tls_pair_bare();
    int error;
    assert_ok(tls_start(pair.dialer, &tls_test_key, true));
    assert_ok(tls_start(pair.listener, &tls_test_key, false));
    assert_status(tls_shake(pair.dialer, &error), COVEY_PENDING);
    assert_status(tls_shake(pair.listener, &error), COVEY_PENDING);
    assert_status(tls_shake(pair.dialer, &error), COVEY_PENDING); /* until it has been let in */
    assert_ok(tls_shake(pair.listener, &error));
    assert_ok(tls_shake(pair.dialer, &error));
    return pair;
}

void tls_pair_close(const tls_pair *pair)
{
    conn_stream_close(pair->dialer);
    conn_stream_close(pair->listener);
}

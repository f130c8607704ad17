/* Each test has a loopback address of its own, so that it has every port to itself. */
#include "base/settings.h"
#include "base/thread.h"
#include "conn/ports.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <unistd.h>

#define FIRST 21000
#define AT_ONCE 64

static net_address own_host(unsigned ports)
{
    net_address host = address_loopback();
    unsigned pid = (unsigned)getpid();
    host.host[13] = (uint8_t)(pid >> 16 | 128);
    host.host[14] = (uint8_t)(pid >> 8);
    host.host[15] = (uint8_t)pid;
    assert_true(setenv("COVEY_PORTS", test_format("%d-%d", FIRST, FIRST + ports - 1), 1) == 0);
    return host;
}

static pthread_barrier_t together;

static void *listen_together(void *address)
{
    int fd;
    pthread_barrier_wait(&together);
    assert_ok(listen_socket_open(address, &fd));
    return NULL;
}

Test(ports, listeners_that_start_at_once_fill_the_range_and_then_are_told_so)
{
    net_address host = own_host(AT_ONCE), addresses[AT_ONCE];
    pthread_t threads[AT_ONCE];
    pthread_barrier_init(&together, NULL, AT_ONCE);
    for (size_t i = 0; i < AT_ONCE; i++) {
        addresses[i] = host;
        assert_ok(thread_start("listener", listen_together, &addresses[i], &threads[i]));
    }
    uint64_t taken = 0;
    for (size_t i = 0; i < AT_ONCE; i++) {
        pthread_join(threads[i], NULL);
        cr_assert(addresses[i].port >= FIRST && addresses[i].port < FIRST + AT_ONCE);
        taken |= (uint64_t)1 << (addresses[i].port - FIRST);
    }
    cr_assert_eq(taken, UINT64_MAX);
    int fd;
    assert_fails(listen_socket_open(&host, &fd), COVEY_LIMIT, "every port of COVEY_PORTS=21000-");
    host.port = FIRST + AT_ONCE; /* one that is named need not be in the range */
    assert_ok(listen_socket_open(&host, &fd));
}

Test(ports, one_whose_connections_linger_is_taken_again)
{
    net_address host = own_host(1), address = host;
    struct sockaddr_storage target;
    int listening, client = socket(AF_INET, SOCK_STREAM, 0), server;
    assert_ok(listen_socket_open(&address, &listening));
    socklen_t length = address_to_socket(&address, &target);
    assert_true(connect(client, (struct sockaddr *)&target, length) == 0);
    assert_eventually((server = accept(listening, NULL, NULL)) >= 0);
    close(server); /* the end that closes first is left in TIME_WAIT */
    assert_true(read(client, &(char){0}, 1) == 0);
    close(client);
    close(listening);
    assert_ok(listen_socket_open(&host, &listening));
    cr_assert_eq(host.port, FIRST);
}

Test(ports, a_spare_one_is_in_the_range_and_listeners_take_it_last)
{
    net_address host = own_host(20);
    uint16_t spare = port_find_spare(host);
    cr_assert(spare >= FIRST && spare < FIRST + 20);
    for (int i = 0, fd; i < 18; i++) {
        net_address address = host;
        assert_ok(listen_socket_open(&address, &fd));
        cr_assert_neq(address.port, spare);
    }
}

Test(ports, a_malformed_range_is_refused)
{
    const char *bad[] = {"5000",    "5000-", "-5000",   "0-9", "9-8",
                         "1-65536", "a-b",   "1-2,5-6", "1:2"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        assert_true(setenv("COVEY_PORTS", bad[i], 1) == 0);
        assert_fails(settings_check(), COVEY_INVALID, "is not a range of ports");
    }
}

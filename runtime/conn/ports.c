/*
 * Nobody holds a spare port between its choice and its use, while the job's procs are choosing
 * ports of their own. So spare ports come from the last tenth of COVEY_PORTS, which listeners take
 * only when the rest is full.
 */
#include "conn/ports.h"

#include "base/clock.h"
#include "base/clofork.h"
#include "base/settings.h"
#include "base/status.h"

#include <errno.h>
#include <netinet/in.h>
#include <unistd.h>

/* Two processes that call listen() for one port at the same instant may both be refused it. */
#define SEARCHES 3

/* Without COVEY_PORTS: torchrun's own and those after it, below those that the kernel gives out. */
static const port_range usual_spares = {29500, 3000};

/* Returns 0 or an errno value. SO_REUSEADDR takes a port whose old connections linger. */
static int listen_on(net_address *address, int *fd)
{
    struct sockaddr_storage bound;
    socklen_t length = address_to_socket(address, &bound);
    int made = clofork_socket(bound.ss_family), on = 1, off = 0;
    if (made < 0)
        return errno;
    if (address->port)
        (void)setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bound.ss_family == AF_INET6)
        (void)setsockopt(made, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(made, (struct sockaddr *)&bound, length) != 0 || listen(made, SOMAXCONN) != 0 ||
        getsockname(made, (struct sockaddr *)&bound, &length) != 0) {
        int error = errno;
        close(made);
        return error;
    }
    address->port = address_from_socket((struct sockaddr *)&bound).port;
    *fd = made;
    return 0;
}

/* Starts anywhere, so that processes that begin together seldom try the same ports. */
static int listen_within(port_range ports, net_address *address, int *fd)
{
    uint64_t start = (uint64_t)clock_now() + (uint64_t)getpid();
    int error = EADDRINUSE;
    for (unsigned tried = 0; tried < ports.count && error == EADDRINUSE; tried++) {
        address->port = (uint16_t)(ports.first + (start + tried) % ports.count);
        error = listen_on(address, fd);
    }
    return error;
}

static int listen_in_range(port_range ports, bool spare, net_address *address, int *fd)
{
    unsigned spares = (ports.count + 9) / 10, others = ports.count - spares;
    port_range parts[] = {{ports.first, others}, {ports.first + others, spares}};
    int error = EADDRINUSE;
    for (int i = 0; i < 2 * SEARCHES && error == EADDRINUSE; i++)
        error = listen_within(parts[(i + spare) % 2], address, fd);
    return error;
}

covey_status listen_socket_open(net_address *address, int *fd)
{
    port_range ports = {0};
    if (!address->port)
        COVEY_TRY(setting_ports(&ports));
    net_address bound = *address;
    int error = ports.count ? listen_in_range(ports, false, &bound, fd) : listen_on(&bound, fd);
    char text[ADDRESS_TEXT_BYTES];
    if (error == EADDRINUSE && ports.count)
        return fail(COVEY_LIMIT,
                    "every port of COVEY_PORTS=%s is taken on this host: widen the range, to 2 "
                    "ports for each proc and 8 more for each job",
                    setting_text(SETTING_PORTS));
    if (error)
        return fail_errno(error, "cannot listen on %s%s", address_format(&bound, text),
                          ports.count ? ", a port of COVEY_PORTS" : "");
    *address = bound;
    return COVEY_OK;
}

uint16_t port_find_spare(net_address host)
{
    port_range ports = {0};
    int fd = -1;
    (void)setting_ports(&ports);
    /* If all are taken, the last one tried will do: whoever wants to listen on it says so. */
    (void)(ports.count ? listen_in_range(ports, true, &host, &fd)
                       : listen_within(usual_spares, &host, &fd));
    if (fd >= 0)
        close(fd);
    return host.port;
}

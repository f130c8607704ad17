#include "launcher/support/session.h"

#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SETUP_LINE_BYTES (60 << 10) /* a pipe holds it whole */
#define LONGEST_LINE 4096
#define READ_BYTES (64 << 10)
#define LEAST_PATIENCE COVEY_SECONDS(5)

bool announcement_parse(const char *text, announcement *said)
{
    char *rest;
    said->index = strtoul(text, &rest, 10);
    said->count = strtoul(rest, &rest, 10);
    return sscanf(rest, "%255s %55s", said->host, said->address) == 2 && said->index < said->count;
}

covey_status setup_pipe(const Wire__AgentSetup *setup, int ends[2])
{
    uint8_t packed[SETUP_LINE_BYTES / 4 * 3 - 3];
    char line[SETUP_LINE_BYTES];
    if (wire__agent_setup__get_packed_size(setup) > sizeof packed)
        return fail(COVEY_LIMIT, "the agent's set-up is too large");
    sodium_bin2base64(line, sizeof line, packed, wire__agent_setup__pack(setup, packed),
                      sodium_base64_VARIANT_ORIGINAL);
    size_t length = strlen(line);
    line[length++] = '\n';
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(errno, "cannot make a pipe");
    if (fcntl(ends[1], F_SETFL, O_NONBLOCK) == 0 && write(ends[1], line, length) == (ssize_t)length)
        return COVEY_OK;
    close(ends[0]);
    close(ends[1]);
    return fail(COVEY_LIMIT, "the variables do not fit in a pipe; share fewer, or raise the sysctl "
                             "fs.pipe-user-pages-soft");
}

covey_status setup_read(int fd, int64_t until, arena *memory, Wire__AgentSetup **setup)
{
    char line[SETUP_LINE_BYTES];
    const char *end = NULL;
    for (size_t used = 0; !end;) {
        ssize_t count = poll(&(struct pollfd){fd, POLLIN, 0}, 1, poll_timeout(until)) > 0
                            ? read(fd, line + used, sizeof line - used)
                            : 0;
        if (count <= 0)
            return fail(COVEY_PEER_LOST, "the agent got no set-up on its standard input");
        end = memchr(line + used, '\n', (size_t)count);
        used += (size_t)count;
    }
    uint8_t packed[SETUP_LINE_BYTES];
    size_t length;
    if (sodium_base642bin(packed, sizeof packed, line, (size_t)(end - line), "\r", &length, NULL,
                          sodium_base64_VARIANT_ORIGINAL) != 0)
        return fail(COVEY_CORRUPT, "the agent's standard input is not from `covey run`");
    return decode_message(&wire__agent_setup__descriptor, packed, length, memory, setup);
}

covey_duration session_patience(void)
{
    covey_duration patience = 2 * setting_number(SETTING_LEASE);
    return patience > LEAST_PATIENCE ? patience : LEAST_PATIENCE;
}

/* In seconds. Keepalive probes come at this fixed pace, so one gets through soon after a cut. */
static int probe_interval(void)
{
    return (int)(session_patience() / COVEY_SECONDS(100)) + 1;
}

void session_lease(const conn_stream *session)
{
    int on = 1, interval = probe_interval();
    int probes = (int)(session_patience() / COVEY_SECONDS(interval));
    setsockopt(session->fd, IPPROTO_TCP, TCP_KEEPIDLE, &interval, sizeof interval);
    setsockopt(session->fd, IPPROTO_TCP, TCP_KEEPINTVL, &interval, sizeof interval);
    setsockopt(session->fd, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof probes);
    setsockopt(session->fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
}

bool session_is_cut(const conn_stream *session)
{
    struct tcp_info info;
    return getsockopt(session->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           (info.tcpi_retransmits || info.tcpi_probes > 1) &&
           COVEY_MILLISECONDS(info.tcpi_last_ack_recv) > setting_number(SETTING_LEASE);
}

bool session_is_silent(const conn_stream *session)
{
    struct tcp_info info;
    if (getsockopt(session->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) != 0)
        return true;
    covey_duration most = setting_number(SETTING_LEASE) + COVEY_SECONDS(probe_interval());
    return COVEY_MILLISECONDS(info.tcpi_last_ack_recv) > most &&
           COVEY_MILLISECONDS(info.tcpi_last_data_recv) > most;
}

net_address session_local_address(const conn_stream *session)
{
    struct sockaddr_storage local = {0};
    getsockname(session->fd, (struct sockaddr *)&local, &(socklen_t){sizeof local});
    return address_from_socket((struct sockaddr *)&local);
}

covey_status interface_address(net_address *address)
{
    const char *name = setting_text(SETTING_INTERFACE);
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return fail_errno(errno, "cannot list this host's interfaces");
    int best = 0;
    for (struct ifaddrs *entry = interfaces; entry; entry = entry->ifa_next) {
        if (!entry->ifa_addr || strcmp(entry->ifa_name, name) != 0)
            continue;
        net_address found = address_from_socket(entry->ifa_addr);
        bool link_local = found.host[0] == 0xfe && (found.host[1] & 0xc0) == 0x80;
        int family = entry->ifa_addr->sa_family;
        int merit = family == AF_INET ? 2 : family == AF_INET6 && !link_local;
        if (merit > best) {
            best = merit;
            *address = found;
        }
    }
    freeifaddrs(interfaces);
    if (!best)
        return fail(COVEY_NOT_FOUND, "COVEY_INTERFACE: no interface named %s has an address here",
                    name);
    return COVEY_OK;
}

static covey_status take_lines(reader *self, bool last)
{
    for (;;) {
        char *line = evbuffer_readln(self->input, NULL, EVBUFFER_EOL_CRLF);
        if (line) {
            self->take(self, line);
            free(line);
        } else if (evbuffer_get_length(self->input) <= (last ? 0 : LONGEST_LINE)) {
            return COVEY_OK;
        } else if (evbuffer_add(self->input, "\n", 1) != 0) {
            return fail_no_memory();
        }
    }
}

/* Whether there may be more to read at once. */
static bool reader_step(reader *self)
{
    char bytes[READ_BYTES];
    ssize_t count = read(self->fd, bytes, sizeof bytes);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return false;
    bool sound = count >= 0 && evbuffer_add(self->input, bytes, (size_t)count) == 0 &&
                 take_lines(self, count == 0) == COVEY_OK;
    if (sound && count)
        return true;
    reader_close(self);
    return false;
}

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    reader_step(arg);
}

covey_status reader_open(reader *self, event_loop *loop, int fd)
{
    self->fd = fd;
    self->input = evbuffer_new();
    self->event = event_new(loop_base(loop), fd, EV_READ | EV_PERSIST, on_readable, self);
    if (self->input && self->event && evutil_make_socket_nonblocking(fd) == 0 &&
        event_add(self->event, NULL) == 0)
        return COVEY_OK;
    if (!self->event)
        close(fd);
    reader_close(self);
    return fail_no_memory();
}

void reader_drain(reader *self)
{
    while (self->event && reader_step(self))
        continue;
}

void reader_close(reader *self)
{
    if (self->event) {
        event_free(self->event);
        close(self->fd);
    }
    if (self->input)
        evbuffer_free(self->input);
    self->event = NULL;
    self->input = NULL;
}

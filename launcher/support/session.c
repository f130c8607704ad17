#include "launcher/support/session.h"

#include "base/clock.h"
#include "base/libcrypto.h"
#include "base/settings.h"
#include "base/status.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LONGEST_LINE 4096
#define READ_BYTES (64 << 10)
#define LEAST_PATIENCE COVEY_SECONDS(5)

covey_status announcement_write(const announcement *said, int fd)
{
    COVEY_TRY(libcrypto_load());
    char key[2 * PUBLIC_KEY_BYTES + 1];
    libcrypto.OPENSSL_buf2hexstr_ex(key, sizeof key, NULL, said->key.bytes, PUBLIC_KEY_BYTES, '\0');
    if (dprintf(fd, ANNOUNCEMENT "%zu %zu %s %s %s\n", said->index, said->count, said->host,
                said->address, key) < 0)
        return fail_errno(errno, "cannot answer the launcher");
    return COVEY_OK;
}

bool announcement_parse(const char *text, announcement *said)
{
    char *rest, key[2 * PUBLIC_KEY_BYTES + 1];
    size_t length;
    said->index = strtoul(text, &rest, 10);
    said->count = strtoul(rest, &rest, 10);
    return sscanf(rest, "%255s %55s %64s", said->host, said->address, key) == 3 &&
           libcrypto_load() == COVEY_OK &&
           libcrypto.OPENSSL_hexstr2buf_ex(said->key.bytes, PUBLIC_KEY_BYTES, &length, key, '\0') &&
           length == PUBLIC_KEY_BYTES && said->index < said->count;
}

covey_status agent_start_encode(const Wire__AgentStart *start, char **word)
{
    COVEY_TRY(libcrypto_load());
    size_t length = wire__agent_start__get_packed_size(start), capacity = 2 * length + 1;
    char *text = malloc(capacity + length);
    if (!text)
        return fail_no_memory();
    uint8_t *packed = (uint8_t *)text + capacity;
    wire__agent_start__pack(start, packed);
    libcrypto.OPENSSL_buf2hexstr_ex(text, capacity, NULL, packed, length, '\0');
    *word = text;
    return COVEY_OK;
}

covey_status agent_start_decode(const char *word, arena *memory, Wire__AgentStart **start)
{
    COVEY_TRY(libcrypto_load());
    size_t length = strlen(word) / 2 + 1;
    uint8_t *packed = arena_alloc(memory, length);
    if (!packed)
        return fail_no_memory();
    if (!libcrypto.OPENSSL_hexstr2buf_ex(packed, length, &length, word, '\0'))
        return fail(COVEY_CORRUPT, "the agent's argument is not from `covey run`");
    return decode_message(&wire__agent_start__descriptor, packed, length, memory, start);
}

connect_options session_options(event_loop *loop, const shared_secret *key, connected_fn *connected,
                                void *arg)
{
    return (connect_options){.loop = loop,
                             .secret = key,
                             .purpose = PURPOSE_AGENT,
                             .connected = connected,
                             .arg = arg,
                             .always_encrypts = true};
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

bool session_is_cut(const conn_stream *session, covey_duration limit)
{
    struct tcp_info info;
    return getsockopt(session->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           (info.tcpi_retransmits || info.tcpi_probes > 1) &&
           COVEY_MILLISECONDS(info.tcpi_last_ack_recv) > limit;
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

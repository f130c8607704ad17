#include "conn/address.h"

#include "base/status.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const uint8_t mapped_prefix[12] = {[10] = 0xff, [11] = 0xff};

static bool is_ipv4(const net_address *address)
{
    return memcmp(address->host, mapped_prefix, sizeof mapped_prefix) == 0;
}

net_address address_loopback(void)
{
    return (net_address){.host = {[10] = 0xff, [11] = 0xff, [12] = 127, [15] = 1}};
}

bool address_is_loopback(const net_address *address)
{
    return is_ipv4(address) ? address->host[12] == 127
                            : memcmp(address->host, &in6addr_loopback, 16) == 0;
}

bool address_is_any(const net_address *address)
{
    size_t skip = is_ipv4(address) ? sizeof mapped_prefix : 0;
    return memcmp(address->host + skip, &in6addr_any, 16 - skip) == 0;
}

socklen_t address_to_socket(const net_address *address, struct sockaddr_storage *socket_address)
{
    if (is_ipv4(address)) {
        struct sockaddr_in ipv4 = {.sin_family = AF_INET, .sin_port = htons(address->port)};
        memcpy(&ipv4.sin_addr, address->host + 12, 4);
        memcpy(socket_address, &ipv4, sizeof ipv4);
        return sizeof ipv4;
    }
    struct sockaddr_in6 ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(address->port)};
    memcpy(&ipv6.sin6_addr, address->host, 16);
    memcpy(socket_address, &ipv6, sizeof ipv6);
    return sizeof ipv6;
}

net_address address_from_socket(const struct sockaddr *socket_address)
{
    net_address address = {0};
    if (socket_address->sa_family == AF_INET) {
        struct sockaddr_in ipv4;
        memcpy(&ipv4, socket_address, sizeof ipv4);
        memcpy(address.host, mapped_prefix, sizeof mapped_prefix);
        memcpy(address.host + 12, &ipv4.sin_addr, 4);
        address.port = ntohs(ipv4.sin_port);
    } else if (socket_address->sa_family == AF_INET6) {
        struct sockaddr_in6 ipv6;
        memcpy(&ipv6, socket_address, sizeof ipv6);
        memcpy(address.host, &ipv6.sin6_addr, 16);
        address.port = ntohs(ipv6.sin6_port);
    }
    return address;
}

char *address_format(const net_address *address, char text[ADDRESS_TEXT_BYTES])
{
    char host[INET6_ADDRSTRLEN] = "";
    bool ipv4 = is_ipv4(address);
    (void)inet_ntop(ipv4 ? AF_INET : AF_INET6, address->host + (ipv4 ? 12 : 0), host, sizeof host);
    (void)snprintf(text, ADDRESS_TEXT_BYTES, ipv4 ? "%s:%u" : "[%s]:%u", host, address->port);
    return text;
}

static covey_status resolve(const char *host, net_address *address)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    int error = getaddrinfo(host, NULL, &hints, &found);
    if (error)
        return fail(COVEY_NOT_FOUND, "cannot find the host \"%s\": %s", host, gai_strerror(error));
    *address = address_from_socket(found->ai_addr);
    freeaddrinfo(found);
    return COVEY_OK;
}

covey_status address_parse(const char *text, uint16_t default_port, net_address *address)
{
    const char *host = text, *rest = text + strlen(text);
    size_t length = strlen(text);
    const char *colon = strchr(text, ':'), *bracket = strchr(text, ']');
    if (*text == '[' && bracket) {
        length = (size_t)(bracket - ++host);
        rest = bracket + 1;
    } else if (colon && colon == strrchr(text, ':')) {
        length = (size_t)(colon - text);
        rest = colon;
    }
    unsigned long port = default_port;
    if (*rest) {
        bool digits = *rest == ':' && rest[1] && !rest[1 + strspn(rest + 1, "0123456789")];
        port = digits ? strtoul(rest + 1, NULL, 10) : UINT16_MAX + 1UL;
    }
    char name[NI_MAXHOST];
    if (!length || length >= sizeof name || port > UINT16_MAX)
        return fail(COVEY_INVALID, "\"%s\" is not an address: write HOST, HOST:PORT or [IPV6]:PORT",
                    text);
    memcpy(name, host, length);
    name[length] = '\0';
    COVEY_TRY(resolve(name, address));
    address->port = (uint16_t)port;
    return COVEY_OK;
}

covey_status address_of_this_host(net_address *address)
{
    char name[NI_MAXHOST] = "";
    net_address named = {0};
    if (gethostname(name, sizeof name - 1) == 0)
        (void)resolve(name, &named);

    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return fail_errno(errno, "cannot list this host's interfaces");
    int best = 0;
    *address = address_loopback();
    for (struct ifaddrs *entry = interfaces; entry; entry = entry->ifa_next) {
        if (!entry->ifa_addr || !(entry->ifa_flags & IFF_RUNNING))
            continue;
        net_address found = address_from_socket(entry->ifa_addr);
        bool link_local = found.host[0] == 0xfe && (found.host[1] & 0xc0) == 0x80;
        if (address_is_any(&found) || address_is_loopback(&found) || link_local)
            continue;
        int merit = memcmp(found.host, named.host, 16) == 0 ? 3 : is_ipv4(&found) ? 2 : 1;
        if (merit > best) {
            best = merit;
            *address = found;
        }
    }
    freeifaddrs(interfaces);
    return COVEY_OK;
}

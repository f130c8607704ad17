/* A TCP address as a plain value. IPv4 is held in its IPv6-mapped form. */
#pragma once

#include <covey/status.h>
#include <sys/socket.h>

#define ADDRESS_TEXT_BYTES 56

typedef struct {
    uint8_t host[16];
    uint16_t port;
} net_address;

/* Reads "host", "host:port", "::1" or "[::1]:port". Names are looked up, which blocks. */
covey_status address_parse(const char *text, uint16_t default_port, net_address *address);

/* Returns `text`. */
char *address_format(const net_address *address, char text[ADDRESS_TEXT_BYTES]);

net_address address_loopback(void);
bool address_is_loopback(const net_address *address);
bool address_is_any(const net_address *address);

socklen_t address_to_socket(const net_address *address, struct sockaddr_storage *socket_address);
net_address address_from_socket(const struct sockaddr *socket_address);

/* The address that other hosts most likely reach this one by: its name's, or an interface's. */
covey_status address_of_this_host(net_address *address);

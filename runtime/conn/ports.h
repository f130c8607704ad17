/* Which TCP port to listen on: the one asked for, one of COVEY_PORTS, or the kernel's choice. */
#pragma once

#include "conn/address.h"

/* Makes a listening TCP socket. If the port in `address` is 0, it is set to the one chosen. */
covey_status listen_socket_open(net_address *address, int *fd);

/* A port of `host` that is free now, for another program to listen on: PyTorch's MASTER_PORT. */
uint16_t port_find_spare(net_address host);

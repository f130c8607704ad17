/*
 * Inputs hold addresses, names, pids, signals and commands. So the linker (--wrap, in meson.build)
 * gives Covey versions of connect, getaddrinfo, kill, vfork, execvpe and process_vm_* that reach
 * nothing.
 */
#pragma once

#include <covey/transport.h>
#include <sys/socket.h>

/* Lets this transport, and from now on no other, be dialed at its Unix socket. */
void exits_open_to(const covey_transport *transport);

/* The real one, for a target to reach the listener that it has made. */
int __real_connect(int fd, const struct sockaddr *address, socklen_t length);

/*
 * Inputs hold addresses, names, pids and commands. So the linker (--wrap, in meson.build) gives
 * Covey versions of connect, getaddrinfo, vfork, execvpe and process_vm_* that reach nothing.
 */
#pragma once

#include <sys/socket.h>

/* The real one, for a target to reach the listener that it has made. */
int __real_connect(int fd, const struct sockaddr *address, socklen_t length);

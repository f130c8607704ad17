/*
 * Descriptors that are closed on fork as well as on exec, for which Linux has no flag. Make every
 * socket and pipe here: their closing tells others that this process has gone, and a forked worker
 * that held one would keep a port taken, a peer waiting or a proc alive. Close them with close().
 *
 * Each function returns what the call in its name does, and sets errno likewise.
 */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

/* Stream sockets that do not block. */
int clofork_socket(int family);
int clofork_accept(int listening, struct sockaddr *from, socklen_t *length);

int clofork_pipe(int ends[2]);

/* Another descriptor of a socket or pipe, numbered `least` or more. */
int clofork_dup(int fd, int least);

/* While a thread has set this, the children that it forks keep everything: they are to exec. */
extern _Thread_local bool clofork_suspended;

/*
 * Differs between a process and its forked child. An object that notes this when it is made can
 * tell later that it was inherited, and so has neither its threads nor its sockets.
 */
unsigned fork_generation(void);

/*
 * Unix sockets in the abstract namespace, which leave no file behind. Only processes in the same
 * network namespace of the same kernel can reach one, so reaching it is what proves "same host".
 */
#pragma once

#include "conn/dialer.h"

/* The socket named for a random id. `kind` keeps apart the ids of different things. */
dial_target dial_target_local(const char *kind, uint64_t id);

/* Makes a listening socket with that name. */
covey_status local_socket_listen(const dial_target *name, int *fd);

/*
 * Whether the process at the other end runs as this user. Anyone may take a free name, and could
 * then pass the handshake on to a real listener, and take over the connection afterwards.
 */
bool local_socket_is_ours(int fd);

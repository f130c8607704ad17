#include "tests/fuzz/exits.h"

#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

__typeof__(getaddrinfo) __real_getaddrinfo, __wrap_getaddrinfo;
__typeof__(__real_connect) __wrap_connect;
int __wrap_kill(void), __wrap_vfork(void), __wrap_execvpe(void);
ssize_t __wrap_process_vm_readv(void), __wrap_process_vm_writev(void);

static _Atomic covey_peer reachable;

static int refuse(int error)
{
    errno = error;
    return -1;
}

int __wrap_getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                       struct addrinfo **found)
{
    struct addrinfo numeric = *hints;
    numeric.ai_flags |= AI_NUMERICHOST;
    return __real_getaddrinfo(host, service, &numeric, found);
}

void exits_open_to(const covey_transport *transport)
{
    reachable = covey_transport_id(transport);
}

int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length)
{
    struct sockaddr_un own = {.sun_family = AF_UNIX};
    size_t name_length = (size_t)sprintf(own.sun_path + 1, "covey-%016" PRIx64, reachable);
    bool is_own = reachable && length == offsetof(struct sockaddr_un, sun_path) + 1 + name_length &&
                  memcmp(address, &own, length) == 0;
    return is_own ? __real_connect(fd, address, length) : refuse(ECONNREFUSED);
}

int __wrap_kill(void)
{
    return refuse(EPERM);
}

int __wrap_vfork(void)
{
    return refuse(EPERM);
}

int __wrap_execvpe(void)
{
    return refuse(EPERM);
}

ssize_t __wrap_process_vm_readv(void)
{
    return refuse(EPERM);
}

ssize_t __wrap_process_vm_writev(void)
{
    return refuse(EPERM);
}

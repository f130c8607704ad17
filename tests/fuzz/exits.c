#include "tests/fuzz/exits.h"

#include <errno.h>
#include <netdb.h>
#include <sys/uio.h>
#include <unistd.h>

__typeof__(getaddrinfo) __real_getaddrinfo, __wrap_getaddrinfo;
int __wrap_connect(void), __wrap_vfork(void), __wrap_execvpe(void);
ssize_t __wrap_process_vm_readv(void), __wrap_process_vm_writev(void);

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

int __wrap_connect(void)
{
    return refuse(ECONNREFUSED);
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

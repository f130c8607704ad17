#include "conn/local_socket.h"

#include "base/clofork.h"
#include "base/status.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

dial_target dial_target_local(const char *kind, uint64_t id)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length =
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%016" PRIx64, kind, id);
    dial_target target = {.length = offsetof(struct sockaddr_un, sun_path) + 1 + (socklen_t)length};
    memcpy(&target.address, &address, sizeof address);
    return target;
}

covey_status local_socket_listen(const dial_target *name, int *fd)
{
    int made = clofork_socket(AF_UNIX);
    if (made < 0 || bind(made, (const struct sockaddr *)&name->address, name->length) != 0 ||
        listen(made, SOMAXCONN) != 0) {
        int error = errno;
        if (made >= 0)
            close(made);
        return fail_errno(error, "cannot listen on a Unix socket");
    }
    *fd = made;
    return COVEY_OK;
}

bool local_socket_is_ours(int fd)
{
    struct ucred other;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other}) == 0 &&
           other.uid == geteuid();
}

#include "tests/fuzz/feed.h"

#include <errno.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

static bool drain(int socket)
{
    static char bytes[1 << 16];
    ssize_t count;
    while ((count = recv(socket, bytes, sizeof bytes, MSG_DONTWAIT)) > 0)
        continue;
    return count < 0 && errno == EAGAIN;
}

bool feed(int socket, const void *bytes, size_t length)
{
    const char *next = bytes;
    for (int unread = 0;; usleep(20)) {
        ssize_t count = length ? send(socket, next, length, MSG_DONTWAIT | MSG_NOSIGNAL) : 0;
        if (count > 0)
            next += count, length -= (size_t)count;
        if (ioctl(socket, SIOCOUTQ, &unread) != 0 || !drain(socket))
            return false;
        if (!length && !unread)
            return true;
    }
}

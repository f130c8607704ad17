#include "rdma/engine/transport.h"

#include "base/status.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PARCEL_MOST_BYTES ((size_t)1 << 20)

covey_status covey_parcel_add(covey_parcel *parcel, const void *bytes, size_t length)
{
    if (length > PARCEL_MOST_BYTES - parcel->length)
        return fail(COVEY_LIMIT, "a backend's parcel holds at most 1 MiB");
    if (!length)
        return COVEY_OK;
    char *grown = realloc((void *)parcel->bytes, parcel->length + length);
    if (!grown)
        return fail_no_memory();
    memcpy(grown + parcel->length, bytes, length);
    parcel->bytes = grown;
    parcel->length += length;
    return COVEY_OK;
}

covey_status covey_parcel_add_fd(covey_parcel *parcel, int fd)
{
    int *grown = realloc((void *)parcel->fds, (parcel->fd_count + 1) * sizeof *grown);
    if (!grown)
        return fail_no_memory();
    parcel->fds = grown;
    grown[parcel->fd_count] = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (grown[parcel->fd_count] < 0)
        return fail_errno(errno, "cannot pass a descriptor to the peer");
    parcel->fd_count++;
    return COVEY_OK;
}

void parcel_clear(covey_parcel *parcel)
{
    for (size_t i = 0; i < parcel->fd_count; i++)
        if (parcel->fds[i] >= 0)
            close(parcel->fds[i]);
    free((void *)parcel->bytes);
    free((void *)parcel->fds);
    *parcel = (covey_parcel){0};
}

#include "rdma/backends/tcp/bounce.h"

#include "base/status.h"
#include "rdma/engine/backend_support.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Offsets in the file. */
#define OUTGOING 0
#define INCOMING BOUNCE_BYTES

struct bounce_buffer {
    int fd;
    void *mapped;
    small_lock outgoing;
};

covey_status bounce_create(bounce_buffer **made)
{
    bounce_buffer *bounce = calloc(1, sizeof *bounce);
    if (!bounce)
        return fail_no_memory();
    covey_status status = shared_make("covey-tcp", 2 * BOUNCE_BYTES, &bounce->fd, &bounce->mapped);
    if (status == COVEY_OK)
        *made = bounce;
    else
        free(bounce);
    return status;
}

void bounce_destroy(bounce_buffer *bounce)
{
    if (!bounce)
        return;
    (void)munmap(bounce->mapped, 2 * BOUNCE_BYTES);
    close(bounce->fd);
    free(bounce);
}

/* By syscall(), to keep registered memory from ThreadSanitizer, as runs.c explains. */
static ssize_t kernel_copy(long call, const bounce_buffer *bounce, const struct iovec *parts,
                           size_t count, size_t offset)
{
    return syscall(call, bounce->fd, parts, count, offset, 0L);
}

ssize_t bounce_write(bounce_buffer *bounce, conn_stream *stream, const struct iovec *parts,
                     size_t count)
{
    lock_take(&bounce->outgoing);
    ssize_t copied = kernel_copy(SYS_pwritev, bounce, parts, count, OUTGOING);
    struct iovec whole = {(char *)bounce->mapped + OUTGOING, (size_t)copied};
    ssize_t sent = copied > 0 ? conn_stream_write(stream, &whole, 1, STREAM_NO_FD) : -errno;
    lock_drop(&bounce->outgoing);
    return sent;
}

ssize_t bounce_read(bounce_buffer *bounce, conn_stream *stream, struct iovec *parts, size_t count,
                    bool *bad_page)
{
    struct iovec whole = {(char *)bounce->mapped + INCOMING, 0};
    for (size_t i = 0; i < count; i++)
        whole.iov_len += parts[i].iov_len;
    ssize_t got = conn_stream_read(stream, &whole, 1, NULL);
    if (got <= 0)
        return got;
    size_t filled = 0;
    for (size_t left = (size_t)got; left; left -= parts[filled++].iov_len) {
        if (parts[filled].iov_len > left)
            parts[filled].iov_len = left;
    }
    if (kernel_copy(SYS_preadv, bounce, parts, filled, INCOMING) != got)
        *bad_page = true;
    return got;
}

#include "rdma/tcp/runs.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define VECTORS 1024

/* More would not fit in the socket, and would be listed again and again. */
#define LISTED_BYTES ((uint64_t)1 << 20)

static void cursor_advance(run_cursor *cursor, uint64_t bytes)
{
    while (bytes) {
        const byte_run *run = cursor->next;
        uint64_t at = cursor->row * run->bytes + cursor->within + bytes,
                 whole = run->rows * run->bytes;
        if (at < whole) {
            cursor->row = at / run->bytes;
            cursor->within = at % run->bytes;
            return;
        }
        bytes = at - whole;
        *cursor = (run_cursor){run + 1, cursor->end, 0, 0};
    }
}

static size_t vectors_list(run_cursor cursor, struct iovec *vectors)
{
    size_t count = 0;
    for (uint64_t listed = 0; !runs_done(&cursor) && count < VECTORS && listed < LISTED_BYTES;) {
        const byte_run *run = cursor.next;
        bool dense = run->stride == run->bytes;
        uint64_t rows = dense ? run->rows - cursor.row : 1;
        vectors[count] = (struct iovec){run->base + cursor.row * run->stride + cursor.within,
                                        rows * run->bytes - cursor.within};
        listed += vectors[count++].iov_len;
        cursor.within = 0;
        cursor.row += rows;
        if (cursor.row == run->rows)
            cursor = (run_cursor){run + 1, cursor.end, 0, 0};
    }
    return count;
}

uint64_t word_load(const char *from)
{
    if ((uintptr_t)from % sizeof(uint64_t) == 0)
        return __atomic_load_n((const uint64_t *)from, __ATOMIC_ACQUIRE);
    uint64_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

void word_store(char *to, uint64_t word)
{
    if ((uintptr_t)to % sizeof(uint64_t) == 0)
        __atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE);
    else
        memcpy(to, &word, sizeof word);
}

static ssize_t runs_moved(run_cursor *cursor, ssize_t moved)
{
    if (moved > 0)
        cursor_advance(cursor, (uint64_t)moved);
    if (moved == 0)
        errno = ECONNRESET;
    return moved > 0 ? moved : -1;
}

/*
 * A peer's accesses are ordered through that peer, which ThreadSanitizer learns from the heads that
 * pass libc. Registered memory must not: it would count a read at the return of sendmsg(), when the
 * peer may already have answered.
 */
ssize_t runs_send(run_cursor *cursor, int socket, bool head_only)
{
    struct iovec vectors[VECTORS];
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = vectors_list(*cursor, vectors)};
    return runs_moved(cursor, head_only ? sendmsg(socket, &message, MSG_NOSIGNAL)
                                        : syscall(SYS_sendmsg, socket, &message, MSG_NOSIGNAL));
}

ssize_t runs_receive(run_cursor *cursor, int socket, bool head_only)
{
    struct iovec vectors[VECTORS];
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = vectors_list(*cursor, vectors)};
    return runs_moved(cursor, head_only ? recvmsg(socket, &message, 0)
                                        : syscall(SYS_recvmsg, socket, &message, 0));
}

#include "rdma/tcp/runs.h"

#include <errno.h>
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

/*
 * A peer's access to registered memory is ordered through that peer, which a race detector in this
 * process cannot see. So, like a NIC's, the accesses below are kept out of its sight.
 */
#define AS_A_DEVICE __attribute__((no_sanitize("thread")))

typedef uint64_t __attribute__((aligned(1), may_alias)) loose_word;

AS_A_DEVICE uint64_t word_load(const char *from)
{
    if ((uintptr_t)from % sizeof(uint64_t))
        return *(const loose_word *)from;
    uint64_t word = *(const volatile uint64_t *)from;
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
    return word;
}

AS_A_DEVICE void word_store(char *to, uint64_t word)
{
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
    if ((uintptr_t)to % sizeof(uint64_t))
        *(loose_word *)to = word;
    else
        *(volatile uint64_t *)to = word;
}

static ssize_t runs_move(run_cursor *cursor, long call, int socket, int flags)
{
    struct iovec vectors[VECTORS];
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = vectors_list(*cursor, vectors)};
    ssize_t moved = syscall(call, socket, &message, flags);
    if (moved > 0)
        cursor_advance(cursor, (uint64_t)moved);
    if (moved == 0)
        errno = ECONNRESET;
    return moved > 0 ? moved : -1;
}

ssize_t runs_send(run_cursor *cursor, int socket)
{
    return runs_move(cursor, SYS_sendmsg, socket, MSG_NOSIGNAL);
}

ssize_t runs_receive(run_cursor *cursor, int socket)
{
    return runs_move(cursor, SYS_recvmsg, socket, 0);
}

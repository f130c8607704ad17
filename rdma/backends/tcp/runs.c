#include "rdma/backends/tcp/runs.h"

#include "base/page.h"
#include "rdma/engine/backend_support.h"

#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define VECTORS 1024

/* More would not fit in the socket, and would be listed again and again. */
#define LISTED_BYTES ((uint64_t)1 << 20)

/* Stand in for the memory of skipped runs. Only the kernel touches them. */
#define STAND_IN_BYTES 16384
static char zeros[STAND_IN_BYTES], sink[STAND_IN_BYTES];

static void cursor_advance(run_cursor *cursor, uint64_t bytes)
{
    while (bytes) {
        const byte_run *run = cursor->next;
        uint64_t at = cursor->row * run->bytes + cursor->in_row + bytes,
                 whole = run->rows * run->bytes;
        if (at < whole) {
            cursor->row = at / run->bytes;
            cursor->in_row = at % run->bytes;
            return;
        }
        bytes = at - whole;
        cursor->next++;
        cursor->row = cursor->in_row = 0;
    }
}

/* The last vector may go beyond LISTED_BYTES, which saves a call for a frame's last few bytes. */
static size_t vectors_list(run_cursor cursor, char *stand_in, bool bounces, struct iovec *vectors)
{
    uint64_t most = bounces ? BOUNCE_BYTES : LISTED_BYTES;
    size_t count = 0;
    for (uint64_t listed = 0; !runs_done(&cursor) && count < VECTORS && listed < most;) {
        const byte_run *run = cursor.next;
        bool dense = run->stride == run->bytes;
        uint64_t rows = dense ? run->rows - cursor.row : 1;
        uint64_t bytes = rows * run->bytes - cursor.in_row;
        if (cursor.skip && run >= cursor.skip && run < cursor.skip_end) {
            bytes = bytes < STAND_IN_BYTES ? bytes : STAND_IN_BYTES;
            vectors[count++] = (struct iovec){stand_in, bytes};
            cursor_advance(&cursor, bytes);
        } else {
            vectors[count++] =
                (struct iovec){run->base + cursor.row * run->stride + cursor.in_row, bytes};
            cursor.in_row = 0;
            cursor.row += rows;
            if (cursor.row == run->rows) {
                cursor.next++;
                cursor.row = 0;
            }
        }
        listed += bytes;
        if (bounces && listed > most)
            vectors[count - 1].iov_len -= listed - most;
    }
    return count;
}

/*
 * The program may unmap or protect registered memory at any time, so the answer cannot be cached,
 * and a library may not catch SIGSEGV. That leaves one futex call, beside the socket's own calls.
 */
static bool word_allows(const char *word, bool store)
{
    bool aligned = (uintptr_t)word % sizeof(uint64_t) == 0;
    return page_allows(word, store) && (aligned || page_allows(word + sizeof(uint64_t) - 1, store));
}

bool word_load(const char *from, uint64_t *word)
{
    if (!word_allows(from, false))
        return false;
    word_or_bytes_copy(word, from, sizeof *word);
    return true;
}

bool word_store(char *to, uint64_t word)
{
    if (!word_allows(to, true))
        return false;
    word_or_bytes_copy(to, &word, sizeof word);
    return true;
}

static ssize_t runs_moved(run_cursor *cursor, ssize_t moved)
{
    if (moved > 0)
        cursor_advance(cursor, (uint64_t)moved);
    return moved;
}

/*
 * Registered memory goes to a bare socket by syscall(), which ThreadSanitizer does not see. Through
 * libc, the sanitizer would date the read at the return of sendmsg(), when the peer may already
 * have answered, and report a false race. Frame heads do go through libc, for the order they give.
 */
static ssize_t socket_move(long call, const conn_stream *stream, struct iovec *vectors,
                           size_t count)
{
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = count};
    ssize_t moved = syscall(call, stream->fd, &message, MSG_NOSIGNAL);
    return moved > 0 ? moved : !moved ? -STREAM_ENDED : errno == EINTR ? -EAGAIN : -errno;
}

ssize_t runs_send(run_cursor *cursor, const lane_stream *to, bool head_only)
{
    struct iovec vectors[VECTORS];
    size_t count = vectors_list(*cursor, zeros, to->bounce != NULL, vectors);
    if (head_only)
        return runs_moved(cursor, conn_stream_write(to->stream, vectors, count, STREAM_NO_FD));
    return runs_moved(cursor, to->bounce ? bounce_write(to->bounce, to->stream, vectors, count)
                                         : socket_move(SYS_sendmsg, to->stream, vectors, count));
}

ssize_t runs_receive(run_cursor *cursor, const lane_stream *from, bool head_only)
{
    struct iovec vectors[VECTORS];
    size_t count = vectors_list(*cursor, sink, from->bounce != NULL, vectors);
    if (head_only)
        return runs_moved(cursor, conn_stream_read(from->stream, vectors, count, NULL));
    if (!from->bounce)
        return runs_moved(cursor, socket_move(SYS_recvmsg, from->stream, vectors, count));
    bool bad_page = false;
    ssize_t moved =
        runs_moved(cursor, bounce_read(from->bounce, from->stream, vectors, count, &bad_page));
    return bad_page ? -EFAULT : moved;
}

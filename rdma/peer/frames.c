#include "rdma/peer/frames.h"

#include "base/status.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} one_descriptor;

void frames_clear(frame_queue *queue)
{
    for (size_t i = queue->fd_start; i < queue->fd_end; i++)
        if (queue->fds[i].fd >= 0)
            close(queue->fds[i].fd);
    free(queue->bytes);
    free(queue->fds);
    *queue = (frame_queue){0};
}

static void compact(frame_queue *queue)
{
    memmove(queue->bytes, queue->bytes + queue->start, queue->end - queue->start);
    for (size_t i = queue->fd_start; i < queue->fd_end; i++) {
        queue->fds[i].at -= queue->start;
        queue->fds[i - queue->fd_start] = queue->fds[i];
    }
    queue->end -= queue->start;
    queue->fd_end -= queue->fd_start;
    queue->start = queue->fd_start = 0;
}

static bool reserve(frame_queue *queue, size_t bytes, size_t fds)
{
    if (queue->start && queue->start >= queue->end - queue->start)
        compact(queue);
    if (queue->capacity - queue->end < bytes) {
        size_t capacity = queue->capacity * 2 + bytes;
        uint8_t *grown = realloc(queue->bytes, capacity);
        if (!grown)
            return false;
        queue->bytes = grown;
        queue->capacity = capacity;
    }
    if (queue->fd_capacity - queue->fd_end < fds) {
        size_t capacity = queue->fd_capacity * 2 + fds;
        frame_fd *grown = realloc(queue->fds, capacity * sizeof *grown);
        if (!grown)
            return false;
        queue->fds = grown;
        queue->fd_capacity = capacity;
    }
    return true;
}

covey_status frames_add(frame_queue *queue, const ProtobufCMessage *message, const int *fds,
                        size_t fd_count)
{
    size_t length = protobuf_c_message_get_packed_size(message);
    if (!reserve(queue, FRAME_HEAD_BYTES + length, fd_count))
        return fail_no_memory();
    for (size_t i = 0; i < fd_count; i++)
        queue->fds[queue->fd_end++] = (frame_fd){fds[i], queue->end + i};
    uint32_t head = htole32((uint32_t)length);
    memcpy(queue->bytes + queue->end, &head, sizeof head);
    queue->end += sizeof head;
    queue->end += protobuf_c_message_pack(message, queue->bytes + queue->end);
    queue->added += sizeof head + length;
    return COVEY_OK;
}

/* One descriptor to a call, so that the receiver knows which it lost if it runs out of them. */
int frames_send(frame_queue *queue, int socket)
{
    while (!frames_empty(queue)) {
        size_t next = queue->fd_start;
        bool with_fd = next < queue->fd_end && queue->fds[next].at == queue->start;
        size_t stop = next + with_fd < queue->fd_end ? queue->fds[next + with_fd].at : queue->end;
        struct iovec bytes = {queue->bytes + queue->start, stop - queue->start};
        struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
        one_descriptor control = {.bytes = {0}};
        if (with_fd) {
            control.header.cmsg_len = CMSG_LEN(sizeof(int));
            control.header.cmsg_level = SOL_SOCKET;
            control.header.cmsg_type = SCM_RIGHTS;
            memcpy(CMSG_DATA(&control.header), &queue->fds[next].fd, sizeof(int));
            message.msg_control = &control;
            message.msg_controllen = sizeof control;
        }
        ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
        if (sent < 0)
            return errno;
        queue->start += (size_t)sent;
        queue->sent += (size_t)sent;
        if (with_fd)
            close(queue->fds[queue->fd_start++].fd);
    }
    return 0;
}

int frames_receive(frame_queue *queue, int socket, size_t most)
{
    if (!reserve(queue, most, 1))
        return ENOMEM;
    struct iovec bytes = {queue->bytes + queue->end, most};
    one_descriptor control;
    struct msghdr message = {.msg_iov = &bytes,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    ssize_t count = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    if (count <= 0)
        return count ? errno : ECONNRESET;
    queue->end += (size_t)count;
    int fd = -1;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof fd))
        memcpy(&fd, CMSG_DATA(header), sizeof fd);
    if (fd >= 0 || (message.msg_flags & MSG_CTRUNC))
        queue->fds[queue->fd_end++] = (frame_fd){fd, queue->end};
    return 0;
}

static size_t next_length(const frame_queue *queue)
{
    uint32_t head = 0;
    if (queue->end - queue->start >= sizeof head)
        memcpy(&head, queue->bytes + queue->start, sizeof head);
    return le32toh(head);
}

size_t frames_missing(const frame_queue *queue)
{
    size_t whole = FRAME_HEAD_BYTES + next_length(queue), have = queue->end - queue->start;
    return whole > have ? whole - have : 0;
}

covey_status frames_next(frame_queue *queue, const uint8_t **body, size_t *length)
{
    if (next_length(queue) > FRAME_MOST_BYTES)
        return fail(COVEY_CORRUPT, "a control message claims %zu bytes", next_length(queue));
    if (frames_missing(queue))
        return COVEY_PENDING;
    *length = next_length(queue);
    *body = queue->bytes + queue->start + FRAME_HEAD_BYTES;
    queue->start += FRAME_HEAD_BYTES + *length;
    return COVEY_OK;
}

int frames_next_fd(frame_queue *queue)
{
    return queue->fds[queue->fd_start++].fd;
}

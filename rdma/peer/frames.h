/* Length-prefixed messages, with descriptors, over a non-blocking socket. No locking here. */
#pragma once

#include <covey/status.h>
#include <protobuf-c/protobuf-c.h>

#define FRAME_HEAD_BYTES 4
#define FRAME_MOST_BYTES ((size_t)32 << 20)

typedef struct {
    int fd;
    size_t at; /* outgoing: the byte that it travels with */
} frame_fd;

/* Bytes and descriptors on their way in or out. All zero is empty. */
typedef struct {
    uint8_t *bytes;
    size_t start, end, capacity;
    frame_fd *fds;
    size_t fd_start, fd_end, fd_capacity;
    uint64_t added, sent; /* outgoing: all bytes so far */
} frame_queue;

void frames_clear(frame_queue *queue);

static inline bool frames_empty(const frame_queue *queue)
{
    return queue->start == queue->end;
}

/* Takes over the descriptors on success; the message is at least as many bytes long. */
covey_status frames_add(frame_queue *queue, const ProtobufCMessage *message, const int *fds,
                        size_t fd_count);

/* Sends what the socket takes. Returns 0 when all has gone, or errno. */
int frames_send(frame_queue *queue, int socket);

/* Reads once, at most `most` bytes. Returns 0, or errno; ECONNRESET at the end of the stream. */
int frames_receive(frame_queue *queue, int socket, size_t most);

/* How many more bytes the next frame needs, as far as is known. */
size_t frames_missing(const frame_queue *queue);

/* Takes the next frame, lent until the next read; or COVEY_PENDING. */
covey_status frames_next(frame_queue *queue, const uint8_t **body, size_t *length);

static inline size_t frames_fd_count(const frame_queue *queue)
{
    return queue->fd_end - queue->fd_start;
}

/* The next of those descriptors, which the caller closes; -1 if this process had no room for it. */
int frames_next_fd(frame_queue *queue);

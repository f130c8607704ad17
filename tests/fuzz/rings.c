/*
 * A stream that may move to shared memory, against a peer that is played by hand. Steps:
 *   s COUNT              the peer sends so many bytes: by its ring if it has moved, or the socket
 *   o                    it sends one, with the offer of a pair of rings
 *   m                    it moves to its ring, if it has one, and rings a bell
 *   d COUNT              it reads: from the socket, taking any offer, and then from its ring
 *   x                    it closes its socket
 *   p RING OFFSET BYTES  it scribbles on that ring, from that offset
 *   j BYTES              it sends these on the socket, out of turn
 *   r, w COUNT           the stream reads or writes
 *
 * Until the peer misbehaves, what the stream reads must be what was sent. After that it may be
 * anything, but the stream must stay within the buffers that it was given.
 */
#include "conn/ring.h"
#include "conn/ring_stream.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_BYTES (RING_SPAN + 4096)
#define PATTERN_PERIOD 251
#define MOST_STEPS 64
#define OFFER_ACCEPTED 1 /* as in ring_stream.c */

typedef struct {
    script step;
    event_loop *loop;
    conn_stream *stream, *peer;
    shared_ring *pair;
    ring_writer writer; /* the peer's, as is the reader */
    ring_reader reader;
    bool moved, misbehaved, failed;
    uint64_t sent, received;
} ring_trial;

/* What the peer sends from that position on, for MOST_BYTES. */
static const uint8_t *pattern_at(uint64_t position)
{
    static uint8_t pattern[PATTERN_PERIOD + MOST_BYTES];
    for (size_t i = pattern[0] ? sizeof pattern : 0; i < sizeof pattern; i++)
        pattern[i] = (uint8_t)(i % PATTERN_PERIOD + 1);
    return pattern + position % PATTERN_PERIOD;
}

/* An allocation of its own, so that an overrun is seen. */
static struct iovec buffer_make(const ring_trial *trial)
{
    size_t length = 1 + (script_number(&trial->step, 0) - 1) % MOST_BYTES;
    struct iovec buffer = {calloc(1, length), length};
    expect(buffer.iov_base);
    return buffer;
}

static void pair_adopt(ring_trial *trial, size_t own_ring)
{
    trial->writer.ring = &trial->pair[own_ring];
    trial->reader.ring = &trial->pair[1 - own_ring];
}

static void peer_send(ring_trial *trial, struct iovec bytes, int fd)
{
    memcpy(bytes.iov_base, pattern_at(trial->sent), bytes.iov_len);
    ssize_t sent = trial->moved ? ring_write(&trial->writer, &bytes, 1)
                                : conn_stream_write(trial->peer, &bytes, 1, fd);
    trial->sent += sent > 0 ? (size_t)sent : 0;
}

static void peer_offer(ring_trial *trial)
{
    int fd;
    if (trial->pair)
        return;
    expect(ring_pair_create(&trial->pair, &fd));
    pair_adopt(trial, 0);
    peer_send(trial, (struct iovec){&(uint8_t){0}, 1}, fd);
    close(fd);
}

static void peer_move(ring_trial *trial)
{
    if (!trial->pair || trial->moved)
        return;
    trial->misbehaved |= trial->pair->offer != OFFER_ACCEPTED;
    trial->moved = true;
    trial->writer.ring->socket_bytes = trial->sent;
    trial->writer.ring->in_use = true;
    (void)conn_stream_write(trial->peer, &(struct iovec){"", 1}, 1, STREAM_NO_FD);
}

static void peer_read(ring_trial *trial, struct iovec buffer)
{
    int fd;
    (void)conn_stream_read(trial->peer, &buffer, 1, &fd);
    if (fd >= 0 && !trial->pair) {
        expect(ring_pair_map(fd, &trial->pair));
        pair_adopt(trial, 1);
        uint32_t open = 0;
        (void)atomic_compare_exchange_strong(&trial->pair->offer, &open, OFFER_ACCEPTED);
    }
    if (fd >= 0)
        close(fd);
    if (trial->pair)
        (void)ring_read(&trial->reader, &buffer, 1);
}

static void peer_scribble(ring_trial *trial)
{
    const script *step = &trial->step;
    size_t before = 2 * sizeof(uint64_t), offset = script_number(step, 1) % (2 * RING_HEAD_BYTES);
    if (!trial->pair || step->length <= before || step->length > RING_BYTES / 2)
        return;
    trial->misbehaved = true;
    memcpy((uint8_t *)&trial->pair[script_number(step, 0) % 2] + offset, step->bytes + before,
           step->length - before);
}

/* In two parts, as a link reads a fragment. */
static void stream_read(ring_trial *trial, struct iovec buffer)
{
    uint8_t *bytes = buffer.iov_base;
    size_t first = buffer.iov_len / 3;
    struct iovec parts[] = {{bytes, first}, {bytes + first, buffer.iov_len - first}};
    (void)conn_stream_has_input(trial->stream);
    ssize_t got = conn_stream_read(trial->stream, parts, 2, NULL);
    expect(got != 0 && got <= (ssize_t)buffer.iov_len);
    if (got > 0 && !trial->misbehaved) {
        expect(memcmp(bytes, pattern_at(trial->received), (size_t)got) == 0);
        trial->received += (size_t)got;
    }
    if (got < 0 && got != -EAGAIN && !trial->misbehaved)
        expect(!trial->peer && trial->received == trial->sent);
    trial->failed |= got == -EPROTO;
}

static void stream_write(ring_trial *trial, struct iovec buffer)
{
    ssize_t written = conn_stream_write(trial->stream, &buffer, 1, STREAM_NO_FD);
    expect(written != 0 && written <= (ssize_t)buffer.iov_len);
    expect(written != -EPROTO || trial->misbehaved);
    if (written == -EAGAIN)
        expect(conn_stream_await_room(trial->stream));
    trial->failed |= written == -EPROTO;
}

static void peer_step(ring_trial *trial, struct iovec buffer)
{
    const script *step = &trial->step;
    if (step->command == 's') {
        peer_send(trial, buffer, STREAM_NO_FD);
    } else if (step->command == 'o') {
        peer_offer(trial);
    } else if (step->command == 'm') {
        peer_move(trial);
    } else if (step->command == 'd') {
        peer_read(trial, buffer);
    } else if (step->command == 'p') {
        peer_scribble(trial);
    } else if (step->command == 'j' && step->length) {
        trial->misbehaved = true;
        (void)conn_stream_write(trial->peer, &(struct iovec){step->bytes, step->length}, 1,
                                STREAM_NO_FD);
    } else if (step->command == 'x') {
        conn_stream_close(trial->peer);
        trial->peer = NULL;
    }
}

static void never_called(void *arg)
{
    expect(!arg);
}

/* All in one task, so that the loop gets no turn, and only the steps read and write. */
static void trial_run(void *arg)
{
    ring_trial *trial = arg;
    int ends[2];
    expect(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    expect_ok(conn_stream_create(ends[0], &trial->stream));
    expect_ok(conn_stream_create(ends[1], &trial->peer));
    expect_ok(ring_stream_enable(trial->stream, trial->loop));
    expect_ok(conn_stream_watch(trial->stream, trial->loop, never_called, never_called, trial));
    for (size_t steps = 0; script_next(&trial->step); steps++) {
        char command = trial->step.command;
        if (steps >= MOST_STEPS)
            continue;
        struct iovec buffer = strchr("sdrw", command) ? buffer_make(trial) : (struct iovec){0};
        if (command == 'r')
            stream_read(trial, buffer);
        else if (command == 'w')
            stream_write(trial, buffer);
        else if (trial->peer)
            peer_step(trial, buffer);
        free(buffer.iov_base);
    }
    conn_stream_close(trial->stream);
    conn_stream_close(trial->peer);
    if (trial->pair)
        ring_pair_unmap(trial->pair);
}

bool fuzz_rings(const char *input, size_t size)
{
    ring_trial trial = {.step = script_open(input, size)};
    expect_ok(loop_create("fuzz", &trial.loop));
    loop_call(trial.loop, trial_run, &trial);
    loop_stop(trial.loop);
    loop_release(trial.loop);
    return !trial.failed && (trial.misbehaved || trial.received == trial.sent);
}

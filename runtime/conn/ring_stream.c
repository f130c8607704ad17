/*
 * The end that finds itself writing often makes a pair of rings, and *offers* it: the descriptor
 * goes along with its next bytes. The other end maps the pair, and accepts by changing a word in
 * it. Each end, once it knows of that, notes in its ring how many bytes it has sent by the socket,
 * and writes to the ring from then on. Its reader takes that many from the socket, and then
 * follows.
 *
 * After those bytes the socket carries only *bells*: single bytes that wake an end which has
 * stopped polling (see loop_poll). Its closing still tells at once of a death, which the reader
 * reports only when it has emptied the ring.
 *
 * tests/model/ring.pml follows these functions.
 */
#include "conn/ring_stream.h"

#include "base/clock.h"
#include "base/clofork.h"
#include "base/status.h"
#include "conn/ring.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* Busy is this many writes in a period. Setting up costs about as much as they do on the socket. */
#define BUSY_WRITES 32
#define BUSY_PERIOD COVEY_MILLISECONDS(250)
#define BYTES_PER_WRITE 4096 /* a long write counts as several */

#define OFFER_PERIOD COVEY_SECONDS(1)       /* between tries, while one end is short of something */
#define TRIM_PERIOD COVEY_MILLISECONDS(500) /* extra pages go after one or two, if unused */

/* In the first ring of a pair. Only a compare-and-swap ends OFFER_OPEN, so both ends agree how. */
enum {
    OFFER_OPEN,
    OFFER_ACCEPTED,
    OFFER_WITHDRAWN,
};

typedef enum {
    STAGE_SOCKET,  /* no rings. An offer leads to OFFERED, and accepting one to SHARED */
    STAGE_OFFERED, /* `pair` is ours. Its acceptance leads to SHARED, its withdrawal to SOCKET */
    STAGE_SHARED,  /* this end writes to its ring, for good */
} ring_stage;

typedef struct {
    conn_stream *stream;
    event_loop *loop;
    unsigned generation; /* a forked child has no mapping */

    small_lock lock;
    ring_stage stage;
    shared_ring *pair;
    ring_writer writer;
    uint64_t socket_sent;
    size_t recent_writes;
    int64_t period_ends, next_offer;
    loop_timer trim; /* runs while the writer has extra pages */

    /* The loop's. */
    ring_reader reader;
    uint64_t socket_received;
    loop_poll input, room;
    bool awaits_room;
    int socket_error; /* how the socket ended, to be told when the ring is empty */
} ring_stream;

/* ---- Agreeing on a pair, under the lock ---- */

static void sharing_begin(ring_stream *self, shared_ring *pair, bool offered)
{
    self->stage = STAGE_SHARED;
    self->pair = pair;
    self->writer.ring = &pair[offered ? 0 : 1];
    self->reader.ring = &pair[offered ? 1 : 0];
    atomic_store(&self->writer.ring->socket_bytes, self->socket_sent);
    atomic_store(&self->writer.ring->in_use, true);
}

static void offer_check(ring_stream *self)
{
    if (self->stage == STAGE_OFFERED && atomic_load(&self->pair->offer) == OFFER_ACCEPTED)
        sharing_begin(self, self->pair, true);
}

static bool offer_close(shared_ring *pair, uint32_t outcome)
{
    uint32_t open = OFFER_OPEN;
    return atomic_compare_exchange_strong(&pair->offer, &open, outcome);
}

/* Leads to STAGE_SHARED if it comes too late. */
static void offer_withdraw(ring_stream *self)
{
    if (self->stage != STAGE_OFFERED)
        return;
    if (offer_close(self->pair, OFFER_WITHDRAWN)) {
        ring_pair_unmap(self->pair);
        self->stage = STAGE_SOCKET;
    } else {
        sharing_begin(self, self->pair, true);
    }
}

/* Returns the descriptor to send, or STREAM_NO_FD. */
static int offer_make(ring_stream *self)
{
    int fd;
    if (!ring_pair_create(&self->pair, &fd))
        return STREAM_NO_FD;
    self->pair[0].reader_wants_bell = true;
    self->pair[1].reader_wants_bell = true;
    self->stage = STAGE_OFFERED;
    return fd;
}

/* Of two offers that cross, each end withdraws its own first, so at most one is accepted. */
static void offer_accept(ring_stream *self, int fd)
{
    shared_ring *theirs;
    if (!ring_pair_map(fd, &theirs))
        return;
    offer_withdraw(self);
    if (self->stage == STAGE_SOCKET && offer_close(theirs, OFFER_ACCEPTED))
        sharing_begin(self, theirs, false);
    else
        ring_pair_unmap(theirs);
}

/* ---- Writing ---- */

/*
 * A full socket needs no bell, since the bytes in it wake the other end. After any other failure,
 * the shutdown makes this end's reader report the loss.
 */
static void bell_ring(ring_stream *self)
{
    ssize_t sent = conn_socket_write(self->stream, &(struct iovec){"", 1}, 1, STREAM_NO_FD);
    if (sent < 0 && sent != -EAGAIN) /* a bell that was lost in silence would be a hang */
        conn_stream_shutdown(self->stream, SHUT_RD);
}

static void on_trim(loop_timer *timer)
{
    ring_stream *self = CONTAINER_OF(timer, ring_stream, trim);
    lock_take(&self->lock);
    ring_trim(&self->writer);
    if (self->writer.extra_bytes)
        loop_timer_start(self->loop, timer, clock_after(TRIM_PERIOD));
    lock_drop(&self->lock);
}

static ssize_t write_to_ring(ring_stream *self, struct iovec *parts, size_t count)
{
    bool had_extra = self->writer.extra_bytes;
    ssize_t written = ring_write(&self->writer, parts, count);
    if (written > 0 && ring_bell_is_due(&self->writer.ring->reader_wants_bell))
        bell_ring(self);
    if (UNLIKELY(!had_extra && self->writer.extra_bytes))
        loop_timer_start(self->loop, &self->trim, clock_after(TRIM_PERIOD));
    return written;
}

static bool offer_is_due(ring_stream *self)
{
    int64_t now = clock_now();
    if (self->recent_writes >= BUSY_WRITES && now >= self->next_offer) {
        self->next_offer = now + OFFER_PERIOD;
        return true;
    }
    if (now >= self->period_ends) {
        self->period_ends = now + BUSY_PERIOD;
        self->recent_writes = 0;
    }
    return false;
}

static ssize_t write_to_socket(ring_stream *self, struct iovec *parts, size_t count, bool offers)
{
    int fd = offers ? offer_make(self) : STREAM_NO_FD;
    ssize_t sent = conn_socket_write(self->stream, parts, count, fd);
    if (fd != STREAM_NO_FD) {
        close(fd);
        if (sent < 0)
            offer_withdraw(self);
        if (sent == -EAGAIN)
            self->next_offer = 0;
        else if (sent < 0) /* the kernel limits the descriptors that are on their way */
            sent = conn_socket_write(self->stream, parts, count, STREAM_NO_FD);
    }
    if (sent > 0) {
        self->socket_sent += (size_t)sent;
        self->recent_writes += 1 + (size_t)sent / BYTES_PER_WRITE;
    }
    return sent;
}

static ssize_t carrier_write(conn_stream *stream, struct iovec *parts, size_t count)
{
    ring_stream *self = stream->carrier_state;
    if (UNLIKELY(self->generation != fork_generation()))
        return -EBADF;
    lock_take(&self->lock);
    offer_check(self);
    bool offers = self->stage != STAGE_SHARED && offer_is_due(self);
    if (offers)
        offer_withdraw(self); /* one that the other end could not take */
    ssize_t written = self->stage == STAGE_SHARED ? write_to_ring(self, parts, count)
                                                  : write_to_socket(self, parts, count, offers);
    lock_drop(&self->lock);
    return written;
}

/* ---- Waiting for room, on the loop ---- */

static void on_room(loop_poll *poll)
{
    ring_stream *self = CONTAINER_OF(poll, ring_stream, room);
    self->awaits_room = false;
    loop_poll_stop(self->loop, poll);
    self->stream->on_writable(self->stream->arg);
}

static bool carrier_await_room(conn_stream *stream)
{
    ring_stream *self = stream->carrier_state;
    assert_on_loop(self->loop);
    lock_take(&self->lock);
    bool shared = self->stage == STAGE_SHARED;
    if (shared) {
        self->room.word = &self->writer.ring->consumed;
        self->room.wants_bell = &self->writer.ring->writer_wants_bell;
        /* If there is room already, a position that the reader has passed ends the wait at once. */
        self->room.seen = self->writer.consumed - !self->writer.is_full;
    }
    lock_drop(&self->lock);
    if (!shared)
        return conn_socket_await_room(stream);
    self->awaits_room = true;
    loop_poll_start(self->loop, &self->room);
    return true;
}

/* ---- Reading, on the loop ---- */

static void on_input(loop_poll *poll)
{
    conn_stream *stream = CONTAINER_OF(poll, ring_stream, input)->stream;
    stream->on_readable(stream->arg);
}

/* A bell does not say which of the two it is for. */
static void polls_start(ring_stream *self)
{
    loop_poll_start(self->loop, &self->input);
    if (self->awaits_room)
        loop_poll_start(self->loop, &self->room);
}

static void carrier_socket_ready(conn_stream *stream)
{
    ring_stream *self = stream->carrier_state;
    if (!stream->reads_memory)
        return;
    char bells[64];
    ssize_t got = conn_socket_read(stream, &(struct iovec){bells, sizeof bells}, 1, NULL);
    if (got < 0 && got != -EAGAIN)
        self->socket_error = (int)-got;
    polls_start(self);
}

/*
 * Loads `in_use` only after the read. The writer sets it before its first bell, so if the read took
 * any bells, `socket_bytes` is known, and they are not mistaken for the stream's bytes. Returns 0
 * if the writer has moved to its ring, and none of the stream's bytes were left in the socket.
 */
static ssize_t read_from_socket(ring_stream *self, struct iovec *parts, size_t count)
{
    int fd;
    ssize_t got = conn_socket_read(self->stream, parts, count, &fd);
    lock_take(&self->lock);
    if (fd >= 0)
        offer_accept(self, fd);
    offer_check(self);
    shared_ring *ring = self->reader.ring;
    lock_drop(&self->lock);
    if (fd >= 0)
        close(fd);

    uint64_t came = got > 0 ? (uint64_t)got : 0;
    bool moved = ring && atomic_load(&ring->in_use);
    uint64_t end = moved ? atomic_load(&ring->socket_bytes) : UINT64_MAX;
    if (end < self->socket_received)
        return -EPROTO;
    uint64_t left = end - self->socket_received;
    self->socket_received += came < left ? came : left;
    if (came < left)
        return got;
    self->socket_error = got < 0 && got != -EAGAIN ? (int)-got : 0;
    self->input.word = &ring->written;
    self->input.wants_bell = &ring->reader_wants_bell;
    self->stream->reads_memory = true;
    polls_start(self);
    return (ssize_t)left;
}

static ssize_t carrier_read(conn_stream *stream, struct iovec *parts, size_t count)
{
    ring_stream *self = stream->carrier_state;
    ssize_t got = stream->reads_memory ? 0 : read_from_socket(self, parts, count);
    if (got)
        return got;
    got = ring_read(&self->reader, parts, count);
    if (got < 0)
        return got == -EAGAIN && self->socket_error ? -self->socket_error : got;
    self->input.seen += (size_t)got;
    self->input.expected = self->reader.next;
    if (ring_bell_is_due(&self->reader.ring->writer_wants_bell))
        bell_ring(self);
    return got;
}

/* The first write to the ring rings a bell, so until the reader follows, the socket tells. */
static bool carrier_has_input(const conn_stream *stream)
{
    const ring_stream *self = stream->carrier_state;
    return stream->reads_memory ? ring_has_input(&self->reader) : conn_socket_has_input(stream);
}

static void carrier_close(conn_stream *stream)
{
    ring_stream *self = stream->carrier_state;
    loop_poll_stop(self->loop, &self->input);
    loop_poll_stop(self->loop, &self->room);
    (void)loop_timer_stop(self->loop, &self->trim);
    if (self->stage != STAGE_SOCKET && self->generation == fork_generation())
        ring_pair_unmap(self->pair);
    free(self);
}

covey_status ring_stream_enable(conn_stream *stream, event_loop *loop)
{
    static const stream_carrier carrier = {.write = carrier_write,
                                           .read = carrier_read,
                                           .has_input = carrier_has_input,
                                           .close = carrier_close,
                                           .await_room = carrier_await_room,
                                           .socket_ready = carrier_socket_ready};
    assert(stream->is_unix && !stream->carrier);
    ring_stream *self = malloc(sizeof *self);
    if (!self)
        return fail_no_memory();
    *self = (ring_stream){.stream = stream,
                          .loop = loop,
                          .generation = fork_generation(),
                          .trim.fire = on_trim,
                          .input.changed = on_input,
                          .room.changed = on_room};
    stream->carrier = &carrier;
    stream->carrier_state = self;
    return COVEY_OK;
}

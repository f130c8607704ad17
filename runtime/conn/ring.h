/*
 * A ring of bytes in shared memory, from one writer to one reader in another process.
 *
 * Positions count bytes since the start, and never wrap. Position P is at offset
 * (P - origin) % RING_BYTES. Whenever the writer finds the ring empty it may move the origin, to
 * start again at offset 0. So a ring whose reader keeps up uses one page, however large it is.
 *
 * Neither end trusts the other. Each keeps its own position in private memory, loads the other's
 * once for each call and checks it, and the reader copies bytes out before anything parses them.
 *
 * tests/model/ring.pml follows these functions.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

#define RING_SPAN ((size_t)512 << 10) /* with the head; a multiple of any page size */
#define RING_LINE 128                 /* some processors fetch cache lines in pairs */
#define RING_HEAD_BYTES ((size_t)3 * RING_LINE)
#define RING_BYTES (RING_SPAN - RING_HEAD_BYTES)

typedef struct {
    _Alignas(RING_LINE) _Atomic uint64_t written;
    _Atomic uint64_t origin;

    _Alignas(RING_LINE) _Atomic uint64_t consumed;

    /* Seldom written, so both ends keep a copy in their caches. See loop_poll and ring_stream.c. */
    _Alignas(RING_LINE) _Atomic uint32_t reader_wants_bell;
    _Atomic uint32_t writer_wants_bell;
    _Atomic uint32_t offer;
    _Atomic uint32_t in_use; /* the writer has left the socket, after sending `socket_bytes` */
    _Atomic uint64_t socket_bytes;

    _Alignas(RING_LINE) uint8_t bytes[RING_BYTES];
} shared_ring;

_Static_assert(sizeof(shared_ring) == RING_SPAN, "rings start on page boundaries");

/* Makes a sealed file of two rings, and maps it. False if memory or descriptors are short. */
bool ring_pair_create(shared_ring **pair, int *fd);

/* Maps another process's. False also if it is not such a file. */
bool ring_pair_map(int fd, shared_ring **pair);

void ring_pair_unmap(shared_ring *pair);

/* Zero these, and set `ring`. */
typedef struct {
    shared_ring *ring;
    uint64_t written, origin;
    uint64_t consumed;  /* as last seen */
    size_t extra_bytes; /* of the pages that it has allocated after the first */
    bool extra_used;    /* since the last ring_trim() */
    bool is_full;       /* the last write took nothing, and none will until `consumed` changes */
} ring_writer;

typedef struct {
    shared_ring *ring;
    _Atomic uint64_t consumed;
    const uint8_t *next; /* where the next byte will be, unless the origin moves */
} ring_reader;

/*
 * Both return how many bytes moved; or -EAGAIN; or -EPROTO if the other end's position is
 * impossible. After moving bytes, call ring_bell_is_due() with the other end's flag.
 */
ssize_t ring_write(ring_writer *writer, const struct iovec *parts, size_t count);
ssize_t ring_read(ring_reader *reader, const struct iovec *parts, size_t count);

/* Any thread. */
static inline bool ring_has_input(const ring_reader *reader)
{
    return atomic_load(&reader->ring->written) != atomic_load(&reader->consumed);
}

/* True once for each time that the other end has stopped polling. Pairs with poll_rest(). */
static inline bool ring_bell_is_due(_Atomic uint32_t *wants_bell)
{
    return atomic_load(wants_bell) && atomic_exchange(wants_bell, 0);
}

/* Frees all pages but the first, if the ring is empty and has not used them since the last call. */
void ring_trim(ring_writer *writer);

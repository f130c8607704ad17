#include "conn/ring.h"

#include "base/old_libc.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAIR_BYTES (2 * RING_SPAN)
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) /* or a touch could give SIGBUS */

/* The writer looks whether the ring is empty each time it passes a multiple of this. */
#define STRIDE_BYTES 4096

static size_t least(size_t one, size_t other)
{
    return one < other ? one : other;
}

/* ---- Pages ---- */

static size_t page_bytes(void)
{
    return (size_t)getpagesize();
}

/* Gives an error where a first touch would give SIGBUS. Kernels before 5.14 say EINVAL. */
static bool pages_allocate(void *start, size_t bytes)
{
    return madvise(start, bytes, MADV_POPULATE_WRITE) == 0 || errno == EINVAL;
}

bool ring_pair_map(int fd, shared_ring **pair)
{
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || (seals & SEALS) != SEALS || fstat(fd, &file) != 0 ||
        file.st_size != PAIR_BYTES)
        return false;
    shared_ring *mapped = mmap(NULL, PAIR_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        return false;
    if (madvise(mapped, PAIR_BYTES, MADV_DONTFORK) != 0 ||
        !pages_allocate(&mapped[0], page_bytes()) || !pages_allocate(&mapped[1], page_bytes())) {
        ring_pair_unmap(mapped);
        return false;
    }
    *pair = mapped;
    return true;
}

bool ring_pair_create(shared_ring **pair, int *fd)
{
    struct rlimit file; /* to go beyond it raises SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &file) == 0 && file.rlim_cur < PAIR_BYTES)
        return false;
    int made = memfd_create("covey-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (made < 0)
        return false;
    if (ftruncate(made, PAIR_BYTES) != 0 || fcntl(made, F_ADD_SEALS, SEALS) != 0 ||
        !ring_pair_map(made, pair)) {
        close(made);
        return false;
    }
    *fd = made;
    return true;
}

void ring_pair_unmap(shared_ring *pair)
{
    (void)munmap(pair, PAIR_BYTES);
}

/* ---- Writing ---- */

/* Acquires from ring_read(), so that the bytes have been copied out before they are overwritten. */
static bool consumed_load(ring_writer *writer)
{
    uint64_t consumed = atomic_load_explicit(&writer->ring->consumed, memory_order_acquire);
    if (writer->written - consumed > writer->written - writer->consumed)
        return false;
    writer->is_full &= consumed == writer->consumed;
    writer->consumed = consumed;
    return true;
}

/* The reader looks at the origin only when there are bytes to read, so it may move while empty. */
static bool restart_if_empty(ring_writer *writer)
{
    if (writer->consumed != writer->written)
        return false;
    writer->origin = writer->written;
    atomic_store_explicit(&writer->ring->origin, writer->origin, memory_order_relaxed);
    return true;
}

/* How many of `wanted` bytes from `offset` on have pages. If memory is short, the ring is too. */
static size_t pages_cover(ring_writer *writer, size_t offset, size_t wanted)
{
    size_t page = page_bytes(), end = least(RING_HEAD_BYTES + offset + wanted, RING_SPAN);
    size_t allocated = page + writer->extra_bytes;
    writer->extra_used |= end > page;
    if (end <= allocated)
        return wanted;
    size_t more = (end - allocated + page - 1) / page * page;
    if (!pages_allocate((uint8_t *)writer->ring + allocated, more))
        return allocated - RING_HEAD_BYTES - offset;
    writer->extra_bytes += more;
    return wanted;
}

static size_t room_left(const ring_writer *writer)
{
    return RING_BYTES - (size_t)(writer->written - writer->consumed);
}

/* Copies `total` bytes between the parts and the ring from `offset` on, and returns the new one. */
static inline size_t bytes_copy(shared_ring *ring, size_t offset, const struct iovec *parts,
                                size_t total, bool inwards)
{
    for (size_t done = 0; total;) {
        size_t count = least(least(parts->iov_len - done, total), RING_BYTES - offset);
        if (count && inwards)
            memcpy(ring->bytes + offset, (uint8_t *)parts->iov_base + done, count);
        else if (count)
            memcpy((uint8_t *)parts->iov_base + done, ring->bytes + offset, count);
        total -= count;
        offset = offset + count == RING_BYTES ? 0 : offset + count;
        done += count;
        if (done == parts->iov_len) {
            parts++;
            done = 0;
        }
    }
    return offset;
}

static size_t parts_length(const struct iovec *parts, size_t count)
{
    size_t length = 0;
    for (size_t i = 0; i < count; i++)
        length += parts[i].iov_len;
    return length;
}

ssize_t ring_write(ring_writer *writer, const struct iovec *parts, size_t count)
{
    size_t length = parts_length(parts, count);
    size_t offset = (writer->written - writer->origin) % RING_BYTES;
    size_t last = RING_HEAD_BYTES + offset - 1;
    if (last % STRIDE_BYTES + length >= STRIDE_BYTES || length > room_left(writer)) {
        if (!consumed_load(writer))
            return -EPROTO;
        offset = restart_if_empty(writer) ? 0 : offset;
        length = pages_cover(writer, offset, least(length, room_left(writer)));
    }
    writer->is_full = !length;
    if (!length)
        return -EAGAIN;
    (void)bytes_copy(writer->ring, offset, parts, length, true);
    writer->written += length;
    /* Publishes the bytes and the origin, and must not pass the load in ring_bell_is_due(). */
    atomic_store(&writer->ring->written, writer->written);
    return (ssize_t)length;
}

void ring_trim(ring_writer *writer)
{
    bool was_used = writer->extra_used;
    writer->extra_used = false;
    if (was_used || !consumed_load(writer) || !restart_if_empty(writer))
        return;
    (void)madvise((uint8_t *)writer->ring + page_bytes(), writer->extra_bytes, MADV_REMOVE);
    writer->extra_bytes = 0;
}

/* ---- Reading ---- */

ssize_t ring_read(ring_reader *reader, const struct iovec *parts, size_t count)
{
    shared_ring *ring = reader->ring;
    uint64_t consumed = atomic_load_explicit(&reader->consumed, memory_order_relaxed);
    uint64_t waiting = atomic_load_explicit(&ring->written, memory_order_acquire) - consumed;
    if (waiting > RING_BYTES)
        return -EPROTO;
    size_t length = least(waiting, parts_length(parts, count));
    if (!length)
        return -EAGAIN;
    uint64_t origin = atomic_load_explicit(&ring->origin, memory_order_relaxed);
    size_t offset = bytes_copy(ring, (consumed - origin) % RING_BYTES, parts, length, false);
    reader->next = ring->bytes + offset;
    atomic_store_explicit(&reader->consumed, consumed + length, memory_order_relaxed);
    atomic_store(&ring->consumed, consumed + length); /* ordered as in ring_write() */
    return (ssize_t)length;
}

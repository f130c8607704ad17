#include "conn/ring.h"
#include "conn/ring_stream.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static uint8_t byte_at(uint64_t position)
{
    return (uint8_t)(position * 0x9e3779b97f4a7c15 >> 56);
}

static void pattern_fill(uint8_t *bytes, size_t count, uint64_t position)
{
    for (size_t i = 0; i < count; i++)
        bytes[i] = byte_at(position + i);
}

static void pattern_check(const uint8_t *bytes, size_t count, uint64_t position)
{
    for (size_t i = 0; i < count; i++)
        assert_true(bytes[i] == byte_at(position + i));
}

/* ---- A ring, through two mappings ---- */

static int file;
static ring_writer writer;
static ring_reader reader;
static uint8_t scratch[RING_SPAN];

static void ring_start(void)
{
    assert_true(ring_pair_create(&writer.ring, &file) && ring_pair_map(file, &reader.ring));
}

static void ring_finish(void)
{
    ring_pair_unmap(writer.ring);
    ring_pair_unmap(reader.ring);
    close(file);
}

TestSuite(ring, .init = ring_start, .fini = ring_finish);

static ssize_t put(size_t count)
{
    pattern_fill(scratch, count, writer.written);
    struct iovec parts[] = {{scratch, count / 3}, {0}, {scratch + count / 3, count - count / 3}};
    return ring_write(&writer, parts, 3);
}

static ssize_t take(size_t count)
{
    uint64_t position = reader.consumed;
    struct iovec parts[] = {{scratch, count / 2}, {scratch + count / 2, count - count / 2}};
    ssize_t got = ring_read(&reader, parts, 2);
    pattern_check(scratch, got > 0 ? (size_t)got : 0, position);
    return got;
}

static size_t pages_in_use(void)
{
    struct stat about;
    assert_true(fstat(file, &about) == 0);
    return (size_t)about.st_blocks * 512 / (size_t)getpagesize();
}

Test(ring, keeps_order_through_wraps_restarts_and_trims)
{
    test_random random = random_start();
    while (reader.consumed < 20 * RING_BYTES) {
        size_t count = 1 + random_below(&random, (uint64_t)1 << random_below(&random, 20));
        size_t waiting = writer.written - reader.consumed;
        if (random_below(&random, 2)) {
            size_t fits = count < RING_BYTES - waiting ? count : RING_BYTES - waiting;
            cr_assert_eq(put(count), fits ? (ssize_t)fits : -EAGAIN);
        } else {
            cr_assert_eq(take(count),
                         waiting ? (ssize_t)(count < waiting ? count : waiting) : -EAGAIN);
        }
        if (!random_below(&random, 4))
            ring_trim(&writer);
    }
}

Test(ring, uses_one_page_while_its_reader_keeps_up_and_gives_the_others_back)
{
    size_t at_first = pages_in_use();
    for (int i = 0; i < 10000; i++)
        assert_true(put(150) == 150 && take(1000) == 150);
    cr_assert_eq(pages_in_use(), at_first);

    cr_assert_eq(put(RING_SPAN / 2), RING_SPAN / 2);
    ring_trim(&writer);
    ring_trim(&writer);
    cr_assert_gt(pages_in_use(), at_first, "bytes that wait must stay");
    cr_assert_eq(take(RING_SPAN), RING_SPAN / 2);
    ring_trim(&writer);
    cr_assert_eq(pages_in_use(), at_first);
    assert_true(put(9000) == 9000 && take(9000) == 9000);
}

Test(ring, refuses_impossible_positions)
{
    assert_true(put(100) == 100 && take(60) == 60);
    writer.ring->written = 60 + RING_BYTES + 1;
    cr_assert_eq(take(10), -EPROTO);
    writer.ring->written = 59;
    cr_assert_eq(take(10), -EPROTO);
    reader.ring->consumed = 101;
    cr_assert_eq(put(8000), -EPROTO);
}

Test(ring, maps_only_a_file_that_cannot_shrink)
{
    shared_ring *pair;
    cr_assert_neq(ftruncate(file, 0), 0);
    int other = memfd_create("other", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    assert_true(ftruncate(other, 2 * RING_SPAN) == 0);
    cr_assert_not(ring_pair_map(other, &pair));
    assert_true(ftruncate(other, RING_SPAN) == 0);
    assert_true(fcntl(other, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0);
    cr_assert_not(ring_pair_map(other, &pair));
    close(other);
}

Test(ring, is_not_mapped_in_a_forked_child)
{
    int status;
    pid_t child = fork();
    if (!child)
        _exit(msync(writer.ring, RING_SPAN, MS_ASYNC) == 0 || errno != ENOMEM);
    assert_true(waitpid(child, &status, 0) == child);
    cr_assert_eq(status, 0);
}

/* ---- Two ends of a stream, each on a loop whose thread sleeps whenever it can ---- */

typedef struct {
    event_loop *loop;
    conn_stream *stream;
    test_random random;
    uint64_t goal;
    _Atomic uint64_t sent, received;
    _Atomic int error;
    bool echoes; /* it sends only as much as it has received, and one byte more if it `leads` */
    bool leads;
    uint8_t buffer[200 << 10];
} stream_end;

static stream_end ends[2];

static size_t size_choose(stream_end *self)
{
    return 1 + random_below(&self->random, sizeof self->buffer >> random_below(&self->random, 16));
}

static void end_write(void *arg)
{
    stream_end *self = arg;
    uint64_t limit = self->echoes ? self->received + self->leads : self->goal;
    limit = limit < self->goal ? limit : self->goal;
    while (self->sent < limit) {
        size_t count = size_choose(self);
        struct iovec part = {self->buffer, count < limit - self->sent ? count : limit - self->sent};
        pattern_fill(self->buffer, part.iov_len, self->sent);
        ssize_t sent = conn_stream_write(self->stream, &part, 1, STREAM_NO_FD);
        assert_true(sent > 0 || (sent == -EAGAIN && conn_stream_await_room(self->stream)));
        if (sent < 0)
            return;
        self->sent += (size_t)sent;
    }
}

static void end_read(void *arg)
{
    stream_end *self = arg;
    ssize_t got =
        conn_stream_read(self->stream, &(struct iovec){self->buffer, size_choose(self)}, 1, NULL);
    if (got > 0) {
        pattern_check(self->buffer, (size_t)got, self->received);
        self->received += (size_t)got;
        if (self->echoes)
            end_write(self);
    } else if (got != -EAGAIN && !self->error) {
        self->error = (int)-got;
    }
}

static void end_open(void *arg)
{
    stream_end *self = arg;
    assert_ok(ring_stream_enable(self->stream, self->loop));
    assert_ok(conn_stream_watch(self->stream, self->loop, end_read, end_write, self));
}

static void end_close(void *arg)
{
    stream_end *self = arg;
    conn_stream_close(self->stream);
    self->stream = NULL;
}

static void ends_start(void)
{
    int sockets[2];
    test_random random = random_start();
    assert_true(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0);
    for (size_t i = 0; i < 2; i++) {
        ends[i].random.state = random_next(&random);
        assert_ok(loop_create("test", &ends[i].loop));
        assert_ok(conn_stream_create(sockets[i], &ends[i].stream));
        loop_call(ends[i].loop, end_open, &ends[i]);
    }
}

static void ends_finish(void)
{
    for (size_t i = 0; i < 2; i++) {
        loop_call(ends[i].loop, end_close, &ends[i]);
        loop_stop(ends[i].loop);
        loop_release(ends[i].loop);
    }
    assert_true(count_mappings("covey-ring") == 0);
}

TestSuite(ring_stream, .init = ends_start, .fini = ends_finish);

static void goal_raise(void *arg)
{
    stream_end *self = arg;
    self->goal += self->echoes ? 2000 : 4 << 20;
    end_write(self);
}

/* Both ends send at once, so their offers may cross. */
static void exchange(void)
{
    for (size_t i = 2; i--;)
        loop_call(ends[i].loop, goal_raise, &ends[i]);
    assert_eventually(ends[0].received == ends[1].goal && ends[1].received == ends[0].goal);
}

static bool both_read_memory(void)
{
    exchange();
    return ends[0].stream->reads_memory && ends[1].stream->reads_memory;
}

Test(ring_stream, keeps_order_both_ways_as_it_moves_to_memory)
{
    assert_eventually(both_read_memory());
    exchange();
    cr_assert_eq(count_mappings("covey-ring"), 2);
}

Test(ring_stream, wakes_a_reader_that_sleeps_between_bytes)
{
    ends[0].echoes = ends[1].echoes = ends[0].leads = true;
    assert_eventually(both_read_memory());
    exchange();
}

Test(ring_stream, goes_on_by_its_socket_while_descriptors_are_short)
{
    struct rlimit files;
    assert_true(getrlimit(RLIMIT_NOFILE, &files) == 0);
    assert_true(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max}) == 0);
    exchange();
    assert_true(setrlimit(RLIMIT_NOFILE, &files) == 0);
    cr_assert_eq(count_mappings("covey-ring"), 0);
    assert_eventually(both_read_memory());
}

static void last_words_say(void *arg)
{
    stream_end *self = arg;
    self->goal += RING_BYTES;
    end_write(self);
    end_close(self);
}

/* On the reader's loop, which so reads nothing until the writer has gone. */
static void death_miss(void *writing_end)
{
    loop_call(ends[0].loop, last_words_say, writing_end);
}

Test(ring_stream, tells_of_the_end_only_after_the_last_bytes)
{
    assert_eventually(both_read_memory());
    uint64_t before = ends[0].sent;
    loop_call(ends[1].loop, death_miss, &ends[0]);
    assert_eventually(ends[1].error);
    cr_assert_eq(ends[1].received, before + RING_BYTES);
}

static size_t shared_kib(void)
{
    const char *line = strstr(test_read_file("/proc/self/status", NULL), "RssShmem:");
    return strtoul(line + strlen("RssShmem:"), NULL, 10);
}

Test(ring_stream, gives_its_pages_back_when_it_goes_idle)
{
    size_t before = shared_kib();
    assert_eventually(both_read_memory());
    exchange();
    assert_eventually(shared_kib() <= before + 4 * (size_t)getpagesize() / 1024);
    exchange();
}

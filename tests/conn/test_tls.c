/* The contract of a stream, when TLS carries it. A test may stand between the two ends. */
#include "base/clock.h"
#include "conn/tls.h"
#include "tests/conn/tls_pair.h"

#include <malloc.h>
#include <openssl/err.h>
#include <poll.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RECORD_OVERHEAD 22
#define FLOW_BYTES ((size_t)3 << 20)
#define LONGEST_PIECE 100000

TestSuite(tls, .timeout = 120);

static ssize_t write_some(conn_stream *to, const void *bytes, size_t length)
{
    return conn_stream_write(to, &(struct iovec){(void *)bytes, length}, 1, STREAM_NO_FD);
}

static ssize_t read_some(conn_stream *from, void *bytes, size_t length)
{
    return conn_stream_read(from, &(struct iovec){bytes, length}, 1, NULL);
}

/* Takes what the dialer has sent off the wire, before the listener sees it. */
static size_t intercept(const tls_pair *pair, uint8_t *records, size_t most)
{
    ssize_t count = recv(pair->listener->fd, records, most, 0);
    assert_true(count > 0);
    return (size_t)count;
}

static void inject(const tls_pair *pair, const uint8_t *records, size_t length)
{
    assert_true(send(pair->dialer->fd, records, length, 0) == (ssize_t)length);
}

/* ---- Four threads, on sockets that take a fraction of a record ---- */

typedef struct {
    conn_stream *stream;
    const uint8_t *bytes;
    test_random random;
} flow;

/* Cuts a new block of random length into three parts, of which some may be empty. */
static uint8_t *parts_make(flow *self, size_t left, struct iovec parts[3], size_t *length)
{
    size_t longest = random_below(&self->random, 2) ? LONGEST_PIECE : 20;
    *length = 1 + random_below(&self->random, left < longest ? left : longest);
    uint8_t *block = malloc(*length);
    size_t first = random_below(&self->random, *length + 1);
    size_t second = random_below(&self->random, *length - first + 1);
    parts[0] = (struct iovec){block, first};
    parts[1] = (struct iovec){block + first, second};
    parts[2] = (struct iovec){block + first + second, *length - first - second};
    return block;
}

static void *flow_write(void *arg)
{
    flow *self = arg;
    for (size_t at = 0, length; at < FLOW_BYTES;) {
        struct iovec parts[3];
        uint8_t *block = parts_make(self, FLOW_BYTES - at, parts, &length);
        memcpy(block, self->bytes + at, length);
        ssize_t count = conn_stream_write(self->stream, parts, 3, STREAM_NO_FD);
        free(block);
        assert_true(count > 0 ||
                    (count == -EAGAIN && conn_stream_wait(self->stream, POLLOUT, COVEY_FOREVER)));
        at += count > 0 ? (size_t)count : 0;
    }
    conn_stream_shutdown(self->stream, SHUT_WR); /* which must lose nothing that was counted */
    return NULL;
}

static void *flow_read(void *arg)
{
    flow *self = arg;
    size_t at = 0, length;
    for (ssize_t count = 0; count != -STREAM_ENDED;) {
        assert_true(conn_stream_wait(self->stream, POLLIN, COVEY_FOREVER));
        struct iovec parts[3];
        uint8_t *block = parts_make(self, FLOW_BYTES, parts, &length);
        count = conn_stream_read(self->stream, parts, 3, NULL);
        assert_true(count > 0 || count == -EAGAIN || count == -STREAM_ENDED);
        length = count > 0 ? (size_t)count : 0;
        assert_true(at + length <= FLOW_BYTES && memcmp(block, self->bytes + at, length) == 0);
        at += length;
        free(block);
    }
    assert_true(at == FLOW_BYTES);
    return NULL;
}

Test(tls, carries_every_byte_both_ways_at_once_through_full_sockets)
{
    tls_pair pair = tls_pair_open();
    test_random random = random_start();
    uint8_t *bytes = malloc(FLOW_BYTES);
    random_fill(&random, bytes, FLOW_BYTES);
    flow flows[4];
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) {
        flows[i] = (flow){i % 2 ? pair.dialer : pair.listener, bytes, {random_next(&random)}};
        assert_true(
            !setsockopt(flows[i].stream->fd, SOL_SOCKET, SO_SNDBUF, &(int){1}, sizeof(int)));
        assert_true(!pthread_create(&threads[i], NULL, i < 2 ? flow_write : flow_read, &flows[i]));
    }
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    free(bytes);
    tls_pair_close(&pair);
}

/* ---- Readiness ---- */

typedef struct {
    conn_stream *stream;
    event_loop *loop;
    size_t left;
    sem_t done;
} slow_reader;

static void read_one_byte(void *arg)
{
    slow_reader *reader = arg;
    assert_true(read_some(reader->stream, &(char){0}, 1) == 1);
    if (!--reader->left) {
        conn_stream_unwatch(reader->stream);
        sem_post(&reader->done);
    }
}

static void watch_on_loop(void *arg)
{
    slow_reader *reader = arg;
    assert_ok(conn_stream_watch(reader->stream, reader->loop, read_one_byte, NULL, reader));
}

Test(tls, counts_what_it_has_taken_from_the_socket_as_input)
{
    tls_pair pair = tls_pair_open();
    cr_assert(write_some(pair.dialer, "first", 5) == 5 && write_some(pair.dialer, "next", 4) == 4);
    cr_assert_eq(read_some(pair.listener, &(char){0}, 1), 1);
    cr_assert_eq(recv(pair.listener->fd, &(char){0}, 1, MSG_PEEK), -1);
    cr_assert(conn_stream_has_input(pair.listener) && conn_stream_wait(pair.listener, POLLIN, 0));

    event_loop *loop;
    slow_reader reader = {.stream = pair.listener, .left = 8};
    assert_true(sem_init(&reader.done, 0, 0) == 0);
    assert_ok(loop_create("test", &loop));
    reader.loop = loop;
    loop_call(loop, watch_on_loop, &reader);
    while (sem_wait(&reader.done) != 0)
        continue;
    loop_stop(loop);
    cr_assert_not(conn_stream_has_input(pair.listener) ||
                  conn_stream_wait(pair.listener, POLLIN, 0));
    tls_pair_close(&pair);
    loop_release(loop);
}

/* Or a peer that stalled within a record would seem alive for ever. */
Test(tls, does_not_count_part_of_a_record_as_input)
{
    tls_pair pair = tls_pair_open();
    uint8_t records[256], text[8];
    cr_assert(write_some(pair.dialer, "first", 5) == 5 && write_some(pair.dialer, "next", 4) == 4);
    size_t length = intercept(&pair, records, sizeof records);
    inject(&pair, records, length - 1);
    cr_assert_eq(read_some(pair.listener, text, 5), 5);
    cr_assert_not(conn_stream_has_input(pair.listener));
    cr_assert_eq(read_some(pair.listener, text, sizeof text), -EAGAIN);
    inject(&pair, records + length - 1, 1);
    cr_assert_eq(read_some(pair.listener, text, sizeof text), 4);
    cr_assert_arr_eq(text, "next", 4);
    tls_pair_close(&pair);
}

/* ---- What is on the wire ---- */

Test(tls, gathers_small_parts_into_one_record)
{
    tls_pair pair = tls_pair_open();
    uint8_t records[256];
    struct iovec parts[] = {{"private ", 8}, {NULL, 0}, {"words", 5}};
    cr_assert_eq(conn_stream_write(pair.dialer, parts, 3, STREAM_NO_FD), 13);
    cr_assert_eq(intercept(&pair, records, sizeof records), 13 + RECORD_OVERHEAD);
    cr_assert_null(memmem(records, 13 + RECORD_OVERHEAD, "words", 5));
    tls_pair_close(&pair);
}

/* A cipher that decrypts in place writes all of a record before it looks at the tag. */
Test(tls, leaves_no_byte_of_an_altered_record_in_the_readers_memory)
{
    static uint8_t sent[16384], records[2 * sizeof sent], seen[sizeof records], zeros[sizeof seen];
    memset(sent, 0xff, sizeof sent);
    const size_t offsets[] = {0, 1, 2, 3, 5, 8000, sizeof sent + 5, sizeof sent + 21};
    for (size_t i = 0; i < sizeof offsets / sizeof *offsets; i++) {
        tls_pair pair = tls_pair_open();
        cr_assert_eq(write_some(pair.dialer, "good", 4), 4);
        cr_assert_eq(write_some(pair.dialer, sent, sizeof sent), sizeof sent);
        size_t length = intercept(&pair, records, sizeof records);
        records[4 + RECORD_OVERHEAD + offsets[i]] ^= 0x40;
        inject(&pair, records, length);
        cr_assert_eq(read_some(pair.listener, seen, sizeof seen), 4);
        cr_assert(conn_stream_has_input(pair.listener));
        for (int again = 0; again < 2; again++)
            cr_assert_eq(read_some(pair.listener, seen, sizeof seen), -STREAM_ALTERED);
        cr_assert_arr_eq(seen + 4, zeros, sizeof seen - 4);
        cr_assert_eq(write_some(pair.listener, "more", 4), -EPIPE);
        cr_assert_eq(read_some(pair.dialer, seen, sizeof seen), -STREAM_ENDED);
        tls_pair_close(&pair);
    }
}

Test(tls, refuses_a_record_that_comes_twice)
{
    tls_pair pair = tls_pair_open();
    uint8_t records[256], text[8];
    cr_assert_eq(write_some(pair.dialer, "once", 4), 4);
    size_t length = intercept(&pair, records, sizeof records);
    inject(&pair, records, length);
    inject(&pair, records, length);
    cr_assert_eq(read_some(pair.listener, text, sizeof text), 4);
    cr_assert_eq(read_some(pair.listener, text, sizeof text), -STREAM_ALTERED);
    tls_pair_close(&pair);
}

Test(tls, tells_an_end_within_a_record_from_one_between_records)
{
    for (size_t kept = 0; kept < 4 + RECORD_OVERHEAD; kept++) {
        tls_pair pair = tls_pair_open();
        uint8_t records[256], text[8];
        cr_assert_eq(write_some(pair.dialer, "last", 4), 4);
        (void)intercept(&pair, records, sizeof records);
        inject(&pair, records, kept);
        conn_stream_shutdown(pair.dialer, SHUT_WR);
        cr_assert_eq(read_some(pair.listener, text, sizeof text), kept ? -EAGAIN : -STREAM_ENDED);
        cr_assert_eq(read_some(pair.listener, text, sizeof text),
                     kept ? -ECONNRESET : -STREAM_ENDED);
        cr_assert_eq(write_some(pair.listener, "back", 4), 4);
        cr_assert_eq(read_some(pair.dialer, text, sizeof text), 4);
        tls_pair_close(&pair);
    }
}

Test(tls, raises_no_signal_on_a_closed_socket)
{
    tls_pair pair = tls_pair_open();
    conn_stream_close(pair.listener);
    cr_assert_eq(write_some(pair.dialer, "lost", 4), -EPIPE);
    conn_stream_close(pair.dialer);
}

Test(tls, changes_its_key_on_a_long_stream)
{
    tls_pair pair = tls_pair_open();
    size_t updates = 0;
    for (uint32_t i = 0, seen; i < 70000; i++) {
        assert_true(write_some(pair.dialer, &i, sizeof i) == sizeof i);
        uint8_t records[256];
        updates += recv(pair.listener->fd, records, sizeof records, MSG_PEEK) >
                   (ssize_t)sizeof i + RECORD_OVERHEAD;
        assert_true(read_some(pair.listener, &seen, sizeof seen) == sizeof seen && seen == i);
    }
    cr_assert_eq(updates, 1);
    tls_pair_close(&pair);
}

/* ---- The process around it ---- */

static void exchange(const tls_pair *pair)
{
    static char bytes[40000];
    for (int i = 0; i < 2; i++) {
        assert_true(write_some(i ? pair->dialer : pair->listener, bytes, sizeof bytes) ==
                    sizeof bytes);
        assert_true(read_some(i ? pair->listener : pair->dialer, bytes, sizeof bytes) ==
                    sizeof bytes);
    }
}

/* mallinfo2() does not see a sanitizer's heap. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
Test(tls, holds_no_buffer_while_idle)
{
    tls_pair pairs[51];
    size_t before = 0;
    for (size_t i = 0; i < 51; i++) {
        pairs[i] = tls_pair_open();
        exchange(&pairs[i]);
        before = i ? before : mallinfo2().uordblks;
    }
    size_t each = (mallinfo2().uordblks - before) / 100;
    cr_assert_lt(each, 16384, "an idle end takes %zu bytes", each);
    for (size_t i = 0; i < 51; i++)
        tls_pair_close(&pairs[i]);
}

Test(tls, frees_its_buffers_once_it_is_busy_no_more)
{
    event_loop *loop;
    assert_ok(loop_create("test", &loop));
    tls_pair pair = tls_pair_open();
    tls_keep_buffers(pair.dialer, loop);
    tls_keep_buffers(pair.listener, loop);
    exchange(&pair);
    size_t quiet = mallinfo2().uordblks;
    while (mallinfo2().uordblks < quiet + 200000)
        exchange(&pair);
    assert_eventually(mallinfo2().uordblks < quiet + 16384);
    exchange(&pair);
    tls_pair_close(&pair);
    loop_stop(loop);
    loop_release(loop);
}
#endif

/* The stream frees its buffers after each of these reads, unless they hold part of the record. */
Test(tls, keeps_a_record_that_comes_and_is_read_a_byte_at_a_time)
{
    tls_pair pair = tls_pair_open();
    uint8_t records[256];
    char text[5] = "";
    cr_assert_eq(write_some(pair.dialer, "slow", 4), 4);
    size_t length = intercept(&pair, records, sizeof records);
    for (size_t i = 0; i < length; i++) {
        cr_assert_eq(read_some(pair.listener, text, 1), -EAGAIN);
        inject(&pair, records + i, 1);
    }
    for (size_t i = 0; i < 4; i++)
        cr_assert_eq(read_some(pair.listener, text + i, 1), 1);
    cr_assert_str_eq(text, "slow");
    tls_pair_close(&pair);
}

Test(tls, leaves_the_programs_own_errors_as_they_were)
{
    ERR_raise_data(ERR_LIB_USER, 7, "the program's");
    tls_pair pair = tls_pair_open();
    exchange(&pair);
    inject(&pair, (const uint8_t *)"no record at all", 16);
    cr_assert_eq(read_some(pair.listener, &(char){0}, 1), -STREAM_ALTERED);
    tls_pair_close(&pair);
    const char *text;
    cr_assert_eq(ERR_get_error_all(NULL, NULL, NULL, &text, NULL), ERR_PACK(ERR_LIB_USER, 0, 7));
    cr_assert_str_eq(text, "the program's");
    cr_assert_eq(ERR_get_error(), 0);
}

#include "conn/tls.h"

#include "base/clock.h"
#include "base/crypto.h"
#include "base/status.h"
#include "conn/libssl.h"
#include "conn/tls_session.h"

#include <stdlib.h>
#include <string.h>

#define RECORD_BYTES ((size_t)16 << 10) /* of plain text, at most */
#define RECORD_OVERHEAD 22              /* its header, type and tag */
#define RECORDS_PER_CALL 4              /* one system call moves so many */

/* AES-GCM is safe for 2^24 records on one key (RFC 8446, 5.5), and OpenSSL does not count them. */
#define RECORDS_PER_KEY (1U << 16)

/* Busy is this many reads and writes in a period. Heartbeats are too few, so start no timer. */
#define BUSY_USES 16
#define BUSY_PERIOD COVEY_MILLISECONDS(250)

/* The listener's first byte. Without it the dialer would be done before it had been let in. */
#define WELCOME 'w'

typedef struct {
    small_lock lock; /* for `session`, `io` and `keeping`; never held in a call on the socket */
    SSL *session;
    tls_session_io io;
    bool dialer, shaken;

    /* The reader's. `in` is empty unless `holds_input`. */
    tls_records in;
    _Atomic bool holds_input; /* a read would give bytes or an error without the socket */
    int read_error;

    /* The writer's. While `out` has bytes, the last one that was encrypted is uncounted. */
    tls_records out;
    uint32_t records_written;

    struct {
        event_loop *loop; /* NULL if buffers are never kept */
        loop_timer timer; /* runs, or is firing, while `is_busy` */
        bool is_busy;
        bool is_closed; /* while the timer was firing, so on_period_end() frees all this */
        unsigned uses;  /* in this period */
        int64_t period_ends;
        tls_records spare_in, spare_out; /* empty buffers, which `in` and `out` borrow */
    } keeping;
} tls_state;

static size_t least(size_t one, size_t other)
{
    return one < other ? one : other;
}

/* ---- Keeping buffers while the stream is busy ---- */

/* Gives `records` the spare buffer, if it has none of its own. */
static void buffer_borrow(tls_state *tls, tls_records *records, tls_records *spare)
{
    if (records->bytes)
        return;
    lock_take(&tls->lock);
    *records = *spare;
    *spare = (tls_records){0};
    lock_drop(&tls->lock);
}

/* Empties `records`. Its buffer becomes the spare one, or is freed. */
static void buffer_return(tls_state *tls, tls_records *records, tls_records *spare)
{
    if (!records->bytes)
        return;
    lock_take(&tls->lock);
    if (tls->keeping.is_busy && !spare->bytes) {
        *spare = (tls_records){.bytes = records->bytes, .capacity = records->capacity};
        records->bytes = NULL;
    }
    lock_drop(&tls->lock);
    tls_records_clear(records);
}

static bool session_is_within_record(const tls_state *tls)
{
    assert_locked(&tls->lock);
    return libssl.SSL_has_pending(tls->session) ||
           strcmp(libssl.SSL_rstate_string(tls->session), "RH") != 0;
}

/* Before 3.0.14, OpenSSL would free even a buffer that holds part of a record (CVE-2024-4741). */
static void session_free_buffers(tls_state *tls)
{
    if (tls->shaken && !session_is_within_record(tls))
        (void)libssl.SSL_free_buffers(tls->session);
}

static void use_count(tls_state *tls)
{
    assert_locked(&tls->lock);
    tls->keeping.uses++;
    if (tls->keeping.is_busy || !tls->keeping.loop)
        return;
    int64_t now = clock_now();
    if (now >= tls->keeping.period_ends) {
        tls->keeping.period_ends = now + BUSY_PERIOD;
        tls->keeping.uses = 1;
    } else if (tls->keeping.uses >= BUSY_USES) {
        tls->keeping.is_busy = true;
        tls->keeping.uses = 0;
        loop_timer_start(tls->keeping.loop, &tls->keeping.timer, now + BUSY_PERIOD);
    }
}

static void state_free(tls_state *tls)
{
    libssl.SSL_free(tls->session);
    tls_records_clear(&tls->in);
    tls_records_clear(&tls->out);
    tls_records_clear(&tls->keeping.spare_in);
    tls_records_clear(&tls->keeping.spare_out);
    loop_release(tls->keeping.loop);
    explicit_bzero(&tls->io.key, sizeof tls->io.key);
    free(tls);
}

static void on_period_end(loop_timer *timer)
{
    tls_state *tls = CONTAINER_OF(timer, tls_state, keeping.timer);
    lock_take(&tls->lock);
    bool is_closed = tls->keeping.is_closed;
    tls->keeping.is_busy = !is_closed && tls->keeping.uses >= BUSY_USES;
    tls->keeping.uses = 0;
    if (tls->keeping.is_busy) {
        loop_timer_start(tls->keeping.loop, timer, clock_after(BUSY_PERIOD));
    } else {
        tls_records_clear(&tls->keeping.spare_in);
        tls_records_clear(&tls->keeping.spare_out);
        session_free_buffers(tls);
    }
    lock_drop(&tls->lock);
    if (is_closed)
        state_free(tls);
}

/* ---- The socket. These return 0 or errno. ---- */

static int records_send(int fd, tls_state *tls)
{
    tls_records *out = &tls->out;
    while (out->start < out->end) {
        ssize_t sent =
            send(fd, out->bytes + out->start, out->end - out->start, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0)
            return errno == EINTR ? EAGAIN : errno;
        out->start += (size_t)sent;
    }
    buffer_return(tls, out, &tls->keeping.spare_out);
    return 0;
}

static int records_receive(int fd, tls_state *tls)
{
    tls_records *in = &tls->in;
    buffer_borrow(tls, in, &tls->keeping.spare_in);
    if (!tls_records_reserve(in, RECORDS_PER_CALL * (RECORD_BYTES + RECORD_OVERHEAD)))
        return ENOMEM;
    ssize_t got = recv(fd, in->bytes, in->capacity, MSG_DONTWAIT);
    if (got > 0) {
        in->end = (size_t)got;
        return 0;
    }
    int error = !got ? STREAM_ENDED : errno == EINTR ? EAGAIN : errno;
    buffer_return(tls, in, &tls->keeping.spare_in);
    return error;
}

/* ---- The session ---- */

/* What the session writes goes to `out`. A reader passes NULL: all it can write is a last alert. */
static void session_enter(tls_state *tls, tls_records *out, crypto_scope *scope)
{
    crypto_enter(scope);
    lock_take(&tls->lock);
    tls->io.out = out;
}

static void session_leave(tls_state *tls, crypto_scope *scope)
{
    use_count(tls);
    if (!tls->keeping.is_busy)
        session_free_buffers(tls);
    lock_drop(&tls->lock);
    crypto_leave(scope);
}

/* ---- Writing ---- */

/* A place in a write's parts. */
typedef struct {
    const struct iovec *part;
    size_t offset;
} part_cursor;

/* The next `length` bytes in one piece: where they are, or else copied into `gathered`. */
static const void *parts_take(part_cursor *from, size_t length, char *gathered)
{
    for (size_t filled = 0; filled < length;) {
        size_t count = least(from->part->iov_len - from->offset, length - filled);
        if (!count) {
            *from = (part_cursor){from->part + 1, 0};
            continue;
        }
        const char *bytes = (const char *)from->part->iov_base + from->offset;
        from->offset += count;
        if (count == length)
            return bytes;
        memcpy(gathered + filled, bytes, count);
        filled += count;
    }
    return gathered;
}

static int encrypt_parts(tls_state *tls, part_cursor from, size_t total)
{
    buffer_borrow(tls, &tls->out, &tls->keeping.spare_out);
    if (!tls_records_reserve(&tls->out, total + (total / RECORD_BYTES + 1) * RECORD_OVERHEAD))
        return ENOMEM;
    char gathered[RECORD_BYTES];
    crypto_scope scope;
    session_enter(tls, &tls->out, &scope);
    bool sound = !libssl.SSL_in_init(tls->session); /* as it is again after a fatal error */
    int error = sound ? 0 : EPIPE;
    for (size_t length; total && sound; total -= length) {
        length = least(total, RECORD_BYTES);
        sound =
            (++tls->records_written % RECORDS_PER_KEY ||
             libssl.SSL_key_update(tls->session, SSL_KEY_UPDATE_NOT_REQUESTED)) &&
            libssl.SSL_write(tls->session, parts_take(&from, length, gathered), (int)length) > 0;
        error = sound ? 0 : ENOMEM;
    }
    session_leave(tls, &scope);
    return error;
}

static ssize_t tls_write(conn_stream *stream, struct iovec *parts, size_t count)
{
    tls_state *tls = stream->carrier_state;
    part_cursor from = {parts, 0};
    size_t offered = 0, owed = tls->out.end != 0;
    for (size_t i = 0; i < count; i++)
        offered += parts[i].iov_len;
    assert(offered);
    int error = records_send(stream->fd, tls);
    if (error)
        return -error;
    (void)parts_take(&from, owed, NULL);
    size_t fresh = least(offered - owed, RECORDS_PER_CALL * RECORD_BYTES);
    if (fresh && (error = encrypt_parts(tls, from, fresh))) {
        /* Part of the write may have been encrypted, so none can follow it. */
        tls_records_clear(&tls->out);
        conn_stream_shutdown(stream, SHUT_WR);
        return -error;
    }
    error = records_send(stream->fd, tls);
    size_t counted = owed + fresh - (error == EAGAIN);
    return (error && error != EAGAIN) || !counted ? -error : (ssize_t)counted;
}

/* ---- Reading ---- */

static bool session_has_input(const tls_state *tls)
{
    return tls->in.start < tls->in.end || libssl.SSL_pending(tls->session);
}

/* Why SSL_read() gave `result`; 0 if it only needs more records. */
static int read_failure(const tls_state *tls, int result)
{
    int kind = libssl.SSL_get_error(tls->session, result);
    if (kind == SSL_ERROR_WANT_READ)
        return 0;
    return kind == SSL_ERROR_ZERO_RETURN ? STREAM_ENDED : crypto_cause() ? STREAM_ALTERED : ENOMEM;
}

/* Returns how many bytes it gave. A failure is kept for the next read. */
static size_t decrypt_into(conn_stream *stream, const struct iovec *parts, size_t count)
{
    tls_state *tls = stream->carrier_state;
    crypto_scope scope;
    session_enter(tls, NULL, &scope);
    size_t total = 0;
    int result = 1;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        for (size_t at = 0; at < part->iov_len && result > 0 && session_has_input(tls);) {
            result = libssl.SSL_read(tls->session, (char *)part->iov_base + at,
                                     (int)least(part->iov_len - at, RECORD_BYTES));
            at += result > 0 ? (size_t)result : 0;
            total += result > 0 ? (size_t)result : 0;
        }
    }
    /* What is left is input only if it has a whole record. If not, this moves it to OpenSSL. */
    bool more = result > 0 && session_has_input(tls) &&
                (result = libssl.SSL_peek(tls->session, &(char){0}, 1)) > 0;
    if (result <= 0)
        tls->read_error = read_failure(tls, result);
    session_leave(tls, &scope);
    if (!more || tls->in.start == tls->in.end)
        buffer_return(tls, &tls->in, &tls->keeping.spare_in);
    if (tls->read_error)
        conn_stream_shutdown(stream, SHUT_RDWR);
    atomic_store_explicit(&tls->holds_input, more || tls->read_error, memory_order_relaxed);
    return total;
}

static bool is_within_record(tls_state *tls)
{
    lock_take(&tls->lock);
    bool within = session_is_within_record(tls);
    lock_drop(&tls->lock);
    return within;
}

static bool tls_holds_input(const conn_stream *stream)
{
    const tls_state *tls = stream->carrier_state;
    return atomic_load_explicit(&tls->holds_input, memory_order_relaxed);
}

static ssize_t tls_read(conn_stream *stream, struct iovec *parts, size_t count)
{
    tls_state *tls = stream->carrier_state;
    int error = tls_holds_input(stream) ? tls->read_error : records_receive(stream->fd, tls);
    if (error)
        return error == STREAM_ENDED && is_within_record(tls) ? -ECONNRESET : -error;
    size_t total = decrypt_into(stream, parts, count);
    return total ? (ssize_t)total : tls->read_error ? -tls->read_error : -EAGAIN;
}

static bool tls_has_input(const conn_stream *stream)
{
    return tls_holds_input(stream) || conn_socket_has_input(stream);
}

/* ---- Opening and closing ---- */

static void tls_close(conn_stream *stream)
{
    tls_state *tls = stream->carrier_state;
    lock_take(&tls->lock);
    bool is_firing =
        tls->keeping.is_busy && !loop_timer_stop(tls->keeping.loop, &tls->keeping.timer);
    tls->keeping.is_closed = true;
    lock_drop(&tls->lock);
    if (!is_firing)
        state_free(tls);
}

static const stream_carrier tls_carrier = {.write = tls_write,
                                           .read = tls_read,
                                           .has_input = tls_has_input,
                                           .holds_input = tls_holds_input,
                                           .close = tls_close};

bool tls_carries(const conn_stream *stream)
{
    return stream->carrier == &tls_carrier;
}

void tls_keep_buffers(conn_stream *stream, event_loop *loop)
{
    if (!tls_carries(stream))
        return;
    tls_state *tls = stream->carrier_state;
    tls->keeping.loop = loop_retain(loop);
    tls->keeping.timer.fire = on_period_end;
}

covey_status tls_start(conn_stream *stream, const shared_secret *key, bool dialer)
{
    OSSL_LIB_CTX *library;
    COVEY_TRY(libssl_load());
    COVEY_TRY(crypto_library(&library));
    tls_state *tls = malloc(sizeof *tls);
    if (!tls)
        return fail_no_memory();
    *tls = (tls_state){.io = {.key = *key, .in = &tls->in}, .dialer = dialer};
    crypto_scope scope;
    crypto_enter(&scope);
    covey_status status = tls_session_create(library, &tls->io, dialer, &tls->session);
    crypto_leave(&scope);
    if (status != COVEY_OK) {
        free(tls);
        return status;
    }
    stream->carrier = &tls_carrier;
    stream->carrier_state = tls;
    return COVEY_OK;
}

/* Sends what the session writes, an alert too: that tells the other end why it was refused. */
static covey_status shake_step(conn_stream *stream, int *error)
{
    tls_state *tls = stream->carrier_state;
    crypto_scope scope;
    session_enter(tls, &tls->out, &scope);
    covey_status status = tls_session_shake(tls->session);
    session_leave(tls, &scope);
    *error = records_send(stream->fd, tls);
    if (*error == EAGAIN) /* it is so little that an empty socket takes it all */
        *error = ENOBUFS;
    return status == COVEY_OK && *error ? COVEY_PENDING : status;
}

covey_status tls_shake(conn_stream *stream, int *error)
{
    tls_state *tls = stream->carrier_state;
    while (!tls->shaken) {
        covey_status status = shake_step(stream, error);
        if (status == COVEY_OK) {
            tls->shaken = true;
            (void)decrypt_into(stream, &(struct iovec){0}, 1); /* sets `holds_input` */
            break;
        }
        tls_records_clear(&tls->in);
        if (status != COVEY_PENDING || *error || (*error = records_receive(stream->fd, tls)))
            return status;
    }
    struct iovec welcome = {&(char){WELCOME}, 1};
    ssize_t moved = (tls->dialer ? tls_read : tls_write)(stream, &welcome, 1);
    *error = moved > 0 ? 0 : moved == -EAGAIN && !tls->dialer ? ENOBUFS : (int)-moved;
    return *error ? COVEY_PENDING : COVEY_OK;
}

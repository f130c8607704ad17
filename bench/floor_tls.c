/* The floor of encrypted transfers: OpenSSL on blocking sockets, with a thread for each stream. */
#include "bench/floors.h"

#include "base/crypto.h"
#include "base/status.h"
#include "conn/libssl.h"
#include "rdma/engine/backend_support.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BLOCK_BYTES ((size_t)256 << 20)
#define READ_AHEAD_BYTES ((size_t)256 << 10)
#define COPIES 4
#define MOST_STREAMS 32
#define KEY_BYTES 32
#define FILL 1

/* One stream, and the part of the block that it carries. */
typedef struct {
    SSL *session;
    char *bytes;
    size_t length;
    bool sends, moved;
} share;

typedef struct {
    SSL_CTX *context;
    char *block;
    size_t bytes, count;
    share shares[MOST_STREAMS];
} tls_streams;

static unsigned key_find(SSL *session, const char *identity, unsigned char *key, unsigned most)
{
    (void)session, (void)identity, (void)most;
    memset(key, 7, KEY_BYTES);
    return KEY_BYTES;
}

static unsigned key_offer(SSL *session, const char *hint, char *identity, unsigned longest,
                          unsigned char *key, unsigned most)
{
    (void)snprintf(identity, longest, "floor");
    return key_find(session, hint, key, most);
}

static covey_status stream_open(tls_streams *all, bench_peer *other, share *one)
{
    int fd = -1;
    covey_status status = one->sends ? tcp_dial(other, &fd) : tcp_answer(other, &fd);
    BIO *socket = fd >= 0 ? libcrypto.BIO_new_socket(fd, BIO_CLOSE) : NULL;
    if (!socket || !(one->session = libssl.SSL_new(all->context))) {
        libcrypto.BIO_free(socket);
        return status == COVEY_OK ? fail_no_memory() : status;
    }
    libssl.SSL_set_bio(one->session, socket, socket);
    COVEY_TRY(status);
    return (one->sends ? libssl.SSL_connect : libssl.SSL_accept)(one->session) == 1
               ? COVEY_OK
               : crypto_fail("shake hands");
}

/* With Covey's cipher. Set `bytes` first; close the streams even if this fails. */
static covey_status streams_open(tls_streams *all, bench_peer *other, bool sends)
{
    if (!(all->block = malloc(all->bytes)) ||
        !(all->context = libssl.SSL_CTX_new(libssl.TLS_method())))
        return fail_no_memory();
    memset(all->block, sends ? FILL : ~FILL, all->bytes);
    if (!libssl.SSL_CTX_set_min_proto_version(all->context, TLS1_3_VERSION) ||
        !libssl.SSL_CTX_set_ciphersuites(all->context, "TLS_AES_128_GCM_SHA256"))
        return crypto_fail("set up TLS");
    libssl.SSL_CTX_set_psk_client_callback(all->context, key_offer);
    libssl.SSL_CTX_set_psk_server_callback(all->context, key_find);
    libssl.SSL_CTX_set_read_ahead(all->context, 1);
    libssl.SSL_CTX_set_default_read_buffer_len(all->context, READ_AHEAD_BYTES);
    all->count = tcp_stream_count();
    for (size_t i = 0; i < all->count; i++) {
        size_t begin = all->bytes * i / all->count, end = all->bytes * (i + 1) / all->count;
        all->shares[i] =
            (share){.bytes = all->block + begin, .length = end - begin, .sends = sends};
        COVEY_TRY(stream_open(all, other, &all->shares[i]));
    }
    return COVEY_OK;
}

static void streams_close(tls_streams *all)
{
    for (size_t i = 0; i < all->count; i++)
        libssl.SSL_free(all->shares[i].session);
    libssl.SSL_CTX_free(all->context);
    free(all->block);
}

static bool bytes_move(SSL *session, bool sends, char *bytes, size_t length)
{
    for (size_t at = 0, count; at < length; at += count) {
        if (!(sends ? libssl.SSL_write_ex(session, bytes + at, length - at, &count)
                    : libssl.SSL_read_ex(session, bytes + at, length - at, &count)))
            return false;
    }
    return true;
}

/* Each copy is answered with a byte. */
static void *share_move(void *arg)
{
    share *one = arg;
    one->moved = true;
    for (int i = 0; i < COPIES && one->moved; i++)
        one->moved = bytes_move(one->session, one->sends, one->bytes, one->length) &&
                     bytes_move(one->session, !one->sends, &(char){0}, 1);
    return NULL;
}

static covey_status streams_move(tls_streams *all)
{
    pthread_t threads[MOST_STREAMS];
    size_t started = 0;
    while (started < all->count &&
           pthread_create(&threads[started], NULL, share_move, &all->shares[started]) == 0)
        started++;
    bool moved = started == all->count;
    for (size_t i = 0; i < started; i++) {
        pthread_join(threads[i], NULL);
        moved &= all->shares[i].moved;
    }
    return moved ? COVEY_OK : fail(COVEY_IO, "a TLS stream failed");
}

/* NOLINTBEGIN(clang-analyzer-unix.Malloc): it does not see cleanup functions run. */
BENCH_PEER(floor_tls_sink)
{
    COVEY_TRY(libssl_load());
    __attribute__((cleanup(streams_close))) tls_streams all = {0};
    COVEY_TRY(bench_receive(parent, &all.bytes, sizeof all.bytes));
    COVEY_TRY(streams_open(&all, parent, false));
    while (bench_receive(parent, &(char){0}, 1) == COVEY_OK)
        COVEY_TRY(streams_move(&all));
    if (all.block[0] != FILL || memcmp(all.block, all.block + 1, all.bytes - 1) != 0)
        return fail(COVEY_CORRUPT, "the copy differs from its source");
    return COVEY_OK;
}

BENCH_WORKLOAD(floor_tls_streams, "GB/s", "256 MiB by OpenSSL, on as many streams as tcp has")
{
    COVEY_TRY(libssl_load());
    __attribute__((cleanup(streams_close)))
    tls_streams all = {.bytes = bench_scale(run, BLOCK_BYTES)};
    bench_peer peer;
    COVEY_TRY(bench_peer_start("floor_tls_sink", &peer));
    COVEY_TRY(bench_send(&peer, &all.bytes, sizeof all.bytes));
    COVEY_TRY(streams_open(&all, &peer, true));
    while (bench_next(run)) {
        COVEY_TRY(bench_send(&peer, "", 1));
        int64_t start = clock_now();
        COVEY_TRY(streams_move(&all));
        bench_record(run, bench_gbps(COPIES * all.bytes, start));
    }
    return bench_peer_finish(&peer);
}
/* NOLINTEND(clang-analyzer-unix.Malloc) */

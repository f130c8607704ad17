/*
 * OpenSSL under a shortage. Two things set it apart from the other libraries.
 *
 * Its start in a process happens once and is never undone, or tried again, so it is done here,
 * before any shortage. And it makes over a thousand requests in one handshake, so a run is refused
 * only every STRIDEth of them, or all once a lasting shortage has begun. Every block is still
 * audited.
 */
#include "conn/libssl.h"
#include "conn/tls.h"
#include "rdma/tensors/shard.h"
#include "tests/exhaust/fault.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define STRIDE 31
#define MOST_THREADS 32

static void *sampled_realloc(void *memory, size_t size, const char *file, int line)
{
    (void)line;
    static _Thread_local unsigned requests;
    heap_spared = !(ledger && ledger->reached) && ++requests % STRIDE;
    /* After a refusal it renews entries of its cache of algorithms, which lasts with the process.
     */
    bool exempt = heap_exempt;
    heap_exempt |= strstr(file, "crypto/property/") != NULL;
    void *made = realloc(memory, size);
    heap_exempt = exempt;
    heap_spared = false;
    return made;
}

static void *sampled_malloc(size_t size, const char *file, int line)
{
    return sampled_realloc(NULL, size, file, line);
}

static void plain_free(void *memory, const char *file, int line)
{
    (void)file, (void)line;
    free(memory);
}

static covey_status tls_use(void)
{
    int ends[2], error;
    conn_stream *streams[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) != 0)
        return COVEY_FAILED;
    for (int i = 0; i < 2; i++) {
        COVEY_TRY(conn_stream_create(ends[i], &streams[i]));
        COVEY_TRY(tls_start(streams[i], &(shared_secret){0}, i == 0));
    }
    covey_status status = COVEY_PENDING;
    for (int turn = 0; turn < 4; turn++)
        status = tls_shake(streams[turn % 2], &error);
    conn_stream_close(streams[0]);
    conn_stream_close(streams[1]);
    return status;
}

static covey_status algorithms_use(bool all)
{
    handshake side;
    COVEY_TRY(handshake_begin(&side, &(shared_secret){0}, PURPOSE_ACTORS, true));
    memcpy(side.in, side.out, HANDSHAKE_PREAMBLE_BYTES);
    COVEY_TRY(handshake_advance(&side, HANDSHAKE_PREAMBLE_BYTES));
    if (!all)
        return COVEY_OK;
    running_checksum checksum;
    COVEY_TRY(checksum_start(&checksum));
    checksum_finish(&checksum, (char[CHECKSUM_DIGITS + 1]){0});
    return tls_use();
}

static void *thread_enrol(void *barrier)
{
    ERR_clear_error();
    (void)pthread_barrier_wait(barrier);
    return NULL;
}

/* OpenSSL lists the threads that use it at one time, and that list never shrinks. */
static bool thread_list_grow(void)
{
    pthread_barrier_t barrier;
    pthread_t threads[MOST_THREADS];
    (void)pthread_barrier_init(&barrier, NULL, MOST_THREADS);
    for (size_t i = 0; i < MOST_THREADS; i++) {
        if (pthread_create(&threads[i], NULL, thread_enrol, &barrier) != 0)
            return false;
    }
    for (size_t i = 0; i < MOST_THREADS; i++)
        pthread_join(threads[i], NULL);
    return true;
}

void openssl_start(bool for_proc)
{
    if (!CRYPTO_set_mem_functions(sampled_malloc, sampled_realloc, plain_free) ||
        libssl_load() != COVEY_OK || algorithms_use(!for_proc) != COVEY_OK || !thread_list_grow()) {
        (void)fprintf(stderr, "cannot start OpenSSL: %s\n", covey_error());
        exit(2);
    }
}

/* What this machine does without Covey: the floors that Covey's figures are held against. */
#include "bench/floors.h"

#include "base/status.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    MESSAGE_BYTES = 64,
    ROUND_TRIPS = 20000,
    BLOCK_BYTES = 256 << 20,
    COPIES = 4
};

/* NOLINTBEGIN(clang-analyzer-unix.Malloc): it does not see cleanup functions run. */
#define AUTO_CLOSE __attribute__((cleanup(close_descriptor)))
#define AUTO_FREE __attribute__((cleanup(free_block)))

static void close_descriptor(const int *fd)
{
    if (*fd >= 0)
        close(*fd);
}

static void free_block(char **block)
{
    free(*block);
}

/* Every page is touched, so that no fault is timed. */
static covey_status block_make(size_t bytes, char fill, char **block)
{
    *block = malloc(bytes);
    if (!*block)
        return fail_no_memory();
    memset(*block, fill, bytes);
    return COVEY_OK;
}

static covey_status block_check(const char *block, size_t bytes, char fill)
{
    if (block[0] != fill || memcmp(block, block + 1, bytes - 1) != 0)
        return fail(COVEY_CORRUPT, "the copy differs from its source");
    return COVEY_OK;
}

/* ---- Copies ---- */

BENCH_WORKLOAD(floor_memcpy, "GB/s", "memcpy of 256 MiB")
{
    size_t bytes = bench_scale(run, BLOCK_BYTES);
    AUTO_FREE char *source = NULL, *target = NULL;
    COVEY_TRY(block_make(bytes, 1, &source));
    COVEY_TRY(block_make(bytes, 2, &target));
    while (bench_next(run)) {
        int64_t start = clock_now();
        for (int i = 0; i < COPIES; i++) {
            memcpy(target, source, bytes);
            __asm__ volatile("" : : "r"(target) : "memory");
        }
        bench_record(run, bench_gbps(COPIES * bytes, start));
    }
    return block_check(target, bytes, 1);
}

BENCH_PEER(floor_memory)
{
    size_t bytes;
    AUTO_FREE char *block = NULL;
    char fill;
    COVEY_TRY(bench_receive(parent, &bytes, sizeof bytes));
    COVEY_TRY(block_make(bytes, 2, &block));
    COVEY_TRY(bench_send(parent, &block, sizeof block));
    COVEY_TRY(bench_receive(parent, &fill, 1));
    return block_check(block, bytes, fill);
}

BENCH_WORKLOAD(floor_process_vm_writev, "GB/s", "One process_vm_writev of 256 MiB")
{
    size_t bytes = bench_scale(run, BLOCK_BYTES);
    AUTO_FREE char *source = NULL;
    COVEY_TRY(block_make(bytes, 1, &source));
    struct iovec local = {source, bytes}, remote = {NULL, bytes};
    bench_peer peer;
    COVEY_TRY(bench_peer_start("floor_memory", &peer));
    COVEY_TRY(bench_send(&peer, &bytes, sizeof bytes));
    COVEY_TRY(bench_receive(&peer, &remote.iov_base, sizeof remote.iov_base));
    while (bench_next(run)) {
        int64_t start = clock_now();
        for (int i = 0; i < COPIES; i++)
            if (process_vm_writev(peer.pid, &local, 1, &remote, 1, 0) < 0)
                return fail(COVEY_UNAVAILABLE, "process_vm_writev: %s", strerror(errno));
        bench_record(run, bench_gbps(COPIES * bytes, start));
    }
    COVEY_TRY(bench_send(&peer, source, 1));
    return bench_peer_finish(&peer);
}

/* ---- Loopback TCP ---- */

static covey_status tcp_no_delay(int fd)
{
    if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) != 0)
        return fail_errno(errno, "cannot set TCP_NODELAY");
    return COVEY_OK;
}

covey_status tcp_answer(bench_peer *parent, int *fd)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    AUTO_CLOSE int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, length) != 0 ||
        listen(listener, 1) != 0 ||
        getsockname(listener, (struct sockaddr *)&address, &length) != 0)
        return fail_errno(errno, "cannot listen on loopback");
    COVEY_TRY(bench_send(parent, &address, sizeof address));
    *fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    return *fd < 0 ? fail_errno(errno, "cannot accept on loopback") : tcp_no_delay(*fd);
}

covey_status tcp_dial(bench_peer *peer, int *fd)
{
    struct sockaddr_in address;
    COVEY_TRY(bench_receive(peer, &address, sizeof address));
    *fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*fd < 0 || connect(*fd, (struct sockaddr *)&address, sizeof address) != 0)
        return fail_errno(errno, "cannot connect on loopback");
    return tcp_no_delay(*fd);
}

static covey_status poller_make(int fd, int *poller)
{
    *poller = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN};
    if (*poller < 0 || epoll_ctl(*poller, EPOLL_CTL_ADD, fd, &event) != 0)
        return fail_errno(errno, "cannot watch the socket");
    return COVEY_OK;
}

typedef enum {
    WAIT_SLEEPING,
    WAIT_POLLING,
    WAIT_READING,
} waiting;

static covey_status message_await(int poller, waiting how, bench_peer *stream, char *message)
{
    struct epoll_event event;
    ssize_t got = 0;
    if (how == WAIT_READING) {
        while ((got = recv(stream->socket, message, MESSAGE_BYTES, MSG_DONTWAIT)) < 0 &&
               errno == EAGAIN)
            continue;
        got = got < 0 ? 0 : got;
    } else {
        while (epoll_wait(poller, &event, 1, how == WAIT_SLEEPING ? -1 : 0) == 0)
            continue;
    }
    return bench_receive(stream, message + got, MESSAGE_BYTES - (size_t)got);
}

BENCH_PEER(floor_echo)
{
    AUTO_CLOSE int fd = -1, poller = -1;
    waiting how;
    COVEY_TRY(tcp_answer(parent, &fd));
    COVEY_TRY(poller_make(fd, &poller));
    COVEY_TRY(bench_receive(parent, &how, sizeof how));
    bench_peer stream = {.socket = fd};
    char message[MESSAGE_BYTES];
    while (message_await(poller, how, &stream, message) == COVEY_OK)
        COVEY_TRY(bench_send(&stream, message, sizeof message));
    return COVEY_OK;
}

static covey_status round_trips(bench *run, waiting how)
{
    AUTO_CLOSE int fd = -1, poller = -1;
    bench_peer peer;
    COVEY_TRY(bench_peer_start("floor_echo", &peer));
    COVEY_TRY(tcp_dial(&peer, &fd));
    COVEY_TRY(poller_make(fd, &poller));
    COVEY_TRY(bench_send(&peer, &how, sizeof how));
    bench_peer stream = {.socket = fd};
    char message[MESSAGE_BYTES] = {0};
    uint64_t count = bench_scale(run, ROUND_TRIPS);
    while (bench_next(run)) {
        int64_t start = clock_now(), before = start;
        for (uint64_t i = 0; i < count; i++) {
            COVEY_TRY(bench_send(&stream, message, sizeof message));
            COVEY_TRY(message_await(poller, how, &stream, message));
            int64_t after = clock_now();
            bench_latency(run, after - before);
            before = after;
        }
        bench_record(run, bench_ns_each(count, start));
    }
    shutdown(fd, SHUT_WR);
    return bench_peer_finish(&peer);
}

BENCH_WORKLOAD(floor_tcp_sleeping, "ns", "64-byte round trip on loopback TCP, sleeping in epoll")
{
    return round_trips(run, WAIT_SLEEPING);
}

BENCH_WORKLOAD(floor_tcp_polling, "ns", "64-byte round trip on loopback TCP, polling epoll")
{
    return round_trips(run, WAIT_POLLING);
}

BENCH_WORKLOAD(floor_tcp_reading, "ns", "64-byte round trip on loopback TCP, polling recv")
{
    return round_trips(run, WAIT_READING);
}

BENCH_PEER(floor_sink)
{
    AUTO_CLOSE int fd = -1;
    AUTO_FREE char *block = NULL;
    size_t bytes;
    COVEY_TRY(tcp_answer(parent, &fd));
    COVEY_TRY(bench_receive(parent, &bytes, sizeof bytes));
    COVEY_TRY(block_make(bytes, 2, &block));
    bench_peer stream = {.socket = fd};
    while (bench_receive(&stream, block, bytes) == COVEY_OK)
        COVEY_TRY(bench_send(&stream, block, 1));
    return block_check(block, bytes, 1);
}

BENCH_WORKLOAD(floor_tcp_stream, "GB/s", "256 MiB over one loopback TCP stream")
{
    size_t bytes = bench_scale(run, BLOCK_BYTES);
    AUTO_CLOSE int fd = -1;
    AUTO_FREE char *source = NULL;
    COVEY_TRY(block_make(bytes, 1, &source));
    bench_peer peer;
    COVEY_TRY(bench_peer_start("floor_sink", &peer));
    COVEY_TRY(tcp_dial(&peer, &fd));
    COVEY_TRY(bench_send(&peer, &bytes, sizeof bytes));
    bench_peer stream = {.socket = fd};
    while (bench_next(run)) {
        int64_t start = clock_now();
        for (int i = 0; i < COPIES; i++) {
            char arrived;
            COVEY_TRY(bench_send(&stream, source, bytes));
            COVEY_TRY(bench_receive(&stream, &arrived, 1));
        }
        bench_record(run, bench_gbps(COPIES * bytes, start));
    }
    shutdown(fd, SHUT_WR);
    return bench_peer_finish(&peer);
}
/* NOLINTEND(clang-analyzer-unix.Malloc) */

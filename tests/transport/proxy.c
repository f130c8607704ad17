#include "tests/transport/proxy.h"

#include "tests/support/support.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_CONNECTIONS 32

/* One direction of a connection. */
typedef struct {
    proxy *owner;
    int from, to;
    bool flips;
    pthread_t thread;
} pump;

struct proxy {
    int listening;
    struct sockaddr_in target;
    bit_flip flip;
    _Atomic bool flipped, hung_up;
    pthread_t thread;
    pump pumps[MOST_CONNECTIONS][2];
    unsigned count;
};

static void *pump_run(void *arg)
{
    pump *self = arg;
    proxy *owner = self->owner;
    uint8_t bytes[32768];
    ssize_t count;
    for (uint64_t at = 0; (count = recv(self->from, bytes, sizeof bytes, 0)) > 0; at += count) {
        if (self->flips && owner->flip.offset - at < (uint64_t)count) {
            bytes[owner->flip.offset - at] ^= 1 << owner->flip.offset % 8;
            owner->flipped = true;
        }
        if (send(self->to, bytes, (size_t)count, MSG_NOSIGNAL) != count)
            break;
    }
    if (owner->flipped && self == &owner->pumps[owner->flip.connection][!owner->flip.from_dialer])
        owner->hung_up = true;
    (void)shutdown(self->from, SHUT_RDWR);
    (void)shutdown(self->to, SHUT_RDWR);
    return NULL;
}

static void *proxy_run(void *arg)
{
    proxy *self = arg;
    for (int ends[2]; (ends[0] = accept4(self->listening, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        if (self->flipped) { /* an answer that no dialer takes for a reason to try again */
            (void)send(ends[0], (char[64]){0}, 64, MSG_NOSIGNAL);
            (void)recv(ends[0], (char[64]){0}, 64, MSG_WAITALL);
            close(ends[0]);
            continue;
        }
        ends[1] = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        assert_true(self->count < MOST_CONNECTIONS &&
                    connect(ends[1], (struct sockaddr *)&self->target, sizeof self->target) == 0);
        for (int i = 0; i < 2; i++) {
            pump *made = &self->pumps[self->count][i];
            (void)setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
            *made = (pump){.owner = self,
                           .from = ends[i],
                           .to = ends[!i],
                           .flips = self->count == self->flip.connection &&
                                    self->flip.from_dialer == (i == 0)};
            assert_true(pthread_create(&made->thread, NULL, pump_run, made) == 0);
        }
        self->count++;
    }
    return NULL;
}

proxy *proxy_start(uint16_t to_port, bit_flip flip, uint16_t *port)
{
    proxy *self = calloc(1, sizeof *self);
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    self->target = own;
    self->target.sin_port = htons(to_port);
    self->flip = flip;
    self->listening = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(bind(self->listening, (struct sockaddr *)&own, sizeof own) == 0 &&
                listen(self->listening, MOST_CONNECTIONS) == 0 &&
                getsockname(self->listening, (struct sockaddr *)&own, &(socklen_t){sizeof own}) ==
                    0);
    assert_true(pthread_create(&self->thread, NULL, proxy_run, self) == 0);
    *port = ntohs(own.sin_port);
    return self;
}

bool proxy_has_flipped(const proxy *self)
{
    return self->flipped;
}

bool proxy_saw_hang_up(const proxy *self)
{
    return self->hung_up;
}

void proxy_finish(proxy *self)
{
    (void)shutdown(self->listening, SHUT_RDWR);
    pthread_join(self->thread, NULL);
    close(self->listening);
    for (unsigned i = 0; i < self->count; i++) {
        pump *both = self->pumps[i];
        (void)shutdown(both->from, SHUT_RDWR);
        (void)shutdown(both->to, SHUT_RDWR);
        pthread_join(both[0].thread, NULL);
        pthread_join(both[1].thread, NULL);
        close(both->from);
        close(both->to);
    }
    free(self);
}

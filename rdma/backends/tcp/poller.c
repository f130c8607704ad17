#include "rdma/backends/tcp/poller.h"

#include "base/status.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define EVENTS_PER_TURN 16

struct poller {
    int epoll, wake;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t passed;
    uint64_t barriers;
    bool stopping;
    bounce_buffer *bounce;
};

/* Returns whether to go on. */
static bool barrier_pass(poller *thread)
{
    eventfd_t count;
    pthread_mutex_lock(&thread->lock);
    (void)eventfd_read(thread->wake, &count);
    thread->barriers++;
    bool stopping = thread->stopping;
    pthread_cond_broadcast(&thread->passed);
    pthread_mutex_unlock(&thread->lock);
    return !stopping;
}

static void *poller_run(void *arg)
{
    poller *thread = arg;
    for (bool running = true; running;) {
        struct epoll_event events[EVENTS_PER_TURN];
        int count = epoll_wait(thread->epoll, events, EVENTS_PER_TURN, -1);
        bool woken = false;
        for (int i = 0; i < count; i++) {
            polled *socket = events[i].data.ptr;
            if (socket)
                socket->ready(socket, events[i].events);
            else
                woken = true;
        }
        if (woken)
            running = barrier_pass(thread);
    }
    return NULL;
}

static void poller_free(poller *thread)
{
    if (thread->epoll >= 0)
        close(thread->epoll);
    if (thread->wake >= 0)
        close(thread->wake);
    bounce_destroy(thread->bounce);
    free(thread);
}

covey_status poller_start(poller **made)
{
    poller *thread = malloc(sizeof *thread);
    if (!thread)
        return fail_no_memory();
    *thread = (poller){.epoll = epoll_create1(EPOLL_CLOEXEC),
                       .wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .passed = PTHREAD_COND_INITIALIZER};
    struct epoll_event event = {.events = EPOLLIN};
    bool opened = thread->epoll >= 0 && thread->wake >= 0 &&
                  epoll_ctl(thread->epoll, EPOLL_CTL_ADD, thread->wake, &event) == 0;
    covey_status status = opened ? thread_start("covey-tcp", poller_run, thread, &thread->thread)
                                 : fail_errno(errno, "cannot watch sockets");
    if (status == COVEY_OK)
        *made = thread;
    else
        poller_free(thread);
    return status;
}

static void barrier_wait(poller *thread, bool stopping)
{
    pthread_mutex_lock(&thread->lock);
    thread->stopping = stopping;
    (void)eventfd_write(thread->wake, 1);
    for (uint64_t before = thread->barriers; thread->barriers == before;)
        pthread_cond_wait(&thread->passed, &thread->lock);
    pthread_mutex_unlock(&thread->lock);
}

void poller_quiesce(poller *thread)
{
    barrier_wait(thread, false);
}

void poller_stop(poller *thread)
{
    if (!thread)
        return;
    barrier_wait(thread, true);
    pthread_join(thread->thread, NULL);
    poller_free(thread);
}

covey_status poller_bounce(poller *thread, bounce_buffer **bounce)
{
    pthread_mutex_lock(&thread->lock);
    covey_status status = thread->bounce ? COVEY_OK : bounce_create(&thread->bounce);
    if (status == COVEY_OK)
        *bounce = thread->bounce;
    pthread_mutex_unlock(&thread->lock);
    return status;
}

int poller_watch(poller *thread, polled *socket, int operation, bool for_writing)
{
    struct epoll_event event = {.events = EPOLLIN | (for_writing ? EPOLLOUT : 0),
                                .data.ptr = socket};
    return epoll_ctl(thread->epoll, operation, socket->fd, &event) == 0 ? 0 : errno;
}

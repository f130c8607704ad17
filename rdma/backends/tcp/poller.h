/* A thread that serves sockets. Bulk copies happen here, so it is apart from the event loop. */
#pragma once

#include "base/list.h"
#include "base/thread.h"
#include "rdma/backends/tcp/bounce.h"

typedef struct poller poller;

typedef struct polled {
    /* On the thread. Does a bounded amount of work, since it is called for as long as any is left.
     */
    void (*ready)(struct polled *socket, uint32_t events);
    int fd;
} polled;

covey_status poller_start(poller **made);

/* Accepts NULL. */
void poller_stop(poller *thread);

/* The buffer that the thread's encrypted lanes share, made at the first call. Any thread. */
covey_status poller_bounce(poller *thread, bounce_buffer **bounce);

/* `operation` is one of EPOLL_CTL_*. Returns 0, or errno. Any thread. */
int poller_watch(poller *thread, polled *socket, int operation, bool for_writing);

/* After this returns, `ready` is not running and will not run for a socket removed before it. */
void poller_quiesce(poller *thread);

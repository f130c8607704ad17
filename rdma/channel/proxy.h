/* The thread that posts a lent end's writes where kernels cannot store into the peer. */
#pragma once

#include "rdma/channel/sender.h"

typedef struct {
    channel_sender *sender;
    covey_buffer *sources[COVEY_SOURCE_TOTAL]; /* by a request's index; NULL if unused */
    covey_duration spin;

    pthread_t thread;
    bool running;
    _Atomic bool stopping;
    uint64_t posted, credit;
} channel_proxy;

/* Zero it and set the first three fields. */
covey_status proxy_start(channel_proxy *proxy);

/* Posts the requests that are left, and joins the thread if it was started. */
void proxy_stop(channel_proxy *proxy);

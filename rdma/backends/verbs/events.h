/* The thread that takes NICs' completions and faults. It sleeps in poll() when there are none. */
#pragma once

#include "rdma/backends/verbs/lane.h"

typedef struct {
    lane_group groups[NIC_MAX]; /* one for each NIC, in order */
    size_t count;
    int stop_fd;
    bool running;
    pthread_t thread;
} event_thread;

/* events_stop() must follow, even after a failure, once every lane is closed. */
covey_status events_start(event_thread *self, nic_set *nics);
void events_stop(event_thread *self);

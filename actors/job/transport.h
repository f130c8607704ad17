/* The process's transport, made on first use. What an actor creates in it belongs to that actor. */
#pragma once

#include "actors/shape/local_job.h"

#include <covey/transport.h>

typedef struct job_transport {
    pthread_mutex_t lock;
    covey_transport *instance;
    bool closed;
} job_transport;

/* Destroys the transport, and refuses to make another. */
void job_transport_close(job_transport *transport);

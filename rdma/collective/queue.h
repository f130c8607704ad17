/*
 * One member's collectives, which are numbered from 0 and run in that order.
 *
 * Whoever *drives* the queue moves its first collective on, and only a driver ends their futures:
 * so none ends while its memory is in use. Usually that is the thread that waits for one, or the
 * one that submits a quick one, since waking another thread takes longer than a small all-reduce.
 * The group's own thread drives whatever they leave.
 *
 * Every way to end is a *limit*: the number of the first collective that fails. It only falls. The
 * queue is *over* once all below the limit are done.
 */
#pragma once

#include "rdma/collective/collective.h"

typedef struct collective_queue collective_queue;

/* Copies `messages`, which is not open yet. */
covey_status queue_create(const exchange *messages, collective_queue **queue);

/* Accepts NULL. Futures keep references of their own. */
void queue_release(collective_queue *queue);

/* ---- Any thread ---- */

/* Once the exchange is connected. A refusal sets the limit, or the peers would wait for it. */
covey_future *queue_submit(collective_queue *queue, const collective_request *request,
                           covey_duration timeout, void *after_stream, void *after_event);

/* Sets the limit at the next collective, with `status` and covey_error(). Gives its future. */
covey_future *queue_refuse(collective_queue *queue, covey_status status);

void queue_limit(collective_queue *queue, uint64_t limit, covey_status status, const char *cause);

/* The status of the limit, with covey_error() set; COVEY_OK if there is none. */
covey_status queue_error(collective_queue *queue);

/* How many collectives have succeeded. */
uint64_t queue_done(const collective_queue *queue);

/* ---- The group's own thread ---- */

exchange *queue_exchange(collective_queue *queue);

/* As covey_wait(), but gives queue_error() as soon as the queue is over. */
covey_status queue_await(collective_queue *queue, covey_future *future);

/* Returns when the queue is over and its futures have ended. No driver uses the exchange again. */
void queue_serve(collective_queue *queue);

/* The program's own GPU work, which a transfer, a publish or an update has to follow. */
#pragma once

#include <covey/transport.h>

/* A set of GPUs is a word with one such bit for each. */
static inline uint64_t gpu_bit(covey_device device)
{
    return device == COVEY_HOST ? 0 : (uint64_t)1 << (device - COVEY_GPU(0));
}

typedef struct {
    void *stream, *event; /* either may be NULL */
    uint64_t gpus;        /* those that hold the memory */
    bool default_streams; /* follow the default stream of each of `gpus` */
} gpu_order;

/* What the options `after_stream` and `after_event` mean for memory on `gpus`. */
static inline gpu_order gpu_order_of(void *stream, void *event, uint64_t gpus)
{
    return (gpu_order){.stream = stream == COVEY_NO_STREAM ? NULL : stream,
                       .event = event,
                       .gpus = gpus,
                       .default_streams = gpus && !stream && !event};
}

static inline bool gpu_order_waits(const gpu_order *order)
{
    return order->stream || order->event || order->default_streams;
}

/* An event of Covey's own that ends after that work. `event` is NULL if it had all ended. */
typedef struct {
    void *context, *event;
} gpu_mark;

/*
 * Never waits, and does not use the stream or the event after it returns. Call it on the user's
 * thread: a default stream given by name is that of the thread's context, or else of the first GPU.
 */
covey_status order_mark(const gpu_order *order, gpu_mark *mark);

/* COVEY_PENDING until the work has ended. */
covey_status mark_query(const gpu_mark *mark);
void mark_clear(gpu_mark *mark);

/* Blocks until the work that is in the GPU's default stream has ended. */
covey_status default_stream_wait(covey_device device);

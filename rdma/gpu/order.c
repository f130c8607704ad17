#include "rdma/gpu/order.h"

#include "rdma/gpu/driver.h"
#include "rdma/gpu/slot.h"

#include <covey/cuda.h>

void mark_clear(gpu_mark *mark)
{
    if (mark->event)
        (void)driver.cuEventDestroy(mark->event);
    mark->event = NULL;
}

covey_status mark_query(const gpu_mark *mark)
{
    ENTER_SCOPE(driver_enter_context(mark->context));
    int result = driver.cuEventQuery(mark->event);
    return result == DRIVER_NOT_READY
               ? COVEY_PENDING
               : driver_check(result, "the GPU work that the transfer waited for failed");
}

/* Replaces the mark with one for the work now in `stream`, which is of the current context. */
static covey_status mark_record(void *stream, gpu_mark *mark)
{
    mark_clear(mark);
    COVEY_TRY(DRIVER(cuCtxGetCurrent, &mark->context));
    COVEY_TRY(DRIVER(cuEventCreate, &mark->event, DRIVER_EVENT_NO_TIMING));
    return DRIVER(cuEventRecord, mark->event, stream);
}

/*
 * Makes the mark follow `event` too. A stream of our own waits for both and is then marked, since
 * the program may record or destroy its event as soon as the call has returned.
 */
static covey_status mark_add_event(void *event, gpu_mark *mark)
{
    int result = driver.cuEventQuery(event);
    if (result != DRIVER_NOT_READY)
        return driver_check(result, "cuEventQuery");
    void *stream;
    COVEY_TRY(DRIVER(cuStreamCreateWithPriority, &stream, DRIVER_STREAM_NON_BLOCKING, 0));
    covey_status status = DRIVER(cuStreamWaitEvent, stream, event, 0);
    if (status == COVEY_OK && mark->event)
        status = DRIVER(cuStreamWaitEvent, stream, mark->event, 0);
    if (status == COVEY_OK)
        status = mark_record(stream, mark);
    (void)driver.cuStreamDestroy(stream);
    return status;
}

/* Any other question to a stream that takes part in a capture would invalidate the capture. */
static covey_status check_not_capturing(void *stream)
{
    int capturing = 0, result = driver.cuStreamIsCapturing(stream, &capturing);
    if (result == DRIVER_CAPTURE_IMPLICIT)
        return fail(COVEY_INVALID, "the default stream cannot be followed while a blocking stream "
                                   "captures a graph: capture on a non-blocking stream, or give "
                                   "`after_stream` another stream or COVEY_NO_STREAM");
    if (!result && capturing)
        return fail(COVEY_INVALID, "the stream is capturing a graph, and Covey's work cannot be "
                                   "part of one: call it outside the capture");
    return driver_check(result, "cuStreamIsCapturing");
}

/* Makes the mark follow `stream` too, which is of the current context. */
static covey_status mark_add_stream(void *stream, gpu_mark *mark)
{
    COVEY_TRY(check_not_capturing(stream));
    int result = driver.cuStreamQuery(stream);
    if (result != DRIVER_NOT_READY)
        return driver_check(result, "cuStreamQuery");
    if (!mark->event)
        return mark_record(stream, mark);
    gpu_mark other = {0};
    covey_status status = mark_record(stream, &other);
    if (status == COVEY_OK)
        status = mark_add_event(other.event, mark);
    mark_clear(&other);
    return status;
}

static covey_status mark_default_stream(covey_device device, gpu_mark *mark)
{
    ENTER_DEVICE(device);
    return mark_add_stream(COVEY_CUDA_STREAM_LEGACY, mark);
}

static covey_status mark_named_stream(void *stream, gpu_mark *mark)
{
    void *context;
    COVEY_TRY(DRIVER(cuStreamGetCtx, stream, &context));
    ENTER_SCOPE(driver_enter_context(context));
    return mark_add_stream(stream, mark);
}

static covey_status mark_named(const gpu_order *order, gpu_mark *mark)
{
    void *context;
    COVEY_TRY(driver_start());
    COVEY_TRY(DRIVER(cuCtxGetCurrent, &context));
    if (!context)
        COVEY_TRY(driver_context(order->gpus ? COVEY_GPU(__builtin_ctzll(order->gpus))
                                             : slots_device_in_use(COVEY_GPU(0)),
                                 &context));
    ENTER_SCOPE(driver_enter_context(context));
    if (order->stream)
        COVEY_TRY(mark_named_stream(order->stream, mark));
    return order->event ? mark_add_event(order->event, mark) : COVEY_OK;
}

covey_status order_mark(const gpu_order *order, gpu_mark *mark)
{
    *mark = (gpu_mark){0};
    covey_status status = order->stream || order->event ? mark_named(order, mark) : COVEY_OK;
    uint64_t left = order->default_streams ? order->gpus : 0;
    for (; left && status == COVEY_OK; left &= left - 1)
        status = mark_default_stream(COVEY_GPU(__builtin_ctzll(left)), mark);
    if (status == COVEY_OK)
        return COVEY_OK;
    mark_clear(mark);
    return fail(status, "cannot wait for the CUDA stream or event: %s", covey_error());
}

covey_status default_stream_wait(covey_device device)
{
    ENTER_DEVICE(device);
    COVEY_TRY(check_not_capturing(COVEY_CUDA_STREAM_LEGACY));
    return DRIVER(cuStreamSynchronize, COVEY_CUDA_STREAM_LEGACY);
}

/* Handles as protobuf messages and as bytes. */
#include "base/decode.h"
#include "base/status.h"
#include "covey/transport.pb-c.h"

#include <covey/transport.h>
#include <string.h>

void covey_handle_to_message(const covey_handle *handle, Covey__Handle *message)
{
    if (!message)
        return;
    covey__handle__init(message);
    if (!handle)
        return;
    message->owner = handle->owner;
    message->host = (ProtobufCBinaryData){sizeof handle->host, (uint8_t *)handle->host};
    message->port = handle->port;
    message->access = handle->access;
    message->id = handle->id;
    message->generation = handle->generation;
    message->bytes = handle->bytes;
    message->device = handle->device;
    message->dtype = handle->layout.dtype;
    message->n_shape = handle->layout.dims <= COVEY_MAX_DIMS ? handle->layout.dims : 0;
    message->shape = (int64_t *)handle->layout.shape;
    message->strides = (int64_t *)handle->layout.strides;
    for (size_t i = 0; i < message->n_shape; i++)
        if (handle->layout.strides[i])
            message->n_strides = message->n_shape;
}

covey_status covey_handle_from_message(const Covey__Handle *message, covey_handle *handle)
{
    if (!message || !handle)
        return fail(COVEY_INVALID, "the handle is missing");
    if (!message->owner || !message->id || message->host.len != sizeof handle->host ||
        message->port > UINT16_MAX || !message->access ||
        message->access > (COVEY_READ | COVEY_WRITE) || message->device < COVEY_HOST ||
        message->n_shape > COVEY_MAX_DIMS ||
        (message->n_strides && message->n_strides != message->n_shape))
        return fail(COVEY_CORRUPT, "the handle is malformed");
    covey_handle read = {.owner = message->owner,
                         .port = message->port,
                         .access = message->access,
                         .id = message->id,
                         .generation = message->generation,
                         .bytes = message->bytes,
                         .device = message->device,
                         .layout = {.dtype = message->dtype, .dims = (uint32_t)message->n_shape}};
    memcpy(read.host, message->host.data, sizeof read.host);
    for (size_t i = 0; i < message->n_shape; i++) {
        read.layout.shape[i] = message->shape[i];
        read.layout.strides[i] = message->n_strides ? message->strides[i] : 0;
    }
    uint64_t needed;
    if (covey_layout_bytes(&read.layout, &needed) != COVEY_OK)
        return fail(COVEY_CORRUPT, "the handle is malformed: %s", covey_error());
    if (needed > read.bytes)
        return fail(COVEY_CORRUPT, "the handle is malformed: its shape is larger than its buffer");
    *handle = read;
    return COVEY_OK;
}

covey_status covey_handle_to_bytes(const covey_handle *handle, uint8_t bytes[COVEY_HANDLE_BYTES],
                                   size_t *length)
{
    if (!handle || !bytes || !length)
        return fail(COVEY_INVALID, "an argument of covey_handle_to_bytes() is NULL");
    Covey__Handle message;
    covey_handle_to_message(handle, &message);
    *length = covey__handle__pack(&message, bytes);
    return COVEY_OK;
}

covey_status covey_handle_from_bytes(const void *bytes, size_t length, covey_handle *handle)
{
    if (!bytes || length > COVEY_HANDLE_BYTES)
        return fail(COVEY_CORRUPT, "these %zu bytes are not a handle", length);
    arena memory = {0};
    Covey__Handle *message;
    covey_status status =
        decode_message(&covey__handle__descriptor, bytes, length, &memory, &message);
    if (status == COVEY_OK)
        status = covey_handle_from_message(message, handle);
    arena_clear(&memory);
    return status;
}

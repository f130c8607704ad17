#include "actors/weights/patch_buffer.h"

#include <covey/actor.h>
#include <covey/weights.h>

covey_status patch_buffer_reserve(covey_transport *transport, uint64_t bytes, covey_buffer **buffer)
{
    if (*buffer && covey_buffer_handle(*buffer)->bytes >= bytes)
        return COVEY_OK;
    patch_buffer_free(buffer);
    /* With room to spare, since every peer must attach a new buffer anew. */
    return covey_buffer_alloc(transport, bytes + bytes / 2 + 4096, NULL, buffer);
}

void patch_buffer_free(covey_buffer **buffer)
{
    if (*buffer)
        covey_future_release(covey_buffer_drop(*buffer, 0));
    *buffer = NULL;
}

Wire__Patch *patch_describe(const covey_buffer *buffer, patch_span span, patch_message *message)
{
    if (!span.base)
        return NULL;
    wire__patch__init(&message->patch);
    covey_handle_to_message(covey_buffer_handle(buffer), message->patch.buffer = &message->handle);
    message->patch.from_version = span.base;
    message->patch.offset = span.offset;
    message->patch.bytes = span.bytes;
    return &message->patch;
}

#include "net/frame.h"

#include <string.h>

uint8_t *frame_write_start(const frame *content, uint8_t *to)
{
    frame_header header = content->header;
    header.meta_length = (uint32_t)content->meta.length;
    header.payload_length = (uint32_t)content->payload.length;
    memcpy(to, &header, sizeof header);
    message_view_write(&content->meta, to + sizeof header);
    return to + sizeof header + content->meta.length;
}

bool frame_read(const uint8_t *bytes, size_t size, blob *shared, frame *content)
{
    frame_header *header = &content->header;
    if (size < sizeof *header)
        return false;
    memcpy(header, bytes, sizeof *header);
    if (size != sizeof *header + (size_t)header->meta_length + header->payload_length)
        return false;
    content->meta = (message_view){.data = bytes + sizeof *header, .length = header->meta_length};
    content->payload = (message_view){.data = content->meta.data + header->meta_length,
                                      .length = header->payload_length,
                                      .shared = shared};
    return true;
}

const char *frame_text(const frame *content)
{
    const message_view *meta = &content->meta;
    return meta->length && !meta->data[meta->length - 1] ? (const char *)meta->data : "";
}

message_view frame_meta_of(const char *text)
{
    return (message_view){.data = (const uint8_t *)text, .length = text ? strlen(text) + 1 : 0};
}

covey_status frame_store(const frame *content, stored_frame *stored)
{
    *stored = (stored_frame){.start = blob_create(sizeof(frame_header) + content->meta.length)};
    if (!stored->start || (content->payload.length &&
                           message_view_share(&content->payload, &stored->payload) != COVEY_OK)) {
        blob_release(stored->start);
        return fail_no_memory();
    }
    stored->payload.type = NULL;
    frame_write_start(content, stored->start->data);
    return COVEY_OK;
}

frame frame_view(const stored_frame *stored)
{
    frame content = {.payload = stored->payload};
    memcpy(&content.header, stored->start->data, sizeof content.header);
    content.meta = (message_view){.data = stored->start->data + sizeof content.header,
                                  .length = content.header.meta_length};
    return content;
}

void frame_discard(stored_frame *stored)
{
    blob_release(stored->start);
    blob_release(stored->payload.shared);
}

#include "actor/envelope.h"

#include <string.h>
#include <sys/mman.h>

_Thread_local const ProtobufCMessageDescriptor *last_flat_descriptor;

/*
 * Blobs this large are mapped directly. The loop allocates them and must not stall: huge pages make
 * that quick, and no debugging allocator fills them first.
 */
#define MAPPED_BLOB_BYTES ((size_t)32 << 20)

static void *blob_map(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    (void)madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

blob *blob_create(size_t length)
{
    blob *made = length < MAPPED_BLOB_BYTES ? pool_alloc(sizeof *made + length)
                                            : blob_map(sizeof *made + length);
    if (made) {
        atomic_init(&made->references, 1);
        made->length = length;
    }
    return made;
}

blob *blob_retain(blob *shared)
{
    if (shared)
        atomic_fetch_add_explicit(&shared->references, 1, memory_order_relaxed);
    return shared;
}

void blob_release(blob *shared)
{
    if (!shared || atomic_fetch_sub_explicit(&shared->references, 1, memory_order_acq_rel) != 1)
        return;
    if (shared->length < MAPPED_BLOB_BYTES)
        pool_free(shared, sizeof *shared + shared->length);
    else
        (void)munmap(shared, sizeof *shared + shared->length);
}

message_view message_view_wrap(const ProtobufCMessage *message)
{
    return (message_view){.type = message->descriptor->name,
                          .message = message,
                          .length = protobuf_c_message_get_packed_size(message)};
}

/* protobuf-c crashes on a nested message that is not set up, and on a cycle. */
// NOLINTNEXTLINE(misc-no-recursion): bounded by DECODE_MAX_DEPTH
static covey_status nested_check(const ProtobufCMessage *message, unsigned depth)
{
    const ProtobufCMessageDescriptor *descriptor = message->descriptor;
    if (depth > DECODE_MAX_DEPTH)
        return fail(COVEY_LIMIT, "a %s is nested more than %d deep", descriptor->name,
                    DECODE_MAX_DEPTH);
    for (unsigned i = 0; i < descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &descriptor->fields[i];
        const void *member = (const char *)message + field->offset;
        const void *quantifier = (const char *)message + field->quantifier_offset;
        if (field->type != PROTOBUF_C_TYPE_MESSAGE || (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF &&
                                                       *(const uint32_t *)quantifier != field->id))
            continue;
        bool repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
        const ProtobufCMessage *const *nested = repeated ? *(const void *const *)member : member;
        size_t count = repeated ? *(const size_t *)quantifier : *nested != NULL;
        for (size_t at = 0; at < count; at++) {
            if (!nested || !nested[at] || nested[at]->descriptor != field->descriptor)
                return fail(COVEY_INVALID, "the field `%s` of a %s was not set up by its __INIT",
                            field->name, descriptor->name);
            COVEY_TRY(nested_check(nested[at], depth + 1));
        }
    }
    return COVEY_OK;
}

covey_status message_view_of(const ProtobufCMessage *message, size_t limit, message_view *content)
{
    if (!message || !message->descriptor)
        return fail(COVEY_INVALID, "the message is NULL, or was not set up by its __INIT");
    if (message->descriptor == &covey__raw__descriptor) {
        const Covey__Raw *raw = (const Covey__Raw *)message;
        *content =
            (message_view){.type = raw->type, .data = raw->data.data, .length = raw->data.len};
    } else {
        COVEY_TRY(nested_check(message, 1));
        *content = message_view_wrap(message);
    }
    if (!content->type || !*content->type)
        return fail(COVEY_INVALID, "a covey.Raw needs the name of its message's type");
    if (strlen(content->type) > NAME_BYTES)
        return fail(COVEY_LIMIT, "a message type's name may have %d bytes at most", NAME_BYTES);
    if (content->length > limit)
        return fail(COVEY_LIMIT,
                    "a %s of %zu bytes is over the limit of %zu: raise COVEY_MESSAGE_BYTES, or "
                    "move the bytes through a buffer",
                    content->type, content->length, limit);
    return COVEY_OK;
}

void message_view_write(const message_view *content, uint8_t *to)
{
    if (content->message)
        protobuf_c_message_pack(content->message, to);
    else if (content->length)
        memcpy(to, content->data, content->length);
}

covey_status message_view_share(const message_view *content, message_view *shared)
{
    if (content->shared) {
        *shared = *content;
        blob_retain(content->shared);
        return COVEY_OK;
    }
    blob *bytes = blob_create(content->length);
    if (!bytes)
        return fail_no_memory();
    message_view_write(content, bytes->data);
    *shared = (message_view){content->type, NULL, bytes->data, bytes->length, bytes};
    return COVEY_OK;
}

bool descriptor_is_flat(const ProtobufCMessageDescriptor *descriptor)
{
    if (descriptor->sizeof_message > SMALL_MESSAGE_BYTES)
        return false;
    for (unsigned i = 0; i < descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &descriptor->fields[i];
        if (field->label == PROTOBUF_C_LABEL_REPEATED || field->type == PROTOBUF_C_TYPE_STRING ||
            field->type == PROTOBUF_C_TYPE_BYTES || field->type == PROTOBUF_C_TYPE_MESSAGE)
            return false;
    }
    last_flat_descriptor = descriptor;
    return true;
}

envelope *envelope_encoded(const message_view *content, const covey_ref *sender)
{
    const char *type = content->type ? content->type : "";
    size_t type_bytes = strnlen(type, NAME_BYTES) + 1;
    bool inside = content->length <= SMALL_MESSAGE_BYTES;
    size_t size = sizeof(encoded_envelope) + type_bytes + (inside ? content->length : 0);
    encoded_envelope *made = pool_alloc(size);
    message_view outside = {0};
    if (!made || (!inside && message_view_share(content, &outside) != COVEY_OK)) {
        if (made)
            pool_free(made, size);
        return NULL;
    }
    *made = (encoded_envelope){
        .base = {.charge = (uint32_t)((size + outside.length + CHARGE_UNIT - 1) / CHARGE_UNIT),
                 .size = (uint16_t)size,
                 .kind = ENVELOPE_ENCODED},
        .sender = sender ? *sender : (covey_ref){0},
        .shared = outside.shared,
        .data = inside ? (uint8_t *)made->type + type_bytes : outside.data,
        .length = content->length,
    };
    memcpy(made->type, type, type_bytes - 1);
    made->type[type_bytes - 1] = '\0';
    if (inside)
        message_view_write(content, (uint8_t *)made->type + type_bytes);
    return &made->base;
}

message_view envelope_message_view(const envelope *mail)
{
    if (!mail)
        return (message_view){0};
    if (mail->kind == ENVELOPE_FLAT)
        return message_view_wrap((const ProtobufCMessage *)(mail + 1));
    const encoded_envelope *encoded = (const encoded_envelope *)mail;
    return (message_view){encoded->type, NULL, encoded->data, encoded->length, encoded->shared};
}

const char *envelope_type(const envelope *mail)
{
    if (!mail)
        return "";
    return mail->kind == ENVELOPE_FLAT ? ((const ProtobufCMessage *)(mail + 1))->descriptor->name
                                       : ((const encoded_envelope *)mail)->type;
}

covey_status envelope_open(const envelope *mail, const ProtobufCMessageDescriptor *descriptor,
                           arena *memory, const void **message)
{
    const ProtobufCMessage *flat =
        mail && mail->kind == ENVELOPE_FLAT ? (const ProtobufCMessage *)(mail + 1) : NULL;
    if (flat && flat->descriptor == descriptor) {
        *message = flat;
        return COVEY_OK;
    }
    message_view content = envelope_message_view(mail);
    if (flat) {
        uint8_t *bytes = arena_alloc(memory, content.length);
        if (!bytes)
            return fail_no_memory();
        message_view_write(&content, bytes);
        content.data = bytes;
    }
    if (descriptor != &covey__raw__descriptor)
        return decode_message(descriptor, content.data, content.length, memory, message);

    Covey__Raw *raw = arena_alloc(memory, sizeof *raw);
    if (!raw)
        return fail_no_memory();
    covey__raw__init(raw);
    raw->type = (char *)envelope_type(mail);
    raw->data = (ProtobufCBinaryData){content.length, (uint8_t *)content.data};
    *message = raw;
    return COVEY_OK;
}

/* A message in its three forms: borrowed from a sender, owned by a mailbox, and opened. */
#pragma once

#include "base/decode.h"
#include "base/pool.h"

#include <covey/actor.h>
#include <stdatomic.h>

#define NAME_BYTES 255

/* Larger messages live in a blob, and cross a link in fragments. */
#define SMALL_MESSAGE_BYTES 16384

/* Mailboxes count in these. */
#define CHARGE_UNIT 64

/* Shared bytes that no longer change. */
typedef struct {
    _Atomic size_t references;
    size_t length;
    uint8_t data[];
} blob;

blob *blob_create(size_t length);
blob *blob_retain(blob *shared);
void blob_release(blob *shared);

/* A borrowed message: either `message`, still to be encoded, or `data`. All zero is no message. */
typedef struct {
    const char *type;
    const ProtobufCMessage *message;
    const uint8_t *data;
    size_t length; /* encoded */
    blob *shared;  /* holds `data`, if not NULL */
} message_view;

/* Checks a user's message against `limit`, and unwraps a covey.Raw. */
covey_status message_view_of(const ProtobufCMessage *message, size_t limit, message_view *content);

/* For the library's own messages. */
message_view message_view_wrap(const ProtobufCMessage *message);

void message_view_write(const message_view *content, uint8_t *to);

/* A copy whose bytes are in a blob, of which the caller then holds a reference. */
covey_status message_view_share(const message_view *content, message_view *shared);

typedef enum {
    ENVELOPE_FLAT,    /* the message's struct follows */
    ENVELOPE_ENCODED, /* an encoded_envelope */
    ENVELOPE_TASK,    /* an actor_task */
} envelope_kind;

enum {
    ENVELOPE_INIT = 1,
    ENVELOPE_BOUNCE = 2, /* never bounces itself */
    ENVELOPE_URGENT = 4, /* passes a hold, and runs after a stop was asked for */
    ENVELOPE_LATE = 8,   /* came after a stop was asked for */
    ENVELOPE_HELD = 16,  /* a hold has kept it back before */
};

/* What a mailbox holds. */
typedef struct envelope {
    struct envelope *next;
    uint64_t sender; /* of a flat envelope, which is always local */
    covey_token *call;
    uint32_t charge;
    uint16_t size;
    uint8_t kind, flags;
} envelope;

typedef struct {
    envelope base;
    covey_ref sender;
    blob *shared;
    const uint8_t *data;
    size_t length;
    char type[];
} encoded_envelope;

extern _Thread_local const ProtobufCMessageDescriptor *last_flat_descriptor;

bool descriptor_is_flat(const ProtobufCMessageDescriptor *descriptor);

/* Whether the message holds no pointer, so that copying its struct copies it. */
static inline bool message_is_flat(const ProtobufCMessage *message)
{
    return message && message->descriptor && !message->n_unknown_fields &&
           (LIKELY(message->descriptor == last_flat_descriptor) ||
            descriptor_is_flat(message->descriptor));
}

static inline envelope *envelope_flat(const ProtobufCMessage *message, uint64_t sender)
{
    size_t words = message->descriptor->sizeof_message / sizeof(uint64_t);
    size_t size = sizeof(envelope) + words * sizeof(uint64_t);
    envelope *made = pool_alloc(size);
    if (UNLIKELY(!made))
        return NULL;
    *made = (envelope){.sender = sender,
                       .charge = (uint32_t)((size + CHARGE_UNIT - 1) / CHARGE_UNIT),
                       .size = (uint16_t)size};
    /* By words: wide loads of fields that were just stored one by one would stall. */
    typedef uint64_t __attribute__((may_alias)) word;
    for (size_t i = 0; i < words; i++)
        ((word *)(made + 1))[i] = ((const volatile word *)message)[i];
    return made;
}

/* NULL if memory has run out. */
envelope *envelope_encoded(const message_view *content, const covey_ref *sender);

/* Frees a flat or encoded envelope, but not its call. Accepts NULL. */
static inline void envelope_free(envelope *mail)
{
    if (!mail)
        return;
    if (mail->kind == ENVELOPE_ENCODED)
        blob_release(((encoded_envelope *)mail)->shared);
    pool_free(mail, mail->size);
}

/* The envelope's message, borrowed. NULL gives no message. */
message_view envelope_message_view(const envelope *mail);

/* "" for NULL. */
const char *envelope_type(const envelope *mail);

/* The message as `descriptor`, which is its type or covey.Raw; in the envelope or in `memory`. */
covey_status envelope_open(const envelope *mail, const ProtobufCMessageDescriptor *descriptor,
                           arena *memory, const void **message);

#include "base/decode.h"

#include "base/status.h"

#include <stdlib.h>
#include <string.h>

#define ARENA_CHUNK_BYTES 4000
/* Decoding may allocate this much, plus this many times the length of the input. */
#define FREE_ALLOWANCE ((size_t)4 << 20)
#define MOST_AMPLIFICATION 32

typedef struct arena_chunk {
    struct arena_chunk *next;
    uint64_t data[];
} arena_chunk;

void *arena_alloc(arena *memory, size_t bytes)
{
    size_t padding = -(uintptr_t)memory->cursor % sizeof(uint64_t);
    if (memory->cursor && padding <= memory->left && bytes <= memory->left - padding) {
        char *block = memory->cursor + padding;
        memory->cursor = block + bytes;
        memory->left -= padding + bytes;
        return block;
    }
    bool alone = bytes > ARENA_CHUNK_BYTES / 4;
    arena_chunk *chunk =
        bytes > SIZE_MAX / 2 ? NULL : malloc(sizeof *chunk + (alone ? bytes : ARENA_CHUNK_BYTES));
    if (!chunk)
        return NULL;
    chunk->next = memory->chunks;
    memory->chunks = chunk;
    if (!alone) {
        memory->cursor = (char *)chunk->data + bytes;
        memory->left = ARENA_CHUNK_BYTES - bytes;
    }
    return chunk->data;
}

char *arena_text(arena *memory, const char *text)
{
    size_t bytes = strlen(text) + 1;
    char *copy = arena_alloc(memory, bytes);
    return copy ? memcpy(copy, text, bytes) : NULL;
}

void arena_clear(arena *memory)
{
    for (arena_chunk *chunk = memory->chunks, *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
    *memory = (arena){0};
}

static bool varint_read(const uint8_t **at, const uint8_t *end, uint64_t *value)
{
    *value = 0;
    for (unsigned shift = 0; shift < 70 && *at < end; shift += 7) {
        uint8_t byte = *(*at)++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* Walks the encoding without allocating. Returns its fault, or NULL. */
// NOLINTNEXTLINE(misc-no-recursion): bounded by DECODE_MAX_DEPTH
static const char *scan(const ProtobufCMessageDescriptor *descriptor, const uint8_t *at,
                        const uint8_t *end, unsigned depth)
{
    if (depth > DECODE_MAX_DEPTH)
        return "it nests more than 32 deep";
    while (at < end) {
        uint64_t key, length;
        if (!varint_read(&at, end, &key) || key >> 3 == 0 || key > UINT32_MAX)
            return "a field's tag is malformed";
        ProtobufCWireType wire = key & 7;
        if (wire == PROTOBUF_C_WIRE_TYPE_64BIT || wire == PROTOBUF_C_WIRE_TYPE_32BIT)
            length = wire == PROTOBUF_C_WIRE_TYPE_64BIT ? 8 : 4;
        else if (wire != PROTOBUF_C_WIRE_TYPE_VARINT &&
                 wire != PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED)
            return "a field has an unknown wire type";
        else if (!varint_read(&at, end, &length))
            return "it is cut short";
        if (wire == PROTOBUF_C_WIRE_TYPE_VARINT)
            continue;
        if (length > (size_t)(end - at))
            return "it is cut short";

        const ProtobufCFieldDescriptor *field =
            wire == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED
                ? protobuf_c_message_descriptor_get_field(descriptor, (unsigned)(key >> 3))
                : NULL;
        if (field && field->type == PROTOBUF_C_TYPE_STRING && memchr(at, 0, length))
            return "a string holds a NUL";
        if (field && field->type == PROTOBUF_C_TYPE_MESSAGE) {
            const char *fault = scan(field->descriptor, at, at + length, depth + 1);
            if (fault)
                return fault;
        }
        at += length;
    }
    return NULL;
}

typedef struct {
    arena *memory;
    size_t left;
    covey_status refusal;
} budget;

static void *budget_alloc(void *arg, size_t bytes)
{
    budget *allowed = arg;
    if (bytes > allowed->left) {
        allowed->refusal = COVEY_LIMIT;
        return NULL;
    }
    allowed->left -= bytes;
    void *block = arena_alloc(allowed->memory, bytes);
    if (!block)
        allowed->refusal = COVEY_NO_MEMORY;
    return block;
}

static void budget_free(void *arg, void *block)
{
    (void)arg, (void)block;
}

covey_status decode_message(const ProtobufCMessageDescriptor *descriptor, const void *bytes,
                            size_t length, arena *memory, void *message)
{
    const uint8_t *start = length ? bytes : (const uint8_t *)"";
    const char *fault = scan(descriptor, start, start + length, 1);
    if (fault)
        return fail(COVEY_CORRUPT, "cannot decode a %s: %s", descriptor->name, fault);

    budget allowed = {memory, FREE_ALLOWANCE + MOST_AMPLIFICATION * length, COVEY_OK};
    ProtobufCAllocator allocator = {budget_alloc, budget_free, &allowed};
    void *decoded = protobuf_c_message_unpack(descriptor, &allocator, length, start);
    if (allowed.refusal == COVEY_NO_MEMORY)
        return fail_no_memory();
    if (allowed.refusal == COVEY_LIMIT)
        return fail(COVEY_LIMIT, "a %s of %zu bytes would decode to over %d times its size",
                    descriptor->name, length, MOST_AMPLIFICATION);
    if (!decoded)
        return fail(COVEY_CORRUPT, "cannot decode a %s: its fields do not match the type",
                    descriptor->name);
    memcpy(message, &decoded, sizeof decoded);
    return COVEY_OK;
}

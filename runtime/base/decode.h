/* Protobuf decoding with a bound on depth and on memory, neither of which protobuf-c has. */
#pragma once

#include <covey/status.h>
#include <protobuf-c/protobuf-c.h>

#define DECODE_MAX_DEPTH 32

/* Memory that is freed all at once. All zero is empty; ARENA_ON starts it in a caller's array. */
typedef struct {
    char *cursor;
    size_t left;
    struct arena_chunk *chunks;
} arena;

#define ARENA_ON(array) ((arena){.cursor = (char *)(array), .left = sizeof(array)})

/* Aligned for any protobuf field, and not zeroed. NULL if memory has run out. */
void *arena_alloc(arena *memory, size_t bytes);
char *arena_text(arena *memory, const char *text);
void arena_clear(arena *memory);

/*
 * Decodes into `memory`, which the caller clears even after a failure. `message` points to a
 * pointer of the descriptor's type. Refuses strings with a NUL inside, deep nesting, and input that
 * would take more than 4 MiB and 32 times its size.
 */
covey_status decode_message(const ProtobufCMessageDescriptor *descriptor, const void *bytes,
                            size_t length, arena *memory, void *message);

#include "tests/fuzz/notation.h"

#include "tests/fuzz/target.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define MOST_BYTES (1 << 17)
#define MOST_DEPTH 48
#define FRAME_HEAD_BYTES 32

typedef struct {
    const char *at, *end;
    const uint64_t *variables;
    unsigned depth;
    uint8_t *out;
    size_t used;
} writer;

/* Makes room at `place`, zeroed. NULL if the step is full. */
static uint8_t *room_at(writer *self, size_t place, size_t count)
{
    if (count > MOST_BYTES - self->used)
        return NULL;
    memmove(self->out + place + count, self->out + place, self->used - place);
    self->used += count;
    return memset(self->out + place, 0, count);
}

static void put_at(writer *self, size_t place, const void *bytes, size_t count)
{
    uint8_t *room = room_at(self, place, count);
    if (room)
        memcpy(room, bytes, count);
}

static void put_number(writer *self, size_t place, uint64_t value, size_t width)
{
    put_at(self, place, &value, width);
}

static void put_varint(writer *self, size_t place, uint64_t value)
{
    uint8_t bytes[10];
    size_t count = 0;
    for (; value > 0x7f; value >>= 7)
        bytes[count++] = (uint8_t)(value | 0x80);
    bytes[count++] = (uint8_t)value;
    put_at(self, place, bytes, count);
}

static bool take(writer *self, char wanted)
{
    bool found = self->at < self->end && *self->at == wanted;
    self->at += found;
    return found;
}

static uint64_t take_number(writer *self)
{
    bool variable = take(self, '$'), negative = take(self, '-');
    bool hex = take(self, '0') && take(self, 'x');
    uint64_t value = 0;
    for (; self->at < self->end; self->at++) {
        unsigned char next = (unsigned char)*self->at;
        if (!(hex ? isxdigit(next) : isdigit(next)))
            break;
        value = value * (hex ? 16 : 10) + (isdigit(next) ? next - '0' : (next | 0x20) - 'a' + 10);
    }
    value = variable ? self->variables[value % SCRIPT_VARIABLES] : value;
    return negative ? -value : value;
}

static size_t put_text(writer *self, const char *stop)
{
    size_t before = self->used;
    put_at(self, before, self->at, (size_t)((stop ? stop : self->end) - self->at));
    self->at = stop ? stop + 1 : self->end;
    return self->used - before;
}

static size_t put_quoted(writer *self)
{
    return put_text(self, memchr(self->at, '"', (size_t)(self->end - self->at)));
}

static size_t put_group(writer *self);

static void put_field_or_number(writer *self)
{
    uint64_t number = take_number(self);
    size_t start = self->used;
    unsigned wire_type = 2;
    if (take(self, '=')) {
        wire_type = 0;
        put_varint(self, start, take_number(self));
    } else if (take(self, '#')) {
        wire_type = 1;
        put_number(self, start, take_number(self), 8);
    } else if (take(self, '%')) {
        wire_type = 5;
        put_number(self, start, take_number(self), 4);
    } else if (take(self, '{')) {
        put_varint(self, start, put_group(self));
    } else if (take(self, '"')) {
        put_varint(self, start, put_quoted(self));
    } else {
        put_number(self, start, number, 8);
        return;
    }
    put_varint(self, start, number << 3 | wire_type);
}

static void put_frame(writer *self)
{
    size_t start = self->used, head = put_group(self);
    if (head > FRAME_HEAD_BYTES)
        self->used = start + FRAME_HEAD_BYTES;
    else
        room_at(self, self->used, FRAME_HEAD_BYTES - head);
    size_t meta = self->at[-1] == '|' ? put_group(self) : 0;
    size_t payload = self->at[-1] == '|' ? put_group(self) : 0;
    put_number(self, start, payload << 32 | meta, 8);
    put_number(self, start, self->used - start, 4);
}

static void put_item(writer *self)
{
    size_t start = self->used;
    char first = *self->at;
    if (isdigit((unsigned char)first) || first == '-' || first == '$') {
        put_field_or_number(self);
        return;
    }
    self->at++;
    if (first == 'b' || first == 'h' || first == 'w')
        put_number(self, start, take_number(self), first == 'b' ? 1 : first == 'h' ? 2 : 4);
    else if (first == 'v')
        put_varint(self, start, take_number(self));
    else if (first == 'z')
        room_at(self, start, take_number(self));
    else if (first == '"')
        put_quoted(self);
    else if (first == '!')
        put_text(self, NULL);
    else if (first == '(')
        put_number(self, start, put_group(self), 4);
    else if (first == '<')
        put_frame(self);
}

/* Up to any closing mark. Returns how many bytes that made. */
static size_t put_group(writer *self)
{
    size_t start = self->used;
    self->depth++;
    while (self->depth < MOST_DEPTH && self->at < self->end && !take(self, '}') &&
           !take(self, ')') && !take(self, '|') && !take(self, '>'))
        put_item(self);
    self->depth--;
    return self->used - start;
}

script script_open(const char *input, size_t size)
{
    return (script){.at = input, .end = input + size};
}

bool script_next(script *steps)
{
    static uint8_t out[MOST_BYTES];
    free(steps->bytes);
    steps->bytes = NULL;
    while (steps->at < steps->end && *steps->at == '\n')
        steps->at++;
    if (steps->at == steps->end)
        return false;
    const char *end = memchr(steps->at, '\n', (size_t)(steps->end - steps->at));
    writer line = {steps->at + 1, end ? end : steps->end, steps->variables, .out = out};
    steps->command = *steps->at;
    steps->at = line.end;
    steps->length = put_group(&line);
    expect(steps->bytes = malloc(steps->length + !steps->length));
    memcpy(steps->bytes, out, steps->length);
    return true;
}

uint64_t script_number(const script *steps, size_t index)
{
    uint64_t value = 0;
    if ((index + 1) * sizeof value <= steps->length)
        memcpy(&value, steps->bytes + index * sizeof value, sizeof value);
    return value;
}

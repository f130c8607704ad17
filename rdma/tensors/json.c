#include "rdma/tensors/json.h"

#include "base/status.h"
#include "rdma/tensors/geometry.h"

#include <errno.h>
#include <stdlib.h>

#define VALUE_MOST_BYTES ((size_t)64 << 10)
#define VALUE_MOST_DEPTH 16

/* The most that the lexer holds of a token: a buffer that doubles, the one before, and a copy. */
#define LEXER_GROWTH 4

int json_peek(json_reader *reader)
{
    for (; reader->at < reader->length; reader->at++) {
        unsigned char next = (unsigned char)reader->text[reader->at];
        if (next != ' ' && next != '\t' && next != '\n' && next != '\r')
            return next;
    }
    return -1;
}

static bool take(json_reader *reader, char wanted)
{
    if (json_peek(reader) != wanted)
        return false;
    reader->at++;
    return true;
}

static covey_status expected(const json_reader *reader, const char *what)
{
    return fail(COVEY_CORRUPT, "the JSON needs %s at byte %zu", what, reader->at);
}

/* Jansson recurses, and may run on a small stack. Looks only as far as the value's last bracket. */
static covey_status check_brackets(const json_reader *reader)
{
    size_t depth = 0;
    bool quoted = false;
    for (size_t at = reader->at; at < reader->length; at++) {
        char next = reader->text[at];
        if (at - reader->at >= VALUE_MOST_BYTES)
            return fail(COVEY_CORRUPT, "the JSON value at byte %zu is longer than 64 KiB",
                        reader->at);
        if (next == '"')
            quoted = !quoted;
        else if (quoted)
            at += next == '\\';
        else if ((next == '[' || next == '{') && ++depth > VALUE_MOST_DEPTH)
            return fail(COVEY_CORRUPT, "the JSON is nested too deeply at byte %zu", at);
        else if ((next == ']' || next == '}') && --depth == 0)
            break;
    }
    return COVEY_OK;
}

/* The bytes between a string's quotes, and whether they stand for themselves. */
static size_t string_bytes(const json_reader *reader, bool *plain)
{
    size_t at = reader->at + 1;
    for (*plain = true; at < reader->length && reader->text[at] != '"'; at++) {
        *plain &= reader->text[at] != '\\' && (unsigned char)reader->text[at] >= ' ';
        at += reader->text[at] == '\\';
    }
    *plain &= at < reader->length;
    return at - reader->at - 1;
}

/* Jansson's lexer reads past its buffer if that cannot grow, so the room is tried first. */
static covey_status check_room(size_t token_bytes)
{
    void *volatile room = malloc(LEXER_GROWTH * (token_bytes + 2));
    if (!room)
        return fail(COVEY_NO_MEMORY, "out of memory for a JSON string of %zu bytes", token_bytes);
    free(room);
    return COVEY_OK;
}

/*
 * Jansson drops the characters that it has no memory for, and only errno tells. A malloc() that
 * succeeds by its second way of growing the heap sets that too, so once is not proof.
 */
static covey_status parse(const char *text, size_t length, json_error_t *error, json_t **parsed)
{
    for (int attempt = 0; attempt < 2; attempt++) {
        errno = 0;
        *parsed = json_loadb(
            text, length, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, error);
        if (errno != ENOMEM)
            return COVEY_OK;
        json_decref(*parsed);
    }
    return fail_no_memory();
}

covey_status json_read_value(json_reader *reader, json_t **value)
{
    int first = json_peek(reader);
    size_t most = VALUE_MOST_BYTES, left = reader->length - reader->at;
    if (first == '"') {
        bool plain;
        size_t bytes = string_bytes(reader, &plain);
        json_t *string = plain ? json_stringn(reader->text + reader->at + 1, bytes) : NULL;
        if (string) {
            reader->at += bytes + 2;
            *value = string;
            return COVEY_OK;
        }
        COVEY_TRY(check_room(bytes));
        most = bytes + 2;
    } else if (first == '[' || first == '{') {
        COVEY_TRY(check_brackets(reader));
    }
    json_error_t error;
    json_t *parsed;
    COVEY_TRY(parse(reader->text + reader->at, most < left ? most : left, &error, &parsed));
    if (!parsed && json_error_code(&error) == json_error_null_character)
        return fail(COVEY_LIMIT, "the JSON has a string with U+0000 in it, before byte %zu",
                    reader->at + (size_t)error.position);
    if (!parsed)
        return fail(COVEY_CORRUPT, "the JSON is malformed at byte %zu: %s",
                    reader->at + (size_t)error.position, NAME_TEXT(error.text));
    reader->at += (size_t)error.position;
    *value = parsed;
    return COVEY_OK;
}

covey_status json_read_members(json_reader *reader, json_member_fn *member, void *arg)
{
    if (!take(reader, '{'))
        return expected(reader, "an object");
    if (take(reader, '}'))
        return COVEY_OK;
    do {
        json_t *key;
        if (json_peek(reader) != '"')
            return expected(reader, "a name");
        COVEY_TRY(json_read_value(reader, &key));
        covey_status status = take(reader, ':') ? member(reader, json_string_value(key), arg)
                                                : expected(reader, "a colon");
        json_decref(key);
        COVEY_TRY(status);
    } while (take(reader, ','));
    return take(reader, '}') ? COVEY_OK : expected(reader, "a comma or a closing brace");
}

covey_status json_read_document(const char *text, size_t length, json_member_fn *member, void *arg)
{
    json_reader reader = {text, length, 0};
    COVEY_TRY(json_read_members(&reader, member, arg));
    return json_peek(&reader) < 0 ? COVEY_OK : expected(&reader, "to end");
}

#include "rdma/tensors/json.h"

#include "base/status.h"
#include "rdma/tensors/geometry.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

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

/* The bytes between a string's quotes. It is simple if it escapes only quotes and backslashes. */
static size_t string_bytes(const json_reader *reader, bool *simple)
{
    size_t at = reader->at + 1;
    for (*simple = true; at < reader->length && reader->text[at] != '"'; at++) {
        *simple &= (unsigned char)reader->text[at] >= ' ';
        if (reader->text[at] == '\\' && ++at < reader->length)
            *simple &= reader->text[at] == '"' || reader->text[at] == '\\';
    }
    *simple &= at < reader->length;
    return at - reader->at - 1;
}

/*
 * A shortcut past Jansson's lexer for long strings, such as a shard's record. NULL means that the
 * lexer must decide.
 */
static json_t *simple_string(const char *text, size_t bytes)
{
    if (!memchr(text, '\\', bytes))
        return json_stringn(text, bytes);
    char *bare = malloc(bytes);
    size_t length = 0;
    for (size_t at = 0; bare && at < bytes; at++) {
        at += text[at] == '\\';
        bare[length++] = text[at];
    }
    json_t *string = bare ? json_stringn(bare, length) : NULL;
    free(bare);
    return string;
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
 * Jansson drops the characters that it has no memory for, and only errno tells. But a malloc() that
 * falls back from brk() to mmap() sets errno and succeeds, so one ENOMEM is not proof.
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
        bool simple;
        size_t bytes = string_bytes(reader, &simple);
        json_t *string = simple ? simple_string(reader->text + reader->at + 1, bytes) : NULL;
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

covey_status json_skip_value(json_reader *reader)
{
    size_t depth = 0;
    for (int next; (next = json_peek(reader)) >= 0; reader->at++) {
        bool closes = next == ']' || next == '}', simple;
        if (!depth && (closes || next == ','))
            return COVEY_OK;
        depth += (size_t)((next == '[' || next == '{') - closes);
        if (next == '"')
            reader->at += string_bytes(reader, &simple) + 1;
    }
    return fail(COVEY_CORRUPT, "the JSON ends inside a value");
}

covey_status json_read_string(json_reader *reader, const char *key, json_t *strings, size_t most)
{
    json_t *value;
    if (json_object_size(strings) == most)
        return fail(COVEY_LIMIT, "it has more than %zu entries", most);
    if (json_object_get(strings, key))
        return fail(COVEY_CORRUPT, "\"%s\" is there twice", NAME_TEXT(key));
    if (json_peek(reader) != '"')
        return fail(COVEY_CORRUPT, "the value of \"%s\" is not a string", NAME_TEXT(key));
    COVEY_TRY(json_read_value(reader, &value));
    return json_object_set_new(strings, key, value) == 0 ? COVEY_OK : fail_no_memory();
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

bool json_to_numbers(const json_t *list, size_t most, int64_t *numbers)
{
    if (!json_is_array(list) || json_array_size(list) > most)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        numbers[i] = json_integer_value(json_array_get(list, i));
        if (!json_is_integer(json_array_get(list, i)) || numbers[i] < 0)
            return false;
    }
    return true;
}

json_t *json_from_numbers(const int64_t *numbers, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(list, json_integer(numbers[i])) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

/* json_dumps() would not notice every failure to grow its buffer. */
char *json_encode(const json_t *value)
{
    size_t length = json_dumpb(value, NULL, 0, JSON_COMPACT);
    char *text = length ? calloc(length + 1, 1) : NULL;
    if (text && json_dumpb(value, text, length, JSON_COMPACT) == length)
        return text;
    free(text);
    return NULL;
}

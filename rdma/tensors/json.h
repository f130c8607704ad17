/*
 * Reading a large JSON object member by member. Jansson takes up to a hundred times a document's
 * size to hold it, so one json_loadb() of a damaged checkpoint's header could use up a host's
 * memory. It is given one small value at a time instead.
 */
#pragma once

#include <covey/status.h>
#include <jansson.h>

typedef struct {
    const char *text;
    size_t length, at;
} json_reader;

/* Must read the member's value. `key` is valid only during the call. */
typedef covey_status json_member_fn(json_reader *reader, const char *key, void *arg);

covey_status json_read_members(json_reader *reader, json_member_fn *member, void *arg);

/* A string of any size, or another value of up to 64 KiB. The caller owns it. */
covey_status json_read_value(json_reader *reader, json_t **value);

/* Passes over a value of any size, and checks only that its strings and brackets end. */
covey_status json_skip_value(json_reader *reader);

/* Adds the member, which must be a string, to an object of at most `most`. */
covey_status json_read_string(json_reader *reader, const char *key, json_t *strings, size_t most);

/* False unless `list` is an array of at most `most` whole numbers that are not negative. */
bool json_to_numbers(const json_t *list, size_t most, int64_t *numbers);

/* NULL if memory has run out. */
json_t *json_from_numbers(const int64_t *numbers, size_t count);

/* Compact text with a NUL after it, which the caller frees. NULL if memory has run out. */
char *json_encode(const json_t *value);

/* The next character that is not white space, which stays unread; -1 at the end. */
int json_peek(json_reader *reader);

/* json_read_members() for a whole text. */
covey_status json_read_document(const char *text, size_t length, json_member_fn *member, void *arg);

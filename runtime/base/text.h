/* Text that came from users or peers, on its way to a terminal or into JSON. */
#pragma once

#include <stddef.h>

/*
 * Copies `length` bytes of `text`, with control characters (but newline and tab) and bytes that are
 * not UTF-8 written as \xNN. The result is terminated, and cut to fit. Returns `out`.
 */
char *text_printable(const char *text, size_t length, char *out, size_t capacity);

/* The edit distance, whatever the case, between `length` bytes of `typed` and `known`. */
size_t text_distance(const char *typed, size_t length, const char *known);

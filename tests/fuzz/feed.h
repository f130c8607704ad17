/* The target's end of a Unix socket whose other end Covey reads. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/*
 * Sends the bytes, and waits until Covey has read them. What Covey sends is thrown away. False if
 * Covey has closed its end.
 */
bool feed(int socket, const void *bytes, size_t length);

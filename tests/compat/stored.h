/* Bytes that a release wrote, in record/. With TEST_RECORD set, those that are missing are added.
 */
#pragma once

#include "tests/support/support.h"

typedef struct {
    uint8_t *data;
    size_t length;
} stored_bytes;

bool is_recording(void);

/* Results live as long as the test. */
const char *hex_of(const void *bytes, size_t length);
stored_bytes bytes_of(const char *hex);

/* Fails the test unless record/NAME.hex holds just these bytes, and returns what it holds. */
stored_bytes assert_stored(const char *name, const void *bytes, size_t length);

/* The same for the next `length` bytes that come from `fd`, which may be non-blocking. */
stored_bytes assert_stored_comes(const char *name, int fd, size_t length);

/* The same for all that is waiting at `fd`. */
stored_bytes assert_stored_waits(const char *name, int fd);

void stored_write(int fd, stored_bytes bytes);

/* Two connected, non-blocking sockets. */
void sockets_open(int ends[2]);

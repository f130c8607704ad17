/* Strided memory as a stream of bytes, to and from a socket. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* `rows` stretches of `bytes`, neither of them 0. */
typedef struct {
    char *base;
    uint64_t bytes, rows, stride;
} byte_run;

typedef struct {
    const byte_run *next, *end;
    uint64_t row, within;
} run_cursor;

static inline run_cursor runs_begin(const byte_run *runs, size_t count)
{
    return (run_cursor){runs, runs + count, 0, 0};
}

static inline bool runs_done(const run_cursor *cursor)
{
    return cursor->next == cursor->end;
}

/* One system call, which moves the cursor on. Returns the bytes moved, or -1 with errno. */
ssize_t runs_send(run_cursor *cursor, int socket, bool head_only);
ssize_t runs_receive(run_cursor *cursor, int socket, bool head_only);

/* Eight bytes at any address. If it is aligned they move whole, with acquire or release order. */
uint64_t word_load(const char *from);
void word_store(char *to, uint64_t word);

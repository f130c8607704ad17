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
    uint64_t row, in_row;
    const byte_run *skip, *skip_end; /* runs whose memory is not touched */
} run_cursor;

static inline run_cursor runs_begin(const byte_run *runs, size_t count)
{
    return (run_cursor){.next = runs, .end = runs + count};
}

static inline bool runs_done(const run_cursor *cursor)
{
    return cursor->next == cursor->end;
}

/* From now on `count` runs from `first` are sent as zeros, or received and thrown away. */
static inline void runs_skip(run_cursor *cursor, const byte_run *first, size_t count)
{
    cursor->skip = first;
    cursor->skip_end = first + count;
}

/* One system call, which moves the cursor on. Returns the bytes moved, or -1 with errno. */
ssize_t runs_send(run_cursor *cursor, int socket, bool head_only);
ssize_t runs_receive(run_cursor *cursor, int socket, bool head_only);

/*
 * Eight bytes at any address. If it is aligned they move whole, with acquire or release order.
 * False if the memory does not allow it.
 */
bool word_load(const char *from, uint64_t *word);
bool word_store(char *to, uint64_t word);

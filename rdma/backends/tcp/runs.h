/* Strided memory as a stream of bytes, to and from a connection. */
#pragma once

#include "rdma/backends/tcp/bounce.h"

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

typedef struct {
    conn_stream *stream;
    bounce_buffer *bounce; /* NULL unless the stream is encrypted */
} lane_stream;

/*
 * One write or read, which moves the cursor on. Returns the bytes moved, or a negated errno. A bad
 * page gives -EFAULT, with the stream and the cursor still in step.
 */
ssize_t runs_send(run_cursor *cursor, const lane_stream *to, bool head_only);
ssize_t runs_receive(run_cursor *cursor, const lane_stream *from, bool head_only);

/*
 * Eight bytes at any address. If it is aligned they move whole, with acquire or release order.
 * False if the memory does not allow it.
 */
bool word_load(const char *from, uint64_t *word);
bool word_store(char *to, uint64_t word);

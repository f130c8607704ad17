/*
 * What travels on a lane, and a frame on its way out.
 *
 * A page that cannot be read or written must not cost the lane, which other batches share. So a
 * frame always has the length that its head promises: the sender pads it with zeros, or the
 * receiver throws the rest away. The end that asked knows of its own bad memory, and the answer
 * tells it of the other's.
 */
#pragma once

#include "base/list.h"
#include "base/pool.h"
#include "rdma/backends/tcp/runs.h"

#include <covey/backend.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are little-endian");

enum {
    FRAME_WRITE = 1, /* the spans after the first follow, and then the bytes */
    FRAME_READ = 2,  /* the spans after the first follow */
    FRAME_WRITTEN = 3,
    FRAME_DATA = 4,  /* the bytes follow, and then a byte that is not 0 if they were padded */
    FRAME_FAULT = 5, /* answers either request: the memory does not allow it */
};

typedef struct {
    uint64_t key, offset, bytes, rows, stride;
} frame_span;

/*
 * A batch of one 8-byte row has its bytes in `word`, so that they are loaded and stored whole.
 * Nothing follows such a head.
 */
typedef struct {
    uint32_t kind, count;
    uint64_t word;
    frame_span spans[1];
} frame_head;

typedef struct {
    list_node node;
    covey_batch *batch; /* NULL for an answer */
    size_t memory_runs; /* of registered memory, from runs[1] on */
    uint32_t allocated_bytes;
    uint8_t padded;
    run_cursor cursor;
    byte_run runs[]; /* the head with its spans, the memory, and in FRAME_DATA `padded` */
} frame_out;

static inline bool is_word(const byte_run *runs, size_t count)
{
    return count == 1 && runs->rows == 1 && runs->bytes == sizeof(uint64_t);
}

static inline byte_run local_run(const covey_piece *piece)
{
    return (byte_run){piece->local, piece->bytes, piece->rows, piece->local_stride};
}

static inline void frame_free(frame_out *frame)
{
    pool_free(frame, frame->allocated_bytes);
}

covey_status frame_request(covey_batch *batch, bool writes, frame_out **made);

/* Only FRAME_DATA has runs. NULL if there is no memory. */
frame_out *frame_answer(uint32_t kind, const byte_run *runs, size_t count);

/* One write, as runs_send(). After a bad page it returns 0, and pads from then on. */
ssize_t frame_send(frame_out *frame, const lane_stream *to);

/* Fails for a bad page, here or at the peer. */
covey_status fail_bad_memory(bool here);

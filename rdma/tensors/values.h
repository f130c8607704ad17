/* Passing a block's values through host memory, whatever its strides and its device. */
#pragma once

#include "rdma/gpu/memory.h"
#include "rdma/tensors/geometry.h"

typedef struct value_stream value_stream;

/* One row, which lies at `offset` in the far placement. To be filled if the stream is inward. */
typedef covey_status stream_row_fn(value_stream *stream, void *row, uint64_t bytes,
                                   uint64_t offset);

/* Set the first three and zero the rest. One stream serves many blocks. */
struct value_stream {
    bool inward;
    stream_row_fn *row;
    void *arg;

    row_pattern pattern; /* of the block in progress; `remote` is the far placement */

    /* Rows of GPU memory gather in `stage`, and cross in one task. */
    covey_device device;
    struct value_stage *stage;
    uint64_t staged;
    size_t piece_count;
};

/* Calls `row` for all of the block, in the order of `far`. A long row may come in parts. */
covey_status values_pass(value_stream *stream, const covey_block *block, const placement *far);
void values_close(value_stream *stream);

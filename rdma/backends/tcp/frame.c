#include "rdma/backends/tcp/frame.h"

#include "base/status.h"

#include <errno.h>
#include <string.h>

covey_status fail_bad_memory(bool here)
{
    return fail(COVEY_INVALID, "registered memory %s is read-only or no longer mapped",
                here ? "in this process" : "at the peer");
}

/* The head and its spans follow the runs in one block. */
static frame_out *frame_create(uint32_t kind, size_t span_count, size_t memory_runs,
                               frame_head **head)
{
    size_t head_bytes = sizeof **head + (span_count ? span_count - 1 : 0) * sizeof(frame_span);
    size_t run_count = 1 + memory_runs + (kind == FRAME_DATA);
    size_t bytes = sizeof(frame_out) + run_count * sizeof(byte_run) + head_bytes;
    frame_out *frame = pool_alloc(bytes);
    if (!frame)
        return NULL;
    *frame = (frame_out){.memory_runs = memory_runs, .allocated_bytes = (uint32_t)bytes};
    *head = (frame_head *)&frame->runs[run_count];
    **head = (frame_head){.kind = kind, .count = (uint32_t)span_count};
    frame->runs[0] = (byte_run){(char *)*head, head_bytes, 1, 0};
    if (kind == FRAME_DATA)
        frame->runs[run_count - 1] = (byte_run){(char *)&frame->padded, 1, 1, 0};
    frame->cursor = runs_begin(frame->runs, run_count);
    return frame;
}

/* Moves a lone word into the head. False if it cannot be read. */
static bool frame_take_word(frame_out *frame, frame_head *head)
{
    if (!is_word(frame->runs + 1, frame->memory_runs))
        return true;
    frame->memory_runs = 0;
    frame->cursor = runs_begin(frame->runs, 1);
    return word_load(frame->runs[1].base, &head->word);
}

covey_status frame_request(covey_batch *batch, bool writes, frame_out **made)
{
    frame_head *head;
    frame_out *frame = frame_create(writes ? FRAME_WRITE : FRAME_READ, batch->count,
                                    writes ? batch->count : 0, &head);
    if (!frame)
        return fail_no_memory();
    frame->batch = batch;
    frame_span *spans = (frame_span *)((char *)head + offsetof(frame_head, spans));
    for (size_t i = 0; i < batch->count; i++) {
        const covey_piece *piece = &batch->pieces[i];
        spans[i] = (frame_span){(uintptr_t)piece->remote, piece->offset, piece->bytes, piece->rows,
                                piece->remote_stride};
        if (writes)
            frame->runs[1 + i] = local_run(piece);
    }
    if (!frame_take_word(frame, head)) {
        frame_free(frame);
        return fail_bad_memory(true);
    }
    *made = frame;
    return COVEY_OK;
}

frame_out *frame_answer(uint32_t kind, const byte_run *runs, size_t count)
{
    frame_head *head;
    frame_out *frame = frame_create(kind, 0, count, &head);
    if (!frame)
        return NULL;
    memcpy(frame->runs + 1, runs, count * sizeof *runs);
    if (!frame_take_word(frame, head))
        head->kind = FRAME_FAULT;
    return frame;
}

ssize_t frame_send(frame_out *frame, const lane_stream *to)
{
    ssize_t sent = runs_send(&frame->cursor, to, !frame->memory_runs);
    if (sent != -EFAULT || frame->padded)
        return sent;
    frame->padded = 1;
    runs_skip(&frame->cursor, frame->runs + 1, frame->memory_runs);
    return 0;
}

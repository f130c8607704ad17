/* Procs' stdout and stderr: read on the loop, and written on a thread that may block. */
#pragma once

#include "actors/agent/console.h"
#include "base/loop.h"
#include "base/work_queue.h"

#define STDERR_TAIL_BYTES 2048

/* Runs on a thread of its own, where it may block. */
typedef void job_output_fn(void *arg, const output_piece *piece);

typedef struct {
    event_loop *loop;
    job_output_fn *write;
    void *arg;
    work_queue thread;       /* work_ensure() it before the first output_open() */
    _Atomic uint32_t queued; /* bytes; the futex that output_await() sleeps on */

    /* The loop's: streams that are not read until the thread has reached `caught_up`. */
    list_node paused;
    bool resuming;
    work_item caught_up;
    loop_timer resume;
} output_writer;

typedef struct output_stream output_stream;

void output_init(output_writer *writer, event_loop *loop, job_output_fn *write, void *arg);

/* Waits until what has been read is written, or until the instant `until`. Not on the loop. */
void output_await(output_writer *writer, int64_t until);

/*
 * The same, for as long as it takes, unless the reader takes nothing for `patience`. Returns how
 * many bytes are left.
 */
size_t output_drain(output_writer *writer, covey_duration patience);

/* Once its streams are closed: writes the rest, and ends the thread. */
void output_finish(output_writer *writer);

/* On the loop. Takes over `fd`; NULL if there is no memory, and then the proc's writes fail. */
output_stream *output_open(output_writer *writer, int fd, int number, const char *label);

/* On the loop: reads the rest, and copies its end to `tail`, if that is not NULL. Accepts NULL. */
void output_close(output_stream *stream, char tail[STDERR_TAIL_BYTES]);

/* On the loop: tells the writer that a proc has failed, after its streams have been closed. */
void output_tell_failure(output_writer *writer, const char *label, const char *tail);

/*
 * On the loop, when the proc is asked to stop: lets much more of its output queue up, so that a
 * slow reader does not keep it from saving, and zeroes the time for output_excuse(). Accepts NULL.
 */
void output_ease(output_stream *stream);

/*
 * On the loop: for how long a slow reader has held back one of a proc's streams, since the last
 * call or output_ease(). That time does not count against its stop. Accepts NULL.
 */
covey_duration output_excuse(output_stream *out, output_stream *err);

/* Procs' stdout and stderr: read on the loop, and written on a thread that may block. */
#pragma once

#include "base/loop.h"
#include "base/work_queue.h"

#define STDERR_TAIL_BYTES 2048

/* Gets whole lines, or 64 KiB of one, on a thread of its own where it may block. */
typedef void job_output_fn(void *arg, const char *label, int stream, const char *text,
                           size_t length);

/* Writes "[label] text" to this process's own stdout or stderr. The default. */
job_output_fn job_output_labelled;

/*
 * Writes `prefix`, `text` and any missing newline in one system call, so that other output cannot
 * land inside the line. With a NULL prefix, writes only `text`. Returns 0 or an errno value.
 */
int output_write(int fd, const char *prefix, const char *text, size_t length);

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

/* Once its streams are closed: writes the rest, and ends the thread. */
void output_finish(output_writer *writer);

/* On the loop. Takes over `fd`; NULL if there is no memory, and then the proc's writes fail. */
output_stream *output_open(output_writer *writer, int fd, int number, const char *label);

/* On the loop: reads the rest, and copies its end to `tail`, if that is not NULL. Accepts NULL. */
void output_close(output_stream *stream, char tail[STDERR_TAIL_BYTES]);

/* Procs' stdout and stderr: read on the loop, and written on a thread that may block. */
#pragma once

#include "base/loop.h"

#define STDERR_TAIL_BYTES 2048

/* Gets whole lines, or 64 KiB of one, on a thread of its own where it may block. */
typedef void job_output_fn(void *arg, const char *label, int stream, const char *text,
                           size_t length);

/* Writes "[label] text" to this process's own stdout or stderr. The default. */
job_output_fn job_output_labelled;

typedef struct output_writer output_writer;
typedef struct output_stream output_stream;

covey_status output_create(event_loop *loop, job_output_fn *write, void *arg, output_writer **made);

/* Waits until what has been read is written, or until the instant `until`. Not on the loop. */
void output_await(output_writer *writer, int64_t until);

/* Once its streams are closed: writes the rest, and ends the thread. Accepts NULL. */
void output_destroy(output_writer *writer);

/* On the loop. Takes over `fd`; NULL if there is no memory, and then the proc's writes fail. */
output_stream *output_open(output_writer *writer, int fd, int number, const char *label);

/* On the loop: reads what is left, and gives the last of it in `tail` (may be NULL). Accepts NULL.
 */
void output_close(output_stream *stream, char tail[STDERR_TAIL_BYTES]);

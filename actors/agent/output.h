/* Procs' stdout and stderr: read on the loop, and written on a thread that may block. */
#pragma once

#include "actors/job/job.h"
#include "base/loop.h"

#define STDERR_TAIL_BYTES 2048

typedef struct output output;
typedef struct output_stream output_stream;

covey_status output_create(event_loop *loop, job_output_fn *write, void *arg, output **made);

/* Waits until what has been read is written, or until the instant `until`. Not on the loop. */
void output_await(output *writer, int64_t until);

/* Once its streams are closed: writes the rest, and ends the thread. Accepts NULL. */
void output_destroy(output *writer);

/* On the loop. Takes over `fd`; NULL if there is no memory, and then the proc's writes fail. */
output_stream *output_open(output *writer, int fd, int number, const char *label);

/* On the loop: reads what is left, and gives the last of it in `tail` (may be NULL). Accepts NULL.
 */
void output_close(output_stream *stream, char tail[STDERR_TAIL_BYTES]);

/*
 * While the writer is behind, streams are not read, and so the procs block as on any full pipe.
 *
 * A stream keeps the text after its last line's end, its *partial*, so that lines stay whole. A
 * carriage return ends a line too, once the next byte is known not to be a newline. A partial that
 * has waited for PREVIEW_DELAY is sent ahead as well: as a progress bar if it has a carriage return
 * at either end, and otherwise as a glimpse.
 */
#include "actors/agent/output.h"

#include "base/clock.h"

#include <errno.h>
#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LONGEST_LINE 65536
#define MOST_QUEUED ((uint32_t)1 << 20) /* bytes that wait for the writer before reading pauses */
#define MOST_QUEUED_EASED ((uint32_t)64 << 20)
#define LABEL_BYTES 24
#define PREVIEW_DELAY COVEY_MILLISECONDS(100)

/* Reads after a proc has ended. Any more output is from a descendant that left its group. */
#define LAST_READS 32

/* What one read gave, on its way to the writer's thread. */
typedef struct {
    work_item work;
    output_writer *writer;
    char label[LABEL_BYTES];
    output_piece piece; /* of the kind OUTPUT_LINE, it holds any number of lines and bars */
    bool is_last;       /* the stream ends with it */
    char text[];
} line_batch;

struct output_stream {
    output_writer *writer;
    int fd, number;
    char label[LABEL_BYTES];
    struct event *readable;
    uint32_t most_queued;
    list_node paused;
    int64_t paused_at; /* 0 while it is read */
    covey_duration held;
    char *partial;
    size_t partial_length;
    size_t shown; /* how much of the partial has been sent as a bar */
    bool follows_return, awaits_preview;
    loop_timer preview;
    char tail[STDERR_TAIL_BYTES];
    size_t tail_length;
};

/* The length of the first line; a carriage return ends one too, so that progress bars move. */
static size_t line_length(const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '\n' || (text[i] == '\r' && (i + 1 == length || text[i + 1] != '\n')))
            return i + 1;
    }
    return length;
}

static void batch_write(work_item *work)
{
    line_batch *batch = CONTAINER_OF(work, line_batch, work);
    output_writer *writer = batch->writer;
    output_piece piece = batch->piece;
    size_t left = piece.length;
    do {
        if (batch->piece.kind == OUTPUT_LINE) {
            piece.length = line_length(piece.text, left);
            bool ends_stream = batch->is_last && piece.length == left;
            piece.kind =
                piece.text[piece.length - 1] == '\r' && !ends_stream ? OUTPUT_BAR : OUTPUT_LINE;
        }
        writer->write(writer->arg, &piece);
        if (atomic_fetch_sub(&writer->queued, piece.length) == piece.length)
            futex_wake(&writer->queued, INT32_MAX);
        piece.text += piece.length;
        piece.repeated = 0;
    } while (left -= piece.length);
    free(batch);
}

static void piece_queue(output_writer *writer, output_piece piece, bool is_last)
{
    line_batch *batch = malloc(sizeof *batch + piece.length);
    if (!batch)
        return;
    *batch = (line_batch){.writer = writer, .piece = piece, .is_last = is_last};
    (void)snprintf(batch->label, sizeof batch->label, "%s", piece.label);
    batch->piece.label = batch->label;
    batch->piece.text = memcpy(batch->text, piece.text, piece.length);
    writer->queued += piece.length;
    work_post(&writer->thread, &batch->work, batch_write);
}

/* `text` starts with the stream's partial. */
static void text_queue(output_stream *stream, output_kind kind, const char *text, size_t length,
                       bool is_last)
{
    if (length)
        piece_queue(
            stream->writer,
            (output_piece){stream->label, stream->number, kind, text, length, stream->shown},
            is_last);
}

static void on_preview(loop_timer *timer)
{
    output_stream *stream = CONTAINER_OF(timer, output_stream, preview);
    size_t length = stream->partial_length;
    stream->awaits_preview = false;
    if (length <= stream->shown)
        return;
    bool is_bar = stream->follows_return || stream->partial[length - 1] == '\r';
    text_queue(stream, is_bar ? OUTPUT_BAR : OUTPUT_GLIMPSE, stream->partial, length, false);
    stream->shown = is_bar ? length : 0;
}

static void tail_keep(output_stream *stream, const char *text, size_t length)
{
    size_t room = STDERR_TAIL_BYTES - 1;
    size_t fresh = length < room ? length : room;
    size_t kept = stream->tail_length < room - fresh ? stream->tail_length : room - fresh;
    memmove(stream->tail, stream->tail + stream->tail_length - kept, kept);
    memcpy(stream->tail + kept, text + length - fresh, fresh);
    stream->tail_length = kept + fresh;
}

/* One read. Returns as read() does. */
static ssize_t stream_read(output_stream *stream)
{
    char text[LONGEST_LINE];
    size_t length = stream->partial_length;
    ssize_t count = read(stream->fd, text + length, sizeof text - length);
    if (count <= 0)
        return count;
    if (length)
        memcpy(text, stream->partial, length);
    tail_keep(stream, text + length, (size_t)count);
    size_t whole = length += (size_t)count;
    while (whole && text[whole - 1] != '\n' && (text[whole - 1] != '\r' || whole == length))
        whole--;
    char *partial =
        whole || length < sizeof text ? realloc(stream->partial, length - whole + 1) : NULL;
    whole = partial ? whole : length;
    stream->partial = partial ? memcpy(partial, text + whole, length - whole) : stream->partial;
    stream->partial_length = length - whole;
    text_queue(stream, OUTPUT_LINE, text, whole, false);
    if (whole) {
        stream->shown = 0;
        stream->follows_return = text[whole - 1] == '\r';
    }
    if (stream->partial_length && !stream->awaits_preview) {
        stream->awaits_preview = true;
        loop_timer_start(stream->writer->loop, &stream->preview, clock_after(PREVIEW_DELAY));
    }
    return count;
}

/* Uses a timer because, unlike a task, output_finish() can take that back. */
static void on_caught_up(work_item *work)
{
    output_writer *writer = CONTAINER_OF(work, output_writer, caught_up);
    loop_timer_start(writer->loop, &writer->resume, 0);
}

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    output_stream *stream = arg;
    output_writer *writer = stream->writer;
    ssize_t count = stream_read(stream);
    bool ended = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
    bool pauses = !ended && writer->queued > stream->most_queued;
    if (ended || pauses)
        (void)event_del(stream->readable);
    if (!pauses)
        return;
    list_append(&writer->paused, &stream->paused);
    stream->paused_at = clock_now();
    if (!writer->resuming)
        work_post(&writer->thread, &writer->caught_up, on_caught_up);
    writer->resuming = true;
}

static void stream_resume(output_stream *stream)
{
    list_remove(&stream->paused);
    stream->held += clock_now() - stream->paused_at;
    stream->paused_at = 0;
    (void)event_add(stream->readable, NULL);
}

static void on_resume(loop_timer *timer)
{
    output_writer *writer = CONTAINER_OF(timer, output_writer, resume);
    writer->resuming = false;
    for (list_node *node; (node = list_shift(&writer->paused));)
        stream_resume(CONTAINER_OF(node, output_stream, paused));
}

void output_ease(output_stream *stream)
{
    if (!stream)
        return;
    assert_on_loop(stream->writer->loop);
    stream->most_queued = MOST_QUEUED_EASED;
    if (stream->paused_at)
        stream_resume(stream);
    stream->held = 0;
}

static covey_duration held_take(output_stream *stream)
{
    if (!stream)
        return 0;
    assert_on_loop(stream->writer->loop);
    covey_duration held = stream->held;
    stream->held = 0;
    if (stream->paused_at) {
        int64_t now = clock_now();
        held += now - stream->paused_at;
        stream->paused_at = now;
    }
    return held;
}

covey_duration output_excuse(output_stream *out, output_stream *err)
{
    covey_duration of_out = held_take(out), of_err = held_take(err);
    return of_out > of_err ? of_out : of_err;
}

output_stream *output_open(output_writer *writer, int fd, int number, const char *label)
{
    assert_on_loop(writer->loop);
    output_stream *stream = calloc(1, sizeof *stream);
    if (!stream) {
        close(fd);
        return NULL;
    }
    stream->writer = writer;
    stream->fd = fd;
    stream->number = number;
    stream->most_queued = MOST_QUEUED;
    stream->preview.fire = on_preview;
    (void)snprintf(stream->label, sizeof stream->label, "%s", label);
    list_init(&stream->paused);
    stream->readable =
        event_new(loop_base(writer->loop), fd, EV_READ | EV_PERSIST, on_readable, stream);
    if (stream->readable && event_add(stream->readable, NULL) == 0)
        return stream;
    output_close(stream, NULL);
    return NULL;
}

void output_close(output_stream *stream, char tail[STDERR_TAIL_BYTES])
{
    if (!stream)
        return;
    assert_on_loop(stream->writer->loop);
    for (int i = 0; i < LAST_READS && stream_read(stream) > 0; i++) {
    }
    text_queue(stream, OUTPUT_LINE, stream->partial, stream->partial_length, true);
    (void)loop_timer_stop(stream->writer->loop, &stream->preview);
    /* It travels as a protobuf string, which may not hold a NUL. */
    for (size_t i = 0; tail && i <= stream->tail_length; i++)
        tail[i] = (char)(i == stream->tail_length ? '\0' : stream->tail[i] ? stream->tail[i] : ' ');
    list_remove(&stream->paused);
    if (stream->readable)
        event_free(stream->readable);
    close(stream->fd);
    free(stream->partial);
    free(stream);
}

void output_tell_failure(output_writer *writer, const char *label, const char *tail)
{
    piece_queue(writer, (output_piece){label, STDERR_FILENO, OUTPUT_FAILURE, tail, strlen(tail), 0},
                false);
}

void output_init(output_writer *writer, event_loop *loop, job_output_fn *write, void *arg)
{
    *writer = (output_writer){.loop = loop, .write = write, .arg = arg, .resume.fire = on_resume};
    work_init(&writer->thread, "covey-output", 1);
    list_init(&writer->paused);
}

void output_await(output_writer *writer, int64_t until)
{
    assert(!loop_is_current(writer->loop));
    for (uint32_t queued; (queued = writer->queued) && clock_now() < until;)
        futex_wait(&writer->queued, queued, until);
}

size_t output_drain(output_writer *writer, covey_duration patience)
{
    uint32_t left = writer->queued;
    for (uint32_t before = 0; left && left != before; left = writer->queued) {
        before = left;
        output_await(writer, clock_after(patience));
    }
    return left;
}

static void resume_stop(void *arg)
{
    output_writer *writer = arg;
    (void)loop_timer_stop(writer->loop, &writer->resume);
}

void output_finish(output_writer *writer)
{
    work_stop(&writer->thread);
    loop_call(writer->loop, resume_stop, writer);
}

/* While the writer is behind, streams are not read, and so the procs block as on any full pipe. */
#include "actors/agent/output.h"

#include "base/clock.h"

#include <errno.h>
#include <event2/event.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define LONGEST_LINE 65536
#define MOST_QUEUED ((uint32_t)1 << 20) /* bytes that wait for the writer before reading pauses */
#define LABEL_BYTES 24

/* Reads after a proc has ended. Any more output is from a descendant that left its group. */
#define LAST_READS 32

/* What one read gave, on its way to the writer's thread. */
typedef struct {
    work_item work;
    output_writer *writer;
    char label[LABEL_BYTES];
    int number;
    size_t length;
    char text[];
} line_batch;

struct output_stream {
    output_writer *writer;
    int fd, number;
    char label[LABEL_BYTES];
    struct event *readable;
    list_node paused;
    char *partial;
    size_t partial_length;
    char tail[STDERR_TAIL_BYTES];
    size_t tail_length;
};

int output_write(int fd, const char *prefix, const char *text, size_t length)
{
    bool ended = length && (text[length - 1] == '\n' || text[length - 1] == '\r');
    struct iovec parts[] = {{prefix ? (char *)prefix : "", prefix ? strlen(prefix) : 0},
                            {(void *)text, length},
                            {"\n", prefix && !ended}};
    for (size_t first = 0; first < 3;) {
        ssize_t written = writev(fd, parts + first, (int)(3 - first));
        if (written < 0 && errno == EAGAIN) /* another program may have left it non-blocking */
            (void)poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (written < 0 && errno != EINTR)
            return errno;
        size_t left = written > 0 ? (size_t)written : 0;
        for (; first < 3 && left >= parts[first].iov_len; first++)
            left -= parts[first].iov_len;
        if (first < 3)
            parts[first] =
                (struct iovec){(char *)parts[first].iov_base + left, parts[first].iov_len - left};
    }
    return 0;
}

void job_output_labelled(void *arg, const char *label, int stream, const char *text, size_t length)
{
    (void)arg;
    char prefix[64];
    (void)snprintf(prefix, sizeof prefix, "[%s] ", label);
    (void)output_write(stream, prefix, text, length);
}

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
    for (size_t at = 0, length; at < batch->length; at += length) {
        length = line_length(batch->text + at, batch->length - at);
        writer->write(writer->arg, batch->label, batch->number, batch->text + at, length);
    }
    if (atomic_fetch_sub(&writer->queued, batch->length) == batch->length)
        futex_wake(&writer->queued, INT32_MAX);
    free(batch);
}

static void lines_queue(output_stream *stream, const char *text, size_t length)
{
    line_batch *batch = length ? malloc(sizeof *batch + length) : NULL;
    if (!batch)
        return;
    *batch = (line_batch){.writer = stream->writer, .number = stream->number, .length = length};
    memcpy(batch->label, stream->label, LABEL_BYTES);
    memcpy(batch->text, text, length);
    stream->writer->queued += length;
    work_post(&stream->writer->thread, &batch->work, batch_write);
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
    while (whole && text[whole - 1] != '\n' && text[whole - 1] != '\r')
        whole--;
    char *partial =
        whole || length < sizeof text ? realloc(stream->partial, length - whole + 1) : NULL;
    whole = partial ? whole : length;
    stream->partial = partial ? memcpy(partial, text + whole, length - whole) : stream->partial;
    stream->partial_length = length - whole;
    lines_queue(stream, text, whole);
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
    bool pauses = !ended && writer->queued > MOST_QUEUED;
    if (ended || pauses)
        (void)event_del(stream->readable);
    if (!pauses)
        return;
    list_append(&writer->paused, &stream->paused);
    if (!writer->resuming)
        work_post(&writer->thread, &writer->caught_up, on_caught_up);
    writer->resuming = true;
}

static void on_resume(loop_timer *timer)
{
    output_writer *writer = CONTAINER_OF(timer, output_writer, resume);
    writer->resuming = false;
    for (list_node *node; (node = list_shift(&writer->paused));)
        (void)event_add(CONTAINER_OF(node, output_stream, paused)->readable, NULL);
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
    lines_queue(stream, stream->partial, stream->partial_length);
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

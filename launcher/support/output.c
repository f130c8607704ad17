#include "launcher/support/output.h"

#include "actors/agent/console.h"
#include "base/clock.h"
#include "base/status.h"
#include "launcher/support/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

/* One rank's failure often makes every other fail, so only the first few are quoted. */
#define FAILURES_QUOTED 3
#define LINES_QUOTED 25

#define READER_PATIENCE COVEY_SECONDS(5)

covey_status sink_open(output_sink *sink, const char *directory, const output_router *router)
{
    *sink = (output_sink){.router = router};
    return directory ? log_directory_open(&sink->logs, directory) : COVEY_OK;
}

static void loss_note(output_sink *sink, covey_status status)
{
    if (status != COVEY_OK && !sink->failed)
        complain("%s", covey_error());
    sink->failed |= status != COVEY_OK;
}

static void piece_show(output_sink *sink, const output_piece *piece)
{
    int error = console_write(piece);
    if (error)
        loss_note(sink, fail_errno(error, "cannot write the ranks' output"));
    if (error == EPIPE && (!sink->reader_gone || console_is_flooded())) {
        sink->reader_gone = true;
        kill(getpid(), SIGPIPE); /* for the main thread: `| head` should end the job */
    }
}

/* Opened for each write, since a job can have more ranks than a process has descriptors. */
static covey_status file_append(char *path, const output_piece *piece, bool *is_new)
{
    int flags = O_WRONLY | O_APPEND | O_CLOEXEC, fd = open(path, flags);
    if ((*is_new = fd < 0 && errno == ENOENT)) {
        char *slash = strrchr(path, '/');
        *slash = '\0';
        COVEY_TRY(directory_make(path));
        *slash = '/';
        fd = open(path, flags | O_CREAT, 0666);
    }
    int error =
        fd < 0 ? errno
               : write_whole(fd, piece->text + piece->repeated, piece->length - piece->repeated);
    if (fd >= 0 && close(fd) != 0 && !error)
        error = errno;
    return error ? fail_errno(error, "cannot write %s", path) : COVEY_OK;
}

static void piece_keep(output_sink *sink, output_route *route, const output_piece *piece)
{
    bool is_new;
    if (*route->file)
        loss_note(sink, file_append(route->file, piece, &is_new));
    if (!sink->logs.path)
        return;
    log_directory_file(&sink->logs, route->label, route->file);
    loss_note(sink, file_append(route->file, piece, &is_new));
    if (is_new)
        log_directory_link(&sink->logs, route->label);
    sink->has_logs = true;
}

/* Quotes the last lines, and of a progress bar only its last state. */
static void tail_quote(const char *text, size_t length)
{
    const char *end = text + length - (text[length - 1] == '\n'), *start = end;
    for (int lines = 0; start > text && (start[-1] != '\n' || ++lines < LINES_QUOTED);)
        start--;
    for (const char *stop; start <= end; start = stop + 1) {
        stop = memchr(start, '\n', (size_t)(end - start));
        stop = stop ? stop : end;
        size_t count = (size_t)(stop - start) - (stop > start && stop[-1] == '\r');
        const char *bar = memrchr(start, '\r', count), *from = bar ? bar + 1 : start;
        complain("| %.*s", (int)(start + count - from), from);
    }
}

/* For a rank whose stderr has not been shown. The controller tells how it ended. */
static void failure_tell(output_sink *sink, output_route *route, const output_piece *tail)
{
    if (route->shown || sink->failures_told++ >= FAILURES_QUOTED)
        return;
    if (sink->logs.path)
        log_directory_file(&sink->logs, route->label, route->file);
    if (*route->file && access(route->file, F_OK) == 0)
        complain("the log of the failed rank %s is %s%s", route->label, route->file,
                 tail->length ? ", and its stderr ends:" : "");
    else if (tail->length)
        complain("the stderr of the failed rank %s ends:", route->label);
    if (tail->length)
        tail_quote(tail->text, tail->length);
}

void sink_write(output_sink *sink, const Wire__AgentNews__Output *output)
{
    output_route route;
    snprintf(route.label, sizeof route.label, "%.*s", (int)strspn(output->label, "0123456789."),
             output->label);
    route.shown = !sink->logs.path;
    *route.file = '\0';
    output_piece piece = {.label = route.label,
                          .stream = output->stream == STDERR_FILENO ? STDERR_FILENO : STDOUT_FILENO,
                          .kind = output->kind,
                          .text = (const char *)output->text.data,
                          .length = output->text.len,
                          .repeated = output->repeated_bytes};
    if (!*route.label || piece.repeated > piece.length) {
        loss_note(sink, fail(COVEY_CORRUPT, "an agent sent garbled output"));
        return;
    }
    if (sink->router)
        sink->router->choose(sink->router, piece.stream, &route);
    sink->writing_since = clock_now();
    if (piece.kind == OUTPUT_FAILURE)
        failure_tell(sink, &route, &piece);
    else if (piece.kind != OUTPUT_GLIMPSE && piece.length > piece.repeated)
        piece_keep(sink, &route, &piece);
    if (route.shown)
        piece_show(sink, &piece);
    sink->writing_since = 0;
}

bool sink_give_up(output_sink *sink)
{
    int64_t since = sink->writing_since;
    if (!since || clock_now() - since < READER_PATIENCE)
        return false;
    if (poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 0) == 1)
        complain("the rest of the ranks' output is lost, since nothing reads it");
    return true;
}

void sink_close(output_sink *sink, bool job_failed)
{
    if (!job_failed || !sink->has_logs || sink->failures_told)
        return;
    char path[PATH_MAX];
    log_directory_file(&sink->logs, "", path);
    complain("the ranks' logs are in %s", path);
}

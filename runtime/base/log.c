#include "base/log.h"

#include "base/settings.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const level_names[] = {"error", "warning", "info", "debug"};

static pthread_mutex_t sink_lock = PTHREAD_MUTEX_INITIALIZER;
static covey_log_fn *sink;
static void *sink_arg;

/* The thread that held the lock at a fork does not exist in the child. */
static void sink_lock_reset(void)
{
    pthread_mutex_init(&sink_lock, NULL);
}

__attribute__((constructor)) static void forks_watch(void)
{
    (void)pthread_atfork(NULL, NULL, sink_lock_reset);
}

void covey_log_set(covey_log_fn *callback, void *arg)
{
    pthread_mutex_lock(&sink_lock);
    sink = callback;
    sink_arg = arg;
    pthread_mutex_unlock(&sink_lock);
}

static covey_log_level threshold(void)
{
    const char *name = setting_text(SETTING_LOG);
    for (covey_log_level level = COVEY_LOG_ERROR; level <= COVEY_LOG_DEBUG; level++) {
        if (strcasecmp(name, level_names[level]) == 0)
            return level;
    }
    return COVEY_LOG_WARNING;
}

/*
 * O_NONBLOCK on stderr would change it for every process that shares it, so a pipe or a terminal is
 * opened anew. Polling is the last resort, since another writer may take the room that it finds.
 */
static ssize_t write_at_once(const char *text, size_t length)
{
    struct stat file;
    if (fstat(STDERR_FILENO, &file) != 0)
        return -1;
    if (S_ISSOCK(file.st_mode))
        return send(STDERR_FILENO, text, length, MSG_DONTWAIT | MSG_NOSIGNAL);
    int own = S_ISFIFO(file.st_mode) || isatty(STDERR_FILENO)
                  ? open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)
                  : -1;
    if (own < 0)
        return poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 0) == 1
                   ? write(STDERR_FILENO, text, length)
                   : -1;
    ssize_t count = write(own, text, length);
    close(own);
    return count;
}

static bool write_if_room(const char *text, size_t length)
{
    for (ssize_t count; length; text += count, length -= (size_t)count) {
        if ((count = write_at_once(text, length < PIPE_BUF ? length : PIPE_BUF)) <= 0)
            return false;
    }
    return true;
}

/* Drops the line if stderr is full: the loop logs too, and blocking it would stop heartbeats. */
static void line_print(covey_log_level level, const char *text)
{
    static _Atomic size_t dropped;
    char line[2 * ERROR_MESSAGE_BYTES + 128];
    size_t missed = atomic_exchange(&dropped, 0);
    int length =
        missed ? sprintf(line, "covey: warning: stderr was full, and lost %zu lines\n", missed) : 0;
    length += sprintf(line + length, "covey: %s: %s\n", level_names[level], text);
    if (!thread_must_not_block)
        (void)fputs(line, stderr);
    else if (!write_if_room(line, (size_t)length))
        dropped += missed + 1;
}

/* A log that nobody reads, or that has reached `ulimit -f`, must not end the program. */
static void line_print_without_signals(covey_log_level level, const char *text)
{
    sigset_t raised, before;
    sigemptyset(&raised);
    sigaddset(&raised, SIGPIPE);
    sigaddset(&raised, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &raised, &before);
    errno = 0;
    line_print(level, text);
    if (errno == EPIPE || errno == EFBIG)
        (void)sigtimedwait(&raised, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void log_write(covey_log_level level, const char *format, ...)
{
    if (level > threshold())
        return;
    int saved_errno = errno;
    char raw[2 * ERROR_MESSAGE_BYTES], text[2 * ERROR_MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    if (vsnprintf(raw, sizeof raw, format, args) < 0)
        raw[0] = '\0';
    va_end(args);
    text_printable(raw, strlen(raw), text, sizeof text);

    pthread_mutex_lock(&sink_lock);
    bool has_sink = sink;
    if (has_sink)
        sink(sink_arg, level, text);
    pthread_mutex_unlock(&sink_lock);
    if (!has_sink)
        line_print_without_signals(level, text);
    errno = saved_errno;
}

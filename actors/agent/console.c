/*
 * A progress bar leaves its line *open*, with no newline. On a terminal, whatever comes next erases
 * that line, and the bar is drawn again at its next change. A file or a pipe cannot be erased, so
 * there the same bar goes on after a carriage return, and anything else starts a new line.
 */
#include "actors/agent/console.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define ERASE_LINE "\r\033[K"
#define WRAP_OFF "\033[?7l" /* a line that wraps could not be erased whole */
#define WRAP_ON "\033[?7h"

#define FLOOD_BYTES ((size_t)16 << 20)

typedef struct {
    bool is_terminal, has_colour;
    int open_stream; /* 0 if no line is open */
    char open_label[32];
} screen;

static struct {
    pthread_mutex_t lock;
    size_t unread; /* bytes that met a closed pipe */
    screen screens[2];
    screen *of[STDERR_FILENO + 1]; /* both streams share one if they lead to the same file */
} console = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int parts_write(int fd, struct iovec *parts, int count)
{
    while (count) {
        ssize_t written = writev(fd, parts, count);
        if (written < 0 && errno == EAGAIN) /* another program may have left it non-blocking */
            (void)poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (written < 0 && errno != EINTR)
            return errno;
        size_t left = written > 0 ? (size_t)written : 0;
        for (; count && left >= parts->iov_len; parts++, count--)
            left -= parts->iov_len;
        if (count)
            *parts = (struct iovec){(char *)parts->iov_base + left, parts->iov_len - left};
    }
    return 0;
}

int write_whole(int fd, const char *text, size_t length)
{
    return parts_write(fd, &(struct iovec){(void *)text, length}, 1);
}

static void screens_find(void)
{
    const char *terminal = getenv("TERM"), *no_colour = getenv("NO_COLOR");
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        screen *each = console.of[fd] = &console.screens[fd - STDOUT_FILENO];
        each->is_terminal = terminal && strcmp(terminal, "dumb") != 0 && isatty(fd);
        each->has_colour = each->is_terminal && !(no_colour && *no_colour);
    }
    struct stat out, err;
    if (fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
        out.st_dev == err.st_dev && out.st_ino == err.st_ino)
        console.of[STDERR_FILENO] = console.of[STDOUT_FILENO];
}

/* One system call, so that another process's output cannot land inside the line. */
static int piece_draw(screen *on, const output_piece *piece)
{
    const char *text = piece->text;
    size_t length = piece->length;
    bool stays_open = piece->kind != OUTPUT_LINE;
    length -= stays_open && length && text[length - 1] == '\r';
    if (stays_open ? length <= piece->repeated : !length)
        return 0;
    const char *tail = stays_open                 ? (on->is_terminal ? WRAP_ON : "")
                       : text[length - 1] == '\n' ? ""
                                                  : "\n";
    bool is_own = on->open_stream == piece->stream && strcmp(on->open_label, piece->label) == 0;
    char head[96] = "";
    if (is_own && piece->repeated && !on->is_terminal) {
        text += piece->repeated;
        length -= piece->repeated;
    } else {
        const char *clear = on->is_terminal ? ERASE_LINE : is_own ? "\r" : "\n";
        (void)snprintf(head, sizeof head,
                       on->has_colour ? "%s%s\033[2m[%.31s]\033[0m " : "%s%s[%.31s] ",
                       on->open_stream ? clear : "", stays_open && on->is_terminal ? WRAP_OFF : "",
                       piece->label);
    }
    on->open_stream = stays_open ? piece->stream : 0;
    if (stays_open)
        (void)snprintf(on->open_label, sizeof on->open_label, "%s", piece->label);
    struct iovec parts[] = {
        {head, strlen(head)}, {(void *)text, length}, {(void *)tail, strlen(tail)}};
    return parts_write(piece->stream, parts, 3);
}

int console_write(const output_piece *piece)
{
    pthread_mutex_lock(&console.lock);
    if (!console.of[STDOUT_FILENO])
        screens_find();
    screen *on = console.of[piece->stream];
    bool wanted = piece->kind == OUTPUT_GLIMPSE ? on->is_terminal : piece->kind != OUTPUT_FAILURE;
    int error = wanted ? piece_draw(on, piece) : 0;
    console.unread += error == EPIPE ? piece->length : 0;
    pthread_mutex_unlock(&console.lock);
    return error;
}

bool console_is_flooded(void)
{
    pthread_mutex_lock(&console.lock);
    bool flooded = console.unread >= FLOOD_BYTES;
    console.unread %= FLOOD_BYTES;
    pthread_mutex_unlock(&console.lock);
    return flooded;
}

void console_break(void)
{
    /* A writer that holds the lock may be stuck behind its reader. */
    if (pthread_mutex_trylock(&console.lock) != 0)
        return;
    screen *on = console.of[STDERR_FILENO];
    if (on && on->open_stream && write_whole(STDERR_FILENO, "\n", 1) == 0)
        on->open_stream = 0;
    pthread_mutex_unlock(&console.lock);
}

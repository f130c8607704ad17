/*
 * Ranks' output on this process's own stdout and stderr, each line after its rank's label. The
 * launcher and a controller that is its own agent both write through here.
 */
#pragma once

#include <covey/status.h>

/* The values are those of wire.AgentNews.Output.kind. */
typedef enum {
    OUTPUT_LINE,    /* a whole line, 64 KiB of one, or a stream's last bytes */
    OUTPUT_BAR,     /* one state of a progress bar: text before or after a carriage return */
    OUTPUT_GLIMPSE, /* an unfinished line so far, which will come again when it is whole */
    OUTPUT_FAILURE, /* no output: the proc has failed, and the text is the end of its stderr */
} output_kind;

typedef struct {
    const char *label;
    int stream; /* STDOUT_FILENO or STDERR_FILENO */
    output_kind kind;
    const char *text;
    size_t length;
    size_t repeated; /* how many of its first bytes were the stream's previous OUTPUT_BAR */
} output_piece;

/* Any thread; it may block. Returns 0 or an errno value. */
int console_write(const output_piece *piece);

/*
 * True once for every 16 MiB that has come after the reader has gone. The job is stopping by then,
 * and ranks that print so much are not saving, so the caller need not wait for them.
 */
bool console_is_flooded(void);

/* Ends a progress bar's line, so that a message of this process's own starts on a fresh one. */
void console_break(void);

/* Writes all of `text`, however long the reader takes. Returns 0 or an errno value. */
int write_whole(int fd, const char *text, size_t length);

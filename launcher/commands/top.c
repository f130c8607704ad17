/* `covey top`: the tree of `ps`, drawn again and again. */
#include "base/clock.h"
#include "base/future.h"
#include "base/status.h"
#include "launcher/inspect/view.h"
#include "launcher/support/child.h"
#include "launcher/support/cli.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

#define ANSWER_TIMEOUT COVEY_SECONDS(1)

/* The alternate screen, with no cursor and no wrapping; and back. */
#define SCREEN_ENTER "\033[?1049h\033[?25l\033[?7l"
#define SCREEN_LEAVE "\033[?7h\033[?25h\033[?1049l"
#define CURSOR_HOME "\033[H"
#define CLEAR_LINE "\033[2K"

static const char help[] =
    "Usage: covey top [OPTION...] [JOB]\n"
    "\n"
    "Shows what `covey ps` does, live, with rates. JOB is a controller's pid or name.\n"
    "Keys: q quits, a shows all, and the arrows, j, k, space and b scroll.\n"
    "\n"
    "  --interval DURATION   the time between looks (default 1s)\n";

typedef struct {
    running_job job;
    covey_runtime *visitor;
    covey_duration interval;
    survey now, earlier;
    int signals;
    struct termios saved;
    long scroll, page;
    bool all, quit, job_ended;
} top_state;

static void screen_enter(top_state *self)
{
    tcgetattr(STDIN_FILENO, &self->saved);
    struct termios raw = self->saved;
    raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    raw.c_cc[VMIN] = 1;
    tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    fputs(SCREEN_ENTER, stdout);
}

static void screen_leave(const top_state *self)
{
    fputs(SCREEN_LEAVE, stdout);
    fflush(stdout);
    tcsetattr(STDIN_FILENO, TCSANOW, &self->saved);
}

static const char *line_after(const char *line)
{
    line = strchrnul(line, '\n');
    return line + (*line != '\0');
}

static covey_status draw(top_state *self)
{
    struct winsize size = {0};
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row <= TREE_HEADER_LINES + 1)
        size = (struct winsize){.ws_row = 24, .ws_col = 80};
    char *text = NULL;
    size_t length;
    FILE *memory = open_memstream(&text, &length);
    if (!memory)
        return fail_no_memory();
    tree_print(memory, &self->now, &(tree_options){stdout, &self->earlier, self->all, size.ws_col});
    if (fclose(memory) != 0) {
        free(text);
        return fail_no_memory();
    }
    long lines = -TREE_HEADER_LINES;
    for (const char *line = text; *line; line = line_after(line))
        lines++;
    self->page = size.ws_row - TREE_HEADER_LINES - 1;
    if (self->scroll > lines - self->page)
        self->scroll = lines - self->page;
    if (self->scroll < 0)
        self->scroll = 0;

    fputs(CURSOR_HOME, stdout);
    const char *line = text;
    for (long shown = 0; shown < size.ws_row - 1; shown++, line = line_after(line)) {
        for (long skip = shown == TREE_HEADER_LINES ? self->scroll : 0; skip; skip--)
            line = line_after(line);
        printf(CLEAR_LINE "%.*s\n", (int)strcspn(line, "\n"), line);
    }
    printf(CLEAR_LINE "%sq quit  a %s", paint(stdout, DIM), self->all ? "fewer" : "all");
    if (lines > self->page)
        printf("  arrows scroll  lines %ld-%ld of %ld", self->scroll + 1, self->scroll + self->page,
               lines);
    fputs(paint(stdout, PLAIN), stdout);
    free(text);
    return fflush(stdout) == 0 ? COVEY_OK : fail(COVEY_IO, "cannot write to the terminal");
}

/* The arrows and the page keys end in A, B, 5~ and 6~. */
static void take_keys(top_state *self)
{
    char keys[64];
    ssize_t count = read(STDIN_FILENO, keys, sizeof keys);
    self->quit |= count <= 0;
    for (ssize_t i = 0; i < count; i++) {
        self->quit |= keys[i] == 'q';
        self->all ^= keys[i] == 'a';
        self->scroll += (keys[i] == 'j' || keys[i] == 'B') - (keys[i] == 'k' || keys[i] == 'A');
        self->scroll +=
            self->page * ((keys[i] == ' ' || keys[i] == '6') - (keys[i] == 'b' || keys[i] == '5'));
    }
}

static void take_signal(top_state *self)
{
    struct signalfd_siginfo got;
    if (read(self->signals, &got, sizeof got) != sizeof got || got.ssi_signo == SIGWINCH)
        return;
    if (got.ssi_signo == SIGTSTP) {
        screen_leave(self);
        raise(SIGSTOP);
        screen_enter(self);
    } else {
        self->quit = true;
    }
}

static covey_status look(top_state *self)
{
    survey_clear(&self->earlier);
    self->earlier = self->now;
    COVEY_TRY(survey_take(self->visitor, &self->job, ANSWER_TIMEOUT, &self->now));
    self->job_ended = !self->now.controller->snapshot && !job_is_running(&self->job);
    return COVEY_OK;
}

static covey_status watch(top_state *self)
{
    for (int64_t next = 0; !self->quit;) {
        if (clock_now() >= next) {
            COVEY_TRY(look(self));
            next = clock_after(self->interval);
        }
        if (self->job_ended)
            break;
        COVEY_TRY(draw(self));
        struct pollfd watched[] = {{STDIN_FILENO, POLLIN, 0}, {self->signals, POLLIN, 0}};
        poll(watched, 2, poll_timeout(next));
        if (watched[0].revents)
            take_keys(self);
        if (watched[1].revents)
            take_signal(self);
    }
    return COVEY_OK;
}

static int show(top_state *self, const char *wanted)
{
    covey_status status = job_find(wanted, &self->job);
    if (status == COVEY_OK)
        status = signals_capture((int[]){SIGQUIT, SIGTSTP, SIGWINCH, 0}, &self->signals);
    if (status == COVEY_OK)
        status = visitor_create(&self->job, &self->visitor);
    if (status != COVEY_OK)
        return exit_status_of(status);
    screen_enter(self);
    status = watch(self);
    screen_leave(self);
    int result = exit_status_of(status);
    if (self->job_ended)
        complain("the job has ended");
    survey_clear(&self->now);
    survey_clear(&self->earlier);
    covey_runtime_destroy(self->visitor);
    return result;
}

static covey_status take_interval(void *interval, int option, const char *value)
{
    (void)option;
    return duration_parse("--interval", value, interval);
}

int top_main(int argc, char **argv)
{
    static const struct option table[] = {{"interval", required_argument, NULL, 'i'}, {0}};
    top_state self = {.interval = COVEY_SECONDS(1)};
    int result = command_parse(
        &(command_syntax){{help}, NULL, table, take_interval, &self.interval, 1}, argc, argv);
    if (result != KEEP_GOING)
        return result;
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        return usage_error(argv[0], "top needs a terminal; `covey ps` prints the same once");
    return show(&self, argv[optind]);
}

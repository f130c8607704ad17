/* What the subcommands share: messages, exit statuses and colour. */
#pragma once

#include <covey/status.h>
#include <getopt.h>
#include <jansson.h>
#include <stdio.h>

enum {
    EXIT_USAGE = 2,
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNALLED = 128, /* plus the signal */
};

/* Each takes its own name as argv[0], and returns the exit status. */
int run_main(int argc, char **argv);
int exec_main(int argc, char **argv);
int daemon_main(int argc, char **argv);
int ps_main(int argc, char **argv);
int top_main(int argc, char **argv);
int stop_main(int argc, char **argv);
int doctor_main(int argc, char **argv);
int bench_hosts_main(int argc, char **argv);
int settings_main(int argc, char **argv);

/* `covey internal NAME`: the processes that the others start. */
int job_agent_main(int argc, char **argv);
int srun_main(int argc, char **argv);
int exec_controller_main(int argc, char **argv);
int doctor_controller_main(int argc, char **argv);
int probe_main(int argc, char **argv);

/* Prints "covey: ..." on stderr, made safe for a terminal. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* EXIT_SUCCESS, or EXIT_FAILURE after printing covey_error(). */
int exit_status_of(covey_status status);

/* Complains, points to the subcommand's help, and returns EXIT_USAGE. */
int usage_error(const char *command, const char *format, ...) __attribute__((format(printf, 2, 3)));

typedef struct {
    const char *help[3];          /* printed one after another; later ones may be NULL */
    const char *letters;          /* as for getopt(), without h; may be NULL */
    const struct option *options; /* ends in zeroes; --help is added */
    covey_status (*take)(void *arg, int option, const char *value);
    void *arg;
    int most_operands; /* or ANY_COMMAND: the first operand starts a command, with its options */
} command_syntax;

#define ANY_COMMAND (-1)
#define MOST_OPTIONS 96
#define KEEP_GOING (-1)

/*
 * Reads a subcommand's options, and leaves `optind` at its first operand. Returns KEEP_GOING, or
 * else the exit status, after help or a fault has been printed.
 */
int command_parse(const command_syntax *syntax, int argc, char **argv);

/* Copies a table of options, which may be NULL, without its zeroes. Returns the new end. */
struct option *options_append(struct option *end, const struct option *more);

/* Read the value of the option `name`: a whole number from 1 to `most`, or a positive duration. */
covey_status count_parse(const char *name, const char *text, uint32_t most, uint32_t *count);
covey_status duration_parse(const char *name, const char *text, covey_duration *duration);

typedef enum {
    PLAIN,
    BOLD,
    DIM,
    RED,
    GREEN,
    YELLOW,
} colour;

/* The escape sequence; "" unless the stream is a terminal that wants colour. */
const char *paint(FILE *stream, colour which);

/* This executable, here and on other hosts. Static text. */
const char *own_path(void);
const char *remote_path(void);

/* A JSON string, in which bytes that are not UTF-8 are written as \xNN. */
json_t *json_text(const char *text);

#define FIGURE_BYTES 24

/* Such as "1.5 GB" and "2m05s". They return `text`. */
char *bytes_text(double bytes, char text[FIGURE_BYTES]);
char *duration_text(covey_duration duration, char text[FIGURE_BYTES]);

#include "launcher/support/cli.h"

#include "actors/agent/console.h"
#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void complain(const char *format, ...)
{
    char raw[2 * ERROR_MESSAGE_BYTES], safe[sizeof raw];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    console_break();
    fprintf(stderr, "covey: %s\n", text_printable(raw, strlen(raw), safe, sizeof safe));
}

int exit_status_of(covey_status status)
{
    if (status == COVEY_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = fail(COVEY_IO, "cannot write to standard output");
    if (status == COVEY_OK)
        return EXIT_SUCCESS;
    complain("%s", error_for(status));
    return EXIT_FAILURE;
}

int usage_error(const char *command, const char *format, ...)
{
    char fault[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault, sizeof fault, format, arguments);
    va_end(arguments);
    complain("%s\nTry 'covey %s%s--help'.", fault, command, *command ? " " : "");
    return EXIT_USAGE;
}

static int option_error(int option, char **argv)
{
    const char *word = argv[optind - 1];
    if (option == ':')
        return usage_error(argv[0], "%s needs a value", word);
    if (optopt > 0 && optopt <= CHAR_MAX && strncmp(word, "--", 2) != 0)
        return usage_error(argv[0], "unknown option '-%c'", optopt);
    return usage_error(argv[0], "unknown option '%s'", word);
}

struct option *options_append(struct option *end, const struct option *more)
{
    while (more && more->name)
        *end++ = *more++;
    return end;
}

static int help_print(const command_syntax *syntax)
{
    for (size_t i = 0; i < sizeof syntax->help / sizeof *syntax->help && syntax->help[i]; i++)
        fputs(syntax->help[i], stdout);
    return exit_status_of(COVEY_OK);
}

int command_parse(const command_syntax *syntax, int argc, char **argv)
{
    struct option table[MOST_OPTIONS + 1] = {{"help", no_argument, NULL, 'h'}};
    options_append(table + 1, syntax->options);
    bool takes_command = syntax->most_operands == ANY_COMMAND;
    char letters[2 * MOST_OPTIONS];
    snprintf(letters, sizeof letters, "%s:h%s", takes_command ? "+" : "",
             syntax->letters ? syntax->letters : "");
    optind = 0;
    for (int option; (option = getopt_long(argc, argv, letters, table, NULL)) != -1;) {
        if (option == 'h')
            return help_print(syntax);
        if (option == '?' || option == ':')
            return option_error(option, argv);
        if (syntax->take(syntax->arg, option, optarg) != COVEY_OK)
            return usage_error(argv[0], "%s", covey_error());
    }
    if (!takes_command && argc - optind > syntax->most_operands)
        return usage_error(argv[0], "unexpected argument '%s'",
                           argv[optind + syntax->most_operands]);
    return KEEP_GOING;
}

covey_status count_parse(const char *name, const char *text, uint32_t most, uint32_t *count)
{
    int64_t value;
    if (setting_parse(SETTING_IS_COUNT, text, &value) != COVEY_OK || value < 1 || value > most)
        return fail(COVEY_INVALID, "%s takes a number from 1 to %u, not \"%s\"", name, most, text);
    *count = (uint32_t)value;
    return COVEY_OK;
}

covey_status duration_parse(const char *name, const char *text, covey_duration *duration)
{
    if (setting_parse(SETTING_IS_DURATION, text, duration) != COVEY_OK || *duration <= 0)
        return fail(COVEY_INVALID, "%s takes a duration, such as 2s or 500ms, not \"%s\"", name,
                    text);
    return COVEY_OK;
}

const char *paint(FILE *stream, colour which)
{
    static const char *const codes[] = {
        [PLAIN] = "\033[0m", [BOLD] = "\033[1m",   [DIM] = "\033[2m",
        [RED] = "\033[31m",  [GREEN] = "\033[32m", [YELLOW] = "\033[33m",
    };
    const char *unwanted = getenv("NO_COLOR"), *terminal = getenv("TERM");
    bool wanted = !(unwanted && *unwanted) && terminal && strcmp(terminal, "dumb") != 0;
    return wanted && isatty(fileno(stream)) ? codes[which] : "";
}

const char *own_path(void)
{
    static char path[PATH_MAX];
    if (!*path && readlink("/proc/self/exe", path, sizeof path - 1) < 0)
        snprintf(path, sizeof path, "%s", program_invocation_name);
    return path;
}

const char *remote_path(void)
{
    return *setting_text(SETTING_REMOTE_PATH) ? setting_text(SETTING_REMOTE_PATH) : own_path();
}

json_t *json_text(const char *text)
{
    char safe[ERROR_MESSAGE_BYTES];
    json_t *string = json_string(text);
    return string ? string : json_string(text_printable(text, strlen(text), safe, sizeof safe));
}

char *bytes_text(double bytes, char text[FIGURE_BYTES])
{
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB"};
    size_t unit = 0;
    while (bytes >= 999.5 && unit + 1 < sizeof units / sizeof *units) {
        bytes /= 1000;
        unit++;
    }
    snprintf(text, FIGURE_BYTES, "%.*f %s", unit && bytes < 99.95, bytes, units[unit]);
    return text;
}

char *duration_text(covey_duration duration, char text[FIGURE_BYTES])
{
    long seconds = (long)(duration / COVEY_SECONDS(1));
    if (duration < COVEY_MILLISECONDS(1))
        snprintf(text, FIGURE_BYTES, "%ldus", (long)(duration / 1000));
    else if (seconds < 1)
        snprintf(text, FIGURE_BYTES, "%ldms", (long)(duration / COVEY_MILLISECONDS(1)));
    else if (seconds < 60)
        snprintf(text, FIGURE_BYTES, "%.1fs", clock_seconds(duration));
    else if (seconds < 3600)
        snprintf(text, FIGURE_BYTES, "%ldm%02lds", seconds / 60, seconds % 60);
    else
        snprintf(text, FIGURE_BYTES, "%ldh%02ldm", seconds / 3600, seconds / 60 % 60);
    return text;
}

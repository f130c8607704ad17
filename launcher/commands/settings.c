/* `covey settings`: the table of settings and limits, for a terminal or as the manual's page. */
#include "base/settings.h"

#include "launcher/support/cli.h"

#include <string.h>

#define LINE_WIDTH 100

static const char help[] =
    "Usage: covey settings [--markdown]\n"
    "\n"
    "Lists the COVEY_* variables with their present values, and the fixed limits.\n"
    "\n"
    "  --markdown   print the reference page, with defaults in place of present values\n";

static const char introduction[] =
    "# Settings and limits\n"
    "\n"
    "<!-- Made by `covey settings --markdown` from runtime/base/settings.def. -->\n"
    "\n"
    "Settings are environment variables. `covey settings` shows their present values. `covey run`\n"
    "passes them on to every host, but for `COVEY_ADDRESS` and `COVEY_SECRET_FILE`. A value that "
    "is\n"
    "malformed or out of range is an error, and a `COVEY_*` variable that is no setting gets a\n"
    "warning.\n"
    "\n"
    "Sizes take `KiB`, `MiB` or `GiB`. Durations take `us`, `ms`, `s`, `m` or `h`; a bare number "
    "is\n"
    "seconds.\n";

static void put_cell(const char *text, bool code)
{
    code &= *text != '\0';
    fputs(code ? " `" : " ", stdout);
    for (; *text; text++) {
        if (*text == '|' || (!code && *text == '<'))
            putchar('\\');
        putchar(*text);
    }
    fputs(code ? "` |" : " |", stdout);
}

static const char *values_text(const setting_row *row, char *text, size_t capacity)
{
    if (row->kind == SETTING_IS_TEXT || row->kind == SETTING_IS_CHOICE)
        return row->least;
    snprintf(text, capacity, "%s to %s", row->least, row->most);
    return text;
}

static void print_markdown(void)
{
    printf("%s\n## Settings\n\n| Variable | Default | Values | Meaning |\n|---|---|---|---|\n",
           introduction);
    for (const setting_row *row = setting_rows; row < setting_rows + SETTING_TOTAL; row++) {
        if (row->kind == SETTING_IS_LIMIT)
            continue;
        char values[128];
        putchar('|');
        put_cell(row->variable, true);
        put_cell(row->fallback, true);
        put_cell(values_text(row, values, sizeof values), false);
        put_cell(row->meaning, false);
        putchar('\n');
    }
    printf("\n## Limits\n\nThese are fixed. Input past one is refused.\n\n| Limit | Of "
           "|\n|---|---|\n");
    for (const setting_row *row = setting_rows; row < setting_rows + SETTING_TOTAL; row++) {
        if (row->kind != SETTING_IS_LIMIT)
            continue;
        putchar('|');
        put_cell(row->fallback, false);
        put_cell(row->meaning, false);
        putchar('\n');
    }
}

static void print_indented(const char *text)
{
    while (*text) {
        int length = (int)strlen(text);
        if (length > LINE_WIDTH - 4) {
            const char *blank = memrchr(text, ' ', LINE_WIDTH - 4);
            length = blank ? (int)(blank - text) : length;
        }
        printf("    %.*s\n", length, text);
        text += length + (text[length] == ' ');
    }
}

static void print_present(void)
{
    for (setting_id id = 0; id < SETTING_TOTAL; id++) {
        const setting_row *row = &setting_rows[id];
        if (row->kind == SETTING_IS_LIMIT)
            continue;
        printf("%s%s%s=%s", paint(stdout, BOLD), row->variable, paint(stdout, PLAIN),
               setting_text(id));
        if (setting_text(id) != row->fallback)
            printf("  (set; default: %s)", *row->fallback ? row->fallback : "none");
        putchar('\n');
        print_indented(row->meaning);
    }
    printf("\n%sLimits%s\n", paint(stdout, BOLD), paint(stdout, PLAIN));
    for (const setting_row *row = setting_rows; row < setting_rows + SETTING_TOTAL; row++) {
        if (row->kind == SETTING_IS_LIMIT)
            printf("%10s  %s\n", row->fallback, row->meaning);
    }
}

static covey_status take_markdown(void *markdown, int option, const char *value)
{
    (void)option, (void)value;
    *(bool *)markdown = true;
    return COVEY_OK;
}

int settings_main(int argc, char **argv)
{
    static const struct option table[] = {{"markdown", no_argument, NULL, 'm'}, {0}};
    bool markdown = false;
    int result = command_parse(&(command_syntax){{help}, NULL, table, take_markdown, &markdown, 0},
                               argc, argv);
    if (result != KEEP_GOING)
        return result;
    if (markdown)
        print_markdown();
    else
        print_present();
    return exit_status_of(markdown ? COVEY_OK : settings_check());
}

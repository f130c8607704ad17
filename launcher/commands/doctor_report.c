#include "launcher/commands/doctor_report.h"

#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/support/cli.h"

#include <covey/covey.h>
#include <string.h>

#define CELL_BYTES 48

static const struct {
    const char *word, *key;
    colour tint;
} verdict_forms[] = {
    [VERBS_GOOD] = {"ok", "ok", GREEN},
    [VERBS_WARNING] = {"warning", "warning", YELLOW},
    [VERBS_FAULT] = {"FAULT", "fault", RED},
};

static const struct {
    const char *cell, *key, *legend;
} outcome_forms[] = {
    [PAIR_UNTRIED] = {"?", "untried", "not tried"},
    [PAIR_WORKS] = {NULL, "ok", NULL},
    [PAIR_UNREACHABLE] = {"-", "unreachable", "unreachable"},
    [PAIR_SMALL_ONLY] = {"SMALL", "small_only", "large transfers fail"},
    [PAIR_WRONG_BYTES] = {"WRONG", "wrong_bytes", "the bytes differ"},
    [PAIR_ERROR] = {"ERROR", "error", "the trial failed"},
};

/* ---- Text ---- */

void report_heading(const doctor_report *report, const char *text)
{
    char safe[1024];
    if (!report->document)
        printf("%s%s%s\n", paint(stdout, BOLD),
               text_printable(text, strlen(text), safe, sizeof safe), paint(stdout, PLAIN));
}

/* Counts the verdict, and prints it unless the report is JSON. */
static void verdict_note(doctor_report *report, verbs_verdict verdict, const char *subject,
                         const char *text)
{
    report->verdicts[verdict]++;
    if (report->document)
        return;
    char line[ERROR_MESSAGE_BYTES], safe[sizeof line];
    snprintf(line, sizeof line, "%s: %s", subject, text);
    printf("  %s%-7s%s  %s\n", paint(stdout, verdict_forms[verdict].tint),
           verdict_forms[verdict].word, paint(stdout, PLAIN),
           text_printable(line, strlen(line), safe, sizeof safe));
}

static const char *cell_text(const matrix_set *set, const pair_result *pair, char text[CELL_BYTES])
{
    if (pair->outcome != PAIR_WORKS)
        return outcome_forms[pair->outcome].cell;
    double rate = pair->rate / 1e9;
    int decimals = rate < 0.1 ? 3 : rate < 10 ? 2 : 1;
    if (set->kind == MATRIX_OF_NICS)
        snprintf(text, CELL_BYTES, "%.*f", decimals, rate);
    else
        snprintf(text, CELL_BYTES, "%.*f %s%s", decimals, rate, pair->backend,
                 pair->staged ? "*" : "");
    return text;
}

/* The text at a place in the table, whose row 0 and column 0 hold the names. */
static const char *table_text(const matrix_set *set, const pair_matrix *matrix, size_t row,
                              size_t column, char safe[END_NAME_BYTES])
{
    char buffer[END_NAME_BYTES];
    const char *text = row && column
                           ? cell_text(set, matrix_at(matrix, row - 1, column - 1), buffer)
                       : row    ? matrix_end_name(set, matrix->from, row - 1, buffer)
                       : column ? matrix_end_name(set, matrix->to, column - 1, buffer)
                                : "";
    return text_printable(text, strlen(text), safe, END_NAME_BYTES);
}

static void legend_print(const pair_matrix *matrix)
{
    bool staged = false, seen[PAIR_ERROR + 1] = {0};
    for (size_t i = 0; i < matrix->rows * matrix->columns; i++) {
        seen[matrix->pairs[i].outcome] = true;
        staged |= matrix->pairs[i].staged;
    }
    if (staged)
        printf("  (*: staged through host memory)\n");
    for (size_t i = 0; i <= PAIR_ERROR; i++) {
        if (seen[i] && outcome_forms[i].legend)
            printf("  (%s: %s)\n", outcome_forms[i].cell, outcome_forms[i].legend);
    }
}

static void matrix_print(const doctor_report *report, const matrix_set *set,
                         const pair_matrix *matrix)
{
    char heading[600], text[END_NAME_BYTES];
    snprintf(heading, sizeof heading, "%s pairs, %s (rows) to %s, in GB/s",
             set->kind == MATRIX_OF_NICS ? "NIC" : "GPU", set->hosts[matrix->from]->host,
             matrix_target_name(set, matrix));
    report_heading(report, heading);
    int widths[2] = {0}; /* of the names at the left, and of the other columns */
    for (size_t row = 0; row <= matrix->rows; row++) {
        for (size_t column = 0; column <= matrix->columns; column++) {
            int width = (int)strlen(table_text(set, matrix, row, column, text));
            if (width > widths[column > 0])
                widths[column > 0] = width;
        }
    }
    for (size_t row = 0; row <= matrix->rows; row++) {
        for (size_t column = 0; column <= matrix->columns; column++)
            printf("  %*s", column ? widths[1] : -widths[0],
                   table_text(set, matrix, row, column, text));
        putchar('\n');
    }
    legend_print(matrix);
}

/* ---- JSON. Jansson takes a NULL for a value that could not be made, and then fails too. ---- */

static json_t *optional_text(const char *text)
{
    return text && *text ? json_text(text) : json_null();
}

static json_t *optional_number(double number)
{
    return number > 0 ? json_real(number) : json_null();
}

static void item_append(doctor_report *report, json_t *list, json_t *item)
{
    report->lacks_memory |= json_array_append_new(list, item) != 0;
}

static void section_append(doctor_report *report, const char *section, json_t *item)
{
    item_append(report, json_object_get(report->document, section), item);
}

static json_t *ends_json(doctor_report *report, const matrix_set *set, size_t host)
{
    char name[END_NAME_BYTES];
    json_t *names = json_array();
    for (size_t end = 0; end < matrix_end_count(set, host); end++)
        item_append(report, names, json_text(matrix_end_name(set, host, end, name)));
    return names;
}

static json_t *pair_json(const pair_result *pair)
{
    return json_pack("{ss so so so so}", "outcome", outcome_forms[pair->outcome].key,
                     "bytes_per_second", optional_number(pair->rate), "backend",
                     optional_text(pair->backend), "staged",
                     pair->outcome == PAIR_WORKS ? json_boolean(pair->staged) : json_null(),
                     "detail", optional_text(pair->detail));
}

static json_t *matrix_json(doctor_report *report, const matrix_set *set, const pair_matrix *matrix)
{
    json_t *rows = json_array();
    for (size_t row = 0; row < matrix->rows; row++) {
        json_t *cells = json_array();
        for (size_t column = 0; column < matrix->columns; column++)
            item_append(report, cells, pair_json(matrix_at(matrix, row, column)));
        item_append(report, rows, cells);
    }
    return json_pack("{ss sI sI so so so}", "kind", set->kind == MATRIX_OF_NICS ? "nic" : "gpu",
                     "from", (json_int_t)matrix->from, "to", (json_int_t)matrix->to, "rows",
                     ends_json(report, set, matrix->from), "columns",
                     ends_json(report, set, matrix->to), "pairs", rows);
}

/* Those that decide the path of a transfer. The others may hold paths and names of the site. */
static json_t *settings_json(doctor_report *report)
{
    json_t *settings = json_object();
    for (setting_id id = 0; id < SETTING_TOTAL; id++) {
        const char *name = setting_rows[id].variable;
        if (id == SETTING_ENCRYPTION || id == SETTING_DIRECT ||
            strncmp(name, "COVEY_VERBS_", strlen("COVEY_VERBS_")) == 0)
            report->lacks_memory |=
                json_object_set_new(settings, name, json_text(setting_text(id))) != 0;
    }
    return settings;
}

/* ---- Both ---- */

covey_status report_open(doctor_report *report, bool json, uint64_t trial_bytes)
{
    *report = (doctor_report){0};
    if (!json)
        return COVEY_OK;
    report->document =
        json_pack("{ss sI so s[] s[] s[] s[] s[]}", "version", covey_version(), "trial_bytes",
                  (json_int_t)trial_bytes, "settings", settings_json(report), "hosts", "findings",
                  "paths", "matrices", "conclusions");
    return report->document ? COVEY_OK : fail_no_memory();
}

covey_status report_close(doctor_report *report, bool complete)
{
    size_t faults = report->verdicts[VERBS_FAULT], warnings = report->verdicts[VERBS_WARNING];
    if (!report->document) {
        if (complete)
            printf("faults: %zu, warnings: %zu\n", faults, warnings);
        return COVEY_OK;
    }
    json_t *totals = json_pack("{sb sI sI}", "complete", complete, "faults", (json_int_t)faults,
                               "warnings", (json_int_t)warnings);
    report->lacks_memory |= json_object_update(report->document, totals) != 0;
    if (!report->lacks_memory) {
        size_t form = JSON_INDENT(1) | JSON_REAL_PRECISION(6);
        report->lacks_memory = json_dumpf(report->document, stdout, form) != 0 && !ferror(stdout);
        putchar('\n');
    }
    json_decref(totals);
    json_decref(report->document);
    report->document = NULL;
    return report->lacks_memory ? fail_no_memory() : COVEY_OK;
}

/* `host` is an index into "hosts", or negative for the whole job. */
static void finding_add(doctor_report *report, json_int_t host, verbs_verdict verdict,
                        const char *subject, const char *text)
{
    verdict_note(report, verdict, subject, text);
    if (report->document)
        section_append(report, "findings",
                       json_pack("{so ss so so}", "host",
                                 host < 0 ? json_null() : json_integer(host), "verdict",
                                 verdict_forms[verdict].key, "subject", json_text(subject), "text",
                                 json_text(text)));
}

void report_finding(doctor_report *report, verbs_verdict verdict, const char *subject,
                    const char *text)
{
    finding_add(report, -1, verdict, subject, text);
}

void report_host(doctor_report *report, const Wire__Findings *host)
{
    json_int_t index = (json_int_t)json_array_size(json_object_get(report->document, "hosts"));
    report_heading(report, host->host);
    if (report->document)
        section_append(
            report, "hosts",
            json_pack(
                "{so so sI}", "name", json_text(host->host), "ports",
                ends_json(report,
                          &(matrix_set){.kind = MATRIX_OF_NICS, .hosts = &host, .host_count = 1},
                          0),
                "gpus", (json_int_t)host->gpus));
    for (size_t i = 0; i < host->n_findings; i++) {
        const Wire__Findings__Finding *finding = host->findings[i];
        bool known = finding->verdict == VERBS_GOOD || finding->verdict == VERBS_WARNING;
        finding_add(report, index, known ? (verbs_verdict)finding->verdict : VERBS_FAULT,
                    finding->subject, finding->text);
    }
}

void report_path(doctor_report *report, const Wire__Findings *const *hosts, const path_result *path)
{
    char subject[600];
    snprintf(subject, sizeof subject, "%s to %s, %s", hosts[path->from]->host,
             path->from == path->to ? "itself" : hosts[path->to]->host, path->name);
    verdict_note(report, path->verdict, subject, path->text);
    if (report->document)
        section_append(report, "paths",
                       json_pack("{sI sI ss ss so so so}", "from", (json_int_t)path->from, "to",
                                 (json_int_t)path->to, "path", path->name, "verdict",
                                 verdict_forms[path->verdict].key, "bytes_per_second",
                                 optional_number(path->rate), "round_trip_seconds",
                                 optional_number(clock_seconds(path->round_trip)), "text",
                                 json_text(path->text)));
}

void report_matrices(doctor_report *report, const matrix_set *set)
{
    for (size_t i = 0; i < set->matrices.count; i++) {
        if (report->document)
            section_append(report, "matrices", matrix_json(report, set, &set->matrices.items[i]));
        else
            matrix_print(report, set, &set->matrices.items[i]);
    }
    fflush(stdout);
}

void report_conclusion(void *arg, const conclusion *drawn)
{
    doctor_report *report = arg;
    verdict_note(report, drawn->verdict, drawn->subject, drawn->text);
    if (report->document)
        section_append(report, "conclusions",
                       json_pack("{ss so so so}", "verdict", verdict_forms[drawn->verdict].key,
                                 "subject", json_text(drawn->subject), "text",
                                 json_text(drawn->text), "setting", optional_text(drawn->setting)));
}

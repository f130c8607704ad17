/* What `covey doctor` prints: text as it learns each thing, or one JSON document at the end. */
#pragma once

#include "launcher/commands/doctor_advice.h"

#include <covey/status.h>
#include <jansson.h>

typedef struct {
    json_t *document; /* NULL for text */
    bool lacks_memory;
    size_t verdicts[VERBS_FAULT + 1];
} doctor_report;

covey_status report_open(doctor_report *report, bool json, uint64_t trial_bytes);

/* Prints the document, or the totals of a `complete` run. `verdicts` can still be read. */
covey_status report_close(doctor_report *report, bool complete);

/* Only text has headings. */
void report_heading(const doctor_report *report, const char *text);

void report_host(doctor_report *report, const Wire__Findings *host);

/* One about the whole job. */
void report_finding(doctor_report *report, verbs_verdict verdict, const char *subject,
                    const char *text);

typedef struct {
    const char *name, *text;
    size_t from, to;
    verbs_verdict verdict;
    double rate;               /* bytes a second, or 0 */
    covey_duration round_trip; /* or 0 */
} path_result;

void report_path(doctor_report *report, const Wire__Findings *const *hosts,
                 const path_result *path);

void report_matrices(doctor_report *report, const matrix_set *set);

/* A conclusion_fn, whose `arg` is the report. */
void report_conclusion(void *arg, const conclusion *drawn);

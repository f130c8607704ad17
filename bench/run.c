/* One run of one workload: its repeats, its samples and the figures made of them. */
#include "bench/run.h"

#include "base/status.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_FIGURES = 32,
    QUICK_DIVISOR = 64
};

typedef struct {
    const char *suffix, *unit;
    double *values;
    size_t count, capacity;
} series;

struct bench {
    const bench_workload *workload;
    const bench_settings *settings;
    unsigned started; /* repeats, the warm-up included */
    const char *fault;
    series latencies;
    series figures[MOST_FIGURES]; /* the workload's own comes first */
    size_t figure_count;
};

bool bench_next(bench *run)
{
    return run->started++ <= run->settings->repeats;
}

uint64_t bench_scale(const bench *run, uint64_t usual)
{
    if (!run->settings->quick)
        return usual;
    return usual < QUICK_DIVISOR ? 1 : usual / QUICK_DIVISOR;
}

static void series_add(bench *run, series *samples, double value)
{
    if (run->started == 1)
        return;
    if (!isfinite(value)) {
        run->fault = "a figure is not a finite number";
        return;
    }
    if (samples->count == samples->capacity) {
        size_t capacity = samples->capacity * 2 + 16;
        double *values = realloc(samples->values, capacity * sizeof *values);
        if (!values) {
            run->fault = "out of memory";
            return;
        }
        samples->values = values;
        samples->capacity = capacity;
    }
    samples->values[samples->count++] = value;
}

void bench_record(bench *run, double value)
{
    series_add(run, &run->figures[0], value);
}

void bench_record_extra(bench *run, const char *suffix, double value, const char *unit)
{
    size_t at = 1;
    while (at < run->figure_count && strcmp(run->figures[at].suffix, suffix) != 0)
        at++;
    if (at == MOST_FIGURES) {
        run->fault = "too many figures for one workload";
        return;
    }
    if (at == run->figure_count)
        run->figures[run->figure_count++] = (series){.suffix = suffix, .unit = unit};
    series_add(run, &run->figures[at], value);
}

void bench_latency(bench *run, covey_duration time)
{
    series_add(run, &run->latencies, (double)time);
}

static int compare_values(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Interpolates between the two nearest samples, so that 0.5 gives the usual median. */
static double series_quantile(series *samples, double fraction)
{
    qsort(samples->values, samples->count, sizeof *samples->values, compare_values);
    double place = fraction * (double)(samples->count - 1);
    double below = samples->values[(size_t)floor(place)];
    double above = samples->values[(size_t)ceil(place)];
    return below + (above - below) * (place - floor(place));
}

static covey_status print_figure(const bench *run, const char *suffix, double value,
                                 const char *unit)
{
    char name[128];
    snprintf(name, sizeof name, "%s%s%s", run->workload->name, suffix ? "_" : "",
             suffix ? suffix : "");
    if (!run->settings->json) {
        int decimals = fabs(value) >= 1000 ? 0 : fabs(value) >= 1 ? 2 : 4;
        printf("%-32s %12.*f %s\n", name, decimals, value, unit);
        return COVEY_OK;
    }
    json_t *object = json_pack("{s:s, s:f, s:s}", "name", name, "value", value, "unit", unit);
    if (!object)
        return fail_no_memory();
    json_dumpf(object, stdout, JSON_REAL_PRECISION(9));
    putchar('\n');
    json_decref(object);
    return COVEY_OK;
}

static covey_status print_figures(bench *run)
{
    if (run->fault)
        return fail(COVEY_FAILED, "%s", run->fault);
    if (!run->figures[0].count)
        return fail(COVEY_FAILED, "the workload recorded no figure");
    for (size_t i = 0; i < run->figure_count; i++) {
        series *figure = &run->figures[i];
        if (figure->count)
            COVEY_TRY(
                print_figure(run, figure->suffix, series_quantile(figure, 0.5), figure->unit));
    }
    if (run->latencies.count) {
        COVEY_TRY(print_figure(run, "p50", series_quantile(&run->latencies, 0.5), "ns"));
        COVEY_TRY(print_figure(run, "p99", series_quantile(&run->latencies, 0.99), "ns"));
    }
    if (fflush(stdout) != 0)
        return fail(COVEY_IO, "cannot write to standard output");
    return COVEY_OK;
}

covey_status bench_run(const bench_workload *workload, const bench_settings *settings)
{
    bench run = {
        .workload = workload,
        .settings = settings,
        .figures[0].unit = workload->unit,
        .figure_count = 1,
    };
    covey_status status = workload->function(&run);
    if (status == COVEY_OK)
        status = print_figures(&run);
    for (size_t i = 0; i < run.figure_count; i++)
        free(run.figures[i].values);
    free(run.latencies.values);
    return status;
}
